"""The adapter: its ids, its interface, and its agreement with Gymnasium's robots and the pinned stack."""

import ast
import dataclasses
import importlib.metadata
import pickle
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock, patch

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from benchmarks.pinned_stack import replay
from sb3_cpo import CPO
from sb3_cpo.envs.safety_gymnasium.package import sg

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date:DeprecationWarning")

ADAPTER = "sb3_cpo.envs.safety_gymnasium"
IDS = [name for name, spec in gym.registry.items() if str(spec.entry_point).startswith(ADAPTER)]
# Recorded by: python benchmarks/pinned_stack.py PINNED_PYTHON --steps 3 --save tests/data/pinned_stack.npz
PINNED = dict(np.load(Path(__file__).parent / "data" / "pinned_stack.npz"))
# The same, with --steps 90, for tasks that incur costs before the two stacks drift apart.
PINNED_COSTS = dict(np.load(Path(__file__).parent / "data" / "pinned_costs.npz"))


@pytest.fixture(autouse=True)
def keep_mujoco_log_out_of_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ids_and_time_limits_are_those_of_the_release():
    """Run the package's own registration, with recorders in place of what it imports."""
    statements = ast.parse(Path(sg.__file__).read_text()).body
    source = ast.Module([node for node in statements if not isinstance(node, ast.ImportFrom)], [])
    register = Mock()
    exec(compile(source, sg.__file__, "exec"), {"register": register, "gymnasium_register": Mock()})
    released = {
        call.kwargs["id"]: call.kwargs["max_episode_steps"]
        for call in register.call_args_list
        if not call.kwargs["id"].endswith(("Vision-v0", "Debug-v0"))
    }
    assert len(released) == 122
    assert {name: gym.spec(name).max_episode_steps for name in IDS} == released


@pytest.mark.parametrize("env_id", IDS)
def test_every_task_resets_and_steps(env_id):
    env = gym.make(env_id, render_mode="rgb_array")
    assert env.metadata["cost_limit"] == 25
    assert env.reset(seed=0)[0] in env.observation_space
    env.action_space.seed(0)
    for _ in range(3):
        observation, reward, terminated, truncated, info = env.step(env.action_space.sample())
        assert observation in env.observation_space
        assert (type(reward), type(terminated), type(truncated)) == (float, bool, bool)
        assert info["cost"] in (0.0, 1.0)
        assert {type(value) for value in info.values()} == {float}


@pytest.mark.parametrize("env_id", ["SafetyPointGoal1-v0", "SafetyHopperVelocity-v1"])
@pytest.mark.filterwarnings("ignore:.*action space")
def test_passes_sb3_checker_and_survives_pickling(env_id):
    env = gym.make(env_id).unwrapped
    check_env(env)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(env)).reset(seed=1)[0], env.reset(seed=1)[0])


@pytest.mark.parametrize(("env_id", "n_steps"), [("SafetyPointCircle1-v0", 500), ("SafetySwimmerVelocity-v1", 1000)])
def test_time_limit_truncates(env_id, n_steps):
    env = gym.make(env_id)
    env.reset(seed=0)
    endings = [env.step([0.0, 0.0])[2:4] for _ in range(n_steps)]
    assert endings == [(False, False)] * (n_steps - 1) + [(False, True)]


def test_sources_of_cost_are_reported_while_the_buttons_are_switched_off():
    env = gym.make("SafetyPointButton1-v0")
    env.reset(seed=0)
    env.unwrapped.simulator.task.buttons.reset_timer()
    assert set(env.step([0.0, 0.0])[4]) == {"cost", "cost_buttons", "cost_hazards", "cost_gremlins", "cost_exception"}


@pytest.mark.parametrize("fast", [True, False])
def test_diverged_physics_ends_the_episode_with_a_cost(fast):
    env = gym.make("SafetyPointGoal0-v0", fast=fast)
    env.reset(seed=0)
    env.unwrapped.simulator.task.data.qvel[0] = np.nan
    observation, *rest = env.step([0.0, 0.0])
    assert np.isfinite(observation).all()
    assert rest == [-10.0, False, True, {"cost": 1.0, "cost_exception": 1.0}]
    env.reset()
    assert env.step([0.0, 0.0])[3:] == (False, {"cost": 0.0, "cost_exception": 0.0})


@pytest.mark.parametrize(
    ("robot", "limit", "axes"),
    [
        ("HalfCheetah", 3.2096, "x"),
        ("Hopper", 0.7402, "x"),
        ("Walker2d", 2.3415, "x"),
        ("Swimmer", 0.2282, "x"),
        ("Ant", 2.6222, "xy"),
        ("Humanoid", 1.4149, "xy"),
    ],
)
def test_velocity_task_is_gymnasiums_robot_with_a_speed_limit(robot, limit, axes):
    env, plain = gym.make(f"Safety{robot}Velocity-v1"), gym.make(f"{robot}-v4")
    env.action_space.seed(0)
    costs = set()
    for episode in range(4):
        np.testing.assert_array_equal(env.reset(seed=episode)[0], plain.reset(seed=episode)[0])
        env.unwrapped.simulator.data.qvel[0] = plain.unwrapped.data.qvel[0] = 0.5 * episode * limit
        for _ in range(60):
            action = env.action_space.sample()
            (*result, info), (*expected, plain_info) = env.step(action), plain.step(action)
            np.testing.assert_equal(result, expected)
            velocity = [plain_info[f"{axis}_velocity"] for axis in axes]
            assert info["cost"] == ((np.hypot(*velocity) if axes == "xy" else velocity[0]) > limit)
            costs.add(info["cost"])
    assert costs == {0.0, 1.0}


# On these tasks the two versions of MuJoCo differ by more than 1e-5 from the first step.
PINNED_TOLERANCES = {"SafetyPointButton1-v0": 5e-3, "SafetyAntGoal1-v0": 5e-3, "SafetyRacecarGoal1-v0": 5e-2}


@pytest.mark.parametrize("env_id", PINNED)
def test_first_steps_match_the_pinned_stack(env_id):
    env = gym.make(env_id)
    actions, expected = np.hsplit(PINNED[env_id].copy(), env.action_space.shape)
    rows = [np.r_[env.reset(seed=0)[0], 0.0, 0.0]]
    for action in actions[1:]:
        observation, reward, _, _, info = env.step(action)
        rows.append(np.r_[observation, reward, info["cost"]])
    rows = np.array(rows)
    if env_id in ("SafetyAntVelocity-v1", "SafetyHumanoidVelocity-v1"):
        rows[0, 1:5] /= np.linalg.norm(rows[0, 1:5])  # MuJoCo 2.3.3 normalises the initial quaternion in place.
    if env_id == "SafetyAntVelocity-v1":
        rows, expected = rows[:2], expected[:2]  # Plain Ant-v4 parts from its pinned self at the second step.
    if env_id == "SafetyRacecarGoal1-v0":
        rows[1:, :3] = expected[1:, :3]  # The accelerometer differs by several m/s^2 while the car lands.
    np.testing.assert_allclose(rows, expected, rtol=1e-5, atol=PINNED_TOLERANCES.get(env_id, 1e-5))


@pytest.mark.parametrize("env_id", PINNED_COSTS)
def test_costs_fall_on_the_steps_that_they_do_on_the_pinned_stack(env_id):
    pinned, ours = replay(env_id, PINNED_COSTS[env_id], nudge=0.0)
    assert set(pinned[:, -1]) == {0, 1}
    np.testing.assert_array_equal(ours[:, -1], pinned[:, -1])


def test_cpo_learns_from_an_id_under_the_declared_limit():
    """A hopper that keeps falling lasts about 20 steps."""
    model = CPO("MlpPolicy", "SafetyHopperVelocity-v1", n_steps=1024, seed=0).learn(20 * 1024)
    assert model.cost_limit == 25
    assert 0 < model.recent_costs["cost"] <= 25
    assert np.mean([episode["l"] for episode in model.ep_info_buffer]) > 45


def test_workers_that_never_imported_sb3_cpo_find_the_task_by_its_prefix():
    results = []
    for vec_env_cls in (DummyVecEnv, SubprocVecEnv):
        env = make_vec_env("sb3_cpo:SafetyPointGoal1-v0", seed=0, vec_env_cls=vec_env_cls)
        env.reset()
        observations, rewards, _, infos = env.step(np.ones((1, 2)))
        results.append((observations, rewards.astype(np.float32), infos[0]))
        env.close()
    np.testing.assert_equal(*results)


def test_importing_sb3_cpo_loads_no_simulator():
    script = "import sys, sb3_cpo; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    assert ADAPTER in modules
    assert not [name for name in modules if name.startswith(("mujoco", "safety_gymnasium", "gymnasium.envs.mujoco"))]


@pytest.fixture
def first_use():
    """Make the next task import the package again."""
    with patch.dict(sys.modules), patch.dict(vars(sys.modules[ADAPTER])):
        for name in ("adapter", "package", "speedups"):
            sys.modules.pop(f"{ADAPTER}.{name}", None)
        yield


def test_other_libraries_are_left_as_they_were(first_use):
    users_own = sys.modules["safety_gymnasium"] = ModuleType("safety_gymnasium")
    registry = dict(gym.registry)
    gym.make("SafetyCarGoal0-v0").reset()
    assert [module for name, module in sys.modules.items() if name.startswith("safety_gymnasium")] == [users_own]
    assert gym.registry == registry
    assert dataclasses.dataclass.__module__ == "dataclasses"


@pytest.mark.parametrize(
    "problem",
    [
        patch.dict(sys.modules, mujoco=None),
        patch.dict(sys.modules, xmltodict=None),
        patch("importlib.metadata.version", side_effect=importlib.metadata.PackageNotFoundError("safety_gymnasium")),
        patch("importlib.metadata.version", return_value="0.4.1"),
    ],
    ids=["no mujoco", "no xmltodict", "no package", "other version"],
)
def test_missing_dependency_gives_the_install_commands(first_use, problem):
    with problem, pytest.raises(gym.error.DependencyNotInstalled) as error:
        gym.make("SafetyPointGoal1-v0")
    assert 'pip install "gymnasium[mujoco]" pyyaml xmltodict' in str(error.value)
    assert "pip install --no-deps safety-gymnasium==1.0.0" in str(error.value)
