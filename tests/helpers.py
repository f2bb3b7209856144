"""Environments and callbacks that several test files use."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

ACTION_SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "discrete": spaces.Discrete(4),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
}
VECTOR = spaces.Box(-3, 7, (5,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


class Scripted(gym.Env):
    """Random observations. ``info(env, action)`` makes the info; ``env.age`` and ``env.steps`` count from 1."""

    def __init__(self, info=None, observations=VECTOR, actions=ACTION_SPACES["box"], length=8, metadata=None):
        self.observation_space, self.action_space = observations, actions
        self.info = info or (lambda env, action: {"cost": float(np.sum(action) > 0.5)})
        self.metadata = {"render_modes": [], **(metadata or {})}
        self.length, self.steps = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype))
        self.age, self.steps = self.age + 1, self.steps + 1
        obs = self.observation_space.sample()
        return obs, float(np.sum(action)), False, self.age == self.length, self.info(self, action)


class Gamble(gym.Env):
    """Ten steps, each with a reward and a cost of 1 for the risky action."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        return 0, float(action), self.age == 10, False, {"cost": action, "copy": action, "saving": -action}


class Hooks(BaseCallback):
    """A callback made of functions of the callback."""

    def __init__(self, step=None, rollout_start=None, rollout_end=None):
        super().__init__()
        self.hooks = step, rollout_start, rollout_end

    def _call(self, index):
        return self.hooks[index] and self.hooks[index](self)

    def _on_step(self):
        return self._call(0) is not False

    def _on_rollout_start(self):
        self._call(1)

    def _on_rollout_end(self):
        self._call(2)


def flat(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def logged(model):
    """The figures recorded since the logger's last dump: the last update's, or all with ``log_interval=None``."""
    return model.logger.name_to_value
