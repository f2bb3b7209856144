"""Constrained Policy Optimization for Stable-Baselines3."""

from sb3_cpo.constraints import Constraint
from sb3_cpo.cpo import CPO
from sb3_cpo.envs import register_envs
from sb3_cpo.evaluation import ConstraintReport, evaluate_constraints
from sb3_cpo.wrappers import CostWrapper

__all__ = ["CPO", "Constraint", "ConstraintReport", "CostWrapper", "evaluate_constraints"]

register_envs()
