import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_cpo import CPO, Constraint, PenaltyTRPO, evaluate_constraints
from sb3_cpo.shaping import cost_ahead
from tests.helpers import Gamble, Scripted, flat, logged

LINEAR = {"n_steps": 64, "gamma": 0.5, "policy_kwargs": {"net_arch": []}, "seed": 0}


@pytest.mark.parametrize("horizon", [1, 3, 20])
def test_labels_agree_with_a_plain_loop(horizon):
    rng = np.random.default_rng(horizon)
    costs, dones = rng.choice([-1, 0, 0, 0, 2], (20, 3, 2)), rng.random((20, 3)) < 0.15
    labels, known = cost_ahead(costs, dones, horizon)
    for step, env in np.ndindex(dones.shape):
        ends = np.flatnonzero(dones[step : step + horizon, env])
        stop = step + (ends[0] + 1 if len(ends) else horizon)
        assert known[step, env, 0] == (stop <= 20)
        if stop <= 20:
            assert labels[step, env].tolist() == (costs[step:stop, env] > 0).any(axis=0).tolist()


class LastStepCosts(gym.Env):
    """Five steps, of which the last costs 1 half of the time."""

    observation_space, action_space = spaces.Discrete(6), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        cost = self.age == 5 and self.np_random.random() < 0.5
        return self.age, float(action), self.age == 5, False, {"cost": cost}


def test_shaping_limits_the_exact_upper_bound_and_reports_the_true_cost(tmp_path):
    env = make_vec_env(LastStepCosts, 8)
    model = CPO("MlpPolicy", env, 10, n_steps=125, batch_size=100, shaping_weight=2, shaping_horizon=3, seed=0)
    model.learn(15_000, log_interval=None)
    np.testing.assert_allclose(model.cost_predictor.chances(th.arange(5))[:, 0], [0, 0, 0.5, 0.5, 0.5], atol=0.12)
    assert logged(model)["train/cost_estimate"] == pytest.approx(0.5 + 2 * 1.5, abs=0.4)
    assert logged(model)["rollout/ep_cost_mean"] == pytest.approx(0.5, abs=0.15)
    assert set(model.rollout_buffer.costs.flat) == {0, 1}
    assert evaluate_constraints(model, env, 400).mean_costs["cost"] == pytest.approx(0.5, abs=0.08)

    model.save(tmp_path / "shaped")
    loaded = CPO.load(tmp_path / "shaped", env)
    assert th.equal(flat(loaded.cost_predictor.network), flat(model.cost_predictor.network))
    assert logged(loaded.learn(1))["train/cost_estimate"] > 3


def test_shaping_adds_nothing_to_a_cost_that_has_not_been_seen_and_follows_the_schedule():
    env, options = Scripted(lambda env, action: {"cost": 0}), {"n_steps": 64, "shaping_weight": 1, "seed": 0}
    model = CPO("MlpPolicy", env, 0, learning_rate=lambda progress: 1e-3 * (1 + progress), **options).learn(256)
    assert logged(model)["train/cost_estimate"] == logged(model)["train/multiplier"] == 0
    assert model.cost_predictor.optimizer.param_groups[0]["lr"] == 1e-3


def test_shaping_can_start_on_a_saved_model(tmp_path):
    env = make_vec_env(Gamble, 8)
    CPO("MlpPolicy", env, 6, learning_rate=0.03, **LINEAR).learn(512).save(tmp_path / "plain")
    model = CPO.load(tmp_path / "plain", env, shaping_weight=1, shaping_horizon=1).learn(30_000)
    # Each step's cost now counts twice.
    assert model.rollout_buffer.actions.mean() == pytest.approx(0.3, abs=0.08)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: VecNormalize(env, norm_obs=False)])
@pytest.mark.parametrize(
    ("penalty", "cost_limit", "best"),
    [(0.7, 1, 1), (1.3, 100, 0), ({"cost": 2.0, "saving": 1.3}, {"saving": 0, "cost": 0}, 1)],
)
def test_the_penalty_alone_decides(penalty, cost_limit, best, wrap, recwarn):
    model = PenaltyTRPO("MlpPolicy", wrap(make_vec_env(Gamble, 8)), penalty, cost_limit, **LINEAR)
    model.learn(10_000, log_interval=None)
    assert model.rollout_buffer.actions.mean() == pytest.approx(best, abs=0.1)
    assert logged(model)["rollout/ep_cost_mean"] == pytest.approx(10 * best, abs=1)
    assert logged(model)["rollout/ep_cost_mean"] == np.mean([episode["r"] for episode in model.ep_info_buffer])
    assert not recwarn.list


def test_penalty_settings_and_zips(tmp_path):
    with pytest.raises(ValueError, match=r"penalty must be a number of at least 0.*not -1"):
        PenaltyTRPO("MlpPolicy", Gamble(), -1, 1)
    with pytest.raises(ValueError, match=r"needs those of cost_limit: \['cost'\]"):
        PenaltyTRPO("MlpPolicy", Gamble(), {"heat": 1}, 1)
    PenaltyTRPO("MlpPolicy", Gamble(), 3, Constraint(1, "average"), **LINEAR).learn(64).save(tmp_path / "model")
    assert PenaltyTRPO.load(tmp_path / "model", target_kl=0.01).penalty == 3
    with pytest.raises(ValueError, match="saved by PenaltyTRPO"):
        CPO.load(tmp_path / "model")
