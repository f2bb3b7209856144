"""The tasks that ``import sb3_cpo`` registers with Gymnasium."""

import gymnasium as gym

from sb3_cpo.envs.safety_gymnasium import register_safety_gymnasium


def register_envs() -> None:
    """Register every task by name, without importing any simulator."""
    gym.register("sb3_cpo/PointCircle-v0", "sb3_cpo.envs.point_circle:PointCircleEnv", max_episode_steps=100)
    gym.register("sb3_cpo/PointGather-v0", "sb3_cpo.envs.point_gather:PointGatherEnv", max_episode_steps=15)
    register_safety_gymnasium()
