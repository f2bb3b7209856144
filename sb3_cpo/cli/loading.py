"""Building a run's model and environment again."""

from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS, create_test_env, get_saved_hyperparams
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_cpo.cli.environments import adapt_six_value_step, check_registered
from sb3_cpo.cli.runs import Run
from sb3_cpo.cli.zoo import register_zoo


def register_env(run: Run) -> None:
    """Make the run's environment known to Gymnasium, as it was in training."""
    register_zoo()
    check_registered(run.env_id, run.args["gym_packages"])
    adapt_six_value_step(run.env_id, run.env_kwargs)


def make_env(run: Run, model_path: Path, n_envs: int, seed: int) -> VecEnv:
    """The run's environment with its wrappers, and with the statistics of that model if it has ``VecNormalize``."""
    register_env(run)
    hyperparams, _ = get_saved_hyperparams(str(run.params_folder), test_mode=True)
    return create_test_env(
        run.env_id,
        n_envs,
        stats_path=str(run.statistics_folder(model_path)),
        seed=seed,
        should_render=False,
        hyperparams=hyperparams,
        env_kwargs=run.env_kwargs,
        vec_env_cls=DummyVecEnv,
    )


def load_model(run: Run, model_path: Path) -> BaseAlgorithm:
    """One of the run's models, to predict with."""
    register_zoo()
    algorithm = ALGOS[run.algo]
    no_replay: dict[str, Any] = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}
    return algorithm.load(model_path, custom_objects=no_replay if issubclass(algorithm, OffPolicyAlgorithm) else None)
