"""Reading costs from ``info``, choosing the limit when the user gave none, and naming costs in the log."""

import difflib
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stable_baselines3.common.logger import HumanOutputFormat, Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_cpo.constraints import DEFAULT_KEY, Constraint, CostLimit, parse_cost_limit

_COST_LIKE = re.compile(r"cost|violat|constraint|crash|collision|collided|unsafe", re.IGNORECASE)


def as_cost(value: Any) -> float:
    """
    Convert a bool, a number, or an array or tensor of one element.

    :raises ValueError: For anything else, and for NaN or infinity.
    """
    if type(value) is float and math.isfinite(value):
        return value
    try:
        cost = value.item() if hasattr(value, "item") else value
        if math.isfinite(cost):
            return float(cost)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ValueError(f"is {value!r}, but a cost must be one finite number. Report each cost under a key of its own")


def describe_missing_key(key: str, info: Mapping[str, Any]) -> str:
    """List the keys that ``info`` has, with the one most likely meant by ``key``."""
    present = [str(name) for name in info if name != "TimeLimit.truncated"]
    nearest = difflib.get_close_matches(key, present, n=1) or _cost_like(present)
    return f"The keys present are {present}." + (f" Did you mean {nearest[0]!r}?" if nearest else "")


def _cost_like(keys: Iterable[Any]) -> list[str]:
    return [key for key in keys if _COST_LIKE.search(str(key))]


def read_costs(
    infos: Sequence[Mapping[str, Any]], constraints: Mapping[str, Constraint], step: int
) -> list[list[float]]:
    """
    Read one step's costs.

    :param infos: One ``info`` per environment.
    :param constraints: The keys to read, with their defaults.
    :param step: The timestep, for error messages.
    :return: Costs of shape ``(n_envs, n_constraints)``.
    """
    if not constraints and any(DEFAULT_KEY in info for info in infos):
        raise ValueError(
            f"info['cost'] turned up at step {step}, but the first step had none, so no limit applies. "
            "Pass cost_limit=Constraint(limit, default=0.0) for a cost that only some steps report."
        )
    rows = []
    for index, info in enumerate(infos):
        row = []
        for key, constraint in constraints.items():
            cost = info.get(key, constraint.default)
            if cost is None and key not in info:
                raise ValueError(
                    f"info[{key!r}] is missing in environment {index} at step {step}. "
                    f"{describe_missing_key(key, info)} Name the right key, as in cost_limit={{key: limit}}; "
                    "compute the cost with CostWrapper(env, cost=...); "
                    "or pass Constraint(limit, default=0.0) if only some steps report it."
                )
            try:
                row.append(as_cost(cost))
            except ValueError as error:
                raise ValueError(f"info[{key!r}] in environment {index} at step {step} {error}.") from None
        rows.append(row)
    return rows


def _metadata(env: VecEnv) -> Mapping[str, Any]:
    return (env.has_attr("metadata") and env.get_attr("metadata", 0)[0]) or {}


def declared_cost_limit(env: VecEnv) -> CostLimit | None:
    """The limit that the environment declares in ``metadata["cost_limit"]``, if any."""
    return _metadata(env).get("cost_limit")


def check_declared_gamma(env: VecEnv, constraints: Mapping[str, Constraint], gamma: float) -> None:
    """Refuse to apply an environment's discounted limits with another discount than its ``metadata["gamma"]``."""
    declared = _metadata(env).get("gamma", gamma)
    if declared != gamma and any(constraint.kind == "discounted" for constraint in constraints.values()):
        raise ValueError(
            f"The environment's limits are on sums discounted by {declared}, but gamma is {gamma}. "
            f"Pass gamma={declared}, or a cost_limit of your own."
        )


def check_wrapped_costs_are_limited(env: VecEnv, keys: Iterable[str]) -> None:
    """Refuse to ignore a cost that ``CostWrapper`` was told to make."""
    if left_out := sorted(set(_metadata(env).get("cost_keys", ())) - set(keys)):
        raise ValueError(
            f"CostWrapper makes the costs {left_out}, but cost_limit has no limit for them. "
            f"Pass one per key, as in cost_limit={{{left_out[0]!r}: 25}}; math.inf logs a cost without limiting it."
        )


def infer_cost_limit(infos: Sequence[Mapping[str, Any]]) -> float | None:
    """
    Choose the limit from a first step, when neither the user nor the environment gave one.

    :return: 0 if the step reports a cost, and ``None`` if it reports nothing like one.
    """
    keys = {key: None for info in infos for key in info}
    if DEFAULT_KEY in keys:
        warnings.warn("No cost_limit was given, so info['cost'] gets a limit of 0.", stacklevel=2)
        return 0.0
    if similar := _cost_like(keys):
        raise ValueError(
            f"The environment reports no info['cost'], but it reports {similar}. To limit that, pass "
            f"cost_limit={{{similar[0]!r}: limit}}, or use CostWrapper(env, cost={similar[0]!r}). "
            f"If it is no cost, cost_limit={{{similar[0]!r}: math.inf}} trains without constraint."
        )
    warnings.warn(
        "The environment reports no info['cost'] and no cost_limit was given, so the agent is unconstrained. "
        "CostWrapper adds a cost to an environment.",
        stacklevel=2,
    )
    return None


def choose_constraints(
    cost_limit: CostLimit | None,
    env: VecEnv,
    infos: Sequence[Mapping[str, Any]],
    previous: Mapping[str, Constraint] | None = None,
) -> dict[str, Constraint]:
    """
    The limits that apply: those given, else the previous ones, else those declared, else those that a step suggests.

    :param cost_limit: The user's limits, if any.
    :param env: The environment.
    :param infos: The ``info`` of each environment's first step.
    :param previous: A model's own limits. A bare number in ``cost_limit`` keeps their other fields.
    """
    if cost_limit is None and previous:
        return dict(previous)
    if cost_limit is None and (cost_limit := declared_cost_limit(env)) is None:
        check_wrapped_costs_are_limited(env, [DEFAULT_KEY])
        cost_limit = infer_cost_limit(infos)
    constraints = {} if cost_limit is None else parse_cost_limit(cost_limit, previous)
    check_wrapped_costs_are_limited(env, constraints)
    return constraints


def log_name(name: str, key: str) -> str:
    """The logger's name for a figure of one cost."""
    return name if key == DEFAULT_KEY else f"{name}/{key}"


def make_room_in_log(logger: Logger, keys: Iterable[str]) -> None:
    """Widen SB3's table for these costs. It cuts long names, and raises if two then look alike."""
    width = 24 + max(map(len, keys), default=0)
    for output in logger.output_formats:
        if isinstance(output, HumanOutputFormat):
            output.max_length = max(output.max_length, width)
