"""Rendering runs in a process of its own, as MuJoCo picks its OpenGL backend once, when it is imported."""

import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

PROBE = "import mujoco; mujoco.GLContext(8, 8).make_current()"


def find_backend():
    for backend in ("osmesa", "egl", "glfw"):
        environment = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": ""}
        if subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True).returncode == 0:
            return environment
    pytest.skip("No OpenGL backend: install OSMesa (libosmesa6 on Debian) or EGL.")


def save_frames(path):
    """Render two episodes of environments that are open at the same time, as in a DummyVecEnv."""
    options = {"render_mode": "rgb_array", "width": 160, "height": 120}
    envs = {
        "fast": gym.make("sb3_cpo:SafetyPointGoal1-v0", **options),
        "released": gym.make("sb3_cpo:SafetyPointGoal1-v0", fast=False, **options),
        "hopper": gym.make("sb3_cpo:SafetyHopperVelocity-v1", **options),
    }
    frames = {name: [] for name in envs}
    for seed in (0, 1):
        for name, env in envs.items():
            env.reset(seed=seed)
            for _ in range(2):
                env.step(np.ones(env.action_space.shape))
                frames[name].append(env.render())
    for env in envs.values():
        env.close()
    np.savez(path, **frames)


def test_frames_are_those_of_the_package_with_its_textures(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path / "frames.npz"], env=find_backend(), check=True)
    frames = np.load(tmp_path / "frames.npz")
    np.testing.assert_array_equal(frames["fast"], frames["released"])
    for name in ("fast", "hopper"):
        assert frames[name].shape == (4, 120, 160, 3)
        assert (frames[name][0] != frames[name][2]).any()
    # The night sky, where a model without textures has light grey.
    assert frames["fast"][:, :10].mean() < 20


if __name__ == "__main__":
    save_frames(sys.argv[1])
