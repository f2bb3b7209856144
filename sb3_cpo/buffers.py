"""SB3's rollout buffers, extended with costs."""

from copy import copy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_cpo.rollout.returns import sum_to_go, td_residuals


class CostRolloutBuffer(RolloutBuffer):
    """
    A ``RolloutBuffer`` that also stores costs. It takes the same arguments.

    Once a rollout has ended, ``costs``, ``cost_values``, ``cost_advantages`` and ``cost_returns`` have the shape
    ``(n_steps, n_envs, n_constraints)``. ``costs`` are as the environment reported them. The other three describe
    what each kind of limit sums: see ``Ledger``.
    """

    #: ``rewards`` without the values that are added to them at timeouts, plus what callbacks add to ``advantages``.
    raw_rewards: np.ndarray
    #: If set, the lambda of ``advantages``. ``returns`` keep ``gae_lambda``.
    advantage_lambda: float | None = None

    def reset(self) -> None:
        super().reset()
        self.costs = self.cost_values = self.cost_advantages = self.cost_returns = np.zeros(
            (self.buffer_size, self.n_envs, 0), dtype=np.float32
        )

    def add_step(self, obs: Any, actions: np.ndarray, rewards: np.ndarray, episode_starts: np.ndarray) -> None:
        """Store what only the environment knows. Values and log-probabilities follow in one batch."""
        if isinstance(self.observations, dict):
            for key, stored in self.observations.items():
                stored[self.pos] = obs[key].reshape(stored.shape[1:])
        else:
            self.observations[self.pos] = obs.reshape(self.observations.shape[1:])
        self.actions[self.pos] = actions.reshape(self.n_envs, -1)
        self.rewards[self.pos] = rewards
        self.episode_starts[self.pos] = episode_starts
        self.pos += 1
        self.full = self.pos == self.buffer_size

    def compute_returns_and_advantage(self, last_values: th.Tensor, dones: np.ndarray) -> None:
        """The same as SB3's, without its loop over steps."""
        discounts = self.gamma * (1 - np.vstack([self.episode_starts[1:], dones]))
        residuals = td_residuals(self.rewards, self.values, last_values.cpu().numpy().ravel(), discounts)
        self.advantages = sum_to_go(residuals, discounts * self.gae_lambda).astype(np.float32)
        self.returns = self.advantages + self.values
        if self.advantage_lambda not in (None, self.gae_lambda):
            self.advantages = sum_to_go(residuals, discounts * self.advantage_lambda).astype(np.float32)

    def compute_cost_returns_and_advantage(
        self, signals: np.ndarray, last_values: np.ndarray, discounts: np.ndarray
    ) -> None:
        """Fill ``cost_advantages`` and ``cost_returns``. The arguments are those of ``td_residuals``."""
        self._cost_residuals = td_residuals(signals, self.cost_values, last_values, discounts)
        self._cost_discounts = discounts
        self.cost_advantages = self.cost_advantages_for(self.gae_lambda)
        self.cost_returns = self.cost_advantages + self.cost_values

    def cost_advantages_for(self, gae_lambda: float | np.ndarray) -> np.ndarray:
        """The cost advantages for any lambda, or for one per cost."""
        return sum_to_go(self._cost_residuals, self._cost_discounts * gae_lambda).astype(np.float32)

    def get(self, batch_size: int | None = None) -> Any:
        """SB3's shuffled minibatches, from a view of the buffer: SB3's ``get`` flattens the arrays that it is given."""
        view: Any = copy(self)
        if isinstance(view.observations, dict):
            view.observations = dict(view.observations)
        return super(CostRolloutBuffer, view).get(batch_size)

    def flatten(self, array: np.ndarray) -> th.Tensor:
        """One row per sample, by environment and then by time, on the buffer's device."""
        return self.to_torch(self.swap_and_flatten(array), copy=False)

    def unflatten(self, rows: th.Tensor) -> np.ndarray:
        """The inverse of ``flatten``."""
        return rows.cpu().numpy().reshape(self.n_envs, self.buffer_size, *rows.shape[1:]).swapaxes(0, 1).copy()

    def flat_observations(self) -> PyTorchObs:
        """All observations, in the order of ``flatten``."""
        if isinstance(self.observations, dict):
            return {key: self.flatten(part) for key, part in self.observations.items()}
        return self.flatten(self.observations)

    def flat_actions(self) -> th.Tensor:
        """All actions, in the order of ``flatten`` and in the shape that ``log_prob`` takes."""
        actions = self.flatten(self.actions).float()
        return actions.flatten() if isinstance(self.action_space, spaces.Discrete) else actions


class DictCostRolloutBuffer(CostRolloutBuffer, DictRolloutBuffer):
    """A ``CostRolloutBuffer`` for ``Dict`` observations."""
