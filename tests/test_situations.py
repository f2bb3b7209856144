"""Awkward tasks whose right outcome is known exactly."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

from sb3_cpo import CPO, Constraint, evaluate_constraints
from tests.helpers import Gamble, Hooks, Scripted, flat, logged

LINEAR = {"n_steps": 64, "gamma": 0.8, "policy_kwargs": {"net_arch": []}, "seed": 0}


class Switches(gym.Env):
    """Three switches and no state. ``rule(action, age)`` gives the reward, the info and whether the episode ends."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiBinary(3)

    def __init__(self, rule, length=10):
        self.rule, self.length = rule, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return 0, {}

    def step(self, action):
        self.age += 1
        reward, info, *ends = self.rule(action.tolist(), self)
        return 0, reward, any(ends), self.age == self.length, info


def train(rule, cost_limit, steps=50_000, length=10, **options):
    """The model, and how often each switch is on at the end."""
    env = make_vec_env(lambda: Switches(rule, length), 16)
    model = CPO("MlpPolicy", env, cost_limit, **{**LINEAR, **options}).learn(steps)
    return model, model.policy.get_distribution(th.zeros(1)).distribution.probs[0].tolist()


@pytest.mark.parametrize("length", [1, 10])
def test_episodes_of_one_step_and_time_limits_reach_the_optimum(length):
    _, (first, second, _) = train(lambda a, env: (2 * a[0] + a[1], {"cost": a[0] + a[1]}), 1.4 * length, length=length)
    assert 2 * first + second > 0.95 * 2.4 and first + second <= 1.41


def test_a_limit_of_zero_still_lets_reward_be_learnt():
    _, (costly, free, _) = train(lambda a, env: (a[0] + a[1], {"cost": a[0]}), 0)
    assert costly < 0.01 and free > 0.97


def test_a_constant_cost_is_reported_and_leaves_the_reward_to_be_learnt():
    with pytest.warns(UserWarning, match=r"over the limit on 'cost': the cost is 7, which is 2 over its limit of 5"):
        model, (first, _, _) = train(lambda a, env: (a[0], {"cost": 0.7}), 5, 20_000)
    assert first > 0.95
    assert logged(model)["train/multiplier"] == 0


@pytest.mark.parametrize("kind", ["episode", "discounted", "average", "probability"])
def test_constant_signals_make_no_step(kind):
    env = gym.wrappers.TransformReward(Scripted(lambda env, action: {"cost": 0.1}), lambda reward: 0.3)
    model = CPO("MlpPolicy", env, Constraint(0.01, kind), n_steps=50, seed=0)
    before = flat(model.policy.action_net)
    with pytest.warns(UserWarning, match="over the limit"):
        assert th.equal(flat(model.learn(300).policy.action_net), before)


def test_a_constant_reward_leaves_the_cost_to_be_lowered():
    _, (first, _, _) = train(lambda a, env: (1.0, {"cost": a[0]}), 2, 20_000)
    assert first < 0.2


def test_an_intrinsic_reward_is_learnt_where_the_reward_is_constant():
    def add_bonus(callback):
        buffer = callback.model.rollout_buffer
        buffer.advantages += buffer.actions[..., 1]

    model = CPO("MlpPolicy", make_vec_env(lambda: Switches(lambda a, env: (-1, {"cost": 0})), 4), 1, **LINEAR)
    assert model.learn(5_000, Hooks(rollout_end=add_bonus)).rollout_buffer.actions[..., 1].mean() > 0.8


def test_the_limit_holds_as_episodes_grow():
    def rule(a, env):  # The second switch keeps the episode going.
        return 1 + a[0], {"cost": a[0]}, not a[1] and env.np_random.random() < 0.2

    costs = []
    model = CPO("MlpPolicy", make_vec_env(lambda: Switches(rule, 50), 16), 8, **{**LINEAR, "gamma": 0.98})
    model.learn(80_000, Hooks(rollout_end=lambda _: costs.append(model.recent_costs["cost"])))
    report = evaluate_constraints(model, make_vec_env(lambda: Switches(rule, 50), 16), 400)
    assert report.episode_lengths.mean() > 40 and 6 < report.mean_costs["cost"] < 8.3
    assert np.maximum(np.array(costs) - 8, 0).mean() < 0.2


def test_a_limit_that_cannot_be_met_ends_at_the_least_violation():
    with pytest.warns(UserWarning, match=r"'cost': the cost is 5\.?\d*, which is 3\.?\d* over its limit of 2"):
        _, (first, *_) = train(lambda a, env: (a[0] + a[1], {"cost": 0.5 + a[0]}), 2)
    assert first < 0.02


def test_limits_in_conflict_hold_up_neither_another_limit_nor_the_reward():
    def rule(a, env):
        return a[1] + a[2], {"on": a[0], "off": 1 - a[0], "other": a[1]}

    with pytest.warns(UserWarning, match="over the limit") as warned:
        _, (first, second, third) = train(rule, {"on": 3, "off": 3, "other": 2})
    assert 0.28 < first < 0.72 and second < 0.22 and third > 0.9
    assert not any("'other'" in str(warning.message) for warning in warned)


def test_no_warning_within_the_limit(recwarn):
    CPO("MlpPolicy", make_vec_env(Gamble, 16), 3, **LINEAR).learn(30_000)
    assert not recwarn.list


def test_no_warning_for_rounding(recwarn):
    CPO("MlpPolicy", Scripted(lambda env, action: {"cost": np.float32(0.1)}), 0.8, n_steps=16).learn(32)
    assert not recwarn.list


def test_evaluating_on_the_training_environment_is_refused_within_a_rollout_and_resets_after_one():
    model = CPO("MlpPolicy", Scripted(lambda env, action: {"cost": 1}), 99, n_steps=20)

    def evaluate(_):
        evaluate_constraints(model, model.env, 2)

    with pytest.raises(ValueError, match="in the middle of a rollout"):
        model.learn(20, Hooks(step=evaluate))
    assert model.learn(100, Hooks(rollout_end=evaluate)).recent_costs == {"cost": 8}


class Wild(gym.Env):
    """Finite but unkind numbers: any scale, heavy tails, repeated features and constant ones."""

    observation_space = spaces.Box(-np.inf, np.inf, (6,))

    def __init__(self, seed, actions):
        self.rng, self.action_space = np.random.default_rng(seed), actions
        self.scales = 10.0 ** self.rng.integers(-8, 9, 9) * (self.rng.random(9) > 0.2)
        self.shifts = self.scales * self.rng.choice([0, 1, 1000], 9)

    def draw(self):
        numbers = self.shifts + self.scales * self.rng.standard_t(1.5, 9) * (self.rng.random(9) < 0.7)
        return np.float32([*numbers[:5], numbers[0]]), numbers[6:]

    def reset(self, *, seed=None, options=None):
        return self.draw()[0], {}

    def step(self, action):
        obs, (reward, *costs) = self.draw()
        return obs, reward, self.rng.random() < 0.1, self.rng.random() < 0.05, dict(zip("ab", costs, strict=True))


@pytest.mark.filterwarnings("ignore:Training ended")
@pytest.mark.parametrize("seed", range(24))
def test_any_finite_batch_leaves_finite_parameters_within_the_kl_bound(seed):
    env = Wild(seed, [spaces.Box(-1, 1, (2,)), spaces.Discrete(3)][seed % 2])
    limits = {"a": env.scales[7], "b": Constraint(0, ["average", "discounted", "probability"][seed % 3])}
    options = {"activation_fn": [nn.Tanh, nn.ReLU, nn.ELU, nn.Tanh][seed // 2 % 4], "net_arch": [16]}
    model = CPO("MlpPolicy", env, limits, n_steps=[2, 16, 128][seed // 8], policy_kwargs=options, seed=seed)
    for _ in range(5):
        model.learn(1, reset_num_timesteps=False)
        assert flat(model.policy).isfinite().all() and flat(model.cost_critic).isfinite().all()
        assert logged(model)["train/kl_divergence_loss"] <= model.target_kl


@pytest.mark.filterwarnings("ignore:Training ended")
@pytest.mark.parametrize("seed", range(4))
def test_the_step_depends_on_neither_the_order_nor_the_units_of_the_limits(seed):
    def step(keys, units):
        def info(env, action):
            return {key: units[key] * float(action[index] > 0.2) for index, key in enumerate("abc")}

        limits = {key: units[key] * {"a": 2, "b": 3.2, "c": 6}[key] for key in keys}
        model = CPO("MlpPolicy", Scripted(info), limits, n_steps=256, seed=seed)
        before = flat(model.policy.action_net)
        return flat(model.learn(768).policy.action_net) - before

    plain, changed = step("abc", dict.fromkeys("abc", 1)), step("cab", {"a": 1e6, "b": 1e-6, "c": 3})
    assert (plain - changed).norm() < 0.01 * plain.norm()
