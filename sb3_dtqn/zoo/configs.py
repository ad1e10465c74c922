"""Finding and reading the YAML files."""

import difflib
import json
import re
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import gymnasium as gym
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_dtqn.checks import check_count
from sb3_dtqn.files import atomic_write

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the files inside the package; a checkout holds them beside it.
PACKAGED = _PACKAGE / "hyperparams" if (_PACKAGE / "hyperparams").is_dir() else _PACKAGE.parent / "hyperparams"
DEFAULTS = {"dtqn": "dtqn", "dqn": "dqn/conv"}


def short_names() -> list[str]:
    return sorted(path.relative_to(PACKAGED).with_suffix("").as_posix() for path in PACKAGED.rglob("*.yml"))


def find_config(name: str) -> Path:
    """The user's file of that name or else the packaged one, such as ``paper/vit``."""
    if Path(name).is_file():
        return Path(name).resolve()
    short = name.removeprefix("hyperparams/").removesuffix(".yml")
    if short not in short_names():
        raise ValueError(f"There is no config file {name!r}. Give a path, or one of: {', '.join(short_names())}")
    return PACKAGED / f"{short}.yml"


def choose_config(algo: str | None, name: str | None) -> tuple[str, Path]:
    """The algorithm and config file to use. Either one gives the other, going by the packaged layout."""
    if name is None:
        algo = algo or "dtqn"
        if algo not in DEFAULTS:
            raise ValueError(f"No config is packaged for --algo {algo}: give one with --conf-file")
        name = DEFAULTS[algo]
    config = find_config(name)
    if algo is not None:
        return algo, config
    if config.parent.name in ("dqn", "paper"):
        return "dqn", config
    if "dtqn" in (config.stem, config.parent.name):
        return "dtqn", config
    raise ValueError(f"Say which algorithm {config} is for: --algo dqn or --algo dtqn")


class _Loader(yaml.SafeLoader):
    """Reads ``1e-4`` as a number, where YAML 1.1 sees a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_entry(config: Path, env_id: str) -> dict[str, Any]:
    """The hyperparameters for one environment, chosen as the zoo chooses them."""
    if env_id not in gym.registry:
        closest = difflib.get_close_matches(env_id, gym.registry, n=1)
        raise ValueError(f"There is no environment {env_id}. Try {closest[0] if closest else '--gym-packages'}")
    try:
        entries = yaml.load(config.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{config} isn't valid YAML: {error}") from error
    fallback = "atari" if ExperimentManager.is_atari(env_id) else "default"
    entry = entries.get(env_id, entries.get(fallback)) if isinstance(entries, dict) else None
    if not isinstance(entry, dict):
        raise ValueError(f"{config} has no settings for {env_id}: add an entry named {env_id} or {fallback}")
    return dict(entry)


def apply_flags(entry: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """The entry with ``--hyperparams``, ``--env-kwargs`` and ``-n`` folded in."""
    entry = {**entry, **(flags.get("hyperparams") or {})}
    if flags.get("env_kwargs"):
        entry["env_kwargs"] = {**entry.get("env_kwargs", {}), **flags["env_kwargs"]}
    if flags.get("n_timesteps", -1) != -1:
        check_count("-n", flags["n_timesteps"])
        entry["n_timesteps"] = flags["n_timesteps"]
    if missing := {"policy", "n_timesteps"} - entry.keys():
        raise ValueError(f"The config's entry for this environment lacks {' and '.join(sorted(missing))}")
    for name in ("n_envs", "frame_stack"):
        if entry.get(name) is not None:
            check_count(name, entry[name])
    _check_learning_rate(entry.get("learning_rate", 0))
    return entry


def _check_learning_rate(rate: object) -> None:
    """The zoo takes any prefix for ``lin_``, so that ``cos_1e-3`` would silently fall in a straight line."""
    with suppress(ValueError):
        value = float(rate[4:]) if isinstance(rate, str) and rate.startswith("lin_") else rate
        if isinstance(value, int | float) and 0 <= value < inf:
            return
    raise ValueError(f"learning_rate must be a number such as 1e-4, or lin_1e-4 to fall to zero, not {rate!r}")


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
