"""The sampled objective and constraints around the policy that collected a rollout."""

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_cpo.structure import take
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from sb3_cpo.trust_region.fisher import flat_gradient


class Surrogate:
    """
    ``E[(ratio - 1) * advantage]`` for the return and for each cost.

    :param parameters: The actor's parameters.
    :param advantages: Of shape ``(n_samples, 1 + n_costs)``: centred, and in the units of the return and the limits.
    """

    def __init__(
        self,
        policy: ActorCriticPolicy,
        parameters: list[nn.Parameter],
        observations: PyTorchObs,
        actions: th.Tensor,
        advantages: th.Tensor,
    ):
        self.policy, self.parameters = policy, parameters
        self.observations, self.actions, self.advantages = observations, actions, advantages
        self.old_distribution = frozen_distribution(policy, observations)
        self.old_log_prob = self.old_distribution.log_prob(actions)

    def gradients(self, indices: th.Tensor) -> th.Tensor:
        """The policy gradients on some of the samples, of shape ``(1 + n_costs, n_parameters)``."""
        log_prob = self.policy.get_distribution(take(self.observations, indices)).log_prob(self.actions[indices])
        objectives = log_prob @ self.advantages[indices] / len(indices)
        return th.stack([flat_gradient(objective, self.parameters) for objective in objectives])

    def distance_from(self, log_probs: th.Tensor) -> float:
        """An estimate of the KL between the old policy and one that gives the actions these log-probabilities."""
        return (self.old_log_prob - log_probs.flatten()).square().mean().item() / 2

    def standard_errors(self, kl: float) -> np.ndarray:
        """The sampling error of each change for a step of this KL, where the ratios have a variance of ``2 kl``."""
        return self.advantages.std(dim=0).cpu().numpy() * np.sqrt(2 * kl / len(self.advantages))

    @th.no_grad()
    def evaluate(self) -> tuple[float, np.ndarray]:
        """The mean KL from the old policy to the present one, and the change in the return and in each cost."""
        distribution = self.policy.get_distribution(self.observations)
        excess_ratio = th.expm1(distribution.log_prob(self.actions) - self.old_log_prob)
        changes = excess_ratio @ self.advantages / len(excess_ratio)
        return mean_kl(self.old_distribution, distribution).item(), changes.cpu().numpy()
