"""Constrained Policy Optimization for Stable-Baselines3."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sb3_cpo.envs import register_envs

# Each public name and its module. A name is imported when first used, since torch takes seconds to load.
_MODULES = {
    "CPO": "cpo",
    "Constraint": "constraints",
    "ConstraintReport": "report",
    "CostEvalCallback": "callbacks",
    "CostLogCallback": "callbacks",
    "CostOnPolicyAlgorithm": "on_policy",
    "CostWrapper": "wrappers",
    "PenaltyTRPO": "penalty_trpo",
    "SumCosts": "wrappers",
    "evaluate_constraints": "evaluation",
    "export_onnx": "export",
    "rank_report": "report",
    "register_zoo": "cli.zoo",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from sb3_cpo.callbacks import CostEvalCallback as CostEvalCallback
    from sb3_cpo.callbacks import CostLogCallback as CostLogCallback
    from sb3_cpo.cli.zoo import register_zoo as register_zoo
    from sb3_cpo.constraints import Constraint as Constraint
    from sb3_cpo.cpo import CPO as CPO
    from sb3_cpo.evaluation import evaluate_constraints as evaluate_constraints
    from sb3_cpo.export import export_onnx as export_onnx
    from sb3_cpo.on_policy import CostOnPolicyAlgorithm as CostOnPolicyAlgorithm
    from sb3_cpo.penalty_trpo import PenaltyTRPO as PenaltyTRPO
    from sb3_cpo.report import ConstraintReport as ConstraintReport
    from sb3_cpo.report import rank_report as rank_report
    from sb3_cpo.wrappers import CostWrapper as CostWrapper
    from sb3_cpo.wrappers import SumCosts as SumCosts
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])


register_envs()
