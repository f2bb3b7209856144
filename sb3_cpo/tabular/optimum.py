"""
The true constrained optimum: a linear program over occupancy measures.

Those are the mixtures of the deterministic policies' measures, so the program is solved by column generation
(Dantzig and Wolfe, 1960). A small program mixes the policies found so far, and its multipliers price the costs.
The best policy at those prices either joins the others, or proves the mixture optimal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import OptimizeResult, linprog

from sb3_cpo.tabular.cmdp import CMDP
from sb3_cpo.tabular.evaluation import Evaluation, best_response, evaluate

#: The precision of the program: for a cost in units of its largest entry, and for the return as a share.
TOLERANCE = 1e-9


class InfeasibleError(ValueError):
    """No policy keeps to all the limits."""


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Evaluation):
    """
    The best policy's ``Evaluation``.

    :param multipliers: The return that one more unit of each limit would buy; 0 where a limit does not bind.
    """

    multipliers: np.ndarray


def cost_units(cmdp: CMDP) -> np.ndarray:
    """The size of each cost, which tolerances are measured in."""
    largest = np.abs(cmdp.costs).max(axis=(1, 2))
    return np.where(largest > 0, largest, 1.0)


def linear_program(cmdp: CMDP) -> Optimum:
    """
    Find the policy with the best return within the limits.

    :raises InfeasibleError: If there is none.
    """
    columns, excess = find_feasible(evaluate(cmdp), room=TOLERANCE)
    while True:
        rewards = np.array([column.reward for column in columns])
        unit = np.abs(rewards).max() or 1.0
        mixture = _solve(-rewards / unit, _excesses(columns) - max(excess, 0), len(columns))
        multipliers = unit * _prices(cmdp, mixture)
        if not _add_column(columns, np.append(1, -multipliers), TOLERANCE * unit):
            break
    shares = np.maximum(mixture.x, 0)
    occupancy = sum(share * column.occupancy for share, column in zip(shares, columns[:-1], strict=True))
    # Where the optimum never goes, do what is best at its prices.
    occupancy = np.where(np.any(occupancy, axis=1, keepdims=True), occupancy, columns[-1].policy)
    return Optimum(**vars(evaluate(cmdp, occupancy / occupancy.sum(axis=1, keepdims=True))), multipliers=multipliers)


def find_feasible(start: Evaluation, room: float) -> tuple[list[Evaluation], float]:
    """
    Find policies of which a mixture is under every limit by ``room``, or by as much as is possible.

    :return: The policies, and the mixture's greatest excess over a limit, in ``cost_units`` and at least ``-room``.
    :raises InfeasibleError: If that excess is positive.
    """
    cmdp, columns = start.cmdp, [start]
    while True:
        excesses = _excesses(columns)
        if (excesses <= -room).all(axis=0).any():
            return columns, -room
        # One more variable, which is minimised, bounds every excess.
        objective = np.append(np.zeros(len(columns)), 1)
        mixture = _solve(objective, np.column_stack([excesses, -np.ones(len(excesses))]), len(columns))
        prices = _prices(cmdp, mixture)
        if mixture.fun <= -room or not _add_column(columns, np.append(0, -prices), TOLERANCE / 10):
            break
    if mixture.fun > TOLERANCE:
        nearest = mixture.x[:-1] @ [column.costs for column in columns[:-1]]
        raise InfeasibleError(
            f"No policy keeps to the limits {cmdp.limits}. The nearest has the discounted costs {nearest}. "
            f"Raise the limits at the indices {np.flatnonzero(prices > 0).tolist()}."
        )
    return columns, max(mixture.fun, -room)


def _excesses(columns: list[Evaluation]) -> np.ndarray:
    """How far each policy is over each finite limit, of shape ``(n_limits, n_policies)``."""
    cmdp = columns[0].cmdp
    excesses = (np.array([column.costs for column in columns]) - cmdp.limits) / cost_units(cmdp)
    return excesses.T[np.isfinite(cmdp.limits)]


def _solve(objective: np.ndarray, excesses: np.ndarray, n_policies: int) -> OptimizeResult:
    """Minimise with ``excesses @ x <= 0``, where the first ``n_policies`` variables are shares of a mixture."""
    is_share = np.arange(len(objective)) < n_policies
    result = linprog(
        objective,
        A_ub=excesses,
        b_ub=np.zeros(len(excesses)),
        A_eq=[is_share],
        b_eq=[1],
        bounds=[(0 if share else None, None) for share in is_share],
        options={"primal_feasibility_tolerance": TOLERANCE, "dual_feasibility_tolerance": TOLERANCE / 10},
    )
    if not result.success:
        raise RuntimeError(f"The linear program could not be solved: {result.message}")
    return result


def _prices(cmdp: CMDP, mixture: OptimizeResult) -> np.ndarray:
    prices = np.zeros(len(cmdp.limits))
    prices[np.isfinite(cmdp.limits)] = np.abs(mixture.ineqlin.marginals)
    return prices / cost_units(cmdp)


def _add_column(columns: list[Evaluation], weights: np.ndarray, tolerance: float) -> bool:
    """Append the policy that maximises ``weights @ returns``, and tell whether it beats the others."""
    best = max(reversed(columns), key=lambda column: weights @ column.returns)
    columns.append(best_response(best, weights))
    return weights @ (columns[-1].returns - best.returns) > tolerance
