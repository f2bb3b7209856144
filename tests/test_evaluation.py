import json
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib import ARS, MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_cpo import CPO, Constraint, CostWrapper, evaluate_constraints, rank_report
from sb3_cpo.intervals import cost_interval, student_interval
from sb3_cpo.report import pool, summarize, within_limits
from tests.helpers import ACTION_SPACES, Scripted

KINDS = ["episode", "discounted", "average", "probability"]


def test_each_kind_with_its_standard_error():
    # Episodes of two steps cost (0, 0), (0, 4), (0, 0), (0, 4).
    env = Scripted(lambda env, action: dict.fromkeys(KINDS, 4.0 * (env.steps % 4 == 0)), length=2)
    model = CPO("MlpPolicy", env, {kind: Constraint(1, kind) for kind in KINDS}, gamma=0.25)
    report = evaluate_constraints(model, env, n_eval_episodes=4)
    assert list(report.mean_costs.values()) == pytest.approx([2, 0.5, 1, 0.5])
    assert list(report.cost_sems.values()) == pytest.approx(np.array([2, 0.5, 1, 0.5]) / 3**0.5)
    assert (report.n_episodes, report.n_steps, report.feasible) == (4, 8, False)
    assert "episode: 2 +/- 1.2, OVER the episode limit of 1" in str(report)
    model.cost_limit["episode"] = 2
    assert evaluate_constraints(model, env, n_eval_episodes=4).feasible


def test_short_episodes_are_not_favoured():
    env = DummyVecEnv([lambda n=n: Scripted(lambda env, action: {"cost": 1}, length=n) for n in (1, 9)])
    assert evaluate_constraints(CPO("MlpPolicy", env, 1), env, n_eval_episodes=6).mean_costs == {"cost": 5}


def test_return_is_that_of_evaluate_policy_and_not_normalised():
    def env():
        return VecNormalize(make_vec_env("sb3_cpo/PointCircle-v0", 2, seed=3))

    model = CPO("MlpPolicy", env(), n_steps=128, seed=0).learn(256)
    report = evaluate_constraints(model, env(), n_eval_episodes=5, deterministic=True)
    mean, std = evaluate_policy(model, env(), n_eval_episodes=5)
    assert (report.mean_reward, report.reward_sem) == pytest.approx((mean, std / 2), rel=1e-4)


def test_actions_are_sampled_by_default():
    model = CPO("MlpPolicy", Scripted(), 1, seed=0)
    assert evaluate_constraints(model, Scripted()).mean_costs["cost"] > 1
    assert evaluate_constraints(model, Scripted(), deterministic=True).mean_costs["cost"] == 0


def test_episodes_that_never_end(monkeypatch):
    monkeypatch.setattr("sb3_cpo.evaluation.ENDLESS", 300)
    monkeypatch.setattr("sb3_cpo.evaluation.AVERAGE_PATIENCE", 200)
    env = Scripted(lambda env, action: {"cost": env.age % 4 == 0}, length=None)
    model = CPO("MlpPolicy", env, Constraint(0.3, "average"))
    for n_eval_steps, n_steps in [(40, 40), (None, 200)]:
        report = evaluate_constraints(model, env, n_eval_steps=n_eval_steps)
        assert (report.mean_costs, report.n_episodes, report.n_steps) == ({"cost": 0.25}, 0, n_steps)

    model.cost_limit = Constraint(25)
    with pytest.raises(ValueError, match=r"No episode has ended.*kind='average'"):
        evaluate_constraints(model, env)
    with pytest.raises(ValueError, match="need whole episodes"):
        evaluate_constraints(model, env, n_eval_steps=40)


def test_evaluating_leaves_the_noise_of_gsde_alone():
    model = CPO("MlpPolicy", make_vec_env(Scripted, 3), 1, use_sde=True, n_steps=8).learn(1)
    noise = model.policy.action_dist.exploration_matrices
    evaluate_constraints(model, Scripted(), n_eval_episodes=2)
    assert model.policy.action_dist.exploration_matrices is noise


def test_the_return_is_monitors_under_a_reward_wrapper():
    def evaluate(wrap):
        model = CPO("MlpPolicy", Scripted(), 1, seed=0)
        return evaluate_constraints(model, wrap(Monitor(Scripted())), 4).mean_reward

    scaled = evaluate(lambda env: gym.wrappers.TransformReward(env, lambda reward: reward / 100))
    assert scaled == pytest.approx(evaluate(lambda env: env), rel=0.1)


def test_evaluating_on_the_training_environment_keeps_the_accounts_right():
    model = CPO("MlpPolicy", Scripted(lambda env, action: {"cost": 1}), 1, n_steps=12).learn(12)
    evaluate_constraints(model, model.get_env(), 1)
    model.learn(12, reset_num_timesteps=False)
    assert model.ledger.totals[model.ledger.dones].tolist() == [[8]]


def action_as_cost(env, action):
    return {"cost": float(np.sum(action))}


TINY_BUFFER = {"buffer_size": 10}


@pytest.mark.parametrize(
    "algorithm, policy, actions, options",
    [
        (PPO, "MlpPolicy", "multi_discrete", {}),
        (SAC, "MlpPolicy", "box", TINY_BUFFER),
        (TD3, "MlpPolicy", "box", TINY_BUFFER),
        (DQN, "MlpPolicy", "discrete", TINY_BUFFER),
        (ARS, "MlpPolicy", "box", {"zero_policy": False}),
        (RecurrentPPO, "MlpLstmPolicy", "box", {"policy_kwargs": {"lstm_hidden_size": 8}}),
    ],
)
def test_any_algorithm_plays_as_in_evaluate_policy(algorithm, policy, actions, options):
    def env():
        return make_vec_env(lambda: Scripted(action_as_cost, actions=ACTION_SPACES[actions], length=3), 2, seed=1)

    model = algorithm(policy, env(), seed=0, **options)
    report = evaluate_constraints(model, env(), 5, deterministic=True, cost_limit=1)
    rewards, lengths = evaluate_policy(model, env(), 5, return_episode_rewards=True)
    assert report.episode_lengths.tolist() == lengths
    assert report.episode_rewards == pytest.approx(rewards, abs=2e-6)
    assert report.episode_costs["cost"] == pytest.approx(rewards, abs=2e-6)
    assert evaluate_constraints(model, env(), 5, cost_limit=1).n_steps == 15


def test_sampled_actions_follow_the_policy_past_one_draw_of_noise(monkeypatch):
    monkeypatch.setattr("sb3_cpo.evaluation.NOISE_STEPS", 7)
    env = Scripted(action_as_cost, actions=ACTION_SPACES["discrete"], length=1)
    model = PPO("MlpPolicy", env, seed=0)
    model.policy.action_net.bias.data = th.tensor([0.7, 0.1, 0.1, 0.1]).log()
    assert evaluate_constraints(model, env, 600, cost_limit=0).shares_over_limit["cost"] == pytest.approx(0.3, abs=0.06)


def test_an_overridden_predict_and_action_masks_are_used():
    class Shielded(PPO):
        def predict(self, observation, *args, **kwargs):
            return np.full(len(observation), 2), None

    env = Scripted(action_as_cost, actions=ACTION_SPACES["discrete"])
    env.action_masks = lambda: np.arange(4) == 2
    for algorithm in (Shielded, MaskablePPO):
        assert evaluate_constraints(algorithm("MlpPolicy", env), env, 3, cost_limit=1).mean_costs == {"cost": 16}


def test_which_limit_applies():
    declared, model = Scripted(metadata={"cost_limit": 7}), PPO("MlpPolicy", Scripted())

    def limits(model, env, **options):
        return evaluate_constraints(model, env, 1, **options).constraints

    assert limits(model, declared) == {"cost": Constraint(7)}
    assert limits(model, declared, cost_limit=0) == {"cost": Constraint(0)}
    with pytest.warns(UserWarning, match="limit of 0"):
        assert limits(model, Scripted()) == {"cost": Constraint(0)}
    with pytest.raises(ValueError, match=r"CostWrapper makes the costs \['heat'\]"):
        limits(model, CostWrapper(Scripted(), cost={"heat": "cost"}), cost_limit=1)

    model = CPO("MlpPolicy", Scripted(), Constraint(0.5, "average"))
    assert limits(model, declared) == {"cost": Constraint(0.5, "average")}
    assert limits(model, declared, cost_limit=0.1) == {"cost": Constraint(0.1, "average")}
    assert model.constraints == {"cost": Constraint(0.5, "average")}


@pytest.mark.parametrize("count", [0, 2.5, math.inf, math.nan, "5"])
def test_a_bad_number_of_episodes(count):
    with pytest.raises(ValueError, match="n_eval_episodes must be at least 1"):
        evaluate_constraints(None, Scripted(), count)


def test_sacs_noise_is_left_alone_and_drawn_anew_for_each_episode():
    model = SAC("MlpPolicy", Scripted(), use_sde=True, train_freq=(1, "episode"), **TINY_BUFFER)
    noise = model.actor.action_dist.exploration_mat
    env = Scripted(action_as_cost, observations=gym.spaces.Box(1 - 1e-6, 1, (5,)), length=2)
    model.observation_space = env.observation_space
    assert evaluate_constraints(model, env, 10, cost_limit=1).episode_costs["cost"].std() > 0.01
    assert model.actor.action_dist.exploration_mat is noise


def test_the_models_vec_normalize_applies_and_does_not_move():
    def env():
        return make_vec_env(Scripted, seed=1)

    normalizer = VecNormalize(env())
    normalizer.obs_rms.mean += 5
    model = PPO("MlpPolicy", normalizer, seed=1)
    own, bare = (evaluate_constraints(model, env, 3, True, cost_limit=1) for env in (normalizer, env()))
    assert bare.episode_rewards == pytest.approx(own.episode_rewards)
    assert normalizer.training and (normalizer.obs_rms.mean == 5).all()


def report_of(reward=0.0, **costs):
    """A report from ``key=(each episode's cost, limit)``."""
    arrays = {key: np.array(values, dtype=float) for key, (values, _) in costs.items()}
    limits = {key: limit if isinstance(limit, Constraint) else Constraint(limit) for key, (_, limit) in costs.items()}
    size = len(next(iter(arrays.values())))
    return summarize(np.full(size, reward), np.ones(size, dtype=int), arrays, np.array([]), limits)


@pytest.mark.parametrize("hits, size", [(0, 1), (0, 50), (1, 5), (3, 200), (7, 7)])
def test_a_probability_has_the_exact_interval(hits, size):
    report = report_of(crash=(np.arange(size) < hits, Constraint(0.1, "probability")))
    assert report.cost_intervals["crash"] == pytest.approx(tuple(stats.binomtest(hits, size).proportion_ci()))


@pytest.mark.parametrize(
    "size, distribution, least",
    [
        (3, stats.norm(10, 1), 0.94),
        (5, stats.norm(-10, 3), 0.94),
        (5, stats.expon(), 0.91),
        (20, stats.expon(), 0.94),
        (50, stats.nbinom(0.3, 0.01), 0.94),
        (50, stats.lognorm(1.5), 0.91),
        (50, stats.bernoulli(0.06), 0.94),
    ],
)
def test_intervals_cover_the_true_mean(size, distribution, least):
    samples = distribution.rvs((1000, size), random_state=0).astype(float)
    lows, highs = np.array([cost_interval(row) for row in samples if row.any()]).T
    assert np.mean((lows <= distribution.mean()) & (distribution.mean() <= highs)) >= least


def test_many_episodes_give_students_interval():
    samples = stats.expon().rvs(5000, random_state=0)
    expected = stats.t.interval(0.95, 4999, samples.mean(), stats.sem(samples))
    assert student_interval(samples) == pytest.approx(expected)
    assert np.ptp(cost_interval(samples)) == pytest.approx(np.ptp(expected), rel=0.1)


def test_equal_episodes_have_no_error():
    assert "a: 0.1 +/- 0, within" in str(report_of(a=([0.1] * 100, 1)))


def test_verdicts_and_tails():
    costs = np.arange(1, 21)
    report = report_of(a=(costs, 18), b=(costs, 11), c=(costs, 2), free=(costs, math.inf))
    assert report.verdicts == {"a": "within", "b": "across", "c": "over", "free": "within"}
    assert report.shares_over_limit == {"a": 0.1, "b": 0.45, "c": 0.9, "free": 0}
    assert report.worst_tenth_costs["a"] == 19.5
    assert "45.0% of episodes were over the limit; the worst tenth of episodes cost 19.5" in str(report)
    assert pool(report_of(a=(costs[:5], 18)), report_of(a=(costs[5:], 18))) == report_of(a=(costs, 18))
    assert report_of(a=([0.1] * 3, 0.1)).feasible


@pytest.mark.parametrize("limit", [0.001, 25])
def test_no_cost_in_a_few_episodes_proves_nothing(limit):
    assert [report_of(a=([0] * size, limit)).verdicts["a"] for size in (5, 50)] == ["across", "within"]


def test_to_dict_is_strict_json():
    figures = json.loads(json.dumps(report_of(2.0, a=([3], 5), b=([0], math.inf)).to_dict(), allow_nan=False))
    assert list(figures.items())[:3] == [("mean_reward", 2), ("mean_costs", {"a": 3, "b": 0}), ("feasible", True)]
    assert (figures["reward_sem"], figures["cost_intervals"]["a"][1]) == (None, None)
    assert figures["constraints"]["b"] == {"limit": None, "kind": "episode", "default": None}


def test_ranking():
    worst_to_best = [
        report_of(90, a=([30] * 20, 10)),
        report_of(10, a=([11] * 20, 10)),
        report_of(80, a=([0, 19] * 10, 10)),
        report_of(70, a=([0, 17] * 10, 10)),
        report_of(1, a=([0] * 20, 10)),
        report_of(2, a=([8, 9] * 10, 10)),
    ]
    assert sorted(worst_to_best[3:] + worst_to_best[2::-1], key=rank_report) == worst_to_best
    assert [within_limits(report) for report in worst_to_best] == [False] * 4 + [True] * 2
    assert within_limits(report_of(a=([0] * 5, 0), b=([0] * 5, Constraint(0, "probability"))))
    assert not within_limits(report_of(a=([0] * 5, Constraint(0.05, "probability"))))


@pytest.mark.parametrize("limit", [0, 1])
def test_no_unit_affects_the_ranking(limit):
    costs = np.random.default_rng(0).exponential(2, (30, 2, 4))

    def order(unit):
        ranks = [rank_report(report_of(a=(unit * a, unit * limit), b=(b, 1))) for a, b in costs]
        return sorted(range(len(ranks)), key=ranks.__getitem__)

    assert order(1e-3) == order(1) == order(1e3) != sorted(order(1))
