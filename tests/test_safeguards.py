"""How the update follows what a rollout says about the costs."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_cpo import CPO
from sb3_cpo.planning import plan_step
from sb3_cpo.rollout.life_table import Measurement
from sb3_cpo.rollout.tracking import CostTracker
from sb3_cpo.trust_region.cross_fit import SignalShare
from sb3_cpo.trust_region.directions import Directions
from tests.helpers import Scripted


def rare(env, action):
    return {"cost": 20.0 * (env.np_random.random() < 0.01)}


def critic_steps(model):
    return [int(next(iter(o.state.values()))["step"]) for o in (model.policy.optimizer, model.cost_optimizer)]


def train(info, limit, **options):
    """30 updates on a reward that is all noise."""
    noise = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(Scripted(info), lambda reward: noise.normal())
    return CPO("MlpPolicy", env, limit, n_steps=256, seed=0, **options).learn(30 * 256)


def test_critics_make_fewer_passes_only_where_a_cost_is_rare():
    assert critic_steps(train(None, 4)) == critic_steps(train(rare, 1, hold_limit=False)) == [90, 90]
    assert all(30 <= steps < 60 for steps in critic_steps(train(rare, 1)))


@pytest.mark.parametrize(("given", "before", "after"), [(None, 3, 6), (3, 3, 3)])
def test_critics_make_more_passes_once_an_episode_ends_early(given, before, after):
    env = Scripted()
    model = CPO("MlpPolicy", env, 100, n_steps=256, n_critic_updates=given, seed=0).learn(256)
    assert critic_steps(model) == 2 * [before]
    env.length -= 1
    assert critic_steps(model.learn(256)) == 2 * [before + after]


def test_a_limit_of_zero_is_not_taken_for_a_poorly_measured_one():
    assert critic_steps(train(rare, 0)) == [90, 90]


@pytest.mark.parametrize(
    ("progress", "variance", "is_probability", "share"),
    [(0, 0, False, 0.2), (0.5, 0, False, 0.1), (1, 0, False, 0), (0, 1e6, False, 0.04), (0, 0, True, 0)],
)
def test_the_share_of_a_recovery_step_that_goes_to_the_reward(progress, variance, is_probability, share):
    """The return and the cost have one direction each, and the cost is far over its limit."""
    directions = Directions(th.eye(2), np.ones(2), slopes=np.eye(2), noise=0.95 * np.eye(2), basis=np.eye(2))
    measurement = Measurement(*np.array([[100.0], [variance], [10.0]]), complete=np.array([True]), credit=np.zeros(1))
    tracker = CostTracker(1)
    tracker.observe(measurement)
    use = replace(CPO("MlpPolicy", Scripted(), 1).safeguards, margin=False)
    limits = np.ones(1), np.array([is_probability])
    plan = plan_step(directions, measurement, *limits, 0.01, progress, tracker, SignalShare(2), use)
    direction = plan.solution.step / np.sqrt(2 * plan.max_kl)
    np.testing.assert_allclose(direction, [share, -np.sqrt(1 - share**2)], atol=1e-3)


@pytest.mark.parametrize(
    ("length", "ends_early", "given", "expected"),
    [
        (8, False, None, 0.99),
        (200, False, None, 0.995),
        (500, False, None, 0.997),
        (500, True, None, 0.99),
        (500, False, 0.9, 0.9),
    ],
)
def test_the_cost_critic_looks_an_episode_ahead(length, ends_early, given, expected):
    """With lambda 1, two consecutive returns give the discount away."""
    env = Scripted(lambda env, action: {"cost": 1 + float(action[0] > 0)}, length=length)
    model = CPO("MlpPolicy", env, 10_000, n_steps=1000, gae_lambda=1, cost_gamma=given, seed=0).learn(1000)
    env.length -= 100 * ends_early
    buffer = model.learn(2000).rollout_buffer
    returns, costs = buffer.cost_returns[:2, 0, 0], buffer.costs[:2, 0, 0]
    assert (returns[0] - costs[0]) / returns[1] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("ends_early", "signal", "power"), [(False, 0.0, 1), (True, 0.0, 0), (True, 0.15, 0.5), (True, 0.5, 1)]
)
def test_traces_shorten_over_learn_unless_episodes_end_early_and_the_gradient_is_noise(
    ends_early, signal, power, monkeypatch
):
    monkeypatch.setattr(SignalShare, "leading", signal)
    env = Scripted(lambda env, action: {"cost": 0.0})
    model = CPO("MlpPolicy", env, 99, n_steps=64, seed=0).learn(64)
    env.length -= 3 * ends_early
    assert model.learn(4 * 64).rollout_buffer.advantage_lambda == pytest.approx(1 - 0.05 * 5 ** (0.75 * power))


def test_a_rare_cost_shortens_the_return_traces_unless_episodes_end_early():
    model = train(rare, 1)
    assert model.learn(256).rollout_buffer.advantage_lambda < 0.9
    model.get_env().envs[0].unwrapped.length -= 3
    assert model.learn(512).rollout_buffer.advantage_lambda == model.gae_lambda
