"""What any on-policy algorithm with costs needs: limits, a cost critic, and rollouts with cost advantages."""

from collections import deque
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_cpo.buffers import CostRolloutBuffer, DictCostRolloutBuffer
from sb3_cpo.constraints import DEFAULT_KEY, Constraint, CostLimit, kinds_of, parse_cost_limit, plain_cost_limit
from sb3_cpo.costs import (
    check_declared_gamma,
    check_wrapped_costs_are_limited,
    declared_cost_limit,
    infer_cost_limit,
    read_costs,
)
from sb3_cpo.critics import CostCritic, clear_head
from sb3_cpo.interruptions import all_or_nothing
from sb3_cpo.pretrained import start_from
from sb3_cpo.progress import CostProgressBarCallback
from sb3_cpo.rollout.acting import make_actor, to_env_actions
from sb3_cpo.rollout.cost_log import add_costs, recent_costs, record_costs
from sb3_cpo.rollout.episodes import EpisodeAccounts, Ledger
from sb3_cpo.rollout.stepping import check_finite, stack_observations, step_env
from sb3_cpo.saving import SavableAlgorithm
from sb3_cpo.settings import check_policy, check_rollout_fits, check_settings, check_spaces, plain_settings
from sb3_cpo.threads import threads_for
from sb3_cpo.wrappers import warn_if_costs_are_skipped
from sb3_cpo.zip_format import ZipPath

Self = TypeVar("Self", bound="CostOnPolicyAlgorithm")

#: The default number of steps per update, over all environments.
ROLLOUT_SIZE = 4096
#: The cost critic's discount, unless the user or the algorithm chooses another.
COST_GAMMA = 0.99


class CostOnPolicyAlgorithm(SavableAlgorithm):
    """
    An ``OnPolicyAlgorithm`` that collects costs beside rewards.

    Subclasses implement ``train``, which is made ``all_or_nothing`` for them. It also goes in front of another
    on-policy algorithm, as in ``class Mine(CostOnPolicyAlgorithm, PPO)``.

    :param policy: The policy model to use.
    :param env: The environment to learn from.
    :param cost_limit: See ``CPO``.
    :param cost_gamma: The cost critic's discount, or ``None`` to leave it to the algorithm.
    :param kwargs: The other arguments of ``OnPolicyAlgorithm``, or of the algorithm behind this one.
    """

    rollout_buffer: CostRolloutBuffer
    #: The last rollout's episode accounts.
    ledger: Ledger

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "train" in vars(cls):
            cls.train = all_or_nothing(cls.train)  # type: ignore[method-assign]

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        cost_limit: CostLimit | None = None,
        cost_gamma: float | None = COST_GAMMA,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ):
        check_settings(kwargs)
        check_policy(policy, kwargs.get("policy_kwargs"), self.policy_aliases)
        if env is None and _init_setup_model:
            raise ValueError("env must be an environment or the id of one, not None.")
        self._store_limit(cost_limit)
        # What was chosen for settings that the user left open. They are chosen again for another environment.
        self._default_limit: CostLimit | None = None
        self._default_n_steps: int | None = None
        self.cost_gamma = cost_gamma
        #: Each cost's raw sum over every step of training.
        self.total_costs: dict[str, float] = {}
        #: Each cost's mean over the latest episodes, as last logged. A key is missing until an episode has ended.
        self.recent_costs: dict[str, float] = {}
        self._kinds = {}
        self._is_stepping = False
        self._unconstrained = False
        super().__init__(policy, env, **kwargs, _init_setup_model=False)
        if self.env is not None and _init_setup_model:
            check_spaces(self.observation_space, self.action_space)
            self._check_limits_against(self.env)
            # A limit that is left to the first step will be on the default key, if there is one at all.
            self._kinds = kinds_of(self.constraints or parse_cost_limit(0))
        if _init_setup_model:
            self._setup_model()

    @classmethod
    def from_pretrained(
        cls: type[Self],
        model_or_path: BaseAlgorithm | ZipPath,
        env: GymEnv | str,
        cost_limit: CostLimit | None = None,
        **kwargs: Any,
    ) -> Self:
        """
        Start from the actor and the critic of a trained model. The first actions are that model's.

        :param model_or_path: A PPO, TRPO, A2C or CPO model, or its zip. It is left as it is.
        :param env: The environment, with costs, and with the ``VecNormalize`` statistics that the model had, if any.
        :param cost_limit: See ``CPO``.
        :param kwargs: The constructor's other arguments. ``gamma`` defaults to the model's, which its critic assumes.
        """
        return start_from(cls, model_or_path, env, {"cost_limit": cost_limit, **kwargs})

    @property
    def cost_limit(self) -> Any:
        """
        The limits, as floats and dicts.

        An assignment is checked at once and applies from the next update. A bare number keeps its key's kind.
        """
        # Stored under its own name, since that is how SB3 saves and loads attributes.
        return self.__dict__["cost_limit"]

    @cost_limit.setter
    def cost_limit(self, cost_limit: CostLimit) -> None:
        self.__dict__["cost_limit"] = plain_cost_limit(cost_limit, self.constraints)
        self._default_limit = None

    def _store_limit(self, cost_limit: CostLimit | None, is_default: bool = False) -> None:
        self.__dict__["cost_limit"] = None if cost_limit is None else plain_cost_limit(cost_limit)
        if is_default:
            self._default_limit = deepcopy(self.cost_limit)

    @property
    def constraints(self) -> dict[str, Constraint]:
        """One constraint per ``info`` key, in the order of the rollout buffer's last axis."""
        constraints = {} if self.cost_limit is None else parse_cost_limit(self.cost_limit)
        # The same costs in another order keep their columns.
        return {
            key: constraints[key] for key in (self._kinds if constraints.keys() == self._kinds.keys() else constraints)
        }

    def _setup_model(self) -> None:
        check_settings(vars(self))
        vars(self).update(plain_settings(vars(self)))
        if self.n_steps in (None, self._default_n_steps):
            self.n_steps = self._default_n_steps = max(ROLLOUT_SIZE // self.n_envs, 16)
        if self.rollout_buffer_class is None:
            is_dict = isinstance(self.observation_space, spaces.Dict)
            self.rollout_buffer_class = DictCostRolloutBuffer if is_dict else CostRolloutBuffer
        if self.env is not None:  # A model that only predicts never fills its buffer.
            check_rollout_fits(self.n_steps, self.n_envs, self.observation_space, self.action_space)
        super()._setup_model()
        clear_head(self.policy.value_net)
        self._store_limit(self.cost_limit)  # ``load`` writes it past the setter.
        self._setup_costs(self._kinds)

    def _maybe_recommend_cpu(self, mlp_class_name: str = "MlpPolicy") -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _check_limits_against(self, env: VecEnv) -> None:
        if self.cost_limit == self._default_limit and (declared := declared_cost_limit(env)) is not None:
            self._store_limit(declared, is_default=True)
        check_wrapped_costs_are_limited(env, self.constraints or [DEFAULT_KEY])
        if self.cost_limit == self._default_limit:
            check_declared_gamma(env, self.constraints, self.gamma)

    def _setup_costs(self, kinds: dict[str, str]) -> None:
        self._kinds = kinds
        self.cost_critic, self.cost_optimizer = self._make_cost_network()
        self._accounts: EpisodeAccounts | None = None

    def _make_cost_network(self) -> tuple[CostCritic, th.optim.Optimizer]:
        network = CostCritic(self.policy, len(self._kinds)).to(self.device)
        options = {"lr": self.lr_schedule(1), **self.policy.optimizer_kwargs}
        return network, self.policy.optimizer_class(network.parameters(), **options)

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        if progress_bar:
            given = callback if isinstance(callback, list | BaseCallback) else ConvertCallback(callback)
            callback = [*(given if isinstance(given, list) else [given]), CostProgressBarCallback()]
        return super()._init_callback(callback)

    def release_env(self) -> None:
        """Say that something else is about to step the training environment, so that training resets it first."""
        if self._is_stepping:
            raise ValueError("The training environment is in the middle of a rollout. Evaluate on a separate one.")
        self._accounts = None
        self._last_episode_starts = np.zeros(self.n_envs, dtype=bool)

    def _setup_learn(self, total_timesteps: int, callback: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.env is None:
            raise ValueError("The model has no environment. Pass one to load(), or call set_env().")
        check_settings({**vars(self), "total_timesteps": total_timesteps})
        check_rollout_fits(self.n_steps, self.n_envs, self.observation_space, self.action_space)
        self._check_limits_against(self.env)
        warn_if_costs_are_skipped(self.env)
        if self._accounts is None:
            self._last_obs = None  # The costs of the running episodes are unknown.
        # The environments may be reset here, or fail halfway through that.
        last_obs, accounts, self._accounts = self._last_obs, self._accounts, None
        result = super()._setup_learn(total_timesteps, callback, *args, **kwargs)
        if self._last_obs is last_obs:
            self._accounts = accounts
        if self.num_timesteps == 0:
            self.total_costs = {}
        return result

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the budget, which would make a linear schedule's learning rate negative.
        super()._update_current_progress_remaining(min(num_timesteps, total_timesteps), total_timesteps)

    def _costs_changed(self) -> bool:
        """Whether ``cost_limit`` now names other keys or kinds than the last rollout had."""
        return kinds_of(self.constraints) != self._kinds

    @all_or_nothing
    def _follow_costs(self) -> None:
        self._setup_costs(kinds_of(self.constraints))

    @all_or_nothing
    def _infer_limit(self, infos: list[dict[str, Any]]) -> None:
        """Choose the limit from the first step, as neither the user nor the environment gave one."""
        self._store_limit(infer_cost_limit(infos), is_default=True)
        self._unconstrained = self.cost_limit is None
        if self._costs_changed():
            self._follow_costs()

    def _start_accounts(self, env: VecEnv) -> dict[str, Constraint]:
        """Follow any change to the set of costs, and return the constraints for the coming rollout."""
        constraints = self.constraints
        if constraints and self._costs_changed():
            self._check_limits_against(env)
            self._follow_costs()
        if self._accounts is None:
            assert self._last_episode_starts is not None
            if not self._last_episode_starts.all():
                self._last_obs = env.reset()  # type: ignore[assignment]
                self._last_episode_starts = np.ones(env.num_envs, dtype=bool)
            self._episode_costs: deque[np.ndarray] = deque(maxlen=self._stats_window_size)
            self._accounts = EpisodeAccounts(constraints.values(), env.num_envs, self.gamma)
        return constraints

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """
        Fill the buffer as SB3 does, with costs. The critics run in one batch at the end.

        :return: False if the callback stopped training.
        """
        assert isinstance(rollout_buffer, CostRolloutBuffer)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()

        constraints = self._start_accounts(env)
        # Until this rollout is booked the accounts lag behind the environments, so after an error both restart.
        accounts, self._accounts = self._accounts, None
        actor, clip = make_actor(self.policy, n_rollout_steps, env.num_envs), to_env_actions(self.policy)
        has_callback = not (isinstance(callback, ConvertCallback) and callback.callback is None)
        costs, all_dones, timeouts, keep_going = [], [], {}, True
        check_finite("observation", self._last_obs, self.num_timesteps)

        for n_steps in range(n_rollout_steps):
            if self.use_sde and self.sde_sample_freq > 0 and n_steps % self.sde_sample_freq == 0:
                self.policy.reset_noise(env.num_envs)
            actions = actor.act(self._last_obs)
            clipped_actions = clip(actions)
            self.num_timesteps += env.num_envs
            new_obs, rewards, dones, infos = step_env(env, clipped_actions, self.num_timesteps)

            if self.cost_limit is None and not self._unconstrained:
                self._infer_limit(infos)
                constraints = self.constraints
                accounts = EpisodeAccounts(constraints.values(), env.num_envs, self.gamma)
            if has_callback:
                obs_tensor, values, log_probs = actor.details()
                callback.update_locals(locals())
                try:
                    self._is_stepping = True
                    keep_going = callback.on_step()
                finally:
                    self._is_stepping = False

            costs.append(read_costs(infos, constraints, self.num_timesteps))
            all_dones.append(dones.tolist())
            self._update_info_buffer(infos, dones)
            for index, done in enumerate(all_dones[-1]):
                if done and infos[index].get("TimeLimit.truncated") and "terminal_observation" in infos[index]:
                    timeouts[n_steps, index] = infos[index]["terminal_observation"]
            rollout_buffer.add_step(self._last_obs, actions, rewards, self._last_episode_starts)  # type: ignore[arg-type]
            self._last_obs, self._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            if not keep_going:
                break

        assert accounts is not None
        raw_costs = np.array(costs)
        self._book(accounts, constraints, raw_costs, np.array(all_dones, dtype=bool))
        if not keep_going:
            return False

        rollout_buffer.costs = raw_costs.astype(np.float32)
        with threads_for(self.policy):
            self._shape_rollout()
            values = self._compute_advantages(rollout_buffer, accounts.kinds, timeouts)
        n_steps += 1
        callback.update_locals(locals())
        advantages = rollout_buffer.advantages.copy()
        callback.on_rollout_end()
        # Callbacks add intrinsic rewards in this way, and a constant reward must not hide them.
        rollout_buffer.raw_rewards += rollout_buffer.advantages - advantages
        return True

    def _book(
        self, accounts: EpisodeAccounts, constraints: dict[str, Constraint], costs: np.ndarray, dones: np.ndarray
    ) -> None:
        """Enter steps in the episode accounts and in the log."""
        self.ledger, self._accounts = accounts.book(costs, dones), accounts
        self._episode_costs.extend(self.ledger.totals[dones])
        self.total_costs = add_costs(self.total_costs, constraints, costs)
        self.recent_costs = recent_costs(constraints, costs, self._episode_costs)
        record_costs(self.logger, constraints, self.total_costs, self.recent_costs)

    def _default_cost_gamma(self) -> float:
        """The cost critic's discount if ``cost_gamma`` is ``None``."""
        return COST_GAMMA

    def _shape_rollout(self) -> None:
        """A subclass may change the buffer's rewards or the ledger's signals here, after they have been logged."""

    @th.no_grad()
    def _compute_advantages(
        self, buffer: CostRolloutBuffer, kinds: np.ndarray, timeouts: dict[tuple[int, int], Any]
    ) -> th.Tensor:
        """
        Evaluate the critics on a full buffer and compute its advantages.

        :param timeouts: The last observation of each episode that timed out, by step and environment.
        :return: The values of the observations after the last step.
        """
        observations = buffer.flat_observations()
        values, log_probs, _ = self.policy.evaluate_actions(observations, buffer.flat_actions())
        buffer.values, buffer.log_probs = buffer.unflatten(values.flatten()), buffer.unflatten(log_probs)
        buffer.cost_values = buffer.unflatten(self.cost_critic(observations))

        ledger = self.ledger
        cost_gamma = self._default_cost_gamma() if self.cost_gamma is None else self.cost_gamma
        gammas = np.where(kinds == "discounted", self.gamma, cost_gamma)
        # An average changes only by what differs from it. Otherwise ending an episode early would look safe.
        signals = ledger.signals - (kinds == "average") * ledger.signals.mean(axis=(0, 1))
        buffer.raw_rewards = buffer.rewards.copy()
        if timeouts:
            where = tuple(zip(*timeouts, strict=True))
            final_obs = stack_observations(list(timeouts.values()))
            check_finite("terminal observation", final_obs, self.num_timesteps)
            final = obs_as_tensor(final_obs, self.device)
            buffer.rewards[where] += self.gamma * self.policy.predict_values(final).cpu().numpy().ravel()
            signals[where] += gammas * ~ledger.settled[where] * self.cost_critic(final).cpu().numpy()

        last = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        last_values, ends = self.policy.predict_values(last), ledger.dones[..., None] | ledger.settled
        buffer.compute_returns_and_advantage(last_values, ledger.dones[-1])
        last_cost_values = self.cost_critic(last).cpu().numpy()
        buffer.compute_cost_returns_and_advantage(signals, last_cost_values, gammas * ~ends)
        return last_values

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "ledger",
            "_accounts",
            "_episode_costs",
            "recent_costs",
            "_unconstrained",
            "_is_stepping",
        ]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critic", "cost_optimizer"], variables
