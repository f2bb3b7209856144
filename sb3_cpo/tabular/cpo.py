"""Constrained Policy Optimization with exact gradients, an exact Fisher matrix and exact checks."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_cpo.tabular.bounds import cpo_bounds_tv, mean_kl
from sb3_cpo.tabular.checks import is_number
from sb3_cpo.tabular.cmdp import CMDP
from sb3_cpo.tabular.evaluation import Evaluation, best_response, evaluate
from sb3_cpo.tabular.optimum import cost_units, find_feasible, linear_program
from sb3_cpo.tabular.runs import Recorder, Run
from sb3_cpo.trust_region.subproblem import Solution, StepKind, solve_subproblem

#: Steps multiply probabilities, so an action that fell to 0 could never come back.
MIN_PROBABILITY = 1e-15
#: The same for the first policy. If every other action were rarer, the first gains would be lost in rounding.
MIN_FIRST_PROBABILITY = 1e-6
#: Limits that leave less room than this, in ``cost_units``, are widened to it: a limit of 0, for one.
ROOM = 1e-8
#: A direction with a smaller share of the gradients' length is rounding.
RANK_TOLERANCE = 1e-10
#: How often a step is solved at one radius, and the radius at which the search gives up.
ATTEMPTS = 4
MIN_RADIUS = 1e-10


@dataclass(frozen=True, eq=False)
class Linearization:
    """
    The problem around a policy, in the span of the natural gradients, with coordinates where ``KL = |x|^2 / 2``.

    :param slopes: ``g`` and then each ``b_i``, of shape ``(1 + n_costs, n_directions)``.
    :param directions: The change of the logits along each coordinate, ``(n_directions, n_states, n_actions)``.
    """

    policy: np.ndarray
    slopes: np.ndarray
    directions: np.ndarray

    def move(self, step: np.ndarray) -> np.ndarray:
        """
        The policy after a step.

        Large changes of a logit are compressed, which alters neither the slopes nor the Fisher matrix. That matrix
        hardly sees a rare action, whose probability would otherwise grow exponentially with the step.
        """
        changes = np.tensordot(step, self.directions, axes=1)
        return _with_every_action(self.policy * (1 + np.abs(changes)) ** np.sign(changes), MIN_PROBABILITY)


def linearize(old: Evaluation) -> Linearization:
    """
    Take the natural gradients of a softmax policy. They are the advantages over ``1 - gamma``, with no system to solve.

    The Fisher matrix's inner product of two of them is their product's mean under the occupancy measure.
    """
    gradients = old.advantages / (1 - old.cmdp.gamma)
    whitened = (np.sqrt(old.occupancy) * gradients).reshape(len(gradients), -1)
    lengths = np.linalg.norm(whitened, axis=1, keepdims=True)
    units = np.where(lengths > 0, lengths, np.inf)
    axes, sizes, _ = np.linalg.svd(whitened / units, full_matrices=False)
    axes, sizes = axes[:, sizes > RANK_TOLERANCE], sizes[sizes > RANK_TOLERANCE]
    return Linearization(old.policy, lengths * axes * sizes, np.tensordot((axes / sizes / units).T, gradients, axes=1))


def constrained_policy_optimization(
    cmdp: CMDP,
    target_kl: float = 0.03,
    initial_policy: ArrayLike | None = None,
    max_iterations: int = 1000,
    tolerance: float = 1e-4,
) -> Run:
    """
    Take CPO's steps, and check each against the true return and costs.

    Until the policy is within the limits, each step lowers the violations. After that, each step stays within them
    and loses no return.

    :param target_kl: The most that a step may change the policy, as the mean KL divergence.
    :param initial_policy: Uniform by default. Probabilities below 1e-6 are raised to that.
    :param max_iterations: The most steps.
    :param tolerance: It stops once the return is proven to be within this share of the best.
    :raises InfeasibleError: If no policy keeps to the limits.
    """
    if not (is_number(target_kl) and 0 < target_kl < math.inf):
        raise ValueError(f"target_kl must be a positive number, not {target_kl!r}.")
    start = _with_every_action(cmdp.as_policy(initial_policy), MIN_FIRST_PROBABILITY)
    run = Recorder(evaluate(cmdp, start), max_iterations, tolerance)
    limits = cmdp.limits + (find_feasible(run.last, ROOM)[1] + ROOM) * cost_units(cmdp)
    radius = math.inf
    while run.has_steps_left:
        old = run.last
        if (found := _search(old, limits, target_kl, min(2 * radius, math.sqrt(2 * target_kl)))) is None:
            break
        new, solution, radius = found
        run.add(new, mean_kl(old, new.policy), cpo_bounds_tv(old, new.policy)[0][0])
        is_settling = _violation(new, limits) == 0 and run.is_negligible(new.reward - old.reward)
        if is_settling and run.is_negligible(gap := _duality_gap(new, solution.multipliers)):
            return run.finish(gap)
    return run.finish(math.inf if _violation(run.last, limits) else linear_program(cmdp).reward - run.last.reward)


def _search(
    old: Evaluation, limits: np.ndarray, target_kl: float, radius: float
) -> tuple[Evaluation, Solution, float] | None:
    """
    Halve the radius until a step passes.

    A step along a limit leaves it by the cost's curvature, however short it is. So the subproblem is first solved
    again, with the error that the last attempt showed added to the costs.
    """
    model = linearize(old)
    g, B = model.slopes[0], model.slopes[1:]
    while radius > MIN_RADIUS and len(g):
        errors = np.zeros(len(limits))
        for _ in range(ATTEMPTS):
            solution = solve_subproblem(g, B, old.costs + errors - limits, radius)
            policy = model.move(solution.step)
            if (kl := mean_kl(old, policy)) > target_kl:
                break
            new = evaluate(old.cmdp, policy)
            if _is_better(new, old, limits):
                return new, solution, radius
            if solution.kind == StepKind.RECOVERY:
                break
            errors = new.costs - old.costs - B @ solution.step + np.maximum(new.costs - limits, 0) / 2
        radius *= 0.8 if kl > target_kl else 0.5
    return None


def _violation(evaluation: Evaluation, limits: np.ndarray) -> float:
    return (np.maximum(evaluation.costs - limits, 0) / cost_units(evaluation.cmdp)).sum()


def _is_better(new: Evaluation, old: Evaluation, limits: np.ndarray) -> bool:
    if (violation := _violation(old, limits)) > 0:
        return _violation(new, limits) < violation
    # A tie passes, since the step also improves the states that the policy does not visit yet.
    return _violation(new, limits) == 0 and new.reward >= old.reward - old.rounding


def _duality_gap(last: Evaluation, multipliers: np.ndarray) -> float:
    """By weak duality, no policy within the limits gains more than this."""
    best, binds = best_response(last, np.append(1, -multipliers)), multipliers > 0
    return best.reward + multipliers[binds] @ (last.cmdp.limits - best.costs)[binds] - last.reward


def _with_every_action(weights: np.ndarray, least: float) -> np.ndarray:
    policy = np.maximum(weights / weights.sum(axis=1, keepdims=True), least)
    return policy / policy.sum(axis=1, keepdims=True)
