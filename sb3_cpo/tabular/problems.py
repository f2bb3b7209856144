"""Random problems, for checking a claim on many."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from sb3_cpo.tabular.cmdp import CMDP
from sb3_cpo.tabular.evaluation import evaluate, greedy_policy


def random_cmdp(
    n_states: int,
    n_actions: int,
    n_costs: int = 1,
    gamma: float = 0.9,
    branching: int | None = None,
    seed: int | None = None,
) -> CMDP:
    """
    Draw a problem that starts in state 0, with rewards and costs from 0 to 1.

    The limits are the costs of a policy that leans to cheap actions. So they can be met, and they mostly bind.

    :param branching: The most next states of one action. By default, every state can follow.
    """
    rng, n_rows = np.random.default_rng(seed), n_states * n_actions
    if branching is None:
        transitions = rng.dirichlet(np.ones(n_states), (n_states, n_actions))
    else:
        chances = rng.dirichlet(np.ones(branching), n_rows).ravel()
        positions = np.repeat(np.arange(n_rows), branching), rng.integers(n_states, size=len(chances))
        transitions = sparse.coo_array((chances, positions), (n_rows, n_states))
    signals = rng.random((1 + n_costs, n_states, n_actions))
    cmdp = CMDP(transitions, signals[0], np.arange(n_states) == 0, gamma, signals[1:], np.full(n_costs, np.inf))
    lean = rng.uniform(0.1, 0.9)
    thrifty = lean * greedy_policy(-cmdp.costs.sum(axis=0)) + (1 - lean) / n_actions
    return replace(cmdp, limits=evaluate(cmdp, thrifty).costs)
