"""Compares the settings that a study has stored with those that a command asks for, and writes config files."""

import json
import warnings
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS

from sb3_dtqn.config.entry import as_meant
from sb3_dtqn.config.file import to_yaml
from sb3_dtqn.config.packaged import PACKAGED, register
from sb3_dtqn.config.values import plain
from sb3_dtqn.files import atomic_write
from sb3_dtqn.migrations.configs import EARLIER_DEFAULTS
from sb3_dtqn.migrations.sprites import with_first_finder


def keeps_stored(name: str, stored: dict[str, Any], today: dict[str, Any], asked: dict[str, Any]) -> bool:
    """Whether a study should continue with its stored entry, though its packaged config may have changed since.

    It should unless the command's overrides change that entry. ``asked`` is the stored entry with those overrides
    applied, and ``today`` is the entry from the installed config.
    """
    stored = as_meant(stored)
    if stored not in _ways_stored(asked):
        return False
    _say_kept(name, stored, today)
    return True


def as_inherited(
    name: str, stored: dict[str, Any], today: dict[str, Any], places: Mapping[str, str], algo: str
) -> dict[str, Any]:
    """Chooses between the stored entry of a user's config and the entry that the config gives ``today``.

    The stored entry is kept if the two differ only in defaults that are inherited from a packaged config.
    """
    inherited = {key for key, place in places.items() if place.startswith(str(PACKAGED))}
    entries = [today] + [today | {key: old[key] for key in inherited & old.keys()} for old in EARLIER_DEFAULTS.values()]
    earlier = [in_effect(way, algo) for entry in entries for way in _ways_stored(entry)]
    if in_effect(stored, algo) in earlier and in_effect(stored, algo) != in_effect(today, algo):
        _say_kept(name, stored, today)
        return stored
    return today


def _ways_stored(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The forms in which a study may have stored this entry.

    Format 1 stored tuples as lists and keys as strings, and reading it may pin the sprite finder to version 1.
    """
    flattened = json.loads(json.dumps(plain(entry), skipkeys=True))
    return [plain(entry), flattened, with_first_finder(flattened)]


def _say_kept(name: str, stored: dict[str, Any], today: dict[str, Any]) -> None:
    if changed := sorted(key for key in {*stored, *today} if stored.get(key) != today.get(key)):
        warnings.warn(f"{name} carries on with the {', '.join(changed)} that the study began with", stacklevel=2)


def in_effect(entry: Mapping[str, Any], algo: str) -> dict[str, Any]:
    """Normalises an entry, so that two ways of writing the same settings compare equal."""
    register()
    defaults = {name: each.default for name, each in signature(ALGOS[algo]).parameters.items()}
    entry = {key: value for key, value in as_meant(entry).items() if value != defaults.get(key, ...)}
    if policy := ALGOS[algo].policy_aliases.get(str(entry.get("policy"))):
        entry["policy"] = f"{policy.__module__}.{policy.__qualname__}"
    return entry


def write_config(path: Path, entries: dict[str, dict[str, Any]], comment: str = "") -> None:
    with atomic_write(path) as file:
        heading = "".join(f"# {line}\n" for line in comment.splitlines())
        file.write((heading + to_yaml(plain(entries))).encode())
