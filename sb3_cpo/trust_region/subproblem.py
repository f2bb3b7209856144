"""
CPO's subproblem in coordinates where the trust region is a ball, solved exactly for any number of constraints::

    maximise g.x   subject to   c + B x <= 0,   |x| <= radius
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.optimize import brentq, nnls

#: Lengths below this share of the radius count as zero.
TOLERANCE = 1e-7
#: A recovery step that ends this far inside the unit ball was stopped by a conflict between limits.
CONFLICT = 1e-3


class StepKind(IntEnum):
    """What an update did. The logger records the number."""

    #: No direction had a slope, or the line search refused every step.
    NONE = 0
    #: TRPO's step: no constraint binds.
    FREE = 1
    #: The best step along the constraints that bind.
    CONSTRAINED = 2
    #: No step in the trust region is feasible, so this one lowers the violations.
    RECOVERY = 3


@dataclass(frozen=True)
class Solution:
    """
    :param step: The optimal ``x``.
    :param multipliers: The gain in ``g.x`` per unit of each ``c`` given up. Zero in a recovery step.
    """

    step: np.ndarray
    multipliers: np.ndarray
    kind: StepKind


def solve_subproblem(g: np.ndarray, B: np.ndarray, c: np.ndarray, radius: float) -> Solution:
    """
    Find the best feasible step or, if there is none, the recovery step.

    A constraint without a slope is left out, since no step changes it.

    :param g: The slope of the return, of shape ``(n,)``.
    :param B: The slopes of the costs, of shape ``(m, n)``.
    :param c: How far each cost is over its limit, of shape ``(m,)``; ``-inf`` for no limit.
    :param radius: ``sqrt(2 * target_kl)``.
    """
    # Work in the unit ball with unit normals, and without the planes that miss the ball.
    norms = np.linalg.norm(B, axis=1)
    kept = (norms > 0) & (c > -radius * norms)
    normals, offsets = B[kept] / norms[kept, None], c[kept] / (radius * norms[kept])
    multipliers = np.zeros(len(c))
    gain = np.linalg.norm(g)
    ascent = g / gain if gain > 0 else g
    if _distance(normals, offsets) > 1:
        return Solution(radius * _recovery_step(ascent, normals, offsets), multipliers, StepKind.RECOVERY)

    step, pressures = _best_step(ascent, normals, offsets)
    multipliers[kept] = pressures * gain / norms[kept]
    kind = StepKind.CONSTRAINED if pressures.any() else StepKind.FREE if step.any() else StepKind.NONE
    return Solution(radius * step, multipliers, kind)


def _project(point: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    The nearest ``x`` to ``point`` with ``offsets + normals @ x <= 0``, and the multipliers. Infinite if there is none.

    This is least-distance programming by non-negative least squares (Lawson and Hanson, 1974, chapter 23).
    """
    excess = offsets + normals @ point
    if not (excess > 0).any():
        return point, np.zeros(len(offsets))
    scale = max(excess.max(), 1.0)
    target = np.append(np.zeros(len(point)), 1.0)
    weights, residual = nnls(np.vstack([normals.T, excess / scale]), target, maxiter=100 * len(offsets))
    if residual < TOLERANCE:
        return np.full(len(point), np.inf), weights
    multipliers = scale * weights / residual**2
    return point - multipliers @ normals, multipliers


def _distance(normals: np.ndarray, offsets: np.ndarray) -> float:
    """How far the feasible set is from the origin, up to 2."""
    return min(float(np.linalg.norm(_project(np.zeros(normals.shape[1]), normals, offsets)[0])), 2.0)


def _best_step(g: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    The optimum is the projection of ``g / lambda`` on the feasible set, for the dual variable ``lambda`` that puts it
    on the sphere. If none does, the optimum is inside the ball and ``lambda`` goes to zero.
    """

    def overshoot(log_reach: float) -> float:
        return min(float(np.linalg.norm(_project(np.exp(log_reach) * g, normals, offsets)[0])), 2.0) - 1

    low, high = np.log(TOLERANCE), -np.log(TOLERANCE)
    log_reach = low if overshoot(low) >= 0 else high if overshoot(high) <= 0 else brentq(overshoot, low, high)
    step, multipliers = _project(np.exp(log_reach) * g, normals, offsets)
    return step, multipliers / np.exp(log_reach)


def _recovery_step(g: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """
    Lower every violation by the same share, the largest that keeps the other constraints satisfied.

    Limits in conflict stop that short of the sphere. They are then held where they got to, while the other
    violations go on, and what is left of the step goes to the return.
    """
    origin, rising = np.zeros(normals.shape[1]), offsets > 0
    demands = np.minimum(offsets, 0)
    while rising.any():
        remaining = rising * (offsets - demands)
        # No plane can move by more than the ball's diameter.
        reached, missed = 0.0, min(1.0, 2 / max(remaining.max(), TOLERANCE))
        while (missed - reached) * remaining.max() > TOLERANCE:
            middle = (reached + missed) / 2
            is_possible = _distance(normals, demands + middle * remaining) <= 1
            reached, missed = (middle, missed) if is_possible else (reached, middle)
        step = _project(origin, normals, demands + reached * remaining)[0]
        if np.linalg.norm(step) > 1 - CONFLICT:
            return step
        blocked = rising & (_project(origin, normals, demands + (missed + CONFLICT) * remaining)[1] > CONFLICT)
        demands, rising = demands + reached * remaining, rising & ~blocked & blocked.any()
    return _best_step(g, normals, demands - 3 * TOLERANCE)[0]
