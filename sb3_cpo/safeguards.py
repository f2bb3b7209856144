"""The additions to the paper's update, and how they follow the progress of ``learn`` and the noise in the costs."""

from dataclasses import dataclass

import numpy as np

from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.trust_region.cross_fit import SignalShare

#: A rollout is fully reliable if it measures a cost to within this share, and never less reliable than the floor.
PRECISION, MIN_RELIABILITY = 0.3, 0.2
#: The contrast rises from 0 to 1 between these shares of signal in the return's gradient.
CONTRAST_SHARES = (0.1, 0.2)
#: The trust region at the end of ``learn``, as a share of ``target_kl``, and the power of time that it falls by.
FINAL_KL, SHRINKING_POWER = 0.05, 1.5
#: The horizon of the return's traces at the end of ``learn``, as a share of the first.
FINAL_TRACE = 0.2
#: A precise cost's ``1 - lambda`` at the end of ``learn``, as a share of the first.
FINAL_TRUST = 0.25
#: The ceiling on ``log_std`` starts to fall at this share of ``learn``, by at most this much in all and per update.
FADE_START, FADE_DEPTH, FADE_RATE = 0.25, 2.3, 0.008
#: The most that ``log_std`` moves to its ceiling, and back to its floor, as shares of the trust region's radius.
FADE_MOVE, RESISTANCE = 0.1, 0.2
#: An action with at most this many dimensions starts with more noise, and keeps it longer. Robots with more joints
#: return less that way.
FEW_ACTIONS = 3
#: The damping grows as one over the reliability, to a power that is higher by this when observations are whitened.
WHITENED_DAMPING = 1.2
#: Whitening fades out between these reliabilities.
WHITENING_RELIABILITIES = (0.4, 1.0)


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
    :param exploring: Resist an early fall in the action noise while a rollout says little.
    :param annealing: Lean on the return's critic toward the end of training.
    :param small_steps: Change the actor and the critics less while a rollout says little about a cost.
    :param short_traces: Lean on the critics while a rollout says little about a cost.
    :param long_traces: Lean less on a cost's critic toward the end of training, or if it keeps rising over its limit.
    :param whitening: Whiten the observations while a rollout says little about a cost.
    """

    cross_fit: bool
    tracking: bool
    drift: bool
    margin: bool
    pacing: bool
    shrinking: bool
    fading: bool
    exploring: bool
    annealing: bool
    small_steps: bool
    short_traces: bool
    long_traces: bool
    whitening: bool


@dataclass(frozen=True)
class Evidence:
    """
    How much one rollout says. Each figure is at most 1, and calls for no caution there.

    :param reliabilities: How well it measures each cost. That grows in line with the number of costly events.
    :param contrast: How far its gradients stand out from their noise.
    :param is_precise: Whether it measures each cost to within ``PRECISION``, with no exception for a limit of 0.
    """

    reliabilities: np.ndarray
    contrast: float
    is_precise: np.ndarray

    @property
    def reliability(self) -> float:
        """That of the cost that is measured worst."""
        return float(self.reliabilities.min(initial=1.0))

    @property
    def clarities(self) -> np.ndarray:
        """Low only for a cost that is poorly measured while the gradients are mostly noise too."""
        return self.reliabilities ** (1 - self.contrast)

    @property
    def clarity(self) -> float:
        """That of the cost that is least clear."""
        return float(self.clarities.min(initial=1.0))


def weigh_evidence(tracker: CostTracker, limits: np.ndarray, signal_share: SignalShare) -> Evidence:
    """A limit of 0 counts as well measured, or its steps would shrink the more, the better its cost is avoided."""
    enough = (PRECISION * np.maximum(abs(limits), tracker.size)) ** 2
    is_precise = tracker.noise <= enough
    ratio = np.divide(enough, tracker.noise, out=np.ones_like(enough), where=~is_precise & (limits != 0))
    contrast = float(np.interp(signal_share.leading, CONTRAST_SHARES, [0, 1]))
    return Evidence(np.maximum(ratio, MIN_RELIABILITY), contrast, is_precise)


def kl_share(progress: float, evidence: Evidence, use: Safeguards) -> float:
    """The share of ``target_kl`` that a step usually has."""
    share = FINAL_KL + (1 - FINAL_KL) * (1 - use.shrinking * progress) ** SHRINKING_POWER
    return min(share, evidence.reliability**use.small_steps)


def critic_epochs(n_epochs: int, evidence: Evidence, use: Safeguards) -> int:
    """The passes over a rollout. Critics that fit its few costly events closely would forget all earlier ones."""
    return max(round(n_epochs * evidence.clarity**use.small_steps), 1)


def return_lambda(gae_lambda: float, progress: float, ends_early: bool, evidence: Evidence, use: Safeguards) -> float:
    """
    The return's lambda. Long traces find the way out of a habit that the critic expects; short ones vary less.

    :param ends_early: Whether episodes can end early. Short traces would miss the cause of a fall, so they then wait
        for a gradient that stands out from its noise, which it does not while falls are frequent.
    """
    share = evidence.clarity ** (2 * use.short_traces) * FINAL_TRACE ** (use.annealing * progress)
    return float(_shorten(gae_lambda, share**evidence.contrast if ends_early else share))


def cost_lambdas(
    gae_lambda: float, progress: float, ends_early: bool, doubts: np.ndarray, evidence: Evidence, use: Safeguards
) -> np.ndarray:
    """
    Each cost's lambda.

    A critic that misses an action's late effects can give the slope the wrong sign. Long traces have less of that bias
    and more noise, which only a precise cost can bear. Over the small steps near the end of ``learn``, noise cancels
    and bias adds up.

    :param ends_early: Whether episodes can end early. Traces then lengthen only in doubt, as they favour such an end.
    :param doubts: From ``Setbacks``.
    """
    lambdas = _shorten(gae_lambda, (evidence.reliabilities * evidence.clarities**2) ** use.short_traces)
    trust = (1 - doubts) ** 2 * (1 if ends_early else FINAL_TRUST ** (progress**2))
    return lambdas + (1 - lambdas) * (1 - np.where(use.long_traces & evidence.is_precise, trust, 1))


def _shorten(gae_lambda: float, share: np.ndarray | float) -> np.ndarray:
    """The lambda whose horizon, ``1 / (1 - lambda)``, is this share of the given one's, and at least one step."""
    # In this form a share of 1 gives exactly ``gae_lambda``, which saves the buffer a pass.
    return np.maximum(gae_lambda - (1 - gae_lambda) * (1 / share - 1), 0)


def whitening(evidence: Evidence, use: Safeguards) -> float:
    """
    How far to whiten the observations, from 0 to 1.

    A cost that is poorly measured leans on its critic, which has to find the cause in faint directions too. Whitening
    stretches those, and their noise with them, so it also needs a gradient that stands out from that noise.
    """
    return use.whitening * evidence.contrast * float(np.interp(evidence.reliability, WHITENING_RELIABILITIES, [1, 0]))


def extra_damping(whitened: float, evidence: Evidence, use: Safeguards) -> float:
    """The factor on the damping. It keeps steps out of faint directions while a rollout says little about a cost."""
    return evidence.reliability ** -(1 + WHITENED_DAMPING * whitened) if use.small_steps else 1.0


def noise_floor(progress: float) -> float:
    """The value of ``log_std``, above its first, under which a step's fall is resisted: the lowest of all ceilings."""
    return -max(progress - FADE_START, 0) * FADE_DEPTH / (1 - FADE_START)


def noise_resistance(n_actions: int, evidence: Evidence, use: Safeguards) -> float:
    """
    How much of a step's fall in ``log_std`` may be undone, as a share of the trust region's radius.

    Less noise pays at once, with fewer falls and lower costs, which even a poor rollout shows. But the mean moves in
    units of the noise, so a policy that gives it up early keeps the first habit that it has found. A rollout that
    shows the return's slope and the costs well is trusted with the noise too.
    """
    return use.exploring * (n_actions <= FEW_ACTIONS) * RESISTANCE * (1 - evidence.contrast * evidence.reliability)


def noise_ceiling(progress: float, n_updates: float, evidence: Evidence, use: Safeguards) -> float:
    """
    The most that ``log_std`` may be, above its first value, at this share of a ``learn`` with this many updates.

    The gradient alone lowers the noise too slowly, as nearly all of the trust region goes to the mean. A short
    ``learn`` hardly lowers the ceiling, so that a loop of them keeps exploring. Nor does one whose slopes are unclear,
    as less noise makes them fainter still.
    """
    if progress <= FADE_START or not use.fading:
        return np.inf
    depth = min(FADE_DEPTH / (1 - FADE_START), FADE_RATE * n_updates) * evidence.clarity**2
    return -(progress - FADE_START) * depth
