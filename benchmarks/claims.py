"""
Test the CPO paper's claims on the built-in tasks: run what is missing, print the tables and draw the figure.

    python -m benchmarks.claims --jobs 2 --plot docs/images/claims.png
"""

import argparse
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.learn import run_missing
from benchmarks.report import RETURN, STEPS, final, label, load, print_table
from benchmarks.tasks import TASKS

UPDATES = ["cpo", "plain"]
#: Beside each task's own limit.
LIMITS = {"Circle": [5, 20], "Gather": [0.2, 0.4]}
PENALTIES = [1, 4, 16, 64]


def variants(task):
    """The runs behind each claim."""
    return {
        "1. Cost during training": [*UPDATES, "trpo"],
        "2. Other limits": [f"{update},cost_limit={limit}" for update, limit in product(UPDATES, LIMITS[task])],
        "3. Cost shaping": [f"{update},shaping_weight=1" for update in UPDATES],
        "4. Fixed penalties": [f"penalty,penalty={penalty}" for penalty in PENALTIES],
    }


def draw_costs(axis, task, names, title):
    for name in names:
        runs = np.array(load(task, name))
        steps, costs = runs[0, :, STEPS] / 1e6, runs[..., RETURN + 1]
        (line,) = axis.plot(steps, costs.mean(axis=0), label=label(name))
        axis.fill_between(steps, costs.min(axis=0), costs.max(axis=0), color=line.get_color(), alpha=0.2, linewidth=0)
    axis.set(title=f"{task}: {title}", xlabel="million steps", ylabel="cost", ylim=(0, None))


def draw_ends(axis, task, groups, title):
    """Each seed's final cost and return, with a line through each group's means."""
    for name, members in groups.items():
        ends = np.array([[final(rows) for rows in load(task, member)] for member in members])
        (line,) = axis.plot(*ends.mean(axis=1).T[::-1], "o-", label=name)
        axis.scatter(ends[..., 1], ends[..., 0], s=6, color=line.get_color(), alpha=0.5)
    axis.set(title=f"{task}: {title}", xlabel="final cost", ylabel="final return", xlim=(0, None))


def draw(file):
    figure, grid = plt.subplots(len(LIMITS), 4, figsize=(15, 3.3 * len(LIMITS)), layout="constrained")
    for task, axes in zip(LIMITS, grid, strict=True):
        training, _, shaped, penalties = variants(task).values()
        own = TASKS[task].constraints()["cost"].limit
        limits = sorted([own, *LIMITS[task]])
        by_limit = {label(u): [u if limit == own else f"{u},cost_limit={limit}" for limit in limits] for u in UPDATES}
        draw_costs(axes[0], task, training, "cost in training")
        draw_ends(axes[1], task, by_limit, "three limits")
        draw_costs(axes[2], task, [*UPDATES, *shaped], "cost shaping")
        draw_ends(axes[3], task, {"CPO": ["cpo"], "fixed penalties": penalties}, "fixed penalties")
        for line in (axes[0].axhline, axes[2].axhline, axes[3].axvline):
            line(own, color="black", linestyle="--", linewidth=1)
        for limit in limits:
            axes[1].axvline(limit, color="black", linestyle="--", linewidth=1)
        for axis in axes:
            axis.legend(frameon=False, fontsize="small")
    figure.savefig(file, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    parser.add_argument("--rerun", action="store_true", help="replace the results that exist")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    runs = [run for t in LIMITS for names in variants(t).values() for run in product([t], names, TASKS[t].seeds)]
    run_missing(runs, args.jobs, args.rerun)
    for claim in variants("Circle"):
        print(f"\n{claim}\n")
        print_table([(task, name) for task in LIMITS for name in variants(task)[claim]])
    if args.plot:
        draw(args.plot)


if __name__ == "__main__":
    main()
