"""Finding a config by its name, and the algorithm that it is for."""

from pathlib import Path

from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

from sb3_dtqn.config.file import Located, locate, read_config
from sb3_dtqn.files import PACKAGED
from sb3_dtqn.learning.dtqn import DTQN
from sb3_dtqn.migrations.configs import RETIRED_CONFIGS
from sb3_dtqn.sb3 import zoo

DEFAULTS = {"dtqn": "dtqn", "dqn": "dqn/conv"}
ALGORITHMS = ("dtqn", "dqn", "qrdqn", "ppo")


def register() -> None:
    """Makes ``dtqn`` an algorithm of the zoo, in this process."""
    ALGOS["dtqn"] = DTQN
    HYPERPARAMS_SAMPLER["dtqn"] = HYPERPARAMS_SAMPLER["dqn"]
    HYPERPARAMS_CONVERTER["dtqn"] = HYPERPARAMS_CONVERTER["dqn"]


def packaged() -> dict[str, Path]:
    """The configs that go by a short name."""
    own = {path.relative_to(PACKAGED).with_suffix("").as_posix(): path for path in PACKAGED.rglob("*.yml")}
    return dict(sorted({**own, **{f"zoo/{algo}": zoo.CONFIGS / f"{algo}.yml" for algo in ALGORITHMS[1:]}}.items()))


def short_name(config: Path) -> str | None:
    return next((name for name, path in (packaged() | RETIRED_CONFIGS).items() if path == config), None)


def full_path(path: Path) -> Path:
    """The absolute path. A symlink is followed unless its target has another suffix, as in a model hub's cache."""
    target = path.resolve()
    return target if target.suffix == path.suffix else path.parent.resolve() / path.name


def find_config(name: str, folder: Path = Path()) -> Path:
    """The user's file of that name or else the packaged one, such as ``paper/vit``."""
    if (folder / name).is_file():
        return full_path(folder / name)
    known = packaged() | RETIRED_CONFIGS
    if (short := str(name).removeprefix("hyperparams/").removesuffix(".yml")) not in known:
        raise ValueError(f"There is no config file {name!r}. Give a path, or one of: {', '.join(packaged())}")
    return known[short]


def choose_config(algo: str | None, name: str | None) -> tuple[str, Path]:
    """The algorithm and config file to use. If only one is given, the packaged configs' layout implies the other."""
    if name is None:
        algo = algo or "dtqn"
        if algo not in DEFAULTS:
            raise ValueError(f"--algo {algo} has no default config: give one with --conf-file, such as zoo/{algo}")
        name = DEFAULTS[algo]
    config = find_config(name)
    if algo is not None:
        return algo, config
    try:
        files, fault = lineage(config), ""
    except ValueError as error:
        files, fault = {config: Located()}, f". Also: {error}"
    for path, entries in reversed(files.items()):
        if entries.algo:
            return entries.algo, config
        if path.parent == zoo.CONFIGS:
            return path.stem, config
        if path in RETIRED_CONFIGS.values():
            return "dtqn", config
        if path.parent.name in ("dqn", "paper"):
            return "dqn", config
        if "dtqn" in (path.stem, path.parent.name):
            return "dtqn", config
    raise ValueError(f"Say which algorithm {config} is for: --algo dqn or --algo dtqn{fault}")


def lineage(config: Path) -> dict[Path, Located]:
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
