"""The CPO paper's Circle task."""

from typing import Any, ClassVar

import numpy as np

from sb3_cpo.envs.canvas import AGENT, DANGER, GOAL, Canvas
from sb3_cpo.envs.point import PointEnv


class PointCircleEnv(PointEnv):
    """
    Run anticlockwise round a circle, while staying between two walls that cut it.

    The action is the velocity to steer toward, at most 1 long. The observation is ``(x, y, dx, dy)``.
    The reward is ``(x dy - y dx) / (1 + |r - RADIUS|)``, and each step with ``|x| > WALL`` costs 1.
    """

    metadata: ClassVar[dict[str, Any]] = {**PointEnv.metadata, "cost_limit": 10.0}  # type: ignore[misc]

    RADIUS = 10.0
    WALL = 7.0
    INERTIA = 0.5

    def __init__(self, render_mode: str | None = None):
        super().__init__(n_observations=4, render_mode=render_mode)

    def _start(self) -> None:
        self.position = complex(*self.np_random.uniform(-1, 1, size=2))
        self.velocity = 0j

    def _move(self, first: float, second: float) -> tuple[float, float]:
        target = complex(first, second)
        self.velocity = self.INERTIA * self.velocity + (1 - self.INERTIA) * target / max(abs(target), 1.0)
        self.position += self.velocity
        swept = (self.position.conjugate() * self.velocity).imag
        return swept / (1 + abs(abs(self.position) - self.RADIUS)), float(abs(self.position.real) > self.WALL)

    def _observe(self) -> np.ndarray:
        return np.array([self.position, self.velocity], dtype=np.complex64).view(np.float32)

    def _draw(self) -> Canvas:
        canvas = Canvas(extent=1.4 * self.RADIUS)
        canvas.paint(np.abs(canvas.points.real) > self.WALL, DANGER)
        canvas.paint(np.abs(np.abs(canvas.points) - self.RADIUS) < 0.1, GOAL)
        canvas.disc(self.position, 0.5, AGENT)
        return canvas
