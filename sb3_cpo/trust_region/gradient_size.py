"""
Steps in proportion to their gradients.

A trust region makes every step equally long. So a rollout with a rare, large loss, such as a fall, counts no more than
each of the many without one, and the policy learns to take risks that do not pay.
"""

import numpy as np

from sb3_cpo.state import ArrayState

#: The weight of each update in the average.
RATE = 0.05
#: For this many updates, gradients shrink faster than the average follows, and steps in proportion are too short.
WARM_UP = 50
#: The shortest and the longest step, as shares of the usual one.
PROPORTIONS = (0.2, 3.0)
#: The average takes a gradient as at most this many times itself, and is itself at most this many times the last one.
#: Else one freak, or a change in the reward's units, would shorten steps for long after.
FREAK = 10


class GradientSize(ArrayState):
    """The usual length of the return's gradient, leaving out rollouts that had none."""

    def __init__(self) -> None:
        self.mean = np.zeros(())
        self.count = np.zeros(())

    @property
    def is_settled(self) -> bool:
        return bool(self.count > WARM_UP)

    def proportion(self, length: float) -> float:
        """Add this update's length to the average, and return it as a share of that."""
        if length == 0:
            return 1.0
        self.count += 1
        mean = min(float(self.mean), FREAK * length) or length
        self.mean = np.array(mean + max(RATE, 1 / float(self.count)) * (min(length, FREAK * mean) - mean))
        return float(np.clip(length / self.mean, *PROPORTIONS))
