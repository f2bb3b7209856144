"""Constrained Policy Optimization for Stable-Baselines3."""

from sb3_cpo.envs import register_envs

register_envs()
