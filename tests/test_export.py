import sys

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_cpo import CPO, export_onnx
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, Scripted

LOPSIDED = spaces.Box(np.float32([-0.1, 0, -5]), np.float32([0.2, 3, 5]))


def shaken(model):
    """Give a new model actions that vary, and that reach their bounds."""
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.3 * parameter.ndim**2 * th.randn_like(parameter) / parameter.shape[-1] ** 0.5
    return model


def run_exported(model, env, folder, **options):
    """Raw observations, and the exported file's outputs on them."""
    export_onnx(model, folder / "new" / "policy.onnx", **options)
    (file,) = (folder / "new").iterdir()
    session = onnxruntime.InferenceSession(file.read_bytes())
    assert {port.shape[0] for port in [*session.get_inputs(), *session.get_outputs()]} == {"batch"}
    env.seed(0)
    obs = env.reset()
    feed = {f"obs.{key}": part for key, part in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    outputs = dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))
    single = session.run(["action"], {name: part[:1] for name, part in feed.items()})[0]
    np.testing.assert_allclose(single, outputs["action"][:1], atol=1e-5)
    return obs, outputs


def assert_as_predict(model, obs, outputs):
    expected = model.predict(obs, deterministic=True)[0]
    assert (outputs["action"].shape, outputs["action"].dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(outputs["action"], expected, atol=1e-5)
    assert len(np.unique(expected, axis=0)) > 1


@pytest.mark.parametrize(
    "observations, actions, options",
    [
        (spaces.Box(-3, 7, (5,), np.float64), LOPSIDED, {}),
        (VECTOR, LOPSIDED, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (spaces.Discrete(9), ACTION_SPACES["multi_binary"], {}),
        (spaces.MultiDiscrete([3, 4]), ACTION_SPACES["multi_discrete"], {}),
        (VECTOR, ACTION_SPACES["discrete"], {}),
    ],
    ids=["box", "gsde", "multi_binary", "multi_discrete", "discrete"],
)
def test_actions_and_distributions(observations, actions, options, tmp_path):
    env = make_vec_env(lambda: Scripted(observations=observations, actions=actions, length=2), 16)
    model = shaken(CPO("MlpPolicy", env, 1, n_steps=4, seed=0, **options).learn(1))
    obs, outputs = run_exported(model, env, tmp_path)
    assert_as_predict(model, obs, outputs)

    with th.no_grad():
        distribution = model.policy.get_distribution(th.as_tensor(obs)).distribution
        choices = distribution if isinstance(distribution, list) else [distribution]
        is_box = isinstance(actions, spaces.Box)
        names = {"mean": "mean", "std": "stddev"} if is_box else {"logits": "logits", "probabilities": "probs"}
        assert list(outputs) == ["action", *names]
        for name, attribute in names.items():
            expected = th.cat([getattr(choice, attribute) for choice in choices], dim=1)
            np.testing.assert_allclose(outputs[name], expected, atol=1e-5)
    assert model.learn(1).num_timesteps == 64  # Tracing left nothing behind in the model.


def test_images_and_vec_normalize_in_a_dict_from_saved_files(tmp_path):
    space = spaces.Dict({"camera": IMAGE, "joint angles": VECTOR, "gear": spaces.Discrete(3)})
    env = make_vec_env(lambda: Scripted(observations=space), 8)
    normalizer = VecNormalize(env, norm_obs_keys=["joint angles"], clip_obs=0.8)
    extractor = {"features_extractor_kwargs": {"cnn_output_dim": 8}}
    model = PPO("MultiInputPolicy", normalizer, n_steps=2, batch_size=16, n_epochs=1, policy_kwargs=extractor)
    shaken(model.learn(1)).save(tmp_path / "model")
    normalizer.save(tmp_path / "statistics.pkl")

    loaded = PPO.load(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        export_onnx(loaded, tmp_path / "policy.onnx")
    obs, outputs = run_exported(
        loaded, env, tmp_path, vec_normalize=VecNormalize.load(tmp_path / "statistics.pkl", env)
    )
    assert obs["camera"].shape == (8, 36, 36, 1)
    assert_as_predict(model, normalizer.normalize_obs(obs), outputs)


@pytest.mark.parametrize(
    "algorithm, actions, names", [(SAC, LOPSIDED, ["action", "mean", "std"]), (DQN, spaces.Discrete(9), ["action"])]
)
def test_off_policy_models_with_their_environments_vec_normalize(algorithm, actions, names, tmp_path):
    env = make_vec_env(lambda: Scripted(actions=actions), 16)
    normalizer = VecNormalize(env)
    normalizer.reset()
    model = shaken(algorithm("MlpPolicy", normalizer, seed=0, buffer_size=16, policy_kwargs={"net_arch": [8]}))
    obs, outputs = run_exported(model, env, tmp_path)
    assert list(outputs) == names
    assert_as_predict(model, normalizer.normalize_obs(obs), outputs)


def test_what_cannot_be_exported(tmp_path, monkeypatch):
    path = tmp_path / "policy.onnx"
    with pytest.raises(ValueError, match="recurrent"):
        export_onnx(RecurrentPPO("MlpLstmPolicy", Scripted(), policy_kwargs={"lstm_hidden_size": 4}), path)
    CPO("MlpPolicy", VecNormalize(make_vec_env(Scripted)), 1, n_steps=8).learn(1).save(tmp_path / "model")
    with pytest.raises(ValueError, match="trained with VecNormalize"):
        export_onnx(CPO.load(tmp_path / "model", Scripted()), path)
    model = PPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(Scripted)), 2))
    with pytest.raises(ValueError, match="VecFrameStack"):
        export_onnx(model, path)
    with pytest.raises(TypeError, match=r"VecNormalize\.load"):
        export_onnx(model, path, "statistics.pkl")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r'needs onnxscript.*pip install "\.\[export\]"'):
        export_onnx(model, path)
    assert not path.exists()
