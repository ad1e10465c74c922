"""A study's folder: its settings, and a subfolder for each run of configs x games x seeds."""

import importlib
import json
import warnings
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
    in_effect,
    is_atari,
    keeps_stored,
    plain,
    read_located_entry,
    short_name,
)
from sb3_dtqn.zoo.spec import RunSpec
from sb3_dtqn.zoo.variants import Variant

FORMAT = 1
SETTINGS_FILE = "study.json"
_TRIED_GAMES = 3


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
    preset: str | None = None
    opening: bool = False  # whether scored Atari games open with random actions

    @classmethod
    def from_flags(cls, flags: dict[str, Any]) -> "Grid":
        for package in flags["gym_packages"]:
            importlib.import_module(package)
        for name, minimum in dict(eval_episodes=1, held_episodes=0, max_steps=1).items():
            check_count(f"--{name.replace('_', '-')}", flags[name], minimum)
        check_fraction("--epsilon", flags["epsilon"])
        for seed in flags["seeds"]:
            check_count("each of --seeds", seed, minimum=0)

        flags = {"minutes": None, "clock": None, "preset": None, "dry_run": False, **flags}
        check_budget(flags["n_timesteps"], flags["minutes"], flags["clock"], flags["vec_env"])
        flags["clock"], asked_opening = flags["clock"] or "wall", flags.get("opening")
        flags["opening"] = not (flags["preset"] or flags.get("paper")) if asked_opening is None else asked_opening

        names, places, packaged = [], {}, {}
        configs: dict[str, Any] = {}
        for given in flags["conf_file"] or [str(choose_config(flags["algo"], None)[1])]:
            variant = Variant.parse(given)
            short = short_name(find_config(str(variant.config)))
            algo, path = choose_config(None if short else flags["algo"], variant.config)
            names.append(name := variant.name(short or path.stem))
            configs[name] = {"algo": algo, "entries": {}}
            if short:
                packaged[name] = variant
            if variant.label or variant.overrides:  # its name may not say all that it stands for
                configs[name]["variant"] = {"config": short or path.stem, "overrides": variant.overrides}
            for env in flags["env"]:
                entry, places[name, env] = read_located_entry(path, env)
                places[name, env].update(dict.fromkeys(flags["hyperparams"] or {}, "Among the overrides"))
                places[name, env].update(variant.places())
                configs[name]["entries"][env] = variant.apply(entry, flags)
        if flags["algo"] and all(config["algo"] != flags["algo"] for config in configs.values()):
            raise ValueError(f"None of {', '.join(configs)} is a config for --algo {flags['algo']}: leave --algo out")
        for flag, values in {"--conf-file": names, "--env": flags["env"], "--seeds": flags["seeds"]}.items():
            if len({_slug(value).lower() for value in values}) < len(values):
                raise ValueError(f"{flag} names one thing twice, or two files alike: {' '.join(map(str, values))}")
        others = {name: flags[name] for name in cls.__annotations__ if name not in ("configs", "envs")}
        grid, root = cls(plain(configs), flags["env"], **others), Path(flags["out"]).resolve()
        stored = cls.read(root) if (root / SETTINGS_FILE).exists() else None
        begun = stored.begun(root) if stored else []
        if stored and begun:
            opening = stored.opening if asked_opening is None else asked_opening
            grid = replace(grid, preset=grid.preset or stored.preset, opening=opening)
            for name in packaged.keys() & stored.configs.keys():
                grid.configs[name]["entries"] = _as_begun(name, packaged[name], stored, grid, flags)
            grid.check_folder(root)  # which is quicker than what follows
        proven = {(job.config, job.env) for job in begun}
        alike = set()
        for name, env in places:
            spec = grid.spec(Job(root, name, env, grid.seeds[0]), device="cpu")
            if (name, env) not in proven and not (flags["dry_run"] and grid.kind(name, env) in alike):
                checked(spec, places[name, env])
                alike.add(grid.kind(name, env))
        return grid

    def kind(self, config: str, env: str) -> tuple[str, str]:
        """What a dry run tries only once. Among many Atari games, one stands for all that have the same settings."""
        many = len(self.envs) > _TRIED_GAMES and is_atari(env)
        return config, json.dumps(self.configs[config]["entries"][env]) if many else env

    def begun(self, root: Path) -> list["Job"]:
        return [job for job in self.jobs(root) if job.run]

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
        """Refuses a folder that holds anything but this study, or a part of it."""
        if (root / SETTINGS_FILE).exists():
            stored = Grid.read(root)
            begun = stored.begun(root)  # where nothing has begun, a mistyped setting can simply be corrected
            old, new = (_shared(grid, begun, self, stored.gym_packages) for grid in (stored, self))
            if begun and (changed := _differences(old, new)):
                raise ValueError(
                    f"{root} holds a study with other settings ({'; '.join(changed[:4])}): "
                    "repeat its command to carry on, or choose another --out"
                )
            for flag, field, kept in (
                ("--conf-file", "config", self.configs),
                ("--env", "env", self.envs),
                ("--seeds", "seed", self.seeds),
            ):
                if dropped := sorted({getattr(job, field) for job in begun} - set(kept)):
                    raise ValueError(
                        f"{root} holds a study with runs that this command leaves out. A study can only grow: "
                        f"add {' '.join(map(str, dropped))} to {flag}, or choose another --out"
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
    def failed(self) -> bool:
        """An error from an earlier try doesn't count once there are scores."""
        return self.error.exists() and not self.scores.exists()

    @property
    def progress(self) -> Path:
        return self.folder / "progress.txt"


def _as_begun(name: str, variant: Variant, stored: Grid, grid: Grid, flags: dict[str, Any]) -> dict[str, Any]:
    """A packaged config may have improved since a study began. The study carries on with what it stored."""
    begun, today = stored.configs[name]["entries"], grid.configs[name]["entries"]
    known = [env for env in today if env in begun]
    if stored.configs[name].get("variant") != grid.configs[name].get("variant") or not all(
        keeps_stored(name, begun[env], today[env], variant.apply(begun[env], flags)) for env in known
    ):
        return today
    entries = {}
    for env in today:
        # A new game gets what the study has for one that today's config treats in the same way.
        twin = env if env in begun else next((other for other in known if today[other] == today[env]), None)
        entries[env] = today[env] if twin is None else begun[twin]
        if twin != env and any(apply_flags(begun[other], {}) != today[other] for other in known):
            source = "today's config" if twin is None else f"those stored for {twin}"
            warnings.warn(
                f"{name} has changed since the study began. Its settings for {env} are {source}", stacklevel=2
            )
    return entries


def _shared(grid: Grid, begun: list[Job], new: Grid, begun_with: list[str]) -> dict[str, Any]:
    """The settings that a study's begun runs depend on, for those runs that the new command names too."""
    settings = {name: value for name, value in vars(grid).items() if name not in ("envs", "seeds", "preset")}
    settings["gym_packages"] = [name for name in begun_with if name in grid.gym_packages]  # more may be added
    settings["configs"] = {}
    for job in begun:
        if job.config in new.configs and job.env in new.envs:
            config = grid.configs[job.config]
            own = settings["configs"].setdefault(job.config, {"algo": config["algo"]})
            own[job.env] = in_effect(config["entries"][job.env], config["algo"])
    return settings


def _slug(name: object) -> str:
    return str(name).replace("/", "-").replace("\\", "-")


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if name == "configs":
        return [f"{config}'s {text}" for config in old for text in _differences(old[config], new[config])]
    if isinstance(old, dict) and isinstance(new, dict):
        found = (text for key in {**old, **new} for text in _differences(old.get(key), new.get(key), key))
        return list(dict.fromkeys(found))
    return [] if old == new else [f"{name} was {old}, not {new}"]
