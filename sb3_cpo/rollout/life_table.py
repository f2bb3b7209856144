"""What the current policy costs, from one rollout of episodes that may not have ended."""

from dataclasses import dataclass

import numpy as np

from sb3_cpo.rollout.episodes import ENDLESS, Ledger
from sb3_cpo.rollout.returns import sum_to_go
from sb3_cpo.state import ArrayState

N_BLOCKS = 16
#: How fast the table forgets, per rollout, while episodes end as it expects.
FADING = 0.05
#: It forgets half when this many more or fewer episodes end, since their length has then changed.
SURPRISING_ENDS = 10


def block_indices(n_samples: int) -> np.ndarray:
    """Assign samples, ordered by environment and then by time, to long blocks that are nearly independent."""
    return np.arange(n_samples) * min(N_BLOCKS, n_samples) // n_samples


@dataclass(frozen=True)
class Measurement:
    """
    One rollout's estimate of each constrained quantity, in the units of its limit.

    :param value: The estimate.
    :param variance: Its sampling variance.
    :param horizon: The factor from a mean over steps to those units: the episode length, or 1 for an average.
    :param complete: False while the estimate rests on a guess of how long episodes last.
    :param credit: How much negative costs take off the estimate.
    """

    value: np.ndarray
    variance: np.ndarray
    horizon: np.ndarray
    complete: np.ndarray
    credit: np.ndarray


class LifeTable(ArrayState):
    """
    Recent steps, episode ends and costs, by the age of the episode.

    Finished episodes describe policies that are several updates old. A rollout's cost per step is fresh, but depends
    on where in their episodes the environments happen to be. The table gives the cost to go ``W(age)``, and
    an episode's sum of ``cost + W(age + 1) - W(age)`` is its cost less ``W(0)``, whatever the policy. The mean of those
    residuals is therefore a fresh estimate with the usual course of an episode taken out.

    :param n_costs: The number of constraints.
    """

    def __init__(self, n_costs: int):
        # Columns: episode ends, steps, then each cost.
        self.rows = np.zeros((0, 2 + n_costs))

    @property
    def is_empty(self) -> bool:
        return not len(self.rows)

    @property
    def longest(self) -> int:
        """The most steps that an episode has had."""
        return len(self.rows)

    @property
    def has_seen_an_end(self) -> bool:
        return bool(self.rows[:, 0].any())

    @property
    def lengths_vary(self) -> bool:
        """Whether some episodes have ended at an age at which others went on."""
        ends, steps = self.rows[:, :2].T
        return bool(((ends > 0) & (ends < steps)).any())

    def measure(self, ledger: Ledger, is_average: np.ndarray) -> Measurement:
        """Add a rollout to the table and estimate the cost of the policy that made it."""
        # The oldest steps share a row, so that episodes that never end do not grow the table for ever.
        ages, dones = np.minimum(ledger.ages, ENDLESS), ledger.dones[..., None]
        paid = np.concatenate([np.ones(dones.shape), ledger.weights * ledger.signals], axis=-1)
        self._add(ages, np.concatenate([dones, paid], axis=-1))

        to_go = self._to_go()
        residuals = paid + ~dones * to_go[np.minimum(ledger.ages + 1, ENDLESS)] - to_go[ages]
        # The length obeys the same identity as a cost: length = W(0) + length * mean residual.
        length = to_go[0, 0] / np.clip(1 - residuals[..., 0].mean(), 0.5, 2.0)
        per_episode = to_go[0, 1:] + length * residuals[..., 1:]
        rate = to_go[0, 1:] / to_go[0, 0]
        per_step = rate + residuals[..., 1:] - rate * residuals[..., :1] if self.has_seen_an_end else paid[..., 1:]

        samples = np.where(is_average, per_step, per_episode).swapaxes(0, 1).reshape(ages.size, -1)
        blocks = block_indices(len(samples))
        means = np.array([samples[blocks == block].mean(axis=0) for block in range(blocks[-1] + 1)])
        horizon = np.where(is_average, 1.0, length)
        return Measurement(
            value=samples.mean(axis=0),
            variance=means.var(axis=0, ddof=1) / len(means),
            horizon=horizon,
            complete=is_average | self.has_seen_an_end,
            credit=horizon * np.maximum(-paid[..., 1:], 0).mean(axis=(0, 1)),
        )

    def _add(self, ages: np.ndarray, columns: np.ndarray) -> None:
        self.rows = np.pad(self.rows, [(0, max(ages.max() + 1 - len(self.rows), 0)), (0, 0)])
        unexpected_ends = abs((columns[..., 0] - self._rates()[ages, 0]).sum())
        kept = 1 / (1 + FADING + unexpected_ends / SURPRISING_ENDS)
        # A row that is no longer visited stops fading before it can underflow.
        self.rows *= np.where(self.rows[:, 1:2] > 1e-6, kept, 1.0)
        np.add.at(self.rows, ages.ravel(), columns.reshape(ages.size, -1))

    def _rates(self) -> np.ndarray:
        """The rows per step."""
        return self.rows / np.where(self.rows[:, 1:2] > 0, self.rows[:, 1:2], 1.0)

    def _to_go(self) -> np.ndarray:
        """The expected steps and costs to come, by age. An episode older than any seen lasts as long again."""
        rates = self._rates()
        survival, paid = 1 - rates[:, :1], rates[:, 1:]
        return sum_to_go(np.vstack([paid, paid.sum(axis=0)]), np.vstack([survival, [0.0]]))
