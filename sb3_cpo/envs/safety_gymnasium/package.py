"""
Safety-Gymnasium 1.0.0, imported so that it runs on current Python, NumPy, Gymnasium and MuJoCo.

The import is private: its modules are reached through ``sg`` and are not left in ``sys.modules``,
so the repairs below are seen by no other code.
"""

import dataclasses
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from gymnasium.error import DependencyNotInstalled

NAME = "safety_gymnasium"
VERSION = "1.0.0"
INSTALL = f"""This task needs MuJoCo and Safety-Gymnasium {VERSION}. Install them with:
    pip install "gymnasium[mujoco]" pyyaml xmltodict
    pip install --no-deps safety-gymnasium=={VERSION}"""

try:
    import mujoco
    import xmltodict  # noqa: F401
    import yaml
    from gymnasium.envs.mujoco.mujoco_rendering import OffScreenViewer

    installed_version = importlib.metadata.version(NAME)
except ImportError as error:
    raise DependencyNotInstalled(f"{error}. {INSTALL}") from error
if installed_version != VERSION:
    raise DependencyNotInstalled(f"Found Safety-Gymnasium {installed_version}. {INSTALL}")


def _dataclass_with_arrays(cls: type, dataclass: Callable[[type], type] = dataclasses.dataclass) -> type:
    """``dataclass`` that accepts arrays as defaults, as it did before Python 3.11."""
    for name, default in list(vars(cls).items()):
        if isinstance(default, np.ndarray):
            setattr(cls, name, dataclasses.field(default_factory=default.copy))
    return dataclass(cls)


def _pop_modules() -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == NAME}


def _import_package() -> Any:
    """Import the simulators, but not the package's ``__init__``, which needs modules that Gymnasium 1.0 removed."""
    public_modules = _pop_modules()
    try:
        spec = importlib.util.find_spec(NAME)
        assert spec is not None
        package = sys.modules[NAME] = importlib.util.module_from_spec(spec)
        # This loads the other libraries that the objects need, so none of them sees the patched decorator.
        importlib.import_module(f"{NAME}.bases.base_object")
        with patch("dataclasses.dataclass", _dataclass_with_arrays):
            for objects in ("geoms", "free_geoms", "mocaps"):
                importlib.import_module(f"{NAME}.assets.{objects}")
        importlib.import_module(f"{NAME}.builder")
        for path in Path(package.__path__[0], "tasks", "safe_velocity").glob("safety_*.py"):
            importlib.import_module(f"{NAME}.tasks.safe_velocity.{path.stem}")
        return package
    finally:
        _pop_modules()
        sys.modules.update(public_modules)


sg = _import_package()


def with_globals(function: Any, **replacements: Any) -> Any:
    """
    Return a function that runs the same code, with some of the global names that it uses bound to other objects.

    :param function: One of the package's functions. It is left as it is.
    :param replacements: The objects, by the name that they replace.
    """
    return FunctionType(function.__code__, function.__globals__ | replacements, argdefs=function.__defaults__)


def load_assets(textured: bool) -> dict[str, Any]:
    """
    Read the package's catalogue of textures, materials and meshes.

    A texture that is left out becomes one grey pixel, so that the compiled model keeps all its ids.
    The release lacks the image files of the Race tasks, so those are always left out.

    :param textured: Whether to keep the textures.
    """
    root = Path(sg.world.BASE_DIR)
    assets = yaml.safe_load((root / "configs" / "assets.yaml").read_text(encoding="utf-8"))
    for name, texture in assets["textures"].items():
        files = [root / "assets" / "textures" / value for key, value in texture.items() if key.startswith("@file")]
        if not (textured and all(file.exists() for file in files)):
            pixel = {"@builtin": "flat", "@width": 1, "@height": 1}
            assets["textures"][name] = {"@name": name, "@type": texture["@type"], **pixel}
    return assets


def world_builder(get_assets: Callable[[], dict[str, Any]]) -> Any:
    """
    Return the package's ``World.build``, made to use another catalogue of assets.

    :param get_assets: Called at each build for the catalogue.
    """
    return with_globals(sg.world.World.build, yaml=SimpleNamespace(load=lambda *_, **__: get_assets(), FullLoader=None))


def _init_joint_sensors(agent: Any, original: Any = sg.bases.base_agent.BaseAgent._init_jnt_sensors) -> None:
    """The package looks joints up by an array of one index, where MuJoCo now wants an integer."""
    model = agent.engine.model
    lenient = SimpleNamespace(nsensor=model.nsensor, sensor=model.sensor, jnt=lambda index: model.jnt(index.item()))
    original(SimpleNamespace(engine=SimpleNamespace(model=lenient), sensor_info=agent.sensor_info))


def _offscreen_viewer(model: mujoco.MjModel, data: mujoco.MjData) -> OffScreenViewer:
    """Gymnasium's viewer no longer reads its size from the model."""
    return OffScreenViewer(model, data, model.vis.global_.offwidth, model.vis.global_.offheight)


def _repair_package() -> None:
    agent = sg.bases.base_agent.BaseAgent
    agent._init_jnt_sensors = _init_joint_sensors
    # Gymnasium warns of an overflow when it checks the package's float32 bounds against float64's range.
    agent._build_action_space = np.errstate(over="ignore")(agent._build_action_space)
    # NumPy no longer converts an array of one number with float().
    agent.obs_sensor = with_globals(agent.obs_sensor, float=np.ndarray.item)
    sg.bases.underlying.OffScreenViewer = _offscreen_viewer
    sg.world.World.build = world_builder(lambda: load_assets(textured=True))


_repair_package()
