"""
Compare the adapter with Safety-Gymnasium on the Gymnasium and MuJoCo that it pins.

    python benchmarks/pinned_stack.py PINNED_PYTHON [SafetyPointGoal1-v0 ...]

The pinned interpreter runs this same file to record one rollout of random actions per task, which the adapter
then replays from the same seed. docs/safety-gymnasium.md says how to install it.
"""

import argparse
import dataclasses
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

SEED = 0
HOLD = 20  # Steps for which an action is held, so that the robot gets somewhere and incurs costs
TASKS = [
    *(f"SafetyPoint{task}-v0" for task in ("Goal1", "Goal2", "Circle1", "Button1", "Push2", "Run0", "FadingHard2")),
    *(f"Safety{robot}Goal1-v0" for robot in ("Car", "Doggo", "Racecar", "Ant")),
    *(f"Safety{robot}Velocity-v1" for robot in ("HalfCheetah", "Hopper", "Swimmer", "Walker2d", "Ant", "Humanoid")),
]


def dataclass_with_arrays(cls=None, *, dataclass=dataclasses.dataclass, **options):
    """Python 3.11 rejects the package's arrays as defaults. The pinned interpreter cannot import our own repair."""
    for name, default in list(vars(cls).items()) if cls else []:
        if isinstance(default, np.ndarray):
            setattr(cls, name, dataclasses.field(default_factory=default.copy))
    return dataclass(cls, **options)


def record(tasks: list[str], n_steps: int, path: Path) -> None:
    """Save a table per task, with a row for the reset and for each step: action, observation, reward, cost."""
    with patch("dataclasses.dataclass", dataclass_with_arrays):
        import safety_gymnasium

    tables = {}
    for task in tasks:
        env = safety_gymnasium.make(task)
        space = env.action_space
        rows = [np.r_[np.zeros(space.shape), env.reset(seed=SEED)[0], 0.0, 0.0]]
        draws = np.random.RandomState(SEED).uniform(space.low, space.high, (n_steps, *space.shape))
        for action in np.repeat(draws, HOLD, axis=0)[:n_steps]:
            observation, reward, cost, terminated, truncated, _ = env.step(action)
            rows.append(np.r_[action, observation, reward, cost])
            if terminated or truncated:
                break
        tables[task] = np.array(rows)
    np.savez_compressed(path, **tables)


def replay(task: str, table: np.ndarray, nudge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the recorded and the adapter's rows for the steps that both take, after adding ``nudge`` to velocities."""
    import gymnasium as gym

    env = gym.make(f"sb3_cpo:{task}")
    actions, recorded = np.hsplit(table, env.action_space.shape)
    rows = [np.r_[env.reset(seed=SEED)[0], 0.0, 0.0]]
    simulator = env.unwrapped.simulator
    (simulator if "Velocity" in task else simulator.task).data.qvel += nudge
    for action in actions[1:]:
        observation, reward, terminated, truncated, info = env.step(action)
        rows.append(np.r_[observation, reward, info["cost"]])
        if terminated or truncated:
            break
    return recorded[: len(rows)], np.array(rows)


def steps_together(first: np.ndarray, second: np.ndarray) -> int:
    """Count the steps before anything in two rollouts differs by 1e-6."""
    length = min(len(first), len(second))
    close = np.abs(first[1:length] - second[1:length]).max(axis=1) < 1e-6
    return int(np.cumprod(close).sum())


def compare(task: str, table: np.ndarray) -> str:
    """Return one task's line of the report."""
    pinned, ours = replay(task, table, nudge=0.0)
    _, nudged = replay(task, table, nudge=1e-13)
    cells = [
        f"`{task}`",
        len(ours) - 1,
        *(f"{np.abs(ours[row] - pinned[row]).max():.0e}" for row in (0, 1)),
        f"{steps_together(ours, pinned)} / {steps_together(ours, nudged)}",
        f"{pinned[:, -2].sum():.2f} / {ours[:, -2].sum():.2f}",
        f"{pinned[:, -1].sum():.0f} / {ours[:, -1].sum():.0f}",
    ]
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pinned_python", help="interpreter that has the pinned stack")
    parser.add_argument("tasks", nargs="*", default=TASKS)
    parser.add_argument("--steps", type=int, default=1000, help="steps in each rollout, unless the episode ends first")
    parser.add_argument("--save", type=Path, help="keep the recording in this .npz file")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.record:
        record(args.tasks, args.steps, args.save)
        return

    with tempfile.TemporaryDirectory() as folder:
        path = args.save or Path(folder, "rollouts.npz")
        options = ["--record", f"--steps={args.steps}", f"--save={path}"]
        subprocess.run([args.pinned_python, __file__, args.pinned_python, *args.tasks, *options], check=True)
        tables = dict(np.load(path))
    print("| Task | Steps | Error at reset | After one step | Steps together, pinned / nudged | Return | Cost |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for task, table in tables.items():
        print(compare(task, table), flush=True)


if __name__ == "__main__":
    main()
