"""The linear systems of a policy's Markov chain, solved to rounding error."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lu_factor, lu_solve
from scipy.sparse.linalg import bicgstab, splu

#: Up to this many states, a dense factorisation is fastest.
SMALL = 200
#: A chain that mixes quickly is solved within this many iterations.
MAX_ITERATIONS = 60
#: The residual that an iterative solution may leave, as a share of its own size.
MAX_RESIDUAL = 1e-13


class Chain:
    """
    Solves with ``I - gamma P``, where ``P`` is the policy's matrix from state to state.

    The factors of a large chain that mixes quickly are dense and slow, but iteration soon converges. One that mixes
    slowly, such as a grid, is the other way round. So a large chain is factorised only once iteration has failed.

    :param matrix: The transitions, dense or sparse, of shape ``(n_states * n_actions, n_states)``.
    :param policy: Of shape ``(n_states, n_actions)``.
    """

    def __init__(self, matrix: Any, policy: np.ndarray, gamma: float):
        n_states, n_actions = policy.shape
        if sparse.issparse(matrix):
            taken = np.flatnonzero(policy)
            choice = sparse.csr_array((policy.flat[taken], (taken // n_actions, taken)), (n_states, policy.size))
            self._system = sparse.eye_array(n_states, format="csr") - (gamma * choice) @ matrix
        else:
            self._system = (-gamma * policy[:, None] @ matrix.reshape(n_states, n_actions, n_states))[:, 0]
            self._system[np.diag_indices(n_states)] += 1
        self._factors: Any = None

    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        """The values of a reward per state or, transposed, the discounted visits from a distribution."""
        if self._factors is None and len(right) > SMALL:
            solution = _iterate(self._system.T if transposed else self._system, right)
            if solution is not None:
                return solution
        if sparse.issparse(self._system):
            self._factors = self._factors or splu(self._system.T)
            return self._factors.solve(right, "N" if transposed else "T")
        self._factors = self._factors or lu_factor(self._system, check_finite=False)
        return lu_solve(self._factors, right, trans=int(transposed), check_finite=False)


def _iterate(system: Any, right: np.ndarray) -> np.ndarray | None:
    size = np.linalg.norm(right)
    if size == 0:
        return np.zeros(len(right))
    # From zero, BiCGSTAB breaks down on a right side with few entries, such as a single first state.
    start = np.cos(np.arange(len(right))) / np.sqrt(len(right))
    solution, _ = bicgstab(system, right / size, start, rtol=MAX_RESIDUAL / 10, maxiter=MAX_ITERATIONS)
    is_solved = np.linalg.norm(system @ solution - right / size) <= MAX_RESIDUAL * np.linalg.norm(solution)
    return size * solution if is_solved else None
