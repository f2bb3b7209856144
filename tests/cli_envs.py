"""A user's own module of environments, for the tests of the command."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Boiler(gym.Env):
    """The reward is the action. Each step has ``heat`` of the first cost, and an episode's last two steps crash."""

    def __init__(self, heat=1.0, cost_limit=None, observations=None, fail_at=None):
        self.observation_space = observations or spaces.Box(0, 100, (2,))
        self.action_space = spaces.Box(-1, 1, (1,))
        self.metadata = {"render_modes": [], **({"cost_limit": cost_limit} if cost_limit else {})}
        self.heat, self.fail_at, self.steps = heat, fail_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.age = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        if self.steps == self.fail_at:
            raise RuntimeError("The boiler burst.")
        info = {"heat": self.heat, "crash": self.age > 2}
        return self.observation_space.sample(), float(action[0]), False, False, info


class SixValues(Boiler):
    def step(self, action):
        obs, reward, terminated, truncated, _ = super().step(action)
        return obs, reward, self.heat, terminated, truncated, {}


def register(name, entry_point="Boiler", **kwargs):
    gym.register(f"{name}-v0", f"{__name__}:{entry_point}", max_episode_steps=4, kwargs=kwargs)


register("Boiler")
register("DeclaredBoiler", cost_limit={"heat": 5, "crash": {"limit": 1, "kind": "probability"}})
register("DictBoiler", observations=spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)))
register("ImageBoiler", observations=spaces.Box(0, 255, (36, 36, 1), np.uint8))
register("SixValues", "SixValues")
