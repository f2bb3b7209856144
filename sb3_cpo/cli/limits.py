"""Limits on the command line."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sb3_cpo.cli.typed import read_yaml, unquote_numbers
from sb3_cpo.constraints import DEFAULT_KEY, Constraint, CostLimit, parse_cost_limit, plain_cost_limit

#: What applies to ``info["cost"]`` when another algorithm runs and nobody has set a limit.
ONLY_LOGGED = Constraint(math.inf, default=0.0)

_BEFORE_A_KEY = re.compile(r",(?=[^,{}=]+=)")


def read_limits(words: Iterable[str]) -> dict[str, Any]:
    """
    Read and check the words after ``--cost-limit``.

    :param words: Each is ``[KEY=]LIMIT``, or several with commas between.
        A limit is a number, ``NUMBER:KIND``, or a dict of a ``Constraint``'s fields.
    :return: A number or a dict of fields per key.
    """
    limits: dict[str, Any] = {}
    for word in (part.strip(", ") for text in words for part in _BEFORE_A_KEY.split(text)):
        for key, limit in _read_word(word).items():
            if key in limits:
                raise ValueError(f"--cost-limit has two limits on {key!r}. Name each cost, as in heat=40 crash=0.05.")
            limits[key] = limit
    return limits


def _read_word(word: str) -> dict[str, Any]:
    key, _, text = (part.strip() for part in word.rpartition("="))
    if text.startswith("{"):
        limit = unquote_numbers(read_yaml(text, f"--cost-limit {word}"))
    else:
        number, _, kind = text.partition(":")
        limit = {"limit": unquote_numbers(number), "kind": kind} if kind else unquote_numbers(number)
    is_by_key = not key and isinstance(limit, dict) and "limit" not in limit
    limits = limit if is_by_key else {key or DEFAULT_KEY: limit}
    try:
        parse_cost_limit(limits)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot read --cost-limit {word}. Write 25, heat=40 or crash=0.05:probability. {error}"
        ) from None
    return limits


def override_limits(old: CostLimit | None, new: CostLimit | None, replaces: bool = False) -> Any:
    """
    Apply limits on top of others. A bare number keeps its key's kind, and costs that are not named stay limited.

    :param replaces: Whether the old limits are mere defaults, which all give way to a limit on another cost.
    :return: The limits as floats and dicts, or ``None`` if there are none.
    """
    previous = {} if old is None else parse_cost_limit(old)
    given = {} if new in (None, {}) else parse_cost_limit(new, previous)
    limits = given if replaces and given.keys() - previous.keys() else {**previous, **given}
    return plain_cost_limit(as_cost_limit(limits)) if limits else None


def as_cost_limit(constraints: Mapping[str, Constraint]) -> CostLimit:
    """Write limits with their kinds, which a bare number would take from a model, and without a needless key."""
    return constraints[DEFAULT_KEY] if list(constraints) == [DEFAULT_KEY] else constraints


def describe_limit(constraint: Constraint) -> str:
    return f"{constraint.limit:.12g}" + ("" if constraint.kind == "episode" else f":{constraint.kind}")


def describe_limits(constraints: Mapping[str, Constraint]) -> str:
    """Write limits as ``--cost-limit`` takes them."""
    return " ".join(f"{key}={describe_limit(constraint)}" for key, constraint in constraints.items())
