"""PPO-Lagrangian (Ray, Achiam and Amodei, 2019), from SB3's PPO and this package's cost collection."""

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_cpo import CostOnPolicyAlgorithm, evaluate_constraints


class PPOLagrangian(CostOnPolicyAlgorithm, PPO):
    """PPO on the reward less a multiple of each cost. Each multiplier rises while its cost is over the limit."""

    def __init__(self, policy, env, cost_limit=None, multiplier_rate=0.1, **kwargs):
        super().__init__(policy, env, cost_limit, **kwargs)
        self.multiplier_rate, self.multipliers = multiplier_rate, 0.0

    def train(self):
        buffer, costs = self.rollout_buffer, self.recent_costs
        excess = [costs[key] - c.limit if key in costs else 0 for key, c in self.constraints.items()]
        self.multipliers = np.maximum(self.multipliers + self.multiplier_rate * np.array(excess), 0)
        buffer.advantages -= buffer.cost_advantages @ self.multipliers
        PPO.train(self)

        observations, targets = buffer.flat_observations(), buffer.flatten(buffer.cost_returns)
        self._update_learning_rate(self.cost_optimizer)
        for _ in range(self.n_epochs):
            for rows in th.randperm(len(targets)).split(self.batch_size):
                self.cost_optimizer.zero_grad()
                (self.cost_critic(observations[rows]) - targets[rows]).square().mean().backward()
                self.cost_optimizer.step()


if __name__ == "__main__":
    env = make_vec_env("sb3_cpo/PointCircle-v0", n_envs=16)
    model = PPOLagrangian("MlpPolicy", env, cost_limit=10, n_steps=128, batch_size=256, seed=0).learn(200_000)
    print(evaluate_constraints(model, env))
