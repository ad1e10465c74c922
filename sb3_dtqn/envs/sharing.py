"""Detects state that an environment shares with the rest of the user's program. A worker would have only a copy."""

import dis
import inspect
import random
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from itertools import pairwise
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.monitor import Monitor

_LIBRARIES = [Path(__file__).parents[1]] + [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_UNFIT_FOR_FORKS = ("asyncio", "grpc", "jax", "multiprocessing", "socket", "tensorflow", "threading", "torch")
_GENERATOR_MAKERS = ("default_rng", "Generator", "RandomState", "SeedSequence", "PCG64", "Random")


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
    """Whether the value counts as immutable, so that a worker's copy behaves the same as the original."""
    if isinstance(value, tuple | frozenset):
        return all(map(is_constant, value))
    if is_dataclass(value) and vars(type(value)).get("__dataclass_params__", None):
        return isinstance(value, EnvSpec) or type(value).__dataclass_params__.frozen  # type: ignore[union-attr]
    return value is None or isinstance(value, Number | str | bytes | range | Enum | np.generic | np.dtype | gym.Space)


def outside_constants(sources: Iterable[Any]) -> list[Variable] | None:
    """Lists the outside variables that the user's environment code reads, provided that they all hold constants.

    Returns None if a variable holds anything else, such as a list that a callback might change or an opponent's model.
    It also returns None if the code assigns to an outside variable or draws from a global random generator.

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
            if isinstance(value, FunctionType) and _reaches_out(value, named):
                return None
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
        names = {each.argval for each in _instructions(value.__code__) if each.opname == "LOAD_GLOBAL"}
        yield from (Variable(value.__globals__, name) for name in names & value.__globals__.keys())
        cells: tuple[CellType, ...] = value.__closure__ or ()
        yield from (Variable(cell, "cell_contents") for cell in cells)
    else:  # a class or a module
        own = (name for name in vars(value) if callable(getattr(value, name, None)) or not name.startswith("__"))
        yield from (Variable(value, name) for name in own if name not in ("metadata", "_abc_impl"))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _reaches_out(function: FunctionType, variables: list[Variable]) -> bool:
    """Whether the function may change outside state, use a global random generator, or read a placeholder.

    It inspects the bytecode, because the few trial steps of ``WorkerVecEnv`` would miss code that runs only rarely.
    """
    values = [variable.get() for variable in variables]
    if any(value is None for value in values):  # None is a placeholder for an object such as an opponent
        return True
    if any(isinstance(getattr(value, "__self__", None), random.Random | np.random.RandomState) for value in values):
        return True
    name_before = None
    for first, second in pairwise(_instructions(function.__code__)):
        is_nonlocal = first.opname == "STORE_DEREF" and first.argval in function.__code__.co_freevars
        sets_attribute = first.opname == "LOAD_GLOBAL" and second.opname in ("STORE_ATTR", "COPY")
        if first.opname == "STORE_GLOBAL" or is_nonlocal or sets_attribute:
            return True
        # random.choice and np.random.rand use a global generator, and self.np_random.random doesn't.
        is_module = first.argval == "random" and (first.opname == "LOAD_GLOBAL" or name_before in ("np", "numpy"))
        if is_module and second.argval not in _GENERATOR_MAKERS:
            return True
        name_before = first.argval
    return False


def resources() -> tuple[int, set[str]]:
    """The number of threads, and the files open for writing. A fork would lose the threads and garble the files."""
    process = psutil.Process()
    written = {file.path for file in process.open_files() if getattr(file, "mode", "r") != "r"}
    return process.num_threads(), {
        path for path in written if not path.endswith(Monitor.EXT)
    }  # Monitor's files are safe, because it flushes every line


def process_state(shared_spaces: Iterable[gym.Space]) -> list[Any]:
    """A snapshot that changes if an environment uses a shared random generator, starts a thread or opens a file."""
    _, key, position, *_ = np.random.get_state()
    generators = [space.np_random.bit_generator.state for space in shared_spaces]
    torch_state = th.get_rng_state().numpy().tobytes()
    return [random.getstate(), np.array(key).tobytes(), position, torch_state, generators, resources()]
