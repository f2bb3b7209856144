"""
Scaling of observations and value targets.

A linear layer can absorb a shift and a scale of its inputs or outputs. The networks therefore always take raw
observations and return true values, and are rewritten in standard units only while they are trained.
So new statistics do not change what a network computes, but for the two cases in ``ObservationScaler.update``.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_cpo.structure import actor_layers, is_stock, observation_parts

#: A feature whose spread grows by more than this factor in one update was only jitter before,
#: unless no more than this share of its values lie that far out.
MAX_GROWTH, MAX_OUTLIERS = 10, 0.005
#: Added to the correlation matrix before whitening, so that no direction is stretched more than tenfold.
RIDGE = 0.01
#: With more features than this, each is scaled by itself. Saved models depend on it.
MAX_WHITENED = 512


def compose(weight: th.Tensor, bias: th.Tensor, shift: th.Tensor, scale: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The weight and bias of ``x -> layer(shift + scale * x)``, in double precision."""
    return weight.double() * scale, bias.double() + weight.double() @ shift


@th.no_grad()
def _assign(layer: nn.Linear, weight: th.Tensor, bias: th.Tensor) -> None:
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)


def _snapshot(layer: nn.Linear) -> tuple[th.Tensor, th.Tensor]:
    return layer.weight.detach().clone(), layer.bias.detach().clone()


@dataclass(frozen=True)
class Units:
    """
    A change of units for some of the features: ``z = (x - mean) @ forward`` and ``x = mean + z @ back``.

    A diagonal matrix is held as a vector.
    """

    columns: th.Tensor
    mean: th.Tensor
    forward: th.Tensor
    back: th.Tensor


def _times(rows: th.Tensor, matrix: th.Tensor) -> th.Tensor:
    return rows * matrix if matrix.ndim == 1 else rows @ matrix


@contextmanager
def standard_inputs(layer: nn.Linear, units: Units) -> Iterator[None]:
    """Make ``layer`` take features in other units for a while. If it is not trained, it comes back bit for bit."""
    columns, (raw_weight, raw_bias) = units.columns, _snapshot(layer)
    weight = raw_weight.double().clone()
    bias = raw_bias + weight[:, columns] @ units.mean
    weight[:, columns] = _times(weight[:, columns], units.back.t())
    start_weight, start_bias = weight.to(raw_weight), bias.to(raw_bias)
    try:
        _assign(layer, start_weight, start_bias)
        yield
    finally:
        weight, bias = _snapshot(layer)
        change = (weight - start_weight).double()
        change[:, columns] = _times(change[:, columns], units.forward.t())
        _assign(layer, raw_weight + change, raw_bias + (bias - start_bias) - change[:, columns] @ units.mean)


@contextmanager
def standard_outputs(layer: nn.Linear, mean: th.Tensor, std: th.Tensor) -> Iterator[None]:
    """Hold ``layer``'s parameters in the units of ``(y - mean) / std`` for a while. It still returns ``y``."""
    _assign(layer, layer.weight / std[:, None], (layer.bias - mean) / std)
    hook = layer.register_forward_hook(lambda _layer, _inputs, output: th.addcmul(mean, output, std))
    try:
        yield
    finally:
        hook.remove()
        _assign(layer, layer.weight * std[:, None], layer.bias * std + mean)


class ObservationScaler(nn.Module):
    """
    The running mean and covariance of the features of a stock policy that are raw ``Box`` observations.

    :param policy: A new policy. One that runs the user's code on observations is left unscaled.
    """

    count: th.Tensor
    mean: th.Tensor
    var: th.Tensor
    covariance: th.Tensor
    fingerprint: th.Tensor
    indices: th.Tensor

    def __init__(self, policy: ActorCriticPolicy):
        super().__init__()
        columns = _vector_columns(policy) if is_stock(policy) else {}
        #: The number of features in each part of the observation that is scaled.
        self.sizes = {key: len(span) for key, span in columns.items()}
        indices = th.tensor([index for span in columns.values() for index in span], dtype=th.int64)
        size = policy.features_dim if policy.features_dim <= MAX_WHITENED else 0
        self.register_buffer("indices", indices, persistent=False)
        self.register_buffer("count", th.zeros((), dtype=th.float64))
        self.register_buffer("mean", th.zeros(policy.features_dim, dtype=th.float64))
        self.register_buffer("var", th.zeros(policy.features_dim, dtype=th.float64))
        self.register_buffer("covariance", th.zeros(size, size, dtype=th.float64))
        self.register_buffer("fingerprint", _fingerprint(actor_layers(policy)[0]) if columns else th.zeros(1))

    @property
    def std(self) -> th.Tensor:
        """The standard deviation, or 1 for a feature that varies by no more than rounding."""
        std = self.var.sqrt()
        return th.where(std > 1e-6 * self.mean.abs() + 1e-12, std, 1.0)

    def is_unscaled(self, layer: nn.Linear) -> bool:
        """Whether the actor's first layer still has its random first weights, unlike one that was pretrained."""
        return th.equal(_fingerprint(layer), self.fingerprint) and not self.count

    def keep_weights(self) -> None:
        """Never rescale the actor's first layer: it was trained elsewhere, on inputs of any size."""
        self.fingerprint.fill_(th.inf)

    def update(self, observations: PyTorchObs, layers: Sequence[nn.Linear], are_new: Sequence[bool]) -> None:
        """
        Add a batch to the statistics, and rescale the weights that were meant for inputs of another size.

        Those are random first weights, and the weights on a feature that only jittered until now.

        :param layers: The first layer of each network, the actor's first.
        :param are_new: Whether each still has its random first weights.
        """
        if layers and not (are_new[0] or self.count):
            self.keep_weights()
        if self.fingerprint.isinf().all():
            layers, are_new = layers[1:], are_new[1:]
        old_mean, old_std, varied = self.mean.clone(), self.std, self.std == self.var.sqrt()
        self._add(observations)
        woke_up = varied & (self.std > MAX_GROWTH * old_std)
        if woke_up.any():  # A few outliers say nothing against the weights.
            far = (self._gather(observations) - old_mean[self.indices]).abs() > MAX_GROWTH * old_std[self.indices]
            woke_up[self.indices] &= far.double().mean(dim=0) > MAX_OUTLIERS
        shrink = th.where(woke_up, old_std / self.std, 1.0)
        for layer, is_new in zip(layers, are_new, strict=True):
            shift, scale = (-self.mean / self.std, 1 / self.std) if is_new else (old_mean * (1 - shrink), shrink)
            _assign(layer, *compose(*_snapshot(layer), shift, scale))

    def _add(self, observations: PyTorchObs) -> None:
        features, columns = self._gather(observations), self.indices
        share = len(features) / (self.count + len(features))
        mean = features.mean(dim=0)
        centred, gap = features - mean, mean - self.mean[columns]
        self.var[columns] += share * (centred.square().mean(dim=0) - self.var[columns] + (1 - share) * gap**2)
        if len(self.covariance):
            block, covariance = (columns[:, None], columns), centred.T @ centred / len(features)
            self.covariance[block] += share * (covariance - self.covariance[block] + (1 - share) * th.outer(gap, gap))
        self.mean[columns] += share * gap
        self.count += len(features)

    def _gather(self, observations: PyTorchObs) -> th.Tensor:
        """The scaled features, side by side."""
        parts = _by_key(observations)
        return th.cat([parts[key].reshape(len(parts[key]), -1) for key in self.sizes], dim=1).double()

    def units(self, whitening: float) -> Units:
        """
        Standard units, with correlations taken out.

        What matters can hide in a small difference of features, as distance does in a lidar's rays. Gradients are
        slow to find it unless it is stretched.

        :param whitening: How far to go, from 0 (not at all) to 1.
        """
        std = self.std[self.indices]
        if not (whitening and len(self.covariance)):
            return Units(self.indices, self.mean[self.indices], 1 / std, std)
        values, axes = th.linalg.eigh(self.covariance[self.indices][:, self.indices] / th.outer(std, std))
        spreads = ((values.clamp(min=0) + RIDGE) / (1 + RIDGE)) ** (whitening / 2)
        forward, back = (axes / spreads) @ axes.T, (axes * spreads) @ axes.T
        return Units(self.indices, self.mean[self.indices], forward / std[:, None], back * std)

    @contextmanager
    def standardized(
        self, observations: PyTorchObs, first_layers: Sequence[nn.Linear], whitening: float
    ) -> Iterator[PyTorchObs]:
        """Yield the observations in standard units, while ``first_layers`` take them in those units."""
        parts, units = _by_key(observations), self.units(whitening)
        features = _times(self._gather(observations) - units.mean, units.forward).float()
        for key, part in zip(self.sizes, features.split(list(self.sizes.values()), dim=1), strict=True):
            parts[key] = part.reshape(parts[key].shape)
        with ExitStack() as stack:
            for layer in first_layers:
                stack.enter_context(standard_inputs(layer, units))
            yield parts.get(None, parts)


def _by_key(observations: PyTorchObs) -> dict[Any, Any]:
    return dict(observations.items()) if isinstance(observations, dict) else {None: observations}


def _fingerprint(layer: nn.Module) -> th.Tensor:
    return next(layer.parameters()).detach()[0].clone()


def _vector_columns(policy: ActorCriticPolicy) -> dict[str | None, range]:
    """Where each ``Box`` that is not an image lies among a stock policy's features."""
    columns, start = {}, 0
    for key, space in observation_parts(policy.observation_space).items():
        extractor = policy.features_extractor.extractors[key] if key else None  # type: ignore[index]
        size = extractor.features_dim if isinstance(extractor, NatureCNN) else get_flattened_obs_dim(space)
        if isinstance(space, spaces.Box) and not isinstance(extractor, NatureCNN) and not is_image_space(space):
            columns[key] = range(start, start + size)
        start += size
    return columns
