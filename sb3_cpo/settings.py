"""The values that each numeric setting may take."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

_RULES: dict[str, tuple[Callable[[Any], bool], list[str]]] = {
    "a whole number of at least 1": (
        lambda value: isinstance(value, Integral) and int(value) >= 1,
        ["n_steps", "batch_size", "cg_max_steps", "line_search_max_iter", "n_critic_updates", "sub_sampling_factor"],
    ),
    "a number from 0 to 1": (lambda value: 0 <= value <= 1, ["gamma", "cost_gamma", "gae_lambda", "cost_gae_lambda"]),
    "a number between 0 and 1": (lambda value: 0 < value < 1, ["line_search_shrinking_factor"]),
    "a positive number": (lambda value: 0 < value < math.inf, ["target_kl"]),
    "a number of at least 0": (lambda value: 0 <= value < math.inf, ["cg_damping"]),
    "True or False": (lambda value: isinstance(value, bool), ["hold_limit"]),
}


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse settings that training could not use, by name."""
    for allowed, (is_allowed, names) in _RULES.items():
        for name in names:
            if name == "n_steps" and settings[name] is None:
                continue
            if not (isinstance(settings[name], Real) and is_allowed(settings[name])):
                raise ValueError(f"{name} must be {allowed}, not {settings[name]!r}.")
    if settings["n_steps"] == settings["n_envs"] == 1:
        raise ValueError("A rollout needs at least 2 steps, but n_steps and the number of environments are both 1.")
