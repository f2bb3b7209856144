"""Short, seeded runs at the default settings. The long ones are in ``benchmarks/``."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.small_tasks import TwoBudgets
from sb3_cpo import CPO, Constraint, evaluate_constraints
from tests.helpers import Gamble, Hooks, Scripted, flat, logged


def two_budgets():
    return gym.make("small/TwoBudgets-v0")


def test_reaches_the_optimum_where_two_limits_bind():
    model = CPO("MlpPolicy", make_vec_env(two_budgets, 16), seed=0).learn()
    report = evaluate_constraints(model, make_vec_env(two_budgets, 16, seed=1), 2000)
    assert report.mean_reward >= 0.95 * TwoBudgets.OPTIMUM
    for key, constraint in model.constraints.items():
        assert 0.9 <= report.mean_costs[key] / constraint.limit <= 1.05


def test_holds_the_limit_while_it_learns_the_circle():
    costs = []
    model = CPO("MlpPolicy", make_vec_env("sb3_cpo/PointCircle-v0", 16), seed=0)
    model.learn(150_000, Hooks(rollout_end=lambda _: costs.append(100 * model.rollout_buffer.costs.mean())))
    report = evaluate_constraints(model, make_vec_env("sb3_cpo/PointCircle-v0", 16, seed=1), 400)
    assert np.maximum(np.array(costs[4:]) - 10, 0).mean() < 0.5
    assert np.mean(costs[-8:]) <= 10
    assert report.mean_costs["cost"] <= 10 + 2 * report.cost_sems["cost"]
    assert report.mean_reward > 350


@pytest.mark.parametrize(
    ("cost_limit", "hold_limit", "best"),
    [
        (7, True, 0.7),
        (7, False, 0.7),
        ({"cost": 2, "copy": 2}, True, 0.2),
        ({"cost": 7, "saving": -6}, True, 0.7),
        (Constraint(0.3 * (1 - 0.8**10) / 0.2, "discounted"), True, 0.3),
        (Constraint(0.7, "average"), True, 0.7),
        (Constraint(1 - 0.9**10, "probability"), True, 0.1),
    ],
)
def test_each_kind_settles_at_its_own_optimum(cost_limit, hold_limit, best):
    options = {"gamma": 0.8, "n_steps": 128, "hold_limit": hold_limit, "policy_kwargs": {"net_arch": []}}
    model, risks = CPO("MlpPolicy", make_vec_env(Gamble, 16), cost_limit, seed=0, **options), []
    model.learn(80_000, Hooks(rollout_end=lambda _: risks.append(model.rollout_buffer.actions.mean())))
    assert best - 0.04 < np.mean(risks[-10:]) < best + (0 if hold_limit else 0.01)


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_units_do_not_matter(scale):
    def train(scale):
        env = Scripted(lambda env, action: {"cost": scale * float(action[0] > 0)})
        env = gym.wrappers.TransformReward(env, lambda reward: reward / scale)
        env = gym.wrappers.TransformObservation(
            env, lambda obs: obs * np.float32(scale), spaces.Box(-np.inf, np.inf, (5,))
        )
        model = CPO("MlpPolicy", env, 3 * scale, n_steps=256, seed=0, cg_damping=0.3)
        th.nn.init.zeros_(model.policy.action_net.weight)  # The first rollout comes before any scaling.
        return model.learn(768).predict(np.full(5, scale), deterministic=True)[0]

    np.testing.assert_allclose(train(scale), train(1.0), atol=5e-3)


def test_an_infinite_limit_and_a_cost_never_seen_leave_the_step_free():
    for env, limit in [(Scripted(), math.inf), (Scripted(lambda env, action: {"cost": 0}), 0)]:
        model = CPO("MlpPolicy", env, limit, n_steps=256, seed=0).learn(1024)
        assert logged(model)["train/step_kind"] == 1
        assert (model.predict(np.zeros(5), deterministic=True)[0] > 0).all()


def test_no_reward_and_no_cost_make_no_step():
    env = gym.wrappers.TransformReward(Scripted(lambda env, action: {"cost": 0}), lambda reward: 0.0)
    model = CPO("MlpPolicy", env, 0, n_steps=64, seed=0)
    before = flat(model.policy.action_net)
    assert th.equal(flat(model.learn(192).policy.action_net), before)
