"""
Turn off one addition to the paper's update at a time: run what is missing, and print the tables.

    python -m benchmarks.ablations --jobs 2
"""

import argparse

from benchmarks.learn import ABLATIONS, run_missing
from benchmarks.report import print_table

#: For each task, its seeds and the additions that are tried on it.
STUDY = {
    "Circle": ([1, 2, 3], ABLATIONS),
    "Gather": ([1, 2, 3], ABLATIONS),
    "PointCircle1": ([9, 10], ["no_whitening"]),
    "HopperVelocity": ([9], ["no_fading", "tanh_critic"]),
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
