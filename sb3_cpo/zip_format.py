"""
What a model's zip holds, and how to read those of earlier releases.

It is SB3's zip with one more member, which gives the format's version and the algorithm. After any change to what
a model saves, append a function to ``MIGRATIONS`` and add a fixture with ``tests/data/saved_model.py``.
"""

import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch as th
from stable_baselines3.common.save_util import open_path

ZipPath: TypeAlias = str | os.PathLike | io.BufferedIOBase
#: The state dicts of ``get_parameters``, by name.
Parameters: TypeAlias = dict[str, Any]

#: The member that describes the zip.
HEADER = "sb3_cpo.json"
#: The entry of the parameters that says which costs their columns stand for.
COSTS = "costs"


def describe_costs(kinds: Mapping[str, str]) -> dict[str, th.Tensor]:
    """Each cost's kind, key and column, in the form of a state dict."""
    return {f"{kind} {key}": th.tensor(float(column)) for column, (key, kind) in enumerate(kinds.items())}


def _from_format_0(algorithm: str, attributes: dict[str, Any], parameters: Parameters) -> None:
    """Name the costs, add an unused cost predictor, and take the observation's features as uncorrelated so far."""
    parameters[COSTS] = describe_costs(attributes["_kinds"])
    parameters["cost_predictor"] = {}
    scaler = parameters["observation_scaler"]
    scaler["covariance"] = th.diag(scaler["var"] if len(scaler["var"]) <= 512 else scaler["var"][:0])


def _from_format_1(algorithm: str, attributes: dict[str, Any], parameters: Parameters) -> None:
    """Format 2 marks a critic with ReLU units. One without the mark has the actor's, as all had before."""


def _from_format_2(algorithm: str, attributes: dict[str, Any], parameters: Parameters) -> None:
    """Format 3 has an average that format 4 drops again."""


def _from_format_3(algorithm: str, attributes: dict[str, Any], parameters: Parameters) -> None:
    """Drop CPO's average of the gradient's length, which no step uses."""
    parameters.pop("gradient_size", None)


def _from_format_4(algorithm: str, attributes: dict[str, Any], parameters: Parameters) -> None:
    """CPO has had no setbacks so far."""
    if "cost_tracker" in parameters:
        level = parameters["cost_tracker"]["level"]
        parameters["setbacks"] = {"doubts": 0 * level, "streak": 0 * level, "last": level, "lowest": level}


#: Entry ``n`` turns format ``n`` into format ``n + 1``, in place. It is given the algorithm's name, the attributes as
#: JSON and the parameters. An attribute that a zip lacks gets the constructor's default without a migration.
MIGRATIONS: list[Callable[[str, dict[str, Any], Parameters], None]] = [
    _from_format_0,
    _from_format_1,
    _from_format_2,
    _from_format_3,
    _from_format_4,
]
FORMAT_VERSION = len(MIGRATIONS)


@dataclass(frozen=True)
class SavedModel:
    """
    A whole zip of any SB3 model. Reading one runs none of its code.

    :param name: What to call it in messages.
    :param algorithm: The algorithm of this package that wrote it, or ``None`` for any other.
    :param attributes: The model's attributes, as JSON.
    :param members: The zip's files, in the present format.
    """

    name: str
    algorithm: str | None
    attributes: dict[str, Any]
    members: dict[str, bytes]

    @property
    def author(self) -> str:
        """The algorithm, for messages. SB3's own zips do not name theirs."""
        marks = {"cg_max_steps": "TRPO", "clip_range": "PPO"}
        guesses = (name for attribute, name in marks.items() if attribute in self.attributes)
        return self.algorithm or next(guesses, "another algorithm")

    def open(self) -> io.BytesIO:
        """The zip, for SB3 to load."""
        return _pack(self.members)


def add_header(file: io.BytesIO, algorithm: str) -> None:
    """Mark a zip that SB3 has just written."""
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr(HEADER, json.dumps({"format_version": FORMAT_VERSION, "algorithm": algorithm}))


def read_model(path: ZipPath) -> SavedModel:
    """
    Read and check a zip, by SB3's rules for paths, and bring one of an earlier release up to date.

    :raises ValueError: If it is damaged, from a later release, or not a model.
    """
    name, contents = _read_bytes(path)
    members = _unpack(name, contents)
    attributes = json.loads(members["data"])
    if HEADER in members:
        header = json.loads(members[HEADER])
    elif "cost_critic.pth" in members:
        header = {"format_version": 0, "algorithm": "CPO"}
    else:
        return SavedModel(name, None, attributes, members)
    version = header["format_version"]
    if version not in range(FORMAT_VERSION + 1):
        raise ValueError(
            f"{name} has format version {version!r}, but this release of sb3_cpo reads versions up to "
            f"{FORMAT_VERSION}. It was saved by a newer release: upgrade sb3_cpo to load it."
        )
    if version < FORMAT_VERSION:
        members = _migrate(members, attributes, header["algorithm"], version)
    return SavedModel(name, header["algorithm"], attributes, members)


def _read_bytes(path: ZipPath) -> tuple[str, bytes]:
    if isinstance(path, str | os.PathLike):
        with open_path(os.fspath(path), "r", suffix="zip") as file:
            return file.name, file.read()
    stream = open_path(path, "r")
    stream.seek(0)
    return str(getattr(stream, "name", "The file")), stream.read()


def _unpack(name: str, contents: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(contents)) as archive:
            members = {member: archive.read(member) for member in archive.namelist()}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        members = {}
    if {"data", "policy.pth"} <= members.keys():
        return members
    # Each ``.pth`` member is a zip too, so a truncated model can open as one of them. Its first header gives it away.
    if not contents or contents[30:34] == b"data":
        raise ValueError(f"{name} is truncated or damaged ({len(contents)} bytes). Copy it again, or use another save.")
    found = f"it holds {list(members)[:5]}" if members else "it is not a readable zip"
    raise ValueError(f"{name} is not a model written by save(): {found}.")


def _migrate(members: dict[str, bytes], attributes: dict[str, Any], algorithm: str, version: int) -> dict[str, bytes]:
    files = [name for name in members if name.endswith(".pth")]
    parameters = {name[:-4]: th.load(io.BytesIO(members[name]), "cpu", weights_only=True) for name in files}
    for migration in MIGRATIONS[version:]:
        migration(algorithm, attributes, parameters)
    migrated = {name: contents for name, contents in members.items() if name not in files}
    migrated["data"] = json.dumps(attributes).encode()
    for name, state in parameters.items():
        th.save(state, file := io.BytesIO())
        migrated[f"{name}.pth"] = file.getvalue()
    return migrated


def _pack(members: dict[str, bytes]) -> io.BytesIO:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file
