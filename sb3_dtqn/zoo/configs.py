"""Finding and reading the YAML files."""

import re
from pathlib import Path
from typing import Any

import yaml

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


def algo_for(config: Path) -> str:
    """The algorithm that a config is for, going by the packaged layout."""
    if config.stem == "dtqn":
        return "dtqn"
    if config.parent.name in ("dqn", "paper"):
        return "dqn"
    raise ValueError(f"Say which algorithm {config} is for: --algo dqn or --algo dtqn")


class _Loader(yaml.SafeLoader):
    """Reads ``1e-4`` as a number, where YAML 1.1 sees a string."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_entry(config: Path, env_id: str, is_atari: bool) -> dict[str, Any]:
    """The hyperparameters for one environment, chosen as the zoo chooses them."""
    try:
        entries = yaml.load(config.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"{config} isn't valid YAML: {error}") from error
    fallback = "atari" if is_atari else "default"
    entry = entries.get(env_id, entries.get(fallback)) if isinstance(entries, dict) else None
    if not isinstance(entry, dict):
        raise ValueError(f"{config} has no settings for {env_id}: add an entry named {env_id} or {fallback}")
    return dict(entry)
