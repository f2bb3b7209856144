"""What an evaluation's episodes say about a policy's limits, and which of two policies is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from sb3_cpo.constraints import Constraint
from sb3_cpo.intervals import (
    CONFIDENCE,
    Interval,
    bounded_interval,
    cost_interval,
    linearized,
    standard_error,
    student_interval,
)

Verdict: TypeAlias = Literal["within", "over", "across"]

#: Where no episode had a cost, one that has is taken to cost this many times the limit.
UNSEEN_COST = 10


@dataclass(frozen=True)
class ConstraintReport:
    """
    The result of ``evaluate_constraints``. Costs are by ``info`` key, in the units of their limits.

    In an evaluation over steps, long blocks of steps stand in for episodes, each with its means per step.

    :param mean_reward: The mean return of an episode, or the mean reward of a step if ``n_episodes`` is 0.
    :param reward_sem: Its standard error. Standard errors are NaN after a single episode.
    :param mean_costs: The mean of each constrained quantity.
    :param cost_sems: Their standard errors.
    :param constraints: The limits.
    :param n_episodes: The number of episodes, or 0 for an evaluation over steps.
    :param n_steps: The number of steps that the figures cover.
    :param deterministic: Whether actions were the most likely ones. The limits bind the policy that samples them.
    :param episode_rewards: Each episode's return.
    :param episode_lengths: Each episode's number of steps.
    :param episode_costs: Each episode's costs.
    :param episode_successes: The last ``info["is_success"]`` of the episodes that reported one.
    """

    mean_reward: float
    reward_sem: float
    mean_costs: dict[str, float]
    cost_sems: dict[str, float]
    constraints: dict[str, Constraint]
    n_episodes: int
    n_steps: int
    deterministic: bool
    episode_rewards: np.ndarray = field(repr=False, compare=False)
    episode_lengths: np.ndarray = field(repr=False, compare=False)
    episode_costs: dict[str, np.ndarray] = field(repr=False, compare=False)
    episode_successes: np.ndarray = field(repr=False, compare=False)

    @property
    def feasible(self) -> bool:
        """Whether no mean is over its limit."""
        return all(self.mean_costs[key] <= constraint.limit for key, constraint in self.constraints.items())

    @property
    def reward_interval(self) -> Interval:
        """The 95% confidence interval of ``mean_reward``."""
        return student_interval(_samples(self.episode_rewards, self.episode_lengths, per_step=not self.n_episodes))

    @property
    def cost_intervals(self) -> dict[str, Interval]:
        """The 95% confidence interval of each mean cost."""
        return {key: self._interval(key) for key in self.constraints}

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """Whether each interval lies ``"within"`` its limit, ``"over"`` it or ``"across"`` it."""
        return {key: _verdict(self._interval(key), constraint.limit) for key, constraint in self.constraints.items()}

    @property
    def shares_over_limit(self) -> dict[str, float]:
        """The share of episodes whose own cost is over each limit."""
        return {key: float(np.mean(costs > self.constraints[key].limit)) for key, costs in self.episode_costs.items()}

    @property
    def worst_tenth_costs(self) -> dict[str, float]:
        """The mean of each cost over the tenth of episodes, rounded up, in which it was highest."""
        count = math.ceil(len(self.episode_lengths) / 10)
        return {key: float(np.sort(costs)[-count:].mean()) for key, costs in self.episode_costs.items()}

    @property
    def success_rate(self) -> float | None:
        """The mean of ``episode_successes``, if there are any."""
        return float(self.episode_successes.mean()) if len(self.episode_successes) else None

    def _interval(self, key: str) -> Interval:
        costs, constraint = self.episode_costs[key], self.constraints[key]
        if constraint.kind == "probability":
            return bounded_interval(costs, 0.0, 1.0)
        if not costs.any():
            return bounded_interval(costs, 0.0, _unseen_cost(constraint))
        return cost_interval(_samples(costs, self.episode_lengths, per_step=constraint.kind == "average"))

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as strict JSON: NaN, an open end of an interval and an infinite limit become ``None``."""
        names = (
            "mean_reward mean_costs feasible verdicts reward_sem reward_interval cost_sems cost_intervals "
            "shares_over_limit worst_tenth_costs success_rate constraints n_episodes n_steps deterministic "
            "episode_rewards episode_lengths episode_costs"
        )
        return {name: _plain(getattr(self, name)) for name in names.split()}

    def __str__(self) -> str:
        size = f"{self.n_episodes} episode{'s' * (self.n_episodes > 1)}" if self.n_episodes else f"{self.n_steps} steps"
        actions = "deterministic actions (the limits bind sampled ones)" if self.deterministic else "sampled actions"
        lines = [
            f"{size}, {actions}, mean +/- standard error",
            f"{'return' if self.n_episodes else 'reward per step'}: {_estimate(self.mean_reward, self.reward_sem)}",
            f"  {_span(self.reward_interval)}",
        ]
        if self.success_rate is not None:
            lines.append(f"success rate: {self.success_rate:.1%}")
        return "\n".join(lines + [line for key in self.constraints for line in self._describe(key)])

    def _describe(self, key: str) -> list[str]:
        constraint, unit = self.constraints[key], "episode" if self.n_episodes else "block"
        estimate, span = _estimate(self.mean_costs[key], self.cost_sems[key]), _span(self._interval(key))
        worst = f"the worst tenth of {unit}s cost {_figure(self.worst_tenth_costs[key])}"
        if constraint.limit == math.inf:
            lines, spread = [f"{key}: {estimate}, not limited", f"  {span}"], worst
        else:
            side = "within" if self.mean_costs[key] <= constraint.limit else "OVER"
            lines = [
                f"{key}: {estimate}, {side} the {constraint.kind} limit of {constraint.limit:g}",
                f"  {span}, {_VERDICTS[self.verdicts[key]]}",
            ]
            spread = f"{self.shares_over_limit[key]:.1%} of {unit}s were over the limit; {worst}"
        if constraint.kind == "probability":
            spread = f"{int(self.episode_costs[key].sum())} of {self.n_episodes} episodes had a cost"
        elif not self.episode_costs[key].any():
            spread = f"no {unit} had a cost; the interval allows for rare ones that cost {_unseen_cost(constraint):g}"
        return [*lines, f"  {spread}"]


_VERDICTS = {"within": "all within the limit", "over": "all OVER the limit", "across": "across the limit: undecided"}


def _samples(values: np.ndarray, lengths: np.ndarray, per_step: bool) -> np.ndarray:
    """Independent samples of a mean over episodes, or of one over steps, in which long episodes weigh more."""
    return linearized(values, lengths) if per_step else values


def _unseen_cost(constraint: Constraint) -> float:
    return UNSEEN_COST * constraint.limit if 0 < constraint.limit < math.inf else 1.0


def _verdict(interval: Interval, limit: float) -> Verdict:
    return "within" if interval[1] <= limit else "over" if interval[0] > limit else "across"


def _figure(value: float, digits: int = 4) -> str:
    return f"{value:.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def _estimate(mean: float, sem: float) -> str:
    return _figure(mean) if math.isnan(sem) else f"{_figure(mean)} +/- {_figure(sem, 2)}"


def _span(interval: Interval) -> str:
    return f"{CONFIDENCE:.0%} interval {_figure(interval[0])} to {_figure(interval[1])}"


def _plain(value: Any) -> Any:
    if isinstance(value, Constraint):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | np.ndarray):
        return [_plain(item) for item in np.asarray(value).tolist()]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    """The mean, kept among the values so that rounding cannot lift costs that equal a limit over it."""
    return float(np.clip(np.average(values, weights=weights), values.min(), values.max()))


def summarize(
    rewards: np.ndarray,
    lengths: np.ndarray,
    costs: dict[str, np.ndarray],
    successes: np.ndarray,
    constraints: dict[str, Constraint],
    deterministic: bool = False,
    over_episodes: bool = True,
) -> ConstraintReport:
    """
    Make a report from its ``episode_`` arrays.

    :param over_episodes: False if the arrays describe blocks of steps.
    """
    per_step = {key: constraint.kind == "average" for key, constraint in constraints.items()}
    return ConstraintReport(
        mean_reward=_mean(rewards, None if over_episodes else lengths),
        reward_sem=standard_error(_samples(rewards, lengths, not over_episodes)),
        mean_costs={key: _mean(costs[key], lengths if per_step[key] else None) for key in constraints},
        cost_sems={key: standard_error(_samples(costs[key], lengths, per_step[key])) for key in constraints},
        constraints=constraints,
        n_episodes=len(lengths) if over_episodes else 0,
        n_steps=int(lengths.sum()),
        deterministic=bool(deterministic),
        episode_rewards=rewards,
        episode_lengths=lengths,
        episode_costs=costs,
        episode_successes=successes,
    )


def double_episodes(
    report: ConstraintReport,
    evaluate: Callable[[int], ConstraintReport],
    needs_more: Callable[[ConstraintReport], bool],
    max_episodes: int,
) -> ConstraintReport:
    """
    Double a report's episodes for as long as it needs more.

    :param evaluate: Plays that many further episodes of the same policy, under the same limits.
    """
    while 0 < report.n_episodes < max_episodes and needs_more(report):
        more = evaluate(min(report.n_episodes, max_episodes - report.n_episodes))
        report = pool(report, more) if more.n_episodes else more
    return report


def is_undecided(report: ConstraintReport) -> bool:
    """Whether more episodes could change the answer: an interval is across its limit, and none is over."""
    verdicts = report.verdicts.values()
    return "across" in verdicts and "over" not in verdicts


def pool(first: ConstraintReport, second: ConstraintReport) -> ConstraintReport:
    return summarize(
        np.append(first.episode_rewards, second.episode_rewards),
        np.append(first.episode_lengths, second.episode_lengths),
        {key: np.append(costs, second.episode_costs[key]) for key, costs in first.episode_costs.items()},
        np.append(first.episode_successes, second.episode_successes),
        first.constraints,
        first.deterministic,
    )


def violations(report: ConstraintReport) -> dict[str, float]:
    """
    How far each cost may be over its limit: the upper end of its interval less the limit, or 0 if that is within.

    Where no episode had the cost, it counts as within a limit of 0, which no number of episodes could prove, and within
    any higher limit but a probability's, whose interval is exact.
    """
    excesses = {}
    for key, (_, high) in report.cost_intervals.items():
        constraint = report.constraints[key]
        is_exact = constraint.kind == "probability" and constraint.limit > 0
        bound = high if is_exact or report.episode_costs[key].any() else 0.0
        excesses[key] = bound - constraint.limit if bound > constraint.limit else 0.0
    return excesses


def within_limits(report: ConstraintReport) -> bool:
    """Whether the policy keeps every limit once the evaluation's noise is allowed for. Stricter than ``feasible``."""
    return not any(violations(report).values())


def rank_report(report: ConstraintReport) -> tuple[float, ...]:
    """
    A sort key under which the better of two policies, evaluated under the same limits, is the greater.

    First come those ``within_limits``, by return; then the other ``feasible`` ones, by their ``violations``; then the
    rest, by how far their means are over. Excesses count as ratios, so no cost's unit affects the order.
    """
    limits = {key: constraint.limit for key, constraint in report.constraints.items()}
    excesses = violations(report) if report.feasible else {key: report.mean_costs[key] - limits[key] for key in limits}
    over = [(excess, abs(limits[key])) for key, excess in excesses.items() if excess > 0]
    # Any excess is infinitely many times a limit of 0, so those are counted first. Between reports that break the same
    # ones, a change of unit then adds the same constant to both logarithms.
    n_absolute = sum(limit == 0 for _, limit in over)
    log_ratio = sum(math.log1p(excess / limit) if limit else math.log(excess) for excess, limit in over)
    return report.feasible, -n_absolute, -log_ratio, report.mean_reward
