"""The parts of a stock MLP policy in NumPy. On the CPU they share the policy's memory, so they follow its updates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from torch import nn

from sb3_cpo.structure import observation_parts

ArrayMap = Callable[[np.ndarray], np.ndarray]
LOG_TAU = math.log(math.tau)


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def network(layers: Sequence[Any]) -> ArrayMap:
    """The function that linear layers and their activations compute."""
    *hidden, last = [(_array(layer.weight).T, _array(layer.bias)) for layer in layers[::2]]
    activations = [np.tanh if isinstance(layer, nn.Tanh) else partial(np.maximum, 0) for layer in layers[1::2]]

    def forward(x: np.ndarray) -> np.ndarray:
        for (weight, bias), activation in zip(hidden, activations, strict=True):
            x = activation(x.dot(weight) + bias)
        return x.dot(last[0]) + last[1]

    return forward


def feature_map(policy: ActorCriticPolicy) -> Callable[[Any], np.ndarray]:
    """The map from a batch of observations to the networks' inputs."""

    def flattener(space: spaces.Space) -> ArrayMap:
        if isinstance(space, spaces.Box) and not is_image_space(space):
            return lambda x: x.reshape(len(x), -1).astype(np.float32, copy=False)
        encode: Any = partial(preprocess_obs, observation_space=space, normalize_images=policy.normalize_images)
        return lambda x: encode(th.as_tensor(x)).numpy().reshape(len(x), -1)

    parts = {key: flattener(space) for key, space in observation_parts(policy.observation_space).items()}
    return parts.get(None) or (lambda obs: np.concatenate([flatten(obs[key]) for key, flatten in parts.items()], 1))


class _Gaussian:
    def __init__(self, log_std: np.ndarray):
        self._log_std = log_std

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return th.randn(*shape, len(self._log_std)).numpy() * np.exp(self._log_std)

    def sample(self, mean: np.ndarray, noise: Any) -> np.ndarray:
        return mean + noise

    def log_prob(self, mean: np.ndarray, actions: np.ndarray) -> np.ndarray:
        distances = (actions - mean) * np.exp(-self._log_std)
        return -(0.5 * (distances * distances + LOG_TAU) + self._log_std).sum(axis=1)


class _Categorical:
    """One or several choices, each sampled as the largest logit after Gumbel noise."""

    def __init__(self, sizes: Sequence[int]):
        self._size = int(sum(sizes))
        self._choices = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return -th.empty(*shape, self._size).exponential_().log_().numpy()

    def sample(self, logits: np.ndarray, noise: Any) -> np.ndarray:
        noisy = logits + noise
        return np.array([noisy[:, choice].argmax(axis=1) for choice in self._choices]).T

    def log_prob(self, logits: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows, log_prob = np.arange(len(logits)), np.zeros(len(logits), dtype=np.float32)
        for choice, action in zip(self._choices, actions.T, strict=True):
            log_prob += logits[rows, choice.start + action] - np.logaddexp.reduce(logits[:, choice], axis=1)
        return log_prob


class _Bernoulli:
    def __init__(self, size: int):
        self._size = size

    def noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return th.rand(*shape, self._size).logit_().numpy()

    def sample(self, logits: np.ndarray, noise: Any) -> np.ndarray:
        return (logits > noise).astype(np.float32)

    def log_prob(self, logits: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (actions * logits - np.logaddexp(0, logits)).sum(axis=1)


def action_head(policy: ActorCriticPolicy) -> _Gaussian | _Categorical | _Bernoulli:
    """The action distribution. Its noise comes from torch's generator, and a noise of 0 gives the likeliest action."""
    space, size = policy.action_space, policy.action_net.get_parameter("bias").numel()
    if isinstance(space, spaces.Box):
        return _Gaussian(_array(policy.log_std))
    if isinstance(space, spaces.MultiBinary):
        return _Bernoulli(size)
    return _Categorical(list(space.nvec) if isinstance(space, spaces.MultiDiscrete) else [size])
