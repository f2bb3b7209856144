import cvxpy as cp
import numpy as np
import pytest

from sb3_cpo.trust_region.subproblem import StepKind, solve_subproblem

SHAPES = ["generic", "far", "copies", "opposed", "parallel_reward", "no_slope", "no_reward", "on_limit", "few_unknowns"]


def random_problem(rng, m, shape):
    n = 2 if shape == "few_unknowns" else m + 1
    g, B, radius = rng.normal(size=n), rng.normal(size=(m, n)), rng.uniform(0.05, 0.3)
    c = radius * rng.normal(size=m) * (4 if shape == "far" else 0.7)
    if shape == "copies":
        B[-1], c[-1] = 3 * B[0], 3 * c[0]
    elif shape == "opposed":
        B[-1] = -B[0]
    elif shape == "parallel_reward":
        g = rng.uniform(size=m) @ B
    elif shape == "no_slope":
        B[0], c[0] = 0, -abs(c[0])
    elif shape == "no_reward":
        g[:] = 0
    elif shape == "on_limit":
        c[:] = 0
    return g, B, c, radius


@pytest.mark.parametrize("m", range(1, 6))
@pytest.mark.parametrize("shape", SHAPES)
def test_agrees_with_a_convex_solver(m, shape):
    rng = np.random.default_rng([m, SHAPES.index(shape)])
    for _ in range(12):
        g, B, c, radius = random_problem(rng, m, shape)
        solution = solve_subproblem(g, B, c, radius)
        x, share = cp.Variable(len(g)), cp.Variable()
        constraints = [c + B @ x <= 0, cp.norm(x) <= radius]
        best = cp.Problem(cp.Maximize(g @ x), constraints)
        best.solve(cp.CLARABEL)

        assert np.linalg.norm(solution.step) <= radius * (1 + 1e-6)
        assert (solution.kind == StepKind.RECOVERY) == (best.status == cp.INFEASIBLE)
        if best.status == cp.INFEASIBLE:
            over = np.maximum(c, 0)
            cp.Problem(cp.Maximize(share), [c + B @ x <= (1 - share) * over, constraints[1]]).solve(cp.CLARABEL)
            assert (c + B @ solution.step <= (1 - share.value) * over + 1e-6).all()
        else:
            assert (c + B @ solution.step <= 1e-6).all()
            assert g @ solution.step == pytest.approx(best.value, abs=1e-6)
            if shape == "generic":
                np.testing.assert_allclose(solution.multipliers, constraints[0].dual_value, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    ("c", "kind", "step"),
    [
        (-np.inf, StepKind.FREE, [0.6, 0.8]),
        (-0.7, StepKind.FREE, [0.6, 0.8]),
        (0.6, StepKind.CONSTRAINED, [-0.6, 0.8]),
        (1e12, StepKind.RECOVERY, [-1, 0]),
    ],
)
def test_the_closed_form_for_one_cost(c, kind, step):
    solution = solve_subproblem(np.array([3.0, 4.0]), np.array([[1.0, 0.0]]), np.array([c]), 1.0)
    assert solution.kind == kind
    np.testing.assert_allclose(solution.step, step, atol=1e-6)


def test_a_violation_that_no_step_changes_does_not_block_the_rest():
    solution = solve_subproblem(np.array([1.0, 1.0]), np.array([[0.0, 0.0], [1.0, 0.0]]), np.array([5.0, 0.0]), 1.0)
    np.testing.assert_allclose(solution.step, [0, 1], atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_order_and_units_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    g, B, c, radius = random_problem(rng, 4, ["generic", "far"][seed % 2])
    order, units = rng.permutation(4), 10.0 ** rng.integers(-6, 7, size=4)
    changed = solve_subproblem(1e5 * g, (units[:, None] * B)[order], (units * c)[order], radius)
    np.testing.assert_allclose(changed.step, solve_subproblem(g, B, c, radius).step, atol=1e-5)


def test_a_conflict_blocks_neither_another_violation_nor_the_return():
    B, c = np.array([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0]]), np.array([0.3, 0.2, 0.6])
    solution = solve_subproblem(np.ones(3), B, c, 1.0)
    assert solution.kind == StepKind.RECOVERY
    np.testing.assert_allclose(solution.step, [0, -0.6, 0.8], atol=1e-5)
