"""``sb3-cpo tune``: the zoo's search, which ends in a hyperparameter file."""

import shlex
import time
from argparse import Namespace
from pathlib import Path

import yaml
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER

from sb3_cpo.cli.train import run_experiment
from sb3_cpo.cli.trials import has_winner

#: Trials are ranked and pruned by their evaluations, so these need more episodes than a run's.
_DEFAULTS = ["--optimize-hyperparameters", "--n-trials", "50", "--eval-episodes", "50"]


def main(args: Namespace) -> int:
    manager = run_experiment(args, _DEFAULTS)
    assert manager.study is not None
    if not has_winner(manager.study):
        return 1
    best = manager.saved_hyperparams | HYPERPARAMS_CONVERTER[manager.algo](manager.study.best_params)
    path = Path(manager.log_path, f"best_{manager.env_name}_{int(time.time())}.yml")
    path.write_text(yaml.dump({args.env: best}, sort_keys=False), "utf-8")
    packages = ["--gym-packages", *args.gym_packages] if args.gym_packages else []
    command = ["sb3-cpo", "train", "--algo", args.algo, "--env", args.env, *packages, "-conf", str(path)]
    print(f"To train with the best trial's settings: {shlex.join(command)}")
    return 0
