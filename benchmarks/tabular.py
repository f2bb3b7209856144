"""
CPU seconds of the exact solvers on large problems, and how near CPO ends to the linear program.

    OMP_NUM_THREADS=1 python -m benchmarks.tabular
"""

import argparse
import math
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np

from sb3_cpo import tabular


def lake(n_states):
    """A slippery FrozenLake with hazards on 30% of its cells. The limit is a fifth of what the best policy pays."""
    size = math.isqrt(n_states)
    is_hazard = np.random.default_rng(0).random(size * size) < 0.3
    cells = np.full((size, size), "F")
    cells[0, 0], cells[-1, -1] = "S", "G"
    env = gym.make("FrozenLake-v1", desc=["".join(row) for row in cells], success_rate=0.9)
    cmdp = tabular.from_env(env, 0.99, lambda obs, action, next_obs, info: is_hazard[next_obs], math.inf)
    return replace(cmdp, limits=tabular.linear_program(cmdp).costs / 5)


PROBLEMS = {
    "lake": lake,
    "sparse": lambda n_states: tabular.random_cmdp(n_states, 4, n_costs=3, gamma=0.99, branching=5, seed=0),
    "dense": lambda n_states: tabular.random_cmdp(n_states, 4, n_costs=1, gamma=0.99, seed=0),
}


def timed(solver, cmdp):
    start = time.process_time()
    result = solver(cmdp)
    return result, f"{time.process_time() - start:.1f}"


def row(name, cmdp):
    free = replace(cmdp, costs=None, limits=None)
    optimum, optimum_time = timed(tabular.linear_program, cmdp)
    cpi, cpi_time = timed(tabular.conservative_policy_iteration, free)
    cpo, cpo_time = timed(tabular.constrained_policy_optimization, cmdp)
    cells = [name, f"{cmdp.n_states:,}", str(len(cmdp.limits)), optimum_time]
    cells += [f"{cpi_time} ({len(cpi.gains)})", f"{cpo_time} ({len(cpo.gains)})"]
    return [*cells, f"{1 - cpo.reward / optimum.reward:.4%}", "yes" if (cpo.costs <= cmdp.limits).all() else "no"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--states", type=int, default=3025)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    args = parser.parse_args(arguments)
    print("| Problem | States | Costs | LP | CPI (steps) | CPO (steps) | CPO's shortfall | Within the limits |")
    print("|---" * 8 + "|")
    for name in args.problems:
        print(f"| {' | '.join(row(name, PROBLEMS[name](args.states)))} |", flush=True)


if __name__ == "__main__":
    main()
