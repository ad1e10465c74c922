"""A study's folder: its settings, and a subfolder for each run of configs x games x seeds."""

import importlib
import json
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from sb3_dtqn.checks import check_count, check_format, check_fraction
from sb3_dtqn.files import PARTIAL_SUFFIX, atomic_write
from sb3_dtqn.zoo.budget import check_budget
from sb3_dtqn.zoo.checking import checked
from sb3_dtqn.zoo.configs import (
    apply_flags,
    choose_config,
    find_config,
    keeps_stored,
    packaged,
    plain,
    read_located_entry,
    short_name,
)
from sb3_dtqn.zoo.spec import RunSpec

FORMAT = 1
SETTINGS_FILE = "study.json"


@dataclass(frozen=True)
class Grid:
    """All that decides a study's results. How many cores or machines run it is no part of this."""

    configs: dict[str, dict[str, Any]]  # by name: its "algo", and its "entries" by environment
    envs: list[str]
    seeds: list[int]
    gym_packages: list[str]
    vec_env: str
    eval_freq: int
    eval_episodes: int
    held_episodes: int
    epsilon: float
    max_steps: int
    minutes: float | None = None  # for each run, in place of its entry's n_timesteps
    clock: str = "wall"

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "Grid":
        for package in flags["gym_packages"]:
            importlib.import_module(package)
        for name, minimum in dict(eval_episodes=1, held_episodes=0, max_steps=1).items():
            check_count(f"--{name.replace('_', '-')}", flags[name], minimum)
        check_fraction("--epsilon", flags["epsilon"])
        for seed in flags["seeds"]:
            check_count("each of --seeds", seed, minimum=0)

        flags = {"minutes": None, "clock": None, **flags}
        check_budget(flags["n_timesteps"], flags["minutes"], flags["clock"], flags["vec_env"])
        flags["clock"] = flags["clock"] or "wall"

        names, places = [], {}
        configs: dict[str, Any] = {}
        for given in flags["conf_file"] or [str(choose_config(flags["algo"], None)[1])]:
            short = short_name(find_config(given))
            algo, path = choose_config(None if short else flags["algo"], given)
            names.append(name := short or path.stem)
            configs[name] = {"algo": algo, "entries": {}}
            for env in flags["env"]:
                entry, places[name, env] = read_located_entry(path, env)
                places[name, env].update(dict.fromkeys(flags["hyperparams"] or {}, "Among the overrides"))
                configs[name]["entries"][env] = apply_flags(entry, flags)
        if flags["algo"] and all(config["algo"] != flags["algo"] for config in configs.values()):
            raise ValueError(f"None of {', '.join(configs)} is a config for --algo {flags['algo']}: leave --algo out")
        for flag, values in {"--conf-file": names, "--env": flags["env"], "--seeds": flags["seeds"]}.items():
            if len({_slug(value).lower() for value in values}) < len(values):
                raise ValueError(f"{flag} names one thing twice, or two files alike: {' '.join(map(str, values))}")
        others = {name: flags[name] for name in cls.__annotations__ if name not in ("configs", "envs")}
        grid, root = cls(plain(configs), flags["env"], **others), Path(flags["out"]).resolve()
        stored = cls.read(root) if (root / SETTINGS_FILE).exists() else None
        if stored and any(job.run for job in stored.jobs(root)):
            return grid._as_begun(stored, flags)
        for name, env in places:
            checked(grid.spec(Job(root, name, env, grid.seeds[0]), device="cpu"), places[name, env])
        return grid

    def _as_begun(self, stored: "Grid", flags: dict[str, Any]) -> "Grid":
        """A packaged config may have improved since a study began. The study carries on with what it stored."""
        configs = dict(self.configs)
        for name in configs.keys() & stored.configs.keys() & packaged().keys():
            begun, today = stored.configs[name]["entries"], configs[name]["entries"]
            if begun.keys() == today.keys() and all(keeps_stored(name, begun[env], today[env], flags) for env in begun):
                configs[name] = stored.configs[name]
        return replace(self, configs=configs)

    def spec(self, job: "Job", **options: Any) -> RunSpec:
        config = self.configs[job.config]
        shared = RunSpec.options_in(vars(self))
        run = dict(env=job.env, algo=config["algo"], settings=config["entries"][job.env], seed=job.seed)
        return RunSpec(**run, **shared, conf_file=job.config, log_folder=str(job.folder), **options)

    @classmethod
    def read(cls, root: Path) -> "Grid":
        path = root / SETTINGS_FILE
        try:
            settings = json.loads(path.read_bytes())
            check_format(f"The study in {root}", settings.pop("format"), FORMAT)
            return cls(**settings)
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}): restore it, or use another folder") from error

    def check_folder(self, root: Path) -> None:
        """Refuses a folder that holds anything but this very study."""
        if (root / SETTINGS_FILE).exists():
            stored = Grid.read(root)
            begun = any(job.run for job in stored.jobs(root))  # if not, a mistyped setting can simply be corrected
            if begun and (changed := _differences(_as_meant(stored), _as_meant(self))):
                raise ValueError(
                    f"{root} holds a study with other settings ({'; '.join(changed[:4])}): "
                    "repeat its command to carry on, or choose another --out"
                )
        elif root.exists() and any(path.suffix not in (".lock", PARTIAL_SUFFIX) for path in root.iterdir()):
            raise ValueError(f"{root} isn't empty and holds no study: choose another --out")

    def write(self, root: Path) -> None:
        with atomic_write(root / SETTINGS_FILE) as file:
            file.write(json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode())

    def jobs(self, root: Path) -> list["Job"]:
        """Seed by seed, so that a study stopped early still compares everything."""
        return [Job(root, config, env, seed) for seed, env, config in product(self.seeds, self.envs, self.configs)]


@dataclass(frozen=True)
class Job:
    root: Path
    config: str
    env: str
    seed: int

    def __str__(self) -> str:
        return f"{self.config} on {self.env}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        """The zoo's log folder for this one run."""
        return self.root / "runs" / _slug(self.config) / _slug(self.env) / f"seed_{self.seed}"

    @property
    def run(self) -> Path | None:
        return max((args.parents[1] for args in self.folder.glob("*/*/*/args.yml")), default=None)

    @property
    def scores(self) -> Path:
        """Written last, so it marks the job as finished."""
        return self.folder / "scores.json"

    @property
    def error(self) -> Path:
        return self.folder / "error.txt"

    @property
    def progress(self) -> Path:
        return self.folder / "progress.txt"


def _as_meant(grid: Grid) -> dict[str, Any]:
    settings = asdict(grid)
    for config in settings["configs"].values():
        config["entries"] = {env: apply_flags(entry, {}) for env, entry in config["entries"].items()}
    return settings


def _slug(name: object) -> str:
    return str(name).replace("/", "-").replace("\\", "-")


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if name == "configs" and old.keys() == new.keys():
        return [f"{config}'s {text}" for config in old for text in _differences(old[config], new[config])]
    if name != "configs" and isinstance(old, dict) and isinstance(new, dict):
        found = (text for key in {**old, **new} for text in _differences(old.get(key), new.get(key), key))
        return list(dict.fromkeys(found))
    if name in ("configs", "envs", "seeds"):  # their order changes no result
        old, new = sorted(old), sorted(new)
    return [] if old == new else [f"{name} was {old}, not {new}"]
