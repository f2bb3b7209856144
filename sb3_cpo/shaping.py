"""Cost shaping: adding to each cost the learnt chance that one follows soon, which makes an upper bound of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch.nn.functional import binary_cross_entropy_with_logits

from sb3_cpo.critics import CostCritic, minibatches


def cost_ahead(costs: np.ndarray, dones: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """
    For each step, whether its episode has a positive cost within ``horizon`` steps, this one included.

    :param costs: Of shape ``(n_steps, n_envs, n_costs)``.
    :param dones: Of shape ``(n_steps, n_envs)``.
    :return: That, and whether the rollout reaches far enough to tell, of shape ``(n_steps, n_envs, 1)``.
    """
    steps = np.arange(len(costs))[:, None, None]

    def next_step_with(event: np.ndarray) -> np.ndarray:
        return np.minimum.accumulate(np.where(event, steps, np.inf)[::-1])[::-1]

    last = np.minimum(steps + horizon - 1, next_step_with(dones[..., None]))
    return next_step_with(costs > 0) <= last, last < len(costs)


class CostPredictor:
    """
    A classifier for ``cost_ahead``. Its network is made when first needed, so it costs nothing unless used.

    :param make_network: Makes a network with one output per cost, and its optimizer.
    """

    def __init__(self, make_network: Callable[[], tuple[CostCritic, th.optim.Optimizer]]):
        self._make_network = make_network
        self._parts: tuple[CostCritic, th.optim.Optimizer] | None = None

    @property
    def network(self) -> CostCritic:
        self._parts = self._parts or self._make_network()
        return self._parts[0]

    @property
    def optimizer(self) -> th.optim.Optimizer:
        self._parts = self._parts or self._make_network()
        return self._parts[1]

    @property
    def is_fitted(self) -> bool:
        return self._parts is not None and bool(self.network.layers[-1].get_parameter("bias").any())

    @th.no_grad()
    def chances(self, observations: PyTorchObs) -> th.Tensor:
        """:return: Of shape ``(batch, n_costs)``."""
        return self.network(observations).sigmoid()

    def fit(
        self, observations: PyTorchObs, labels: th.Tensor, known: th.Tensor, n_epochs: int, batch_size: int
    ) -> None:
        """Train on the results of ``cost_ahead``, with one row per sample."""
        labels, known = labels.float(), known.float()
        network, optimizer = self.network, self.optimizer
        if not self.is_fitted:
            # Start from the overall chance. From a half, a rare cost would look huge for many updates.
            chance = ((labels * known).sum(dim=0) + 0.5) / (known.sum() + 1)
            network.layers[-1].get_parameter("bias").data.copy_(chance.logit())
        for _ in range(n_epochs):
            for inputs, label, weight in minibatches(batch_size, observations, labels, known):
                loss = binary_cross_entropy_with_logits(network(inputs), label, weight=weight)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        if self._parts is None:
            return {}
        network, optimizer = self._parts
        return {"network": network.state_dict(), "optimizer": optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        self._parts = self._make_network() if state else None
        if self._parts:
            network, optimizer = self._parts
            network.load_state_dict(state["network"], strict)
            optimizer.load_state_dict(state["optimizer"])
