"""Starting from a model that was trained without limits."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_cpo import CPO
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, Scripted, flat
from tests.test_sb3 import OWN_EXTRACTOR, OwnPolicy

SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}
SOURCES = {
    "ppo": (PPO, "MlpPolicy", {}, {"policy_kwargs": {"net_arch": {"pi": [7], "vf": [5, 3]}, "activation_fn": nn.ELU}}),
    "trpo": (TRPO, "MlpPolicy", {"actions": ACTION_SPACES["discrete"]}, {"gamma": 0.9}),
    # These inputs saturate the first layer, so it keeps the weights that the seed gave it.
    "a2c": (A2C, "MlpPolicy", {"observations": spaces.Box(1000, 1001, (5,))}, {}),
    "gsde": (PPO, "MlpPolicy", {}, {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": {"squash_output": True}}),
    "shared cnn": (PPO, "CnnPolicy", {"observations": IMAGE}, {"policy_kwargs": SMALL_CNN}),
    "dict": (PPO, "MultiInputPolicy", {"observations": spaces.Dict(a=spaces.Discrete(3), b=VECTOR)}, {}),
    "own policy": (PPO, OwnPolicy, {}, {"policy_kwargs": OWN_EXTRACTOR}),
    "other costs": (CPO, "MlpPolicy", {}, {"cost_limit": {"cost": {"limit": 1, "kind": "average"}}}),
}

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")


def zipped(model):
    model.save(file := io.BytesIO())
    return file


def trained(env, **options):
    return PPO("MlpPolicy", env, n_steps=16, n_epochs=1, seed=0, **options).learn(16)


@pytest.mark.parametrize("name", SOURCES)
def test_the_actor_and_critic_come_along_and_move_only_within_the_trust_region(name):
    algorithm, policy, env_kwargs, options = SOURCES[name]
    source = algorithm(policy, Scripted(**env_kwargs), n_steps=16, seed=0, **options).learn(16)
    source.policy.set_training_mode(False)
    weights = flat(source.policy)
    obs, _ = source.policy.obs_to_tensor(source.env.reset())

    def outputs(model):
        """Sampled actions, values and log-probabilities."""
        model.policy.set_training_mode(False)
        th.manual_seed(0)
        if model.use_sde:
            model.policy.reset_noise()
        return model.policy(obs)

    for given in (source, zipped(source)):
        model = CPO.from_pretrained(given, Scripted(**env_kwargs), cost_limit=1, n_steps=32, cg_max_steps=3, seed=0)
        th.testing.assert_close(outputs(model), outputs(source), rtol=0, atol=0)
        assert (model.gamma, model.sde_sample_freq, model.cost_limit) == (source.gamma, source.sde_sample_freq, 1)

    seen = model.learn(32).rollout_buffer.flat_observations()
    kl = mean_kl(frozen_distribution(source.policy, seen), frozen_distribution(model.policy, seen))
    assert 0 < kl <= model.target_kl * 1.01
    assert th.equal(flat(source.policy), weights)
    th.testing.assert_close(outputs(CPO.load(zipped(model))), outputs(model), rtol=0, atol=0)


def test_a_policy_that_balances_the_pole_keeps_doing_so():
    source = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []}, seed=0)
    controller = th.tensor([1.0, 3.0, 60.0, 12.0])
    source.policy.action_net.weight.data = th.stack([-controller, controller])
    limit = {"cost": {"limit": 1, "default": 0}}
    model = CPO.from_pretrained(source, gym.make("CartPole-v1", max_episode_steps=200), limit, n_steps=400, seed=0)
    assert [episode["l"] for episode in model.learn(2000).ep_info_buffer] == [200] * 10


@pytest.mark.parametrize("way", ["from_pretrained", "load_state_dict"])
def test_a_feature_that_starts_quietly_keeps_its_pretrained_weights(way):
    def make_env(size):
        env = gym.ObservationWrapper(Scripted())
        env.observation = lambda obs: obs * np.float32([size, 1, 1, 1, 1])
        return env

    source = PPO("MlpPolicy", Scripted(), seed=1)
    nn.init.normal_(source.policy.action_net.weight, std=0.3)
    if way == "from_pretrained":
        model = CPO.from_pretrained(source, make_env(0.02), 99, n_steps=64, target_kl=1e-6, seed=0)
    else:
        model = CPO("MlpPolicy", make_env(0.02), 99, n_steps=64, target_kl=1e-6, seed=0)
        model.policy.load_state_dict(source.policy.state_dict())
    model = CPO.load(zipped(model.learn(64)), make_env(1)).learn(64)
    seen = model.rollout_buffer.flat_observations()
    assert mean_kl(frozen_distribution(source.policy, seen), frozen_distribution(model.policy, seen)) < 1e-3


def test_vec_normalize_is_never_lost_or_added(tmp_path):
    source = trained(VecNormalize(make_vec_env(Scripted)))
    obs = source.env.reset()
    source.get_vec_normalize_env().save(tmp_path / "statistics.pkl")
    for given in (source, zipped(source), PPO.load(zipped(source))):
        for env in (Scripted(), VecNormalize(make_vec_env(Scripted))):
            with pytest.raises(ValueError, match=r"trained under VecNormalize.*VecNormalize\.load"):
                CPO.from_pretrained(given, env, 1)
        env = VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env(Scripted))
        model = CPO.from_pretrained(given, env, 1)
        np.testing.assert_allclose(*(m.predict(obs, deterministic=True)[0] for m in (model, source)), rtol=1e-5)
        assert th.equal(flat(model.policy.value_net), flat(source.policy.value_net))
    with pytest.raises(ValueError, match="trained on raw observations"):
        CPO.from_pretrained(zipped(trained(Scripted())), env, 1)


def test_the_critic_follows_the_units_of_the_rewards():
    source = trained(normalizer := VecNormalize(make_vec_env(Scripted), norm_obs=False))
    obs = th.as_tensor(source.env.reset())
    values = CPO.from_pretrained(source, Scripted(), 1).policy.predict_values(obs).item()
    assert values == pytest.approx(normalizer.unnormalize_reward(source.policy.predict_values(obs).item()), rel=1e-5)


def test_a_path_and_other_settings(tmp_path):
    trained(Scripted(), learning_rate=lambda progress: 1e-3 * progress).save(tmp_path / "ppo")
    options = {"gamma": 0.5, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    model = CPO.from_pretrained(str(tmp_path / "ppo"), Scripted(metadata={"cost_limit": 7}), **options)
    assert (model.gamma, model.cost_limit, type(model.policy.optimizer)) == (0.5, 7, th.optim.SGD)


def test_what_cannot_be_started_from():
    source = trained(Scripted())
    for options in ({"policy_kwargs": {"activation_fn": nn.ReLU}}, {"use_sde": True}):
        with pytest.raises(ValueError, match="would change the pretrained policy"):
            CPO.from_pretrained(source, Scripted(), 1, **options)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        CPO.from_pretrained(source, "Pendulum-v1", 1)
    with pytest.raises(TypeError, match="a model or the path of its zip"):
        CPO.from_pretrained(source.policy, Scripted(), 1)
    for other in (DQN("MlpPolicy", "CartPole-v1", buffer_size=1), RecurrentPPO("MlpLstmPolicy", "CartPole-v1")):
        with pytest.raises(ValueError, match=f"not recurrent.*{type(other.policy).__name__}"):
            CPO.from_pretrained(zipped(other), "CartPole-v1", 1)
