"""Reading hyperparameter files, and checking what they say against an algorithm's parameters."""

import difflib
import math
import runpy
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_cpo.cli.typed import read_yaml, unquote_numbers
from sb3_cpo.settings import parameters_of

PACKAGED = str(Path(__file__).with_name("hyperparams.yml"))

#: The keys that the zoo or the command uses, with the types of those that are numbers.
_ZOO_KEYS = {
    "n_timesteps": int,
    "n_envs": int,
    "frame_stack": int,
    "noise_std": float,
    "normalize": bool | str | dict,
    **dict.fromkeys(
        ["cost_limit", "callback", "env_kwargs", "env_wrapper", "monitor_kwargs", "noise_type", "vec_env_wrapper"], Any
    ),
}
#: The parameters that the zoo passes itself, and the flags that set them.
_FLAGS = {"env": "--env", "seed": "--seed", "device": "--device", "verbose": "--verbose", "tensorboard_log": "-tb"}
#: The zoo makes a schedule of text such as ``lin_0.001``.
_SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def read_entries(source: str) -> dict[str, Any]:
    """
    Read the settings of every environment.

    :param source: As in the zoo: a YAML file, or a Python file or module with a dict named ``hyperparams``.
    """
    path = Path(source)
    if path.suffix == ".py":
        entries = runpy.run_path(source).get("hyperparams")
    elif path.suffix.lower() in (".yml", ".yaml") or path.is_file():
        with path.open("rb") as file:
            entries = read_yaml(file, source)
    else:
        entries = getattr(import_module(source), "hyperparams", None)
    if not isinstance(entries, dict) or not entries:
        raise ValueError(f"{source} holds no hyperparameters. It needs an environment's id, with settings under it.")
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            raise ValueError(
                f"In {source}, {name!r} is {entry!r}, where an environment's settings should be. "
                "Indent each `key: value` under the environment's id, or under `default:`."
            )
    return {str(name): entry for name, entry in entries.items()}


def find_entry(entries: Mapping[str, Any], env_id: str) -> str | None:
    """The name of the entry for an environment: its id, or else the first pattern that matches it."""
    return env_id if env_id in entries else next((name for name in entries if fnmatchcase(env_id, name)), None)


def check_hyperparams(hyperparams: Mapping[str, Any], algorithm: type[BaseAlgorithm]) -> dict[str, Any]:
    """Refuse unknown keys, and give each value the type of its parameter."""
    types = {name: parameter.annotation for name, parameter in parameters_of(algorithm).items()} | _ZOO_KEYS
    for key in hyperparams:
        if key in _FLAGS:
            raise ValueError(f"{key} is not a hyperparameter. Set it with {_FLAGS[key]}.")
        if key not in types:
            nearest = difflib.get_close_matches(str(key), types, n=1)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It has {sorted(types.keys() - _FLAGS.keys())}."
            raise ValueError(f"{algorithm.__name__} has no hyperparameter {key!r}. {hint}")
    checked = {key: _convert(key, value, types.get(key, Any)) for key, value in hyperparams.items()}
    for key in ("n_timesteps", "n_envs"):
        if checked.get(key, 1) < 1:
            raise ValueError(f"{key} must be at least 1, not {checked[key]}.")
    if "policy" in checked:
        _check_policy(checked["policy"], list(algorithm.policy_aliases))
    return checked


def _check_policy(policy: Any, aliases: list[str]) -> None:
    if policy not in aliases and "." not in str(policy).strip("."):
        raise ValueError(f"policy must be one of {aliases}, or a class as in my_module.MyPolicy, not {policy!r}.")


def _convert(key: str, value: Any, annotation: Any) -> Any:
    allowed = set(get_args(annotation) or [annotation])
    if key == "cost_limit" and value is None:
        raise ValueError("cost_limit has no value. Give a number, or .inf to only log the cost.")
    if key in ("cost_limit", "policy_kwargs"):
        return unquote_numbers(value)
    if bool in allowed and isinstance(value, str):
        value = _TRUTHS.get(value.lower(), value)
        if allowed == {bool} and not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false, not {value!r}.")
    if not allowed & {int, float} or (value is None and NoneType in allowed):
        return value
    return _convert_number(key, unquote_numbers(value), allowed)


def _convert_number(key: str, value: Any, allowed: set[Any]) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and float in allowed:
        return value
    if is_number and math.isfinite(value) and value == int(value):
        return int(value)
    is_schedule = key in _SCHEDULES and (callable(value) or str(value).startswith("lin_"))
    if is_schedule or (key not in _SCHEDULES and not is_number and allowed - {int, float, NoneType}):
        return value
    wanted = "a number such as 0.001 or 1e-3" if float in allowed else "a whole number such as 4096 or 1e6"
    raise ValueError(f"{key} must be {wanted}, not {value!r}.")
