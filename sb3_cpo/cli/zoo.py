"""Adding our algorithms to RL Baselines3 Zoo."""

import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

from sb3_cpo.cli.extras import require
from sb3_cpo.cpo import CPO
from sb3_cpo.on_policy import CostOnPolicyAlgorithm
from sb3_cpo.penalty_trpo import PenaltyTRPO

#: Our algorithms, by their names in the zoo. They share the packaged settings and the search space.
ALGORITHMS: dict[str, type[CostOnPolicyAlgorithm]] = {
    "cpo": CPO,
    "penalty_trpo": PenaltyTRPO,
}


def register_zoo() -> None:
    """
    Add ``--algo cpo`` to ``rl_zoo3``, with its packaged settings and its search space.

    The zoo's ``ExperimentManager`` gives way to a subclass that chooses best models and trials with regard to cost.
    So a script that builds a manager itself must import that name after this call.
    """
    require("zoo")
    from rl_zoo3 import ALGOS, exp_manager, hyperparams_opt, train

    from sb3_cpo.cli.manager import CostExperimentManager
    from sb3_cpo.cli.trials import sample_params

    ALGOS.update(ALGORITHMS)
    hyperparams_opt.HYPERPARAMS_SAMPLER.update(dict.fromkeys(ALGORITHMS, sample_params))
    hyperparams_opt.HYPERPARAMS_CONVERTER.update(dict.fromkeys(ALGORITHMS, dict))  # type: ignore[arg-type]
    for module in (exp_manager, train):
        vars(module)["ExperimentManager"] = CostExperimentManager


def run_script(script: Callable[[], None], flags: Sequence[str], **replacements: Any) -> None:
    """
    Run the zoo's ``train`` or ``enjoy``, which take no arguments.

    :param flags: What it finds in ``sys.argv``.
    :param replacements: What it finds in place of the names that its module imported.
    """
    argv = [f"sb3-cpo {script.__name__}", *flags]
    with patch.object(sys, "argv", argv), patch.dict(script.__globals__, replacements):
        script()
