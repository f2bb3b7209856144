"""Running any Stable-Baselines3 model to measure its return and costs."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, TrainFrequencyUnit
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_cpo.constraints import Constraint, CostLimit
from sb3_cpo.costs import check_declared_gamma, choose_constraints, read_costs
from sb3_cpo.report import ConstraintReport, summarize
from sb3_cpo.rollout.acting import make_actor, to_env_actions
from sb3_cpo.rollout.episodes import ENDLESS, EpisodeAccounts, describe_endless
from sb3_cpo.rollout.life_table import block_indices
from sb3_cpo.rollout.stepping import step_env
from sb3_cpo.structure import is_stock_mlp

#: Averages alone need no episode end, so they wait this many steps for one and then report over steps.
AVERAGE_PATIENCE = 10_000
#: The number of steps for which an actor draws its noise at once.
NOISE_STEPS = 1024

#: The environment's actions, from the observations, whether each starts an episode, and the number of steps so far.
Agent: TypeAlias = Callable[[Any, np.ndarray, int], np.ndarray]
#: A step's unnormalised rewards, episode ends and infos.
Step: TypeAlias = tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]


def evaluate_constraints(
    model: BaseAlgorithm,
    env: GymEnv | str,
    n_eval_episodes: int = 50,
    deterministic: bool = False,
    n_eval_steps: int | None = None,
    cost_limit: CostLimit | None = None,
    render: bool = False,
) -> ConstraintReport:
    """
    Run a model and report its return and each cost, with confidence intervals, against its limits.

    :param model: Any Stable-Baselines3 model.
    :param env: An environment, a ``VecEnv`` or an id. It is reset first.
    :param n_eval_episodes: The number of episodes. Each environment plays a fixed share, so as not to favour
        short ones.
    :param deterministic: Whether to take the most likely actions, rather than sample them as training does.
    :param n_eval_steps: Evaluate over this many steps instead of over episodes. All limits must be averages.
    :param cost_limit: The limits, written as for ``CPO``. By default they are the model's or, if it has none, those
        that ``CPO`` would choose for this environment.
    :param render: Whether to render each step.
    """
    check_count(*(("n_eval_episodes", n_eval_episodes) if n_eval_steps is None else ("n_eval_steps", n_eval_steps)))
    if not isinstance(model, BaseAlgorithm):
        raise TypeError(f"evaluate_constraints needs a Stable-Baselines3 model, not {type(model).__name__}.")
    env = model._wrap_env(maybe_make_env(env, verbose=0), monitor_wrapper=False)
    check_for_correct_spaces(env, model.observation_space, model.action_space)
    if hasattr(model, "release_env") and is_training_env(model, env):
        model.release_env()
    quotas = (n_eval_episodes + np.arange(env.num_envs)) // env.num_envs
    with kept_distribution(model.policy), _frozen_statistics(model):
        steps = _play(model, env, deterministic, render)
        trace = _record(steps, model, env, cost_limit, quotas, n_eval_steps)
    return _report(trace, quotas, deterministic)


def check_count(name: str, value: Any) -> None:
    """Refuse a number of episodes or steps that is not a whole number from 1 up."""
    if not (isinstance(value, Real) and float(value) >= 1 and float(value).is_integer()):
        raise ValueError(f"{name} must be at least 1, and a whole number, not {value!r}.")


def discount(
    model: BaseAlgorithm, env: VecEnv, constraints: dict[str, Constraint], cost_limit: CostLimit | None
) -> float:
    """
    The ``gamma`` of the ``"discounted"`` kind.

    :param cost_limit: The limits that the user gave, if any. Those of the environment hold for its own discount only.
    """
    if not hasattr(model, "gamma") and any(constraint.kind == "discounted" for constraint in constraints.values()):
        raise ValueError(f"A discounted limit needs a gamma, which {type(model).__name__} lacks. Set model.gamma.")
    gamma = getattr(model, "gamma", 1.0)
    if cost_limit is None and not getattr(model, "constraints", None):
        check_declared_gamma(env, constraints, gamma)
    return gamma


def is_training_env(model: BaseAlgorithm, env: VecEnv) -> bool:
    """Whether stepping ``env`` steps an environment that the model trains on, under whatever wrappers."""

    def cores(env: VecEnv) -> set[int]:
        core = env.unwrapped
        return {id(part.unwrapped) for part in core.envs} if isinstance(core, DummyVecEnv) else {id(core)}

    return model.env is not None and not cores(model.env).isdisjoint(cores(env))


def acting_part(policy: BasePolicy) -> Any:
    """The module that has the policy's ``action_dist``, if any does."""
    return policy if hasattr(policy, "action_dist") else getattr(policy, "actor", policy)


@contextmanager
def kept_distribution(policy: BasePolicy) -> Iterator[None]:
    """Restore the action distribution afterwards. It holds gSDE's noise, which training may be using."""
    state = getattr(getattr(acting_part(policy), "action_dist", None), "__dict__", {})
    saved = dict(state)
    try:
        yield
    finally:
        state.clear()
        state.update(saved)


@contextmanager
def _frozen_statistics(model: BaseAlgorithm) -> Iterator[None]:
    """Keep the evaluation's steps out of the statistics of the ``VecNormalize`` that the model trains with."""
    if (normalizer := model.get_vec_normalize_env()) is None:
        yield
        return
    training, normalizer.training = normalizer.training, False
    try:
        yield
    finally:
        normalizer.training = training


def _play(model: BaseAlgorithm, env: VecEnv, deterministic: bool, render: bool) -> Iterator[Step]:
    """Step the environment for ever."""
    model.policy.set_training_mode(False)
    agent = _sampler(model, env) if not deterministic and _has_actor(model) else _predictor(model, env, deterministic)
    if model.use_sde and not deterministic:
        agent = _with_new_noise(agent, model)
    normalizer, n_envs = unwrap_vec_normalize(env), env.num_envs
    # A model that trains on normalised observations needs them here too.
    borrowed = model.get_vec_normalize_env() if normalizer is None else None
    obs: Any = env.reset()
    dones = np.ones(n_envs, dtype=bool)
    for step in count():
        actions = agent(obs if borrowed is None else borrowed.normalize_obs(obs), dones, step)
        obs, rewards, dones, infos = step_env(env, actions, (step + 1) * n_envs)
        if render:
            env.render()
        yield rewards if normalizer is None else normalizer.get_original_reward(), dones, infos


def _has_actor(model: BaseAlgorithm) -> bool:
    """Whether ``make_actor`` samples this model's actions: it trains with it, or its ``predict`` does just the same."""
    policy = model.policy
    return hasattr(model, "constraints") or (
        isinstance(policy, ActorCriticPolicy)
        and getattr(model.predict, "__func__", None) is BaseAlgorithm.predict
        and all(getattr(type(policy), name) is getattr(ActorCriticPolicy, name) for name in ("predict", "_predict"))
        and is_stock_mlp(policy)
    )


def _sampler(model: Any, env: VecEnv) -> Agent:
    clip, actor = to_env_actions(model.policy), make_actor(model.policy, NOISE_STEPS, env.num_envs)

    def act(obs: Any, starts: np.ndarray, step: int) -> np.ndarray:
        nonlocal actor
        if step and step % NOISE_STEPS == 0:
            actor = make_actor(model.policy, NOISE_STEPS, env.num_envs)
        return clip(actor.act(obs))

    return act


def _predictor(model: BaseAlgorithm, env: VecEnv, deterministic: bool) -> Agent:
    state = None
    is_masked = "action_masks" in inspect.signature(model.predict).parameters and is_masking_supported(env)

    def act(obs: Any, starts: np.ndarray, step: int) -> np.ndarray:
        nonlocal state
        masks = {"action_masks": get_action_masks(env)} if is_masked else {}
        actions, state = model.predict(obs, state=state, episode_start=starts, deterministic=deterministic, **masks)
        return actions

    return act


def _with_new_noise(agent: Agent, model: Any) -> Agent:
    """Draw gSDE's noise as often as training does, and for each episode, which keeps the episodes independent."""
    if not isinstance(model, OffPolicyAlgorithm):
        period = model.n_steps
    else:
        frequency, unit = model.train_freq  # type: ignore[misc]
        period = frequency if unit == TrainFrequencyUnit.STEP else math.inf
    period = min(period, model.sde_sample_freq) if model.sde_sample_freq > 0 else period
    part = acting_part(model.policy)

    def act(obs: Any, starts: np.ndarray, step: int) -> np.ndarray:
        if step % period == 0:
            part.reset_noise(len(starts))
        elif starts.any():
            old = part.action_dist.exploration_matrices
            part.reset_noise(len(starts))
            part.action_dist.exploration_matrices.data[~starts] = old.data[~starts]
        return agent(obs, starts, step)

    return act


@dataclass
class _Trace:
    """Each step's rewards and costs, and each episode's last ``info`` by step and environment."""

    constraints: dict[str, Constraint] = field(default_factory=dict)
    gamma: float = 1.0
    rewards: list[list[float]] = field(default_factory=list)
    costs: list[list[list[float]]] = field(default_factory=list)
    ends: dict[tuple[int, int], dict[str, Any]] = field(default_factory=dict)
    over_episodes: bool = False


def _record(
    steps: Iterator[Step],
    model: BaseAlgorithm,
    env: VecEnv,
    cost_limit: CostLimit | None,
    quotas: np.ndarray,
    n_eval_steps: int | None,
) -> _Trace:
    """Take steps until each environment has played its quota of episodes, or until there are enough steps."""
    trace, n_envs = _Trace(), env.num_envs
    remaining, starts, oldest = quotas.tolist(), [0] * n_envs, 0
    for step, (rewards, dones, infos) in enumerate(steps, start=1):
        if step == 1:
            trace.constraints = choose_constraints(cost_limit, env, infos, getattr(model, "constraints", None))
            trace.gamma = discount(model, env, trace.constraints, cost_limit)
            needs_ends = [key for key, constraint in trace.constraints.items() if constraint.kind != "average"]
            if needs_ends and n_eval_steps is not None:
                raise ValueError(f"n_eval_steps is for average limits, but those on {needs_ends} need whole episodes.")
            patience = ENDLESS if needs_ends else AVERAGE_PATIENCE
        trace.rewards.append(rewards.tolist())
        trace.costs.append(read_costs(infos, trace.constraints, step * n_envs))
        if True in dones.tolist():
            for index in np.flatnonzero(dones).tolist():
                trace.ends[step - 1, index] = {name: infos[index].get(name) for name in ("episode", "is_success")}
                remaining[index], starts[index] = remaining[index] - 1, step
            oldest, trace.over_episodes = min(starts), n_eval_steps is None and max(remaining) <= 0
        if trace.over_episodes or (
            step - oldest >= patience if n_eval_steps is None else step * n_envs >= n_eval_steps
        ):
            break
    if needs_ends and not trace.over_episodes:
        raise ValueError(describe_endless(needs_ends))
    return trace


def _report(trace: _Trace, quotas: np.ndarray, deterministic: bool) -> ConstraintReport:
    """Add the steps up by episode, or by block."""
    signals = np.dstack([trace.rewards, trace.costs])
    # The return is booked as one more episode sum.
    accounts = EpisodeAccounts([Constraint(np.inf), *trace.constraints.values()], len(quotas), trace.gamma)
    if trace.over_episodes:
        sums, lengths, successes = _by_episode(signals, trace.ends, accounts, quotas)
    else:
        steps = signals.swapaxes(0, 1).reshape(-1, signals.shape[-1])
        lengths, successes = np.bincount(block_indices(len(steps))), []
        sums = np.add.reduceat(steps, lengths.cumsum() - lengths)
    rewards, *costs = (
        sums / np.where((accounts.kinds == "average") | (not trace.over_episodes), lengths[:, None], 1)
    ).T
    by_key = dict(zip(trace.constraints, costs, strict=True))
    succeeded = np.array(successes, dtype=float)
    return summarize(rewards, lengths, by_key, succeeded, trace.constraints, deterministic, trace.over_episodes)


def _by_episode(
    signals: np.ndarray, ends: dict[tuple[int, int], dict[str, Any]], accounts: EpisodeAccounts, quotas: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[Any]]:
    """The sums, lengths and successes of each environment's first episodes, up to its quota."""
    dones = np.zeros(signals.shape[:2], dtype=bool)
    dones[tuple(zip(*ends, strict=True))] = True
    ledger, counted = accounts.book(signals, dones), dones & (dones.cumsum(axis=0) <= quotas)
    sums, lengths = ledger.totals[counted], ledger.ages[counted] + 1
    infos = [info for where, info in ends.items() if counted[where]]
    for row, length, info in zip(sums, lengths, infos, strict=True):
        # As in SB3, Monitor's return counts, since it comes before any wrapper that reshapes the reward.
        if isinstance(info["episode"], dict) and info["episode"].get("l") == length:
            row[0] = info["episode"]["r"]
    return sums, lengths, [info["is_success"] for info in infos if info["is_success"] is not None]
