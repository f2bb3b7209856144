import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import obs_as_tensor

from sb3_cpo import CPO, Constraint
from sb3_cpo.rollout.acting import NumpyActor, TorchActor, make_actor
from sb3_cpo.rollout.episodes import EpisodeAccounts
from sb3_cpo.rollout.life_table import LifeTable, Measurement
from sb3_cpo.rollout.stepping import stack_observations
from sb3_cpo.rollout.tracking import CostTracker
from tests.helpers import ACTION_SPACES, IMAGE, VECTOR, Hooks, Scripted

KINDS = ["episode", "discounted", "average", "probability"]


class Worked(gym.Env):
    """Observations 1, 2, end (3); then 4, 5, timeout (6); then 7, 8. The costs are 0, 2; 0, 0; 4."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    state = 0

    def reset(self, *, seed=None, options=None):
        self.state += 1
        return np.float32([self.state]), {}

    def step(self, action):
        self.state += 1
        info = dict.fromkeys("abcd", {3: 2.0, 8: 4.0}.get(self.state, 0.0))
        return np.float32([self.state]), 1.0, self.state == 3, self.state == 6, info


def test_cost_advantages_of_a_worked_case():
    limits = {key: Constraint(1, kind) for key, kind in zip("abcd", KINDS, strict=True)}
    options = {"gamma": 0.25, "cost_gamma": 0.5, "gae_lambda": 0.5, "policy_kwargs": {"net_arch": []}}
    model = CPO("MlpPolicy", Worked(), limits, n_steps=5, **options)
    model.cost_critic.layers[0].weight.data.fill_(1)  # Each cost's value is the observation.
    model.learn(5)
    buffer = model.rollout_buffer

    # Each is cost + gamma * next value - value, plus gamma * lambda times the next one in the episode.
    expected = {
        # 0 + 1 - 1, 2 + nothing - 2; 0 + 2.5 - 4, 0 + 3 - 5 from the timeout's observation; 4 + 4 - 7.
        "episode": [0 + 0.25 * 0, 0, -1.5 + 0.25 * -2, -2, 1],
        "discounted": [-0.5 + 0.125 * 0, 0, -2.75 + 0.125 * -3.5, -3.5, -1],
        # The costs less their mean, 1.2.
        "average": [-1.2 + 0.25 * -1.2, -1.2, -2.7 + 0.25 * -3.2, -3.2, -0.2],
        # A first cost is 1, and nothing follows it.
        "probability": [0 + 0.25 * -1, -1, -1.5 + 0.25 * -2, -2, -6],
    }
    np.testing.assert_allclose(buffer.cost_advantages[:, 0].T, list(expected.values()), atol=1e-6)
    np.testing.assert_allclose(buffer.cost_returns, buffer.cost_advantages + buffer.cost_values)
    assert buffer.cost_advantages_for(1.0)[2, 0, 0] == -1.5 + 0.5 * -2
    assert buffer.costs[:, 0].T.tolist() == [[0, 2, 0, 0, 4]] * 4
    assert buffer.cost_values[:, 0].T.tolist() == [[1, 2, 4, 5, 7]] * 4


@pytest.mark.parametrize("hold_limit", [False, True])
def test_reward_advantages_are_those_of_sb3(hold_limit):
    raw, finals = [], []

    def record(callback):
        raw.append(callback.locals["rewards"].copy())
        finals.append([info.get("terminal_observation") for info in callback.locals["infos"]])

    def compare(callback):
        ours, policy = callback.model.rollout_buffer, callback.model.policy
        theirs = RolloutBuffer(20, VECTOR, ours.action_space, "cpu", ours.gae_lambda, ours.gamma, 3)
        theirs.values, theirs.episode_starts, theirs.rewards = ours.values, ours.episode_starts, np.array(raw[-20:])
        for step, row in enumerate(finals[-20:]):
            for index, obs in enumerate(row):
                if obs is not None:
                    theirs.rewards[step, index] += ours.gamma * policy.predict_values(th.tensor(obs[None])).item()
        theirs.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        np.testing.assert_allclose(ours.returns, theirs.returns, atol=1e-5)
        # The traces' horizon falls to a fifth over the four rollouts.
        theirs.gae_lambda = 1 - (1 - ours.gae_lambda) * 5 ** (hold_limit * (len(raw) - 20) / 80)
        theirs.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        np.testing.assert_allclose(ours.advantages, theirs.advantages, atol=1e-5)
        # A callback that adds to the rewards computes them again like this.
        ours.compute_returns_and_advantage(callback.locals["values"], callback.locals["dones"])
        np.testing.assert_allclose(ours.advantages, theirs.advantages, atol=1e-5)

    model = CPO("MlpPolicy", make_vec_env(Scripted, 3), 99, n_steps=20, hold_limit=hold_limit, seed=0)
    model.learn(240, Hooks(step=record, rollout_end=compare))
    assert model.rollout_buffer.values.any()


def test_accounts_agree_with_a_plain_loop_across_rollouts():
    rng = np.random.default_rng(0)
    costs, dones = rng.choice([0, 0, 0, 0, -1, 2.5], size=(60, 3, 1)).repeat(4, axis=2), rng.random((60, 3)) < 0.1
    accounts = EpisodeAccounts([Constraint(1, kind) for kind in KINDS], 3, gamma=0.9)
    totals = np.concatenate([accounts.book(costs[t], dones[t]).totals for t in np.split(np.arange(60), [1, 8, 30])])
    for env in range(3):
        episode = []
        for step in range(60):
            episode.append(costs[step, env, 0])
            discounted = sum(0.9**t * cost for t, cost in enumerate(episode))
            np.testing.assert_allclose(
                totals[step, env], [sum(episode), discounted, sum(episode), max(episode) > 0], atol=1e-9
            )
            episode = [] if dones[step, env] else episode


def measure(cost, ends, kinds, n_rollouts, n_steps=50, n_envs=16):
    """The life table's measurements of a process given by functions of the rollout's number and the episodes' ages."""
    accounts = EpisodeAccounts([Constraint(1, kind) for kind in kinds], n_envs, gamma=0.9)
    table, ages, measurements = LifeTable(len(kinds)), np.zeros(n_envs), []
    for rollout in range(n_rollouts):
        costs, dones = [], []
        for _ in range(n_steps):
            costs.append(cost(rollout, ages))
            dones.append(ends(rollout, ages))
            ages = (ages + 1) * ~dones[-1]
        ledger = accounts.book(np.array(costs, float)[..., None].repeat(len(kinds), axis=2), np.array(dones))
        measurements.append(table.measure(ledger, accounts.kinds == "average"))
    return measurements


def test_each_kind_is_estimated_in_its_own_units_with_an_honest_error():
    rng = np.random.default_rng(0)
    results = measure(lambda *_: rng.random(16) < 0.05, lambda *_: rng.random(16) < 0.1, KINDS, 300)[20:]
    values = np.array([result.value for result in results])
    exact = [0.5, 0.05 / (1 - 0.81), 0.05, 0.05 / (1 - 0.95 * 0.9)]
    np.testing.assert_allclose(values.mean(axis=0), exact, rtol=0.04)
    np.testing.assert_allclose(np.mean([result.variance for result in results], axis=0), values.var(axis=0), rtol=0.3)
    np.testing.assert_allclose(np.mean([result.horizon for result in results], axis=0), [10, 10, 1, 10], rtol=0.04)


def test_environments_in_phase_do_not_hide_a_late_cost():
    results = measure(lambda _, ages: ages >= 170, lambda _, ages: ages == 199, ["episode", "average"], 12)
    assert [result.complete[0] for result in results[:4]] == [False, False, False, True]
    np.testing.assert_allclose([result.value for result in results[3:]], [[30, 0.15]] * 9)


def test_a_new_cost_shows_before_its_episodes_end():
    results = measure(
        lambda rollout, ages: np.full(16, 1 + (rollout >= 60)), lambda _, ages: ages == 199, ["episode"], 61
    )
    assert results[59].value == pytest.approx(200)
    assert results[60].value == pytest.approx(400, rel=0.1)


def test_the_estimate_follows_episodes_that_grow():
    rng = np.random.default_rng(0)
    results = measure(lambda *_: np.ones(16), lambda rollout, _: rng.random(16) < 0.2 / 1.1**rollout, ["episode"], 25)
    assert np.mean([results[k].value / (5 * 1.1**k) for k in range(5, 25)]) == pytest.approx(1, abs=0.1)


def test_cost_is_not_taken_as_zero_before_an_episode_ends():
    (result,) = measure(lambda *_: np.ones(16), lambda *_: np.zeros(16, bool), ["episode", "average"], 1)
    assert result.value.tolist() == pytest.approx([100, 1])


def test_tracker_averages_noise_and_follows_real_changes():
    rng, tracker, errors = np.random.default_rng(0), CostTracker(2), []
    for update in range(300):
        truth, noise = np.array([25.0, 25.0 + 10 * (update // 5 % 2)]), np.array([10.0, 0.1])
        tracker.observe(
            Measurement(truth + noise * rng.normal(size=2), noise**2, np.ones(2), np.ones(2, bool), np.zeros(2))
        )
        errors.append(tracker.level - truth)
        tracker.expect(np.zeros(2))
    assert (np.sqrt(np.mean(np.square(errors), axis=0)) < [6, 0.2]).all()


OBSERVATIONS = [
    spaces.Box(-1, 1, (2, 3), np.float64),
    spaces.Discrete(5),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(4),
    IMAGE,
    spaces.Dict(b=VECTOR, a=spaces.Discrete(3)),
]


@pytest.mark.parametrize(
    ("observations", "actions"),
    [*((VECTOR, space) for space in ACTION_SPACES.values()), *((space, spaces.Discrete(3)) for space in OBSERVATIONS)],
)
def test_numpy_actor_agrees_with_the_policy(observations, actions):
    name = "MultiInputPolicy" if isinstance(observations, spaces.Dict) else "MlpPolicy"
    policy = CPO(name, Scripted(observations=observations, actions=actions), 1, policy_kwargs={"net_arch": [8]}).policy
    for parameter in policy.parameters():
        th.nn.init.normal_(parameter, std=0.3)
    policy.observation_space.seed(0)
    obs = stack_observations([policy.observation_space.sample() for _ in range(2)] * 2000)
    fast, general = make_actor(policy, 1, 4000), TorchActor(policy)
    ours, theirs = fast.act(obs), general.act(obs)
    assert isinstance(fast, NumpyActor)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(ours[::2], axis=0), statistic(theirs[::2], axis=0), atol=0.1)

    values, log_probs, _ = policy.evaluate_actions(obs_as_tensor(obs, "cpu"), th.as_tensor(ours))
    th.testing.assert_close(fast.details(), (general.details()[0], values, log_probs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_both_paths_make_the_same_update(actions, monkeypatch):
    def update():
        env = Scripted(actions=ACTION_SPACES[actions])
        model = CPO("MlpPolicy", env, 1, n_steps=256, cg_damping=0.3, cg_max_steps=50, seed=0).learn(512)
        return th.nn.utils.parameters_to_vector(model.policy.parameters())

    tuned = update()
    for module in ("trust_region.fisher", "cpo"):
        monkeypatch.setattr(f"sb3_cpo.{module}.is_stock_mlp", lambda policy: False)
    th.testing.assert_close(tuned, update(), atol=2e-3, rtol=0)
