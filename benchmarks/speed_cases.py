"""The ways of calling ``learn`` that the speed benchmark times."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from torch import nn

from sb3_cpo import CostWrapper

LIMIT = 25


def pendulum(n_costs=1):
    def faster_than(speed):
        return lambda obs, action, next_obs, info: abs(next_obs[2]) > speed

    keys = ["cost", *map(str, range(1, n_costs))]
    return CostWrapper(gym.make("Pendulum-v1"), {key: faster_than(4 - index / 4) for index, key in enumerate(keys)})


def cart_pole():
    return CostWrapper(gym.make("CartPole-v1"), lambda obs, action, next_obs, info: abs(next_obs[0]) > 0.2)


def dict_pendulum():
    space = spaces.Dict(angle=spaces.Box(-1, 1, (2,)), speed=spaces.Box(-8, 8, (1,)))
    return gym.wrappers.TransformObservation(pendulum(), lambda obs: {"angle": obs[:2], "speed": obs[2:]}, space)


def picture_pendulum():
    def draw(obs):
        picture = np.zeros((1, 48, 48), np.uint8)
        row, column = (22 + 20 * obs[:2]).astype(int)
        picture[0, row : row + 4, column : column + 4] = 128 + 15 * obs[2]
        return picture

    return gym.wrappers.TransformObservation(pendulum(), draw, spaces.Box(0, 255, (1, 48, 48), np.uint8))


def robot(name):
    return lambda: gym.make(f"sb3_cpo:Safety{name}Velocity-v1")


class OwnExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=64)
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.GELU())

    def forward(self, observations):
        return self.layers(observations)


class OwnPolicy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, features_extractor_class=OwnExtractor, **kwargs)


def usual_callbacks():
    return [CheckpointCallback(10_000, tempfile.gettempdir()), StopTrainingOnMaxEpisodes(10**9)]


@dataclass(frozen=True)
class Case:
    """:param options: Arguments for both CPO and TRPO."""

    make_env: Callable
    n_envs: int = 8
    policy: str | type = "MlpPolicy"
    options: dict = field(default_factory=dict)
    rollout_size: int = 4096
    vec_env: type = DummyVecEnv
    wrap: Callable = lambda env: env
    callbacks: Callable = lambda: None

    def env(self):
        return self.wrap(make_vec_env(self.make_env, self.n_envs, seed=0, vec_env_cls=self.vec_env))

    def model(self, algorithm, **options):
        n_steps = self.rollout_size // self.n_envs
        return algorithm(self.policy, self.env(), n_steps=n_steps, seed=0, **self.options, **options)


def width(size):
    return {"policy_kwargs": {"net_arch": [size, size]}}


CASES = {
    "HalfCheetah, 16 environments": Case(robot("HalfCheetah"), 16),
    "Hopper, 16 environments": Case(robot("Hopper"), 16),
    **{
        f"{name}, {n_envs} environment{'s' * (n_envs > 1)}, {size}x{size}": Case(make_env, n_envs, options=width(size))
        for size, (name, make_env), n_envs in product(
            [64, 512], [("Box", pendulum), ("Discrete", cart_pole)], [1, 8, 64]
        )
    },
    "Callbacks": Case(pendulum, callbacks=usual_callbacks),
    "VecNormalize": Case(pendulum, wrap=VecNormalize),
    "Dict observations": Case(dict_pendulum, policy="MultiInputPolicy"),
    "CnnPolicy": Case(picture_pendulum, policy="CnnPolicy", rollout_size=512),
    "gSDE": Case(pendulum, options={"use_sde": True}),
    "A user's policy": Case(pendulum, policy=OwnPolicy),
    "Hopper, 2 environments": Case(robot("Hopper"), 2),
    "Hopper, 2 environments, SubprocVecEnv": Case(robot("Hopper"), 2, vec_env=SubprocVecEnv),
    "Humanoid, 2 environments": Case(robot("Humanoid"), 2, rollout_size=2048),
    "Humanoid, 2 environments, SubprocVecEnv": Case(robot("Humanoid"), 2, rollout_size=2048, vec_env=SubprocVecEnv),
}
