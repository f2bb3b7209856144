"""Writing a policy as one ONNX file that takes the environment's own observations."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import nn
from torch.distributions import Bernoulli, Categorical, Distribution, Normal

from sb3_cpo.evaluation import acting_part, kept_distribution
from sb3_cpo.files import write_atomically
from sb3_cpo.structure import observation_parts


def export_onnx(
    model: BaseAlgorithm,
    path: str | os.PathLike[str],
    vec_normalize: VecNormalize | None = None,
    channels_last: bool | None = None,
) -> None:
    """
    Write the model's policy as one ONNX file.

    Its input is a batch of raw observations, named ``obs``, or ``obs.<key>`` for each part of a ``Dict``. Its outputs
    are ``action``, as ``predict(obs, deterministic=True)`` gives it, and the parameters of the action distribution:
    ``mean`` and ``std``, before clipping or squashing, or ``logits`` and ``probabilities``.

    :param model: Any Stable-Baselines3 model that is not recurrent.
    :param path: The file to write.
    :param vec_normalize: The ``VecNormalize`` that the model was trained with; by default, that of its environment.
    :param channels_last: Whether images come as height, width, channels. By default they come as the model's
        environment gives them, and channels last if it has none.
    """
    if missing := [name for name in ("onnx", "onnxscript") if importlib.util.find_spec(name) is None]:
        raise ImportError(f'Exporting needs {" and ".join(missing)}. In a clone of sb3_cpo: pip install ".[export]"')
    if isinstance(model.policy, RecurrentActorCriticPolicy):
        raise ValueError("A recurrent policy cannot be exported, since the file has no input for its hidden state.")
    normalizer = _find_normalizer(model, vec_normalize)
    if channels_last is None:
        channels_last = model.env is None or unwrap_vec_wrapper(model.env, VecTransposeImage) is not None
    parts = observation_parts(model.observation_space)
    inputs = [_Input(key, space, normalizer, channels_last) for key, space in parts.items()]
    module = _DeployedPolicy(model.policy, inputs).to(model.device).eval()
    examples = tuple(part.example().to(model.device) for part in inputs)
    # The first input names the batch axis, and the graph ties the others to it.
    batch_axes = [th.export.Dim("batch"), *[th.export.Dim.DYNAMIC] * (len(inputs) - 1)]

    with kept_distribution(model.policy), _unchecked_distributions(), th.no_grad():
        program = th.onnx.export(
            module,
            (examples,),
            input_names=["obs" if key is None else f"obs.{key}" for key in parts],
            output_names=list(module(examples)),
            dynamic_shapes=(tuple({0: axis} for axis in batch_axes),),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of the machine that exported it.
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, proto.SerializeToString())


def _find_normalizer(model: BaseAlgorithm, vec_normalize: VecNormalize | None) -> VecNormalize | None:
    """The ``VecNormalize`` that scales the model's observations, if one does."""
    normalizer = model.get_vec_normalize_env() if vec_normalize is None else vec_normalize
    if normalizer is None:
        # An on-policy model keeps an unnormalised observation only under VecNormalize, and saves it in its zip.
        is_as_saved = model.env is None or model._last_obs is None
        if is_as_saved and isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
            raise ValueError(
                "The model was trained with VecNormalize, whose statistics are not in its zip. "
                "Pass vec_normalize=VecNormalize.load(path, env)."
            )
        return None
    if not isinstance(normalizer, VecNormalize):
        raise TypeError(f"vec_normalize must be a VecNormalize, as from VecNormalize.load, not {normalizer!r}.")
    return normalizer if normalizer.norm_obs else None


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Turn off torch's checks of a distribution's parameters: they branch on values, which a graph cannot."""
    checked = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(checked)


class _Input(nn.Module):
    """What SB3's wrappers do to one part of an observation before the policy sees it."""

    mean: th.Tensor
    std: th.Tensor

    def __init__(self, key: str | None, space: spaces.Space, normalizer: VecNormalize | None, channels_last: bool):
        super().__init__()
        self.key, self.space = key, space
        self.transposes = channels_last and is_image_space(space)
        self.clip: float | None = None
        if normalizer is None:
            return
        statistics: Any = normalizer.obs_rms
        if isinstance(statistics, dict) and key is not None and (statistics := statistics.get(key)) is None:
            return
        if isinstance(statistics, dict) or statistics.mean.shape != space.shape:
            raise ValueError(
                f"The VecNormalize is for {normalizer.observation_space}, but the policy takes {space}. "
                "Pass the one that it was trained with. It cannot be folded in from under a VecFrameStack."
            )
        self.clip = float(normalizer.clip_obs)
        self.register_buffer("mean", th.tensor(statistics.mean, dtype=th.float64))
        self.register_buffer("std", th.tensor(np.sqrt(statistics.var + normalizer.epsilon), dtype=th.float64))

    def example(self) -> th.Tensor:
        """A batch of two, since a size of 1 would be taken for a constant."""
        assert self.space.shape is not None
        zeros = np.zeros((2, *self.space.shape), dtype=self.space.dtype)
        return th.tensor(np.moveaxis(zeros, 1, -1).copy() if self.transposes else zeros)

    def forward(self, obs: th.Tensor) -> th.Tensor:
        if self.clip is not None:
            return ((obs.double() - self.mean) / self.std).float().clamp(-self.clip, self.clip)
        return obs.permute(0, 3, 1, 2) if self.transposes else obs


class _DeployedPolicy(nn.Module):
    """``predict(obs, deterministic=True)`` and the action distribution, in torch from end to end."""

    low: th.Tensor
    high: th.Tensor

    def __init__(self, policy: BasePolicy, inputs: list[_Input]):
        super().__init__()
        self.policy, self.inputs = policy, nn.ModuleList(inputs)
        self.keys = [part.key for part in inputs]
        if isinstance(space := policy.action_space, spaces.Box):
            self.register_buffer("low", th.tensor(space.low, dtype=th.float32))
            self.register_buffer("high", th.tensor(space.high, dtype=th.float32))

    def forward(self, raw: tuple[th.Tensor, ...]) -> dict[str, th.Tensor]:
        parts: Any = {key: prepare(part) for key, prepare, part in zip(self.keys, self.inputs, raw, strict=True)}
        space: Any = self.policy.action_space
        action = self.policy._predict(parts.get(None, parts), deterministic=True).reshape(-1, *space.shape)
        if isinstance(space, spaces.Box) and self.policy.squash_output:
            action = self.low + 0.5 * (action + 1) * (self.high - self.low)
        elif isinstance(space, spaces.Box):
            action = th.minimum(th.maximum(action, self.low), self.high)
        # SB3's distribution keeps the parameters of the last call.
        action_dist = getattr(acting_part(self.policy), "action_dist", None)
        return {"action": action, **_parameters(getattr(action_dist, "distribution", None))}


def _parameters(distribution: Any) -> dict[str, th.Tensor]:
    """A distribution's parameters by name. Those of several choices are joined, and a policy without one has none."""
    if isinstance(distribution, Normal):
        return {"mean": distribution.loc, "std": distribution.scale}
    if isinstance(distribution, Categorical | Bernoulli):
        return {"logits": distribution.logits, "probabilities": distribution.probs}
    if isinstance(distribution, list):
        choices = [_parameters(choice) for choice in distribution]
        return {name: th.cat([choice[name] for choice in choices], dim=1) for name in choices[0]}
    return {}
