"""The ceiling that lowers the action noise over a call to ``learn``, and the floor that keeps it up early on."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO

from sb3_cpo import CPO
from sb3_cpo.safeguards import Evidence
from sb3_cpo.trust_region.cross_fit import SignalShare
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from tests.helpers import Hooks, Scripted, logged


class PaysForNoise(gym.Wrapper):
    """The gradient raises the noise here, so only the ceiling can lower it."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(np.square(action).sum()), *rest


def make_model(sign=1, **options):
    options = {"n_steps": 32, "n_critic_updates": 1, "policy_kwargs": {"net_arch": [], "log_std_init": -2}, **options}
    env = gym.wrappers.TransformReward(PaysForNoise(Scripted()), lambda reward: sign * reward)
    return CPO("MlpPolicy", env, 99, seed=0, **options)


def noise_changes(model, n_updates):
    """What each update adds to ``log_std`` beyond its trust-region step."""
    changes, steer = [], model._steer_noise

    def watch(*args):
        before = model.policy.log_std.detach().clone()
        steer(*args)
        changes.append((model.policy.log_std.detach() - before).numpy())

    model._steer_noise = watch
    model.learn(n_updates * 32)
    return np.array(changes)


def test_the_noise_fades_only_after_the_first_quarter():
    changes = noise_changes(make_model(), 20)
    assert len(changes) == 20
    assert (changes[:6] >= 0).all()
    assert changes[6:].min(axis=1).max() < 0


def test_a_long_run_ends_at_the_documented_depth(monkeypatch):
    monkeypatch.setattr(CPO, "_search", lambda *args: True)
    model = make_model(n_steps=16).learn(400 * 16)
    np.testing.assert_allclose(model.policy.log_std.detach(), -2 - 2.3, atol=0.01)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_loop_of_short_runs_keeps_its_noise(is_pretrained, monkeypatch):
    monkeypatch.setattr(CPO, "_search", lambda *args: True)
    model = CPO.from_pretrained(PPO("MlpPolicy", Scripted()), Scripted(), n_steps=32) if is_pretrained else make_model()
    for _ in range(20):
        model.learn(3 * 32, reset_num_timesteps=False)
    np.testing.assert_allclose(model.policy.log_std.detach(), 0 if is_pretrained else -2, atol=0.02)


@pytest.mark.parametrize("use_sde", [False, True])
@pytest.mark.parametrize("sign", [1, -1], ids=["noise pays", "noise loses"])
def test_the_noise_and_the_step_together_stay_within_target_kl(sign, use_sde, monkeypatch):
    monkeypatch.setattr(SignalShare, "leading", 0.0)
    model, before, kls = make_model(sign, use_sde=use_sde), [], []

    def measure(_):
        if before:
            observations, distribution = before.pop()
            kls.append(mean_kl(distribution, frozen_distribution(model.policy, observations)).item())

    def remember(_):
        observations = model.rollout_buffer.flat_observations()
        before.append((observations.clone(), frozen_distribution(model.policy, observations)))

    model.learn(20 * 32, Hooks(rollout_start=measure, rollout_end=remember))
    assert 0 < max(kls[1:]) <= model.target_kl


@pytest.mark.parametrize(
    ("n_actions", "evidence", "limit", "fall", "left"),
    [
        pytest.param(3, (1, 0), 99, 0.01, 0, id="a small fall"),
        pytest.param(3, (1, 0), 99, 0.1, 0.08, id="a large fall"),
        pytest.param(3, (1, 0), 99, -0.01, -0.01, id="a rise"),
        pytest.param(3, (1, 1), 99, 0.01, 0.01, id="a clear rollout"),
        pytest.param(3, (0.5, 1), 99, 0.1, 0.09, id="a poorly measured cost"),
        pytest.param(3, (1, 0), 7, 0.01, 0.01, id="over the limit"),
        pytest.param(4, (1, 0), 99, 0.01, 0.01, id="many actions"),
    ],
)
def test_how_much_of_an_early_fall_in_the_noise_is_left(n_actions, evidence, limit, fall, left, monkeypatch):
    def lower_the_noise(model, *args):
        model.policy.log_std.data -= fall
        return True

    reliability, contrast = evidence
    monkeypatch.setattr(CPO, "_search", lower_the_noise)
    monkeypatch.setattr(CPO, "_evidence", Evidence(np.array([reliability]), contrast, np.array([reliability == 1])))
    env = Scripted(lambda env, action: {"cost": 1.0}, actions=gym.spaces.Box(-1, 1, (n_actions,)))
    model = CPO("MlpPolicy", env, limit, n_steps=32, seed=0).learn(32)
    np.testing.assert_allclose(model.policy.log_std.detach(), model.policy.log_std_init - left, atol=1e-6)


@pytest.mark.parametrize(
    ("n_actions", "use_sde", "std"), [(1, False, 0.819), (3, False, 0.819), (4, False, 0.5), (1, True, 0.135)]
)
def test_the_first_noise(n_actions, use_sde, std):
    model = CPO("MlpPolicy", Scripted(actions=gym.spaces.Box(-1, 1, (n_actions,))), 1, use_sde=use_sde)
    np.testing.assert_allclose(model.policy.log_std.detach().exp(), std, atol=1e-3)


def test_the_floor_never_raises_noise_that_was_already_under_it(monkeypatch):
    monkeypatch.setattr(CPO, "_search", lambda *args: True)
    monkeypatch.setattr(SignalShare, "leading", 0.0)
    model = make_model()
    model.policy.log_std.data -= 1
    assert (model.learn(3 * 32).policy.log_std == -3).all()


@pytest.mark.parametrize("case", ["plain", "frozen"])
def test_the_plain_update_and_frozen_noise_do_not_fade(case):
    model = make_model(hold_limit=case != "plain")
    model.policy.log_std.requires_grad_(case != "frozen")
    assert not noise_changes(model, 12).any()
    assert logged(model)["train/is_line_search_success"]
