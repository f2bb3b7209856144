"""Finding an environment, and what a first step of it shows."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.preprocessing import is_image_space

from sb3_cpo.wrappers import CostWrapper


@dataclass(frozen=True)
class FirstStep:
    """An environment's observation space, its metadata, and the ``info`` of a random first action."""

    observation_space: spaces.Space
    metadata: Mapping[str, Any]
    info: dict[str, Any]

    @property
    def policy_prefix(self) -> str:
        """How the name of the policy for these observations begins."""
        if isinstance(self.observation_space, spaces.Dict):
            return "MultiInput"
        return "Cnn" if is_image_space(self.observation_space) else "Mlp"


def check_registered(env_id: str, packages: Iterable[str]) -> None:
    """Import the modules that register environments, and make sure that the id is then known."""
    for package in packages:
        name = package.removesuffix(".py")
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if error.name != name.partition(".")[0]:
                raise
            raise ModuleNotFoundError(
                f"The module {name} of --gym-packages is neither installed nor in the current folder."
            ) from None
    if env_id not in gym.registry:
        nearest = [known for known in gym.registry if known.endswith(f"/{env_id}")]
        nearest += difflib.get_close_matches(env_id, gym.registry, n=1)
        raise ValueError(
            f"No environment is registered as {env_id!r}. {f'Did you mean {nearest[0]!r}? ' if nearest else ''}"
            "For your own, pass the module that calls gymnasium.register to --gym-packages."
        )


def adapt_six_value_step(env_id: str, env_kwargs: Mapping[str, Any]) -> None:
    """
    If an environment's step has six values, register it again with ``CostWrapper`` innermost.

    Gymnasium's own wrappers and ``Monitor`` take five values, and the zoo puts every other wrapper outside them.
    """
    spec = gym.spec(env_id)
    bare = replace(spec, max_episode_steps=None, order_enforce=False, disable_env_checker=True, additional_wrappers=())
    with closing(bare.make(**env_kwargs)) as env:
        if len(_step(env)) != 6:
            return
    limit = [TimeLimit.wrapper_spec(max_episode_steps=spec.max_episode_steps)] if spec.max_episode_steps else []
    wrappers = (CostWrapper.wrapper_spec(cost=None), *limit, *spec.additional_wrappers)
    gym.registry[env_id] = replace(bare, additional_wrappers=wrappers)


def take_first_step(
    env_id: str, env_kwargs: Mapping[str, Any], wrapper: Callable[[gym.Env], gym.Env] | None
) -> FirstStep:
    """Step a copy of the environment that training does not use."""
    env = gym.make(env_id, **env_kwargs)
    with closing(wrapper(env) if wrapper else env) as env:
        return FirstStep(env.observation_space, env.metadata, _step(env)[-1])


def _step(env: gym.Env) -> tuple[Any, ...]:
    env.reset(seed=0)
    env.action_space.seed(0)
    return env.step(env.action_space.sample())
