"""``sb3-cpo eval``: a run's report."""

import json
import sys
from argparse import Namespace
from contextlib import closing, redirect_stdout
from pathlib import Path
from typing import Any

from sb3_cpo.cli.limits import override_limits, read_limits
from sb3_cpo.cli.loading import load_model, make_env
from sb3_cpo.cli.runs import Run, find_model
from sb3_cpo.constraints import parse_cost_limit
from sb3_cpo.evaluation import evaluate_constraints
from sb3_cpo.report import ConstraintReport, double_episodes, is_undecided

#: Several environments share the cost of each prediction.
N_ENVS = 4
#: The episodes that are played by default, and the steps up to which they are doubled while a limit is undecided.
EPISODES = 100
MAX_STEPS = 100_000


def main(args: Namespace) -> int:
    run, model_path = find_model(args.run, args.load_best)
    with redirect_stdout(sys.stderr):  # The zoo and environments print, but the output is the report alone.
        report = evaluate_run(
            run,
            model_path,
            args.seed,
            read_limits(args.cost_limit),
            args.episodes,
            n_eval_steps=args.steps,
            deterministic=args.deterministic,
        )
    print(json.dumps(report.to_dict(), indent=2) if args.json else f"{model_path} on {run.env_id}\n{report}")
    return 0 if report.feasible else 1


def evaluate_run(
    run: Run, model_path: Path, seed: int, cost_limit: dict[str, Any] | None, episodes: int | None, **options: Any
) -> ConstraintReport:
    """
    Evaluate one of a run's models on the environment that it was trained on.

    :param cost_limit: Limits on top of the run's.
    :param episodes: How many to play. With ``None``, more are played where the first leave a limit undecided.
    :param options: For ``evaluate_constraints``.
    """
    # SB3 seeds its environments with seed, seed + 1, ..., so neighbouring seeds would share most of their episodes.
    with closing(make_env(run, model_path, N_ENVS, seed * N_ENVS % (2**32 - N_ENVS))) as env:
        model = load_model(run, model_path)
        model.set_random_seed(seed)
        limits = override_limits(getattr(model, "cost_limit", run.config.get("cost_limit")), cost_limit)
        constraints = None if limits is None else parse_cost_limit(limits)

        def evaluate(n_episodes: int) -> ConstraintReport:
            return evaluate_constraints(model, env, n_episodes, cost_limit=constraints, **options)

        if episodes is not None:
            return evaluate(episodes)
        report = evaluate(EPISODES)
        return double_episodes(report, evaluate, is_undecided, MAX_STEPS * report.n_episodes // report.n_steps)
