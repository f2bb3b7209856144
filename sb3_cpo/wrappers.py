"""Putting an environment's costs where CPO reads them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_cpo.constraints import DEFAULT_KEY
from sb3_cpo.costs import as_cost, describe_missing_key

CostSource: TypeAlias = str | Sequence[str] | Callable[[Any, Any, Any, dict[str, Any]], Any]

#: Wrappers that take several steps and return only the last one's ``info``. Gymnasium has had its own since 1.0.
_SKIPPERS: Any = (MaxAndSkipEnv, getattr(gym.wrappers, "MaxAndSkipObservation", MaxAndSkipEnv))


def _is_source(source: Any) -> bool:
    keys = source if isinstance(source, list | tuple) else [source]
    return callable(source) or (len(keys) > 0 and all(isinstance(key, str) for key in keys))


class CostWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """
    Report costs as floats in ``info``.

    A six-value step ``(obs, reward, cost, terminated, truncated, info)`` becomes Gymnasium's five values,
    with the cost in ``info["cost"]``. Wrap such an environment before ``Monitor`` or any other wrapper.

    :param env: The environment.
    :param cost: What to write to ``info["cost"]``: another key of ``info``, a list of keys to add up, or a function
        ``(obs, action, next_obs, info)``. A dict of those makes one cost per key, and each then needs a limit.
    """

    def __init__(self, env: gym.Env, cost: CostSource | Mapping[str, CostSource] | None = None):
        if not hasattr(env, "unwrapped") or isinstance(env, VecEnv | gym.vector.VectorEnv):
            raise TypeError(
                f"CostWrapper wraps one environment, not {env!r}. For several, use "
                "make_vec_env(env_id, wrapper_class=CostWrapper, wrapper_kwargs={'cost': ...})."
            )
        gym.utils.RecordConstructorArgs.__init__(self, cost=cost, _disable_deepcopy=True)
        gym.Wrapper.__init__(self, env)
        self._sources = dict(cost) if isinstance(cost, Mapping) else {} if cost is None else {DEFAULT_KEY: cost}
        for key, source in self._sources.items():
            if not _is_source(source):
                raise TypeError(
                    f"The cost {key!r} must come from an info key, a list of keys, or a function "
                    f"(obs, action, next_obs, info), not from {source!r}."
                )
        self.metadata = {**env.metadata, "cost_keys": [*env.metadata.get("cost_keys", ()), *self._sources]}
        self._needs_obs = any(map(callable, self._sources.values()))
        self._obs: Any = None
        self._listeners: list[Callable[[dict[str, Any]], None]] = []
        if self._sources and all(map(callable, self._sources.values())) and is_wrapped(env, _SKIPPERS):
            self.metadata["costs_cover_skipped_steps"] = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._remember(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result: tuple[Any, ...] = self.env.step(action)
        obs, reward, *sixth, terminated, truncated, info = result
        info = dict(info)
        if sixth:
            info[DEFAULT_KEY] = _checked(DEFAULT_KEY, sixth[0])
        info.update({key: self._compute(key, source, action, obs, info) for key, source in self._sources.items()})
        self._remember(obs)
        for listener in self._listeners:
            listener(info)
        return obs, reward, terminated, truncated, info

    def _remember(self, obs: Any) -> None:
        if self._needs_obs:
            self._obs = deepcopy(obs)  # Some environments overwrite the array that they returned.

    def _compute(self, key: str, source: CostSource, action: Any, next_obs: Any, info: dict[str, Any]) -> float:
        if callable(source):
            return _checked(key, source(self._obs, action, next_obs, info))
        parts = [source] if isinstance(source, str) else source
        for part in parts:
            if part not in info:
                raise ValueError(
                    f"CostWrapper needs info[{part!r}], which is missing. {describe_missing_key(part, info)} "
                    "If only some steps report it, pass "
                    f"cost=lambda obs, action, next_obs, info: info.get({part!r}, 0)."
                )
        return sum(_checked(part, info[part]) for part in parts)


class SumCosts(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """
    Add up the costs of the steps that a frame skipper hides: ``SumCosts(MaxAndSkipEnv(CostWrapper(env)))``.

    It covers ``info["cost"]`` and the costs that ``CostWrapper`` makes.

    :param env: The skipper, with a ``CostWrapper`` anywhere beneath it.
    """

    def __init__(self, env: gym.Env):
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        source = unwrap_wrapper(env, CostWrapper)
        if not isinstance(source, CostWrapper) or source is env or is_wrapped(source, _SKIPPERS):
            raise ValueError(
                f"SumCosts needs a CostWrapper beneath the frame skipper and none above it, unlike {env}. "
                "Use SumCosts(skipper(CostWrapper(env)))."
            )
        self.metadata = {**env.metadata, "costs_cover_skipped_steps": True}
        self._keys = {DEFAULT_KEY, *source.metadata["cost_keys"]}
        self._sums: dict[str, float] = {}
        source._listeners.append(self._add)

    def _add(self, info: dict[str, Any]) -> None:
        for key in self._keys & info.keys():
            self._sums[key] = self._sums.get(key, 0.0) + _checked(key, info[key])

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._sums = {}
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, {**info, **self._sums}


def warn_if_costs_are_skipped(env: VecEnv) -> None:
    """Tell the user of a frame skipper that is known to drop costs."""
    if (
        isinstance(env.unwrapped, DummyVecEnv | SubprocVecEnv)
        and any(env.env_is_wrapped(_SKIPPERS, 0))
        and not env.get_attr("metadata", 0)[0].get("costs_cover_skipped_steps")
    ):
        warnings.warn(
            "The environment skips frames and reports only the last frame's info, so the other frames' costs would "
            "not count toward the limit. Wrap it as SumCosts(skipper(CostWrapper(env))).",
            stacklevel=2,
        )


def _checked(key: str, value: Any) -> float:
    try:
        return as_cost(value)
    except ValueError as error:
        raise ValueError(f"The cost {key!r} {error}.") from None
