"""``predict`` in NumPy, against SB3's own."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_cpo import CPO
from sb3_cpo.rollout.predicting import predict_quickly
from sb3_cpo.rollout.stepping import stack_observations
from tests.helpers import ACTION_SPACES, VECTOR, Scripted

OBSERVATIONS = {
    "vector": VECTOR,
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "discrete": spaces.Discrete(5),
    "dict": spaces.Dict(a=VECTOR, b=spaces.MultiDiscrete([2, 3]), c=spaces.MultiBinary(2)),
}


def make_policy(observations=VECTOR, actions=ACTION_SPACES["box"]):
    name = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    policy = CPO(name, Scripted(observations=observations, actions=actions), 1, seed=0).policy
    nn.init.normal_(policy.action_net.weight, std=0.3)
    observations.seed(0)
    return policy


def assert_agrees(policy, obs):
    ours, theirs = policy.predict(obs, deterministic=True), ActorCriticPolicy.predict(policy, obs, deterministic=True)
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5, strict=True)
    assert type(ours[0]) is type(theirs[0]) and ours[1] is None


@pytest.mark.parametrize("actions", ACTION_SPACES)
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_the_same_actions_shapes_and_types(observations, actions):
    space = OBSERVATIONS[observations]
    policy, single = make_policy(space, ACTION_SPACES[actions]), space.sample()
    for obs in (single, stack_observations([single]), stack_observations([space.sample() for _ in range(7)])):
        assert predict_quickly(policy, obs, True) is not None
        assert_agrees(policy, obs)
    batch = stack_observations([single] * 200)
    ours, theirs = (
        np.concatenate([f(policy, batch)[0] for _ in range(10)])
        for f in (type(policy).predict, ActorCriticPolicy.predict)
    )
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(ours, axis=0), statistic(theirs, axis=0), atol=0.1)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.action_net.bias.data.add_(0.3),
        lambda policy: nn.utils.vector_to_parameters(0.1 * th.randn(9351), policy.parameters()),
        lambda policy: setattr(policy, "action_net", nn.Linear(64, 3)),
        lambda policy: policy.mlp_extractor.policy_net.__setitem__(1, nn.Sigmoid()),
        lambda policy: policy.action_net.register_forward_hook(lambda module, inputs, output: output / 2),
        lambda policy: setattr(policy, "action_space", spaces.Box(-0.01, 0.01, (3,))),
        lambda policy: setattr(policy, "_predict", lambda obs, deterministic: th.ones(1, 3)),
    ],
)
def test_it_follows_changes_to_the_policy(change):
    policy, obs = make_policy(), np.full(5, 0.1)
    before = policy.predict(obs, deterministic=True)[0]
    twin = copy.deepcopy(policy)
    change(policy)
    assert not np.allclose(policy.predict(obs, deterministic=True)[0], before)
    assert_agrees(policy, obs)
    np.testing.assert_array_equal(twin.predict(obs, deterministic=True)[0], before)


def test_unusual_observations_are_left_to_sb3():
    policy = make_policy(actions=ACTION_SPACES["discrete"])
    assert_agrees(policy, [1, 2, 3, 4, 5])
    assert_agrees(make_policy(OBSERVATIONS["discrete"]), np.arange(5)[::-1])
    for bad, message in [(np.zeros(4), "Unexpected observation shape"), (np.full(5, np.nan), "invalid values")]:
        with pytest.raises(ValueError, match=message):
            policy.predict(bad)


def test_a_policy_that_has_predicted_can_be_freed():
    policy = make_policy(OBSERVATIONS["dict"])
    policy.predict(OBSERVATIONS["dict"].sample())
    reference = weakref.ref(policy)
    del policy
    gc.collect()
    assert reference() is None
