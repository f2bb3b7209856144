import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_cpo import CPO, Constraint, evaluate_constraints
from tests.helpers import Scripted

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

    model = CPO("MlpPolicy", env(), n_steps=128, seed=0).learn(1024)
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
