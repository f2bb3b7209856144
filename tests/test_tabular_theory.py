"""The exact values, the identity and every bound, on random problems."""

from dataclasses import replace

import numpy as np
import pytest
import torch as th
from scipy import sparse

from sb3_cpo import tabular
from sb3_cpo.tabular import CMDP, evaluate, random_cmdp
from sb3_cpo.tabular.evaluation import greedy_policy

ROUNDING = 1e-9


@pytest.fixture(scope="module")
def pairs():
    """Old and new policies, near and far, flat and nearly deterministic, and how much better the new one is."""
    rng, pairs = np.random.default_rng(0), []
    for seed in range(300):
        n_states, n_actions = rng.integers(2, 7), rng.integers(2, 4)
        gamma, branching = rng.choice([0, 0.1, 0.3, 0.6, 0.9, 0.99]), rng.choice([None, 1, 1, 2])
        cmdp = random_cmdp(n_states, n_actions, 2, gamma, branching, seed)
        first, second = rng.dirichlet(np.full(n_actions, rng.choice([0.05, 1])), (2, n_states))
        old, new = evaluate(cmdp, first), first + rng.choice([0.01, 0.3, 1]) * (second - first)
        pairs.append((old, new, evaluate(cmdp, new).returns - old.returns))
    return pairs


def ring(n_states, gamma):
    """A chain that mixes slowly: each action moves one step round a circle."""
    rows = np.arange(2 * n_states)
    transitions = sparse.coo_array((np.ones(len(rows)), (rows, (rows // 2 + 2 * (rows % 2) - 1) % n_states)))
    signals = np.random.default_rng(0).normal(size=(2, n_states, 2))
    return CMDP(transitions, signals[0], np.arange(n_states) == 0, gamma, signals[1], 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: random_cmdp(6, 3, 2, seed=0),
        lambda: random_cmdp(210, 2, seed=0),
        lambda: random_cmdp(210, 2, branching=4, seed=0),
        lambda: ring(210, 0.99),
        lambda: replace(ring(210, 0.99), transitions=ring(210, 0.99).transitions.toarray().reshape(210, 2, 210)),
    ],
    ids=["small", "dense", "sparse", "slow", "slow from a dense array"],
)
def test_evaluation_matches_the_sum_over_time(make):
    cmdp = make()
    policy = np.random.default_rng(1).dirichlet(np.ones(cmdp.n_actions), cmdp.n_states)
    matrix = sparse.csr_array(cmdp.transitions.reshape(-1, cmdp.n_states))
    q_values, states, visits = np.zeros(cmdp.signals.shape), cmdp.initial, 0
    for t in range(int(np.log(1e-12) / np.log(cmdp.gamma))):
        values = (policy * q_values).sum(axis=-1)
        q_values = cmdp.signals + cmdp.gamma * (matrix @ values.T).T.reshape(q_values.shape)
        visits, states = visits + cmdp.gamma**t * states, matrix.T @ (states[:, None] * policy).ravel()
    result = evaluate(cmdp, policy)
    np.testing.assert_allclose(result.values, values, atol=ROUNDING)
    np.testing.assert_allclose(result.advantages, q_values - values[..., None], atol=ROUNDING)
    np.testing.assert_allclose(result.distribution, (1 - cmdp.gamma) * visits, atol=ROUNDING)
    np.testing.assert_allclose([result.reward, *result.costs], (policy * cmdp.signals).sum(axis=-1) @ visits, atol=1e-8)


def test_performance_difference_is_an_identity(pairs):
    for old, new, change in pairs:
        np.testing.assert_allclose(tabular.performance_difference(old, new), change, atol=ROUNDING)


def test_cpo_bounds_hold_and_are_nearly_met(pairs):
    shares = []
    for old, new, change in pairs:
        (low, high), (kl_low, kl_high) = tabular.cpo_bounds_tv(old, new), tabular.cpo_bounds_kl(old, new)
        assert (np.diff([kl_low, low, change, high, kl_high], axis=0) >= -ROUNDING).all()
        shares.append(np.abs(change - tabular.surrogate(old, new)) / ((high - low) / 2 + ROUNDING))
    assert np.max(shares) > 0.5


def test_trpo_bound_holds(pairs):
    for old, new, change in pairs:
        assert (tabular.trpo_bound(old, new) <= change + ROUNDING).all()


def test_cpi_bound_holds_for_any_target(pairs):
    for (old, target, _), alpha in zip(pairs, np.resize([0.01, 0.2, 0.7, 1], len(pairs)), strict=True):
        change = evaluate(old.cmdp, (1 - alpha) * old.policy + alpha * target).returns - old.returns
        assert (tabular.cpi_bound(old, target, alpha) <= change + ROUNDING).all()


@pytest.mark.parametrize("rule", [tabular.guaranteed_step, tabular.classic_step])
def test_cpi_steps_gain_half_of_their_surrogate(pairs, rule):
    for old, _, _ in pairs:
        target = greedy_policy(old.advantages[0])
        alpha = rule(old, target)
        gain = evaluate(old.cmdp, (1 - alpha) * old.policy + alpha * target).reward - old.reward
        assert gain >= alpha * tabular.surrogate(old, target)[0] / 2 - 1e-12


def test_formulas_on_a_problem_worked_by_hand():
    # One state, rewards 0 and 1: A = -+1/2, and for the new policy Abar = TV = 1/4.
    old, new = evaluate(CMDP(np.ones((1, 2, 1)), [[0, 1]], [1], 0.75)), [[0.25, 0.75]]
    kl = np.log(4 / 3) / 2
    assert tabular.surrogate(old, new) == pytest.approx([1])
    assert tabular.mean_kl(old, new) == pytest.approx(kl)
    assert tabular.cpi_bound(old, new, 0.5) == pytest.approx([0.5 - 0.6])
    assert tabular.trpo_bound(old, new) == pytest.approx([1 - 1.5])
    assert np.ravel(tabular.cpo_bounds_tv(old, new)) == pytest.approx([1 - 1.5, 1 + 1.5])
    assert np.ravel(tabular.cpo_bounds_kl(old, new)) == pytest.approx(1 + 3 * np.sqrt(2 * kl) * np.array([-1, 1]))
    assert tabular.trust_region_bound(old, new, 0.5) == pytest.approx([3])
    assert tabular.guaranteed_step(old, new) == pytest.approx(1 / 12)
    assert tabular.classic_step(old, new) == pytest.approx(1 / 256)
    assert np.ravel(tabular.cpo_bounds_kl(old, [[0, 1]])).tolist() == [-np.inf, np.inf]


def test_linearization_matches_autograd():
    cmdp = random_cmdp(4, 3, 2, seed=0)
    logits = th.randn(12, dtype=th.float64)
    transitions, signals, initial = map(th.tensor, (cmdp.transitions, cmdp.signals, cmdp.initial))
    old = evaluate(cmdp, logits.view(4, 3).softmax(1).numpy())

    def returns(logits):
        policy = logits.view(4, 3).softmax(1)
        system = th.eye(4) - cmdp.gamma * th.einsum("sa,san->sn", policy, transitions)
        return initial @ th.linalg.solve(system, (policy * signals).sum(-1).T)

    def cross_entropy(logits):
        return -(th.tensor(old.occupancy) * logits.view(4, 3).log_softmax(1)).sum()

    gradients = th.autograd.functional.jacobian(returns, logits).numpy()
    fisher = th.autograd.functional.hessian(cross_entropy, logits).numpy()
    model = tabular.linearize(old)
    directions = model.directions.reshape(3, -1)
    np.testing.assert_allclose(directions @ fisher @ directions.T, np.eye(3), atol=ROUNDING)
    np.testing.assert_allclose(gradients @ directions.T, model.slopes, atol=ROUNDING)
    natural = gradients @ np.linalg.pinv(fisher, rcond=1e-10) @ gradients.T
    np.testing.assert_allclose(model.slopes @ model.slopes.T, natural, atol=1e-8)
    step = np.array([1, -2, 2]) * 1e-4 / 3
    assert evaluate(cmdp, model.move(step)).returns - old.returns == pytest.approx(model.slopes @ step, abs=1e-7)
    assert tabular.mean_kl(old, model.move(step)) == pytest.approx(1e-8 / 2, rel=1e-2)
