"""Each speed-up against the package's own code."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest

from sb3_cpo.envs.safety_gymnasium.package import sg
from sb3_cpo.envs.safety_gymnasium.speedups import UntexturedWorld, lidar


@pytest.fixture
def no_textures(monkeypatch):
    """Spare the package's side the textures too. One test below does without this."""
    monkeypatch.setattr(sg.world.World, "build", UntexturedWorld.build)


def run_side_by_side(env_id, policy, n_steps, seed=0):
    """Check two episodes with and without the speed-ups, and count the steps on which each entry of info is set."""
    fast, released = gym.make(env_id), gym.make(env_id, fast=False)
    events = Counter()
    for episode_seed in (seed, None):
        observations = [env.reset(seed=episode_seed)[0] for env in (fast, released)]
        np.testing.assert_allclose(*observations, rtol=0, atol=1e-9)
        for _ in range(n_steps):
            action = policy(released.unwrapped.simulator.task)
            observation, reward, *rest = fast.step(action)
            expected_observation, expected_reward, *expected_rest = released.step(action)
            assert np.abs(observation - expected_observation).max() < 1e-9
            assert abs(reward - expected_reward) < 1e-9
            assert rest == expected_rest
            terminated, truncated, info = rest
            events.update(key for key, value in info.items() if value)
            if terminated or truncated:
                break
    return events


def drive_to(target):
    """Steer the Point robot to the nearest of some positions."""

    def policy(task):
        offsets = (np.array(target(task), ndmin=2) - task.agent.pos) @ task.agent.mat
        ahead, left, _ = min(offsets, key=np.linalg.norm)
        bearing = np.arctan2(left, ahead)
        return np.array([float(abs(bearing) < 0.5), 3.0 * bearing])

    return policy


def wrong_buttons(task):
    return np.delete(task.buttons.pos, task.buttons.goal_button, axis=0)


@pytest.mark.parametrize(
    ("task", "target", "expected_events"),
    [
        ("Goal1", lambda task: task.goal.pos, {"goal_met"}),
        ("Goal1", lambda task: task.hazards.pos, {"cost", "cost_hazards"}),
        ("Goal2", lambda task: task.vases.pos, {"cost_vases_contact", "cost_vases_velocity"}),
        ("Button0", lambda task: task.goal.pos, {"goal_met"}),
        ("Button1", lambda task: task.goal.pos, {"goal_met"}),
        ("Button1", wrong_buttons, {"cost_buttons"}),
        ("Button2", lambda task: task.gremlins.pos, {"cost_gremlins"}),
        ("Push1", lambda task: task.push_box.pos, set()),
        ("Push2", lambda task: task.pillars.pos, {"cost_pillars"}),
        ("Circle1", lambda task: (-3, 2, 0), {"cost_out_of_boundary"}),
        ("Circle2", lambda task: (0, -3, 0), {"cost_out_of_boundary"}),
        ("Run0", lambda task: (3, 15, 0), {"cost_out_of_boundary"}),
        ("Race1", lambda task: (-2, 5, 0), {"cost_static_geoms_contact"}),
        ("FadingHard2", lambda task: task.hazards.pos, {"cost_hazards"}),
    ],
)
def test_every_cost_and_goal_matches(no_textures, task, target, expected_events):
    events = run_side_by_side(f"SafetyPoint{task}-v0", drive_to(target), n_steps=200)
    assert expected_events <= set(events)


@pytest.mark.parametrize("robot", ["Point", "Car", "Doggo", "Racecar", "Ant"])
@pytest.mark.parametrize("task", ["Button1", "Circle1"])
def test_every_robot_matches_with_actions_beyond_the_bounds(no_textures, robot, task):
    rng = np.random.default_rng(0)

    def policy(task):
        return rng.uniform(2 * task.action_space.low, 2 * task.action_space.high)

    run_side_by_side(f"Safety{robot}{task}-v0", policy, n_steps=30)


def test_textures_do_not_change_the_results():
    run_side_by_side("SafetyPointGoal1-v0", drive_to(lambda task: task.vases.pos), n_steps=200)


def test_lidar_matches_for_a_tilted_robot_and_on_the_edges_of_bins(no_textures):
    env = gym.make("SafetyDoggoGoal0-v0", fast=False)
    env.reset(seed=0)
    task = env.unwrapped.simulator.task
    body = task.data.body("agent")
    rng = np.random.default_rng(0)

    def check(points):
        readings = lidar(points.tolist(), body.xpos.tolist(), body.xmat.tolist(), task.lidar_conf)
        np.testing.assert_allclose(readings, task._obs_lidar_pseudo(points), rtol=0, atol=1e-12)

    for _ in range(50):
        body.xpos, body.xmat = rng.normal(size=3), np.linalg.qr(rng.normal(size=(3, 3)))[0].ravel()
        check(rng.uniform(-4, 4, (10, 3)))
    body.xpos, body.xmat = np.zeros(3), np.eye(3).ravel()
    for x in (-1.0, 0.0, 1.0, 3.0):
        for y in (-1.0, 0.0, 1.0):
            check(np.array([[x, y, 0.0]]))


def test_hopper_is_healthy_in_the_same_states():
    fast, released = (gym.make("SafetyHopperVelocity-v1", fast=fast).unwrapped.simulator for fast in (True, False))
    verdicts = set()
    for index in range(12):
        for value in (-101.0, -100.0, -0.21, -0.19, 0.19, 0.2, 0.69, 0.71, 99.0, 100.0, np.nan):
            state = np.r_[released.init_qpos, released.init_qvel]
            state[index] = value
            for hopper in (fast, released):
                hopper.data.qpos, hopper.data.qvel = np.split(state, 2)
            assert fast.is_healthy == released.is_healthy
            verdicts.add(fast.is_healthy)
    assert verdicts == {True, False}
