"""
How much a change of policy changes the return and the costs (Kakade and Langford, 2002; Achiam et al., 2017).

``old`` is the old policy's ``Evaluation``, with its advantages ``A`` and state distribution ``d``. ``Abar(s)`` is the
mean of ``A(s, a)`` under the new policy. Results have the shape ``(1 + n_costs,)``: the reward, and then each cost.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import rel_entr

from sb3_cpo.tabular.evaluation import Evaluation, evaluate


def mean_advantages(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """``Abar``, of shape ``(1 + n_costs, n_states)``."""
    return (old.cmdp.as_policy(new) * old.advantages).sum(axis=-1)


def epsilon(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """``max_s |Abar(s)|``. The bounds fail without the absolute value."""
    return np.abs(mean_advantages(old, new)).max(axis=-1)


def total_variations(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """``TV(s)``, the distance between the two policies in each state."""
    return np.abs(old.cmdp.as_policy(new) - old.policy).sum(axis=1) / 2


def mean_kl(old: Evaluation, new: ArrayLike) -> float:
    """``E_d[KL(old, new)]``, which ``target_kl`` bounds. Infinite if ``new`` drops an action that ``old`` takes."""
    visited = old.distribution > 0
    divergences = rel_entr(old.policy, old.cmdp.as_policy(new)).sum(axis=1)
    return max(float(old.distribution[visited] @ divergences[visited]), 0.0)


def performance_difference(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """``J(new) - J(old) = E[Abar(s)] / (1 - gamma)``, with ``s`` from the new policy's state distribution."""
    return mean_advantages(old, new) @ evaluate(old.cmdp, new).distribution / (1 - old.cmdp.gamma)


def surrogate(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """``L = E_d[Abar] / (1 - gamma)``: the same over the old policy's states, which is right to first order."""
    return mean_advantages(old, new) @ old.distribution / (1 - old.cmdp.gamma)


def cpi_bound(old: Evaluation, target: ArrayLike, alpha: float) -> np.ndarray:
    """
    The least change for the mixture ``(1 - alpha) old + alpha target``. With ``L`` and ``epsilon`` of ``target``::

        alpha L - 2 alpha^2 gamma epsilon / ((1 - gamma) (1 - gamma (1 - alpha)))
    """
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be a number from 0 to 1, not {alpha!r}.")
    gamma = old.cmdp.gamma
    penalty = 2 * alpha**2 * gamma * epsilon(old, target) / ((1 - gamma) * (1 - gamma * (1 - alpha)))
    return alpha * surrogate(old, target) - penalty


def trpo_bound(old: Evaluation, new: ArrayLike) -> np.ndarray:
    """The least change, ``L - 4 gamma max|A| max_s TV(s)^2 / (1 - gamma)^2``."""
    gamma, largest = old.cmdp.gamma, np.abs(old.advantages).max(axis=(1, 2))
    return surrogate(old, new) - 4 * gamma * largest * total_variations(old, new).max() ** 2 / (1 - gamma) ** 2


def cpo_bounds_tv(old: Evaluation, new: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest change, ``L -+ 2 gamma epsilon E_d[TV] / (1 - gamma)^2``."""
    gamma, estimate = old.cmdp.gamma, surrogate(old, new)
    error = 2 * gamma * epsilon(old, new) * (old.distribution @ total_variations(old, new)) / (1 - gamma) ** 2
    return estimate - error, estimate + error


def cpo_bounds_kl(old: Evaluation, new: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The same with ``sqrt(E_d[KL] / 2)`` for ``E_d[TV]``, which by Pinsker's and Jensen's inequalities is no less."""
    estimate, error = surrogate(old, new), trust_region_bound(old, new, mean_kl(old, new))
    return estimate - error, estimate + error


def trust_region_bound(old: Evaluation, new: ArrayLike, target_kl: float) -> np.ndarray:
    """
    ``sqrt(2 target_kl) gamma epsilon / (1 - gamma)^2``: the most that ``L`` is wrong by within the trust region.

    So a step that solves CPO's problem loses at most this much return, and passes a limit by at most this much.
    """
    if not target_kl >= 0:
        raise ValueError(f"target_kl must be a number of at least 0, not {target_kl!r}.")
    factors = old.cmdp.gamma * epsilon(old, new) / (1 - old.cmdp.gamma) ** 2
    return factors * np.where(factors > 0, np.sqrt(2 * target_kl), 0)
