"""Sums along time, without a Python loop over steps. Time is the first axis."""

import numpy as np


def sum_to_go(terms: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Solve ``sums[t] = terms[t] + decay[t] * sums[t + 1]``, doubling the span that is summed in each pass."""
    sums = terms.astype(np.float64)
    decay = np.broadcast_to(decay, sums.shape).astype(np.float64)
    span = 1
    while span < len(sums):
        sums[:-span] += decay[:-span] * sums[span:]
        decay[:-span] *= decay[span:]
        span *= 2
    return sums


def sum_so_far(terms: np.ndarray, dones: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """
    The sum of ``terms`` from the start of each step's episode through that step.

    :param dones: Whether each step ends its episode.
    :param carried: The sums of the episodes that were running before the first step.
    """
    terms = np.concatenate([carried[None], terms])
    goes_on = np.concatenate([np.ones_like(dones, shape=(2, *dones.shape[1:])), ~dones[:-1]])
    return sum_to_go(terms[::-1], goes_on[::-1])[-2::-1]


def td_residuals(signals: np.ndarray, values: np.ndarray, last_values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """
    Temporal differences. Their ``sum_to_go`` by ``discounts * lambda`` is the generalized advantage (Schulman, 2016).

    :param signals: Rewards or costs, including the discounted value of the last observation after a timeout.
    :param values: The value of each step's observation.
    :param last_values: The value of the observation after the last step.
    :param discounts: ``gamma``, or 0 where nothing counts after the step.
    """
    return signals + discounts * np.concatenate([values[1:], last_values[None]]) - values
