"""SB3's actor-critic policies, with the defaults that suit a trust region."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_cpo.rollout.predicting import predict_quickly
from sb3_cpo.safeguards import FEW_ACTIONS

#: In a state dict, the critic's hidden layers, and the mark that their weights are for ReLU and not ``activation_fn``.
_CRITIC, _MARK = "mlp_extractor.value_net.", "is_relu"


def _first_log_std(n_actions: int, use_sde: bool) -> float:
    """A total variance of 1 keeps a robot with many joints on its feet. With few, a good gait takes more."""
    log_std = -0.5 * math.log(n_actions)
    if use_sde:
        return min(log_std, -0.5) - 1.5  # Its noise is a sum over the last hidden layer.
    return log_std if n_actions > FEW_ACTIONS else -0.2


class MlpPolicy(ActorCriticPolicy):
    """
    ``ActorCriticPolicy`` with other defaults.

    The first noise is smaller, since noise costs. A features extractor that learns is not shared with the critic,
    whose steps would move the actor outside the trust region. Adam is fused, which is faster.

    :param relu_critic: Whether the critic's units are ReLU, which follow a sharp change in value better than the
        actor's tanh. By default they are, except with an ``activation_fn`` or in a subclass of your own.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        relu_critic: bool | None = None,
        **kwargs: Any,
    ):
        kwargs.setdefault("log_std_init", _first_log_std(get_action_dim(action_space), kwargs.get("use_sde", False)))
        flatten_only = "features_extractor_class" not in kwargs and not isinstance(self, CnnPolicy | MultiInputPolicy)
        kwargs.setdefault("share_features_extractor", flatten_only)
        if "optimizer_class" not in kwargs:
            kwargs.setdefault("optimizer_kwargs", {"eps": 1e-5, "fused": True})
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        if relu_critic is None:
            relu_critic = "activation_fn" not in kwargs and type(self) in (MlpPolicy, CnnPolicy, MultiInputPolicy)
        if relu_critic:
            self._set_critic_units(is_relu=True)

    def _set_critic_units(self, is_relu: bool) -> None:
        layers = self.mlp_extractor.value_net
        for index in range(1, len(layers), 2):
            layers[index] = nn.ReLU() if is_relu else self.activation_fn().to(self.device)
        layers.register_buffer(_MARK, th.ones((), device=self.device) if is_relu and len(layers) else None)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As in torch, and the critic takes the units that its weights were trained with."""
        is_relu, was_relu = (_CRITIC + _MARK in state for state in (state_dict, self.state_dict()))
        if is_relu != was_relu and any(key.startswith(_CRITIC) for key in state_dict):
            self._set_critic_units(is_relu)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but in NumPy where the network allows it."""
        if self.training:
            self.set_training_mode(False)
        if (actions := predict_quickly(self, observation, deterministic)) is not None:
            return actions, state
        return super().predict(observation, state, episode_start, deterministic)


class CnnPolicy(MlpPolicy, ActorCriticCnnPolicy):
    """``ActorCriticCnnPolicy`` with the defaults of ``MlpPolicy``."""


class MultiInputPolicy(MlpPolicy, MultiInputActorCriticPolicy):
    """``MultiInputActorCriticPolicy`` with the defaults of ``MlpPolicy``."""
