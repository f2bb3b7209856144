"""Every setting is checked, by name, when a model is built, loaded or trained."""

import inspect
import io
import math
import re

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_cpo import CPO, Constraint
from tests.helpers import Scripted, logged

BAD = {
    "learning_rate": [-1e-3, "1e-3", math.nan, math.inf, True, None, lambda: 1e-3, lambda progress: -1.0],
    "n_steps": [0, 2048.0, True, "64"],
    "batch_size": [0, None, 0.5],
    "gamma": [1.01, -0.1, True, math.nan],
    "target_kl": [0, None, math.inf, True],
    "cg_damping": [-1, False],
    "line_search_shrinking_factor": [0, 1],
    "seed": [-1, 2**32, 1.5, "0", True],
    "stats_window_size": [0, 1.5],
    "sde_sample_freq": [-2, 0.5, True],
    "use_sde": ["False", None],
    "hold_limit": ["no", 0],
    "verbose": ["1", None],
    "device": ["gpu", 1.5, None],
    "tensorboard_log": [True],
    "rollout_buffer_class": [RolloutBuffer, "CostRolloutBuffer"],
    "policy_kwargs": ["dict(net_arch=[8])"],
    "policy": ["MLPPolicy", SACPolicy, RecurrentActorCriticPolicy, None],
}


def build(**options):
    return CPO(**{"policy": "MlpPolicy", "env": Scripted(), "cost_limit": 1, "n_steps": 16, **options})


@pytest.fixture(scope="module")
def saved():
    build(cost_limit=Constraint(0.5, "probability")).save(file := io.BytesIO())
    return file


@pytest.mark.parametrize("name", BAD)
def test_the_error_gives_the_name_the_value_and_what_is_allowed(name, saved):
    for value in BAD[name]:
        message = f"^{name} must be .+, not {re.escape(repr(value))}"
        with pytest.raises(ValueError, match=message):
            build(**{name: value})
        if not name.startswith("policy"):
            with pytest.raises(ValueError, match=message):
                CPO.load(saved, **{name: value})


@pytest.mark.parametrize("name", sorted(inspect.signature(CPO).parameters.keys() - {"env", "_init_setup_model"}))
def test_no_parameter_goes_unchecked(name):
    with pytest.raises((TypeError, ValueError), match=f"{name}.* must be .*, not <object"):
        build(**{name: object()})


@pytest.mark.parametrize(
    ("policy_kwargs", "message"),
    [
        ({"net_architecture": [8]}, "no setting 'net_architecture'. Did you mean 'net_arch'"),
        ({"net_arch": {"pi": [8], "qf": [8]}}, "net_arch'] must be .*'pi' and 'vf'"),
        ({"net_arch": 64}, "net_arch'] must be a list"),
        ({"net_arch": [64, 0]}, "net_arch'] must be a list"),
        ({"activation_fn": nn.ReLU()}, r"activation_fn'] must be a class.*not ReLU\(\)"),
        ({"activation_fn": "relu"}, "activation_fn'] must be a class"),
        ({"log_std_init": math.nan}, "log_std_init'] must be a finite number"),
        ({"relu_critic": "False"}, "relu_critic'] must be True, False or None"),
        ({"use_sde": True}, "beside policy_kwargs"),
    ],
)
def test_bad_policy_kwargs(policy_kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(policy_kwargs=policy_kwargs)


def test_a_users_policy_takes_its_own_keywords():
    class Own(ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, net_arch=[kwargs.pop("width")], **kwargs)

    assert build(policy=Own, policy_kwargs={"width": 3}).policy.net_arch == [3]


@pytest.mark.parametrize(
    "space", [{"actions": spaces.Discrete(3, start=-1)}, {"observations": spaces.Dict(a=spaces.Discrete(3, start=1))}]
)
def test_choices_that_do_not_start_at_zero_are_refused(space):
    with pytest.raises(ValueError, match=r"Discrete\(3, start=-?1\).*start at 0"):
        CPO("MultiInputPolicy" if "observations" in space else "MlpPolicy", Scripted(**space), 1)


def test_numpy_scalars_count_as_numbers():
    model = build(seed=np.int64(1), learning_rate=np.float32(0.5), stats_window_size=np.int64(1), verbose=False)
    assert logged(model.learn(np.float64(16)))["train/learning_rate"] == 0.5


def test_a_misspelt_keyword_of_load_is_not_ignored(saved):
    with pytest.raises(TypeError, match=r"no setting 'cost_limt'\. Did you mean 'cost_limit'"):
        CPO.load(saved, cost_limt=0.1)


def test_load_applies_keywords_and_custom_objects(saved):
    model = CPO.load(saved, Scripted(), custom_objects={"cost_limit": 0.1, "learning_rate": 0.0}, stats_window_size=1)
    assert model.constraints == {"cost": Constraint(0.1, "probability")}
    assert len(model.learn(16, reset_num_timesteps=False).ep_info_buffer) == 1
    assert logged(model)["train/learning_rate"] == 0


def test_learn_checks_its_budget_and_what_was_assigned():
    model = build()
    with pytest.raises(ValueError, match="total_timesteps must be a number of steps, not '1e6'"):
        model.learn("1e6")
    model.target_kl = -1
    with pytest.raises(ValueError, match="target_kl must be a positive number, not -1"):
        model.learn(16)
    with pytest.raises(ValueError, match="env must be"):
        build(env=None)


def test_a_buffer_larger_than_the_memory_is_refused_with_its_size(saved):
    images = spaces.Dict(camera=spaces.Box(0, 255, (1, 1000, 1000), np.uint8), speed=spaces.Box(0, 1, (1,)))
    env = make_vec_env(Scripted, 2, env_kwargs={"observations": images})
    with pytest.raises(ValueError, match=r"n_steps=10000000 in 2 environment.* needs 20,001\.1 GB, but this machine"):
        build(policy="MultiInputPolicy", env=env, n_steps=10**7)
    with pytest.raises(ValueError, match=r"needs 72,000\.0 GB"):
        CPO.load(saved, Scripted(), n_steps=10**12)
