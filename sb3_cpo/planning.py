"""From noisy estimates to a step that holds the limits."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_cpo.rollout.life_table import Measurement
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.safeguards import Safeguards, kl_share, weigh_evidence
from sb3_cpo.trust_region.cross_fit import SignalShare
from sb3_cpo.trust_region.directions import Directions
from sb3_cpo.trust_region.subproblem import Solution, StepKind, solve_subproblem

#: The margin under the limit, in standard errors of the predicted cost.
MARGIN = 1.5
#: That error rests on few updates at first. The margin starts twice as wide, and is half way back after this many.
FEW_UPDATES = 5
#: The margin is wider by up to this share for a cost that is poorly measured, which settles above its aim.
EXTRA_MARGIN = 1.5
#: The least cost that a step aims for at the start of ``learn``, in standard errors of one rollout's estimate.
RESOLUTION = 0.25
#: The share of the gap to the target that a step closes when the cost is known exactly.
PACE = 0.6
#: The most of a step's reach that goes to drift, for a cost whose slope is clear. Else it is nearly all.
MAX_DRIFT = 0.8
#: The least share of a step that is left for the reward at the start of ``learn``, where the costs' slopes are clear.
#: The step still has 98% of pure recovery's effect on a cost.
REWARD_SHARE = 0.2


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
    is_probability: np.ndarray,
    target_kl: float,
    progress: float,
    tracker: CostTracker,
    signal_share: SignalShare,
    use: Safeguards,
) -> Plan:
    """
    Set up CPO's subproblem and solve it. This updates ``signal_share``, and bounds the tracker's drift.

    :param is_probability: Which limits are on a chance. Lowering one comes before the reward, whose share of each
        step would keep it just over its limit.
    :param progress: The share of this call to ``learn`` that is done.
    """
    sampled = directions.in_units(directions.slopes)
    fitted = directions.in_units(signal_share.true_slopes(directions))
    slopes = (fitted if use.cross_fit else sampled)[1:]
    evidence = weigh_evidence(tracker, limits, signal_share)
    max_kl = target_kl * kl_share(progress, evidence, use)
    reach = np.sqrt(2 * max_kl) * np.linalg.norm(slopes, axis=1)

    most_drift = (1 - (1 - MAX_DRIFT) * evidence.clarities**2) * reach
    tracker.drift = use.drift * np.clip(tracker.drift, -most_drift, most_drift)
    costs = tracker.level if use.tracking else measurement.value
    errors = tracker.error * (1 + FEW_UPDATES / (FEW_UPDATES + tracker.count))
    errors *= 1 + EXTRA_MARGIN * (1 - evidence.reliabilities)
    # A cost that is never negative cannot be kept much under a limit near zero.
    margins = use.margin * np.minimum(MARGIN * errors, np.maximum(abs(limits), measurement.credit) / 2)
    # Nor can it be told from zero below its noise. To chase it further would only keep the reward from being learnt.
    floors = use.margin * RESOLUTION * (1 - progress) * np.sqrt(tracker.noise)
    gaps = costs - np.maximum(limits - margins, np.where((limits >= 0) & (measurement.credit == 0), floors, -np.inf))
    # Slack that rests on a guess of the episode's length is not spent.
    gaps = np.where(measurement.complete | np.isinf(limits), gaps, np.maximum(gaps, 0))
    if use.pacing:
        # The less a rollout says about a cost, the more easily the reward's part of a step undoes the rest.
        max_angles = np.arccos(REWARD_SHARE * ~is_probability * evidence.clarities * (1 - progress))
        demands = paced_demand(paces(tracker, reach) * gaps, tracker.drift, reach, max_angles)
    else:
        demands = gaps + tracker.drift

    solution = solve_subproblem(sampled[0], slopes, demands, np.sqrt(2 * max_kl))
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
