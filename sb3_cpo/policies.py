"""SB3's actor-critic policies, with the defaults that suit a trust region."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import Schedule

from sb3_cpo.rollout.predicting import predict_quickly


class MlpPolicy(ActorCriticPolicy):
    """
    ``ActorCriticPolicy`` with other defaults.

    The first noise is smaller, since noise costs. A features extractor that learns is not shared with the critic,
    whose steps would move the actor outside the trust region. Adam is fused, which is faster.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any
    ):
        log_std = min(-0.5 * math.log(get_action_dim(action_space)), -0.5)
        # gSDE's noise is a sum over the last hidden layer.
        kwargs.setdefault("log_std_init", log_std - 1.5 if kwargs.get("use_sde") else log_std)
        flatten_only = "features_extractor_class" not in kwargs and not isinstance(self, CnnPolicy | MultiInputPolicy)
        kwargs.setdefault("share_features_extractor", flatten_only)
        if "optimizer_class" not in kwargs:
            kwargs.setdefault("optimizer_kwargs", {"eps": 1e-5, "fused": True})
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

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
