"""The fixed-penalty baseline of the CPO paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv

from sb3_cpo.constraints import CostLimit
from sb3_cpo.cpo import CPO


class PenaltyTRPO(CPO):
    """
    TRPO on ``reward - penalty * cost``. It is ``CPO`` with no limit in force, so the two differ in nothing else.

    :param policy: The policy model to use
    :param env: The environment to learn from
    :param penalty: The reward that a unit of cost takes away; or a dict with one for each key of ``cost_limit``
    :param cost_limit: Which costs there are, as for ``CPO``. The limits are only logged
    :param kwargs: The other arguments of ``CPO``
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        penalty: float | Mapping[str, float] = 1.0,
        cost_limit: CostLimit | None = None,
        **kwargs: Any,
    ):
        self.penalty = dict(penalty) if isinstance(penalty, Mapping) else penalty
        super().__init__(policy, env, cost_limit, **kwargs)
        if self.constraints:
            self._penalties()

    @property
    def _limits(self) -> np.ndarray:
        return np.full(len(self.constraints), np.inf)

    def _penalties(self) -> np.ndarray:
        keys = list(self._kinds or self.constraints)
        if not isinstance(self.penalty, Mapping):
            return np.full(len(keys), self.penalty)
        if self.penalty.keys() != set(keys):
            raise ValueError(f"penalty has the keys {list(self.penalty)}, but needs those of cost_limit: {keys}.")
        return np.array([self.penalty[key] for key in keys])

    def _shape_rollout(self) -> None:
        unshaped = self.ledger.signals
        super()._shape_rollout()
        penalties = (self.rollout_buffer.costs + self.ledger.signals - unshaped) @ self._penalties()
        normalizer = self.get_vec_normalize_env()
        if normalizer is not None and normalizer.norm_reward:
            penalties /= np.sqrt(normalizer.ret_rms.var + normalizer.epsilon)  # As the rewards were.
        self.rollout_buffer.rewards -= penalties
