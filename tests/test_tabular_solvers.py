"""The linear program against the textbook one, and CPI and exact CPO against that."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

from benchmarks.tabular import main
from sb3_cpo.tabular import (
    CMDP,
    InfeasibleError,
    conservative_policy_iteration,
    constrained_policy_optimization,
    evaluate,
    linear_program,
    mean_kl,
    random_cmdp,
)
from sb3_cpo.tabular.evaluation import greedy_policy

pytestmark = pytest.mark.filterwarnings("error")


def problem(seed):
    """One to three costs. With one next state per action, many states are unreachable."""
    rng = np.random.default_rng(seed)
    size = rng.choice([2, 5, 12, 40]), rng.choice([2, 3, 6])
    return random_cmdp(*size, 1 + seed % 3, rng.choice([0.5, 0.9, 0.99, 0.999]), rng.choice([None, 1, 2, 4]), seed)


def unconstrained(cmdp):
    return replace(cmdp, costs=None, limits=None)


def textbook(cmdp):
    """The best return and the multipliers, from one variable per state and action."""
    leaving = np.repeat(np.eye(cmdp.n_states), cmdp.n_actions, axis=1)
    arriving = sparse.csr_array(cmdp.transitions.reshape(-1, cmdp.n_states)).toarray().T
    costs = cmdp.costs.reshape(-1, cmdp.rewards.size)
    result = linprog(-cmdp.rewards.ravel(), costs, cmdp.limits, leaving - cmdp.gamma * arriving, cmdp.initial)
    return -result.fun, -result.ineqlin.marginals


def bandit(rewards, costs, limits):
    """One state, with gamma = 0.5."""
    return CMDP(np.ones((1, len(rewards), 1)), [rewards], [1], 0.5, np.array(costs)[:, None], limits)


@pytest.mark.parametrize("seed", range(15))
def test_linear_program(seed):
    cmdp = problem(seed)
    optimum, (best, multipliers) = linear_program(cmdp), textbook(cmdp)
    achieved = evaluate(cmdp, optimum.policy)
    assert achieved.reward == pytest.approx(best, rel=1e-7)
    assert (achieved.costs <= cmdp.limits + 1e-8).all()
    assert optimum.multipliers == pytest.approx(multipliers, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("seed", range(24))
def test_cpo_reaches_the_optimum_within_the_limits(seed):
    cmdp = problem(seed)
    if seed % 4 == 1:  # Negative rewards, and costs in very different units.
        units = np.logspace(-3, 3, len(cmdp.limits))
        costs = units[:, None, None] * cmdp.costs
        cmdp = replace(cmdp, rewards=100 * (cmdp.rewards - 2), costs=costs, limits=units * cmdp.limits)
    start = greedy_policy(cmdp.costs.sum(axis=0)) if seed % 2 == 0 else None
    run = constrained_policy_optimization(cmdp, initial_policy=start)
    iterates = [evaluate(cmdp, policy) for policy in run.policies]
    np.testing.assert_allclose(run.history, [iterate.returns for iterate in iterates])
    np.testing.assert_array_equal(run.policy, run.policies[-1])
    assert run.converged and iterates[-1].reward == pytest.approx(textbook(cmdp)[0], rel=2e-4)

    room = 1e-8 if seed == 11 else 0  # There, three limits on two probabilities leave a single policy.
    is_feasible = (run.history[:, 1:] <= cmdp.limits + room).all(axis=1)
    assert is_feasible[is_feasible.argmax() :].all()
    assert start is None or not is_feasible[0]
    assert (run.gains[is_feasible[:-1]] >= -1e-11 * abs(run.reward)).all()
    assert (run.gains >= run.promised_gains - 1e-9 * abs(run.reward)).all()
    assert max(map(mean_kl, iterates, run.policies[1:])) <= 0.03 + 1e-12


@pytest.mark.parametrize("solver", [linear_program, constrained_policy_optimization])
@pytest.mark.parametrize(
    ("costs", "limits", "expected"),
    [
        ([[1, 0, 0]], [0.5], [0.25, 0.75, 0]),
        ([[1, 0, 0]], [0], [0, 1, 0]),
        ([[1, 0, 0]], [np.inf], [1, 0, 0]),
        ([[1, 0, 0], [1, 0, 0]], [0.5, 0.5], [0.25, 0.75, 0]),
        ([[0, 1, 0], [0, -1, 0]], [1, -1], [0.5, 0.5, 0]),
        ([[1, 1, 1], [0, 0, 0], [0, 0, -1]], [2, 0, -1], [0.5, 0, 0.5]),
    ],
    ids=["binding", "zero", "infinite", "twice", "equality", "constant costs and a floor"],
)
def test_edges_of_the_feasible_set(solver, costs, limits, expected):
    result = solver(bandit([3, 2, 1], costs, limits))
    assert result.policy[0] == pytest.approx(expected, abs=1e-3)
    assert (result.costs <= np.array(limits) + 2e-8).all()


@pytest.mark.parametrize("solver", [linear_program, constrained_policy_optimization, conservative_policy_iteration])
@pytest.mark.parametrize("rewards", [[1], [0, 0], [2, 2]])
def test_nothing_to_gain(solver, rewards):
    assert solver(unconstrained(bandit(rewards, [rewards], 0))).reward == pytest.approx(2 * rewards[0])


@pytest.mark.parametrize("solver", [linear_program, constrained_policy_optimization])
def test_limits_that_conflict(solver):
    with pytest.raises(InfeasibleError, match=r"costs \[1. 2. 1.\]. Raise the limits at the indices \[0, 2\]"):
        solver(bandit([1, 0], [[1, 0], [1, 1], [0, 1]], [0.9, 5, 0.9]))


def test_a_reward_far_from_where_the_first_policy_goes():
    # Action 1 moves along a corridor at a cost, action 0 goes back to its start, and only the far end pays.
    states = np.arange(40)
    transitions = np.eye(40)[np.column_stack([0 * states, np.minimum(states + 1, 39)])]
    cmdp = CMDP(transitions, np.outer(states == 39, [0, 1]), states == 0, 0.95, np.tile([0, 1], (40, 1)), 10)
    start, free = np.tile([1, 0], (40, 1)), unconstrained(cmdp)
    assert conservative_policy_iteration(free, initial_policy=start).reward == pytest.approx(20 * 0.95**39)
    run = constrained_policy_optimization(cmdp, initial_policy=start)
    assert run.reward == pytest.approx(textbook(cmdp)[0], rel=2e-4) and run.costs[0] <= 10


@pytest.mark.parametrize("seed", range(12))
def test_cpi_reaches_the_optimum(seed):
    cmdp = unconstrained(problem(seed))
    run = conservative_policy_iteration(cmdp, initial_policy=greedy_policy(-cmdp.rewards) if seed % 2 else None)
    gains = np.diff([evaluate(cmdp, policy).reward for policy in run.policies])
    assert (gains >= run.promised_gains - 1e-9).all() and (run.promised_gains >= -1e-12).all()
    assert run.converged and run.reward == pytest.approx(textbook(cmdp)[0], rel=1e-7)


def test_cpi_line_search_finds_a_peak_short_of_the_greedy_policy():
    n_inside = 0
    for seed in range(40):
        cmdp = random_cmdp(6, 2, 0, 0.95, 1, seed)
        run = conservative_policy_iteration(cmdp)
        if run.step_sizes[0] < 0.99:
            n_inside += 1
            target = greedy_policy(evaluate(cmdp).advantages[0])
            scan = [evaluate(cmdp, (1 - alpha) / 2 + alpha * target).reward for alpha in np.linspace(0, 1, 51)]
            assert run.history[1, 0] >= max(scan) - 1e-9 and run.history[1, 0] > scan[-1]
    assert n_inside > 0


@pytest.mark.parametrize("step", ["guaranteed", "classic"])
@pytest.mark.parametrize("seed", range(4))
def test_cpi_small_steps_keep_their_promise(step, seed):
    cmdp = random_cmdp(5, 3, 0, [0.6, 0.9][seed % 2], [None, 2][seed // 2], seed)
    with pytest.warns(UserWarning, match="short of the best after 20 steps. Raise max_iterations"):
        run = conservative_policy_iteration(cmdp, step, max_iterations=20)
    assert run.gains == pytest.approx(np.diff([evaluate(cmdp, policy).reward for policy in run.policies]))
    assert (run.gains >= run.promised_gains).all() and (run.promised_gains > 0).all() and not run.converged


def test_ending_over_a_limit_is_never_silent():
    cmdp = bandit([1, 0], [[1, 0]], 0.1)
    with pytest.warns(UserWarning, match="not within the limits"):
        conservative_policy_iteration(cmdp)
    with pytest.warns(UserWarning, match="A limit is not met after 1 steps"):
        assert not constrained_policy_optimization(cmdp, max_iterations=1).converged


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (conservative_policy_iteration, {"step": "exact"}),
        (conservative_policy_iteration, {"max_iterations": -1}),
        (constrained_policy_optimization, {"tolerance": 0}),
        (constrained_policy_optimization, {"target_kl": np.nan}),
    ],
)
def test_bad_settings(solver, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        solver(bandit([1, 0], [[1, 0]], 1), **options)


def test_benchmark(capsys):
    main(["--states", "225", "--problems", "lake", "sparse"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], abs(float(row[-2][:-1])) <= 0.01, row[-1]) for row in rows] == [
        ("lake", True, "yes"),
        ("sparse", True, "yes"),
    ]
