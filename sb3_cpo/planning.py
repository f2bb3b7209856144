"""From noisy estimates to a step that holds the limits."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_cpo.rollout.life_table import Measurement
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.trust_region.cross_fit import SignalShare
from sb3_cpo.trust_region.directions import Directions
from sb3_cpo.trust_region.subproblem import Solution, StepKind, solve_subproblem

#: The margin under the limit, in standard errors of the predicted cost.
MARGIN = 1.5
#: That error rests on few updates at first. The margin starts twice as wide, and is half way back after this many.
FEW_UPDATES = 5
#: The least cost that a step aims for at the start of ``learn``, in standard errors of one rollout's estimate.
RESOLUTION = 0.25
#: The share of the gap to the target that a step closes when the cost is known exactly.
PACE = 0.6
#: The most of a step's reach that goes to drift.
MAX_DRIFT = 0.8
#: The most that a step turns against a cost, in radians. It then has 97% of pure recovery's effect on the cost.
MAX_ANGLE = 1.33
#: For a cost that is poorly measured, that angle starts lower by up to this share, for this many updates.
WARM_UP_SHARE, WARM_UP_UPDATES = 0.6, 120
#: The trust region at the end of ``learn``, as a share of ``target_kl``, and the power of time that it falls by.
FINAL_KL, SHRINKING_POWER = 0.05, 1.5
#: The ceiling on ``log_std`` starts to fall at this share of ``learn``, by at most this much in all and per update.
FADE_START, FADE_DEPTH, FADE_RATE = 0.25, 1.5, 0.008
#: A rollout is fully reliable if it measures a cost to within this share, and never less reliable than the floor.
PRECISION, MIN_RELIABILITY = 0.3, 0.2
#: The damping grows as one over the reliability, to a power that is higher by this when observations are whitened.
WHITENED_DAMPING = 1.2
#: Whitening fades out between these reliabilities, and in between these shares of signal.
WHITENING_RELIABILITIES, WHITENING_SHARES = (0.4, 1.0), (0.05, 0.15)


@dataclass(frozen=True)
class Safeguards:
    """
    The additions to the paper's update. ``hold_limit`` turns them all on or all off.

    :param cross_fit: Take the sampling noise out of the costs' slopes.
    :param tracking: Filter the cost estimates over updates.
    :param drift: Allow for the change in cost that the slopes keep missing.
    :param margin: Aim under the limit, by the estimate's error.
    :param pacing: Close the gap over several steps, and keep learning reward meanwhile.
    :param shrinking: Shrink the trust region toward the end of training.
    :param fading: Lower the action noise toward the end of training.
    :param small_steps: Shrink the trust region, and damp more, while a rollout says little about a cost.
    :param short_traces: Lean on the cost critic while a rollout says little about a cost.
    :param whitening: Whiten the observations while a rollout says little about a cost.
    """

    cross_fit: bool
    tracking: bool
    drift: bool
    margin: bool
    pacing: bool
    shrinking: bool
    fading: bool
    small_steps: bool
    short_traces: bool
    whitening: bool


@dataclass(frozen=True)
class Plan:
    """
    A step and what is expected of it. Arrays have one entry per cost, in the units of its limit.

    :param solution: The subproblem's solution.
    :param max_kl: The size of the trust region.
    :param costs: The estimates for the present policy.
    :param margins: How far under the limits the step aims.
    :param changes: The change in cost that is expected of the full step.
    :param optimism: How much lower than that the rollout's own slopes put it.
    :param allowances: The most that a cost may rise.
    :param lowers_cost: Whether the step has to lower a cost, and so may lose return.
    """

    solution: Solution
    max_kl: float
    costs: np.ndarray
    margins: np.ndarray
    changes: np.ndarray
    optimism: np.ndarray
    allowances: np.ndarray
    lowers_cost: bool

    def accepts(self, fraction: float, kl: float, surrogates: np.ndarray) -> bool:
        """The line search's test, given the sampled KL and the sampled changes in the return and in each cost."""
        return bool(
            kl <= self.max_kl
            and (surrogates[1:] + fraction * self.optimism <= self.allowances).all()
            and (surrogates[0] > 0 or self.lowers_cost)
        )


def reliability(tracker: CostTracker, limits: np.ndarray) -> np.ndarray:
    """How much one rollout says about each cost, up to 1. It grows in line with the number of costly events."""
    enough = (PRECISION * np.maximum(abs(limits), tracker.size)) ** 2
    ratio = np.divide(enough, tracker.noise, out=np.ones_like(enough), where=tracker.noise > enough)
    return np.maximum(ratio, MIN_RELIABILITY)


def trace_lambdas(gae_lambda: float, tracker: CostTracker, limits: np.ndarray, use: Safeguards) -> np.ndarray | float:
    """The lambda for each cost's slope. Its horizon, ``1 / (1 - lambda)``, shrinks with the reliability."""
    return np.maximum(1 - (1 - gae_lambda) / reliability(tracker, limits), 0) if use.short_traces else gae_lambda


def _least_reliability(tracker: CostTracker, limits: np.ndarray) -> float:
    """Limits of 0 are left out: their cost is measured the worse, the better it is avoided."""
    return reliability(tracker, limits)[limits != 0].min(initial=1.0)


def whitening(tracker: CostTracker, limits: np.ndarray, signal_share: SignalShare) -> float:
    """
    How far to whiten the observations, from 0 to 1.

    A cost that is poorly measured leans on its critic, which has to find the cause in faint directions too. Whitening
    stretches those, and their noise with them, so it also needs a gradient that stands out from that noise.
    """
    need = np.interp(_least_reliability(tracker, limits), WHITENING_RELIABILITIES, [1, 0])
    return float(need * np.interp(signal_share.leading, WHITENING_SHARES, [0, 1]))


def extra_damping(tracker: CostTracker, limits: np.ndarray, whitened: float) -> float:
    """The factor on the damping. It keeps steps out of faint directions while a rollout says little about a cost."""
    return _least_reliability(tracker, limits) ** -(1 + WHITENED_DAMPING * whitened)


def noise_ceiling(progress: float, n_updates: float) -> float:
    """
    The most that ``log_std`` may be, above its first value, at this share of a ``learn`` with this many updates.

    The gradient alone lowers the noise too slowly, as nearly all of the trust region goes to the mean. A short
    ``learn`` hardly lowers it, so that a loop of them keeps exploring.
    """
    if progress <= FADE_START:
        return np.inf
    return -(progress - FADE_START) * min(FADE_DEPTH / (1 - FADE_START), FADE_RATE * n_updates)


def max_angles(tracker: CostTracker, limits: np.ndarray) -> np.ndarray:
    """
    How far a step may turn against each cost.

    A new policy that blunders into rare costs says almost nothing about how to avoid them, and stalls if it only tries
    to. One that has begun to learn its task meets them more evenly.
    """
    newness = np.maximum(1 - tracker.count / WARM_UP_UPDATES, 0)
    return MAX_ANGLE * (1 - WARM_UP_SHARE * newness * (1 - reliability(tracker, limits)))


def paces(tracker: CostTracker, reach: np.ndarray) -> np.ndarray:
    """The share of each gap to close in one step: small where a step's effect would be lost in the estimate's noise."""
    visible = np.divide(reach**2, reach**2 + 9 * tracker.noise, out=np.zeros_like(reach), where=reach > 0)
    return PACE * np.maximum(tracker.gain, visible)


def paced_demand(gap: np.ndarray, drift: np.ndarray, reach: np.ndarray, max_angle: np.ndarray) -> np.ndarray:
    """
    How far to ask a step to lower each cost.

    For small values this is ``gap + drift``. But it is the angle of the step that grows with the gap, and it stops
    short of pure recovery: the last few percent of the fall in cost would take all that is left for the reward.

    :param reach: The most that a step in the trust region can change each cost.
    """
    scale = np.where(reach > 0, reach, 1.0)
    return reach * np.sin(np.clip(np.arcsin(drift / scale) + gap / scale, -np.pi / 2, max_angle))


def plan_step(
    directions: Directions,
    measurement: Measurement,
    limits: np.ndarray,
    target_kl: float,
    progress: float,
    tracker: CostTracker,
    signal_share: SignalShare,
    use: Safeguards,
) -> Plan:
    """
    Set up CPO's subproblem and solve it. This updates ``signal_share``, and bounds the tracker's drift.

    :param progress: The share of this call to ``learn`` that is done.
    """
    sampled = directions.in_units(directions.slopes)
    fitted = directions.in_units(signal_share.true_slopes(directions))
    slopes = (fitted if use.cross_fit else sampled)[1:]
    max_kl = target_kl * (FINAL_KL + (1 - FINAL_KL) * (1 - use.shrinking * progress) ** SHRINKING_POWER)
    max_kl *= reliability(tracker, limits).min(initial=1.0) if use.small_steps else 1.0
    radius = np.sqrt(2 * max_kl)
    reach = radius * np.linalg.norm(slopes, axis=1)

    tracker.drift = use.drift * np.clip(tracker.drift, -MAX_DRIFT * reach, MAX_DRIFT * reach)
    costs = tracker.level if use.tracking else measurement.value
    errors = tracker.error * (1 + FEW_UPDATES / (FEW_UPDATES + tracker.count))
    # A cost that is never negative cannot be kept much under a limit near zero.
    margins = use.margin * np.minimum(MARGIN * errors, np.maximum(abs(limits), measurement.credit) / 2)
    # Nor can it be told from zero below its noise. To chase it further would only keep the reward from being learnt.
    floors = use.margin * RESOLUTION * (1 - progress) * np.sqrt(tracker.noise)
    gaps = costs - np.maximum(limits - margins, np.where((limits >= 0) & (measurement.credit == 0), floors, -np.inf))
    # Slack that rests on a guess of the episode's length is not spent.
    gaps = np.where(measurement.complete | np.isinf(limits), gaps, np.maximum(gaps, 0))
    if use.pacing:
        demands = paced_demand(paces(tracker, reach) * gaps, tracker.drift, reach, max_angles(tracker, limits))
    else:
        demands = gaps + tracker.drift

    solution = solve_subproblem(sampled[0], slopes, demands, radius)
    if solution.kind == StepKind.CONSTRAINED and (costs - limits > reach)[reach > 0].any():
        solution = replace(solution, kind=StepKind.RECOVERY)
    changes = slopes @ solution.step
    return Plan(
        solution=solution,
        max_kl=max_kl,
        costs=costs,
        margins=margins,
        changes=changes,
        optimism=changes - sampled[1:] @ solution.step,
        allowances=np.maximum(np.maximum(limits - costs, -demands), 0),
        lowers_cost=bool((demands > 0).any()),
    )
