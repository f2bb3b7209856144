"""The command's arguments and exit status. A command's own module is imported only to run it."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import gymnasium as gym

from sb3_cpo.cli.extras import require

#: The exit status after an error. It differs from 1, which says that a policy is over its limits.
ERROR = 2
INTERRUPTED = 130

_LIMITS = "25, or one per info key: heat=40 crash=0.05:probability"
_RUN = "a run folder, or a model zip in one"
_BEST = "use the run's best model instead of its last"
_EPISODES = "episodes to evaluate (default: 100, and more while a limit is undecided)"
_SETTINGS_FLAGS = """
  -n STEPS                  steps to train for
  -conf FILE                hyperparameter file
  -params KEY:VALUE ...     hyperparameters, as in target_kl:0.02
  --env-kwargs KEY:VALUE .. arguments of the environment"""
_TRAIN_FLAGS = f"""{_SETTINGS_FLAGS}
  -f FOLDER                 where runs go (default: logs)
  --seed SEED               (default: a random one)
  --save-freq STEPS         keep a checkpoint this often
  -tb FOLDER                TensorBoard logs
  -P                        progress bar"""
_TUNE_FLAGS = f"""{_SETTINGS_FLAGS}
  -f FOLDER                 where reports go (default: logs)
  --n-trials N              (default: 50)
  --storage URL             a database or .log file that workers share
  --study-name NAME         the study in that storage"""
_ENJOY_FLAGS = """
  -n STEPS                  steps to play (default: 1000)
  --deterministic           take the most likely actions instead of sampling them
  --no-render               only print each episode's return and costs
  --seed SEED               (default: 0)"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    args = parse_arguments(argv)
    sys.path.append(os.getcwd())  # So that --gym-packages finds a file here, as it does under python -m.
    try:
        require(*args.extras)
        return import_module(f"sb3_cpo.cli.{args.module}").main(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if not _explains_itself(error):
            traceback.print_exc()
        print(f"sb3-cpo {args.command}: error: {error}", file=sys.stderr)
        return ERROR


def _explains_itself(error: Exception) -> bool:
    """Whether an error is about the input, unlike one from the user's own code, which needs its traceback."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    is_refusal = isinstance(error, ValueError | TypeError | ImportError | gym.error.Error)
    return isinstance(error, OSError) or (is_refusal and package in ("sb3_cpo", "rl_zoo3", "gymnasium"))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the command line. Flags that are left for the zoo end up in ``zoo_flags``."""
    parser = argparse.ArgumentParser(prog="sb3-cpo", description="Train and ship policies that keep to cost limits.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_add_train, _add_eval, _add_enjoy, _add_plot, _add_tune, _add_sweep, _add_export):
        add(commands)
    args, rest = parser.parse_known_args(argv)
    if rest and "zoo_help" not in args:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(rest)}")
    args.zoo_flags = rest
    return args


def _add_command(
    commands: argparse._SubParsersAction, name: str, summary: str, extras: list[str], zoo_flags: str = ""
) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=zoo_flags and f"Every flag of the RL Zoo works too, such as:{zoo_flags}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.set_defaults(module=name, extras=extras)
    if zoo_flags:
        parser.add_argument("--zoo-help", action="store_true", help="list all of the RL Zoo's flags")
    return parser


def _add_packages(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gym-packages", nargs="+", default=[], metavar="MODULE", help="modules that register your own environments"
    )


def _add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--algo", default="cpo", help="cpo (default), penalty_trpo, or one of the zoo's, such as ppo")
    parser.add_argument("--env", metavar="ID", help="the environment, such as sb3_cpo/PointCircle-v0")
    parser.add_argument("--cost-limit", nargs="+", action="extend", default=[], metavar="LIMIT", help=_LIMITS)
    _add_packages(parser)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help=_RUN)
    parser.add_argument("--load-best", action="store_true", help=_BEST)


def _add_train(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "train", "train a policy under cost limits", ["zoo"], _TRAIN_FLAGS)
    _add_task(parser)
    parser.add_argument("-i", "--trained-agent", type=Path, metavar="RUN", help=f"continue from {_RUN}")


def _add_eval(commands: argparse._SubParsersAction) -> None:
    summary = "report a run's return and costs; exit with 1 if it is over a limit"
    parser = _add_command(commands, "eval", summary, ["zoo"])
    parser.set_defaults(module="evaluate")
    _add_model(parser)
    parser.add_argument("--deterministic", action="store_true", help="take the most likely actions, not sampled ones")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--cost-limit", nargs="+", action="extend", default=[], metavar="LIMIT", help=_LIMITS)
    parser.add_argument("--episodes", "--eval-episodes", type=int, metavar="N", help=_EPISODES)
    parser.add_argument("--steps", type=int, metavar="N", help="evaluate over steps instead, for average limits")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")


def _add_enjoy(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "enjoy", "watch a run's policy, with its costs", ["zoo"], _ENJOY_FLAGS)
    # As an optional positional argument, RUN would swallow the value of one of the zoo's flags.
    parser.usage = f"%(prog)s [RUN] [options]\n\nRUN is {_RUN}."
    parser.add_argument("--load-best", action="store_true", help=_BEST)
    parser.add_argument("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif instead of opening a window")
    search = parser.add_argument_group("without RUN, the run is found as in the zoo")
    search.add_argument("--algo", default="cpo", help="(default: cpo)")
    search.add_argument("--env", metavar="ID")
    search.add_argument("-f", "--folder", default="logs", help="(default: logs)")
    search.add_argument("--exp-id", type=int, default=0, metavar="N", help="the run's number (default: the latest)")


def _add_plot(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "plot", "draw return and costs against steps", ["plot"])
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of them")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="a .png, .svg or .pdf")


def _add_tune(commands: argparse._SubParsersAction) -> None:
    summary = "search for the hyperparameters that earn most within the limits"
    _add_task(_add_command(commands, "tune", summary, ["zoo"], _TUNE_FLAGS))


def _add_sweep(commands: argparse._SubParsersAction) -> None:
    summary = "train and evaluate seeds by tasks by limits, in parallel"
    parser = _add_command(commands, "sweep", summary, ["zoo", "plot"], _SETTINGS_FLAGS)
    parser.add_argument("--env", "--envs", nargs="+", default=[], action="extend", metavar="ID")
    parser.add_argument("--algo", "--algos", nargs="+", default=["cpo"], help="(default: cpo)")
    parser.add_argument(
        "--cost-limit",
        "--cost-limits",
        nargs="+",
        action="extend",
        default=[],
        metavar="LIMIT",
        help="the limits to compare: 5 10 20, or heat=40,crash=0.05 heat=20,crash=0.05 (default: the task's own)",
    )
    parser.add_argument("--seeds", "--seed", type=int, nargs="+", default=[0, 100, 200], help="(default: 0 100 200)")
    _add_packages(parser)
    parser.add_argument("-f", "--log-folder", type=Path, default="logs/sweep", help="(default: logs/sweep)")
    parser.add_argument("--episodes", type=int, metavar="N", help=_EPISODES)
    parser.add_argument("--n-jobs", type=int, default=-1, metavar="N", help="runs at a time (default: one per core)")
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="run on this Ray cluster, which shares the folder")


def _add_export(commands: argparse._SubParsersAction) -> None:
    parser = _add_command(commands, "export", "write a run's policy as ONNX", ["zoo", "export"])
    _add_model(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the .onnx file")
