"""
Train OmniSafe's CPO at its defaults on one thread, and print its curve in the form of ``benchmarks/results``.

    OMNISAFE_PYTHON -m benchmarks.omnisafe_cpo SafetyHopperVelocity-v1 --steps 1000000 --seed 0

It needs an interpreter of its own: docs/speed.md says how to install one.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.pinned_stack import dataclass_with_arrays


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("env")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with patch("dataclasses.dataclass", dataclass_with_arrays):
        import safety_gymnasium  # noqa: F401
    import omnisafe
    import pandas as pd

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        training, logging = {"total_steps": args.steps, "torch_threads": 1}, {"log_dir": folder}
        settings = {"seed": args.seed, "train_cfgs": training, "logger_cfgs": {**logging, "use_tensorboard": False}}
        omnisafe.Agent("CPO", args.env, custom_cfgs=settings).learn()
        log = pd.read_csv(next(Path(folder).rglob("progress.csv")))
    curve = {
        "steps": log["TotalEnvSteps"],
        "seconds": log["Time/Total"],
        "episodes": log["TotalEnvSteps"].iloc[0] / log["Metrics/EpLen"],
        "return": log["Metrics/EpRet"],
        "cost": log["Metrics/EpCost"],
    }
    pd.DataFrame(curve).to_csv(sys.stdout, index=False, float_format="%.7g")


if __name__ == "__main__":
    main()
