"""CPO in the place of SB3's on-policy algorithms."""

import csv
import io
import json
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecCheckNan, VecFrameStack, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from sb3_cpo import CPO, Constraint, CostWrapper, SumCosts, evaluate_constraints
from sb3_cpo.policies import MlpPolicy
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, Hooks, Scripted, flat, logged

CIRCLE = "sb3_cpo/PointCircle-v0"


class NoisyExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.value_layers = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())
        self.unused = nn.Linear(1, 1)

    def forward(self, observations):
        return self.value_layers(observations)


class OwnPolicy(ActorCriticPolicy):
    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(th.sin(self.action_net(latent_pi)), self.log_std)


OWN_EXTRACTOR = {"features_extractor_class": NoisyExtractor}
SETUPS = {
    **{f"{name} actions": ("MlpPolicy", {"actions": space}, {}) for name, space in ACTION_SPACES.items()},
    **{f"{name} observations": ("MlpPolicy", {"observations": space}, {}) for name, space in ACTION_SPACES.items()},
    "bool observations": ("MlpPolicy", {"observations": spaces.Box(0, 1, (3,), bool)}, {}),
    "matrix actions": ("MlpPolicy", {"actions": spaces.Box(-1, 1, (2, 2))}, {}),
    "image": (
        "CnnPolicy",
        {"observations": IMAGE},
        {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}},
    ),
    "dict": ("MultiInputPolicy", {"observations": spaces.Dict(a=spaces.Discrete(3), b=VECTOR)}, {}),
    "dict with image": ("MultiInputPolicy", {"observations": spaces.Dict(a=IMAGE, b=VECTOR)}, {}),
    "gsde": ("MlpPolicy", {}, {"use_sde": True, "sde_sample_freq": 4}),
    "squashed gsde": ("MlpPolicy", {}, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    "no hidden layer": ("MlpPolicy", {}, {"policy_kwargs": {"net_arch": []}}),
    "own optimizer": ("MlpPolicy", {}, {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}),
    "own extractor": ("MlpPolicy", {}, {"policy_kwargs": OWN_EXTRACTOR}),
    "own policy, shared extractor": (OwnPolicy, {}, {"policy_kwargs": OWN_EXTRACTOR}),
    "own policy": (OwnPolicy, {}, {}),
    "sb3's policy": (ActorCriticPolicy, {}, {}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_trains_within_the_trust_region_and_survives_saving(name, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_cpo.safeguards.RESISTANCE", 0)  # It acts outside the logged KL: see test_fading.py.
    policy, env_kwargs, options = SETUPS[name]
    env = make_vec_env(Scripted, 2, seed=0, env_kwargs=env_kwargs)
    model = CPO(policy, env, 3, n_steps=32, cg_max_steps=3, seed=0, **options).learn(64)

    # Nothing but the step moves the actor: not the critics, nor the observation statistics.
    before = []
    observations = model.rollout_buffer.flat_observations
    model.learn(64, Hooks(rollout_end=lambda _: before.append(frozen_distribution(model.policy, observations()))))
    kl = mean_kl(before[0], frozen_distribution(model.policy, observations())).item()
    assert 0 < kl <= model.target_kl * 1.001
    assert kl == pytest.approx(logged(model)["train/kl_divergence_loss"], rel=1e-2)

    model.save(tmp_path / "model")
    loaded = CPO.load(tmp_path / "model", env)
    obs = env.reset()
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])
    loaded.learn(64, reset_num_timesteps=False)
    assert loaded.num_timesteps == 128
    assert evaluate_constraints(loaded, env, 3).n_episodes == 3


def test_continuing_after_load_is_the_same_as_never_stopping(tmp_path):
    def go_on(model):
        model.set_random_seed(1)
        return flat(model.learn(256).policy)

    model = CPO("MlpPolicy", CIRCLE, Constraint(0.01, "average"), n_steps=128, seed=0).learn(512)
    model.save(tmp_path / "model")
    loaded = CPO.load(tmp_path / "model", model.env)
    copied = CPO("MlpPolicy", CIRCLE, Constraint(0.01, "average"), n_steps=128, seed=5)
    copied.set_parameters(tmp_path / "model")
    assert th.equal(go_on(loaded), expected := go_on(model))
    assert th.equal(go_on(copied), expected)
    assert copied.get_parameters().keys() >= {"policy", "policy.optimizer", "cost_critic", "cost_optimizer"}


def test_load_with_other_environments_and_limits(tmp_path):
    path = tmp_path / "model.zip"
    CPO("MlpPolicy", CIRCLE, {"cost": Constraint(5, default=0)}).learn(1).save(path)
    data = json.loads(zipfile.ZipFile(path).read("data"))
    assert data["cost_limit"] == {"cost": {"limit": 5, "kind": "episode", "default": 0}}

    model = CPO.load(path, make_vec_env(CIRCLE, 8), cost_limit=2).learn(1, log_interval=None)
    assert (model.n_steps, logged(model)["rollout/cost_limit"]) == (512, 2)
    assert CPO.load(path, model.env, n_steps=4096).n_steps == 4096
    model = CPO.load(path, Scripted(observations=model.observation_space, actions=model.action_space), n_steps=16)
    model.cost_limit = {"cost": 1, "other": Constraint(1, default=0)}
    model.save(path)
    assert CPO.load(path, model.env).learn(1).rollout_buffer.costs.shape == (16, 1, 2)
    with pytest.raises(TypeError, match="must be a number"):
        CPO.load(path, cost_limit="2")


def test_the_policy_saves_alone_and_takes_raw_observations(tmp_path):
    model = CPO("MlpPolicy", CIRCLE, n_steps=256, seed=0).learn(512)
    model.policy.save(tmp_path / "policy")
    obs = model.env.reset()
    th.testing.assert_close(
        MlpPolicy.load(tmp_path / "policy").predict(obs, deterministic=True), model.predict(obs, deterministic=True)
    )


def test_pretrained_weights_keep_their_meaning():
    source, model = PPO("MlpPolicy", Scripted(), seed=1).policy, CPO("MlpPolicy", Scripted(), 3, n_steps=256, seed=0)
    nn.init.normal_(source.action_net.weight)
    model.policy.load_state_dict(source.state_dict())
    obs = model.learn(256).rollout_buffer.flat_observations()
    assert mean_kl(frozen_distribution(source, obs), frozen_distribution(model.policy, obs)) <= model.target_kl * 1.001


def test_the_same_seed_gives_the_same_parameters():
    first, second, other = (CPO("MlpPolicy", CIRCLE, n_steps=128, seed=seed).learn(384) for seed in (1, 1, 2))
    assert th.equal(flat(first.policy), flat(second.policy))
    assert not th.equal(flat(first.policy), flat(other.policy))


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_callbacks_see_what_they_see_under_ppo(actions):
    def run(algorithm, **options):
        seen = []

        def step(callback):
            local = callback.locals
            with th.no_grad():
                expected = callback.model.policy.evaluate_actions(local["obs_tensor"], th.as_tensor(local["actions"]))
            th.testing.assert_close((local["values"], local["log_probs"]), expected[:2], atol=1e-5, rtol=1e-4)
            assert local["rollout_buffer"].pos == local["n_steps"]
            names = ["obs_tensor", "actions", "clipped_actions", "values", "log_probs", "new_obs", "rewards", "dones"]
            seen.append([(type(local[n]), local[n].shape, local[n].dtype) for n in names] + [len(local["infos"])])

        env = make_vec_env(Scripted, 2, env_kwargs={"actions": ACTION_SPACES[actions]})
        algorithm("MlpPolicy", env, n_steps=8, batch_size=16, **options).learn(32, Hooks(step))
        return seen

    assert run(CPO, cost_limit=1) == run(PPO)


def test_a_callback_changes_nothing_by_watching():
    def read_buffer(callback):
        assert len(next(callback.model.rollout_buffer.get()).observations) == 128

    alone = CPO("MlpPolicy", CIRCLE, n_steps=128, seed=0).learn(256)
    watched = CPO("MlpPolicy", CIRCLE, n_steps=128, seed=0).learn(256, Hooks(rollout_end=read_buffer))
    assert th.equal(flat(alone.policy), flat(watched.policy))


def test_stopping_midway_keeps_the_accounts_right():
    model = CPO("MlpPolicy", Scripted(lambda env, action: {"cost": env.age}), 1, n_steps=16)
    before = flat(model.policy)
    model.learn(100, Hooks(lambda callback: callback.n_calls < 5))
    assert model.num_timesteps == 5
    assert th.equal(flat(model.policy), before)
    model.learn(16, reset_num_timesteps=False, log_interval=None)
    assert (logged(model)["rollout/ep_cost_mean"], logged(model)["rollout/total_cost"]) == (36, 2 * 36 + 15)


def test_vec_wrappers_callbacks_and_logs(tmp_path):
    def wrapped(**options):
        return VecNormalize(VecFrameStack(make_vec_env(CIRCLE, 2, seed=0, **options), 2))

    env = wrapped(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    model = CPO("MlpPolicy", env, n_steps=128, tensorboard_log=str(tmp_path), seed=0)
    evaluation = EvalCallback(wrapped(), n_eval_episodes=1, eval_freq=256, best_model_save_path=str(tmp_path))
    evaluation.eval_env.training = False
    model.learn(512, [evaluation, CheckpointCallback(100, str(tmp_path))], progress_bar=True)
    env.close()

    assert model.cost_limit == 10
    np.testing.assert_array_equal(evaluation.eval_env.obs_rms.mean, env.obs_rms.mean)
    assert CPO.load(tmp_path / "rl_model_400_steps").num_timesteps == 400
    tags = EventAccumulator(str(tmp_path / "CPO_1")).Reload().Tags()["scalars"]
    assert {"rollout/ep_cost_mean", "rollout/cost_limit", "train/multiplier", "train/predicted_cost"} <= set(tags)


def test_a_progress_bar_leaves_callbacks_of_every_form_as_they_are():
    model, calls = CPO("MlpPolicy", Scripted(), 99, n_steps=4), []
    hooks = Hooks(step=lambda _: calls.append("step"))
    hooks._init_callback = lambda: calls.append("init")
    for callback in (hooks, [hooks], lambda *_: calls.append("function") or True, None):
        model.learn(4, callback, progress_bar=True)
    assert calls == 2 * ["init", *4 * ["step"]] + 4 * ["function"]


def test_frozen_parts_of_the_critics_stay_as_they_are():
    model = CPO("MlpPolicy", Scripted(), 99, n_steps=32, seed=0).learn(32)
    for parts in ([model.cost_critic.layers[0]], [model.policy.mlp_extractor.value_net, model.policy.value_net]):
        frozen = nn.ModuleList(parts).requires_grad_(False)
        before, head = flat(frozen), flat(model.cost_critic.layers[-1])
        model.learn(32)
        assert th.equal(flat(frozen), before) and not th.equal(flat(model.cost_critic.layers[-1]), head)


def test_a_method_that_is_replaced_on_the_policy_is_used():
    model = CPO("MlpPolicy", Scripted(), 99, n_steps=8)
    forward, calls = model.policy.forward, []
    model.policy.forward = lambda obs: calls.append(obs) or forward(obs)
    model.learn(8)
    assert len(calls) == 8


def test_long_keys_print(capsys):
    keys = [f"cost_of_the_front_left_wheel_{name}" for name in ("slipping", "spinning")]
    env = Scripted(lambda env, action: dict.fromkeys(keys, 1))
    CPO("MlpPolicy", env, dict.fromkeys(keys, 9), n_steps=16, verbose=1).learn(32)
    assert f"predicted_cost/{keys[1]}" in capsys.readouterr().out


def test_no_step_is_taken_on_a_rollout_from_before_a_large_rescaling():
    model = CPO("MlpPolicy", Scripted(observations=spaces.Box(-0.01, 0.01, (5,))), 3, n_steps=64, use_sde=True, seed=0)
    assert [logged(model.learn(64))["train/is_line_search_success"] for _ in range(2)] == [0, 1]


def test_a_feature_that_wakes_up_does_not_saturate_the_networks():
    class WakesUp(gym.ObservationWrapper):
        def observation(self, obs):
            return obs * np.float32([1e-4 if self.env.steps <= 128 else 1, 1, 1, 1, 1])

    model = CPO("MlpPolicy", WakesUp(Scripted()), 3, n_steps=64, seed=0).learn(192)
    for layer in (model.policy.mlp_extractor.policy_net[0], model.cost_critic.layers[0]):
        assert layer.weight.norm(dim=0).max() < 3


def test_a_schedule_never_goes_past_its_end():
    model = CPO("MlpPolicy", Scripted(), 1, learning_rate=lambda progress: 0.01 * progress, n_steps=16)
    rates = []
    model.learn(20, Hooks(rollout_start=lambda _: rates.append(model.cost_optimizer.param_groups[0]["lr"])))
    assert [*rates, model.cost_optimizer.param_groups[0]["lr"]] == pytest.approx([0.01, 0.002, 0])


def test_set_env_and_set_logger(tmp_path):
    model = CPO("MlpPolicy", Scripted(lambda env, action: {"cost": 1}), 1, n_steps=12).learn(1)
    model.set_env(VecCheckNan(make_vec_env(Scripted, env_kwargs={"info": lambda env, action: {"cost": 2}})))
    model.set_logger(configure(str(tmp_path), ["csv", "json"]))
    model.learn(24, reset_num_timesteps=False).logger.close()
    rows = list(csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()))
    assert [float(row["rollout/ep_cost_mean"]) for row in rows] == [16, 16]
    assert json.loads((tmp_path / "progress.json").read_text().splitlines()[-1])["rollout/total_cost"] == 12 + 48


def test_parameters_can_be_mutated_as_in_an_evolution_strategy():
    model = CPO("MlpPolicy", Scripted(), 1, n_steps=16).learn(16)
    before = flat(model.policy)
    parameters = model.get_parameters()
    model.set_parameters(
        {
            name: {key: 2 * value for key, value in parameters[name].items()}
            for name in parameters
            if "optim" not in name
        },
        exact_match=False,
    )
    assert th.equal(flat(model.policy), 2 * before)
    source = PPO("MlpPolicy", Scripted())
    source.save(file := io.BytesIO())
    model.set_parameters(file, exact_match=False)
    assert th.equal(flat(model.policy), flat(source.policy))


def test_a_save_can_include_the_environment():
    CPO("MlpPolicy", CIRCLE, n_steps=16).save(file := io.BytesIO(), exclude=["seed"], include=["env"])
    assert CPO.load(file).learn(16).num_timesteps == 16


def test_a_new_process_finds_the_tasks_by_the_module_prefix():
    code = f"import gymnasium; print(gymnasium.make('sb3_cpo:{CIRCLE}').metadata['cost_limit'])"
    assert float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) == 10


@pytest.mark.filterwarnings("error:.*skips frames")
def test_the_costs_of_skipped_frames_are_counted():
    def costs(env, cost_limit=1):
        return CPO("MlpPolicy", env, cost_limit, n_steps=4).learn(4).rollout_buffer.costs[:, 0].T.tolist()

    def inner():
        return Scripted(lambda env, action: {"cost": env.age, "hot": True})

    env = SumCosts(MaxAndSkipEnv(CostWrapper(inner(), {"heat": "hot"}), 3))
    assert costs(env, {"cost": 1, "heat": 1}) == [[1 + 2 + 3, 4 + 5 + 6, 7 + 8, 6], [3, 3, 2, 3]]
    assert costs(CostWrapper(MaxAndSkipEnv(inner()), lambda *step: 1)) == [[1] * 4]
    for lossy in (MaxAndSkipEnv(inner()), CostWrapper(MaxAndSkipEnv(inner()), "hot")):
        with pytest.raises(UserWarning, match=r"skips frames.*SumCosts"):
            costs(lossy)
        with pytest.raises(ValueError, match="CostWrapper beneath"):
            SumCosts(lossy)


def test_the_users_threads_are_theirs_outside_the_update():
    th.set_num_threads(2)
    seen = []
    model = CPO("MlpPolicy", Scripted(), 99, n_steps=16)
    model.policy.optimizer.register_step_pre_hook(lambda *args: seen.append(("update", th.get_num_threads())))

    def look(_):
        seen.append(("callback", th.get_num_threads()))

    model.learn(32, Hooks(look, look, look))
    assert set(seen) == {("update", 1), ("callback", 2)} and th.get_num_threads() == 2
