"""The figures about costs that training logs, whichever algorithm trains."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from stable_baselines3.common.logger import Logger

from sb3_cpo.constraints import Constraint
from sb3_cpo.costs import log_name, make_room_in_log


def add_costs(totals: Mapping[str, float], keys: Iterable[str], costs: np.ndarray) -> dict[str, float]:
    """Each key's total after further steps, whose raw costs have the shape ``(n_steps, n_envs, n_constraints)``."""
    return {**totals, **{key: totals.get(key, 0.0) + float(costs[..., index].sum()) for index, key in enumerate(keys)}}


def recent_costs(
    constraints: Mapping[str, Constraint], steps: np.ndarray, episodes: Sequence[np.ndarray]
) -> dict[str, float]:
    """
    Each cost's mean in the units of its limit. One that needs a finished episode is left out until there is one.

    :param steps: The latest raw costs, for averages, of shape ``(n_steps, n_envs, n_constraints)``.
    :param episodes: The latest episodes' totals, for the other kinds.
    """
    means = {}
    for index, (key, constraint) in enumerate(constraints.items()):
        recent = steps if constraint.kind == "average" else np.array(episodes)
        if recent.size:
            means[key] = float(recent[..., index].mean())
    return means


def record_costs(
    logger: Logger, constraints: Mapping[str, Constraint], totals: Mapping[str, float], means: Mapping[str, float]
) -> None:
    """Record each cost's total, its limit and its recent mean."""
    make_room_in_log(logger, constraints)
    for key, constraint in constraints.items():
        logger.record(log_name("rollout/total_cost", key), totals[key])
        logger.record(log_name("rollout/cost_limit", key), constraint.limit)
        if key in means:
            logger.record(log_name("rollout/ep_cost_mean", key), means[key])
