"""Reading runs for a report: a study's, or any of the zoo's. Nothing here unpickles or evaluates what it reads."""

import csv
import io
import json
import re
import textwrap
import warnings
import zipfile
from collections import defaultdict
from dataclasses import astuple, dataclass, field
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
from sb3_dtqn.config.entry import listed
from sb3_dtqn.config.values import from_json
from sb3_dtqn.envs.atari import FRAME_SKIP, frames_per_step
from sb3_dtqn.evaluation.control import CONTROL
from sb3_dtqn.evaluation.play import COLLAPSE_SHARE, Games
from sb3_dtqn.migrations.names import BLANK_CONTROL
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.grid import SETTINGS_FILE, Grid, baselines_path, folder_name
from sb3_dtqn.runs.scores import FORMAT
from sb3_dtqn.sb3.logs import monitor_files, read_monitor
from sb3_dtqn.typed import as_type

FINAL, DURING, TRAINING = SOURCES = ("final model", "last evaluation", "last training games")  # best first
TRAINING_GAMES = 20
STICKY = "repeat_action_probability"  # the emulator's argument
_CONTROLS = (CONTROL, BLANK_CONTROL)


@dataclass
class Record:
    config: str
    env: str
    seed: int | None
    folder: str
    status: str = "not started"  # or "unfinished", "finished" or "failed"
    note: str = ""
    settings: Any = None  # what two runs must share to count as seeds of one config
    ambiguous: bool = False  # on some game, its name stands for several settings
    curve: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)))  # the step, second and score of each game
    scores: dict[str, list[float]] = field(default_factory=dict)  # by source
    top_action_share: float | None = None
    capped: int = 0
    steps: int = 0
    parameters: int | None = None
    switches: list[dict[str, Any]] = field(default_factory=list)
    baselines: dict[str, Games] = field(default_factory=dict)
    steps_per_second: float | None = None
    seconds: float = 0.0  # of training, by ``clock``, as are the curve's
    clock: str = "wall"
    controls: dict[str, list[float]] = field(default_factory=dict)  # the final model's scores, by the control's name
    scoring: str = ""  # what two final scores must share to be ranked together
    sprites: bool = False  # whether it saw those, and not pixels
    protocol: dict[str, float] = field(default_factory=dict)  # what published scores must share to be comparable
    evaluations: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # the step and mean score of each
    budget: str = ""  # in words
    atari: bool = False
    pixels: bool = False  # whether it saw an Atari game's screen
    opening: bool = False  # whether random actions began the final model's games
    env_changes: dict[str, Any] = field(default_factory=dict)  # the arguments that were changed for those games
    versions: dict[str, str] = field(default_factory=dict)  # of the software that trained it, by name
    hardware: str = ""
    algo: str = ""
    entry: dict[str, Any] = field(default_factory=dict)  # of its config, with the flags that change it folded in
    start: str = ""  # the agent that it began from, if any
    start_steps: int | None = None  # of that agent's own run
    attends: bool | None = None  # whether its network has attention, if a model was there to tell

    @property
    def settings_lost(self) -> bool:
        return "sticky" not in self.protocol

    @property
    def changes(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in sorted(self.env_changes.items()))

    @property
    def wrappers(self) -> list[tuple[str, Any]]:
        """The class's name and the arguments of each."""
        named: list[tuple[Any, Any]] = []
        for item in listed(self.entry.get("env_wrapper")) + listed(self.entry.get("vec_env_wrapper")):
            named += item.items() if isinstance(item, dict) else [(item, {})]
        return [(str(name).rpartition(".")[2].strip(), arguments or {}) for name, arguments in named]

    @property
    def collapsed(self) -> bool:
        return (self.top_action_share or 0) >= COLLAPSE_SHARE


def read_records(root: Path) -> list[Record]:
    """Every run under the folder, and every one that a study there has yet to start."""
    if not root.is_dir():
        raise ValueError(f"{root} isn't a folder: give a study's folder, or a log folder such as logs")
    records, studies = [], _read_studies(root)
    for study, grid in studies.items():
        for job in grid.jobs(study):
            record = Record(job.config, job.env, job.seed, job.folder.relative_to(root).as_posix())
            if job.run is not None:
                _read_run(record, RunFolder(job.run, trusted=False), job.scores, baselines_path(grid, job))
            config = grid.configs[job.config]
            record.settings = [config["algo"], config["entries"][job.env], grid.vec_env, grid.epsilon, grid.max_steps]
            record.settings.append(_time_budget(vars(grid)))
            if job.failed:
                record.status, record.note = "failed", job.error.read_text("utf-8", "replace")
            elif record.status == "finished" and FINAL not in record.scores:
                record.status = "unfinished"
            records.append(record)
    for run in RunFolder.under(root):
        if not any(run.is_relative_to(study / "runs") for study in studies):
            records.append(Record("", "", None, run.relative_to(root).as_posix()))
            _read_run(records[-1], folder := RunFolder(run, trusted=False), folder.scores_file)
    if not records:
        raise ValueError(f"There is no run under {root}: give a study's folder, or a log folder such as logs")
    _tell_settings_apart(records)
    return records


def _read_studies(root: Path) -> dict[Path, Grid]:
    studies = {}
    for path in sorted(root.rglob(SETTINGS_FILE)):
        try:
            studies[path.parent] = Grid.read(path.parent)
        except (ValueError, OSError) as error:
            if isinstance(error, NewerFormatError) and path.with_name("runs").is_dir():
                raise
            warnings.warn(f"Leaving {path} out of the report: it is another program's, or {error}", stacklevel=2)
    return studies


def _read_run(record: Record, run: RunFolder, *score_files: Path) -> None:
    """Fills the record in with whatever can be read. A damaged file costs its own part and leaves a note."""
    model = run.final_model
    record.status = "finished" if model.exists() else "unfinished"
    record.env, record.config = record.env or run.settings_path.name, record.config or run.path.resolve().parent.name
    if not model.exists() and run.model_steps:
        model = run.checkpoints.model_path(max(run.model_steps))
    if not model.exists() and score_files[0].exists():  # a copy of the results alone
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
        except Exception as error:  # each library has its own ways of meeting a truncated file
            record.note += f"Couldn't read {path.name} ({type(error).__name__}: {error}). "
            warnings.warn(f"Leaving {path} out of the report: {error}", stacklevel=2)


def _read_settings(run: RunFolder, record: Record, _: Path) -> None:
    args, config = run.args, run.config
    steps = args["n_timesteps"] if args.get("n_timesteps", -1) > 0 else config.get("n_timesteps")
    flags = {name: args.get(name) for name in ("algo", "env_kwargs", "vec_env", "trained_agent")}
    if flags["vec_env"] in ("auto", "subproc"):  # where the environments step changes no result
        flags["vec_env"] = "dummy"
    record.settings = {**config, "n_timesteps": _time_budget(args) or steps, "flags": flags}
    record.algo, record.entry = args["algo"], _as_run(args, config)
    if args.get("trained_agent"):
        record.start, record.start_steps = agent_name(args["trained_agent"]), args.get("trained_agent_steps")
    record.protocol = {"sticky": _sticky_actions(args, config), "n_envs": config.get("n_envs", 1)}
    record.sprites = "AtariSprites" in str(config.get("env_wrapper"))
    spec = gym.registry.get(args["env"])
    record.atari = "Atari" in f"{spec and spec.entry_point} {config.get('env_wrapper')}"
    record.pixels = record.atari and not record.sprites and _env_options(args, config).get("obs_type") != "ram"
    if timed := _time_budget(args):
        record.budget = f"{timed[0]:g} minute{'s' * (timed[0] != 1)} of {timed[1]} time"
    elif steps:
        record.budget = f"{int(float(steps)):,} steps"  # YAML reads 1e7 as text
    if record.seed is None:  # a study names its runs itself
        file = Path(args.get("conf_file") or args["algo"])
        group = "paper" if file.parent.name == "paper" else args["algo"]
        record.config = group if file.stem == group else f"{group}/{file.stem}"
        record.env, record.seed = args["env"], args["seed"]


def _as_run(args: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """The zoo leaves some of a run's settings among its flags."""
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


def _time_budget(options: dict[str, Any]) -> tuple[float, str] | None:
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
        in_frames = "Atari" in str((record.settings or {}).get("env_wrapper"))  # the monitor is under the frame skip
        skip = FRAME_SKIP if in_frames else 1
        record.curve = np.column_stack([lengths.cumsum() // skip, seconds, scores])
        record.seconds = float(seconds[-1])
        record.steps, record.scores[TRAINING] = int(record.curve[-1, 0]), scores[-TRAINING_GAMES:].tolist()
        # The environments step together, so each has gone as far as the furthest, whose games are all in its file.
        furthest = max((rows for _, rows in monitors), key=lambda rows: sum(length for _, length, _ in rows))
        if furthest and (elapsed := max(furthest)[0]) > 0:
            record.steps_per_second = len(paths) * (sum(length for _, length, _ in furthest) // skip) / elapsed


def _read_speed(record: Record, run: Path) -> None:
    """A checkpoint also knows of the games that hadn't ended."""
    folder = CheckpointFolder(run)
    for step in folder.steps()[:1]:
        logs = json.loads((folder.inner / f"{step}.json").read_bytes())["run"]
        record.seconds = max(record.seconds, logs.get("seconds") or 0)
        shared_monitor = isinstance(record.settings, dict) and record.settings["flags"]["vec_env"] == "ale"
        # A run whose checkpoint notes no "steps" keeps the figure of its monitors where that is sound.
        if logs.get("seconds") and ("steps" in logs or shared_monitor or record.steps_per_second is None):
            record.steps_per_second = step / logs["seconds"]


@dataclass
class _Time:
    clock: Literal["wall", "cpu"]
    steps: int
    seconds: dict[str, FiniteFloat]


def _read_time(record: Record, path: Path) -> None:
    """A finished run's own count, by the clock of its budget. Unlike the monitors', it leaves evaluations out.

    It may also describe the machine.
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


def _read_model(record: Record, path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))  # plain values stand in it as they are
        weights = th.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu", weights_only=True)
        if "system_info.txt" in archive.namelist():  # SB3's own note, which stands in for that in time.json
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
    """An Atari monitor also counts the frames of no-op starts and of resets, which are no steps of the agent's."""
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
    """What older score files lack is None."""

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
    """Those at which the environment itself cuts a scored episode short, in the agent's steps."""
    spec = gym.registry.get(record.env)
    options = _env_options({"env": record.env, "env_kwargs": record.env_changes}, record.entry)
    names = {name for name, _ in record.wrappers}
    own_skip = options["frameskip"] if isinstance(options.get("frameskip"), int) else 1
    wrapper_skip = FRAME_SKIP if "AtariWrapper" in names else 1
    if names & {"AtariSprites", "AtariPreprocessing"}:  # they take the game's skipping over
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


def _tell_settings_apart(records: list[Record]) -> None:
    """Runs of one name but other settings aren't seeds of each other, so they get a number."""
    seen: dict[tuple[str, str], list[Any]] = defaultdict(list)
    names = [record.config for record in records]
    for record in records:
        known = seen[record.config, record.env]
        if record.settings not in known:
            known.append(record.settings)
        if number := known.index(record.settings):
            record.config += f" ({number + 1})"
    ambiguous = {name for (name, _), known in seen.items() if len(known) > 1}
    for record, name in zip(records, names, strict=True):
        record.ambiguous = name in ambiguous
