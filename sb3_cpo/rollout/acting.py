"""Sampling actions: in NumPy for a stock MLP, where torch's overhead per call would dominate, else with the policy."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import obs_as_tensor
from torch import nn

from sb3_cpo.structure import actor_layers, critic_layers, is_stock_mlp, observation_parts

ArrayMap = Callable[[np.ndarray], np.ndarray]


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
        self._features = _feature_map(policy)
        self._actor = _network(actor_layers(policy))
        self._critic = _network(critic_layers(policy))
        self._head = _head(policy, noise_shape)
        self._shape = (-1, *policy.action_space.shape)  # type: ignore[misc]

    def act(self, obs: Any) -> np.ndarray:
        """Sample one action per environment, before clipping."""
        features = self._features(obs)
        outputs = self._actor(features)
        actions = self._head.sample(outputs)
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


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _network(layers: Sequence[Any]) -> ArrayMap:
    *hidden, last = [(_array(layer.weight).T, _array(layer.bias)) for layer in layers[::2]]
    activations = [np.tanh if isinstance(layer, nn.Tanh) else partial(np.maximum, 0) for layer in layers[1::2]]

    def forward(x: np.ndarray) -> np.ndarray:
        for (weight, bias), activation in zip(hidden, activations, strict=True):
            x = activation(x.dot(weight) + bias)
        return x.dot(last[0]) + last[1]

    return forward


def _feature_map(policy: ActorCriticPolicy) -> Callable[[Any], np.ndarray]:
    def flattener(space: spaces.Space) -> ArrayMap:
        if isinstance(space, spaces.Box) and not is_image_space(space):
            return lambda x: x.reshape(len(x), -1).astype(np.float32, copy=False)
        encode: Any = partial(preprocess_obs, observation_space=space, normalize_images=policy.normalize_images)
        return lambda x: encode(th.as_tensor(x)).numpy().reshape(len(x), -1)

    parts = {key: flattener(space) for key, space in observation_parts(policy.observation_space).items()}
    return parts.get(None) or (lambda obs: np.concatenate([flatten(obs[key]) for key, flatten in parts.items()], 1))


class _Gaussian:
    def __init__(self, log_std: np.ndarray, shape: tuple[int, ...]):
        self._std = np.exp(log_std)
        self._log_peak = -np.sum(log_std + np.float32(0.5 * np.log(2 * np.pi)))
        self._noise = iter(th.randn(shape).numpy() * self._std)

    def sample(self, mean: np.ndarray) -> np.ndarray:
        return mean + next(self._noise)

    def log_prob(self, mean: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._log_peak - 0.5 * np.square((actions - mean) / self._std).sum(axis=1)


class _Categorical:
    """One or several choices, each sampled as the largest logit after Gumbel noise."""

    def __init__(self, sizes: Sequence[int], shape: tuple[int, ...]):
        self._choices = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]))]
        self._noise = iter(-th.empty(shape).exponential_().log().numpy())

    def sample(self, logits: np.ndarray) -> np.ndarray:
        noisy = logits + next(self._noise)
        return np.array([noisy[:, choice].argmax(axis=1) for choice in self._choices]).T

    def log_prob(self, logits: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows, log_prob = np.arange(len(logits)), np.zeros(len(logits), dtype=np.float32)
        for choice, action in zip(self._choices, actions.T, strict=True):
            log_prob += logits[rows, choice.start + action] - np.logaddexp.reduce(logits[:, choice], axis=1)
        return log_prob


class _Bernoulli:
    def __init__(self, shape: tuple[int, ...]):
        self._noise = iter(th.rand(shape).logit().numpy())

    def sample(self, logits: np.ndarray) -> np.ndarray:
        return (logits > next(self._noise)).astype(np.float32)

    def log_prob(self, logits: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (actions * logits - np.logaddexp(0, logits)).sum(axis=1)


def _head(policy: ActorCriticPolicy, noise_shape: tuple[int, int]) -> _Gaussian | _Categorical | _Bernoulli:
    space, shape = policy.action_space, (*noise_shape, policy.action_net.get_parameter("bias").numel())
    if isinstance(space, spaces.Box):
        return _Gaussian(_array(policy.log_std), shape)
    if isinstance(space, spaces.MultiBinary):
        return _Bernoulli(shape)
    return _Categorical(list(space.nvec) if isinstance(space, spaces.MultiDiscrete) else [shape[-1]], shape)
