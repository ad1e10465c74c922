"""Finding a config, and its settings for one environment."""

import difflib
import json
import re
import warnings
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dtqn.compat import zoo
from sb3_dtqn.files import atomic_write
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.zoo.config_file import Located, lines_in, locate, read_config
from sb3_dtqn.zoo.spec import copied

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the files inside the package; a checkout holds them beside it.
PACKAGED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"
DEFAULTS = {"dtqn": "dtqn", "dqn": "dqn/conv"}
ALGORITHMS = ("dtqn", "dqn", "qrdqn", "ppo")
_GIVEN_BY_FLAGS = {"env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
_COUNTS = "n_timesteps n_envs frame_stack buffer_size batch_size learning_starts target_update_interval train_freq "
_COUNTS += "gradient_steps n_steps n_bins n_epochs"
_FRACTIONS = "learning_rate gamma tau exploration_fraction exploration_initial_eps exploration_final_eps"


def register() -> None:
    """Makes ``dtqn`` an algorithm of the zoo, in this process."""
    ALGOS["dtqn"] = DTQN
    HYPERPARAMS_SAMPLER["dtqn"] = HYPERPARAMS_SAMPLER["dqn"]
    HYPERPARAMS_CONVERTER["dtqn"] = HYPERPARAMS_CONVERTER["dqn"]


def split_module(env_id: str) -> tuple[str, list[str]]:
    """Gymnasium reads ``mine:Mine-v0`` as an id, and the module to import for it."""
    module, _, name = env_id.rpartition(":")
    return name, [module] if module else []


def is_atari(env_id: str) -> bool:
    return ExperimentManager.is_atari(env_id)


def setting_names(algo: str) -> set[str]:
    register()
    return {*zoo.OWN_KEYS.split(), *signature(ALGOS[algo]).parameters} - _GIVEN_BY_FLAGS


def packaged() -> dict[str, Path]:
    """The configs that go by a short name."""
    own = {path.relative_to(PACKAGED).with_suffix("").as_posix(): path for path in PACKAGED.rglob("*.yml")}
    return dict(sorted({**own, **{f"zoo/{algo}": zoo.CONFIGS / f"{algo}.yml" for algo in ALGORITHMS[1:]}}.items()))


def short_name(config: Path) -> str | None:
    return next((name for name, path in packaged().items() if path == config), None)


def find_config(name: str, folder: Path = Path()) -> Path:
    """The user's file of that name or else the packaged one, such as ``paper/vit``."""
    if (folder / name).is_file():
        return (folder / name).resolve()
    if (short := str(name).removeprefix("hyperparams/").removesuffix(".yml")) not in packaged():
        raise ValueError(f"There is no config file {name!r}. Give a path, or one of: {', '.join(packaged())}")
    return packaged()[short]


def choose_config(algo: str | None, name: str | None) -> tuple[str, Path]:
    """The algorithm and config file to use. Either one gives the other, going by the packaged layout."""
    if name is None:
        algo = algo or "dtqn"
        if algo not in DEFAULTS:
            raise ValueError(f"--algo {algo} has no default config: give one with --conf-file, such as zoo/{algo}")
        name = DEFAULTS[algo]
    config = find_config(name)
    if algo is not None:
        return algo, config
    try:
        lineage, fault = list(_lineage(config)), ""
    except ValueError as error:
        lineage, fault = [config], f". Also: {error}"
    for path in reversed(lineage):
        if path.parent == zoo.CONFIGS:
            return path.stem, config
        if path.parent.name in ("dqn", "paper"):
            return "dqn", config
        if "dtqn" in (path.stem, path.parent.name):
            return "dtqn", config
    raise ValueError(f"Say which algorithm {config} is for: --algo dqn or --algo dtqn{fault}")


def _lineage(config: Path) -> dict[Path, Located]:
    """The config, the one that it extends, and so on."""
    files = {config: read_config(config)}
    while "extends" in files[config]:
        parent, place = files[config]["extends"], locate(config, files[config], "extends")
        if parent is None:
            raise ValueError(f"{place}: extends is empty. Name a config, such as dtqn, or remove the line")
        try:
            config = find_config(str(parent), config.parent)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if config in files:
            raise ValueError(f"{place}: extends leads back to {config}, in a circle")
        files[config] = read_config(config)
    return files


def read_entry(config: Path, env_id: str) -> dict[str, Any]:
    """The settings for one environment."""
    return read_located_entry(config, env_id)[0]


def read_located_entry(config: Path, env_id: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings for one environment, and where each was written."""
    if env_id not in gym.registry:
        closest = difflib.get_close_matches(env_id, gym.registry, n=1)
        advice = f"You maybe meant {closest[0]}. Try {closest[0]}, or" if closest else "Try"
        raise ValueError(f"There is no environment {env_id}. {advice} --gym-packages with the module that adds it")
    names = [env_id, "atari" if is_atari(env_id) else "default"]
    settings: dict[str, Any] = {}
    places, found = {}, False
    for path, entries in reversed(_lineage(config).items()):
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
    """The zoo passes over what it doesn't look for, such as a misspelt id or a setting that lost its indent."""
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


def apply_flags(entry: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with ``--hyperparams``, ``--env-kwargs`` and ``-n`` folded in, and its values as they were meant."""
    entry = {**entry, **(flags.get("hyperparams") or {})}
    if flags.get("env_kwargs"):
        entry["env_kwargs"] = {**(entry.get("env_kwargs") or {}), **flags["env_kwargs"]}
    if flags.get("n_timesteps", -1) != -1:
        entry["n_timesteps"] = flags["n_timesteps"]
    entry = {key: _as_meant(key, value) for key, value in entry.items()}
    return {key: value for key, value in entry.items() if value is not None or key not in zoo.OWN_KEYS.split()}


def _as_meant(key: Any, value: Any) -> Any:
    """An entry's own setting. YAML leaves ``5,000`` and ``(4, "step")`` as text, and makes ``1e5`` a fraction."""
    if isinstance(value, str) and re.fullmatch(r"None|\(.*\)", value):
        with suppress(ValueError, SyntaxError):
            value = literal_eval(value)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, str) and key in _COUNTS.split() and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
        return int(value.replace(",", ""))
    if isinstance(value, str) and key in (*_COUNTS.split(), *_FRACTIONS.split()):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, float) and key in _COUNTS.split() and value.is_integer():
        return int(value)
    return value


def keeps_stored(name: str, stored: dict[str, Any], today: dict[str, Any], asked: dict[str, Any]) -> bool:
    """Whether a study of a packaged config, which may have improved since, carries on with the entry that it stored.

    It does unless the command asks for something else. ``asked`` is that entry under the command's overrides.
    """
    stored = apply_flags(stored, {})
    if plain(asked) != stored:
        return False
    if changed := sorted(key for key in {*stored, *today} if stored.get(key) != today.get(key)):
        warnings.warn(f"{name} carries on with the {', '.join(changed)} that the study began with", stacklevel=2)
    return True


def in_effect(entry: Mapping[str, Any], algo: str) -> dict[str, Any]:
    """The entry in a form that is equal for two ways of writing the same settings."""
    register()
    defaults = {name: each.default for name, each in signature(ALGOS[algo]).parameters.items()}
    entry = {key: value for key, value in apply_flags(entry, {}).items() if value != defaults.get(key, ...)}
    if policy := ALGOS[algo].policy_aliases.get(str(entry.get("policy"))):
        entry["policy"] = f"{policy.__module__}.{policy.__qualname__}"
    return entry


def plain(settings: Any) -> Any:
    """The settings as they come back from a file, so that they can be stored and compared."""
    try:
        return json.loads(json.dumps(settings))
    except TypeError as error:
        raise ValueError(f"Settings that get stored must be numbers, text, lists or dicts: {error}") from error


def write_config(path: Path, entries: dict[str, dict[str, Any]], comment: str = "") -> None:
    with atomic_write(path) as file:
        heading = "".join(f"# {line}\n" for line in comment.splitlines())
        file.write((heading + yaml.safe_dump(plain(entries), sort_keys=False, width=120)).encode())
