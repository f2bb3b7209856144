"""What a limit means, and the ways to write one."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias, get_args

Kind: TypeAlias = Literal["episode", "discounted", "average", "probability"]

#: The ``info`` key that a limit without a key applies to.
DEFAULT_KEY = "cost"


def _as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number such as 25 or 0.05, not {value!r} ({type(value).__name__}).")
    return float(value)


@dataclass(frozen=True)
class Constraint:
    """
    An upper limit on the expected value of one cost.

    :param limit: The most that is allowed, in the units of ``kind``. ``math.inf`` logs the cost without limiting it.
    :param kind: What is limited: the sum per ``"episode"``, that sum ``"discounted"`` by the model's ``gamma``,
        the ``"average"`` per step, or the ``"probability"`` that an episode has a step with a positive cost.
    :param default: The cost of a step whose ``info`` lacks the key. With ``None``, such a step is an error.
    """

    limit: float
    kind: Kind = "episode"
    default: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", _as_number("limit", self.limit))
        if not self.limit > -math.inf:
            raise ValueError(f"limit must be a finite number, or math.inf to only log the cost, not {self.limit}.")
        if self.kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {get_args(Kind)}, not {self.kind!r}.")
        if self.kind == "probability" and not (0 <= self.limit <= 1 or self.limit == math.inf):
            raise ValueError(f"A probability limit must lie between 0 and 1 (5% is 0.05), not {self.limit:g}.")
        if self.default is not None:
            object.__setattr__(self, "default", _as_number("default", self.default))
            if not math.isfinite(self.default):
                raise ValueError(f"default must be a finite number or None, not {self.default}.")


Limit: TypeAlias = float | Constraint | Mapping[str, Any]
CostLimit: TypeAlias = Limit | Mapping[str, Limit]

_FIELDS = [field.name for field in dataclasses.fields(Constraint)]


def _is_single(cost_limit: CostLimit) -> bool:
    """Whether this is one limit, as a number, a ``Constraint`` or its fields, rather than a limit per key."""
    return not isinstance(cost_limit, Mapping) or "limit" in cost_limit


def _as_constraint(name: str, limit: Limit, previous: Constraint | None) -> Constraint:
    if isinstance(limit, Constraint):
        return limit
    fields = limit if isinstance(limit, Mapping) else {**dataclasses.asdict(previous or Constraint(0)), "limit": limit}
    if "limit" not in fields or not set(fields) <= set(_FIELDS):
        raise ValueError(f"{name} has the fields {list(fields)}. It needs 'limit', and may have 'kind' and 'default'.")
    try:
        return Constraint(**fields)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Invalid {name}: {error}") from None


def parse_cost_limit(cost_limit: CostLimit, previous: Mapping[str, Constraint] | None = None) -> dict[str, Constraint]:
    """
    Check a ``cost_limit`` in any of its spellings.

    :param cost_limit: A number, a ``Constraint`` or a dict of its fields; or a dict of those by ``info`` key.
    :param previous: The constraints that it replaces. A bare number keeps their other fields.
    :return: One constraint per ``info`` key.
    """
    previous = previous or {}
    if _is_single(cost_limit):
        return {DEFAULT_KEY: _as_constraint("cost_limit", cost_limit, previous.get(DEFAULT_KEY))}
    assert isinstance(cost_limit, Mapping)
    if not cost_limit:
        raise ValueError("cost_limit is empty. Give a limit for at least one info key, as in {'cost': 25}.")
    for key in cost_limit:
        if not isinstance(key, str):
            raise TypeError(f"The keys of cost_limit name entries of info, so they must be strings, not {key!r}.")
    return {key: _as_constraint(f"cost_limit[{key!r}]", limit, previous.get(key)) for key, limit in cost_limit.items()}


def plain_cost_limit(cost_limit: CostLimit, previous: Mapping[str, Constraint] | None = None) -> float | dict[str, Any]:
    """Check a ``cost_limit`` and write it with floats and dicts alone, so that it can be saved as JSON."""
    plain = {
        key: constraint.limit if constraint == Constraint(constraint.limit) else dataclasses.asdict(constraint)
        for key, constraint in parse_cost_limit(cost_limit, previous).items()
    }
    return plain[DEFAULT_KEY] if _is_single(cost_limit) else plain


def kinds_of(constraints: Mapping[str, Constraint]) -> dict[str, str]:
    """What is limited for each key. Figures are comparable between two sets of limits if this is the same."""
    return {key: constraint.kind for key, constraint in constraints.items()}
