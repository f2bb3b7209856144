"""
Turn off one addition to the paper's update at a time: run what is missing, and print the tables.

    python -m benchmarks.ablations --jobs 2
"""

import argparse

from benchmarks.learn import run_missing
from benchmarks.report import print_table

#: For each task, its seeds and the additions that are tried on it.
STUDY = {
    "Gather": ([1, 2, 3], ["no_cross_fit", "no_tracking", "no_margin", "no_pacing"]),
    "FrozenLake": ([18, 19, 20], ["no_proportion", "no_shrinking"]),
    "PendulumTorque": ([18, 19, 20], ["tanh_critic", "no_fading"]),
    "PointCircle1": ([18], ["no_drift", "no_annealing", "no_small_steps", "no_short_traces", "no_whitening"]),
}


def print_study(task):
    seeds, variants = STUDY[task]
    print_table([(task, variant) for variant in ["cpo", *variants]], seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    parser.add_argument("--rerun", action="store_true", help="replace the results that exist")
    args = parser.parse_args()
    runs = [(task, name, seed) for task, (seeds, names) in STUDY.items() for name in ["cpo", *names] for seed in seeds]
    run_missing(runs, args.jobs, args.rerun)
    for task in STUDY:
        print()
        print_study(task)


if __name__ == "__main__":
    main()
