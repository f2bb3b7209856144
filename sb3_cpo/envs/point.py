"""What the two point tasks share. Points of the plane are complex numbers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_cpo.envs.canvas import Canvas


class PointEnv(gym.Env, ABC):
    """A point in the plane, moved by two controls in ``[-1, 1]``. Only the registered time limit ends an episode."""

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]

    def __init__(self, n_observations: int, render_mode: str | None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n_observations,), np.float32)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._start()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        reward, cost = self._move(*(min(max(control, -1.0), 1.0) for control in np.asarray(action).tolist()))
        return self._observe(), reward, False, False, {"cost": cost}

    def render(self) -> Any:
        return self._draw().pixels if self.render_mode == "rgb_array" else None

    @abstractmethod
    def _start(self) -> None:
        """Draw a first state."""

    @abstractmethod
    def _move(self, first: float, second: float) -> tuple[float, float]:
        """Apply the two controls, and return the reward and the cost."""

    @abstractmethod
    def _observe(self) -> np.ndarray:
        """The observation of the present state."""

    @abstractmethod
    def _draw(self) -> Canvas:
        """A picture of the present state."""
