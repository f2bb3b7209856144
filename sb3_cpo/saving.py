"""SB3's saving and loading, without the ways in which they lose a file or mix up costs."""

import io
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch as th
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file, open_path
from stable_baselines3.common.type_aliases import GymEnv

from sb3_cpo.files import write_atomically
from sb3_cpo.interruptions import all_or_nothing, clone
from sb3_cpo.settings import check_names, check_settings, parameters_of
from sb3_cpo.state import ArrayState
from sb3_cpo.zip_format import COSTS, Parameters, SavedModel, ZipPath, add_header, describe_costs, read_model

Self = TypeVar("Self", bound="SavableAlgorithm")


class SavableAlgorithm(OnPolicyAlgorithm):
    """The part of an algorithm with costs that moves its state to and from zips and other models."""

    cost_limit: Any
    #: The key and kind of each cost that the cost critic and the statistics were built for, in their order.
    _kinds: dict[str, str]

    def _setup_costs(self, kinds: dict[str, str]) -> None:
        """Build what depends on which costs there are, and on their kinds."""
        raise NotImplementedError

    @classmethod
    def _algorithm_name(cls) -> str:
        """A user's subclass shares its zips with the algorithm that it extends."""
        return next(base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_cpo."))

    def save(self, path: ZipPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the model as SB3 does. If that fails or is interrupted, an earlier file at ``path`` stays whole."""
        super().save(file := io.BytesIO(), exclude, include)
        add_header(file, self._algorithm_name())
        if isinstance(path, str | os.PathLike):
            write_atomically(_prepare_path(Path(path)), file.getvalue())
        else:
            stream = open_path(path, "w")
            stream.write(file.getvalue())
            stream.flush()

    @classmethod
    def load(
        cls: type[Self],
        path: ZipPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model as SB3 does. Loading any SB3 zip can run code, so load only files that you trust.

        :param kwargs: Settings that replace the saved ones, such as ``cost_limit``.
        """
        saved = read_model(path)
        cls._check_author(saved)
        settings = parameters_of(cls).keys() - {"policy", "_init_setup_model"}
        check_names("load()", kwargs, settings, also_allowed=saved.attributes)
        check_settings({"device": device})

        custom_objects = dict(custom_objects or {})
        cost_limit = kwargs.pop("cost_limit", custom_objects.pop("cost_limit", None))
        if "n_steps" in {**custom_objects, **kwargs}:
            kwargs["_default_n_steps"] = None
        if "stats_window_size" in kwargs:
            kwargs.update(_stats_window_size=kwargs.pop("stats_window_size"), ep_info_buffer=None)
        model = super().load(saved.open(), env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if cost_limit is not None:
            model.cost_limit = cost_limit
        return model

    @classmethod
    def _check_author(cls, saved: SavedModel) -> None:
        if saved.algorithm != (name := cls._algorithm_name()):
            raise ValueError(
                f"{saved.name} was saved by {saved.author}, not by {name}. Load it with its own class, or start "
                f"from its policy with {name}.from_pretrained(path, env, cost_limit=...)."
            )

    def get_parameters(self) -> Parameters:
        """The state dicts of the networks, optimizers and statistics, and the costs that they are for."""
        return {**super().get_parameters(), COSTS: describe_costs(self._kinds)}

    @all_or_nothing
    def set_parameters(
        self, load_path_or_dict: ZipPath | Parameters, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """
        Take the parameters of a model with the same costs in the same order, as SB3 does.

        If either model is unconstrained, the cost critic and the cost estimates start again.
        """
        if isinstance(load_path_or_dict, dict):
            parameters = clone(load_path_or_dict)  # An optimizer would share its moments with the other model's.
        else:
            saved = read_model(load_path_or_dict)
            if exact_match:
                self._check_author(saved)
            parameters = load_from_zip_file(saved.open(), load_data=False, device=device)[1]

        own = list(describe_costs(self._kinds))
        given = list(parameters.pop(COSTS, own))
        per_cost = [name for name in parameters if self._is_per_cost(name)]
        if per_cost and given != own:
            if given and own:
                raise ValueError(
                    f"The parameters are for the costs {given}, but this model has {own}. Give cost_limit the same "
                    "keys and kinds in the same order, or take only the policy with from_pretrained()."
                )
            self._setup_costs(self._kinds)
            parameters.update({name: getattr(self, name).state_dict() for name in per_cost})
        super().set_parameters(parameters, exact_match, device)

    def _is_per_cost(self, name: str) -> bool:
        return name in ("cost_critic", "cost_optimizer", "cost_predictor") or isinstance(
            vars(self).get(name), ArrayState
        )


def _prepare_path(path: Path) -> Path:
    """The file that SB3 would write. Its own function for this also empties that file."""
    path = path if path.suffix else Path(f"{path}.zip")
    if path.is_dir():
        warnings.warn(f"Path '{path}' is a folder. Will save instead to {path}_2", stacklevel=3)
        return _prepare_path(Path(f"{path}_2"))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
