"""The cost critic, and the regression that fits it and the policy's own critic."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_cpo.perceptron import Pass
from sb3_cpo.scaling import standard_outputs
from sb3_cpo.structure import take


class CostCritic(nn.Module):
    """
    One value per cost, from a network shaped like the policy's critic.

    It lives outside the policy, so that any ``ActorCriticPolicy`` works unchanged. Its units are ReLU, which follow
    the sharp edge of a hazard better than tanh.

    :param policy: The policy whose kind of features extractor and layer sizes to use.
    :param n_costs: The number of outputs.
    """

    def __init__(self, policy: ActorCriticPolicy, n_costs: int):
        super().__init__()
        self.observation_space = policy.observation_space
        self.normalize_images = policy.normalize_images
        self.features_extractor = policy.make_features_extractor()
        net_arch = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        # A layer needs an output, so a model without constraints keeps an unused one.
        layers = create_mlp(self.features_extractor.features_dim, max(n_costs, 1), net_arch, nn.ReLU)
        self.n_costs = n_costs
        self.layers = nn.Sequential(*layers)
        if policy.ortho_init:
            self.apply(lambda module: policy.init_weights(module, gain=2**0.5))
        clear_head(self.layers)
        self.eval()

    def forward(self, observations: PyTorchObs) -> th.Tensor:
        """:return: Values of shape ``(batch, n_costs)``."""
        inputs = preprocess_obs(observations, self.observation_space, self.normalize_images)
        return self.layers(self.features_extractor(inputs))[:, : self.n_costs]


def _head(network: nn.Module) -> nn.Linear:
    return [module for module in network.modules() if isinstance(module, nn.Linear)][-1]


def clear_head(network: nn.Module) -> None:
    """Start a critic at zero: the only guess that is as good in any units, and that adds no noise."""
    for parameter in _head(network).parameters():
        nn.init.zeros_(parameter)


def is_flat(network: nn.Module) -> np.ndarray:
    """For each of a critic's outputs, whether it is still the same for every observation."""
    return ~_head(network).weight.any(dim=1).cpu().numpy()


def minibatches(batch_size: int, observations: PyTorchObs, *columns: th.Tensor) -> Iterator[list[Any]]:
    """One pass over the samples in a random order."""
    for indices in th.randperm(len(columns[0]), device=columns[0].device).split(batch_size):
        yield [take(part, indices) for part in (observations, *columns)]


def fit_critic(
    predict: Callable[[PyTorchObs], th.Tensor] | list[nn.Module],
    network: nn.Module,
    optimizer: th.optim.Optimizer,
    targets: th.Tensor,
    counts: th.Tensor,
    flat: np.ndarray,
    observations: PyTorchObs,
    frozen: set[nn.Parameter],
    n_epochs: int,
    batch_size: int,
) -> float:
    """
    Fit a critic by least squares, with each output in standard units.

    :param predict: The critic, or the layers of one that is a perceptron on ``observations``, which is faster.
    :param network: Its last layer, or a module that ends in it.
    :param targets: Shape ``(batch, n_outputs)``, in true units.
    :param counts: Whether each target counts.
    :param flat: The outputs that only learn the mean, as nothing but noise sets their targets apart.
    :param frozen: Those of the optimizer's parameters that must not change.
    :return: The mean loss in the last epoch, in standard units. NaN if the whole critic is frozen.
    """
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad and p not in frozen]
    if not parameters:
        return np.nan
    head, mean = _head(network), targets.mean(dim=0)
    # The head's own size keeps its weights moderate in standard units when the targets suddenly stop varying.
    std = th.maximum(targets.std(dim=0), 0.1 * head.weight.detach().norm(dim=1))
    std = th.where(std > 1e-20, std, 1.0)
    standard_targets, weights = (targets - mean) / std, counts * th.as_tensor(~flat).to(targets)
    optimizer.zero_grad()
    with standard_outputs(head, mean, std):
        for _ in range(n_epochs):
            losses = []
            for inputs, target, weight in minibatches(batch_size, observations, standard_targets, weights):
                if callable(predict):
                    loss = (weight * ((predict(inputs) - mean) / std - target)).square().mean()
                    optimizer.zero_grad()
                    loss.backward(inputs=parameters)
                else:
                    loss = _set_gradients(Pass(predict, inputs), target, weight)
                optimizer.step()
                losses.append(loss.detach())
    head.bias.data[flat] = mean[flat]
    return th.stack(losses).mean().item()


@th.no_grad()
def _set_gradients(batch: Pass, targets: th.Tensor, weights: th.Tensor) -> th.Tensor:
    """Return the mean squared error, and give each trainable parameter its gradient. Weights are 0 or 1."""
    errors = (batch.outputs - targets).mul_(weights)
    for parameter, gradient in batch.pull(errors[:, None] * (2 / errors.numel())):
        parameter.grad = gradient.view_as(parameter) if parameter.requires_grad else None
    return errors.square().mean()
