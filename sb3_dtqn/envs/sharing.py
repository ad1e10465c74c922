"""What an environment's code shares with the rest of the user's program, of which a worker would have only a copy."""

import inspect
import random
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium.envs.registration import EnvSpec

_LIBRARIES = [Path(__file__).parents[1]] + [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_UNFIT_FOR_FORKS = ("asyncio", "grpc", "jax", "multiprocessing", "socket", "tensorflow", "threading", "torch")


class Variable(NamedTuple):
    """A global, a class's attribute, or a variable that a function has closed over."""

    owner: Any  # a dict of globals, a class, a module or a cell
    name: str

    def get(self) -> Any:
        return self.owner.get(self.name) if isinstance(self.owner, dict) else getattr(self.owner, self.name, None)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        else:
            setattr(self.owner, self.name, value)


def is_constant(value: Any) -> bool:
    """Whether a copy is as good as the value itself."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if is_dataclass(value) and vars(type(value)).get("__dataclass_params__", None):
        return isinstance(value, EnvSpec) or type(value).__dataclass_params__.frozen  # type: ignore[union-attr]
    return value is None or isinstance(value, Number | str | bytes | range | Enum | np.generic | np.dtype | gym.Space)


def outside_constants(sources: Iterable[Any]) -> list[Variable] | None:
    """The variables outside an environment that the user's own code for it reads, if all hold constants.

    It gives None if one holds anything else, such as a list that a callback might change, or an opponent's model.

    :param sources: the classes and functions that make the environment, and their arguments
    """
    variables: list[Variable] = []
    pending, visited = list(sources), {}
    while pending:
        value = pending.pop()
        if id(value) in visited or is_constant(value):
            continue
        visited[id(value)] = value
        if isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, property):
            pending += [value.fget, value.fset]
        elif not (inspect.isroutine(value) or isinstance(value, type | ModuleType | np.ufunc)):
            return None
        elif inspect.ismethod(value):
            pending += [value.__self__, value.__func__]
        elif _home(value).partition(".")[0] in _UNFIT_FOR_FORKS:
            return None
        elif not _is_from_library(value):
            named = list(_named_by(value))
            variables += named
            pending += [variable.get() for variable in named]
            pending += getattr(value, "__bases__", None) or getattr(value, "__defaults__", None) or ()
    return variables


def _home(value: Any) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _is_from_library(value: Any) -> bool:
    if _home(value) == "__main__":
        return False
    try:
        path = Path(inspect.getfile(value))
    except (TypeError, OSError):  # it is built in, or compiled
        return True
    return any(path.is_relative_to(folder) for folder in _LIBRARIES)


def _named_by(value: Any) -> Iterator[Variable]:
    if isinstance(value, FunctionType):
        yield from (Variable(value.__globals__, name) for name in _names(value.__code__) if name in value.__globals__)
        cells: tuple[CellType, ...] = value.__closure__ or ()
        yield from (Variable(cell, "cell_contents") for cell in cells)
    else:  # a class or a module
        own = (name for name in vars(value) if callable(getattr(value, name, None)) or not name.startswith("__"))
        yield from (Variable(value, name) for name in own if name not in ("metadata", "_abc_impl"))


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def process_state(shared_spaces: Iterable[gym.Space]) -> list[Any]:
    """What changes if an environment draws from a generator that isn't its own, or starts a thread."""
    _, key, position, *_ = np.random.get_state()
    generators = [space.np_random.bit_generator.state for space in shared_spaces]
    torch_state = th.get_rng_state().numpy().tobytes()
    return [
        random.getstate(),
        np.array(key).tobytes(),
        position,
        torch_state,
        generators,
        psutil.Process().num_threads(),
    ]
