"""``RunSpec``, the full description of one run, and the checks on it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

import gymnasium as gym
import torch as th
from gymnasium.envs.registration import load_env_creator
from huggingface_sb3 import EnvironmentName
from pydantic import AfterValidator, Field, InstanceOf, model_validator

from sb3_dtqn.callbacks.clocks import CLOCKS
from sb3_dtqn.callbacks.minutes import NO_CPU_CLOCK, check_minutes
from sb3_dtqn.checks import check_choice, check_count
from sb3_dtqn.config.entry import Entry, check_booleans
from sb3_dtqn.envs.make import MAX_ENVS
from sb3_dtqn.files import PACKAGED
from sb3_dtqn.typed import Count, Flag, Keywords, Natural, Positive, Settings, Whole, at_most

FORMAT = 2  # the format version of what we add to the zoo's run folder
ENDLESS = 10**15  # the step count of a run whose budget is in minutes
# The zoo and SB3 check some input with assert. Other bad input causes whichever error Python happens to raise.
_UNUSABLE = (TypeError, AttributeError, ImportError, NameError, SyntaxError, KeyError, AssertionError, RuntimeError)


def check_device(device: Any) -> Any:
    try:
        device == "auto" or th.device(device)
    except RuntimeError as error:
        raise ValueError(f"--device takes auto, cpu, cuda or the like, not {device}") from error
    return device


class RunSpec(Settings, title="a run"):
    """Everything that defines one run. All fields but ``entry`` and ``places`` are stored as ``train``'s flags."""

    entry: InstanceOf[Entry]
    """The config's settings, with every override folded in."""
    places: Mapping[str, str] = {}
    """Where each of them was written."""

    env: str
    algo: str
    seed: Annotated[Natural, Field(lt=2**32), "a whole number below 2**32"]
    conf_file: str = ""
    minutes: Positive | None = None
    """A budget of training time, by `clock`, which takes the place of the entry's `n_timesteps`."""
    clock: Literal["wall", "cpu"] = "wall"
    extended_at: Sequence[int] = ()
    """The steps at which it was given a larger budget."""
    gym_packages: Sequence[str] = ()
    trained_agent: str = ""
    trained_agent_steps: int | None = None
    """Those of that agent's own run, for a report that is written when the agent is gone."""
    truncate_last_trajectory: Flag = True

    vec_env: Literal["auto", "dummy", "subproc", "ale"] = "dummy"
    device: Annotated[Any, AfterValidator(check_device)] = "auto"
    num_threads: Whole = -1

    eval_freq: Whole = 25_000
    eval_episodes: Whole = 5
    n_eval_envs: Annotated[Count, at_most(MAX_ENVS, 1e6)] = 1
    eval_env_kwargs: Keywords = {}

    log_folder: str = "logs"
    uuid: Flag = False
    save_freq: Whole = -1
    save_replay_buffer: Flag = False
    tensorboard_log: str = ""
    log_interval: Whole = -1
    verbose: int | bool = 1
    progress: Flag = False
    track: Flag = False
    wandb_project_name: str = "sb3"
    wandb_entity: str | None = None
    wandb_group: str | None = None
    wandb_tags: Sequence[str] = ()

    @model_validator(mode="after")
    def _evaluates_something(self) -> Self:
        if self.eval_freq > 0:
            check_count("--eval-episodes", self.eval_episodes)
        return self

    @classmethod
    def spelling(cls, name: str) -> str:
        return f"--{name.replace('_', '-')}"

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Also drops values of None, which the zoo's parser gives for flags that are left out."""
        return {name: value for name, value in super().among(values).items() if value is not None}

    def with_settings(self, **settings: Any) -> Self:
        return self.but(entry=Entry.stored({**self.entry.given, **settings}))

    @property
    def n_timesteps(self) -> int:
        return int(self.entry.n_timesteps or 0) if self.minutes is None else ENDLESS

    @property
    def env_name(self) -> str:
        """The environment's id in the form that file names use."""
        return str(EnvironmentName(self.env))

    def as_flags(self) -> dict[str, Any]:
        """The flags to save in the run's ``args.yml``, for resuming and for the zoo's own tools."""
        flags = self.model_dump(exclude={"entry", "places"})
        flags.update({name: list(value) for name, value in flags.items() if isinstance(value, tuple)})
        steps, env_kwargs = self.n_timesteps if self.minutes is None else -1, self.entry.given.get("env_kwargs")
        return {**flags, "n_timesteps": steps, "env_kwargs": env_kwargs, "sb3_dtqn_format": FORMAT}


def check_budget(n_timesteps: int, minutes: float | None, clock: str | None, vec_env: str | None = None) -> None:
    """Validates the budget flags. A flag that wasn't given is -1 or None."""
    if n_timesteps != -1:
        check_count("-n", n_timesteps)
    if minutes is not None:
        check_minutes("--minutes", minutes)
        if n_timesteps != -1:
            raise ValueError("-n and --minutes are two ways to give the budget: leave one out")
    if clock is not None:
        check_choice("--clock", clock, CLOCKS)
        if minutes is None:
            raise ValueError("--clock says how --minutes are counted: add --minutes, or leave it out")
        if clock == "cpu" and vec_env == "subproc":
            raise ValueError(f"{NO_CPU_CLOCK} (--vec-env dummy or ale)")


class NoSettingsFault(ValueError):
    """An error that no setting caused, so ``naming_places`` adds no file and line to it."""


@contextmanager
def naming_places(settings: Mapping[str, Any], places: Mapping[str, str], config: object) -> Iterator[None]:
    """Prefixes an error's message with the file and line of the setting that the message mentions."""
    try:
        yield
    except NoSettingsFault:
        raise
    except (ValueError, MemoryError, gym.error.Error, *_UNUSABLE) as error:
        words = re.findall(r"\w+", str(error))
        holders = ([name for name, value in settings.items() if _holds({name: value}, word)] for word in words)
        key = next((names[0] for names in holders if names), "")
        cause = "" if isinstance(error, ValueError) else "a setting can't be used: "
        place = places.get(key, str(config))
        if place.startswith(str(PACKAGED)) and (isinstance(error, ValueError) or not key):
            raise  # the packaged configs are valid, so the cause must be the user's other input
        raise ValueError(f"{place}: {cause}{error}") from error


def _holds(value: Any, word: str) -> bool:
    if isinstance(value, dict):
        return any(key == word or _holds(item, word) for key, item in value.items())
    return isinstance(value, list) and any(_holds(item, word) for item in value)


def read_spec(settings: Mapping[str, Any], **flags: Any) -> RunSpec:
    """Makes a ``RunSpec`` from an entry and flags, with the checks that don't need the run to be built."""
    with naming_places(settings, flags.get("places", {}), flags.get("conf_file")):
        entry = Entry.read(flags["algo"], settings)
        if entry.n_timesteps is None and not flags.get("minutes"):
            raise ValueError(f"the entry for {flags['env']} lacks n_timesteps")
        maker = gym.spec(flags["env"]).entry_point if flags["env"] in gym.registry else None
        if entry.env_kwargs and maker:
            check_booleans(entry.env_kwargs, load_env_creator(maker) if isinstance(maker, str) else maker)
    return RunSpec(entry=entry, **RunSpec.among(flags))
