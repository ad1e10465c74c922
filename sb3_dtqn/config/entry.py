"""A config's settings for one environment, as a typed value."""

import re
from ast import literal_eval
from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter, signature
from math import inf
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator
from rl_zoo3.utils import ALGOS, get_class_by_name
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.config.packaged import register
from sb3_dtqn.envs.make import MAX_ENVS
from sb3_dtqn.learning.settings import BatchSize, DQNSettings, DTQNSettings, Schedule
from sb3_dtqn.typed import Count, Flag, Keywords, Settings, at_most, check_keys, copied

MAX_FRAME_STACK = 4096
SCHEDULES = ("learning_rate", "clip_range")
_GIVEN_BY_FLAGS = {"env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model"}
# The zoo treats any prefix as `lin_`, so `cos_1e-3` would silently give a linear decay. We accept only `lin_`.
_Falling = Annotated[str, Field(pattern=r"^lin_(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")]
_Rate = Annotated[
    Annotated[float, Field(ge=0, lt=inf)] | Schedule | _Falling, "a number such as 1e-4, or lin_1e-4 to fall to zero"
]
_Code = Annotated[str, Field(pattern=r"^\s*(dict|\{)")]
_Parts = Annotated[Any, "a class's dotted name with any arguments beneath it, or a list of those"]


class ZooSettings(Settings):
    """The keys of an entry that the zoo uses itself. All others go to the algorithm."""

    n_timesteps: Annotated[int | float, Field(ge=1, le=2**63), "a number of at least 1"] | None = None
    """The steps of a run, over all its environments."""
    n_envs: Annotated[Count, at_most(MAX_ENVS, 1e6)] = 1
    """How many environments are stepped together."""
    frame_stack: Annotated[Count, at_most(MAX_FRAME_STACK, 1e6)] = 1
    """How many of the last observations the agent sees."""
    normalize: Annotated[Flag | Keywords | _Code, "true, false or VecNormalize's arguments"] = False
    """Whether the environment is under `VecNormalize`."""
    env_kwargs: Keywords = {}
    """The environment's own arguments."""
    env_wrapper: _Parts = None
    """Gymnasium wrappers."""
    vec_env_wrapper: _Parts = None
    """Wrappers of the vector environment."""
    monitor_kwargs: Annotated[Keywords | _Code, "arguments by name"] = {}
    """The arguments of SB3's `Monitor`."""
    callback: _Parts = None
    """Callbacks that run in each `learn`."""


class Entry(ZooSettings, DQNSettings):
    """An entry for any algorithm. Only the ``given`` settings are passed on, so the algorithm's own defaults apply."""

    model_config = ConfigDict(extra="allow")
    policy: Any
    learning_rate: _Rate = 0.0  # type: ignore[assignment]
    batch_size: BatchSize = 32  # type: ignore[assignment]
    clip_range: _Rate = 0.0
    n_quantiles: Annotated[Count, at_most(10_000, 4_000)] = 1

    @model_validator(mode="after")
    def _names_usable_classes(self) -> Self:
        check_booleans(self.normalize, VecNormalize)
        for name in ("env_wrapper", "vec_env_wrapper", "callback"):
            for item in listed(getattr(self, name)):
                _check_part(name, item)
        return self

    @staticmethod
    def read(algo: str, values: Mapping[str, Any]) -> "Entry":
        check_keys(values, setting_names(algo), f"--algo {algo}")
        if "policy" not in values:
            raise ValueError("the entry lacks policy")
        return (DTQNEntry if algo == "dtqn" else Entry)(**as_meant(values))

    @staticmethod
    def stored(values: Mapping[str, Any]) -> "Entry":
        """Makes an entry without validation, so that a run can resume with settings that the checks would reject."""
        values = copied(as_meant(values))
        return Entry.model_construct(set(values), **values)


class DTQNEntry(Entry, DTQNSettings):
    pass


def setting_names(algo: str) -> set[str]:
    register()
    return {*ZooSettings.model_fields, *signature(ALGOS[algo]).parameters} - _GIVEN_BY_FLAGS


def apply_flags(entry: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The entry with ``--hyperparams``, ``--env-kwargs`` and ``-n`` folded in."""
    entry = {**entry, **(flags.get("hyperparams") or {})}
    if flags.get("env_kwargs"):
        entry["env_kwargs"] = {**(entry.get("env_kwargs") or {}), **flags["env_kwargs"]}
    if flags.get("n_timesteps", -1) != -1:
        entry["n_timesteps"] = flags["n_timesteps"]
    return as_meant(entry)


def as_meant(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Converts an entry's values to the types that the user meant.

    YAML reads ``5,000`` and ``(4, "step")`` as strings, and ``1e5`` as a float. Zoo settings that are None are dropped,
    because the zoo treats them as unset.
    """
    values = {key: _as_meant(value) for key, value in entry.items()}
    return {key: value for key, value in values.items() if value is not None or key not in ZooSettings.model_fields}


def _as_meant(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", value):
        return int(value.replace(",", ""))
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = literal_eval(value) if re.fullmatch(r"None|\(.*\)", value) else float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return list(value) if isinstance(value, tuple) else value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _check_part(name: str, item: Any) -> None:
    """Checks a wrapper or callback, which is given as a dotted name or as ``{name: arguments}``."""
    if isinstance(item, dict) and (len(item) != 1 or not isinstance(next(iter(item.values())), dict)):
        raise ValueError(f"{name} takes a class's name, with any arguments indented beneath it, not {item}")
    path, arguments = next(iter(item.items())) if isinstance(item, dict) else (item, {})
    if not isinstance(path, str):
        return  # a class or an instance, from Python
    try:
        parameters = signature(get_class_by_name(path)).parameters
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{name} names {path}, which can't be imported as package.Class ({error})") from error
    if not any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_keys(arguments, parameters, path)
    check_booleans(arguments, get_class_by_name(path))


def check_booleans(arguments: Any, owner: Any) -> None:
    """Rejects strings for ``owner``'s boolean parameters, since third-party code would treat ``"false"`` as true."""
    for key, value in arguments.items() if isinstance(arguments, dict) else ():
        parameter = signature(owner).parameters.get(key)
        if parameter and isinstance(parameter.default, bool) and isinstance(value, str):
            raise ValueError(f"{key} must be True or False, not {value!r}")
