"""Products with the Fisher matrix, the Hessian of the mean KL. Each takes and returns ``(n_vectors, n_parameters)``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_cpo.structure import actor_layers, is_stock_mlp
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl

FisherProduct = Callable[[th.Tensor], th.Tensor]


def make_fisher_product(
    policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs
) -> FisherProduct:
    """The fastest Fisher product for this policy, on these observations."""
    return (MlpFisher if is_stock_mlp(policy) else AutogradFisher)(policy, parameters, observations)


def flat_gradient(output: th.Tensor, parameters: Sequence[nn.Parameter], create_graph: bool = False) -> th.Tensor:
    """The gradient as one vector, with zeros for parameters that the output does not use. The graph is kept."""
    gradients = th.autograd.grad(
        output, parameters, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return th.cat([gradient.reshape(-1) for gradient in gradients])


class AutogradFisher:
    """For any policy, by differentiating the KL twice."""

    def __init__(self, policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs):
        self.parameters = parameters
        kl = mean_kl(frozen_distribution(policy, observations), policy.get_distribution(observations))
        self.kl_gradient = flat_gradient(kl, parameters, create_graph=True)

    def __call__(self, vectors: th.Tensor) -> th.Tensor:
        return th.stack([flat_gradient(self.kl_gradient @ vector, self.parameters) for vector in vectors])


class MlpFisher:
    """
    For a stock MLP, as ``J^T M J``: ``J`` is the network's Jacobian and ``M`` the Fisher matrix of its outputs.

    The activations are computed once. All vectors then go forward and back together, in a few matrix products.
    """

    @th.no_grad()
    def __init__(self, policy: ActorCriticPolicy, parameters: Sequence[nn.Parameter], observations: PyTorchObs):
        self.parameters = parameters
        layers: list[Any] = actor_layers(policy)
        self.linears = layers[::2]
        features = preprocess_obs(observations, policy.observation_space, policy.normalize_images)
        self.inputs, self.slopes = [policy.pi_features_extractor(features)], []
        for linear, activation in zip(self.linears, layers[1::2], strict=False):
            hidden = activation(linear(self.inputs[-1]))
            self.inputs.append(hidden)
            self.slopes.append((1 - hidden**2 if isinstance(activation, nn.Tanh) else hidden.sign())[:, None])
        self.output_fisher = _output_fisher(policy, self.linears[-1](self.inputs[-1])[:, None])

    @th.no_grad()
    def __call__(self, vectors: th.Tensor) -> th.Tensor:
        n_vectors, n_samples = len(vectors), len(self.inputs[0])
        parts = dict(zip(self.parameters, vectors.split([p.numel() for p in self.parameters], dim=1), strict=True))

        # Forward: how each layer's output moves along each vector, of shape (n_samples, n_vectors, width).
        change = th.empty(0)
        for depth, (linear, inputs) in enumerate(zip(self.linears, self.inputs, strict=True)):
            weights = parts[linear.weight].reshape(-1, linear.in_features)
            direct = th.addmm(parts[linear.bias].flatten(), inputs, weights.T).view(-1, linear.out_features)
            if depth > 0:
                direct.addmm_(change.mul_(self.slopes[depth - 1]).view(-1, linear.in_features), linear.weight.T)
            change = direct.view(n_samples, n_vectors, -1)

        # What no layer overwrites below is a Gaussian's log_std, whose Fisher information is 2.
        products = {parameter: 2 * part for parameter, part in parts.items()}
        change = self.output_fisher(change) / n_samples
        for depth, linear in reversed(list(enumerate(self.linears))):
            products[linear.weight] = (change.view(n_samples, -1).T @ self.inputs[depth]).view(n_vectors, -1)
            products[linear.bias] = change.sum(dim=0)
            if depth > 0:
                change = (change @ linear.weight).mul_(self.slopes[depth - 1])
        return th.cat(list(products.values()), dim=1)


def _output_fisher(policy: ActorCriticPolicy, outputs: th.Tensor) -> Callable[[th.Tensor], th.Tensor]:
    """The product with the Fisher matrix of the mean or the logits."""
    space = policy.action_space
    if isinstance(space, spaces.Box):
        precision = th.exp(-2 * policy.log_std)
        return lambda change: precision * change
    if isinstance(space, spaces.MultiBinary):
        variance = th.sigmoid(outputs) * th.sigmoid(-outputs)
        return lambda change: variance * change
    sizes = space.nvec.tolist() if isinstance(space, spaces.MultiDiscrete) else [outputs.shape[-1]]
    probs = [logits.softmax(dim=-1) for logits in outputs.split(sizes, dim=-1)]
    return lambda change: th.cat(
        [p * (x - (p * x).sum(dim=-1, keepdim=True)) for p, x in zip(probs, change.split(sizes, dim=-1), strict=True)],
        dim=-1,
    )
