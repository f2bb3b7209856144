import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import kl_divergence
from torch import nn

from sb3_cpo import CPO, CostWrapper
from sb3_cpo.planning import paced_demand
from sb3_cpo.scaling import ObservationScaler
from sb3_cpo.structure import find_actor_parameters
from sb3_cpo.trust_region.cross_fit import SignalShare
from sb3_cpo.trust_region.directions import find_directions, natural_gradients
from sb3_cpo.trust_region.divergence import frozen_distribution, mean_kl
from sb3_cpo.trust_region.fisher import AutogradFisher, MlpFisher, _eigenpairs, make_fisher_product
from sb3_cpo.trust_region.line_search import line_search
from tests.helpers import ACTION_SPACES, Scripted, logged

CASES = [
    *((name, {}, {"activation_fn": fn}, MlpFisher) for name in ACTION_SPACES for fn in (nn.Tanh, nn.ReLU)),
    *((name, {}, {"activation_fn": nn.ELU}, AutogradFisher) for name in ACTION_SPACES),
    ("box", {}, {"net_arch": []}, MlpFisher),
    ("box", {"use_sde": True}, {}, AutogradFisher),
    ("box", {"use_sde": True}, {"squash_output": True, "use_expln": True}, AutogradFisher),
]


def random_policy(actions, options=None, **policy_kwargs):
    env = Scripted(actions=ACTION_SPACES[actions])
    policy = CPO("MlpPolicy", env, 1, policy_kwargs={"net_arch": [6, 4], **policy_kwargs}, **options or {}).policy
    for parameter in policy.parameters():
        nn.init.normal_(parameter, std=0.5)
    return policy


@pytest.mark.parametrize(("actions", "options", "policy_kwargs", "kind"), CASES)
def test_fisher_product_is_the_hessian_of_the_kl(actions, options, policy_kwargs, kind):
    policy, obs = random_policy(actions, options, **policy_kwargs).double(), th.randn(20, 5)
    policy.features_extractor.flatten.forward = lambda x: x.double()
    parameters = find_actor_parameters(policy, obs, frozen_distribution(policy, obs).mode())
    start = nn.utils.parameters_to_vector(parameters).detach().clone()
    vectors = th.randn(3, len(start), dtype=th.float64)
    fisher = make_fisher_product(policy, parameters, obs)
    products = fisher(vectors)
    assert type(fisher) is kind
    th.testing.assert_close(products, AutogradFisher(policy, parameters, obs)(vectors))

    # Autograd would miss a detached path, so also take differences of SB3's own KL.
    old = frozen_distribution(policy, obs)

    def curvature(vector):
        kls = []
        for sign in (1, -1):
            nn.utils.vector_to_parameters(start + sign * 1e-5 * vector, parameters)
            kls.append(kl_divergence(old, frozen_distribution(policy, obs)).sum().item() / len(obs))
        return sum(kls) / 1e-10

    expected = (curvature(vectors[0] + vectors[1]) - curvature(vectors[0] - vectors[1])) / 4
    assert (vectors[0] @ products[1]).item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("actions", ["discrete", "multi_discrete", "multi_binary"])
def test_kl_of_a_saturated_policy_is_finite(actions):
    policy, obs = random_policy(actions), th.randn(4, 5)
    old = frozen_distribution(policy, obs)
    policy.action_net.bias.data[0] = 200
    assert 1 < mean_kl(old, frozen_distribution(policy, obs)) < 201


def test_the_actor_is_found_whatever_its_names():
    policy = random_policy("box")
    found = set(find_actor_parameters(policy, th.randn(2, 5), th.zeros(2, 3)))
    assert found == {policy.log_std, *policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters()}


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_natural_gradients_agree_with_a_direct_solve(scale):
    root = th.randn(8, 8)
    matrix, gradients = root @ root.T / 8, scale * th.randn(3, 8)
    expected = th.linalg.solve(matrix + 0.1 * th.eye(8), gradients.T).T
    solutions = natural_gradients(gradients, lambda v: v @ matrix, 0.1, 100)
    th.testing.assert_close(solutions / scale, expected / scale, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("cg_steps", [1, 3, 30])
def test_coordinates_are_exact_however_rough_the_solve(cg_steps):
    root, halves = th.randn(30, 30), th.randn(2, 4, 30) * th.tensor([1e-9, 1e9, 1.0, 0.0])[:, None]
    matrix, rough = root @ root.T / 30, root[:, :10] @ root[:, :10].T / 10
    directions = find_directions(
        halves, lambda g: natural_gradients(g, lambda v: v @ rough, 0.1, cg_steps), lambda v: v @ matrix, 0.1
    )
    step = np.array([0.3, -0.2, 0.5])
    change = directions.to_parameters(step)
    assert change @ (matrix + 0.1 * th.eye(30)) @ change == pytest.approx(step @ step, rel=1e-4)
    np.testing.assert_allclose(directions.in_units(directions.slopes) @ step, halves.mean(dim=0) @ change, rtol=1e-3)


def test_cross_fitted_slopes_are_the_true_ones():
    truth, share, errors = th.randn(2, 400), SignalShare(2), []
    truth[1] += 0.5 * truth[0]
    for _ in range(40):
        directions = find_directions(truth + 3 * th.randn(2, 2, 400), lambda g: g / 1.1, th.clone, 0.1)
        true = (truth @ directions.vectors.T).numpy() / directions.lengths[:, None]
        errors.append([share.true_slopes(directions) - true, directions.slopes - true])
    fitted, sampled = np.abs(errors).mean(axis=0)
    assert fitted.max() < 0.05 < 0.7 < sampled.diagonal().min()


def test_pacing_asks_for_small_gaps_in_full_and_never_for_everything():
    gaps = np.array([-np.inf, -1e-3, 0, 1e-3, 1e9])
    demands = paced_demand(gaps, drift=np.full(5, 0.01), reach=np.full(5, 2.0), max_angle=np.pi / 6)
    np.testing.assert_allclose(demands, [-2, 0.009, 0.01, 0.011, 1], atol=1e-6)


def test_line_search_takes_the_first_fraction_that_passes():
    parameter = nn.Parameter(th.zeros(2))
    assert line_search([parameter], th.tensor([1.0, 2.0]), lambda _: parameter[0] < 0.3, 0.5, 10) == 0.25
    assert parameter.tolist() == [0.25, 0.5]


def test_failed_line_search_restores_the_parameters_exactly():
    parameter = nn.Parameter(th.randn(50))
    before = parameter.detach().clone()
    assert line_search([parameter], th.randn(50), lambda _: False, 0.8, 10) == 0
    assert th.equal(parameter, before)
    with pytest.raises(ZeroDivisionError):
        line_search([parameter], th.randn(50), lambda _: 1 / 0, 0.8, 10)
    assert th.equal(parameter, before)


def test_a_refused_update_leaves_the_actor_as_it_was_and_says_so(monkeypatch):
    model = CPO("MlpPolicy", Scripted(observations=spaces.Box(90, 110, (5,))), 1, n_steps=64, seed=0).learn(64)
    actor = find_actor_parameters(model.policy, th.zeros(2, 5), th.zeros(2, 3))
    before = nn.utils.parameters_to_vector(actor).detach().clone()
    monkeypatch.setattr("sb3_cpo.planning.Plan.accepts", lambda *args: False)
    model.learn(64)
    assert th.equal(nn.utils.parameters_to_vector(actor), before)
    assert model.logger.name_to_value["train/step_kind"] == 0
    assert model.logger.name_to_value["train/is_line_search_success"] == 0


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_the_preconditioned_solver_finds_the_natural_gradient_sooner(actions):
    policy, obs = random_policy(actions), th.randn(200, 5) @ th.randn(5, 5)
    parameters = find_actor_parameters(policy, obs, frozen_distribution(policy, obs).mode())
    fisher, identity = MlpFisher(policy, parameters, obs), th.eye(sum(p.numel() for p in parameters))
    matrix = AutogradFisher(policy, parameters, obs)(identity) + 0.01 * identity
    exact = th.randn(3, len(matrix)) @ th.linalg.inv(th.linalg.cholesky(matrix))

    def error(steps, preconditioner):
        miss = natural_gradients(exact @ matrix, fisher, 0.01, steps, preconditioner) - exact
        return (miss @ matrix * miss).sum() / (exact @ matrix * exact).sum()

    assert error(2, fisher.preconditioner(0.01)) < 0.7 * error(2, None)
    assert error(100, fisher.preconditioner(0.01)) < 1e-4


def test_the_factors_of_a_saturated_policy_have_eigenpairs():
    for seed in range(100):
        rows = th.randn(2 + seed % 20, 65).relu() * (th.rand(65) < 0.3) * 10.0 ** -(19 + seed % 4)
        values, vectors = _eigenpairs(rows.T @ rows)
        assert values.max() < 1e-20
        th.testing.assert_close(vectors.T @ vectors, th.eye(65), atol=1e-4, rtol=0)


def test_many_choices_need_no_matrix_for_each_sample():
    model = CPO("MlpPolicy", Scripted(actions=spaces.Discrete(1000)), 99, n_steps=48, seed=0)
    with th.profiler.profile(profile_memory=True) as profile:
        model.learn(48)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * 1000**2
    assert model.logger.name_to_value["train/is_line_search_success"] == 1


def test_whitening_decorrelates_and_changes_no_output():
    policy, obs = random_policy("box"), 50 + th.randn(4000, 5) @ (th.eye(5) + 0.5) * th.tensor([1, 0.1, 10, 1, 3])
    scaler, layer = ObservationScaler(policy), nn.Linear(5, 4)
    for batch in obs.split(1000):
        scaler.update(batch, [], [])
    before = layer(obs).detach()
    with scaler.standardized(obs, [layer], whitening=1) as white:
        th.testing.assert_close(white.T.cov(), th.eye(5), atol=0.06, rtol=0)
        th.testing.assert_close(layer(white), before, atol=1e-3, rtol=0)
        nn.init.normal_(layer.weight)
        trained = layer(white).detach()
    th.testing.assert_close(layer(obs), trained, atol=2e-3, rtol=0)


def test_an_outlier_rescales_no_weight():
    scaler, layer, obs = ObservationScaler(random_policy("box")), nn.Linear(5, 4), th.randn(1000, 5)
    scaler.update(obs, [layer], [True])
    before, obs[0, 0] = layer.weight.detach().clone(), 1e4
    scaler.update(obs, [layer], [False])
    assert th.equal(layer.weight, before)


def test_the_default_solver_converges_on_few_features_where_two_steps_do_not():
    def gain(cg_max_steps):
        env = CostWrapper(gym.make("Pendulum-v1"), lambda *_: 0.0)
        model = CPO("MlpPolicy", env, 1, n_steps=1024, cg_max_steps=cg_max_steps, sub_sampling_factor=1, seed=0)
        return logged(model.learn(1024))["train/policy_objective"]

    assert gain(None) == pytest.approx(gain(100), rel=1e-3)
    assert gain(2) != pytest.approx(gain(100), rel=1e-2)
