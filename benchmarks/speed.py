"""
Time each way of calling CPO beside sb3-contrib's TRPO, and beside the environments with no learner.

    python -m benchmarks.speed [learn constraints predict threads envpool memory] [--omnisafe OMNISAFE_PYTHON]

Rivals take turns in one process, after a turn to warm up, and the median counts. Run it on an idle machine.
"""

import argparse
import gc
import io
import multiprocessing
import resource
import subprocess
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from threadpoolctl import threadpool_limits

from benchmarks.speed_cases import CASES, LIMIT, Case, cart_pole, pendulum, width
from sb3_cpo import CPO, evaluate_constraints


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds(*functions, repeats):
    """The median time of each function."""
    return np.median([[once(function) for function in functions] for _ in range(1 + repeats)][1:], axis=0)


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def rollout_and_update(case, algorithm, **options):
    model = case.model(algorithm, **options)
    run = partial(model.learn, case.rollout_size, case.callbacks(), reset_num_timesteps=False)
    return model, run


def replay(case, model):
    """Steps new environments with the actions of the model's last rollout."""
    env, space = case.env(), model.action_space
    env.reset()

    def run():
        actions = model.rollout_buffer.actions.reshape(-1, case.n_envs, *space.shape)
        for batch in actions.clip(space.low, space.high) if space.shape else actions.astype(int):
            env.step(batch)

    return run


def omnisafe_rate(python):
    """Steps per second in its second epoch."""
    command = [python, "-m", "benchmarks.omnisafe_cpo", "SafetyHalfCheetahVelocity-v1", "--steps", "40000"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    steps, duration = np.diff(np.loadtxt(io.StringIO(output), delimiter=",", skiprows=1)[:, :2], axis=0)[0]
    return steps / duration


def time_learn(args):
    print_header("`learn`, steps per second", "CPO", "TRPO", "CPO / TRPO", "No learner", "CPO / no learner")
    for name, case in CASES.items():
        if args.only not in name:
            continue
        model, ours = rollout_and_update(case, CPO, cost_limit=LIMIT, device=args.device)
        _, theirs = rollout_and_update(case, TRPO, device=args.device)
        repeats = args.repeats * (3 if "16 environments" in name else 1)
        cpo, trpo, bare = case.rollout_size / seconds(ours, theirs, replay(case, model), repeats=repeats)
        print_row(name, f"{cpo:,.0f}", f"{trpo:,.0f}", f"{cpo / trpo:.1f}", f"{bare:,.0f}", f"{cpo / bare:.0%}")
        if args.omnisafe and name.startswith("HalfCheetah"):
            peer = omnisafe_rate(args.omnisafe)
            print_row(
                "The same, with OmniSafe's CPO in TRPO's place",
                f"{cpo:,.0f}",
                f"{peer:,.0f}",
                f"{cpo / peer:.1f}",
                "",
                "",
            )


class TimedCPO(CPO):
    def train(self):
        self.update_seconds = once(super().train)


def time_constraints(args):
    models = []
    for n_costs in (1, 8):
        limits = dict.fromkeys(pendulum(n_costs).metadata["cost_keys"], LIMIT)
        models.append(Case(partial(pendulum, n_costs)).model(TimedCPO, cost_limit=limits, device=args.device))
    turns = range(3 * args.repeats)
    times = [[model.learn(1, reset_num_timesteps=False).update_seconds for model in models] for _ in turns]
    one, eight = np.median(times, axis=0)
    print_header("One update, milliseconds", "1 constraint", "8 constraints", "Ratio")
    print_row("Box, 8 environments, 64x64", f"{1e3 * one:.0f}", f"{1e3 * eight:.0f}", f"{eight / one:.1f}")


def time_predict(args):
    print_header("Microseconds per step", "CPO", "TRPO", "Times as fast")
    for name, make_env in [("Box", pendulum), ("Discrete", cart_pole)]:
        models = (
            CPO("MlpPolicy", make_env(), LIMIT, device=args.device),
            TRPO("MlpPolicy", make_env(), device=args.device),
        )
        obs, env = make_env().reset(seed=0)[0], make_vec_env(make_env, seed=0)
        for deterministic, mode in [(False, "sampled"), (True, "deterministic")]:

            def predict(model, obs=obs, deterministic=deterministic):
                for _ in range(1000):
                    model.predict(obs, deterministic=deterministic)

            ours, theirs = 1e3 * seconds(*(partial(predict, model) for model in models), repeats=args.repeats)
            print_row(f"`predict`, {name}, {mode}", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}")
            if name == "Box":  # Its episodes are 200 steps under any policy.
                evaluators = zip([evaluate_constraints, evaluate_policy], models, strict=True)
                runs = [partial(evaluate, model, env, 10, deterministic) for evaluate, model in evaluators]
                ours, theirs = 1e6 / 2000 * seconds(*runs, repeats=args.repeats)
                print_row(f"Evaluation, {name}, {mode}", f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.1f}")


def rate_in_a_new_process(n_threads, size, barrier):
    warnings.simplefilter("ignore")
    case = Case(pendulum, 16, options=width(size))
    if n_threads:
        th.set_num_threads(n_threads)
    with threadpool_limits(n_threads):
        _, run = rollout_and_update(case, CPO, cost_limit=LIMIT, device="cpu")
        barrier.wait()
        return case.rollout_size / seconds(run, repeats=6 if size < 100 else 2)[0]


def new_processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def time_threads(args):
    print_header("Steps per second of each run", "One thread", "Default threads")
    with multiprocessing.Manager() as manager:
        for size, n_runs in [(64, 1), (64, 2), (512, 1)]:
            rates = []
            for n_threads in (1, None):
                with new_processes(n_runs) as pool:
                    job = partial(rate_in_a_new_process, n_threads, size)
                    rates.append(np.mean(list(pool.map(job, [manager.Barrier(n_runs)] * n_runs))))
            print_row(f"{size}x{size}, {['one run', 'two at once'][n_runs - 1]}", *(f"{rate:,.0f}" for rate in rates))


def peak_memory(rollout_size, n_updates):
    """Megabytes beyond those of a new model."""
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    model = Case(cart_pole, 64, rollout_size=rollout_size).model(CPO, cost_limit=LIMIT, device="cpu")
    gc.collect()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model.learn(rollout_size * n_updates)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024  # Linux counts kilobytes.


def measure_memory(args):
    print_header("Steps per rollout", "Updates", "Peak memory beyond the new model's, MB")
    for rollout_size, n_updates in [(4096, 10), (4096, 200), (40_960, 3), (81_920, 3)]:
        with new_processes(1) as pool:
            megabytes = pool.submit(peak_memory, rollout_size, n_updates).result()
        print_row(f"{rollout_size:,}", str(n_updates), f"{megabytes:.0f}")


def time_envpool(args):
    from examples.envpool_cheetah import PooledCheetahs

    envs = CASES["HalfCheetah, 16 environments"].env(), PooledCheetahs(16, seed=0)
    models = [CPO("MlpPolicy", env, LIMIT, seed=0, device=args.device) for env in envs]
    runs = [partial(model.learn, 4096, reset_num_timesteps=False) for model in models]
    plain, pooled = 4096 / seconds(*runs, repeats=3 * args.repeats)
    print_header("`learn`, steps per second", "`DummyVecEnv`", "EnvPool", "Ratio")
    print_row("HalfCheetah, 16 environments", f"{plain:,.0f}", f"{pooled:,.0f}", f"{pooled / plain:.1f}")


SECTIONS = {
    "learn": time_learn,
    "constraints": time_constraints,
    "predict": time_predict,
    "threads": time_threads,
    "envpool": time_envpool,
    "memory": measure_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--only", default="", help="time the cases of learn whose name holds this text")
    parser.add_argument("--omnisafe", metavar="PYTHON", help="an interpreter that has OmniSafe")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    th.set_num_threads(1)
    with threadpool_limits(1):
        for name in args.sections or SECTIONS:
            SECTIONS[name](args)


if __name__ == "__main__":
    main()
