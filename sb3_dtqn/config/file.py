"""Reads a config file's entries and the line of each key, and writes YAML that reads back unchanged."""

import re
import runpy
from ast import literal_eval
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_RUN_TAG = f"{_TAG}python/object/apply:collections.OrderedDict"  # the zoo saves a run's settings with this tag
_DECIMAL = r"[-+]?\d[\d_]*"
_NUMBER = r"\s*[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*"
# Spellings that YAML 1.1 would read as strings. Each has a tag, a pattern and its possible first characters.
_SPELLINGS = (
    (f"{_TAG}int", _DECIMAL, "-+0123456789"),
    (f"{_TAG}float", r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", "-+.0123456789"),
    (f"{_TAG}null", "None", "N"),
    ("!tuple", rf"\(({_NUMBER},)+({_NUMBER}|\s*)\)", "("),
)


class Located(dict):
    """A mapping that knows where each key was written."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.lines: dict[Any, int] = {}
        # The duplicate keys of the whole file, by line: a message, and whether the two values differ.
        self.repeats: dict[int, tuple[str, bool]] = {}
        self.anchored: set[Any] = set()  # the keys whose value defines a YAML anchor, as in `rate: &rate 1e-3`
        self.algo: str | None = None  # set only if the file is a run's own config.yml


class _RunRecord(Located):
    """A run's ``config.yml`` or ``args.yml``."""


class _Loader(yaml.SafeLoader):
    """Parses ``1e-4``, ``None`` and ``(0, 10)``, which YAML 1.1 reads as strings, and records duplicate keys."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.repeats: dict[int, tuple[str, bool]] = {}

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), dict[tuple[str, str], tuple[int, yaml.Node]]()
        for key, value in node.value:
            name, line = (key.tag, str(key.value)), key.start_mark.line + 1
            if name in seen and key.value != "<<":
                what = f"lines {seen[name][0]} and {line}: {key.value} is given twice. Remove one of them"
                self.repeats[line] = what, yaml.serialize(value) != yaml.serialize(seen[name][1])
            seen[name] = line, value
        return node

    def construct_located(self, node: yaml.MappingNode) -> Iterator[Located]:
        mapping = Located()
        mapping.repeats = self.repeats
        yield mapping
        mapping.update(self.construct_mapping(node))  # this also puts merged (<<) keys before the node's own
        for key, value in node.value:
            mapping.lines[self.construct_object(key)] = key.start_mark.line + 1
            if value.start_mark.buffer[value.start_mark.pointer] == "&":
                mapping.anchored.add(self.construct_object(key))

    def construct_run_record(self, node: yaml.SequenceNode) -> _RunRecord:
        record = _RunRecord(*self.construct_sequence(node, deep=True))
        record.lines = {pair.value[0].value: pair.start_mark.line + 1 for pair in node.value[0].value}
        return record

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """Reads ``0100`` as 100 and keeps ``1:30`` as a string. YAML 1.1 would read them as 64 and 90."""
        if ":" in node.value:
            return node.value
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        if re.fullmatch(_DECIMAL, node.value):
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)

    def construct_python(self, suffix: str, node: Any) -> Any:
        """Accepts only Python tuples and names. It builds no object and imports nothing, so reading runs no code."""
        kind, _, name = suffix.partition(":")
        if kind == "tuple":
            return tuple(self.construct_sequence(node, deep=True))
        if kind == "name":
            return yaml.FullLoader("").find_python_name(name, node.start_mark)
        problem = f"!!python/{suffix} would run code. Write a plain value, or use a .py config"
        raise yaml.constructor.ConstructorError(problem=problem, problem_mark=node.start_mark)


class _Dumper(yaml.Dumper):
    """Quotes any text that YAML 1.1 or ``_Loader`` would take for something else."""


_Loader.add_constructor(f"{_TAG}map", _Loader.construct_located)
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_number)
_Loader.add_constructor(f"{_TAG}float", _Loader.construct_number)
_Loader.add_constructor(_RUN_TAG, _Loader.construct_run_record)
_Loader.add_constructor("!tuple", lambda _, node: literal_eval(node.value))
_Loader.add_multi_constructor(f"{_TAG}python/", _Loader.construct_python)
for _tag, _pattern, _first in _SPELLINGS:
    yaml.add_implicit_resolver(_tag, re.compile(f"{_pattern}$"), _first, _Loader, _Dumper)


def to_yaml(settings: Any) -> str:
    """Dumps the settings with their keys in order, since the order may matter to an environment."""
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, width=120)


def read_config(path: Path) -> Located:
    """A YAML file, a run's own ``config.yml`` or, as in the zoo, a Python file that defines ``hyperparams``."""
    entries = runpy.run_path(str(path)).get("hyperparams") if path.suffix.lower() == ".py" else _read_yaml(path)
    if isinstance(entries, _RunRecord):
        return _config_of_run(entries, path.with_name("args.yml"))
    return entries if isinstance(entries, Located) else Located(entries if isinstance(entries, dict) else {})


def _read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, ValueError, TypeError, IndexError) as error:  # a truncated file can raise any of these
        raise ValueError(f"{path} isn't valid YAML: {str(error).replace('<byte string>', path.name)}") from error


def _config_of_run(entry: Located, args_file: Path) -> Located:
    """Turns a run's saved settings into a config for any environment.

    The zoo saves overrides of ``env_kwargs`` and ``n_timesteps`` in ``args.yml``, so they are merged in from there.
    """
    flags = _read_yaml(args_file) if args_file.is_file() else None
    config = Located({"atari": entry, "default": entry})
    if isinstance(flags, dict):
        config.algo = flags.get("algo")
        if flags.get("env_kwargs"):
            entry["env_kwargs"] = {**(entry.get("env_kwargs") or {}), **flags["env_kwargs"]}
        if flags.get("n_timesteps", -1) > 0:
            entry["n_timesteps"] = flags["n_timesteps"]
    return config


def read_value(key: str, text: str) -> Any:
    """Parses ``text`` as if it followed ``key:`` in a config file."""
    try:
        return yaml.load(text.encode(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"The value of {key}, {text}, isn't valid YAML: {getattr(error, 'problem', '')}") from error


def lines_in(value: Any) -> set[int]:
    """The line numbers of all keys nested in ``value``, including keys that were merged in from elsewhere."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return set(getattr(value, "lines", {}).values()).union(*map(lines_in, items))


def locate(path: Path, mapping: Any, key: Any) -> str:
    line = getattr(mapping, "lines", {}).get(key)
    return f"{path}, line {line}" if line else str(path)
