"""Training on a GPU, and moving a model between it and the CPU. Run with ``pytest --cuda tests/test_cuda.py``."""

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_cpo import CPO, PenaltyTRPO
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from tests.helpers import Gamble, Hooks, Scripted, flat
from tests.test_sb3 import SETUPS

pytestmark = [
    pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU and --cuda"),
    pytest.mark.filterwarnings("ignore:You are trying to run"),
]


@pytest.mark.parametrize("name", SETUPS)
def test_trains_within_the_trust_region_and_moves_between_devices(name, tmp_path):
    policy, env_kwargs, options = SETUPS[name]
    env = make_vec_env(Scripted, 2, seed=0, env_kwargs=env_kwargs)
    model = CPO(policy, env, 3, n_steps=32, shaping_weight=0.1, seed=0, device="cuda", **options).learn(64)

    before, observations = [], model.rollout_buffer.flat_observations
    model.learn(64, Hooks(rollout_end=lambda _: before.append(frozen_distribution(model.policy, observations()))))
    assert 0 < mean_kl(before[0], frozen_distribution(model.policy, observations())) <= model.target_kl * 1.001

    for device in ["cpu", "cuda"]:
        model.save(tmp_path / "model")
        weights, model = flat(model.policy).cpu(), CPO.load(tmp_path / "model", env, device=device)
        assert model.policy.device.type == device
        assert th.equal(flat(model.policy).cpu(), weights)
        assert not th.equal(flat(model.learn(64, reset_num_timesteps=False).policy).cpu(), weights)


@pytest.mark.parametrize(
    ("make_model", "best"),
    [
        (lambda env, **options: CPO("MlpPolicy", env, 7, **options), 0.7),
        (lambda env, **options: CPO.from_pretrained(PPO("MlpPolicy", env, device="cpu"), env, 7, **options), 0.7),
        (lambda env, **options: PenaltyTRPO("MlpPolicy", env, cost_limit=7, penalty=2, **options), 0),
    ],
)
def test_settles_at_the_optimum(make_model, best):
    model, risks = make_model(make_vec_env(Gamble, 16), n_steps=128, seed=0, device="cuda"), []
    model.learn(80_000, Hooks(rollout_end=lambda _: risks.append(model.rollout_buffer.actions.mean())))
    assert model.policy.device.type == "cuda"
    assert best - 0.04 < np.mean(risks[-10:]) < best + 0.01
