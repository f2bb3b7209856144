"""The examples that build on the package's parts."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from examples.ppo_lagrangian import PPOLagrangian
from tests.helpers import Gamble, Hooks


def test_ppo_lagrangian_circles_the_constrained_optimum():
    options = {
        "n_steps": 40,
        "batch_size": 160,
        "n_epochs": 2,
        "learning_rate": 0.02,
        "policy_kwargs": {"net_arch": []},
    }
    model, risks = PPOLagrangian("MlpPolicy", make_vec_env(Gamble, 8), 3, gamma=0.5, seed=0, **options), []
    model.learn(30_000, Hooks(rollout_end=lambda _: risks.append(model.rollout_buffer.actions.mean())))
    assert np.mean(risks[20:]) == pytest.approx(0.3, abs=0.08)
    assert model.multipliers[0] > 0


def test_a_pool_steps_as_sb3_expects(monkeypatch):
    pytest.importorskip("envpool")
    from examples import envpool_cheetah

    monkeypatch.setattr(envpool_cheetah, "MAX_SPEED", 0.0)
    env, rng = envpool_cheetah.PooledCheetahs(2, seed=0), np.random.default_rng(0)
    env.reset()
    for step in range(1, 1002):
        actions = rng.uniform(-1, 1, (2, 6))
        obs, rewards, dones, infos = env.step(actions)
        speeds = rewards + 0.1 * np.square(actions).sum(axis=1)
        assert all(info["cost"] == (speed > 0) for info, speed in zip(infos, speeds, strict=True) if abs(speed) > 1e-4)
        assert dones.tolist() == [step == gym.spec("HalfCheetah-v4").max_episode_steps] * 2
        if dones.any():
            assert abs(obs[:, :8]).max() <= 0.1 < abs(infos[0]["terminal_observation"][:8]).max()
    assert 300 < envpool_cheetah.main(steps=1, n_envs=2).mean_costs["cost"] < 700
