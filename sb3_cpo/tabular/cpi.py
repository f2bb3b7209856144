"""Conservative policy iteration (Kakade and Langford, 2002)."""

import warnings
from functools import cache
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

from sb3_cpo.tabular.bounds import cpi_bound, epsilon, surrogate
from sb3_cpo.tabular.cmdp import CMDP
from sb3_cpo.tabular.evaluation import Evaluation, evaluate, greedy_policy
from sb3_cpo.tabular.runs import Recorder, Run


def guaranteed_step(old: Evaluation, target: ArrayLike) -> float:
    """``alpha = min(1, L (1 - gamma)^2 / (4 gamma epsilon))``, which gains at least ``alpha L / 2``."""
    gamma = old.cmdp.gamma
    return _share(surrogate(old, target)[0] * (1 - gamma) ** 2, 4 * gamma * epsilon(old, target)[0])


def classic_step(old: Evaluation, target: ArrayLike) -> float:
    """``alpha = L (1 - gamma)^3 / (4 R)``, which gains as much of ``alpha L``. ``R`` is the range of the rewards."""
    return _share(surrogate(old, target)[0] * (1 - old.cmdp.gamma) ** 3, 4 * np.ptp(old.cmdp.rewards))


def _share(part: float, whole: float) -> float:
    return 0.0 if part <= 0 else 1.0 if part >= whole else float(part / whole)


def _mix(old: Evaluation, target: np.ndarray, alpha: float) -> Evaluation:
    return evaluate(old.cmdp, (1 - alpha) * old.policy + alpha * target)


def _line_search(old: Evaluation, target: np.ndarray) -> tuple[float, Evaluation]:
    """Maximise the true return. It can have several peaks, so a grid that holds the guaranteed step picks one."""
    mix = cache(lambda alpha: _mix(old, target, alpha))
    grid = sorted({guaranteed_step(old, target), 0.25, 0.5, 0.75, 1.0})
    best = max(grid, key=lambda alpha: mix(alpha).reward)
    # A tie goes to the whole step, which also improves the states that the policy does not visit yet.
    if mix(1.0).reward >= mix(best).reward - old.rounding and surrogate(mix(1.0), old.policy)[0] <= old.rounding:
        return 1.0, mix(1.0)
    neighbours = [0.0, *grid, 1.0][grid.index(best) :: 2][:2]
    peak = float(minimize_scalar(lambda alpha: -mix(alpha).reward, bounds=neighbours).x)
    best = max(best, peak, key=lambda alpha: mix(alpha).reward)
    return best, mix(best)


def conservative_policy_iteration(
    cmdp: CMDP,
    step: Literal["line_search", "guaranteed", "classic"] = "line_search",
    initial_policy: ArrayLike | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-8,
) -> Run:
    """
    Mix the greedy policy into the present one, again and again. No step loses return.

    CPI maximises the return alone, and warns if it ends over a limit.

    :param step: How the mixing weight is chosen: for the best true return, by ``guaranteed_step``,
        or by ``classic_step``. The last two show the theory, and take very many steps.
    :param initial_policy: Uniform by default.
    :param max_iterations: The most steps.
    :param tolerance: It stops once the return is proven to be within this share of the best.
    """
    rules = {"line_search": guaranteed_step, "guaranteed": guaranteed_step, "classic": classic_step}
    if step not in rules:
        raise ValueError(f"step must be one of {list(rules)}, not {step!r}.")
    run = Recorder(evaluate(cmdp, initial_policy), max_iterations, tolerance)
    while run.has_steps_left and not run.is_negligible(_gap(run.last)):
        old, target = run.last, greedy_policy(run.last.advantages[0])
        safe = rules[step](old, target)
        alpha, new = _line_search(old, target) if step == "line_search" else (safe, _mix(old, target, safe))
        if alpha == 0:
            break
        run.add(new, alpha, cpi_bound(old, target, safe)[0])
    if (run.last.costs > cmdp.limits).any():
        warnings.warn(
            f"CPI maximises the return alone, and its costs {run.last.costs} are not within the limits {cmdp.limits}. "
            "constrained_policy_optimization keeps to them.",
            stacklevel=2,
        )
    return run.finish(_gap(run.last))


def _gap(old: Evaluation) -> float:
    """By the performance-difference identity, no policy gains more than this."""
    return old.advantages[0].max() / (1 - old.cmdp.gamma)
