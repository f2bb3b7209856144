"""Exact tools for finite problems: values, performance bounds, CPI, CPO and the true constrained optimum."""

from sb3_cpo.tabular.bounds import (
    cpi_bound,
    cpo_bounds_kl,
    cpo_bounds_tv,
    mean_kl,
    performance_difference,
    surrogate,
    trpo_bound,
    trust_region_bound,
)
from sb3_cpo.tabular.cmdp import CMDP
from sb3_cpo.tabular.cpi import classic_step, conservative_policy_iteration, guaranteed_step
from sb3_cpo.tabular.cpo import constrained_policy_optimization, linearize
from sb3_cpo.tabular.environments import from_env, policy_table, to_env
from sb3_cpo.tabular.evaluation import Evaluation, evaluate
from sb3_cpo.tabular.optimum import InfeasibleError, Optimum, linear_program
from sb3_cpo.tabular.problems import random_cmdp
from sb3_cpo.tabular.runs import Run

__all__ = [
    "CMDP",
    "Evaluation",
    "InfeasibleError",
    "Optimum",
    "Run",
    "classic_step",
    "conservative_policy_iteration",
    "constrained_policy_optimization",
    "cpi_bound",
    "cpo_bounds_kl",
    "cpo_bounds_tv",
    "evaluate",
    "from_env",
    "guaranteed_step",
    "linear_program",
    "linearize",
    "mean_kl",
    "performance_difference",
    "policy_table",
    "random_cmdp",
    "surrogate",
    "to_env",
    "trpo_bound",
    "trust_region_bound",
]
