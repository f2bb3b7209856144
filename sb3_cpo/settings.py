"""The values that each setting may take."""

import difflib
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from torch import nn

from sb3_cpo.buffers import CostRolloutBuffer
from sb3_cpo.structure import observation_parts

#: For each description of what is allowed, its test and the settings that it applies to.
Rules = dict[str, tuple[Callable[[Any], bool], list[str]]]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_whole(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _is_rate(value: Any) -> bool:
    first = float(value(1.0)) if callable(value) else value
    return _is_number(first) and first >= 0


def _is_device(value: Any) -> bool:
    try:
        return value == "auto" or bool(th.device(value))
    except RuntimeError:
        return False


def _is_net_arch(value: Any) -> bool:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]  # SB3 still takes this spelling.
    networks = value if isinstance(value, dict) else {"pi": value}
    return networks.keys() <= {"pi", "vf"} and all(
        isinstance(sizes, list | tuple) and all(_is_whole(size, 1) for size in sizes) for sizes in networks.values()
    )


_RULES: Rules = {
    "a whole number of at least 1": (
        lambda value: _is_whole(value, 1),
        [
            "batch_size",
            "line_search_max_iter",
            "sub_sampling_factor",
            "shaping_horizon",
            "stats_window_size",
        ],
    ),
    "a whole number of at least 1, or None": (
        lambda value: value is None or _is_whole(value, 1),
        ["n_steps", "cg_max_steps", "n_critic_updates"],
    ),
    "a whole number of steps, or -1 for once per rollout": (lambda value: _is_whole(value, -1), ["sde_sample_freq"]),
    "a whole number from 0 to 2**32 - 1, or None": (
        lambda value: value is None or (_is_whole(value, 0) and value < 2**32),
        ["seed"],
    ),
    "a whole number such as 0, 1 or 2": (lambda value: isinstance(value, Integral), ["verbose"]),
    "a number of steps": (lambda value: value == math.inf or (_is_number(value) and value >= 0), ["total_timesteps"]),
    "a number from 0 to 1": (
        lambda value: _is_number(value) and 0 <= value <= 1,
        ["gamma", "gae_lambda", "cost_gae_lambda"],
    ),
    "a number from 0 to 1, or None": (
        lambda value: value is None or (_is_number(value) and 0 <= value <= 1),
        ["cost_gamma"],
    ),
    "a number between 0 and 1": (lambda value: _is_number(value) and 0 < value < 1, ["line_search_shrinking_factor"]),
    "a positive number": (lambda value: _is_number(value) and value > 0, ["target_kl"]),
    "a number of at least 0": (lambda value: _is_number(value) and value >= 0, ["cg_damping", "shaping_weight"]),
    "a number of at least 0, or a dict of them by cost": (
        lambda value: all(_is_number(x) and x >= 0 for x in (value.values() if isinstance(value, dict) else [value])),
        ["penalty"],
    ),
    "a number of at least 0, or a function from the progress remaining to one": (_is_rate, ["learning_rate"]),
    "True or False": (_is_switch, ["hold_limit", "use_sde", "normalize_advantage"]),
    "a dict, or None": (
        lambda value: value is None or isinstance(value, Mapping),
        ["policy_kwargs", "rollout_buffer_kwargs"],
    ),
    "a subclass of sb3_cpo.buffers.CostRolloutBuffer, or None": (
        lambda value: value is None or _is_subclass(value, CostRolloutBuffer),
        ["rollout_buffer_class"],
    ),
    "a folder's path, or None": (
        lambda value: value is None or isinstance(value, str | os.PathLike),
        ["tensorboard_log"],
    ),
    "'auto', or a torch device such as 'cpu' or 'cuda:0'": (_is_device, ["device"]),
}

_POLICY_RULES: Rules = {
    "a list of layer sizes such as [64, 64], or a dict of such lists for 'pi' and 'vf'": (
        lambda value: value is None or _is_net_arch(value),
        ["net_arch"],
    ),
    "a class, not its name or an instance": (
        lambda value: callable(value) and not isinstance(value, nn.Module),
        ["activation_fn", "features_extractor_class", "optimizer_class"],
    ),
    "a dict, or None": (
        lambda value: value is None or isinstance(value, Mapping),
        ["features_extractor_kwargs", "optimizer_kwargs"],
    ),
    "a finite number": (_is_number, ["log_std_init"]),
    "True, False or None": (lambda value: value is None or _is_switch(value), ["relu_critic"]),
    "True or False": (
        _is_switch,
        ["ortho_init", "full_std", "use_expln", "squash_output", "share_features_extractor", "normalize_images"],
    ),
}


def _apply(rules: Rules, settings: Mapping[str, Any], label: str = "{}") -> None:
    for allowed, (is_allowed, names) in rules.items():
        for name in filter(settings.__contains__, names):
            message = f"{label.format(name)} must be {allowed}, not {settings[name]!r}."
            try:
                is_valid = is_allowed(settings[name])
            except (TypeError, ValueError) as error:
                raise ValueError(message) from error
            if not is_valid:
                raise ValueError(message)


def _public(attribute: str) -> str:
    """The parameter that SB3 keeps in an attribute."""
    return "stats_window_size" if attribute == "_stats_window_size" else attribute


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse settings that training could not use. ``settings`` may lack some names, and may have others."""
    settings = {_public(name): value for name, value in settings.items()}
    if "clip_range" in settings and settings.get("target_kl") is None:
        settings.pop("target_kl", None)  # PPO's may be left out.
    _apply(_RULES, settings)
    if settings.get("n_steps") == settings.get("n_envs") == 1:
        raise ValueError("A rollout needs at least 2 steps, but n_steps and the number of environments are both 1.")
    if settings.get("shaping_weight") and settings["shaping_horizon"] > (settings["n_steps"] or math.inf):
        raise ValueError(
            f"shaping_horizon must be at most n_steps, {settings['n_steps']}, not {settings['shaping_horizon']}."
        )


def parameters_of(algorithm: type) -> dict[str, inspect.Parameter]:
    """A constructor's parameters, with those that it passes on to its base classes as ``**kwargs``."""
    parameters: dict[str, inspect.Parameter] = {}
    for base in algorithm.__mro__:
        if "__init__" in vars(base):
            parameters = dict(inspect.signature(base).parameters) | parameters
            if parameters.pop("kwargs", None) is None:
                break
    return parameters


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Python's own values for those settings that are NumPy scalars or paths, which SB3 refuses or pickles."""
    return {
        name: value.item() if isinstance(value, np.generic) else os.fspath(value)
        for name, value in settings.items()
        if isinstance(value, np.generic | os.PathLike) and any(_public(name) in names for _, names in _RULES.values())
    }


def check_names(owner: str, given: Iterable[str], names: Collection[str], also_allowed: Collection[str] = ()) -> None:
    """Refuse a keyword that is not among ``names``, and suggest the nearest."""
    for name in given:
        if name not in names and name not in also_allowed:
            guess = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(str(name), names, n=1))
            raise TypeError(f"{owner} has no setting {name!r}.{guess} It takes {', '.join(sorted(names))}.")


def is_supported_policy(policy_class: Any) -> bool:
    """Whether this is an ``ActorCriticPolicy`` that is not recurrent."""
    return (
        _is_subclass(policy_class, ActorCriticPolicy)
        and "lstm_states" not in inspect.signature(policy_class.forward).parameters
    )


def check_policy(policy: Any, policy_kwargs: Mapping[str, Any] | None, aliases: Mapping[str, type]) -> None:
    """Refuse a policy that cannot be trained, and keywords that SB3's policies lack or would misread."""
    policy_class: Any = aliases.get(policy) if isinstance(policy, str) else policy
    if not is_supported_policy(policy_class):
        raise ValueError(
            f"policy must be one of {list(aliases)}, or a subclass of ActorCriticPolicy that is not recurrent, "
            f"not {policy!r}."
        )
    # Only a user's own constructor knows which keywords it takes, and what they mean.
    if policy_kwargs and policy_class.__init__.__module__.startswith(("sb3_cpo.", "stable_baselines3.")):
        if "use_sde" in policy_kwargs:
            raise TypeError("use_sde is a setting of the algorithm: pass it beside policy_kwargs, not inside.")
        from_the_algorithm = {"observation_space", "action_space", "lr_schedule", "use_sde", "kwargs"}
        names = {*inspect.signature(ActorCriticPolicy).parameters, *inspect.signature(policy_class).parameters}
        check_names("policy_kwargs", policy_kwargs, names - from_the_algorithm)
        _apply(_POLICY_RULES, policy_kwargs, "policy_kwargs[{!r}]")


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse choices that are not numbered from 0. SB3's policies would act and observe as if they were."""
    for space in (*observation_parts(observation_space).values(), action_space):
        if np.any(getattr(space, "start", 0)):
            raise ValueError(
                f"The environment has the space {space}, but Stable-Baselines3 numbers choices from 0. "
                "Add a gymnasium.ActionWrapper or ObservationWrapper that shifts it to start at 0."
            )


def check_rollout_fits(n_steps: int, n_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Refuse a rollout buffer larger than the memory. Unix would grant it, and kill the process as it filled up."""
    if os.name != "posix":
        return
    parts: Iterable[Any] = observation_parts(observation_space).values()
    observation = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    # SB3's buffer has six more numbers per step, and a cost adds four.
    size = n_steps * n_envs * (observation + 4 * (get_action_dim(action_space) + 10))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > memory:
        raise ValueError(
            f"The rollout buffer for n_steps={n_steps} in {n_envs} environment(s) needs {size / 1e9:,.1f} GB, but this "
            f"machine has {memory / 1e9:,.1f} GB of memory. Lower n_steps, the number of environments or the size "
            "of an observation."
        )
