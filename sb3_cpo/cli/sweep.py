"""``sb3-cpo sweep``: train and evaluate seeds by tasks by limits."""

import hashlib
import json
import os
import re
import sys
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_sb3 import EnvironmentName
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from sb3_cpo.cli.evaluate import evaluate_run
from sb3_cpo.cli.extras import require
from sb3_cpo.cli.figures import save
from sb3_cpo.cli.limits import describe_limit, read_limits
from sb3_cpo.cli.main import ERROR, parse_arguments
from sb3_cpo.cli.runs import find_model
from sb3_cpo.cli.summary import Result, plot_results, print_table, write_csv
from sb3_cpo.cli.train import check_task, run_experiment, train
from sb3_cpo.files import write_atomically

#: A run is finished once it has this file.
RESULT = "result.json"


@dataclass(frozen=True)
class Job:
    """
    One run of a sweep.

    :param limit: One word of ``--cost-limit``, or ``""`` for the task's own limits.
    :param flags: The flags of ``train`` that all jobs share.
    :param config_digest: A hash of the hyperparameter file, so that editing it makes another job.
    :param episodes: How many episodes evaluate it, or ``None`` for the default of ``eval``.
    :param root: The sweep's folder.
    :param cwd: The folder that the command was run in.
    """

    env_id: str
    algo: str
    limit: str
    seed: int
    flags: tuple[str, ...]
    config_digest: str
    episodes: int | None
    root: Path
    cwd: Path

    def __str__(self) -> str:
        return f"{self.algo} on {self.env_id}, limit {self.limit or 'of the task'}, seed {self.seed}"

    @property
    def log_folder(self) -> Path:
        return self.root / ("limit_" + re.sub(r"[^\w.=,-]+", "_", self.limit or "default")) / f"seed_{self.seed}"

    @property
    def output(self) -> Path:
        """The file with what the job printed."""
        return self.log_folder / f"{self.algo}_{EnvironmentName(self.env_id)}.log"

    @property
    def recipe(self) -> dict[str, Any]:
        """All that decides the result."""
        task = ["--algo", self.algo, "--env", self.env_id, "--seed", str(self.seed)]
        limit = [f"--cost-limit={self.limit}"] if self.limit else []
        return {"flags": [*task, *limit, *self.flags], "config": self.config_digest, "episodes": self.episodes}

    def result(self) -> Result | None:
        """What an earlier run of the same recipe ended in."""
        for path in self.log_folder.glob(f"*/*/{RESULT}"):
            saved = json.loads(path.read_bytes())
            if saved["recipe"] == self.recipe:
                figures = [saved[name] for name in ("cost_limit", "mean_reward", "mean_costs", "feasible")]
                return Result(self.env_id, self.algo, self.seed, path.parent, *figures)
        return None


def main(args: Namespace) -> int:
    if args.zoo_help:
        run_experiment(args, [])
    jobs = plan_jobs(args)
    pending = [job for job in jobs if job.result() is None]
    print(f"Runs in {args.log_folder}: {len(jobs) - len(pending)} finished, {len(pending)} to do.", flush=True)
    for job in pending:
        job.log_folder.mkdir(parents=True, exist_ok=True)
    if pending:
        with _workers(args.ray_address, args.n_jobs, len(pending)) as parallel:
            parallel(delayed(run_job)(job) for job in pending)

    results = {job: job.result() for job in jobs}
    if finished := [result for result in results.values() if result]:
        print_table(finished)
        write_csv(finished, args.log_folder / "results.csv")
        save(plot_results(finished), args.log_folder / "results.png")
    for job in (job for job, result in results.items() if result is None):
        cause = job.output.read_text("utf-8").strip().rpartition("\n")[2]
        print(f"Failed: {job}: {cause}\n  The whole output is in {job.output}", file=sys.stderr)
    return 0 if all(results.values()) else ERROR


def plan_jobs(args: Namespace) -> list[Job]:
    """Check what can be checked before anything runs, and list the jobs."""
    for algo, env_id in product(args.algo, args.env or [None]):
        check_task(algo, env_id, args.gym_packages)
    if len({frozenset(read_limits([limit])) for limit in args.cost_limit}) > 1:
        raise ValueError(
            "In a sweep, each word after --cost-limit is one setting to compare, so all must name the same costs. "
            "Join the limits of one setting with commas: heat=40,crash=0.05 heat=20,crash=0.05."
        )
    if min(args.seeds) < 0 or (args.episodes is not None and args.episodes < 1):
        raise ValueError(f"--seeds must be at least 0 and --episodes at least 1, not {args.seeds} and {args.episodes}.")
    finder = ArgumentParser(add_help=False)
    finder.add_argument("-conf", "--conf-file", default="")
    config = Path(finder.parse_known_args(args.zoo_flags)[0].conf_file)
    digest = hashlib.sha256(config.read_bytes()).hexdigest() if config.is_file() else ""
    flags = (*args.zoo_flags, *(["--gym-packages", *args.gym_packages] if args.gym_packages else []))
    cells = dict.fromkeys(product(args.env, args.algo, args.cost_limit or [""], args.seeds))
    return [Job(*cell, flags, digest, args.episodes, args.log_folder, Path.cwd()) for cell in cells]


@contextmanager
def _workers(ray_address: str | None, n_jobs: int, n_pending: int) -> Iterator[Parallel]:
    """Yield joblib's runner, on local processes or on a Ray cluster."""
    if ray_address is None:
        yield Parallel(min(effective_n_jobs(n_jobs), n_pending), batch_size=1)
        return
    require("ray")
    import ray
    from ray.util.joblib import register_ray

    register_ray()
    with ray.init(address=ray_address), parallel_config("ray", ray_remote_args={"num_cpus": 1}):
        # With one worker, joblib would run everything in this process instead.
        if (n_workers := effective_n_jobs(n_jobs)) < 2:
            raise ValueError("On Ray, the cluster's CPUs and --n-jobs must each be at least 2.")
        yield Parallel(min(n_workers, max(n_pending, 2)), batch_size=1)


def run_job(job: Job) -> None:
    """Train and evaluate in this process. A failure goes to the job's output, so that the others go on."""
    if not (job.cwd / job.log_folder).is_dir():
        raise FileNotFoundError(f"A worker cannot see {job.cwd / job.log_folder}. Use a folder that all nodes share.")
    os.chdir(job.cwd)
    sys.path.append(str(job.cwd))
    with job.output.open("w", buffering=1, encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        try:
            _train_and_evaluate(job)
        except SystemExit:
            pass  # The zoo has refused a flag, and has said which.
        except Exception:
            traceback.print_exc()
    print(f"{'Finished' if job.result() else 'Failed'}: {job}", flush=True)


def _train_and_evaluate(job: Job) -> None:
    manager = train(parse_arguments(["train", "--num-threads", "1", *job.recipe["flags"], "-f", str(job.log_folder)]))
    if manager.stop.signal is not None:
        raise KeyboardInterrupt
    run, model_path = find_model(Path(manager.save_path))
    report = evaluate_run(run, model_path, job.seed, None, job.episodes)
    limits = {key: describe_limit(constraint) for key, constraint in report.constraints.items()}
    result = {**report.to_dict(), "cost_limit": limits, "recipe": job.recipe}
    write_atomically(run.folder / RESULT, json.dumps(result, indent=2).encode())
