"""Measuring a model's return and costs against its limits."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_cpo.constraints import Constraint, parse_cost_limit
from sb3_cpo.costs import declared_cost_limit, infer_cost_limit, read_costs
from sb3_cpo.on_policy import CostOnPolicyAlgorithm
from sb3_cpo.rollout.acting import make_actor, to_env_actions
from sb3_cpo.rollout.episodes import ENDLESS, EpisodeAccounts, describe_endless
from sb3_cpo.rollout.life_table import block_indices
from sb3_cpo.rollout.stepping import step_env

#: Averages alone need no episode end, so they wait this many steps for one and then report over steps.
AVERAGE_PATIENCE = 10_000


@dataclass(frozen=True)
class ConstraintReport:
    """
    The result of ``evaluate_constraints``. Costs are by ``info`` key, in the units of their limits.

    :param mean_reward: The mean return of an episode, or the mean reward of a step if ``n_episodes`` is 0.
    :param reward_sem: Its standard error. Standard errors are NaN after a single episode.
    :param mean_costs: The mean of each constrained quantity.
    :param cost_sems: Their standard errors.
    :param constraints: The model's limits.
    :param n_episodes: The number of episodes, or 0 for an evaluation over steps.
    :param n_steps: The number of steps that the figures cover.
    :param deterministic: Whether actions were the most likely ones. The limits bind the policy that samples them.
    """

    mean_reward: float
    reward_sem: float
    mean_costs: dict[str, float]
    cost_sems: dict[str, float]
    constraints: dict[str, Constraint]
    n_episodes: int
    n_steps: int
    deterministic: bool

    @property
    def feasible(self) -> bool:
        """Whether no mean is over its limit."""
        return all(self.mean_costs[key] <= constraint.limit for key, constraint in self.constraints.items())

    def __str__(self) -> str:
        size = f"{self.n_episodes} episodes" if self.n_episodes else f"{self.n_steps} steps"
        actions = "deterministic actions (the limits bind sampled ones)" if self.deterministic else "sampled actions"
        lines = [
            f"{size}, {actions}, mean +/- standard error",
            f"{'return' if self.n_episodes else 'reward per step'}: {self.mean_reward:.4g} +/- {self.reward_sem:.2g}",
        ]
        for key, constraint in self.constraints.items():
            verdict = "within" if self.mean_costs[key] <= constraint.limit else "OVER"
            lines.append(
                f"{key}: {self.mean_costs[key]:.4g} +/- {self.cost_sems[key]:.2g}, "
                f"{verdict} the {constraint.kind} limit of {constraint.limit:g}"
            )
        return "\n".join(lines)


def evaluate_constraints(
    model: CostOnPolicyAlgorithm,
    env: GymEnv | str,
    n_eval_episodes: int = 50,
    deterministic: bool = False,
    n_eval_steps: int | None = None,
) -> ConstraintReport:
    """
    Run a model and report its return and each cost, with standard errors, against its limits.

    :param model: The model.
    :param env: An environment, a ``VecEnv`` or an id. It is reset first.
    :param n_eval_episodes: The number of episodes. Each environment plays a fixed share, so as not to favour
        short ones.
    :param deterministic: Whether to take the most likely actions, rather than sample them as training does.
    :param n_eval_steps: Evaluate over this many steps instead of over episodes. All limits must be averages.
    """
    name, size = ("n_eval_episodes", n_eval_episodes) if n_eval_steps is None else ("n_eval_steps", n_eval_steps)
    if not size >= 1:
        raise ValueError(f"{name} must be at least 1, not {size}.")
    if not isinstance(model, CostOnPolicyAlgorithm):
        raise TypeError(f"evaluate_constraints needs a model with limits, such as CPO, not {type(model).__name__}.")
    if env is model.env:
        model._accounts = None  # Its episodes are about to be cut short, so training must reset it.
    env = model._wrap_env(maybe_make_env(env, verbose=0), monitor_wrapper=False)
    check_for_correct_spaces(env, model.observation_space, model.action_space)
    quotas = (n_eval_episodes + np.arange(env.num_envs)) // env.num_envs
    rewards, costs, dones, monitored = [], [], [], {}
    n_ended, ages = np.zeros_like(quotas), np.zeros_like(quotas)

    for step, (reward, done, infos) in enumerate(_play(model, env, deterministic), start=1):
        if step == 1:
            constraints = _constraints(model, env, infos)
            needs_ends = [key for key, constraint in constraints.items() if constraint.kind != "average"]
            if needs_ends and n_eval_steps is not None:
                raise ValueError(f"n_eval_steps is for average limits, but those on {needs_ends} need whole episodes.")
        rewards.append(reward)
        costs.append(read_costs(infos, constraints, step * env.num_envs))
        dones.append(done)
        for index in np.flatnonzero(done):
            # As in SB3, Monitor's return counts, since it comes before any wrapper that reshapes the reward.
            episode = infos[index].get("episode")
            if isinstance(episode, dict) and episode.get("l") == ages[index] + 1:
                monitored[step - 1, index] = episode["r"]
        n_ended, ages = n_ended + done, (ages + 1) * ~done
        if n_eval_steps is not None:
            if step * env.num_envs >= n_eval_steps:
                break
        elif (n_ended >= quotas).all() or (not needs_ends and ages.max() >= AVERAGE_PATIENCE):
            break
        elif ages.max() >= ENDLESS:
            raise ValueError(describe_endless(needs_ends))

    # The return is booked as one more episode sum.
    accounts = EpisodeAccounts([Constraint(np.inf), *constraints.values()], env.num_envs, model.gamma)
    ledger = accounts.book(np.dstack([rewards, costs]), np.array(dones))
    for (step, index), episode_return in monitored.items():
        ledger.totals[step, index, 0] = episode_return
    over_episodes = n_eval_steps is None and (n_ended >= quotas).all()
    if over_episodes:
        counted = ledger.dones & (ledger.dones.cumsum(axis=0) <= quotas)
        sums, lengths = ledger.totals[counted], ledger.ages[counted] + 1
    else:
        steps = ledger.signals.swapaxes(0, 1).reshape(ledger.dones.size, -1)
        lengths = np.bincount(block_indices(len(steps)))
        sums = np.add.reduceat(steps, lengths.cumsum() - lengths)
    means, sems = _ratio(sums, np.where((accounts.kinds == "average") | (not over_episodes), lengths[:, None], 1))
    return ConstraintReport(
        mean_reward=means[0],
        reward_sem=sems[0],
        mean_costs=dict(zip(constraints, means[1:], strict=True)),
        cost_sems=dict(zip(constraints, sems[1:], strict=True)),
        constraints=constraints,
        n_episodes=len(sums) if over_episodes else 0,
        n_steps=int(lengths.sum()),
        deterministic=deterministic,
    )


def _constraints(model: CostOnPolicyAlgorithm, env: VecEnv, infos: list[dict[str, Any]]) -> dict[str, Constraint]:
    """The model's limits or, if it has none yet, those that training on this environment would choose."""
    if model.constraints:
        return model.constraints
    cost_limit = declared_cost_limit(env)
    cost_limit = infer_cost_limit(infos) if cost_limit is None else cost_limit
    return {} if cost_limit is None else parse_cost_limit(cost_limit)


def _play(
    model: CostOnPolicyAlgorithm, env: VecEnv, deterministic: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]]:
    """Yield each step's unnormalised rewards, episode ends and infos, for ever."""
    # gSDE keeps its noise in the distribution, and training may be in the middle of using it.
    policy = copy(model.policy)
    policy.action_dist = copy(policy.action_dist)
    policy.set_training_mode(False)
    normalizer, clip = unwrap_vec_normalize(env), to_env_actions(policy)
    noise_period = model.sde_sample_freq if model.sde_sample_freq > 0 else model.n_steps
    obs: Any = env.reset()
    dones = np.zeros(env.num_envs, dtype=bool)
    for step in count():
        if step % model.n_steps == 0:
            actor = make_actor(policy, model.n_steps, env.num_envs)
        if model.use_sde:
            # New noise for each episode keeps the episodes independent.
            _renew_noise(policy, dones | (step % noise_period == 0))
        actions = model.predict(obs, deterministic=True)[0] if deterministic else clip(actor.act(obs))
        obs, rewards, dones, infos = step_env(env, actions, (step + 1) * env.num_envs)
        yield rewards if normalizer is None else normalizer.get_original_reward(), dones, infos


def _renew_noise(policy: Any, which: np.ndarray) -> None:
    """Draw new gSDE noise for some of the environments."""
    if which.any():
        old = policy.action_dist.exploration_matrices
        policy.reset_noise(len(which))
        if not which.all():
            policy.action_dist.exploration_matrices.data[~which] = old.data[~which]


def _ratio(sums: np.ndarray, sizes: np.ndarray) -> tuple[list[float], list[float]]:
    """``sum(sums) / sum(sizes)`` over independent rows, and its standard error by the delta method."""
    means = sums.sum(axis=0) / sizes.sum(axis=0)
    residuals = (sums - means * sizes) / sizes.mean(axis=0)
    sems = residuals.std(axis=0, ddof=1) / len(sums) ** 0.5 if len(sums) > 1 else np.full(len(means), np.nan)
    return means.tolist(), sems.tolist()
