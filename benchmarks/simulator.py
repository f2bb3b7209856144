"""
Steps per CPU second of Safety-Gymnasium's tasks, resets included: as released, with the speed-ups, and physics alone.

    python benchmarks/simulator.py [SafetyPointGoal1-v0 ...]
"""

import argparse
import time
from collections.abc import Callable
from unittest.mock import patch

import gymnasium as gym
import mujoco
import numpy as np

import sb3_cpo  # noqa: F401

TASKS = [
    *(f"SafetyPoint{task}-v0" for task in ("Goal1", "Goal2", "Circle1", "Button1", "Push0", "Push1")),
    *(f"Safety{robot}Goal1-v0" for robot in ("Car", "Doggo", "Racecar")),
    *(f"Safety{robot}Velocity-v1" for robot in ("Hopper", "HalfCheetah", "Ant")),
]


def cpu_seconds(env: gym.Env, actions: np.ndarray) -> float:
    """Time the actions, and the reset at the end of each episode."""
    env.reset(seed=0)
    start = time.process_time()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return time.process_time() - start


def physics_seconds(env: gym.Env, actions: np.ndarray) -> float:
    """Time only the calls of ``mj_step`` and ``mj_forward`` in the same run."""
    durations = []

    def timed(function: Callable) -> Callable:
        def call(*args, **kwargs) -> None:
            start = time.thread_time()
            function(*args, **kwargs)
            durations.append(time.thread_time() - start)

        return call

    with patch.multiple(mujoco, mj_step=timed(mujoco.mj_step), mj_forward=timed(mujoco.mj_forward)):
        cpu_seconds(env, actions)
    return sum(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--steps", type=int, default=2000, help="random actions in each run")
    parser.add_argument("--repeats", type=int, default=3, help="runs, of which the fastest counts")
    args = parser.parse_args()

    print("| Task | As released | With the speed-ups | Ratio | Physics alone |\n|---|--:|--:|--:|--:|")
    for task in args.tasks:
        released, fast = gym.make(task, fast=False), gym.make(task)
        space = fast.action_space
        actions = np.random.default_rng(0).uniform(space.low, space.high, (args.steps, *space.shape))
        runs = [
            (cpu_seconds(released, actions), cpu_seconds(fast, actions), physics_seconds(fast, actions))
            for _ in range(args.repeats)
        ]
        before, after, physics = args.steps / np.min(runs, axis=0)
        print(f"| `{task}` | {before:,.0f} | {after:,.0f} | {after / before:.1f} | {physics:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
