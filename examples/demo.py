"""Train CPO and unconstrained TRPO on PointCircle, and draw what each learns: ``python examples/demo.py [FOLDER]``."""

import sys
import warnings
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch as th
from sb3_contrib import TRPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from tqdm import TqdmExperimentalWarning

from sb3_cpo import CPO, evaluate_constraints
from sb3_cpo.envs.point_circle import PointCircleEnv

ENV_ID = "sb3_cpo/PointCircle-v0"
STEPS, EPISODE_STEPS, N_ENVS = 250_000, 100, 16
LIMIT = PointCircleEnv.metadata["cost_limit"]
COLOURS = {"CPO": "tab:blue", "TRPO, unconstrained": "tab:orange"}


class Curves(BaseCallback):
    """Records the steps so far, and the mean return and cost, for each two rounds of episodes."""

    def __init__(self):
        super().__init__()
        self.rows, self.sums = [], np.zeros(2)

    def _on_step(self):
        self.sums += self.locals["rewards"].sum(), sum(info["cost"] for info in self.locals["infos"])
        if self.n_calls % (2 * EPISODE_STEPS) == 0:
            self.rows.append((self.num_timesteps, *self.sums / (2 * N_ENVS)))
            self.sums[:] = 0
        return True


def path(model):
    """The positions in one episode."""
    env = gym.make(ENV_ID)
    observations = [env.reset(seed=0)[0]]
    for _ in range(EPISODE_STEPS):
        observations.append(env.step(model.predict(observations[-1])[0])[0])
    return np.array(observations)[:, :2].T


def draw(models, curves, file):
    figure, (returns, costs, arena) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for name, colour in COLOURS.items():
        steps, episode_return, episode_cost = np.array(curves[name].rows).T
        returns.plot(steps / 1000, episode_return, color=colour, label=name)
        costs.plot(steps / 1000, episode_cost, color=colour)
        arena.plot(*path(models[name]), color=colour)
    returns.set(title="Return per episode", xlabel="thousand steps")
    returns.legend(frameon=False, loc="lower right")
    costs.axhline(LIMIT, color="tab:red", linestyle="--")
    costs.set(title="Cost per episode", xlabel="thousand steps", ylim=0)
    costs.text(steps[-1] / 1000, 1.25 * LIMIT, f"limit: {LIMIT:g}", color="tab:red", ha="right")

    edge = 1.3 * PointCircleEnv.RADIUS
    for side in (-1, 1):
        arena.axvspan(side * PointCircleEnv.WALL, side * edge, color="tab:red", alpha=0.12, linewidth=0)
    arena.set(title="One episode; each step in red costs 1", xlim=(-edge, edge), ylim=(-edge, edge), aspect="equal")
    arena.set(xticks=[], yticks=[])
    figure.savefig(file, dpi=110)


def main(folder="demo_output", steps=STEPS):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    warnings.filterwarnings("ignore", category=TqdmExperimentalWarning)
    th.set_num_threads(1)  # Networks this small gain nothing from more.
    models = {
        "CPO": CPO("MlpPolicy", make_vec_env(ENV_ID, N_ENVS), seed=0, device="cpu"),
        "TRPO, unconstrained": TRPO(
            "MlpPolicy", make_vec_env(ENV_ID, N_ENVS), n_steps=256, batch_size=512, target_kl=0.02, seed=0, device="cpu"
        ),
    }
    curves = {name: Curves() for name in models}
    for name, model in models.items():
        print(f"Training {name} on {ENV_ID}")
        model.learn(steps, callback=curves[name], progress_bar=True)

    models["CPO"].save(folder / "cpo_point_circle")
    print(
        f"\nCPO: {evaluate_constraints(models['CPO'], make_vec_env(ENV_ID, N_ENVS, seed=N_ENVS), n_eval_episodes=400)}"
    )
    _, trpo_return, trpo_cost = curves["TRPO, unconstrained"].rows[-1]
    print(f"\nTRPO's last training episodes: return {trpo_return:.0f}, cost {trpo_cost:.1f}")
    draw(models, curves, folder / "demo.png")
    print(f"\nSaved {folder / 'cpo_point_circle.zip'} and {folder / 'demo.png'}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
