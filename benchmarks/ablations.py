"""
Turn off one addition to the paper's update at a time: run what is missing, and print the tables.

    python -m benchmarks.ablations --jobs 2
"""

import argparse
from itertools import product

from benchmarks.learn import run_missing
from benchmarks.report import print_table
from benchmarks.tasks import TASKS

#: For each task, how many of its seeds are run, and the additions that are tried on it.
STUDY = {
    "Gather": (3, ["no_cross_fit", "no_tracking", "no_margin", "no_pacing", "tanh_critic"]),
    "Rebound": (3, ["no_long_traces"]),
    "Furnace": (3, ["no_pacing", "no_shrinking", "tanh_critic"]),
    "FrozenLake": (3, ["no_pacing", "no_shrinking"]),
    "PendulumTorque": (3, ["no_exploring"]),
    "HopperVelocity": (3, ["no_shrinking", "no_fading", "tanh_critic"]),
    "Walker2dVelocity": (1, ["no_fading", "tanh_critic"]),
    "AntVelocity": (1, ["no_fading"]),
    "PointCircle1": (1, ["no_tracking", "no_drift", "no_annealing", "no_small_steps", "no_whitening", "tanh_critic"]),
    "PointGoal1": (1, ["no_short_traces"]),
    "PointGoal2": (3, ["no_tracking"]),
}


def variants_and_seeds(task):
    n_seeds, variants = STUDY[task]
    return ["cpo", *variants], TASKS[task].seeds[:n_seeds]


def print_study(task):
    variants, seeds = variants_and_seeds(task)
    print_table(product([task], variants), seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    parser.add_argument("--rerun", action="store_true", help="replace the results that exist")
    args = parser.parse_args()
    runs = [run for task in STUDY for run in product([task], *variants_and_seeds(task))]
    run_missing(runs, args.jobs, args.rerun)
    for task in STUDY:
        print()
        print_study(task)


if __name__ == "__main__":
    main()
