"""Safety-Gymnasium's simulators behind Gymnasium's five-value ``step``, with the costs in ``info``."""

import re
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from sb3_cpo.envs.safety_gymnasium.package import mujoco, sg
from sb3_cpo.envs.safety_gymnasium.speedups import speed_up_navigation, speed_up_velocity

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]

# MuJoCo's counters of non-finite or huge positions, velocities and accelerations
DIVERGENCE_WARNINGS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC) + 1)


class SafetyGymnasiumEnv(gym.Env[np.ndarray, np.ndarray]):
    """
    What the navigation and velocity tasks share.

    :param simulator: The package's own environment, whose ``step`` returns six values.
    :param viewers: The dictionary in which it keeps the viewers that it opens.
    """

    metadata = {"render_modes": ["human", "rgb_array", "depth_array"], "cost_limit": 25.0}  # noqa: RUF012

    def __init__(self, simulator: Any, viewers: dict[str, Any]):
        self.simulator = simulator
        self._viewers = viewers
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.render_mode = simulator.render_mode
        self.metadata = {**self.metadata, "render_fps": simulator.metadata["render_fps"]}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self.simulator.reset(seed=seed, options=options)

    def render(self) -> Any:
        # Each environment has its own OpenGL context, and the viewers draw to whichever was used last.
        for viewer in self._viewers.values():
            viewer.make_context_current()
        return self.simulator.render()

    def close(self) -> None:
        while self._viewers:
            _, viewer = self._viewers.popitem()
            # Left to the garbage collector, this would free the textures of whichever context was current.
            viewer.make_context_current()
            viewer.con.free()
            viewer.free()


class NavigationEnv(SafetyGymnasiumEnv, EzPickle):
    """
    A navigation task, such as ``SafetyPointGoal1-v0``.

    :param robot: The robot's name, such as ``"Point"``.
    :param task: The task's name, such as ``"Goal"``.
    :param level: The task's level of difficulty.
    :param fast: Whether to use the speed-ups, which do not change the results.
    :param kwargs: ``render_mode``, ``width``, ``height``, ``camera_id`` or ``camera_name``.
    """

    def __init__(self, robot: str, task: str, level: int, fast: bool = True, **kwargs: Any):
        EzPickle.__init__(self, robot, task, level, fast, **kwargs)
        config = {"agent_name": robot, "floor_conf.type": "village" if task == "Race" else "mat"}
        simulator = sg.builder.Builder(f"Safety{robot}{task}{level}-v0", config, **kwargs)
        if fast:
            speed_up_navigation(simulator.task)
        super().__init__(simulator, simulator.task._viewers)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observation, info = super().reset(seed=seed, options=options)
        # The package reports every source of cost at the start, but leaves some out of later steps.
        self._no_costs = dict.fromkeys([*self.simulator.cost, "cost_exception"], 0.0)
        self._divergences = self.simulator.task.data.warning.number[DIVERGENCE_WARNINGS]
        return observation, info

    def step(self, action: np.ndarray) -> Step:
        observation, reward, cost, terminated, truncated, info = self.simulator.step(np.asarray(action))
        info = self._no_costs | info
        del info["cost_sum"]
        if any(self._divergences.tolist()):
            # The package waits for an exception, but MuJoCo only warns and moves everything back to the start.
            reward = self.simulator.task.reward_conf.reward_exception
            cost = info["cost_exception"] = 1.0
            truncated = True
        info["cost"] = cost
        return observation, float(reward), terminated, truncated, info


class VelocityEnv(SafetyGymnasiumEnv, EzPickle):
    """
    A running task with a speed limit, such as ``SafetyHopperVelocity-v1``.

    :param robot: The robot's name, such as ``"Hopper"``.
    :param version: The task's version, which sets the speed limit.
    :param fast: Whether to use the speed-ups, which do not change the results.
    :param kwargs: Arguments of Gymnasium's v4 robot, such as ``render_mode``.
    """

    def __init__(self, robot: str, version: int, fast: bool = True, **kwargs: Any):
        EzPickle.__init__(self, robot, version, fast, **kwargs)
        snake_case = re.sub("(?<=.)(?=[A-Z])", "_", robot).lower()
        module = getattr(sg.tasks.safe_velocity, f"safety_{snake_case}_velocity_v{version}")
        simulator = getattr(module, f"Safety{robot}VelocityEnv")(**kwargs)
        if fast:
            speed_up_velocity(simulator)
        super().__init__(simulator, simulator.mujoco_renderer._viewers)

    def step(self, action: np.ndarray) -> Step:
        observation, reward, cost, terminated, truncated, info = self.simulator.step(action)
        info = {key: float(value) for key, value in info.items()}
        info["cost"] = cost
        return observation, float(reward), terminated, truncated, info
