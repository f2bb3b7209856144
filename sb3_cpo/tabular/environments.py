"""From Gymnasium's toy-text environments to a ``CMDP``, and from a ``CMDP`` to an environment."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit
from numpy.typing import ArrayLike
from scipy import sparse

from sb3_cpo.constraints import DEFAULT_KEY
from sb3_cpo.tabular.checks import as_floats
from sb3_cpo.tabular.cmdp import CMDP

CostFunction: TypeAlias = Callable[[int, int, int, dict[str, Any]], Any]

#: By default an episode is cut off once the discount has fallen to this.
NEGLIGIBLE_DISCOUNT = 1e-4


def from_env(
    env: gym.Env | str,
    gamma: float,
    costs: CostFunction | Sequence[CostFunction] = (),
    limits: ArrayLike | None = None,
) -> CMDP:
    """
    Read the table of a toy-text environment, such as FrozenLake, CliffWalking or Taxi.

    States keep their numbers. One more state, the last, follows every step that terminates, and has no reward or cost.
    A time limit is no part of the problem.

    :param env: The environment or its id.
    :param gamma: The discount factor.
    :param costs: One function ``(obs, action, next_obs, info)`` per cost, as for ``CostWrapper``.
        Here ``info`` holds the step's ``"prob"``, ``"reward"`` and ``"terminated"``.
    :param limits: One per cost, on its discounted sum.
    """
    functions: list[Any] = list(costs) if isinstance(costs, list | tuple) else [costs]
    if not all(map(callable, functions)):
        raise TypeError(f"costs must be a function (obs, action, next_obs, info) or a list of them, not {costs!r}.")
    table = _unwrap(gym.make(env) if isinstance(env, str) else env)
    end, n_actions = int(table.observation_space.n), int(table.action_space.n)
    signals = np.zeros((1 + len(functions), end + 1, n_actions))
    entries = [(1.0, end * n_actions + action, end) for action in range(n_actions)]
    for state, action in np.ndindex(end, n_actions):
        for chance, next_state, reward, terminated in table.P[state][action]:
            info = {"prob": chance, "reward": reward, "terminated": terminated}
            paid = [_as_cost(function(state, action, int(next_state), info), state, action) for function in functions]
            signals[:, state, action] += chance * np.array([reward, *paid])
            entries.append((chance, state * n_actions + action, end if terminated else next_state))
    chances, rows, columns = zip(*entries, strict=True)
    transitions = sparse.coo_array((chances, (rows, columns)), (signals[0].size, end + 1))
    return CMDP(transitions, signals[0], np.append(table.initial_state_distrib, 0), gamma, signals[1:], limits)


def _as_cost(value: Any, state: int, action: int) -> float:
    cost = as_floats("A cost", value)
    if cost.size != 1 or not np.isfinite(cost):
        raise ValueError(f"A cost of action {action} in state {state} is {value!r}, but must be one finite number.")
    return cost.item()


def _unwrap(env: Any) -> Any:
    """The environment that holds the table, provided that the table tells all."""
    # By name, since importing RL Zoo replaces ``TimeLimit`` with a subclass in some of Gymnasium's modules only.
    while {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"} & {base.__name__ for base in type(env).__mro__}:
        env = env.env
    if isinstance(env, gym.Wrapper):
        raise ValueError(
            f"The table of transitions knows nothing of the wrapper {type(env).__name__}. "
            "Pass env.unwrapped, and give any costs as costs=."
        )
    if not (hasattr(env, "P") and hasattr(env, "initial_state_distrib")):
        raise TypeError(
            f"{type(env).__name__} lacks the tables P and initial_state_distrib that FrozenLake, CliffWalking and "
            "Taxi have. Build a CMDP from arrays instead."
        )
    if getattr(env, "fickle_passenger", False):
        raise ValueError("Taxi's table of transitions leaves out the fickle passenger. Use fickle_passenger=False.")
    return env


class TabularEnv(gym.Env):
    """Samples a ``CMDP``. See ``to_env``."""

    def __init__(self, cmdp: CMDP):
        self.cmdp = cmdp
        self.observation_space = gym.spaces.Discrete(cmdp.n_states)
        self.action_space = gym.spaces.Discrete(cmdp.n_actions)
        n_costs = len(cmdp.limits)
        self._keys = [DEFAULT_KEY] if n_costs == 1 else [f"{DEFAULT_KEY}_{index}" for index in range(n_costs)]
        limits = [{"limit": limit, "kind": "discounted"} for limit in cmdp.limits.tolist()]
        self.metadata = {"render_modes": [], "cost_limit": dict(zip(self._keys, limits, strict=True)) or None}
        self.metadata["gamma"] = cmdp.gamma
        self._matrix = sparse.csr_array(cmdp.matrix)
        rows, next_states = self._matrix.nonzero()
        self._is_end = np.count_nonzero(cmdp.signals, axis=(0, 2)) == 0
        self._is_end[rows[rows // cmdp.n_actions != next_states] // cmdp.n_actions] = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self._draw(self.cmdp.initial)
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.cmdp.n_actions:
            raise ValueError(f"The action must be from 0 to {self.cmdp.n_actions - 1}, not {action!r}.")
        reward, *costs = self.cmdp.signals[:, self._state, action].tolist()
        row = self._state * self.cmdp.n_actions + int(action)
        start, stop = self._matrix.indptr[row : row + 2]
        self._state = int(self._matrix.indices[start + self._draw(self._matrix.data[start:stop])])
        return self._state, reward, bool(self._is_end[self._state]), False, dict(zip(self._keys, costs, strict=True))

    def _draw(self, chances: np.ndarray) -> int:
        totals = chances.cumsum()
        return int(totals.searchsorted(self.np_random.random() * totals[-1], side="right"))


def to_env(cmdp: CMDP, max_episode_steps: int | None = None) -> gym.Env:
    """
    Make the environment on which ``CPO("MlpPolicy", env, gamma=cmdp.gamma)`` solves the same problem.

    It declares the discounted limits and their ``gamma``, and reports ``info["cost"]``, or ``"cost_0"``, ``"cost_1"``,
    ... for several. An episode terminates in a state that only leads to itself, with no reward or cost.

    :param max_episode_steps: When an episode is truncated. By default, once ``gamma ** t`` is 0.0001.
    """
    if max_episode_steps is None:
        max_episode_steps = math.ceil(math.log(NEGLIGIBLE_DISCOUNT, max(cmdp.gamma, NEGLIGIBLE_DISCOUNT)))
    return TimeLimit(TabularEnv(cmdp), max_episode_steps)


def policy_table(model: Any, cmdp: CMDP) -> np.ndarray:
    """
    Read each action's probability in each state off a model, for ``evaluate``.

    :param model: An SB3 actor-critic model, trained on ``to_env(cmdp)`` or on the environment given to ``from_env``.
    """
    states, actions = model.observation_space, gym.spaces.Discrete(cmdp.n_actions)
    allowed = [gym.spaces.Discrete(n) for n in (cmdp.n_states, max(cmdp.n_states - 1, 1))]
    if states not in allowed[: 1 if cmdp.signals[:, -1].any() else 2] or model.action_space != actions:
        raise ValueError(f"The model observes {states} and acts in {model.action_space}, which does not fit {cmdp}.")
    observations, _ = model.policy.obs_to_tensor(np.arange(states.n))
    table = np.array(cmdp.as_policy(None))
    table[: states.n] = model.policy.get_distribution(observations).distribution.probs.detach().cpu().numpy()
    return cmdp.as_policy(table)
