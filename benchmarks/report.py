"""
Print the table of a group's results, and draw its curves.

    python -m benchmarks.report safety-gymnasium --plot docs/images/safety-gymnasium.png
"""

import argparse
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.learn import RESULTS, ROW_STEPS
from benchmarks.tasks import GROUPS, TASKS

STEPS, SECONDS, EPISODES, RETURN = range(4)
LABELS = {"cpo": "CPO", "plain": "plain CPO", "trpo": "TRPO", "penalty": "PenaltyTRPO", "omnisafe": "OmniSafe's CPO"}


def label(variant):
    update, *settings = variant.split(",")
    return ", ".join([LABELS.get(update, update), *settings])


def load(name, variant, seeds=("*",)):
    """One array of rows per seed."""
    paths = sorted(path for seed in seeds for path in (RESULTS / name).glob(f"{variant}-{seed}.csv"))
    return [np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2) for path in paths]


def episode_means(rows):
    """The return and each cost, over all the episodes of some rows."""
    return np.average(rows[:, RETURN:], axis=0, weights=rows[:, EPISODES])


def windows(rows, steps):
    return np.split(rows, range(steps // ROW_STEPS, len(rows), steps // ROW_STEPS))


def final(rows):
    """The means over the last fifth of training."""
    return episode_means(rows[rows[:, STEPS] > 0.8 * rows[-1, STEPS]])


def excess(rows, task, limits):
    """The mean, over the windows after the warm-up, of how far each cost lies above its limit."""
    counted = [part for part in windows(rows, task.window) if part[0, STEPS] > task.warm_up * task.steps]
    return np.maximum([episode_means(part)[1:] - limits for part in counted], 0).mean(axis=0)


def spread(values):
    return "{:.4g} ({:.4g} to {:.4g})".format(*(float(f"{f(values):.4g}") for f in (np.mean, np.min, np.max)))


def listed(values):
    return ", ".join(f"{value:.3g}" for value in np.round(values, 3))


def print_table(rows, seeds=("*",)):
    """:param rows: Pairs of a task and a variant."""
    print("| Task | Update | Steps | Seeds | Final return (range) | Final cost | Worst seed's | Limit | Excess |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, variant in rows:
        if not (runs := load(name, variant, seeds)):
            continue
        task, settings = TASKS[name], dict(text.split("=") for text in variant.split(",")[1:])
        limits = [float(settings.get("cost_limit", constraint.limit)) for constraint in task.constraints().values()]
        finals = np.array([final(run) for run in runs])
        costs = finals[:, 1:].mean(axis=0), finals[:, 1:].max(axis=0), limits
        over = np.mean([excess(run, task, limits) for run in runs], axis=0)
        cells = name, label(variant), f"{runs[0][-1, STEPS] / 1e6:g}M", str(len(runs))
        print("|", " | ".join([*cells, spread(finals[:, 0]), *map(listed, costs), listed(over)]), "|")


def draw(names, variants, file):
    """A row per task: return and cost against steps, then against time. Bands span the seeds."""
    names = [name for name in names if load(name, "cpo")]
    figure, grid = plt.subplots(len(names), 4, figsize=(13, 2.3 * len(names)), layout="constrained", squeeze=False)
    for name, axes in zip(names, grid, strict=True):
        task = TASKS[name]
        for index, variant in enumerate(variants):
            if not (runs := load(name, variant)):
                continue
            curves = np.array([[[*w[-1, :EPISODES], *episode_means(w)] for w in windows(r, task.window)] for r in runs])
            for x, pair in ((curves[0, :, STEPS] / 1e6, axes[:2]), (curves[..., SECONDS].mean(axis=0) / 60, axes[2:])):
                for column, y in enumerate(curves[..., 2:].transpose(2, 0, 1)):
                    axis, colour = pair[min(column, 1)], f"C{index}"
                    axis.plot(x, y.mean(axis=0), ":" if column > 1 else "-", color=colour, label=label(variant))
                    axis.fill_between(x, y.min(axis=0), y.max(axis=0), color=colour, alpha=0.2, linewidth=0)
        for axis, figure_name, unit in zip(
            axes, ["return", "cost"] * 2, 2 * ["million steps"] + 2 * ["minutes on one core"], strict=True
        ):
            axis.set(title=f"{name}: {figure_name}", xlabel=unit)
        for axis in axes[1::2]:
            axis.set_ylim(bottom=0)
            for constraint in task.constraints().values():
                axis.axhline(constraint.limit, color="black", linestyle="--", linewidth=1)
        axes[0].legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--variants", nargs="+", default=list(LABELS))
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    print_table(product(GROUPS[args.group], args.variants))
    if args.plot:
        draw(GROUPS[args.group], args.variants, args.plot)


if __name__ == "__main__":
    main()
