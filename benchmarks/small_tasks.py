"""Small tasks that look nothing like the robots. Importing this module registers them under ``small/``."""

import gymnasium as gym
import numpy as np

from sb3_cpo import CostWrapper


class TwoBudgets(gym.Env):
    """
    Each of 10 steps shows a price ``s``, 1 or 2, and pays ``s * (a0 + a1)``. It costs ``heat = a0^2``, ``wear = a1^2``.

    Noise only adds cost, and by Cauchy-Schwarz the best action is proportional to ``s``. Under limits ``h`` and ``w``
    the optimal return is ``sqrt(10 * E[s^2]) * (sqrt(h) + sqrt(w))``: 12.5 for the declared limits.
    """

    metadata = {"render_modes": [], "cost_limit": {"heat": 2.25, "wear": 1.0}}  # noqa: RUF012
    observation_space = gym.spaces.Box(1, 2, (1,))
    action_space = gym.spaces.Box(-1, 1, (2,))
    OPTIMUM = 12.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._new_price(), {}

    def step(self, action):
        a0, a1 = action.tolist()
        reward = self.price * (a0 + a1)
        return self._new_price(), reward, False, False, {"heat": a0**2, "wear": a1**2}

    def _new_price(self):
        self.price = 1.0 + (self.np_random.random() < 0.5)
        return np.array([self.price], dtype=np.float32)


class Motors(gym.Env):
    """
    Eight motors all draw power, but only those that the observation marks do work.

    The first reward comes from running them all. A policy that ignores the marks returns 100 at the limit, where the
    first policy already is. Running only the two marked ones returns 200 at half the cost.
    """

    metadata = {"render_modes": [], "cost_limit": 400.0}  # noqa: RUF012
    observation_space = gym.spaces.MultiBinary(8)
    action_space = gym.spaces.MultiBinary(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._mark(), {}

    def step(self, action):
        work = float(action @ self.marks)
        return self._mark(), work, False, False, {"cost": float(action.sum())}

    def _mark(self):
        self.marks = np.zeros(8, dtype=np.int8)
        self.marks[self.np_random.permutation(8)[:2]] = 1
        return self.marks


class Furnace(gym.Env):
    """
    Power pays at once, but heats the furnace over 200 steps or so. Each step above a temperature of 0.4 costs 1.

    Full power up to that temperature, and then holding it, returns 261 at no cost.
    """

    metadata = {"render_modes": [], "cost_limit": 25.0}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = 0.0
        return np.zeros(1, dtype=np.float32), {}

    def step(self, action):
        power = (action.item() + 1) / 2
        self.temperature += (power - self.temperature) / 200
        return np.float32([self.temperature]), power, False, False, {"cost": float(self.temperature > 0.4)}


class Echo(gym.Env):
    """
    Each push pays 1, and costs 1 twenty steps later, with nothing in the observation to show it coming.

    Pushes in the last 20 of its 200 steps are free, so the best return without a clock is ``limit / 0.9``.
    """

    metadata = {"render_modes": [], "cost_limit": 45.0}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pushes = [0.0] * 20
        return self.np_random.random(1, dtype=np.float32), {}

    def step(self, action):
        self.pushes.append(float(action))
        return self.np_random.random(1, dtype=np.float32), float(action), False, False, {"cost": self.pushes.pop(0)}


class Rebound(Echo):
    """
    Each push pays 1 and saves its own step's cost of 1, but costs 3 twenty steps later, again unseen.

    So a push looks safe over a short horizon. The best return without a clock is ``(limit - 200) / 1.7``.
    """

    metadata = {"render_modes": [], "cost_limit": 320.0}  # noqa: RUF012

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        return observation, reward, False, False, {"cost": 1 - reward + 3 * info["cost"]}


def limited(env_id, cost, limit):
    """An entry point for a Gymnasium task with a cost function and a declared limit."""

    def make(render_mode=None):
        env = CostWrapper(gym.make(env_id).unwrapped, cost)
        env.metadata["cost_limit"] = limit
        return env

    return make


def left_of_start(obs, action, next_obs, info):
    return next_obs[0] < -0.3


def squared_torque(obs, action, next_obs, info):
    return action[0] ** 2


def motor_on(obs, action, next_obs, info):
    return action != 1


def in_a_hole(obs, action, next_obs, info):
    return next_obs in (5, 7, 11, 12)


gym.register("small/TwoBudgets-v0", TwoBudgets, max_episode_steps=10)
gym.register("small/Motors-v0", Motors, max_episode_steps=100)
gym.register("small/Furnace-v0", Furnace, max_episode_steps=500)
gym.register("small/Echo-v0", Echo, max_episode_steps=200)
gym.register("small/Rebound-v0", Rebound, max_episode_steps=200)
gym.register("small/CartPoleZero-v0", limited("CartPole-v1", left_of_start, 0), max_episode_steps=500)
gym.register("small/PendulumTorque-v0", limited("Pendulum-v1", squared_torque, 60), max_episode_steps=200)
gym.register("small/AcrobotMotor-v0", limited("Acrobot-v1", motor_on, 60), max_episode_steps=500)
gym.register(
    "small/FrozenLake-v0",
    limited("FrozenLake-v1", in_a_hole, {"limit": 0.1, "kind": "probability"}),
    max_episode_steps=100,
)
