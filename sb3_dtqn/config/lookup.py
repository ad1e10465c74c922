"""Finds one environment's settings in a config file and the files that it extends, and where each was written."""

import difflib
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dtqn.config.entry import setting_names
from sb3_dtqn.config.file import Located, lines_in, locate
from sb3_dtqn.config.packaged import ALGORITHMS, lineage, short_name
from sb3_dtqn.typed import copied

NO_ID = "function/"  # prefixes the name of an environment that was passed from Python and has no id


def split_module(env_id: str) -> tuple[str, list[str]]:
    """Splits ``mine:Mine-v0`` into the id and the modules to import for it, following Gymnasium's syntax."""
    module, _, name = env_id.rpartition(":")
    return name, [module] if module else []


def is_atari(env_id: str) -> bool:
    return env_id in gym.registry and ExperimentManager.is_atari(env_id)


def shows_ram(env_id: str, entry: dict[str, Any]) -> bool:
    """Whether it is an Atari game whose observation is the console's RAM rather than its screen."""
    arguments = entry.get("env_kwargs")
    if not is_atari(env_id):
        return False
    return {**gym.spec(env_id).kwargs, **(arguments if isinstance(arguments, dict) else {})}.get("obs_type") == "ram"


def read_entry(config: Path, env_id: str, ram: bool = False) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings for one environment, and where each was written.

    :param ram: whether the game's observation is its RAM, which is treated like any other vector
    """
    if env_id not in gym.registry and not env_id.startswith(NO_ID):
        skip_at_random = {
            name for name, spec in gym.registry.items() if isinstance(spec.kwargs.get("frameskip"), tuple)
        }
        usable, as_game = gym.registry.keys() - skip_at_random, f"{env_id.title()}NoFrameskip-v4"
        closest = difflib.get_close_matches(as_game, usable, 1, 0.95) or difflib.get_close_matches(env_id, usable, 1)
        advice = f"You maybe meant {closest[0]}. Try {closest[0]}, or" if closest else "Try"
        raise ValueError(f"There is no environment {env_id}. {advice} --gym-packages with the module that adds it")
    settings: dict[str, Any] = {}
    places, found = {}, False
    for path, entries in reversed(lineage(config).items()):
        names = [env_id, "atari" if is_atari(env_id) else "default"]
        if ram:  # the packaged recipes for Atari all read the screen
            names = [env_id, "default"] if short_name(path) else [*names, "default"]
        _check_top_level(path, entries, names)
        name = next((name for name in names if name in entries), None)
        if name is None:
            if found and entries.keys() - {"extends"} and (path == config or not short_name(path)):
                warnings.warn(
                    f"{path} changes nothing for {env_id}: it has no entry {' or '.join(names)}", stacklevel=2
                )
            continue
        if not isinstance(entry := entries[name], dict):
            raise ValueError(
                f"{locate(path, entries, name)}: {name} needs settings beneath it, written as `gamma: 0.9`"
            )
        for line in sorted(entries.repeats.keys() & {entries.lines.get(name, 0), *lines_in(entry)}):
            what, differs = entries.repeats[line]
            if differs:
                raise ValueError(f"{path}, {what}")
            warnings.warn(f"{path}, {what}", stacklevel=2)
        settings, found = _merged(settings, copied(entry)), True
        places.update({key: locate(path, entry, key) for key in entry})
    if not found:
        raise ValueError(f"{config} has no settings for {env_id}: add an entry named {' or '.join(names)}")
    return settings, places


def _check_top_level(path: Path, entries: Located, names: list[str]) -> None:
    """Reports top-level keys that the zoo would silently ignore, such as a misspelt id or an unindented setting."""
    settings = set().union(*map(setting_names, ALGORITHMS))
    for key, value in entries.items():
        place, text = locate(path, entries, key), str(key).strip().lower()
        if key in (*names, "extends") or key in gym.registry or key in entries.anchored:
            continue
        if key in settings:
            raise ValueError(f"{place}: {key} stands outside every entry. Indent it under the one that it belongs to")
        if names[0] not in entries and (meant := [name for name in names if name.lower() == text]):
            raise ValueError(f"{place}: the entry {key} would be passed over. Did you mean {meant[0]}?")
        if names[0] not in entries and difflib.get_close_matches(text, [names[0].lower()], cutoff=0.9):
            warnings.warn(f"{place}: the entry {key} names no environment. Did you mean {names[0]}?", stacklevel=2)
        elif not isinstance(value, dict):
            warnings.warn(f"{place}: {key} stands outside every entry, and has no effect", stacklevel=2)


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in own if isinstance(own[key], dict) and isinstance(base.get(key), dict)}
    return {**base, **{key: _merged(base[key], value) if key in both else value for key, value in own.items()}}
