"""One config file: its entries, and the line of each key."""

import re
import runpy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml


class Located(dict):
    """A mapping that knows where each key was written."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines: dict[Any, int] = {}
        self.anchored: set[Any] = set()  # the keys whose value is there to be referred to, as in `rate: &rate 1e-3`


class _Loader(yaml.SafeLoader):
    """Reads ``1e-4`` as a number, where YAML 1.1 sees text, and doesn't let the last of two equal keys win."""

    path: Path

    def construct_located(self, node: yaml.MappingNode) -> Iterator[Located]:
        mapping, seen = Located(), dict[str, tuple[yaml.Node, yaml.Node]]()
        yield mapping
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<" and key.value in seen:
                self._twice(key, value, *seen[key.value])
            seen[str(key.value)] = key, value
        mapping.update(self.construct_mapping(node))  # which puts the merged keys before the node's own
        for key, value in node.value:
            mapping.lines[key.value] = key.start_mark.line + 1
            if value.start_mark.buffer[value.start_mark.pointer] == "&":
                mapping.anchored.add(key.value)

    def _twice(self, key: yaml.Node, value: yaml.Node, first_key: yaml.Node, first_value: yaml.Node) -> None:
        lines = f"lines {first_key.start_mark.line + 1} and {key.start_mark.line + 1}"
        message = f"{self.path}, {lines}: {key.value} is given twice. Remove one of them"
        if value.value != first_value.value:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_located)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_config(path: Path) -> Located:
    """A YAML file or, as in the zoo, a Python file that defines ``hyperparams``."""
    if path.suffix.lower() == ".py":
        entries = runpy.run_path(str(path)).get("hyperparams")
    else:
        try:
            loader = _Loader(path.read_bytes())
            loader.path = path
            entries = loader.get_single_data()
        except yaml.YAMLError as error:
            raise ValueError(f"{path} isn't valid YAML: {str(error).replace('<byte string>', path.name)}") from error
    return entries if isinstance(entries, Located) else Located(entries if isinstance(entries, dict) else {})


def locate(path: Path, mapping: Any, key: Any) -> str:
    line = getattr(mapping, "lines", {}).get(key)
    return f"{path}, line {line}" if line else str(path)
