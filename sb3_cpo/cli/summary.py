"""The table and the picture that a sweep ends in."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from sb3_cpo.cli.figures import LIMIT_STYLE, add_legend, make_grid, series_style
from sb3_cpo.constraints import DEFAULT_KEY


@dataclass(frozen=True)
class Result:
    """The evaluation of one run. ``cost_limit`` has each key's limit as ``NUMBER[:KIND]``."""

    env_id: str
    algo: str
    seed: int
    run: Path
    cost_limit: dict[str, str]
    mean_reward: float
    mean_costs: dict[str, float]
    feasible: bool

    @property
    def limits(self) -> dict[str, float]:
        return {key: float(limit.partition(":")[0]) for key, limit in self.cost_limit.items()}

    @property
    def label(self) -> str:
        """The limits and their kinds, one to a line."""
        limits = {key: limit.replace(":", "\n") for key, limit in self.cost_limit.items()}
        lines = [limit if key == DEFAULT_KEY else f"{key}={limit}" for key, limit in limits.items()]
        return "\n".join(lines) or "none"


def _group(results: Iterable[Result], by: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[by(result)].append(result)
    return groups


def _spread(values: Sequence[float]) -> str:
    return f"{np.mean(values):.4g}" + (f" ({np.std(values, ddof=1):.2g})" if len(values) > 1 else "")


def print_table(results: Sequence[Result]) -> None:
    """A table per task, with a row per algorithm and limit."""
    console = Console(markup=False, highlight=False, emoji=False)
    for task, runs in _group(results, lambda result: result.env_id).items():
        keys = list(runs[0].mean_costs)
        table = Table(title=task, caption="mean (standard deviation) over seeds", min_width=44)
        for name in ["algo", "limit", "return", *keys, "feasible"]:
            table.add_column(name, overflow="fold")
        for (algo, label), seeds in _group(runs, lambda result: (result.algo, result.label)).items():
            costs = [_spread([seed.mean_costs.get(key, np.nan) for seed in seeds]) for key in keys]
            feasible = f"{sum(seed.feasible for seed in seeds)} of {len(seeds)}"
            table.add_row(algo, label, _spread([seed.mean_reward for seed in seeds]), *costs, feasible)
        console.print(table)


def write_csv(results: Sequence[Result], path: Path) -> None:
    """One row per run."""
    rows = [
        {"env": result.env_id, "algo": result.algo, "seed": result.seed, "mean_reward": result.mean_reward}
        | {f"limit/{key}": limit for key, limit in result.limits.items()}
        | {f"mean_cost/{key}": cost for key, cost in result.mean_costs.items()}
        | {"feasible": result.feasible, "run": result.run.relative_to(path.parent)}
        for result in results
    ]
    pd.DataFrame(rows).to_csv(path, index=False)
    print(f"Wrote {path}")


def plot_results(results: Sequence[Result]) -> Figure:
    """One row per task: the return against the limit, then each cost."""
    tasks = _group(results, lambda result: result.env_id)
    figure, rows = make_grid({task: 1 + len(runs[0].mean_costs) for task, runs in tasks.items()})
    for task, (return_axes, *cost_axes) in rows.items():
        runs, handles = tasks[task], {}
        places = _place_limits(runs, rows[task])
        for index, (algo, own) in enumerate(_group(runs, lambda result: result.algo).items()):
            x, style = [places[run.label] for run in own], series_style(index)
            handles[algo] = _draw(return_axes, x, [run.mean_reward for run in own], style)
            for axes, key in zip(cost_axes, runs[0].mean_costs, strict=True):
                _draw(axes, x, [run.mean_costs.get(key, np.nan) for run in own], style)
        return_axes.set_ylabel("return")
        for axes, key in zip(cost_axes, runs[0].mean_costs, strict=True):
            limits = pd.Series({places[run.label]: run.limits.get(key, np.nan) for run in runs}).sort_index()
            axes.plot(limits, color="gray", marker="_", markersize=14, **LIMIT_STYLE)
            axes.set_ylabel(key, parse_math=False)
        add_legend(return_axes, handles, has_limits=bool(cost_axes))
    return figure


def _place_limits(runs: Sequence[Result], row: Sequence[Axes]) -> dict[str, float]:
    """Label the x axes and place each setting: at its value if one finite limit varies, or else evenly spaced."""
    settings = pd.DataFrame.from_dict({run.label: run.limits for run in runs}, orient="index")
    varying = settings.loc[:, settings.nunique() > 1]
    is_scale = varying.shape[1] == 1 and np.isfinite(varying).all(axis=None)
    labels = list(dict.fromkeys(run.label for run in runs))
    for axes in row:
        axes.set_xlabel(f"limit on {varying.columns[0]}" if is_scale else "limit", parse_math=False)
        if not is_scale:
            axes.set_xticks(range(len(labels)), labels, parse_math=False)
            axes.set_xlim(-0.5, len(labels) - 0.5)
    return varying.iloc[:, 0].to_dict() if is_scale else {label: index for index, label in enumerate(labels)}


def _draw(axes: Axes, x: Sequence[float], y: Sequence[float], style: dict[str, Any]) -> Any:
    """A dot for each run, and a line through the means."""
    axes.scatter(x, y, s=12, color=style["color"], alpha=0.5, linewidths=0)
    return axes.plot(pd.Series(y, x).groupby(level=0).mean(), marker="o", **style)[0]
