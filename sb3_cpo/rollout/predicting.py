"""``predict`` in NumPy, for a stock MLP on the CPU."""

from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space

from sb3_cpo.rollout.acting import to_env_actions
from sb3_cpo.rollout.numpy_policy import action_head, feature_map, network
from sb3_cpo.structure import actor_layers, has_stock_methods, is_stock_mlp, observation_parts

#: From about this many observations at once, torch is as fast.
MAX_BATCH = 256


class Predictor:
    """
    Predicts from the policy's own memory, for as long as the policy keeps its layers and that memory.

    It holds no reference to the policy itself, which can therefore be freed, copied and pickled as usual.
    """

    def __init__(self, policy: ActorCriticPolicy):
        modules = list(policy.modules())
        self._hooks = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
        self._tables = [table for module in modules for table in (module._modules, module._parameters) if table]
        self._members = [member for table in self._tables for member in table.values()]
        self._parameters = list(policy.parameters())
        self._addresses = self._list_addresses()
        self._space, self._n_attributes = policy.action_space, len(vars(policy))
        self.is_usable = (
            is_stock_mlp(policy)
            and has_stock_methods(policy, "_predict", "obs_to_tensor")
            and all(parameter.is_cpu and parameter.dtype == th.float32 for parameter in self._parameters)
        )
        if self.is_usable:
            parts = observation_parts(policy.observation_space)
            self._shapes = {key: None if _is_image(part) else part.shape for key, part in parts.items()}
            self._features, self._actor = feature_map(policy), network(actor_layers(policy))
            self._head, self._clip = action_head(policy), to_env_actions(policy)

    def _list_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]

    def fits(self, policy: ActorCriticPolicy) -> bool:
        """Whether the policy is still built as it was."""
        members = [member for table in self._tables for member in table.values()]
        return (
            len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and self._addresses == self._list_addresses()
            and policy.action_space is self._space
            and len(vars(policy)) == self._n_attributes  # A new one may replace a method.
            and not (self.is_usable and any(self._hooks))
        )

    def __call__(self, observation: Any, deterministic: bool) -> np.ndarray | None:
        """The actions, or ``None`` for anything unusual, which SB3 is left to handle or to refuse."""
        parts = observation if isinstance(observation, dict) else {None: observation}
        if parts.keys() != self._shapes.keys():
            return None
        batch, leads = {}, set()
        for key, shape in self._shapes.items():
            part = parts[key]
            if shape is None or not isinstance(part, np.ndarray | np.generic | int):
                return None
            part = np.array(part)  # A copy, as torch refuses reversed and read-only arrays.
            lead = part.shape[: part.ndim - len(shape)]
            if part.shape != lead + shape or len(lead) > 1 or not 0 < sum(lead or [1]) <= MAX_BATCH:
                return None
            batch[key] = part.reshape(-1, *shape)
            leads.add(lead)
        if len(leads) > 1:
            return None
        outputs = self._actor(self._features(batch.get(None, batch)))
        if not np.isfinite(outputs).all():
            return None
        actions = self._head.sample(outputs, 0 if deterministic else self._head.noise((len(outputs),)))
        return self._clip(actions.reshape(lead + self._space.shape))  # type: ignore[operator]


def _is_image(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_image_space(space)


_PREDICTORS: WeakKeyDictionary[ActorCriticPolicy, Predictor] = WeakKeyDictionary()


def predict_quickly(policy: ActorCriticPolicy, observation: Any, deterministic: bool) -> np.ndarray | None:
    """What ``policy.predict`` returns as actions, or ``None`` where only torch can tell."""
    predictor = _PREDICTORS.get(policy)
    if predictor is None or not predictor.fits(policy):
        predictor = _PREDICTORS[policy] = Predictor(policy)
    return predictor(observation, deterministic) if predictor.is_usable else None
