"""Noticing that the steps raise a cost which they should lower."""

import numpy as np

from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.state import ArrayState

#: On its first way down to the limit, a cost may stray this many standard errors above its lowest.
LEEWAY = 2
#: This many setbacks in a row, each at a higher cost than the last, put the slope in doubt.
STREAK = 3
#: What each further setback adds to the doubt, and what any other update takes off.
RISE, FALL = 0.3, 0.04


class Setbacks(ArrayState):
    """
    Follows the updates that find a cost back over its limit, or well above its lowest before it has got under.

    It is slow to doubt a slope, as the remedy is noisy: a weak slope, or a cost that swings, does worse with it.

    :param n_costs: The number of constraints.
    """

    def __init__(self, n_costs: int):
        #: From 0 to 1, how much reason there is to think that a cost's slope points the wrong way.
        self.doubts = np.zeros(n_costs)
        self.streak = np.zeros(n_costs)
        self.last = np.zeros(n_costs)
        #: The least that a cost has been since it was last within its limit, or since it was first measured.
        self.lowest = np.zeros(n_costs)

    def observe(self, tracker: CostTracker, limits: np.ndarray, is_precise: np.ndarray) -> None:
        """Take in an update's outcome. The estimate of a cost that is not precise rises too often by chance."""
        level, has_history = tracker.level, tracker.count > 1
        bar = np.where(self.lowest <= limits, limits, self.lowest + LEEWAY * np.sqrt(tracker.noise))
        is_setback = has_history & is_precise & (level > bar)
        self.streak = (self.streak + 1) * (is_setback & (level > self.last))
        doubts = self.doubts + np.where(is_setback & (self.doubts > 0), RISE, -FALL)
        self.doubts = np.where(self.streak >= STREAK, 1, np.clip(doubts, 0, 1))
        self.lowest = np.where(has_history & (level > limits), np.minimum(self.lowest, level), level)
        self.last = level
