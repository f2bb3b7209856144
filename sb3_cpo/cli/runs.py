"""Run folders, in the zoo's layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

#: The log of training, in SB3's CSV format.
PROGRESS = "progress.csv"
#: The zoo's name for the statistics of ``VecNormalize``.
STATISTICS = "vecnormalize.pkl"


@dataclass(frozen=True)
class Run:
    """
    What ``train`` saved.

    :param params_folder: The subfolder with the settings, which is named after the environment.
    :param args: The zoo's flags.
    :param config: The hyperparameters.
    """

    params_folder: Path
    args: dict[str, Any]
    config: dict[str, Any]

    @classmethod
    def find(cls, folder: Path) -> "Run | None":
        """The run in a folder, if it holds one."""
        for path in folder.glob("*/args.yml"):
            # The zoo writes Python objects. Like a model's zip, they can run code.
            args, config = (yaml.unsafe_load(file.read_bytes()) for file in (path, path.with_name("config.yml")))
            return cls(path.parent, dict(args), dict(config))
        return None

    @property
    def folder(self) -> Path:
        return self.params_folder.parent

    @property
    def algo(self) -> str:
        return self.args["algo"]

    @property
    def env_id(self) -> str:
        return self.args["env"]

    @property
    def env_kwargs(self) -> dict[str, Any]:
        return self.args["env_kwargs"] or self.config.get("env_kwargs") or {}

    def statistics_folder(self, model_path: Path) -> Path:
        """The folder with the statistics of one of the run's models. It has the zip's name, but for the last model."""
        own = self.params_folder / model_path.stem
        return own if own.is_dir() else self.params_folder


def find_model(path: Path, best: bool = False) -> tuple[Run, Path]:
    """
    :param path: A run folder, or a model zip in one.
    :param best: Whether a folder stands for its best model, rather than its last.
    :return: The run, and the model's zip.
    """
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    folder = path if path.is_dir() else path.parent
    run = Run.find(folder)
    if run is None:
        inside = sorted(found.parent.parent for found in folder.glob("**/*/args.yml")) if path.is_dir() else []
        hint = f"Name one of the runs in it, such as {inside[-1]}." if inside else "`sb3-cpo train` makes those."
        raise FileNotFoundError(f"{folder} is not a run folder, like logs/cpo/ENV_1. {hint}")
    model = path if path.is_file() else folder / ("best_model.zip" if best else f"{run.params_folder.name}.zip")
    if not model.is_file():
        others = ", ".join(map(str, sorted(folder.glob("*.zip"))))
        raise FileNotFoundError(f"{model} does not exist. " + (f"Name one of {others}." if others else "Nor does any."))
    return run, model
