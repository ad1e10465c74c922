"""A vector environment that moves to worker processes when that is faster, without changing any result."""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import ismethod
from math import ceil
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_dtqn.envs.sharing import Variable, is_constant, outside_constants, process_state, resources
from sb3_dtqn.envs.worker import Group, Worker

TRIAL_STEPS = 20
LEAST_WORK = 1e-3  # seconds of work per worker and step; below this, messaging costs more than a worker saves
_LONG_STEP = 0.03  # seconds; with longer steps the learner mostly waits, so it needs no core of its own


class WorkerVecEnv(VecEnv):
    """Begins as a ``DummyVecEnv``. If ``cores`` is above 1, it times a few steps, and may then move to workers.

    It stays in this process if the steps are quick, or if the environments share state with the user's program.

    :param sources: the classes and functions that make the environments, and their arguments
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]], sources: Sequence[Any] = ()) -> None:
        self.cores = 1  # how many cores it may use, including the learner's
        self.workers: list[Worker] = []
        self.timings: list[tuple[float, float]] = []  # the wall and CPU seconds of each step of the trial
        self.variables: list[Variable] = []
        self.shared_spaces: list[gym.Space] = []
        # Only Linux forks safely, and a daemon may have no children.
        self.may_move = sys.platform == "linux" and not multiprocessing.current_process().daemon
        before = resources()
        self.local = Group([make() for make in env_fns], [])
        self.may_move &= resources() == before
        self.sources = [*sources, *(type(layer) for layer in _layers(self.local.envs[0]))]
        self.groups = [range(len(env_fns))]
        super().__init__(len(env_fns), self.local.observation_space, self.local.action_space)
        self.metadata = self.local.metadata
        self.may_move &= self.render_mode != "human"
        first, last = (env.unwrapped for env in (self.local.envs[0], self.local.envs[-1]))
        for name in ("observation_space", "action_space"):
            if first is not last and getattr(first, name) is getattr(last, name):
                self.shared_spaces.append(getattr(first, name))

    @property
    def envs(self) -> list[gym.Env]:
        """The environments. The caller may keep references to them, so reading this rules out a move to workers."""
        if self.workers:
            raise AttributeError(
                "The environments have moved to worker processes: use get_attr, set_attr and env_method, "
                "or pass vec_env='dummy'"
            )
        self.may_move = False
        return self.local.envs

    def reset(self) -> VecEnvObs:
        arguments = [([self._seeds[i] for i in group], [self._options[i] for i in group]) for group in self.groups]
        self._reset_seeds()
        self._reset_options()
        with self._watched():
            observations, infos = zip(*self._call("restart", arguments), strict=True)
        self.reset_infos = [info for group in infos for info in group]
        return _joined(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions
        if self.may_move and len(self.timings) >= TRIAL_STEPS:
            self._move()
        self._ask("advance", [(actions[group.start : group.stop],) for group in self.groups])

    def step_wait(self) -> VecEnvStepReturn:
        results = [worker.answer() for worker in self.workers] if self.workers else [self._step_here()]
        observations, rewards, dones, infos, reset_infos = map(_joined, zip(*results, strict=True))
        for i in np.flatnonzero(dones):
            self.reset_infos[i] = reset_infos[i]
        return observations, rewards, dones, infos

    def _step_here(self) -> tuple[Any, ...]:
        if not (self.may_move and self.cores > 1):
            return self.local.advance(self.actions)
        with self._watched():
            wall, cpu = time.perf_counter(), time.thread_time()
            result = self.local.advance(self.actions)
            self.timings.append((time.perf_counter() - wall, time.thread_time() - cpu))
        try:
            pickle.dumps(result[3:])
        except Exception:  # a worker couldn't send these infos back
            self.may_move = False
        return result

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Rules out a move to workers if the environments change any outside state within this context."""
        if not self.may_move:
            yield
            return
        if not self.variables:
            self._find_variables()
        before = process_state(self.shared_spaces), self._values()
        yield
        self.may_move &= before[0] == process_state(self.shared_spaces) and not self._changed(before[1])

    def _find_variables(self) -> None:
        found = outside_constants(self.sources)
        self.may_move &= found is not None
        self.variables = found or []

    def _values(self) -> list[Any]:
        return [variable.get() for variable in self.variables]

    def _changed(self, earlier: list[Any]) -> dict[int, Any]:
        pairs = enumerate(zip(self._values(), earlier, strict=True))
        # Each access to a class method creates a new bound method, so methods are compared by equality.
        return {i: now for i, (now, old) in pairs if now is not old and not (ismethod(now) and now == old)}

    def _move(self) -> None:
        """Starts workers if the timed steps show that they would help. This is decided only once."""
        self._find_variables()
        wall, cpu = (median(times) for times in zip(*self.timings, strict=True))
        n_workers = count_workers(wall, cpu, self.cores, self.num_envs) if self.may_move else 0
        self.may_move = False
        if not n_workers:
            return
        self.groups = [range(part[0], part[-1] + 1) for part in np.array_split(np.arange(self.num_envs), n_workers)]
        self.sent = self._values()
        state: Any = np.random.get_state()
        envs, seed = self.local.envs, int(state[1][0]) // 2  # reading the state doesn't advance the generator
        self.workers = [Worker(Group(envs[g.start : g.stop], self.variables), seed + g.start) for g in self.groups]

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        """Sends each worker a request. Any outside variables that the user has reassigned are sent first."""
        if self.workers and (changed := self._changed(self.sent)):
            if outside_constants(changed.values()) is None:
                names = ", ".join(self.variables[i].name for i in changed)
                raise RuntimeError(
                    f"The environments have moved to worker processes, which can't share the new value of {names} "
                    "with this one. To step them in this process, pass vec_env='dummy'"
                )
            self.sent = self._values()
            self._call("assign", [(changed,)] * len(self.workers))
        for worker, own in zip(self.workers, arguments, strict=False):
            worker.ask(method, *own)

    def _call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not self.workers:
            return [getattr(self.local, method)(*arguments[0])]
        self._ask(method, arguments)
        return [worker.answer() for worker in self.workers]

    def _each(self, indices: VecEnvIndices, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of ``DummyVecEnv`` for the environments of these indices, wherever they are."""
        chosen = [range(self.num_envs)[i] for i in self._get_indices(indices)]
        own = [[i - group.start for i in chosen if i in group] for group in self.groups]
        results = self._call("select", [(method, args, kwargs, within) for within in own])
        by_group = [iter(result or ()) for result in results]
        return [next(rest, None) for i in chosen for rest, g in zip(by_group, self.groups, strict=True) if i in g]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._each(None, "env_method", "has_wrapper_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        values = self._each(indices, "get_attr", attr_name)
        self.may_move &= all(map(is_constant, values))  # the user might change a mutable value later
        return values

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.may_move &= is_constant(value)
        self._each(indices, "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        self.may_move &= all(map(is_constant, [*args, *kwargs.values()]))
        return self._each(indices, "env_method", method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self.local.env_is_wrapped(wrapper_class, indices)  # the local copies have the same wrappers

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [image for images in self._call("get_images", [()] * len(self.groups)) for image in images]

    def close(self) -> None:
        try:
            if all(worker.process.is_alive() for worker in self.workers):
                self._call("close", [()] * len(self.groups))
        finally:
            for worker in self.workers:
                worker.stop()


def allowed_cores() -> int:
    """How many cores may be used, as limited by ``--num-threads``, ``OMP_NUM_THREADS`` and ``taskset``."""
    return min(th.get_num_threads(), len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1


def count_workers(wall: float, cpu: float, cores: int, n_envs: int) -> int:
    """How many workers are worth starting, given the wall and CPU seconds of one step of all environments."""
    if cores == 1:
        return 0
    free_cores = cores if cpu > _LONG_STEP else cores - 1
    share_busy = max(cpu / wall, 1e-3) if cpu < wall / 2 else 1.0  # environments that mostly wait can share a core
    return min(n_envs, int(wall / LEAST_WORK), ceil(free_cores / share_busy))


def _layers(env: gym.Env) -> Iterator[gym.Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)


def _joined(parts: Sequence[Any]) -> Any:
    """Concatenates the results of all groups."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {key: _joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return np.concatenate(parts)
