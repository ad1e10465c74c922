"""Turns the flags of ``compare`` into a study, which may continue one that is already in its folder."""

import importlib
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_dtqn.agents.checking import checked
from sb3_dtqn.checks import check_count, check_fraction
from sb3_dtqn.config.entry import as_meant
from sb3_dtqn.config.packaged import choose_config, find_config, short_name
from sb3_dtqn.config.spec import check_budget, read_spec
from sb3_dtqn.config.stored import as_inherited, in_effect, keeps_stored
from sb3_dtqn.config.values import plain
from sb3_dtqn.config.variants import Variant
from sb3_dtqn.files import PARTIAL_SUFFIX
from sb3_dtqn.runs.grid import SETTINGS_FILE, Grid, Job, folder_name


def plan(flags: dict[str, Any]) -> Grid:
    """Builds and validates the study that the flags of ``sb3-dtqn compare`` describe."""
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
        if variant.label or variant.overrides:  # the name alone may not show all its overrides
            configs[name]["variant"] = {"config": short or path.stem, "overrides": variant.overrides}
        for env in flags["env"]:
            configs[name]["entries"][env], places[name, env] = variant.read(path, env, flags)
    if flags["algo"] and all(config["algo"] != flags["algo"] for config in configs.values()):
        raise ValueError(f"None of {', '.join(configs)} is a config for --algo {flags['algo']}: leave --algo out")
    for flag, values in {"--conf-file": names, "--env": flags["env"], "--seeds": flags["seeds"]}.items():
        if len({folder_name(value).lower() for value in values}) < len(values):
            raise ValueError(f"{flag} names one thing twice, or two files alike: {' '.join(map(str, values))}")
    others = {name: flags[name] for name in Grid.__annotations__ if name not in ("configs", "envs")}
    grid, root = Grid(plain(configs), flags["env"], **others), Path(flags["out"]).resolve()
    stored = Grid.read(root) if (root / SETTINGS_FILE).exists() else None
    begun = stored.begun(root) if stored else []
    if stored and begun:
        opening = stored.opening if asked_opening is None else asked_opening
        grid = replace(grid, preset=grid.preset or stored.preset, opening=opening)
        for name in packaged.keys() & stored.configs.keys():
            grid.configs[name]["entries"] = _as_begun(name, packaged[name], stored, grid, flags)
        for name, env in {(job.config, job.env) for job in begun if job.config not in packaged} & places.keys():
            entries, algo = grid.configs[name]["entries"], grid.configs[name]["algo"]
            entries[env] = as_inherited(
                name, stored.configs[name]["entries"][env], entries[env], places[name, env], algo
            )
        check_folder(grid, root)  # fail early, before the slow checks below
    proven = {(job.config, job.env) for job in begun}
    alike = set()
    for name, env in places:
        if (name, env) not in proven and not (flags["dry_run"] and grid.kind(name, env) in alike):
            run = grid.flags(Job(root, name, env, grid.seeds[0]))
            checked(read_spec(grid.configs[name]["entries"][env], **run, device="cpu", places=places[name, env]))
            alike.add(grid.kind(name, env))
    return grid


def check_folder(grid: Grid, root: Path) -> None:
    """Refuses a folder that holds anything but this study, or a part of it."""
    if (root / SETTINGS_FILE).exists():
        stored = Grid.read(root)
        begun = stored.begun(root)  # where nothing has begun, a mistyped setting can simply be corrected
        old, new = (_shared(each, begun, grid, stored.gym_packages) for each in (stored, grid))
        if begun and (changed := _differences(old, new)):
            raise ValueError(
                f"{root} holds a study with other settings ({'; '.join(changed[:4])}): "
                "repeat its command to carry on, or choose another --out"
            )
        for flag, field, kept in (
            ("--conf-file", "config", grid.configs),
            ("--env", "env", grid.envs),
            ("--seeds", "seed", grid.seeds),
        ):
            if dropped := sorted({getattr(job, field) for job in begun} - set(kept)):
                raise ValueError(
                    f"{root} holds a study with runs that this command leaves out. A study can only grow: "
                    f"add {' '.join(map(str, dropped))} to {flag}, or choose another --out"
                )
    elif root.exists() and any(path.suffix not in (".lock", PARTIAL_SUFFIX) for path in root.iterdir()):
        raise ValueError(f"{root} isn't empty and holds no study: choose another --out")


def _as_begun(name: str, variant: Variant, stored: Grid, grid: Grid, flags: dict[str, Any]) -> dict[str, Any]:
    """The entries to use for a packaged config, which may have changed since the study began.

    The study keeps its stored entries, unless the command asks for other settings.
    """
    begun, today = stored.configs[name]["entries"], grid.configs[name]["entries"]
    known = [env for env in today if env in begun]
    if stored.configs[name].get("variant") != grid.configs[name].get("variant") or not all(
        keeps_stored(name, begun[env], today[env], variant.apply(begun[env], flags)) for env in known
    ):
        return today
    entries = {}
    for env in today:
        # A newly added game takes the stored entry of a game that has the same settings in the installed config.
        twin = env if env in begun else next((other for other in known if today[other] == today[env]), None)
        entries[env] = today[env] if twin is None else begun[twin]
        if twin != env and any(as_meant(begun[other]) != today[other] for other in known):
            source = "today's config" if twin is None else f"those stored for {twin}"
            warnings.warn(
                f"{name} has changed since the study began. Its settings for {env} are {source}", stacklevel=2
            )
    return entries


def _shared(grid: Grid, begun: list[Job], new: Grid, begun_with: list[str]) -> dict[str, Any]:
    """The settings that the study's started runs depend on, limited to the runs that the new command also names."""
    settings = {name: value for name, value in vars(grid).items() if name not in ("envs", "seeds", "preset")}
    settings["gym_packages"] = [name for name in begun_with if name in grid.gym_packages]  # more may be added
    settings["configs"] = {}
    for job in begun:
        if job.config in new.configs and job.env in new.envs:
            config = grid.configs[job.config]
            own = settings["configs"].setdefault(job.config, {"algo": config["algo"]})
            own[job.env] = in_effect(config["entries"][job.env], config["algo"])
    return settings


def _differences(old: Any, new: Any, name: str = "") -> list[str]:
    if name == "configs":
        return [f"{config}'s {text}" for config in old for text in _differences(old[config], new[config])]
    if isinstance(old, dict) and isinstance(new, dict):
        found = (text for key in {**old, **new} for text in _differences(old.get(key), new.get(key), key))
        return list(dict.fromkeys(found))
    return [] if old is new or old == new else [f"{name} was {old}, not {new}"]
