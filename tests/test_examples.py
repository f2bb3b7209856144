"""The examples that build on the package's parts."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from examples.ppo_lagrangian import PPOLagrangian
from sb3_cpo import CostOnPolicyAlgorithm
from tests.helpers import Gamble, Hooks, flat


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


def test_ppo_lagrangian_only_logs_an_infinite_limit_and_continues_from_a_zip(tmp_path):
    model = PPOLagrangian("MlpPolicy", Gamble(), {"cost": 0, "copy": np.inf}, n_steps=4, batch_size=4, seed=0).learn(24)
    model.save(tmp_path / "model")
    loaded = PPOLagrangian.load(tmp_path / "model", Gamble())
    assert loaded.multipliers.tolist() == [model.multipliers[0], 0] and model.multipliers[0] > 0
    assert flat(loaded.cost_critic).equal(flat(model.cost_critic))
    assert loaded.learn(24).multipliers[0] > model.multipliers[0]


def test_costs_can_be_put_in_front_of_ppo_with_no_constructor(tmp_path):
    class Mine(CostOnPolicyAlgorithm, PPO):
        pass

    model = Mine("MlpPolicy", Gamble(), 3, n_steps=10, batch_size=10).learn(10)
    assert model.recent_costs == {"cost": model.rollout_buffer.actions.sum()}
    model.save(tmp_path / "model")
    with pytest.raises(TypeError, match="Did you mean 'n_epochs'"):
        Mine.load(tmp_path / "model", n_epoch=1)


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
