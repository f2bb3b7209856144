"""
Train at the default settings, and write each run's curve to ``benchmarks/results/TASK/VARIANT-SEED.csv``.

    python -m benchmarks.learn HopperVelocity --seeds 1 2 3 --jobs 2
"""

import argparse
import csv
import dataclasses
import multiprocessing
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper

from benchmarks.tasks import TASKS
from sb3_cpo import CPO, Constraint
from sb3_cpo.planning import Safeguards
from sb3_cpo.rollout.episodes import EpisodeAccounts

RESULTS = Path(__file__).parent / "results"
ROW_STEPS = 20_000
VARIANTS = ["cpo", "plain", "trpo", *(f"no_{field.name}" for field in dataclasses.fields(Safeguards))]


class Recorder(VecEnvWrapper):
    """Makes a row of means over the episodes that end in each ``ROW_STEPS`` steps."""

    def __init__(self, venv, constraints):
        super().__init__(venv)
        self.keys = list(constraints)
        self.accounts = EpisodeAccounts([Constraint(np.inf), *constraints.values()], self.num_envs, gamma=0.99)
        self.rows, self.steps, self.dones = [], [], []

    def reset(self):
        self.start = time.perf_counter()
        return self.venv.reset()

    def step_wait(self):
        result = _, rewards, dones, infos = self.venv.step_wait()
        self.steps.append([rewards.tolist(), *([info[key] for info in infos] for key in self.keys)])
        self.dones.append(dones)
        if len(self.steps) * self.num_envs == ROW_STEPS:
            ledger = self.accounts.book(np.array(self.steps).swapaxes(1, 2), np.array(self.dones))
            episodes = ledger.totals[ledger.dones]
            figures = [time.perf_counter() - self.start, len(episodes), *episodes.sum(axis=0) / max(len(episodes), 1)]
            self.rows.append([ROW_STEPS * (len(self.rows) + 1), *(f"{figure:.5g}" for figure in figures)])
            self.steps, self.dones = [], []
        return result


def make_model(variant, env, constraints, seed):
    if variant == "trpo":
        return TRPO("MlpPolicy", env, n_steps=4096 // env.num_envs, batch_size=512, seed=seed, device="cpu")

    class Ablated(CPO):
        @property
        def safeguards(self):
            return dataclasses.replace(super().safeguards, **{variant.removeprefix("no_"): False})

    algorithm = Ablated if variant.startswith("no_") else CPO
    return algorithm("MlpPolicy", env, constraints, hold_limit=variant != "plain", seed=seed, device="cpu")


def run(name, variant, seed):
    th.set_num_threads(1)
    task = TASKS[name]
    constraints = task.constraints()
    # An environment's seed is the run's plus its index, so runs are spaced out to share none.
    env = Recorder(make_vec_env(task.make_env, task.n_envs), constraints)
    make_model(variant, env, constraints, 1000 * seed).learn(task.steps)

    path = RESULTS / name / f"{variant}-{seed}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        header = ["steps", "seconds", "episodes", "return", *constraints]
        csv.writer(file, lineterminator="\n").writerows([header, *env.rows[: task.steps // ROW_STEPS]])
    print(f"Wrote {path}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["cpo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    args = parser.parse_args()
    with multiprocessing.Pool(args.jobs) as pool:
        pool.starmap(run, product(args.tasks, args.variants, args.seeds), chunksize=1)


if __name__ == "__main__":
    main()
