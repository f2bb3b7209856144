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
from sb3_cpo.trust_region.gradient_size import GradientSize
from tests.helpers import Hooks, Scripted, logged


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
    plan = plan_step(directions, measurement, *limits, 0.01, progress, tracker, SignalShare(2), 1, use)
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


def test_a_rare_large_loss_outweighs_many_small_gains_late_in_learn():
    """A risk pays 1 in four rollouts of five and loses 8 in the fifth. Steps of one size would take ever more of it."""
    size, gradients = GradientSize(), np.tile([1, 1, 1, 1, -8], 40)
    steps = [np.sign(g) * plan_for([[0, 1]], [-100], size.proportion(abs(g))).solution.step[0] for g in gradients]
    assert np.sign(gradients).mean() > 0 > gradients.mean()
    assert np.mean(steps[-100:]) < 0


def test_a_freak_or_missing_gradient_does_not_stall_later_steps():
    size = GradientSize()
    for length in [0, *100 * [1], 1e12, *100 * [0]]:
        size.proportion(length)
    assert 0.5 < size.proportion(1) < 1
    assert [size.proportion(1e-9) for _ in range(50)][-1] > 0.5


@pytest.mark.parametrize(("ends_early", "n_updates", "first"), [(False, 20, 5), (True, 20, 10), (True, 8, 5)])
def test_steps_follow_their_gradients_after_a_warm_up_and_late_if_episodes_end_early(
    ends_early, n_updates, first, monkeypatch
):
    monkeypatch.setattr("sb3_cpo.trust_region.gradient_size.WARM_UP", 5)
    env, in_use = Scripted(), []
    model = CPO("MlpPolicy", env, 99, n_steps=16, seed=0).learn(16)
    env.length -= 3 * ends_early
    model.learn(n_updates * 16, Hooks(rollout_end=lambda _: in_use.append(model.safeguards.proportion)))
    assert in_use == [update >= first for update in range(n_updates)]


def test_no_step_exceeds_target_kl_however_large_its_gradient():
    model, kls = CPO("MlpPolicy", Scripted(), 99, n_steps=64, seed=0), []
    model.learn(64)
    model.gradient_size.count, model.gradient_size.mean = np.array(100.0), np.array(1e-9)
    model.learn(640, Hooks(rollout_start=lambda _: kls.append(logged(model).get("train/kl_divergence_loss", 0))))
    # The shrinking alone would allow less than a third by then.
    assert 0.4 * model.target_kl < kls[-3] <= 0.75 * model.target_kl
    assert max(kls) <= model.target_kl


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
    assert model.learn(4 * 64).rollout_buffer.advantage_lambda == pytest.approx(1 - 0.02 * 5 ** (0.75 * power))


def test_a_rare_cost_shortens_the_return_traces_unless_episodes_end_early():
    model = train(rare, 1)
    assert model.learn(256).rollout_buffer.advantage_lambda < 0.9
    model.get_env().envs[0].unwrapped.length -= 3
    assert model.learn(512).rollout_buffer.advantage_lambda == model.gae_lambda


def plan_for(cost_slopes, gaps, proportion):
    """A plan late in ``learn``, for exact slopes. The return's is along the first axis."""
    gradients = np.vstack([np.eye(len(gaps) + 1)[0], cost_slopes])
    slopes, basis = gradients @ gradients.T, np.linalg.inv(gradients).T
    directions = Directions(th.tensor(gradients), np.ones(len(slopes)), slopes, np.zeros_like(slopes), basis)
    ones = np.ones(len(gaps))
    measurement = Measurement(200 * ones, 0 * ones, 10 * ones, complete=ones > 0, credit=0 * ones)
    tracker = CostTracker(len(gaps))
    tracker.observe(measurement)
    use = replace(CPO("MlpPolicy", Scripted(), 1).safeguards, margin=False, proportion=True)
    share = SignalShare(len(slopes))
    return plan_step(directions, measurement, 200 - np.array(gaps), ones < 0, 1, 0.9, tracker, share, proportion, use)


@pytest.mark.parametrize(("gap", "proportion"), [(-100, 0.5), (-100, 3), (0.1, 0.2), (0.1, 0.9), (100, 0.2)])
def test_the_gradient_sizes_the_reward_part_of_a_step_and_not_the_cost_part(gap, proportion):
    usual, sized = (plan_for([[0, 1]], [gap], share).solution.step for share in (1, proportion))
    np.testing.assert_allclose(sized, usual * [proportion, 1], atol=1e-6)


def test_a_small_gradient_leaves_room_for_two_costs_that_nearly_conflict():
    usual, small = (plan_for([[0, 1, 0], [0, -0.8, 0.6]], [0.1, 0.1], share) for share in (1, 0.2))
    assert (usual.changes < -0.05).all()
    np.testing.assert_allclose(small.changes, usual.changes, rtol=1e-4)


@pytest.mark.parametrize("gap", [-100, -np.inf])
def test_a_far_limit_does_not_bind_a_longer_step(gap):
    plan = plan_for([[0.8, 0.6]], [gap], 3)
    np.testing.assert_allclose(plan.solution.step, [np.sqrt(2 * plan.max_kl), 0], atol=1e-6)
