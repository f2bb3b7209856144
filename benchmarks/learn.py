"""
Train at the default settings, and write each run's curve to ``benchmarks/results/TASK/VARIANT-SEED.csv``.

    python -m benchmarks.learn HopperVelocity --jobs 2
"""

import argparse
import ast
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
from threadpoolctl import threadpool_limits

from benchmarks.tasks import TASKS
from sb3_cpo import CPO, Constraint, PenaltyTRPO
from sb3_cpo.rollout.episodes import EpisodeAccounts
from sb3_cpo.safeguards import Safeguards

RESULTS = Path(__file__).parent / "results"
ROW_STEPS = 20_000
ABLATIONS = [*(f"no_{field.name}" for field in dataclasses.fields(Safeguards)), "tanh_critic"]
UPDATES = ["cpo", "plain", "trpo", "penalty", *ABLATIONS]


class Recorder(VecEnvWrapper):
    """Makes a row of means over the episodes that end in each ``ROW_STEPS`` steps. The time is the CPU's."""

    def __init__(self, venv, constraints):
        super().__init__(venv)
        self.keys = list(constraints)
        self.accounts = EpisodeAccounts([Constraint(np.inf), *constraints.values()], self.num_envs, gamma=0.99)
        self.rows, self.steps, self.dones = [], [], []

    def reset(self):
        self.start = time.process_time()
        return self.venv.reset()

    def step_wait(self):
        result = _, rewards, dones, infos = self.venv.step_wait()
        self.steps.append([rewards.tolist(), *([info[key] for info in infos] for key in self.keys)])
        self.dones.append(dones)
        if len(self.steps) * self.num_envs == ROW_STEPS:
            ledger = self.accounts.book(np.array(self.steps).swapaxes(1, 2), np.array(self.dones))
            episodes = ledger.totals[ledger.dones]
            figures = [time.process_time() - self.start, len(episodes), *episodes.sum(axis=0) / max(len(episodes), 1)]
            self.rows.append([ROW_STEPS * (len(self.rows) + 1), *(f"{figure:.5g}" for figure in figures)])
            self.steps, self.dones = [], []
        return result


def parse_variant(variant):
    """The update's name, and the settings that follow it, as in ``plain,cost_limit=5``."""
    update, *settings = variant.split(",")
    if update not in UPDATES:
        raise ValueError(f"A variant starts with one of {UPDATES}, not {update!r}.")
    return update, {name: ast.literal_eval(value) for name, value in (text.split("=") for text in settings)}


def make_model(variant, env, constraints, seed):
    update, settings = parse_variant(variant)
    settings = {"seed": seed, "device": "cpu", **settings}
    if update == "trpo":
        return TRPO("MlpPolicy", env, n_steps=4096 // env.num_envs, batch_size=512, **settings)
    if update == "tanh_critic":
        settings["policy_kwargs"] = {"relu_critic": False}

    class Ablated(CPO):
        @property
        def safeguards(self):
            return dataclasses.replace(super().safeguards, **{update.removeprefix("no_"): False})

    algorithm = Ablated if update.startswith("no_") else PenaltyTRPO if update == "penalty" else CPO
    return algorithm("MlpPolicy", env, **{"cost_limit": constraints, "hold_limit": update != "plain", **settings})


def result_path(name, variant, seed):
    return RESULTS / name / f"{variant}-{seed}.csv"


def run(name, variant, seed):
    th.set_num_threads(1)
    task = TASKS[name]
    constraints = task.constraints()
    # An environment's seed is the run's plus its index, so runs are spaced out to share none.
    env = Recorder(make_vec_env(task.make_env, task.n_envs), constraints)
    with threadpool_limits(1):
        make_model(variant, env, constraints, 1000 * seed).learn(task.steps)

    path = result_path(name, variant, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        header = ["steps", "seconds", "episodes", "return", *constraints]
        csv.writer(file, lineterminator="\n").writerows([header, *env.rows[: task.steps // ROW_STEPS]])
    print(f"Wrote {path}", flush=True)


def run_missing(runs, jobs, rerun):
    """:param runs: Triples of a task, a variant and a seed. With ``rerun``, results are replaced."""
    with multiprocessing.Pool(jobs) as pool:
        pool.starmap(run, [job for job in runs if rerun or not result_path(*job).exists()], chunksize=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--variants", nargs="+", default=["cpo"], help=f"one of {UPDATES}, then any ,name=value")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default, those of the published rows")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one thread")
    args = parser.parse_args()
    runs = [run for name in args.tasks for run in product([name], args.variants, args.seeds or TASKS[name].seeds)]
    run_missing(runs, args.jobs, rerun=True)


if __name__ == "__main__":
    main()
