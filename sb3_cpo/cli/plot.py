"""``sb3-cpo plot``: return and costs against steps."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sb3_cpo.cli.figures import LIMIT_STYLE, add_legend, make_grid, save, series_style
from sb3_cpo.cli.limits import describe_limit
from sb3_cpo.cli.runs import PROGRESS, Run
from sb3_cpo.constraints import DEFAULT_KEY, parse_cost_limit

STEPS = "time/total_timesteps"
RETURN = "rollout/ep_rew_mean"
COST = "rollout/ep_cost_mean"
LIMIT = "rollout/cost_limit"
_UNITS = {"episode": "per episode", "discounted": "discounted", "average": "per step", "probability": "probability"}


@dataclass(frozen=True)
class Log:
    """
    What one run logged.

    :param settings: What sets it apart. Runs of a task that agree on these are seeds of one curve.
    :param units: Each cost's unit, where that is known.
    :param table: The logged figures, by step.
    """

    task: str
    settings: dict[str, str]
    units: dict[str, str]
    table: pd.DataFrame

    @property
    def costs(self) -> dict[str, str]:
        """Each cost's key, and the suffix of its columns."""
        suffixes = [name.removeprefix(COST) for name in self.table if name.startswith(COST)]
        return {suffix[1:] or DEFAULT_KEY: suffix for suffix in sorted(suffixes)}


def main(args: Namespace) -> int:
    logs = {path: read_log(path) for path in find_logs(args.runs)}
    for path, log in logs.items():
        if log is None:
            print(f"Leaving out {path.parent}: it has logged no episode yet.")
    if not any(logs.values()):
        raise ValueError("There is nothing to plot.")
    save(plot_logs([log for log in logs.values() if log]), args.output)
    return 0


def find_logs(folders: Iterable[Path]) -> list[Path]:
    """The logs in or under each folder, each once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        paths = [folder] if folder.suffix == ".csv" and folder.is_file() else sorted(folder.rglob(PROGRESS))
        if not paths:
            raise FileNotFoundError(f"There is no {PROGRESS} in or under {folder}. Name a folder that `train` made.")
        found |= {path.resolve(): path for path in paths}
    return list(found.values())


def read_log(path: Path) -> Log | None:
    """Read a run's log, or any other that SB3's CSV logger wrote. ``None`` if it has no return or cost yet."""
    table = pd.read_csv(path) if path.stat().st_size else pd.DataFrame()
    if STEPS not in table or not any(name.startswith((RETURN, COST)) for name in table):
        return None
    table = table.groupby(STEPS).last()
    if (run := Run.find(path.parent)) is None:
        return Log("", {"algo": str(path.parent)}, {}, table)
    config = {key: value for key, value in run.config.items() if key not in ("n_timesteps", "cost_limit")}
    constraints = parse_cost_limit(run.config["cost_limit"]) if "cost_limit" in run.config else {}
    settings = {"algo": run.algo} | {f"{key} limit": describe_limit(limit) for key, limit in constraints.items()}
    settings |= {key: str(value) for key, value in {**config, "env_kwargs": run.env_kwargs}.items()}
    settings["from"] = "/".join(Path(run.args["trained_agent"]).parts[-3:-1])
    return Log(run.env_id, settings, {key: _UNITS[limit.kind] for key, limit in constraints.items()}, table)


def group_logs(logs: Sequence[Log]) -> dict[str, list[Log]]:
    """Group one task's runs by their settings. A label names the settings on which an algorithm's runs differ."""
    groups = defaultdict(list)
    for log in logs:
        peers = [other.settings for other in logs if other.settings["algo"] == log.settings["algo"]]
        differences = [
            f"{key} {value}"
            for key, value in log.settings.items()
            if value and any(peer.get(key) != value for peer in peers)
        ]
        groups[", ".join([log.settings["algo"], *differences])].append(log)
    return groups


def plot_logs(logs: Sequence[Log]) -> Figure:
    """One row per task: the return, then each cost with its limit."""
    tasks = {log.task: [other for other in logs if other.task == log.task] for log in logs}
    costs = {task: {key: suffix for log in tasks[task] for key, suffix in log.costs.items()} for task in tasks}
    figure, rows = make_grid({task: 1 + len(costs[task]) for task in tasks})
    for task, (return_axes, *cost_axes) in rows.items():
        groups, handles = group_logs(tasks[task]), {}
        for index, (label, seeds) in enumerate(groups.items()):
            count = f" ({len(seeds)} runs)" if len(seeds) > 1 else ""
            handles[label + count] = _band(return_axes, seeds, RETURN, series_style(index))
        return_axes.set_ylabel("return")
        for axes, (key, suffix) in zip(cost_axes, costs[task].items(), strict=True):
            _plot_cost(axes, list(groups.values()), suffix)
            units = sorted({log.units[key] for log in tasks[task] if key in log.units})
            axes.set_ylabel(", ".join([key, *units]), parse_math=False)
        for axes in rows[task]:
            axes.set_xlabel("steps")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        add_legend(return_axes, handles, has_limits=bool(cost_axes))
    return figure


def _plot_cost(axes: Axes, groups: Sequence[Sequence[Log]], suffix: str) -> None:
    """Draw each group's cost. A limit that all share is grey, and others have their group's colour."""
    limits = [align(seeds, LIMIT + suffix).replace(np.inf, np.nan).median(axis=1) for seeds in groups]
    is_shared = pd.concat(limits).nunique() <= 1
    for index, seeds in enumerate(groups):
        _band(axes, seeds, COST + suffix, series_style(index))
        if not is_shared:
            axes.plot(limits[index], color=series_style(index)["color"], **LIMIT_STYLE)
    if is_shared and (limit := pd.concat(limits).dropna()).size:
        axes.axhline(limit.iloc[0], color="gray", **LIMIT_STYLE)


def align(seeds: Sequence[Log], column: str) -> pd.DataFrame:
    """One column per run, interpolated to every step that any of them logged, and NaN beyond a run's own steps."""
    curves = [log.table[column].dropna() for log in seeds if column in log.table]
    if not curves:
        return pd.DataFrame(dtype=float)
    return pd.concat(curves, axis=1, sort=True).interpolate(method="index", limit_area="inside")


def _band(axes: Axes, seeds: Sequence[Log], column: str, style: dict[str, Any]) -> Any:
    """Draw the mean over runs, in a band from the lowest to the highest."""
    curves = align(seeds, column)
    axes.fill_between(curves.index, curves.min(axis=1), curves.max(axis=1), color=style["color"], alpha=0.2, lw=0)
    return axes.plot(curves.mean(axis=1), marker="o" if len(curves) == 1 else None, **style)[0]
