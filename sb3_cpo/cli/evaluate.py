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
from sb3_cpo.report import ConstraintReport

#: Several environments share the cost of each prediction.
N_ENVS = 4


def main(args: Namespace) -> int:
    run, model_path = find_model(args.run, args.load_best)
    with redirect_stdout(sys.stderr):  # The zoo and environments print, but the output is the report alone.
        report = evaluate_run(
            run,
            model_path,
            args.seed,
            read_limits(args.cost_limit),
            n_eval_episodes=args.episodes,
            n_eval_steps=args.steps,
            deterministic=args.deterministic,
        )
    print(json.dumps(report.to_dict(), indent=2) if args.json else f"{model_path} on {run.env_id}\n{report}")
    return 0 if report.feasible else 1


def evaluate_run(
    run: Run, model_path: Path, seed: int = 0, cost_limit: dict[str, Any] | None = None, **options: Any
) -> ConstraintReport:
    """
    Evaluate one of a run's models on the environment that it was trained on.

    :param cost_limit: Limits that override the run's.
    :param options: For ``evaluate_constraints``.
    """
    with closing(make_env(run, model_path, N_ENVS, seed)) as env:
        model = load_model(run, model_path)
        model.set_random_seed(seed)
        limits = override_limits(getattr(model, "cost_limit", run.config.get("cost_limit")), cost_limit)
        return evaluate_constraints(
            model, env, cost_limit=None if limits is None else parse_cost_limit(limits), **options
        )
