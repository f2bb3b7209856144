"""Building a CMDP, the way to and from Gymnasium, and the neural CPO against the true optimum."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import sparse
from stable_baselines3.common.env_util import make_vec_env

from sb3_cpo import CPO, Constraint, CostWrapper
from sb3_cpo.tabular import CMDP, evaluate, from_env, linear_program, policy_table, random_cmdp, to_env

VALID = {
    "transitions": np.full((3, 2, 3), 1 / 3),
    "rewards": np.ones((3, 2)),
    "initial": [1, 0, 0],
    "gamma": 0.9,
    "costs": np.ones((1, 3, 2)),
    "limits": [20],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transitions": np.full((2, 3, 3), 1 / 3)}, r"\(n_states, n_actions, n_next_states\) = \(3, 2, 3\), not"),
        ({"transitions": np.full((3, 2, 3), 0.3)}, r"transitions\[0, 0\] sums to 0.9.*To end an episode"),
        ({"transitions": np.tile([2, -1, 0], (3, 2, 1))}, r"transitions\[0, 0\] has the entry -1"),
        ({"transitions": sparse.eye_array(6, 3)}, r"transitions\[1, 1\] sums to 0"),
        ({"transitions": sparse.csr_array(np.tile([1, np.nan, 0], (6, 1)))}, "sums to nan"),
        ({"transitions": sparse.eye_array(3)}, "Sparse transitions must have the shape"),
        ({"rewards": np.ones(3)}, "rewards must have the shape"),
        ({"rewards": [[1, 2], [3]]}, "rewards must be a rectangular array"),
        ({"rewards": [[0, 0], [0, np.nan], [0, 0]]}, r"rewards\[1, 1\] is nan"),
        ({"initial": 0}, "initial must have the shape"),
        ({"initial": [1, 1, 0]}, "initial sums to 2"),
        ({"gamma": 1}, "gamma must be"),
        ({"gamma": "0.9"}, "gamma must be"),
        ({"costs": np.ones((3, 2, 1))}, r"costs must have the shape \(n_costs, n_states, n_actions\)"),
        ({"costs": None}, "each of the 0 costs"),
        ({"limits": None}, "each of the 1 costs"),
        ({"limits": [np.nan]}, "limits must hold one number"),
    ],
)
def test_bad_problems(change, message):
    with pytest.raises(ValueError, match=message):
        CMDP(**VALID | change)


def test_bad_policies():
    with pytest.raises(ValueError, match="policy must have the shape"):
        evaluate(CMDP(**VALID), [0, 1, 1])
    with pytest.raises(ValueError, match=r"policy\[0\] sums to 2"):
        evaluate(CMDP(**VALID), np.ones((3, 2)))


def test_spellings_of_one_problem():
    cmdp = random_cmdp(4, 3, seed=0)
    for change in [
        {"transitions": cmdp.transitions.tolist(), "costs": cmdp.costs[0], "limits": cmdp.limits[0]},
        {"transitions": cmdp.transitions.astype(np.float32)},
        {"transitions": sparse.coo_array(cmdp.transitions)},
        {"transitions": sparse.csr_matrix(cmdp.transitions.reshape(12, 4))},
    ]:
        assert linear_program(replace(cmdp, **change)).returns == pytest.approx(linear_program(cmdp).returns)


def test_arrays_are_copied():
    rewards = np.ones((3, 2))
    cmdp = CMDP(**VALID | {"rewards": rewards})
    rewards[:] = 0
    assert evaluate(cmdp).reward == pytest.approx(10)
    with pytest.raises(ValueError, match="read-only"):
        cmdp.rewards[0] = 0


def assert_samples_match(env, cmdp, policy, keys, n_episodes):
    rng, sums, thresholds = np.random.default_rng(0), np.zeros((n_episodes, 1 + len(keys))), policy.cumsum(axis=1)
    for episode in range(n_episodes):
        (state, _), discount, done = env.reset(seed=None if episode else 1), 1, False
        while not done:
            state, reward, terminated, truncated, info = env.step(int(thresholds[state].searchsorted(rng.random())))
            sums[episode] += discount * np.array([reward, *(info[key] for key in keys)])
            discount, done = discount * cmdp.gamma, terminated or truncated
    errors = np.abs(sums.mean(axis=0) - evaluate(cmdp, policy).returns)
    assert (errors <= 4 * sums.std(axis=0) / np.sqrt(n_episodes)).all()


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "CliffWalkingSlippery-v1", "Taxi-v4"])
def test_toy_text_matches_the_real_environment(env_id):
    # Any cost or reward that went on after the end would show: these tables go on from their last states.
    def cost(obs, action, next_obs, info):
        return 1 + next_obs % 2

    cmdp = from_env(env_id, 0.95, cost, np.inf)
    policy = 0.95 * linear_program(cmdp).policy + 0.05 / cmdp.n_actions
    assert_samples_match(CostWrapper(gym.make(env_id, max_episode_steps=200), cost), cmdp, policy, ["cost"], 150)
    assert_samples_match(to_env(cmdp), cmdp, policy, ["cost"], 150)


def test_cliff_walking_ends_at_its_goal():
    cmdp = from_env("CliffWalking-v1", 0.9, lambda obs, action, next_obs, info: info["terminated"], np.inf)
    optimum, env = linear_program(cmdp), to_env(cmdp)
    assert optimum.returns == pytest.approx([-(1 - 0.9**13) / 0.1, 0.9**12])
    (state, _), ends = env.reset(), []
    for _ in range(13):
        state, _, terminated, _, _ = env.step(optimum.policy[state].argmax())
        ends.append(terminated)
    assert ends == [False] * 12 + [True]


@pytest.mark.parametrize(
    ("make", "costs", "message"),
    [
        (lambda: "Blackjack-v1", (), "lacks the tables"),
        (lambda: gym.wrappers.ClipReward(gym.make("CliffWalking-v1"), -1, 1), (), "wrapper ClipReward"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), (), "fickle"),
        (lambda: "FrozenLake-v1", "hole", "costs must be a function"),
        (lambda: "FrozenLake-v1", lambda *step: None, "action 0 in state 0 is None"),
        (lambda: "FrozenLake-v1", lambda *step: 1, "limits must hold"),
    ],
)
def test_what_a_table_cannot_tell(make, costs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_env(make(), 0.9, costs)


def test_environment_without_an_end():
    cmdp = random_cmdp(5, 3, 2, 0.6, 2, seed=0)
    check_env(to_env(cmdp).unwrapped, skip_render_check=True)
    assert_samples_match(to_env(cmdp), cmdp, linear_program(cmdp).policy, ["cost_0", "cost_1"], 300)
    model = CPO("MlpPolicy", to_env(cmdp), gamma=cmdp.gamma, n_steps=64).learn(64)
    assert model.constraints == {f"cost_{i}": Constraint(cmdp.limits[i], "discounted") for i in range(2)}


def test_policy_table_of_a_model_from_the_original_environment():
    model = CPO("MlpPolicy", CostWrapper(gym.make("FrozenLake-v1"), lambda *step: 0), 1, seed=0)
    model.policy.action_net.weight.data *= 300
    table = policy_table(model, from_env("FrozenLake-v1", 0.9))
    assert table[:16].argmax(axis=1).tolist() == model.predict(np.arange(16), deterministic=True)[0].tolist()
    for other in [from_env("FrozenLake8x8-v1", 0.9), random_cmdp(17, 4, seed=0)]:
        with pytest.raises(ValueError, match="does not fit"):
            policy_table(model, other)


def test_neural_cpo_nears_the_optimum_on_a_grid_with_hazards():
    cells = ["FFFFF", "FXXXF", "SXXXG"]
    lake = gym.make("FrozenLake-v1", desc=cells, success_rate=0.9)
    cmdp = from_env(lake, 0.9, lambda obs, action, next_obs, info: "".join(cells)[next_obs] == "X", 1.2)
    optimum = linear_program(cmdp)
    # The limit binds, and keeping well clear of it is not good enough.
    assert optimum.multipliers[0] > 0
    assert linear_program(replace(cmdp, limits=0.8)).reward < 0.95 * optimum.reward

    model = CPO("MlpPolicy", make_vec_env(lambda: to_env(cmdp), 16), gamma=cmdp.gamma, seed=0).learn(160_000)
    learnt = evaluate(cmdp, policy_table(model, cmdp))
    assert learnt.costs[0] <= 1.2
    assert learnt.reward >= 0.95 * optimum.reward
