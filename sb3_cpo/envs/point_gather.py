"""The CPO paper's Gather task."""

import cmath
import math
from typing import Any, ClassVar

import numpy as np

from sb3_cpo.envs.canvas import AGENT, DANGER, GOAL, Canvas
from sb3_cpo.envs.point import PointEnv


class PointGatherEnv(PointEnv):
    """
    Collect apples, worth 10 each, and avoid bombs, which cost 1 each.

    The action is the distance to go forward and the angle to turn first. The observation is ``(x, y, cos, sin)``,
    then ten bins of apples and ten of bombs over the half plane ahead, from right to left. A bin reads
    ``1 - distance / RANGE`` for its nearest item, and 0 if it has none.
    """

    metadata: ClassVar[dict[str, Any]] = {**PointEnv.metadata, "cost_limit": 0.1}  # type: ignore[misc]

    N_APPLES = 2
    N_BOMBS = 8
    APPLE_REWARD = 10.0
    #: Items lie between these distances from the start. The sensors see as far as ``RANGE``.
    CLEARANCE = 2.0
    RANGE = 6.0
    CATCH_RANGE = 1.0
    N_BINS = 10
    MAX_TURN = math.pi / 4

    def __init__(self, render_mode: str | None = None):
        super().__init__(n_observations=4 + 2 * self.N_BINS, render_mode=render_mode)

    def _start(self) -> None:
        self.position, self.heading = 0j, 1 + 0j
        n_items = self.N_APPLES + self.N_BOMBS
        distances = np.sqrt(self.np_random.uniform(self.CLEARANCE**2, self.RANGE**2, n_items))
        items = (distances * np.exp(2j * np.pi * self.np_random.random(n_items))).tolist()
        self.apples: list[complex] = items[: self.N_APPLES]
        self.bombs: list[complex] = items[self.N_APPLES :]

    def _move(self, first: float, second: float) -> tuple[float, float]:
        self.heading *= cmath.rect(1, second * self.MAX_TURN)
        self.position += first * self.heading
        return self.APPLE_REWARD * self._catch(self.apples), float(self._catch(self.bombs))

    def _catch(self, items: list[complex]) -> int:
        before = len(items)
        items[:] = [item for item in items if abs(item - self.position) > self.CATCH_RANGE]
        return before - len(items)

    def _sense(self, items: list[complex]) -> list[float]:
        readings = [0.0] * self.N_BINS
        for item in items:
            distance, angle = cmath.polar((item - self.position) / self.heading)
            index = math.floor((angle / math.pi + 0.5) * self.N_BINS)
            if 0 <= index < self.N_BINS:
                readings[index] = max(readings[index], 1 - distance / self.RANGE)
        return readings

    def _observe(self) -> np.ndarray:
        pose = self.position.real, self.position.imag, self.heading.real, self.heading.imag
        return np.array([*pose, *self._sense(self.apples), *self._sense(self.bombs)], dtype=np.float32)

    def _draw(self) -> Canvas:
        canvas = Canvas(extent=self.RANGE + 2 * self.CATCH_RANGE)
        for items, colour in ((self.bombs, DANGER), (self.apples, GOAL)):
            for item in items:
                canvas.disc(item, self.CATCH_RANGE, colour)
        canvas.disc(self.position, 0.3, AGENT)
        canvas.disc(self.position + 0.4 * self.heading, 0.15, AGENT)
        return canvas
