"""The record of an iteration over policies."""

import warnings
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from sb3_cpo.tabular.checks import is_number
from sb3_cpo.tabular.evaluation import ROUNDING, Evaluation


@dataclass(frozen=True, eq=False, repr=False)
class Run(Evaluation):
    """
    The last policy's ``Evaluation``, and the way there.

    :param policies: Every iterate, the first included, of shape ``(1 + n_steps, n_states, n_actions)``.
    :param history: The ``returns`` of each, of shape ``(1 + n_steps, 1 + n_costs)``.
    :param step_sizes: Each step's mixing weight in CPI, or mean KL in CPO.
    :param promised_gains: The least that the theory lets each step add to the return.
    :param converged: Whether the return is proven to be within the tolerance of the best.
    """

    policies: np.ndarray
    history: np.ndarray
    step_sizes: np.ndarray
    promised_gains: np.ndarray
    converged: bool

    @property
    def gains(self) -> np.ndarray:
        """What each step did add to the return."""
        return np.diff(self.history[:, 0])


class Recorder:
    """
    Collects the steps of a run, and knows when it ends.

    :param max_iterations: The most steps.
    :param tolerance: The share of the return by which the last policy may fall short of the best.
    """

    def __init__(self, start: Evaluation, max_iterations: int, tolerance: float):
        if not (is_number(max_iterations, Integral) and max_iterations >= 0):
            raise ValueError(f"max_iterations must be a whole number of at least 0, not {max_iterations!r}.")
        if not (is_number(tolerance) and 0 < tolerance < 1):
            raise ValueError(f"tolerance must be a number between 0 and 1, not {tolerance!r}.")
        self.last, self._max_iterations, self._tolerance = start, max_iterations, tolerance
        self._policies, self._history = [start.policy], [start.returns]
        self._sizes: list[float] = []
        self._promises: list[float] = []

    @property
    def has_steps_left(self) -> bool:
        return len(self._sizes) < self._max_iterations

    def is_negligible(self, gain: float) -> bool:
        """Whether a gain in return is within the tolerance, or is rounding."""
        cmdp = self.last.cmdp
        rounding = ROUNDING * np.abs(cmdp.rewards).max() / (1 - cmdp.gamma)
        return bool(gain <= self._tolerance * abs(self.last.reward) + rounding)

    def add(self, new: Evaluation, size: float, promised_gain: float) -> None:
        self.last = new
        self._policies.append(new.policy)
        self._history.append(new.returns)
        self._sizes.append(size)
        self._promises.append(promised_gain)

    def finish(self, gap: float) -> Run:
        """:param gap: The most that the best return can exceed the last; infinite if the last is over a limit."""
        converged = self.is_negligible(gap)
        if not converged:
            state = f"The return may be up to {gap:.3g} short of the best" if gap < np.inf else "A limit is not met"
            remedy = "No step improves on it." if self.has_steps_left else "Raise max_iterations to go on."
            warnings.warn(f"{state} after {len(self._sizes)} steps. {remedy}", stacklevel=3)
        return Run(
            **vars(self.last),
            policies=np.array(self._policies),
            history=np.array(self._history),
            step_sizes=np.array(self._sizes),
            promised_gains=np.array(self._promises),
            converged=converged,
        )
