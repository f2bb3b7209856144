"""``sb3-cpo enjoy``: the zoo's script, with costs shown, and video."""

from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import rl_zoo3.enjoy
from huggingface_sb3 import EnvironmentName
from rl_zoo3 import create_test_env, get_latest_run_id
from rl_zoo3.utils import get_model_path
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_cpo.cli.extras import require
from sb3_cpo.cli.limits import ONLY_LOGGED
from sb3_cpo.cli.loading import load_model, register_env
from sb3_cpo.cli.runs import Run, find_model
from sb3_cpo.cli.zoo import register_zoo, run_script
from sb3_cpo.constraints import Constraint, parse_cost_limit
from sb3_cpo.costs import declared_cost_limit, read_costs
from sb3_cpo.rollout.episodes import EpisodeAccounts


class VecShowCosts(VecEnvWrapper):
    """
    Print each episode's costs beside their limits.

    :param gamma: The discount of ``"discounted"`` limits.
    """

    def __init__(self, venv: VecEnv, constraints: dict[str, Constraint], gamma: float):
        super().__init__(venv)
        self.constraints = constraints
        self.accounts = EpisodeAccounts(constraints.values(), venv.num_envs, gamma)
        self.episodes: list[np.ndarray] = []
        self.n_steps = 0
        #: The costs so far of each environment's episode, in the units of the limits.
        self.running = np.zeros((venv.num_envs, len(constraints)))

    def describe(self, costs: np.ndarray) -> list[str]:
        pairs = zip(self.constraints.items(), costs, strict=True)
        return [f"{key}: {cost:.4g} ({limit.kind} limit {limit.limit:g})" for (key, limit), cost in pairs]

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.n_steps += self.num_envs
        ledger = self.accounts.book(np.array([read_costs(infos, self.constraints, self.n_steps)]), dones[None])
        costs = ledger.totals[0] / np.where(self.accounts.kinds == "average", ledger.ages[0, :, None] + 1, 1)
        self.running = costs * ~dones[:, None]
        for episode in costs[dones]:
            self.episodes.append(episode)
            for line in self.describe(episode):
                print(f"Episode {line}")
        return obs, rewards, dones, infos

    def close(self) -> None:
        for line in self.describe(np.mean(self.episodes, axis=0) if self.episodes else self.running.mean(axis=0)):
            print(f"Mean {line}" if self.episodes else f"So far, {line}")
        self.venv.close()


def main(args: Namespace) -> int:
    if args.zoo_help:
        register_zoo()
        run_script(rl_zoo3.enjoy.enjoy, ["--help"])
    if args.video:
        require("video")
    has_run = args.zoo_flags and not args.zoo_flags[0].startswith("-")
    run, model_path = find_model(Path(args.zoo_flags.pop(0)) if has_run else _latest_run(args), args.load_best)
    register_env(run)
    model = load_model(run, model_path)
    flags = ["--algo", run.algo, "--env", run.env_id, *args.zoo_flags]
    flags += [] if "--deterministic" in flags else ["--stochastic"]  # The limits bind the policy that samples.
    flags += [] if "--no-render" in flags or _opens_a_window(run, args.video) else ["--no-render"]

    def find_zip(exp_id: int, folder: str, algo: str, env_name: str, *choice: Any) -> tuple[str, str, str]:
        nonlocal model_path
        if any(choice):
            model_path = Path(get_model_path(-1, str(run.folder), "", EnvironmentName(run.env_id), *choice)[1])
        return "", str(model_path), str(run.folder)

    def make_env(env_id: str, **options: Any) -> VecEnv:
        options["stats_path"] = str(run.statistics_folder(model_path))
        if args.video:
            options["env_kwargs"] = {**options["env_kwargs"], "render_mode": "rgb_array"}
        env = create_test_env(env_id, **options)
        limits = [getattr(model, "cost_limit", None), run.config.get("cost_limit"), declared_cost_limit(env)]
        cost_limit = next((limit for limit in limits if limit is not None), ONLY_LOGGED)
        shown = VecShowCosts(env, parse_cost_limit(cost_limit), getattr(model, "gamma", 1.0))
        if not args.video:
            return shown
        from sb3_cpo.cli.video import VecVideo

        return VecVideo(shown, args.video, lambda: shown.describe(shown.running[0]))

    run_script(rl_zoo3.enjoy.enjoy, flags, get_model_path=find_zip, create_test_env=make_env)
    return 0


def _opens_a_window(run: Run, video: Path | None) -> bool:
    with closing(gym.make(run.env_id, **run.env_kwargs)) as env:
        modes = env.metadata.get("render_modes") or ()
    if video and "rgb_array" not in modes:
        raise ValueError(f"A video needs 'rgb_array' in metadata['render_modes'], which {run.env_id} lacks.")
    if not modes:
        print(f"{run.env_id} has no render_modes, so there is nothing to watch but its figures.")
    return bool(modes) and not video


def _latest_run(args: Namespace) -> Path:
    if not args.env:
        raise ValueError("Name a run folder, as in `sb3-cpo enjoy logs/cpo/ENV_1`, or its environment with --env.")
    folder, name = Path(args.folder, args.algo), EnvironmentName(args.env)
    return folder / f"{name}_{args.exp_id or max(get_latest_run_id(str(folder), name), 1)}"
