"""
Steps per second of ``learn`` for CPO and sb3-contrib's TRPO, beside the environment alone, all on one thread.

    python -m benchmarks.speed

Both have two tanh layers of 64 and collect 4,096 steps per update; their other settings are the defaults.
"""

import argparse
import time

import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_cpo import CPO
from sb3_cpo.on_policy import ROLLOUT_SIZE


def learner(algorithm, env):
    model = algorithm("MlpPolicy", env, n_steps=ROLLOUT_SIZE // env.num_envs, seed=0, device="cpu")
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def no_learner(env):
    space, rng = env.action_space, np.random.default_rng(0)
    env.reset()

    def run(steps):
        for actions in rng.uniform(space.low, space.high, (steps // env.num_envs, env.num_envs, *space.shape)):
            env.step(actions)

    return run


def rate(run, steps):
    start = time.perf_counter()
    run(steps)
    return steps / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="SafetyHalfCheetahVelocity-v1")
    parser.add_argument("--n-envs", nargs="+", type=int, default=[1, 8, 16])
    parser.add_argument("--repeats", type=int, default=5, help="turns of two updates each; the median counts")
    args = parser.parse_args()
    th.set_num_threads(1)

    print("| Environments | CPO | TRPO | CPO / TRPO | No learner | CPO / no learner |\n|--:|--:|--:|--:|--:|--:|")
    for n_envs in args.n_envs:
        envs = [make_vec_env(args.env, n_envs, seed=0) for _ in range(3)]
        runs = learner(CPO, envs[0]), learner(TRPO, envs[1]), no_learner(envs[2])
        cpo, trpo, bare = np.median(
            [[rate(run, 2 * ROLLOUT_SIZE) for run in runs] for _ in range(args.repeats)], axis=0
        )
        print(
            f"| {n_envs} | {cpo:,.0f} | {trpo:,.0f} | {cpo / trpo:.1f} | {bare:,.0f} | {cpo / bare:.0%} |", flush=True
        )


if __name__ == "__main__":
    main()
