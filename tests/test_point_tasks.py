import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import sb3_cpo  # noqa: F401
from sb3_cpo.envs.canvas import AGENT


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize(("name", "limit", "length"), [("PointCircle", 10, 100), ("PointGather", 0.1, 15)])
def test_gymnasium_interface(name, limit, length):
    env = gym.make(f"sb3_cpo/{name}-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert (env.metadata["cost_limit"], env.spec.max_episode_steps) == (limit, length)
    assert (env.render() == AGENT).all(axis=2).any()


def test_circle_reward_and_cost():
    env = gym.make("sb3_cpo/PointCircle-v0")
    env.reset(seed=0)
    costs = []
    for step in range(100):
        (x, y, dx, dy), reward, _, _, info = env.step(np.float32([np.cos(step / 9), np.sin(step / 9)]))
        assert reward == pytest.approx((x * dy - y * dx) / (1 + abs(np.hypot(x, y) - 10)), abs=1e-4)
        assert info["cost"] == (abs(x) > 7)
        costs.append(info["cost"])
    assert 0 < sum(costs) < 100


def test_gather_senses_and_catches():
    env = gym.make("sb3_cpo/PointGather-v0").unwrapped
    env.reset(seed=0)
    assert (len(env.apples), len(env.bombs)) == (2, 8)
    assert all(2 <= abs(item) <= 6 for item in env.apples + env.bombs)

    env.apples, env.bombs = [1.9 + 0.01j, -2], [0.01 - 3j, 2.9, 9]
    expected = np.zeros(20)
    expected[[5, 10, 15]] = 1 - np.array([1.9, 3, 2.9]) / 6
    np.testing.assert_allclose(env.step(np.zeros(2))[0][4:], expected, atol=1e-4)
    steps = [env.step(np.array([1.0, 0.0])) for _ in range(3)]
    assert [(step[1], step[4]["cost"]) for step in steps] == [(10, 0), (0, 1), (0, 0)]


def test_importing_loads_no_simulator():
    code = "import sys, sb3_cpo; assert not {'mujoco', 'safety_gymnasium'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
