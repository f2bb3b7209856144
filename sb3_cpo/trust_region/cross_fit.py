"""
Slopes that do not believe their own noise.

A direction is made from a sampled gradient, so on that same sample it looks far steeper than it is. The product of the
gradients from two independent halves of the rollout has no such bias. It is noisy, so it is averaged over updates.
"""

import numpy as np
import torch as th

from sb3_cpo.state import ArrayState
from sb3_cpo.trust_region.directions import Directions, significant_eigenpairs

#: The weight of each update in the average.
RATE = 0.1
#: The least share that a direction is given. Smaller ones cannot be told from zero.
FLOOR = 0.05


def split_in_halves(blocks: np.ndarray) -> list[th.Tensor]:
    """The indices of two halves. Blocks go ABBA BAAB ..., so that each half has early and late steps alike."""
    halves = np.array([block.bit_count() % 2 for block in range(blocks[-1] + 1)])[blocks]
    return [th.from_numpy(np.flatnonzero(halves == half)) for half in (0, 1)]


class SignalShare(ArrayState):
    """
    The share of the sampled slopes that is signal.

    It is a matrix in coordinates where the sampled slopes are the identity. So it does not depend on units, and where
    two gradients are nearly parallel, their small difference gets a share of its own.

    :param size: The number of directions.
    """

    def __init__(self, size: int):
        self.total = np.zeros((size, size))
        self.weight = np.zeros(())

    @property
    def leading(self) -> float:
        """The share of the first direction that has had a gradient, usually the return's; 0 if none has."""
        shares = self.total.diagonal()[abs(self.total.diagonal()) > 1e-9]
        return float(shares[0] / self.weight) if len(shares) else 0.0

    def true_slopes(self, directions: Directions) -> np.ndarray:
        """Add this update's share to the average, and return ``directions.slopes`` without their noise."""
        values, axes = significant_eigenpairs(directions.slopes)
        root, inverse_root = (axes * values**0.5) @ axes.T, (axes * values**-0.5) @ axes.T
        share = inverse_root @ (directions.slopes - directions.noise) @ inverse_root
        self.total += RATE * (_clip_eigenvalues(share, -1, 1) - self.total)
        self.weight += RATE * (1 - self.weight)
        return root @ _clip_eigenvalues(self.total / self.weight, FLOOR, 1) @ root


def _clip_eigenvalues(matrix: np.ndarray, low: float, high: float) -> np.ndarray:
    values, axes = np.linalg.eigh((matrix + matrix.T) / 2)
    return (axes * np.clip(values, low, high)) @ axes.T
