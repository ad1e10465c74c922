"""Filling in a record from a run's files. Nothing here unpickles or evaluates what it reads."""

import csv
import io
import json
import re
import textwrap
import warnings
import zipfile
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch as th
from pydantic import FiniteFloat

from sb3_dtqn.agents.layout import agent_name
from sb3_dtqn.checkpoints.folder import CheckpointFolder
from sb3_dtqn.checks import NewerFormatError, check_format
from sb3_dtqn.config.values import from_json
from sb3_dtqn.envs.atari import FRAME_SKIP, frames_per_step
from sb3_dtqn.evaluation.control import CONTROL
from sb3_dtqn.evaluation.play import Games
from sb3_dtqn.migrations.names import BLANK_CONTROL
from sb3_dtqn.report.record import DURING, FINAL, STICKY, TRAINING, TRAINING_GAMES, Record
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.grid import folder_name
from sb3_dtqn.runs.scores import FORMAT
from sb3_dtqn.sb3.logs import monitor_files, read_monitor
from sb3_dtqn.typed import as_type

_CONTROLS = (CONTROL, BLANK_CONTROL)


def read_run(record: Record, run: RunFolder, *score_files: Path) -> None:
    """Fills in the record from whatever can be read. A damaged file is skipped, with a warning and a note."""
    model = run.final_model
    record.status = "finished" if model.exists() else "unfinished"
    record.env, record.config = record.env or run.settings_path.name, record.config or run.path.resolve().parent.name
    if not model.exists() and run.model_steps:
        model = run.checkpoints.model_path(max(run.model_steps))
    if not model.exists() and score_files[0].exists():  # the results were copied without the model
        record.status = "finished"
    parts: list[tuple[Any, Path]] = [(partial(_read_settings, run), run.settings_path), (_read_curve, run.path)]
    parts += [
        (_read_model, model),
        (_read_evaluations, run.evaluations_file),
        *((_read_scores, path) for path in score_files),
    ]
    for read, path in [*parts, (_read_speed, run.path), (_read_time, run.time_file)]:
        try:
            if path.exists():
                read(record, path)
        except NewerFormatError:
            raise
        except Exception as error:  # each library raises different errors for a truncated file
            record.note += f"Couldn't read {path.name} ({type(error).__name__}: {error}). "
            warnings.warn(f"Leaving {path} out of the report: {error}", stacklevel=2)


def _read_settings(run: RunFolder, record: Record, _: Path) -> None:
    args, config = run.args, run.config
    steps = args["n_timesteps"] if args.get("n_timesteps", -1) > 0 else config.get("n_timesteps")
    flags = {name: args.get(name) for name in ("algo", "env_kwargs", "vec_env", "trained_agent")}
    if flags["vec_env"] in ("auto", "subproc"):  # where the environments step changes no result
        flags["vec_env"] = "dummy"
    record.settings = {**config, "n_timesteps": time_budget(args) or steps, "flags": flags}
    record.algo, record.entry = args["algo"], _as_run(args, config)
    if args.get("trained_agent"):
        record.start, record.start_steps = agent_name(args["trained_agent"]), args.get("trained_agent_steps")
    record.protocol = {"sticky": _sticky_actions(args, config), "n_envs": config.get("n_envs", 1)}
    record.sprites = "AtariSprites" in str(config.get("env_wrapper"))
    spec = gym.registry.get(args["env"])
    record.atari = "Atari" in f"{spec and spec.entry_point} {config.get('env_wrapper')}"
    record.pixels = record.atari and not record.sprites and _env_options(args, config).get("obs_type") != "ram"
    if timed := time_budget(args):
        record.budget = f"{timed[0]:g} minute{'s' * (timed[0] != 1)} of {timed[1]} time"
    elif steps:
        record.budget = f"{int(float(steps)):,} steps"  # YAML reads 1e7 as text
    if record.seed is None:  # a study names its runs itself
        file = Path(args.get("conf_file") or args["algo"])
        group = "paper" if file.parent.name == "paper" else args["algo"]
        record.config = group if file.stem == group else f"{group}/{file.stem}"
        record.env, record.seed = args["env"], args["seed"]


def _as_run(args: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Merges into the config entry those settings that the zoo records only among a run's flags."""
    entry = dict(config)
    if args.get("env_kwargs"):
        entry["env_kwargs"] = {**(config.get("env_kwargs") or {}), **args["env_kwargs"]}
    if args.get("eval_env_kwargs"):
        entry["eval_env_kwargs"] = args["eval_env_kwargs"]
    if args.get("vec_env") == "ale":  # its frames differ slightly
        entry["vec_env"] = "ale"
    if args.get("minutes"):
        entry.pop("n_timesteps", None)
        entry.update(minutes=args["minutes"], clock=args["clock"])
    elif args.get("n_timesteps", -1) > 0:
        entry["n_timesteps"] = args["n_timesteps"]
    if args.get("extended_at"):
        entry["extended_at"] = args["extended_at"]
    return entry


def time_budget(options: dict[str, Any]) -> tuple[float, str] | None:
    return (options["minutes"], options["clock"]) if options.get("minutes") else None


def _env_options(args: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    spec = gym.registry.get(args["env"])
    return {**(spec.kwargs if spec else {}), **(config.get("env_kwargs") or {}), **(args.get("env_kwargs") or {})}


def _sticky_actions(args: dict[str, Any], config: dict[str, Any]) -> float:
    """The chance that an Atari game repeats the last action: the emulator's, or else that of SB3's wrapper."""
    wrapper = re.search(r"action_repeat_probability': ([\d.]+)", str(config.get("env_wrapper")))
    return _env_options(args, config).get(STICKY) or (float(wrapper[1]) if wrapper else 0.0)


def _read_curve(record: Record, run: Path) -> None:
    monitors, paths = [], monitor_files(run)
    for path in paths:
        try:
            start, rows, unread = read_monitor(path)
            monitors.append((start, rows))
            problem = unread and f"has lines that can't be read, and are left out: {textwrap.shorten(unread, 60)}"
        except (ValueError, OSError, csv.Error) as error:
            problem = str(error)
        if problem:
            record.note += f"{path.name} {problem}. "
            warnings.warn(f"{path} {problem}", stacklevel=2)
    first = min((start for start, _ in monitors), default=0)
    games = sorted(
        (start - first + second, length, score) for start, rows in monitors for second, length, score in rows
    )
    if games:
        seconds, lengths, scores = np.array(games).T
        # The Atari monitor is inside the frame skip, so it counts frames rather than steps.
        in_frames = "Atari" in str((record.settings or {}).get("env_wrapper"))
        skip = FRAME_SKIP if in_frames else 1
        record.curve = np.column_stack([lengths.cumsum() // skip, seconds, scores])
        record.seconds = float(seconds[-1])
        record.steps, record.scores[TRAINING] = int(record.curve[-1, 0]), scores[-TRAINING_GAMES:].tolist()
        # The environments step together, so all have taken at least the steps of the one whose monitor file shows most.
        furthest = max((rows for _, rows in monitors), key=lambda rows: sum(length for _, length, _ in rows))
        if furthest and (elapsed := max(furthest)[0]) > 0:
            record.steps_per_second = len(paths) * (sum(length for _, length, _ in furthest) // skip) / elapsed


def _read_speed(record: Record, run: Path) -> None:
    """Takes time and speed from the newest checkpoint, which unlike the monitors also covers unfinished games."""
    folder = CheckpointFolder(run)
    for step in folder.steps()[:1]:
        logs = json.loads((folder.inner / f"{step}.json").read_bytes())["run"]
        record.seconds = max(record.seconds, logs.get("seconds") or 0)
        shared_monitor = isinstance(record.settings, dict) and record.settings["flags"]["vec_env"] == "ale"
        # If the checkpoint has no "steps", the speed from the monitors is kept, unless it is missing or the
        # environments shared one monitor file.
        if logs.get("seconds") and ("steps" in logs or shared_monitor or record.steps_per_second is None):
            record.steps_per_second = step / logs["seconds"]


@dataclass
class _Time:
    clock: Literal["wall", "cpu"]
    steps: int
    seconds: dict[str, FiniteFloat]


def _read_time(record: Record, path: Path) -> None:
    """Reads a finished run's own timing, by the clock of its budget. Unlike the monitors', it excludes evaluations.

    The file may also give the hardware and the software versions.
    """
    content = json.loads(path.read_bytes())
    clock, steps, by_clock = astuple(as_type(_Time, content))
    if clock not in by_clock:
        raise ValueError(f"it lacks seconds/{clock}")
    if record.status == "finished" and (seconds := by_clock[clock]):
        record.curve[:, 1] *= seconds / (record.seconds or seconds)
        record.seconds, record.clock, record.steps_per_second = seconds, clock, steps / seconds
    if machine := content.get("machine"):
        record.versions = dict(machine["versions"])
        name = machine.get("cpu") or "an unnamed processor"
        cpu = f"{name} (logical cores: {machine['cores']}, PyTorch threads: {machine['threads']})"
        record.hardware = f"{cpu} with {'no GPU' if machine['device'] == 'cpu' else machine['device']}"
        record.cpu_seconds = by_clock.get("cpu") if machine["device"] == "cpu" else None


def _read_model(record: Record, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))  # SB3 stores plain values here unpickled
        weights = th.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
        if "system_info.txt" in archive.namelist():  # SB3's list of versions, used unless time.json has one
            lines = archive.read("system_info.txt").decode(errors="replace")
            record.versions = dict(re.findall(r"^(?:- )?([\w-]+): (\S+)", lines, re.MULTILINE))
    # A shared tensor counts once, and neither a target network nor running statistics count.
    learned = {name: value for name, value in weights.items() if "_target." not in name and value.is_floating_point()}
    statistics = (".running_mean", ".running_var", ".running_count", ".habit")
    sizes = {value.data_ptr(): value.numel() for name, value in learned.items() if not name.endswith(statistics)}
    record.parameters = sum(sizes.values())
    record.attends = any(".attention." in name for name in weights)
    if record.status == "finished" or not record.steps:
        _take_steps(record, data["num_timesteps"])
    record.switches = data.get("loss_switches", [])
    if data.get("evaluations"):
        _take_games(record, DURING, data["evaluations"][-1])


def _take_steps(record: Record, steps: int) -> None:
    """Sets the record's true number of steps, and rescales its curve and speed to match.

    An Atari monitor also counts the frames of no-op starts and of resets, which aren't steps of the agent.
    """
    share = min(steps / max(record.steps, 1), 1)
    record.curve[:, 0] *= share
    record.steps_per_second = record.steps_per_second and record.steps_per_second * share
    record.steps = steps


def _read_evaluations(record: Record, path: Path) -> None:
    with np.load(path) as evaluations:
        for scores in evaluations["results"][-1:]:
            record.scores.setdefault(DURING, scores.tolist())
        means = [scores.mean() for scores in evaluations["results"]]
        record.evaluations = np.column_stack([evaluations["timesteps"], means])


@dataclass
class _Scoring:
    """How a score file's games were played. A field that an older file lacks is None."""

    epsilon: FiniteFloat | None = None
    max_steps: int | None = None
    registered_limit: int | None = None


def _read_scores(record: Record, path: Path) -> None:
    content = json.loads(path.read_bytes())
    check_format(str(path), as_type(int, content["format"]), FORMAT)
    if folder_name(content.get("env", record.env)) != folder_name(record.env):
        raise ValueError(f"it scores {content['env']}, and the run is of {record.env}. Run eval again")
    scoring = as_type(_Scoring, content)
    players = dict(content["players"])
    agent, controls = players.pop("agent", None), {name: players.pop(name) for name in _CONTROLS if name in players}
    if agent and record.status == "finished":
        steps = as_type(int, content["steps"])
        if record.parameters is None:  # no model was read, so this file stands in for it
            _take_steps(record, steps)
            record.parameters, record.switches = content.get("parameters"), content.get("loss_switches", [])
        if steps == record.steps:  # `eval` can also score a checkpoint, the best model or another agent
            _take_games(record, FINAL, agent)
            record.controls = {
                name.removeprefix("agent, "): as_type(Games, games).scores for name, games in controls.items()
            }
            record.protocol["games"] = len(agent["scores"])
            if scoring.epsilon is not None:
                record.protocol["epsilon"] = scoring.epsilon
            epsilon = "an unrecorded epsilon" if scoring.epsilon is None else f"epsilon {scoring.epsilon}"
            record.scoring = f"at {epsilon} for up to {scoring.max_steps} steps"
            record.opening = bool(content.get("opening"))
            record.env_changes = dict(from_json(content.get("env_changes") or {}))
            if scoring.max_steps is not None:
                record.protocol["max_steps"] = min([scoring.max_steps, *_step_limits(record, scoring.registered_limit)])
            record.scoring += " after a random opening" if record.opening else ""
            record.scoring += f" with {record.changes}" if record.env_changes else ""
        else:
            record.note += f"{path.name} is left out, as it scores step {steps:,}: run eval again. "
    record.baselines.update({name: as_type(Games, games) for name, games in players.items()})


def _step_limits(record: Record, registered_limit: int | None) -> list[int]:
    """Returns the limits at which the environment itself truncates a scored episode, in the agent's steps."""
    spec = gym.registry.get(record.env)
    options = _env_options({"env": record.env, "env_kwargs": record.env_changes}, record.entry)
    names = {name for name, _ in record.wrappers}
    own_skip = options["frameskip"] if isinstance(options.get("frameskip"), int) else 1
    wrapper_skip = FRAME_SKIP if "AtariWrapper" in names else 1
    if names & {"AtariSprites", "AtariPreprocessing"}:  # these wrappers take over the game's own frame skipping
        own_skip, wrapper_skip = 1, frames_per_step(own_skip)
    steps = options.get("max_episode_steps") or registered_limit or (spec and spec.max_episode_steps) or 0
    frames = options.get("max_num_frames_per_episode") or 0
    limits = [as_type(int, steps) // wrapper_skip, as_type(int, frames) // (own_skip * wrapper_skip)]
    limits += [arguments.get("max_episode_steps", 0) for name, arguments in record.wrappers if name == "TimeLimit"]
    return [limit for limit in limits if limit > 0]


def _take_games(record: Record, source: str, values: dict[str, Any]) -> None:
    games = as_type(Games, values)
    record.scores[source], record.capped = games.scores, sum(games.capped)
    record.top_action_share = games.top_action_share
