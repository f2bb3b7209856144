"""``sb3-cpo train``: the zoo's training script, under limits."""

import shlex
from argparse import Namespace
from typing import Any

import rl_zoo3.train
from rl_zoo3 import ALGOS

from sb3_cpo.cli.environments import check_registered
from sb3_cpo.cli.limits import read_limits
from sb3_cpo.cli.manager import CostExperimentManager
from sb3_cpo.cli.runs import Run, find_model
from sb3_cpo.cli.zoo import register_zoo, run_script

#: The zoo's 5 episodes say too little about a cost.
_EVALUATION = ["--eval-episodes", "20", "--n-eval-envs", "4"]


def main(args: Namespace) -> int:
    manager = train(args)
    folder = shlex.quote(manager.save_path)
    if manager.stop.signal is not None:
        print(f"Interrupted and saved. To continue: sb3-cpo train --algo {manager.algo} -i {folder}")
        return 128 + manager.stop.signal
    if not manager.optimize_hyperparameters:
        print(f"To see whether it keeps to its limits: sb3-cpo eval {folder}")
    return 0


def train(args: Namespace) -> CostExperimentManager:
    """Train a new model, or go on with the one of ``-i`` on its own environment."""
    is_timed = any(flag.startswith("--eval-f") for flag in args.zoo_flags)
    flags = [] if is_timed else ["--n-evaluations", "10"]
    if (model := args.trained_agent) is not None:
        if not model.is_file():
            model = find_model(model)[1]
        if run := Run.find(model.parent):
            args.env = args.env or run.env_id
            args.gym_packages = args.gym_packages or run.args["gym_packages"]
        flags += ["--trained-agent", str(model)]
    return run_experiment(args, flags)


def check_task(algo: str, env_id: str | None, packages: list[str]) -> None:
    """Refuse an algorithm or an environment that the zoo, with ours added, does not know."""
    register_zoo()
    if algo not in ALGOS:
        raise ValueError(f"--algo must be one of {', '.join(sorted(ALGOS))}, not {algo!r}.")
    if not env_id:
        raise ValueError("Name the environment, as in --env sb3_cpo/PointCircle-v0.")
    check_registered(env_id, packages)


def run_experiment(args: Namespace, defaults: list[str]) -> CostExperimentManager:
    """
    Run the zoo's script on the task that ``args`` names.

    :param defaults: Flags that those of the user override.
    :return: The manager that it built.
    """
    if args.zoo_help:
        register_zoo()
        run_script(rl_zoo3.train.train, ["--help"])
    cost_limit, managers = read_limits(args.cost_limit), []
    check_task(args.algo, args.env, args.gym_packages)

    def make_manager(*arguments: Any, **keywords: Any) -> CostExperimentManager:
        managers.append(CostExperimentManager(*arguments, cost_limit=cost_limit, **keywords))
        return managers[-1]

    packages = [package.removesuffix(".py") for package in args.gym_packages]
    task = ["--algo", args.algo, "--env", args.env, *(["--gym-packages", *packages] if packages else [])]
    run_script(rl_zoo3.train.train, [*task, *_EVALUATION, *defaults, *args.zoo_flags], ExperimentManager=make_manager)
    return managers[-1]
