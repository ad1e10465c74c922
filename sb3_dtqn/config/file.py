"""One config file: its entries, and the line of each key."""

import re
import runpy
from ast import literal_eval
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml


class Located(dict):
    """A mapping that knows where each key was written."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines: dict[Any, int] = {}
        self.repeats: dict[int, tuple[str, bool]] = {}  # in the whole file, by line: what, and whether values differ
        self.anchored: set[Any] = set()  # the keys whose value is there to be referred to, as in `rate: &rate 1e-3`


class _Loader(yaml.SafeLoader):
    """Reads ``1e-4``, ``None`` and ``(0, 10)``, which are text to YAML 1.1, and notes a key that is given twice."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.repeats: dict[int, tuple[str, bool]] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), dict[str, tuple[int, yaml.Node]]()
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in seen and name != "<<":
                what = f"lines {seen[name][0]} and {line}: {name} is given twice. Remove one of them"
                self.repeats[line] = what, yaml.serialize(value) != yaml.serialize(seen[name][1])
            seen[name] = line, value
        return node

    def construct_located(self, node: yaml.MappingNode) -> Iterator[Located]:
        mapping = Located()
        mapping.repeats = self.repeats
        yield mapping
        mapping.update(self.construct_mapping(node))  # which puts the merged keys before the node's own
        for key, value in node.value:
            mapping.lines[key.value] = key.start_mark.line + 1
            if value.start_mark.buffer[value.start_mark.pointer] == "&":
                mapping.anchored.add(key.value)


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_located)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), "N")
_NUMBER = r"\s*-?(0|[1-9]\d*)(\.\d*)?([eE][-+]?\d+)?\s*"
_Loader.add_implicit_resolver("!tuple", re.compile(rf"\(({_NUMBER},)+({_NUMBER}|\s*)\)$"), "(")
_Loader.add_constructor("!tuple", lambda _, node: literal_eval(node.value))


def read_config(path: Path) -> Located:
    """A YAML file or, as in the zoo, a Python file that defines ``hyperparams``."""
    if path.suffix.lower() == ".py":
        entries = runpy.run_path(str(path)).get("hyperparams")
    else:
        try:
            entries = yaml.load(path.read_bytes(), _Loader)
        except yaml.YAMLError as error:
            raise ValueError(f"{path} isn't valid YAML: {str(error).replace('<byte string>', path.name)}") from error
    return entries if isinstance(entries, Located) else Located(entries if isinstance(entries, dict) else {})


def read_value(key: str, text: str) -> Any:
    """As it would be read after ``key:`` in a file."""
    try:
        return yaml.load(text.encode(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"The value of {key}, {text}, isn't valid YAML: {getattr(error, 'problem', '')}") from error


def lines_in(value: Any) -> set[int]:
    """Of all the keys within it, wherever they were merged in from."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return set(getattr(value, "lines", {}).values()).union(*map(lines_in, items))


def locate(path: Path, mapping: Any, key: Any) -> str:
    line = getattr(mapping, "lines", {}).get(key)
    return f"{path}, line {line}" if line else str(path)
