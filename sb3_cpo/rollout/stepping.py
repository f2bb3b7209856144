"""Stepping an environment, with errors that name their cause."""

import re
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


def check_finite(name: str, batch: Any, step: int) -> None:
    """Refuse NaN and infinity in an array, or a dict of arrays, with one row per environment."""
    if isinstance(batch, dict):
        for key, part in batch.items():
            check_finite(f"{name} {key!r}", part, step)
    elif np.count_nonzero(finite := np.isfinite(batch)) < finite.size:
        where = tuple(np.argwhere(~finite)[0])
        raise ValueError(
            f"The {name} of environment {where[0]} at step {step} holds {batch[where]}. "
            "The environment must return finite numbers; the model keeps its last parameters."
        )


def step_env(env: VecEnv, actions: np.ndarray, step: int) -> VecEnvStepReturn:
    """``env.step``, checked before anything can act on its result."""
    try:
        obs, rewards, dones, infos = env.step(actions)
    except EOFError as error:
        raise EOFError(
            "An environment's process has died; its own error is printed above. "
            "If that is about unpacking six values, apply CostWrapper before any other wrapper."
        ) from error
    except (ValueError, gym.error.Error) as error:
        if not re.search(r"too many values to unpack \(expected 5|four or five element tuple", str(error)):
            raise
        raise ValueError(
            "The environment's step did not return five values. If it returns six, with a cost third, apply "
            "CostWrapper before any other wrapper: TimeLimit(CostWrapper(gym.make(id).unwrapped), max_episode_steps)."
        ) from error
    check_finite("observation", obs, step)
    check_finite("reward", rewards, step)
    return obs, rewards, dones, infos


def stack_observations(observations: list[Any]) -> Any:
    """Make a batch of single observations, whether or not they are dicts."""
    if isinstance(observations[0], dict):
        return {key: np.stack([obs[key] for obs in observations]) for key in observations[0]}
    return np.stack(observations)
