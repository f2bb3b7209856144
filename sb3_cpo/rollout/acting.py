"""Sampling actions: in NumPy for a stock MLP, where torch's overhead per call would dominate, else with the policy."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor

from sb3_cpo.rollout.numpy_policy import ArrayMap, action_head, feature_map, network
from sb3_cpo.structure import actor_layers, critic_layers, is_stock_mlp


class TorchActor:
    """Acts with any policy, as SB3 does."""

    def __init__(self, policy: ActorCriticPolicy):
        self.policy = policy
        self.device = policy.device

    def act(self, obs: Any) -> np.ndarray:
        """Sample one action per environment, before clipping."""
        with th.no_grad():
            obs_tensor = obs_as_tensor(obs, self.device)
            actions, values, log_probs = self.policy(obs_tensor)
        self._details = obs_tensor, values, log_probs
        return actions.cpu().numpy()

    def details(self) -> tuple[PyTorchObs, th.Tensor, th.Tensor]:
        """The observations, values and log-probabilities of the last call to ``act``, as callbacks expect them."""
        return self._details


class NumpyActor:
    """
    Acts with a stock MLP, and evaluates its critic only when asked for ``details``.

    :param noise_shape: The number of calls to ``act`` and of environments. All noise is drawn in advance,
        from torch's generator.
    """

    def __init__(self, policy: ActorCriticPolicy, noise_shape: tuple[int, int]):
        self.device = policy.device
        self._features = feature_map(policy)
        self._actor = network(actor_layers(policy))
        self._critic = network(critic_layers(policy))
        self._head = action_head(policy)
        self._noise = iter(self._head.noise(noise_shape))
        self._shape = (-1, *policy.action_space.shape)  # type: ignore[misc]

    def act(self, obs: Any) -> np.ndarray:
        """Sample one action per environment, before clipping."""
        features = self._features(obs)
        outputs = self._actor(features)
        actions = self._head.sample(outputs, next(self._noise))
        self._last = obs, features, outputs, actions
        return actions.reshape(self._shape)

    def details(self) -> tuple[PyTorchObs, th.Tensor, th.Tensor]:
        """The observations, values and log-probabilities of the last call to ``act``, as callbacks expect them."""
        obs, features, outputs, actions = self._last
        values, log_probs = th.from_numpy(self._critic(features)), th.from_numpy(self._head.log_prob(outputs, actions))
        return obs_as_tensor(obs, self.device), values.to(self.device), log_probs.to(self.device)


def make_actor(policy: ActorCriticPolicy, n_steps: int, n_envs: int) -> NumpyActor | TorchActor:
    """The fastest way to take ``n_steps`` steps with the policy's current parameters."""
    return NumpyActor(policy, (n_steps, n_envs)) if is_stock_mlp(policy) else TorchActor(policy)


def to_env_actions(policy: ActorCriticPolicy) -> ArrayMap:
    """The map from sampled actions to those that the environment accepts."""
    space = policy.action_space
    if not isinstance(space, spaces.Box):
        return lambda actions: actions
    if policy.squash_output:
        return policy.unscale_action
    return lambda actions: np.minimum(np.maximum(actions, space.low), space.high)
