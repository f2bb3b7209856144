"""What can be known about a policy from how it is built."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

_FORWARD_METHODS = (
    "forward",
    "extract_features",
    "get_distribution",
    "predict_values",
    "evaluate_actions",
    "_get_action_dist_from_latent",
)
_DISTRIBUTIONS = (
    DiagGaussianDistribution,
    CategoricalDistribution,
    MultiCategoricalDistribution,
    BernoulliDistribution,
)


def actor_layers(policy: ActorCriticPolicy) -> list[nn.Module]:
    """A stock policy's layers from features to the distribution's mean or logits."""
    return [*policy.mlp_extractor.policy_net, policy.action_net]


def critic_layers(policy: ActorCriticPolicy) -> list[nn.Module]:
    """A stock policy's layers from features to the value."""
    return [*policy.mlp_extractor.value_net, policy.value_net]


def has_stock_methods(policy: ActorCriticPolicy, *names: str) -> bool:
    """Whether these are SB3's own, replaced neither in a subclass nor on the object."""
    return all(getattr(getattr(policy, name), "__func__", None) is getattr(ActorCriticPolicy, name) for name in names)


def is_stock(policy: ActorCriticPolicy) -> bool:
    """Whether vector observations reach a linear layer unchanged, through none of the user's code."""
    return (
        has_stock_methods(policy, *_FORWARD_METHODS)
        and type(policy.pi_features_extractor) in (FlattenExtractor, CombinedExtractor)
        and type(policy.vf_features_extractor) is type(policy.pi_features_extractor)
        and type(policy.mlp_extractor) is MlpExtractor
        and all(type(layers[0]) is nn.Linear for layers in (actor_layers(policy), critic_layers(policy)))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules())
        # Without a hidden layer, gSDE draws its noise from the observation itself.
        and not (policy.use_sde and len(actor_layers(policy)) == 1)
    )


def is_stock_mlp(policy: ActorCriticPolicy) -> bool:
    """Whether the policy is a plain tanh or ReLU perceptron, which the tuned path can run by itself."""
    return (
        is_stock(policy)
        and type(policy.action_dist) in _DISTRIBUTIONS
        and not policy.squash_output
        and not list(policy.pi_features_extractor.parameters())
        and all(
            all(type(layer) is nn.Linear and layer.bias is not None for layer in layers[::2])
            and all(type(layer) in (nn.Tanh, nn.ReLU) for layer in layers[1::2])
            for layers in (actor_layers(policy), critic_layers(policy))
        )
        and all(parameter.requires_grad for parameter in policy.parameters())
    )


def is_small(network: nn.Module) -> bool:
    """Whether a pass is so cheap that the overhead of its operations counts: up to about two layers of 128."""
    modules = network.modules()
    return sum(p.numel() for p in network.parameters()) < 60_000 and not any(isinstance(m, nn.Conv2d) for m in modules)


def flat_features(policy: ActorCriticPolicy, observations: PyTorchObs) -> th.Tensor:
    """What a stock MLP's networks take: its extractors have no parameters, so one serves for all."""
    return policy.pi_features_extractor(preprocess_obs(observations, policy.observation_space, policy.normalize_images))


def observation_parts(space: spaces.Space) -> dict[str | None, spaces.Space]:
    """The parts of an observation in the order of their features. The key is ``None`` outside a ``Dict``."""
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def take(batch: Any, indices: th.Tensor) -> Any:
    """Some rows of a tensor, or of each in a dict."""
    if isinstance(batch, dict):
        return {key: take(part, indices) for key, part in batch.items()}
    return batch.index_select(0, indices.to(batch.device))


def find_actor_parameters(
    policy: ActorCriticPolicy, observations: PyTorchObs, actions: th.Tensor
) -> list[nn.Parameter]:
    """The trainable parameters that the action distribution depends on, found from the autograd graph."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    log_prob = policy.get_distribution(take(observations, th.arange(2))).log_prob(actions[:2])
    gradients = th.autograd.grad(log_prob.sum(), trainable, allow_unused=True)
    return [parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
