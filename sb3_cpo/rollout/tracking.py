"""Following each cost from update to update."""

import numpy as np

from sb3_cpo.rollout.life_table import Measurement
from sb3_cpo.state import ArrayState

#: The weight of each update in the averages of squared errors.
RATE = 0.1
#: The least weight of a new measurement.
MIN_GAIN = 0.1
#: The share of each correction of the level that is put down to drift.
DRIFT_RATE = 0.05


class CostTracker(ArrayState):
    """
    A Kalman filter for each cost that tunes its own gain.

    Where measurements miss the prediction by no more than their sampling noise, it averages over many updates.
    Where they miss by more, the policy has really changed, and it follows the last one.

    :param n_costs: The number of constraints.
    """

    def __init__(self, n_costs: int):
        #: The cost of the present policy.
        self.level = np.zeros(n_costs)
        #: What each update adds to the cost beyond its linear prediction: curvature, and the critic's bias.
        self.drift = np.zeros(n_costs)
        #: The weight of the last measurement.
        self.gain = np.ones(n_costs)
        # Averages of the measurements' size without signs, of their sampling variance, and of their squared misses.
        self.size = np.zeros(n_costs)
        self.noise = np.zeros(n_costs)
        self.surprise = np.zeros(n_costs)
        self.count = np.zeros(n_costs)

    @property
    def error(self) -> np.ndarray:
        """The standard error of the prediction for the next policy."""
        return np.sqrt(self.gain * np.maximum(self.surprise, self.noise))

    def observe(self, measurement: Measurement) -> None:
        """Correct the level with a rollout's measurement."""
        self.count = np.where(measurement.complete, self.count + 1, 0)
        miss = np.where(self.count > 1, measurement.value - self.level, 0)
        first_rate = 1 / np.maximum(self.count, 1)
        rate = np.maximum(RATE, first_rate)
        self.size += rate * (measurement.value + 2 * measurement.credit - self.size)
        self.noise += rate * (measurement.variance - self.noise)
        self.surprise += rate * (miss**2 - self.surprise)
        explained = np.divide(self.noise, self.surprise, out=np.ones_like(miss), where=self.surprise > self.noise)
        self.gain = np.maximum(1 - explained, np.maximum(MIN_GAIN, first_rate))
        self.level = measurement.value - (1 - self.gain) * miss
        self.drift += DRIFT_RATE * self.gain * miss

    def expect(self, change: np.ndarray) -> None:
        """Move the level by an update's linear prediction, and by the drift."""
        self.level = self.level + change + self.drift
