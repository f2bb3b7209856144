"""Exact values, advantages and state distributions."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sb3_cpo.tabular.chain import Chain
from sb3_cpo.tabular.cmdp import CMDP

#: Differences below this share of the largest value count as rounding.
ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Evaluation:
    """
    All that the theory needs of one policy. A first axis of ``1 + n_costs`` holds the reward, and then each cost.

    :param policy: Of shape ``(n_states, n_actions)``.
    :param returns: ``J``, the expected discounted sums, of shape ``(1 + n_costs,)``.
    :param values: ``V``, of shape ``(1 + n_costs, n_states)``.
    :param advantages: ``A = Q - V``, of shape ``(1 + n_costs, n_states, n_actions)``.
    :param distribution: ``d``, the discounted distribution of states, which sums to 1.
    """

    cmdp: CMDP
    policy: np.ndarray
    returns: np.ndarray
    values: np.ndarray
    advantages: np.ndarray
    distribution: np.ndarray

    @property
    def reward(self) -> float:
        """The expected discounted sum of rewards."""
        return float(self.returns[0])

    @property
    def costs(self) -> np.ndarray:
        """The expected discounted sum of each cost."""
        return self.returns[1:]

    @property
    def occupancy(self) -> np.ndarray:
        """The discounted distribution of states and actions."""
        return self.distribution[:, None] * self.policy

    @property
    def rounding(self) -> float:
        """The change in ``reward`` that rounding can account for."""
        return ROUNDING * float(np.abs(self.values[0]).max())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(reward={self.reward:.6g}, costs={self.costs}, limits={self.cmdp.limits})"


def evaluate(cmdp: CMDP, policy: ArrayLike | None = None) -> Evaluation:
    """
    Solve the Bellman equations of a policy.

    :param policy: Each action's probability in each state; uniform by default.
    """
    policy = cmdp.as_policy(policy)
    chain = Chain(cmdp.matrix, policy, cmdp.gamma)
    values = np.array([chain.solve(signal) for signal in (policy * cmdp.signals).sum(axis=-1)])
    visits = np.maximum(chain.solve(cmdp.initial, transposed=True), 0)
    q_values = _look_ahead(cmdp, cmdp.signals, values)
    advantages = q_values - (policy * q_values).sum(axis=-1, keepdims=True)
    return Evaluation(cmdp, policy, values @ cmdp.initial, values, advantages, visits / visits.sum())


def greedy_policy(scores: np.ndarray) -> np.ndarray:
    """The policy that takes the action with the highest score in each state."""
    return np.eye(scores.shape[1])[scores.argmax(axis=1)]


def best_response(start: Evaluation, weights: np.ndarray) -> Evaluation:
    """The deterministic policy that maximises ``weights @ returns`` from every state, by policy iteration."""
    cmdp = start.cmdp
    signal = np.tensordot(weights, cmdp.signals, axes=1)
    policy, total = greedy_policy(np.tensordot(weights, start.advantages, axes=1)), -np.inf
    while True:
        values = Chain(cmdp.matrix, policy, cmdp.gamma).solve((policy * signal).sum(axis=1))
        q_values = _look_ahead(cmdp, signal, values)
        improves = q_values.max(axis=1) > (policy * q_values).sum(axis=1) + ROUNDING * np.abs(values).max()
        if not improves.any() or values.sum() <= total:
            return evaluate(cmdp, policy)
        policy, total = np.where(improves[:, None], greedy_policy(q_values), policy), values.sum()


def _look_ahead(cmdp: CMDP, signals: np.ndarray, values: np.ndarray) -> np.ndarray:
    return signals + cmdp.gamma * (cmdp.matrix @ values.T).T.reshape(signals.shape)
