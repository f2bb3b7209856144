"""Episode accounts: each kind of limit as a weighted sum over an episode's steps."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sb3_cpo.constraints import Constraint
from sb3_cpo.rollout.returns import sum_so_far

#: An episode that lasts this many steps is taken never to end.
ENDLESS = 100_000


def describe_endless(keys: list[str]) -> str:
    """What to tell a user whose limits are on episodes that do not end."""
    return (
        f"No episode has ended, but the limits on {keys} are per episode. If episodes never end, "
        "limit the cost per step with Constraint(limit, kind='average'), or add a TimeLimit wrapper."
    )


@dataclass(frozen=True)
class Ledger:
    """
    Some steps of every environment, of shape ``(n_steps, n_envs, n_constraints)`` unless noted.

    :param ages: How many steps of its episode came before each step; ``(n_steps, n_envs)``.
    :param dones: Whether each step ended its episode; ``(n_steps, n_envs)``.
    :param signals: The cost; for a probability, 1 on an episode's first costly step and 0 elsewhere.
    :param weights: How much each step counts: ``gamma ** age`` if discounted, 0 after a probability's first cost.
    :param settled: Whether a probability's episode has had its cost by the end of each step.
    :param totals: The sum of ``weights * signals`` in the episode, through each step.
    """

    ages: np.ndarray
    dones: np.ndarray
    signals: np.ndarray
    weights: np.ndarray
    settled: np.ndarray
    totals: np.ndarray


def sums_vary(rewards: np.ndarray, ledger: Ledger, kinds: Iterable[str], lengths_vary: bool) -> np.ndarray:
    """For the return and each limited quantity, whether these steps show that it can differ between episodes."""
    signals = np.dstack([rewards, ledger.signals])
    counts = np.dstack([np.ones(rewards.shape, dtype=bool), ledger.weights > 0])
    low = signals.min(axis=(0, 1), where=counts, initial=np.inf)
    high = signals.max(axis=(0, 1), where=counts, initial=-np.inf)
    grows_with_length = np.array([True, *(kind in ("episode", "discounted") for kind in kinds)])
    return (low < high) | ((low == high) & (high != 0) & grows_with_length & lengths_vary)


class EpisodeAccounts:
    """
    Carries the running episodes over from one batch of steps to the next.

    :param constraints: One per cost.
    :param n_envs: The number of environments, each at the start of an episode.
    :param gamma: The discount of the ``"discounted"`` kind.
    """

    def __init__(self, constraints: Iterable[Constraint], n_envs: int, gamma: float):
        self.kinds = np.array([constraint.kind for constraint in constraints], dtype=str)
        self.discounts = np.where(self.kinds == "discounted", gamma, 1.0)
        self.ages = np.zeros(n_envs)
        self.totals = np.zeros((n_envs, len(self.kinds)))

    def book(self, costs: np.ndarray, dones: np.ndarray) -> Ledger:
        """
        :param costs: Raw costs of shape ``(n_steps, n_envs, n_constraints)``.
        :param dones: Shape ``(n_steps, n_envs)``.
        """
        lengths = sum_so_far(np.ones(dones.shape), dones, self.ages)
        ages = lengths.astype(np.int64) - 1
        is_probability = self.kinds == "probability"
        costly = (costs > 0) & is_probability
        n_costly = sum_so_far(costly, dones[..., None], self.totals * is_probability)
        counts = n_costly == costly  # No costly step came before.
        signals = np.where(is_probability, costly & counts, costs)
        weights = counts * self.discounts ** ages[..., None]
        totals = sum_so_far(weights * signals, dones[..., None], self.totals)
        self.ages = lengths[-1] * ~dones[-1]
        self.totals = totals[-1] * ~dones[-1, :, None]
        return Ledger(ages, dones, signals, weights, n_costly > 0, totals)
