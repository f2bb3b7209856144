"""Constrained Policy Optimization."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs, Schedule
from stable_baselines3.common.utils import explained_variance

from sb3_cpo.buffers import CostRolloutBuffer
from sb3_cpo.constraints import CostLimit
from sb3_cpo.costs import log_name
from sb3_cpo.critics import fit_critic, is_flat
from sb3_cpo.notices import warn_if_no_episode_ended, warn_if_over
from sb3_cpo.on_policy import CostOnPolicyAlgorithm
from sb3_cpo.planning import Plan, plan_step
from sb3_cpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_cpo.rollout.episodes import ENDLESS, sums_vary
from sb3_cpo.rollout.life_table import LifeTable, Measurement, block_indices
from sb3_cpo.rollout.setbacks import Setbacks
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.safeguards import (
    FADE_MOVE,
    Evidence,
    Safeguards,
    cost_lambdas,
    critic_epochs,
    extra_damping,
    noise_ceiling,
    noise_floor,
    noise_resistance,
    return_lambda,
    weigh_evidence,
    whitening,
)
from sb3_cpo.scaling import ObservationScaler
from sb3_cpo.shaping import CostPredictor, cost_ahead
from sb3_cpo.structure import (
    actor_layers,
    critic_layers,
    find_actor_parameters,
    flat_features,
    is_small,
    is_stock_mlp,
    take,
)
from sb3_cpo.threads import threads_for
from sb3_cpo.trust_region.cross_fit import SignalShare, split_in_halves
from sb3_cpo.trust_region.directions import Directions, default_steps, find_directions, natural_gradients
from sb3_cpo.trust_region.fisher import make_fisher_product
from sb3_cpo.trust_region.line_search import line_search
from sb3_cpo.trust_region.subproblem import StepKind
from sb3_cpo.trust_region.surrogate import Surrogate

SelfCPO = TypeVar("SelfCPO", bound="CPO")


class CPO(CostOnPolicyAlgorithm):
    """
    Constrained Policy Optimization (CPO): maximise the return while each cost stays under its limit.

    Paper: https://arxiv.org/abs/1705.10528

    :param policy: The policy model to use (MlpPolicy, CnnPolicy, MultiInputPolicy, or an ``ActorCriticPolicy``)
    :param env: The environment to learn from (if registered in Gymnasium, can be str)
    :param cost_limit: The limit on ``info["cost"]``, as a number (the sum per episode) or a ``Constraint``;
        or a dict of those by ``info`` key. By default, the limit that the environment declares
        in ``metadata["cost_limit"]``, or else 0.
    :param learning_rate: The critics' learning rate. It can be a function of the progress remaining (from 1 to 0)
    :param n_steps: The number of steps to run in each environment per update. By default, 4096 over all of them
    :param batch_size: Minibatch size for the critics
    :param gamma: Discount factor of the return, and of ``"discounted"`` limits
    :param cost_gamma: The cost critic's discount factor for the other kinds of limit. It shapes the estimate of
        a cost's slope, not what is limited. By default 0.99, or up to 0.997 where episodes are long and never end early
    :param cg_max_steps: The number of steps of the conjugate gradient solver. By default from 2 to 10,
        by the kind and size of the network
    :param cg_damping: Damping added to the Fisher matrix. It is raised while a rollout says little
    :param line_search_shrinking_factor: Step-size reduction factor for the line search
    :param line_search_max_iter: Maximum number of steps that the line search tries
    :param n_critic_updates: Number of passes over the rollout for the critics. By default 3, or 6 where episodes
        can end early
    :param gae_lambda: Factor for trade-off of bias vs variance for Generalized Advantage Estimator.
        The critics' targets use it as it is. The return's slope starts with it, and may end ``learn`` with a lower one
    :param cost_gae_lambda: The same for the costs' slopes. It may rise late in ``learn``, and if a cost keeps rising
    :param use_sde: Whether to use generalized State Dependent Exploration (gSDE) instead of action noise exploration
    :param sde_sample_freq: Sample a new noise matrix every n steps when using gSDE (-1: once per rollout)
    :param rollout_buffer_class: A subclass of ``CostRolloutBuffer``. If ``None``, it is selected automatically
    :param rollout_buffer_kwargs: Keyword arguments to pass to the rollout buffer on creation
    :param target_kl: The most that an update may change the policy, as the mean KL divergence of the whole action.
        TRPO's parameter of this name is per action dimension
    :param sub_sampling_factor: The conjugate gradient solver uses one sample in this many
    :param hold_limit: Whether to allow for sampling noise, so that the limits hold during training.
        ``False`` gives the paper's plain update
    :param stats_window_size: The number of episodes that the logged means cover
    :param tensorboard_log: The log location for tensorboard (if None, no logging)
    :param policy_kwargs: Additional arguments to be passed to the policy on creation
    :param verbose: Verbosity level: 0 for no output, 1 for info messages, 2 for debug messages
    :param seed: Seed for the pseudo random generators
    :param device: Device (cpu, cuda, ...) on which the code should be run. "auto" uses a GPU if there is one
    :param normalize_advantage: Accepted as in TRPO. Either way, advantages are centred and their scale has no effect
    :param shaping_weight: Cost shaping: limit each cost plus this times the learnt chance of a cost soon after
    :param shaping_horizon: How many steps "soon" is
    :param _init_setup_model: Whether or not to build the network at the creation of the instance
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        cost_limit: CostLimit | None = None,
        learning_rate: float | Schedule = 2e-3,
        n_steps: int | None = None,
        batch_size: int = 512,
        gamma: float = 0.99,
        cost_gamma: float | None = None,
        cg_max_steps: int | None = None,
        cg_damping: float = 0.05,
        line_search_shrinking_factor: float = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int | None = None,
        gae_lambda: float = 0.95,
        cost_gae_lambda: float = 0.9,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[CostRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float = 0.03,
        sub_sampling_factor: int = 3,
        hold_limit: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        normalize_advantage: bool = True,
        shaping_weight: float = 0.0,
        shaping_horizon: int = 5,
        _init_setup_model: bool = True,
    ):
        self.batch_size = batch_size
        self.cg_max_steps = cg_max_steps
        self.cg_damping = cg_damping
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        self.n_critic_updates = n_critic_updates
        self.target_kl = target_kl
        self.sub_sampling_factor = sub_sampling_factor
        self.hold_limit = hold_limit
        self.cost_gae_lambda = cost_gae_lambda
        self.normalize_advantage = normalize_advantage
        self.shaping_weight = shaping_weight
        self.shaping_horizon = shaping_horizon
        super().__init__(
            policy=policy,
            env=env,
            cost_limit=cost_limit,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gamma=gamma,
            cost_gamma=cost_gamma,
            gae_lambda=gae_lambda,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
        )

    def _setup_model(self) -> None:
        super()._setup_model()
        self.observation_scaler = ObservationScaler(self.policy).to(self.device)
        if self.use_sde:
            # The noise depends on the actor's features. Unless gradients follow that, the KL is underestimated.
            self.policy.action_dist.learn_features = True  # type: ignore[attr-defined]

    def _setup_costs(self, kinds: dict[str, str]) -> None:
        super()._setup_costs(kinds)
        self.life_table = LifeTable(len(kinds))
        self.cost_tracker = CostTracker(len(kinds))
        self.setbacks = Setbacks(len(kinds))
        self.signal_share = SignalShare(1 + len(kinds))
        self.cost_predictor = CostPredictor(self._make_cost_network)

    @property
    def safeguards(self) -> Safeguards:
        """The additions to the paper's update that are in use."""
        return Safeguards(*(self.hold_limit for _ in fields(Safeguards)))

    @property
    def _limits(self) -> np.ndarray:
        return np.array([constraint.limit for constraint in self.constraints.values()])

    @property
    def _evidence(self) -> Evidence:
        return weigh_evidence(self.cost_tracker, self._limits, self.signal_share)

    @property
    def _budget(self) -> int:
        """The number of steps that this call to ``learn`` takes."""
        return max(self._total_timesteps - self._num_timesteps_at_start, 1)

    @property
    def _progress(self) -> float:
        """The share of the budget that was spent before the current rollout."""
        done = self.num_timesteps - self.n_steps * self.n_envs - self._num_timesteps_at_start
        return min(max(done, 0) / self._budget, 1.0)

    @property
    def _critic_passes(self) -> int:
        """Where episodes can end early, the values have a cliff before each end, which takes more passes to fit."""
        return self.n_critic_updates or (6 if self.life_table.lengths_vary else 3)

    @property
    def _is_shaping(self) -> bool:
        return bool(self.shaping_weight and self._kinds)

    def _has_kind(self, kind: str) -> np.ndarray:
        return np.array([own == kind for own in self._kinds.values()], dtype=bool)

    def _default_cost_gamma(self) -> float:
        """
        Look about an episode ahead, from 100 to 333 steps: a critic that looks further learns a rare cost sooner.

        Beyond an episode, it would miss that a cost which is put off for long enough is never paid. And where
        episodes can end early, it would make that look better than the return's critic, with ``gamma``, makes it.
        """
        length = 0 if self.life_table.lengths_vary else self.life_table.longest
        return 1 - 1 / min(max(length, 100), 333)

    def _shape_rollout(self) -> None:
        if self._is_shaping and self.cost_predictor.is_fitted:
            chances = self.cost_predictor.chances(self.rollout_buffer.flat_observations())
            # For a cost that has never varied, the chances differ by nothing but the classifier's errors.
            bonus = self.shaping_weight * ~is_flat(self.cost_critic.layers) * self.rollout_buffer.unflatten(chances)
            self.ledger = replace(self.ledger, signals=self.ledger.signals + bonus)

    def _compute_advantages(self, buffer: CostRolloutBuffer, *args: Any) -> th.Tensor:
        buffer.advantage_lambda = return_lambda(
            buffer.gae_lambda, self._progress, self.life_table.lengths_vary, self._evidence, self.safeguards
        )
        return super()._compute_advantages(buffer, *args)

    def train(self) -> None:
        """Update the policy and the critics with the current rollout."""
        if self._costs_changed():
            return  # A callback named other costs, of which this rollout says nothing.
        self._update_learning_rate([self.policy.optimizer, self.cost_optimizer])
        whitened = whitening(self._evidence, self.safeguards)
        with threads_for(self.policy), self._standardized_observations(whitened) as observations:
            measurement = self._measure_costs()
            flat = self._find_flat_signals()
            surrogate = self._make_surrogate(observations, measurement, flat)
            directions = self._find_directions(surrogate, whitened)
            plan = self._plan_step(directions, measurement)
            floor = self._noise_floor()
            if self._search(surrogate, directions, plan) and floor is not None:
                self._steer_noise(floor, plan)
            self._fit_critics(observations, surrogate.parameters, flat)
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.exp().mean().item())

    @contextmanager
    def _standardized_observations(self, whitened: float) -> Iterator[PyTorchObs]:
        """Yield the rollout's observations, in the units that the networks take until the block ends."""
        observations, scaler = self.rollout_buffer.flat_observations(), self.observation_scaler
        if not scaler.sizes:
            yield observations
            return
        layers: list[Any] = [actor_layers(self.policy)[0], critic_layers(self.policy)[0], self.cost_critic.layers[0]]
        are_new = [*2 * [scaler.is_unscaled(layers[0])], bool(self._kinds) and self.life_table.is_empty]
        if self._is_shaping:
            layers.append(self.cost_predictor.network.layers[0])
            are_new.append(not self.cost_predictor.is_fitted)
        scaler.update(observations, layers, are_new)
        with scaler.standardized(observations, layers, whitened) as standardized:
            yield standardized

    def _measure_costs(self) -> Measurement:
        """Estimate what the policy that collected the rollout costs."""
        if self.ledger.ages[0].max() < ENDLESS // 10 <= self.ledger.ages.max() + 1:
            warn_if_no_episode_ended(self._kinds, self.life_table)
        measurement = self.life_table.measure(self.ledger, self._has_kind("average"))
        self.cost_tracker.observe(measurement)
        self.setbacks.observe(self.cost_tracker, self._limits, self._evidence.is_precise)
        return measurement

    def _find_flat_signals(self) -> np.ndarray:
        """
        For the reward and each cost, whether its sum has been the same whatever the agent did.

        Its advantages are then nothing but the critic's errors, which the trust region would blow up to a full step.
        """
        varies = sums_vary(
            self.rollout_buffer.raw_rewards, self.ledger, self._kinds.values(), self.life_table.lengths_vary
        )
        # A critic stays flat until its signal first varies.
        return ~varies & np.append(is_flat(self.policy.value_net), is_flat(self.cost_critic.layers))[: len(varies)]

    def _make_surrogate(self, observations: PyTorchObs, measurement: Measurement, flat: np.ndarray) -> Surrogate:
        """Centre the advantages, and put those of each cost in the units of its limit."""
        buffer = self.rollout_buffer
        lambdas = cost_lambdas(
            self.cost_gae_lambda,
            self._progress,
            self.life_table.lengths_vary,
            self.setbacks.doubts,
            self._evidence,
            self.safeguards,
        )
        advantages = np.dstack([buffer.advantages, buffer.cost_advantages_for(lambdas)])
        weights = np.dstack([np.ones_like(buffer.advantages), self.ledger.weights])
        means = (weights * advantages).sum(axis=(0, 1)) / np.maximum(weights.sum(axis=(0, 1)), np.finfo(float).tiny)
        advantages = ~flat * weights * (advantages - means) * [1.0, *measurement.horizon]
        actions = buffer.flat_actions()
        parameters = find_actor_parameters(self.policy, observations, actions)
        return Surrogate(self.policy, parameters, observations, actions, buffer.flatten(advantages.astype(np.float32)))

    def _find_directions(self, surrogate: Surrogate, whitened: float) -> Directions:
        """Solve for the natural gradients of the return and of each cost."""
        n_samples = len(surrogate.actions)
        halves = th.stack([surrogate.gradients(half) for half in split_in_halves(block_indices(n_samples))])
        subset = take(surrogate.observations, th.randperm(n_samples)[:: self.sub_sampling_factor])
        damping = self.cg_damping * extra_damping(whitened, self._evidence, self.safeguards)
        rough = make_fisher_product(self.policy, surrogate.parameters, subset)
        preconditioner = rough.preconditioner(damping)
        steps = self.cg_max_steps or default_steps(preconditioner, is_small(self.policy), self.policy.features_dim)
        solve = partial(
            natural_gradients, fisher=rough, damping=damping, max_steps=steps, preconditioner=preconditioner
        )
        fisher = make_fisher_product(self.policy, surrogate.parameters, surrogate.observations)
        return find_directions(halves, solve, fisher, damping)

    def _plan_step(self, directions: Directions, measurement: Measurement) -> Plan:
        """Solve the subproblem in the span of the directions."""
        return plan_step(
            directions,
            measurement,
            self._limits,
            self._has_kind("probability"),
            self.target_kl,
            self._progress,
            self.cost_tracker,
            self.signal_share,
            self.safeguards,
        )

    def _search(self, surrogate: Surrogate, directions: Directions, plan: Plan) -> bool:
        """Take as much of the step as the sampled KL and surrogates allow, and return whether that is any."""
        # Where a cost is at its limit, a rise within the surrogate's own standard error is no reason to stay put.
        leeway = self.hold_limit * np.append(0, surrogate.standard_errors(plan.max_kl)[1:])
        trials = []

        def accept(fraction: float) -> bool:
            kl, changes = surrogate.evaluate()
            trials.append((kl, changes[0]))
            return plan.accepts(fraction, kl, changes - leeway)

        step = directions.to_parameters(plan.solution.step)
        # Rescaling a first layer can change the policy so much that the rollout no longer describes it.
        is_stale = surrogate.distance_from(self.rollout_buffer.flatten(self.rollout_buffer.log_probs)) > self.target_kl
        attempts = self.line_search_max_iter if plan.solution.step.any() and not is_stale else 0
        fraction = line_search(surrogate.parameters, step, accept, self.line_search_shrinking_factor, attempts)
        self.cost_tracker.expect(fraction * plan.changes)
        self._log_step(plan, fraction, *(trials[-1] if fraction else (0.0, 0.0)))
        return fraction > 0

    def _noise_floor(self) -> th.Tensor | None:
        """A Gaussian's floor for the coming step, never above its present noise. Frozen noise has none."""
        log_std = getattr(self.policy, "log_std", None)
        if log_std is None or not log_std.requires_grad:
            return None
        return log_std.detach().clamp(max=self.policy.log_std_init + noise_floor(self._progress))

    @th.no_grad()
    def _steer_noise(self, floor: th.Tensor, plan: Plan) -> None:
        """After a step, move the noise down toward its ceiling, or back up toward its floor."""
        log_std: th.Tensor = self.policy.log_std
        n_actions = get_action_dim(self.action_space)
        evidence, use = self._evidence, self.safeguards
        n_updates = self._budget / (self.n_steps * self.n_envs)
        ceiling = self.policy.log_std_init + noise_ceiling(self._progress, n_updates, evidence, use)
        # ``shrinking`` leaves this much of the full trust region free by the time that the ceiling falls.
        log_std -= (log_std - ceiling).clamp(0, FADE_MOVE * (self.target_kl / n_actions) ** 0.5)
        # Less noise may be the only way under a limit, so nothing resists it while a cost is near or over one.
        if (plan.costs + plan.margins / 2 <= self._limits).all():
            most = noise_resistance(n_actions, evidence, use) * (plan.max_kl / n_actions) ** 0.5
            log_std += (floor - log_std).clamp(0, most)

    def _log_step(self, plan: Plan, fraction: float, kl: float, gain: float) -> None:
        self.logger.record("train/kl_divergence_loss", kl)
        self.logger.record("train/policy_objective", gain)
        self.logger.record("train/is_line_search_success", float(fraction > 0))
        self.logger.record("train/step_kind", int(plan.solution.kind if fraction else StepKind.NONE))
        per_cost = {
            "cost_estimate": plan.costs,
            "cost_margin": plan.margins,
            "predicted_cost": plan.costs + fraction * plan.changes + self.cost_tracker.drift,
            "multiplier": plan.solution.multipliers,
        }
        for name, values in per_cost.items():
            for key, value in zip(self._kinds, values.tolist(), strict=True):
                self.logger.record(log_name(f"train/{name}", key), value)

    def _fit_critics(self, observations: PyTorchObs, actor_parameters: list[th.nn.Parameter], flat: np.ndarray) -> None:
        """Regress the critics on the rollout's returns, leaving alone whatever the actor uses."""
        buffer, policy, critic = self.rollout_buffer, self.policy, self.cost_critic
        is_mlp = is_stock_mlp(policy)
        options: dict[str, Any] = {
            "observations": flat_features(policy, observations) if is_mlp else observations,
            "frozen": set(actor_parameters),
            "n_epochs": critic_epochs(self._critic_passes, self._evidence, self.safeguards),
            "batch_size": self.batch_size,
        }
        returns = buffer.flatten(buffer.returns)
        predict = critic_layers(policy) if is_mlp else policy.predict_values
        loss = fit_critic(
            predict, policy.value_net, policy.optimizer, returns, th.ones_like(returns), flat[:1], **options
        )
        self.logger.record("train/value_loss", loss)
        self.logger.record(
            "train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        )
        if self._kinds:
            counts = buffer.flatten(self.ledger.weights > 0)
            loss = fit_critic(
                list(critic.layers) if is_mlp else critic,
                critic.layers,
                self.cost_optimizer,
                buffer.flatten(buffer.cost_returns),
                counts,
                flat[1:],
                **options,
            )
            self.logger.record("train/cost_value_loss", loss)
        if self._is_shaping:
            labels, known = map(buffer.flatten, cost_ahead(buffer.costs, self.ledger.dones, self.shaping_horizon))
            self._update_learning_rate(self.cost_predictor.optimizer)
            self.cost_predictor.fit(observations, labels, known, self._critic_passes, self.batch_size)

    def learn(
        self: SelfCPO,
        total_timesteps: int = 200_000,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfCPO:
        """Train the model, with the arguments of SB3's ``learn``."""
        name = tb_log_name or self._algorithm_name()
        super().learn(total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar)
        warn_if_no_episode_ended(self._kinds, self.life_table)
        if not (self._costs_changed() or self.life_table.is_empty):
            warn_if_over(dict(zip(self._kinds, self._limits, strict=True)), self.recent_costs, self.cost_tracker.level)
        return self

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        own = ["observation_scaler", "life_table", "cost_tracker", "setbacks", "signal_share", "cost_predictor"]
        return state_dicts + own, variables
