"""Values as people type them, in a hyperparameter file or on the command line."""

import re
from contextlib import suppress
from typing import Any, BinaryIO

import yaml


class _Loader(yaml.FullLoader):
    """Reads ``1e-3`` as a number, as YAML 1.2 does, and refuses a key that would silently replace another."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen and key.value != "<<":
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("+-.0123456789")
)


def read_yaml(source: str | BinaryIO, name: str) -> Any:
    """
    :param source: Text, or a file opened as bytes.
    :param name: What to call it in an error.
    """
    try:
        return yaml.load(source, _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{name} is not valid YAML: {error}") from None


def unquote_numbers(value: Any) -> Any:
    """Turn text that spells a number into that number, at any depth of dicts and lists."""
    if isinstance(value, dict):
        return {key: unquote_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unquote_numbers(item) for item in value]
    if isinstance(value, str):
        for convert in (int, float):
            with suppress(ValueError):
                return convert(value.lower().replace(".inf", "inf"))
    return value
