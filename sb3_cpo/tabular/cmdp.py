"""The finite constrained Markov decision process."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_cpo.tabular.chain import SMALL
from sb3_cpo.tabular.checks import as_floats, as_probabilities, as_sparse_transitions, as_table, is_number

#: With a greater share of non-zero transitions, dense arithmetic is faster.
MAX_SPARSE_DENSITY = 0.1


@dataclass(frozen=True, eq=False, init=False, repr=False)
class CMDP:
    """
    Maximise the discounted sum of rewards, while the discounted sum of each cost stays under its limit.

    The arrays are checked and copied. ``dataclasses.replace(cmdp, limits=...)`` makes a variant.

    :param transitions: The chance of each next state, of shape ``(n_states, n_actions, n_states)``. A SciPy sparse
        array may have that shape or ``(n_states * n_actions, n_states)``, and is kept in the latter.
        An episode ends in a state that only leads to itself, with no reward or cost.
    :param rewards: Of shape ``(n_states, n_actions)``.
    :param initial: The distribution of the first state.
    :param gamma: The discount factor, from 0 to below 1.
    :param costs: Of shape ``(n_costs, n_states, n_actions)``. A single cost may leave out the first axis.
    :param limits: One per cost. ``math.inf`` reports a cost without limiting it.
    """

    transitions: Any
    rewards: np.ndarray
    initial: np.ndarray
    gamma: float
    costs: np.ndarray
    limits: np.ndarray

    def __init__(
        self,
        transitions: Any,
        rewards: ArrayLike,
        initial: ArrayLike,
        gamma: float,
        costs: ArrayLike | None = None,
        limits: ArrayLike | None = None,
    ):
        if not (is_number(gamma) and 0 <= gamma < 1):
            raise ValueError(f"gamma must be a number from 0 to below 1, such as 0.99, not {gamma!r}.")
        shape = as_floats("rewards", rewards).shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(f"rewards must have the shape (n_states, n_actions), each at least 1, not {shape}.")
        axes = {"n_states": shape[0], "n_actions": shape[1]}
        costs = _as_costs(costs, axes)
        vars(self).update(
            transitions=as_sparse_transitions(transitions, *shape)
            if sparse.issparse(transitions)
            else as_probabilities("transitions", transitions, **axes, n_next_states=shape[0]),
            rewards=as_table("rewards", rewards, **axes),
            initial=as_probabilities("initial", initial, n_states=shape[0]),
            gamma=float(gamma),
            costs=costs,
            limits=_as_limits(limits, len(costs)),
        )

    def __repr__(self) -> str:
        return f"CMDP({self.n_states} states, {self.n_actions} actions, gamma={self.gamma}, limits={self.limits})"

    @property
    def n_states(self) -> int:
        return self.rewards.shape[0]

    @property
    def n_actions(self) -> int:
        return self.rewards.shape[1]

    @cached_property
    def signals(self) -> np.ndarray:
        """The rewards and then the costs, of shape ``(1 + n_costs, n_states, n_actions)``."""
        return as_floats("signals", [self.rewards, *self.costs])

    @cached_property
    def matrix(self) -> Any:
        """The transitions with a row per state and action, sparse where that is faster."""
        matrix = self.transitions.reshape(-1, self.n_states)
        if sparse.issparse(matrix):
            return matrix.toarray() if self.n_states <= SMALL else matrix
        is_dense = self.n_states <= SMALL or np.count_nonzero(matrix) > MAX_SPARSE_DENSITY * matrix.size
        return matrix if is_dense else sparse.csr_array(matrix)

    def as_policy(self, policy: ArrayLike | None) -> np.ndarray:
        """Check a table of each action's probability in each state. ``None`` gives the uniform policy."""
        if policy is None:
            policy = np.full(self.rewards.shape, 1 / self.n_actions)
        return as_probabilities("policy", policy, n_states=self.n_states, n_actions=self.n_actions)


def _as_costs(costs: ArrayLike | None, axes: dict[str, int]) -> np.ndarray:
    costs = as_floats("costs", [] if costs is None else costs)
    if costs.size == 0 or costs.shape == tuple(axes.values()):
        costs = costs.reshape(-1, *axes.values())
    return as_table("costs", costs, n_costs=len(costs) if costs.ndim == 3 else 1, **axes)


def _as_limits(limits: ArrayLike | None, n_costs: int) -> np.ndarray:
    limits = np.atleast_1d(as_floats("limits", [] if limits is None else limits))
    if limits.shape != (n_costs,) or not (limits > -np.inf).all():
        raise ValueError(
            f"limits must hold one number for each of the {n_costs} costs, not {limits.tolist()}. "
            "math.inf reports a cost without limiting it."
        )
    return limits
