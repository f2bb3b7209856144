"""Writing limits, choosing one by default, and reading costs."""

import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_cpo import CPO, Constraint, CostWrapper
from tests.helpers import Hooks, Scripted, flat, logged


def reporting(**info):
    return Scripted(lambda env, action: dict(info))


def small(env, cost_limit=None, **options):
    return CPO("MlpPolicy", env, cost_limit, n_steps=16, seed=0, **options)


@pytest.mark.parametrize(
    ("cost_limit", "expected"),
    [
        (25, {"cost": Constraint(25)}),
        (np.float32(-2), {"cost": Constraint(-2)}),
        (Constraint(0.1, "average"), {"cost": Constraint(0.1, "average")}),
        ({"limit": 0.1, "kind": "average"}, {"cost": Constraint(0.1, "average")}),
        ({"b": math.inf, "a": {"limit": 1, "default": 0}}, {"b": Constraint(math.inf), "a": Constraint(1, default=0)}),
    ],
)
def test_spellings(cost_limit, expected):
    assert list(small(Scripted(), cost_limit).constraints.items()) == list(expected.items())


@pytest.mark.parametrize(
    ("cost_limit", "message"),
    [
        ("25", "must be a number.*'25'"),
        (True, "must be a number.*True"),
        ([1, 2], r"must be a number.*\[1, 2\]"),
        (math.nan, "finite number.*nan"),
        (-math.inf, "finite number.*-inf"),
        ({}, "empty"),
        ({1: 2}, "strings"),
        ({"heat": None}, r"cost_limit\['heat'\].*None"),
        ({"heat": {"limt": 1}}, "limt.*needs 'limit'"),
        ({"limit": 1, "knd": "average"}, "knd"),
        ({"heat": {"limit": 1, "kind": "mean"}}, "kind must be one of.*'mean'"),
        ({"crash": {"limit": 5, "kind": "probability"}}, "between 0 and 1"),
        ({"limit": 1, "default": math.nan}, "default"),
    ],
)
def test_malformed_limits(cost_limit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small(Scripted(), cost_limit)
    model = small(Scripted(), 3)
    with pytest.raises((TypeError, ValueError), match=message):
        model.cost_limit = cost_limit
    assert model.cost_limit == 3


def test_constraints_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Constraint(1).limit = 2


@pytest.mark.parametrize(("name", "value"), [("target_kl", 0), ("cost_gamma", 1.5), ("batch_size", "64")])
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        small(Scripted(), 1, **{name: value})


@pytest.mark.parametrize("cost", [True, 1, np.float32(1), np.bool_(True), np.ones((1, 1)), th.ones(1)])
def test_any_single_number_is_a_cost(cost):
    assert small(reporting(cost=cost), 1).learn(16).rollout_buffer.costs.tolist() == [[[1.0]]] * 16


@pytest.mark.parametrize("bad", [math.nan, math.inf, None, "1.0", np.ones(2), th.ones(2), [1.0], "missing"])
def test_a_bad_cost_is_named_and_nothing_is_lost(bad, tmp_path):
    def info(env, action):
        return {"heat": 0.5 * action[0]} if env.steps != env.fails_at else {} if bad is missing else {"heat": bad}

    missing = bad if isinstance(bad, str) and bad == "missing" else object()
    env = make_vec_env(Scripted, 2, env_kwargs={"info": info})
    env.envs[0].unwrapped.fails_at, env.envs[1].unwrapped.fails_at = None, 20
    model = small(env, {"heat": 1}).learn(32)
    before = flat(model.policy), flat(model.cost_critic)
    with pytest.raises(ValueError, match=r"info\['heat'\].* in environment 1 at step 40"):
        model.learn(32, reset_num_timesteps=False)
    th.testing.assert_close((flat(model.policy), flat(model.cost_critic)), before, atol=0, rtol=0)
    model.save(tmp_path / "model")
    model.learn(32, reset_num_timesteps=False)
    assert model.ledger.ages[0].tolist() == [0, 0]


@pytest.mark.parametrize("name", ["observation", "reward"])
def test_nan_from_the_environment(name):
    class Broken(gym.Wrapper):
        def step(self, action):
            result = list(self.env.step(action))
            if self.unwrapped.steps == 5:
                result[name == "reward"] *= np.nan
            return tuple(result)

    model = small(Broken(Scripted()), 1)
    before = flat(model.policy)
    with pytest.raises(ValueError, match=f"{name} of environment 0 at step 5 holds nan"):
        model.learn(16)
    assert th.equal(flat(model.policy), before)


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"present are \['speed', 'heat'\]. Did you mean 'heat'.*default=0.0"):
        small(reporting(speed=1, heat=1), {"haet": 1}).learn(16)


def test_default_fills_steps_without_the_key():
    env = Scripted(lambda env, action: {"spill": 2} if env.age == 3 else {})
    model = small(env, {"spill": Constraint(1, default=0.25)}).learn(16, log_interval=None)
    assert logged(model)["rollout/ep_cost_mean/spill"] == 2 + 7 * 0.25


def test_a_declared_limit_applies_unless_one_is_given():
    assert small(Scripted(metadata={"cost_limit": 7})).cost_limit == 7
    assert small(Scripted(metadata={"cost_limit": 7}), 3).cost_limit == 3


def test_a_cost_without_any_limit_gets_zero():
    with pytest.warns(UserWarning, match="limit of 0") as record:
        model = small(Scripted()).learn(48).learn(16)
    assert sum("No cost_limit" in str(warning.message) for warning in record) == 1
    assert (model.cost_limit, model.rollout_buffer.costs.shape) == (0, (16, 1, 1))


@pytest.mark.parametrize("key", ["costs", "constraint_violation", "crashed"])
def test_a_cost_under_another_name_is_not_ignored(key):
    with pytest.raises(ValueError, match=f"cost_limit={{'{key}': limit}}"):
        small(reporting(**{key: 0})).learn(16)


def test_no_cost_trains_unconstrained_until_one_turns_up():
    model = small(Scripted(lambda env, action: {"cost": 1} if env.steps == 40 else {}))
    before = flat(model.policy.action_net)
    with pytest.warns(UserWarning, match="unconstrained") as record:
        model.learn(32)
    assert len(record) == 1
    assert not th.equal(flat(model.policy.action_net), before)
    with pytest.raises(ValueError, match="turned up at step 8"):
        model.learn(16)


def test_a_new_limit_takes_effect_at_the_next_update():
    model = small(Scripted(), 1000).learn(64)
    assert logged(model)["train/multiplier"] == 0
    model.learn(16, Hooks(step=lambda callback: setattr(model, "cost_limit", -1000)))
    assert logged(model)["train/step_kind"] == 3


def test_other_costs_can_be_named_during_training():
    def rename(callback):
        if callback.n_calls == 20:
            model.cost_limit = {"b": 1, "a": Constraint(1, "average")}

    model = small(reporting(a=1, b=2), {"a": 5})
    model.learn(48, Hooks(step=rename), log_interval=None)
    assert (logged(model)["rollout/ep_cost_mean/a"], logged(model)["rollout/ep_cost_mean/b"]) == (1, 16)


def test_episodes_that_never_end_need_an_average(recwarn):
    model = small(Scripted(length=None), Constraint(0.1, "average")).learn(64, log_interval=None)
    assert logged(model)["rollout/ep_cost_mean"] == model.rollout_buffer.costs.mean()
    assert not any("No episode" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="No episode has ended.*kind='average'"):
        small(Scripted(length=None), 1).learn(64)


class SixValues(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, np.float32(3), terminated, truncated, info


def test_a_six_value_step():
    with pytest.raises(ValueError, match="CostWrapper"):
        small(SixValues(reporting()), 1).learn(16)
    assert (small(CostWrapper(SixValues(reporting())), 1).learn(16).rollout_buffer.costs == 3).all()


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ("crashed", {"cost": 1.0}),
        (["crashed", "heat"], {"cost": 3.5}),
        (lambda obs, action, next_obs, info: info["heat"] > 2, {"cost": 1.0}),
        ({"heat": "crashed", "hot": "heat"}, {"heat": 1.0, "hot": 2.5}),
    ],
)
def test_wrapper_sources(cost, expected):
    env = CostWrapper(reporting(crashed=True, heat=2.5), cost)
    env.reset(seed=0)
    assert env.step(np.zeros(3))[4] == {"crashed": True, "heat": 2.5, **expected}


def test_wrapper_passes_both_observations():
    env = CostWrapper(Scripted(), lambda obs, action, next_obs, info: next_obs[0] - obs[0])
    obs, _ = env.reset(seed=0)
    for _ in range(3):
        next_obs, *_, info = env.step(np.zeros(3))
        assert info["cost"] == next_obs[0] - obs[0]
        obs = next_obs


def test_wrapper_errors():
    with pytest.raises(TypeError, match="info key"):
        CostWrapper(Scripted(), 25)
    with pytest.raises(TypeError, match="wrapper_class"):
        CostWrapper(make_vec_env(Scripted))
    with pytest.raises(ValueError, match="Did you mean 'crashed'"):
        small(CostWrapper(reporting(crashed=0), "crash"), 1).learn(16)
    with pytest.raises(ValueError, match="'cost' is None"):
        small(CostWrapper(Scripted(), lambda *args: None), 1).learn(16)


@pytest.mark.parametrize("cost_limit", [None, 25, {"heat": 1}])
def test_a_wrapped_cost_without_a_limit_is_an_error(cost_limit):
    with pytest.raises(ValueError, match=r"CostWrapper makes the costs.*'edge'"):
        small(CostWrapper(Scripted(), {"heat": "cost", "edge": "cost"}), cost_limit)


def test_a_bare_number_keeps_the_kind():
    model = small(Scripted(), Constraint(0.2, "average", default=0))
    model.cost_limit = 0.1
    assert model.constraints == {"cost": Constraint(0.1, "average", default=0)}
    model.cost_limit = Constraint(3)
    assert model.cost_limit == 3


@pytest.mark.parametrize(("given", "expected"), [(None, 1), (25, 25)])
def test_a_declared_limit_follows_the_environment(given, expected, tmp_path):
    small(Scripted(metadata={"cost_limit": 25}), given).save(tmp_path / "model")
    assert CPO.load(tmp_path / "model", Scripted(metadata={"cost_limit": 1})).learn(16).cost_limit == expected


@pytest.mark.filterwarnings("ignore:No cost_limit")
def test_an_inferred_limit_keeps_parameters_that_were_set():
    model = small(Scripted())
    model.set_parameters(small(Scripted()).learn(48).get_parameters())
    assert model.learn(16).cost_tracker.count == 4


def test_a_six_value_step_behind_gym_make():
    spec = gym.envs.registration.EnvSpec("Six-v0", lambda: SixValues(reporting()))
    with pytest.raises(ValueError, match="CostWrapper"):
        small(gym.make(spec), 1).learn(16)


def test_editing_a_declared_limit_in_place_takes_effect():
    model = small(Scripted(metadata={"cost_limit": {"cost": 25}}))
    model.cost_limit["cost"] = 2
    assert logged(model.learn(16, log_interval=None))["rollout/cost_limit"] == 2


@pytest.mark.filterwarnings("ignore:.*unconstrained")
def test_parameters_of_an_unconstrained_model_can_be_constrained():
    source, model = small(reporting()).learn(48), small(Scripted(), 1)
    model.set_parameters(source.get_parameters())
    assert th.equal(flat(model.policy), flat(source.policy))
    assert model.learn(16).cost_tracker.count == 1
