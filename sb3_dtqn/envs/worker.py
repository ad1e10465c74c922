"""One worker process, and the environments that it steps."""

import gc
import multiprocessing
import pickle
import random
import signal
import time
import traceback
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper, VecEnvObs

from sb3_dtqn.envs.sharing import Variable
from sb3_dtqn.sb3.subproc import detach


class Group(DummyVecEnv):
    """The environments of one process."""

    def __init__(self, envs: Sequence[gym.Env], variables: list[Variable]) -> None:
        super().__init__([lambda env=env: env for env in envs])  # type: ignore[misc]
        self.variables = variables

    def restart(self, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[VecEnvObs, list[dict]]:
        self._seeds, self._options = seeds, options
        return self.reset(), self.reset_infos

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        return *self.step(actions), self.reset_infos

    def select(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], indices: list[int]) -> Any:
        return getattr(self, method)(*args, indices=indices, **kwargs)

    def assign(self, values: dict[int, Any]) -> None:
        for index, value in values.items():
            self.variables[index].set(value)


class Worker:
    """A forked process. It takes its environments along as they are, so they needn't be picklable."""

    cpu_seconds = 0.0  # of all workers so far

    def __init__(self, group: Group, seed: int) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, group, seed), daemon=True)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Python 3.12's, about threads
            self.process.start()
        other_end.close()
        self.unanswered = 0
        self.stop = weakref.finalize(self, _stop, self.process)

    def ask(self, method: str, *args: Any) -> None:
        with suppress(OSError):  # if it has died, `answer` says so
            self.pipe.send(CloudpickleWrapper((method, args)))  # which can send a lambda
        self.unanswered += 1

    def answer(self) -> Any:
        """To the last request. An error may have left earlier ones unread."""
        while self.unanswered:
            try:
                result, seconds = self.pipe.recv()
            except (EOFError, OSError):
                self.process.join()
                raise RuntimeError(
                    f"A process that steps environments has ended, with exit code {self.process.exitcode}. "
                    "To step them in this process, pass vec_env='dummy'"
                ) from None
            self.unanswered -= 1
            Worker.cpu_seconds += seconds
        if isinstance(result, BaseException):
            raise result
        return result


def _stop(process: Any) -> None:
    process.kill()
    process.join()


def _serve(pipe: Any, group: Group, seed: int) -> None:
    gc.freeze()  # or collecting the parent's garbage would delete its temporary files
    detach()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # the parent's handlers would write checkpoints
    th.set_num_threads(1)
    random.seed(seed)  # or all workers would draw the same numbers, should an environment begin to use these
    np.random.seed(seed)
    counted = time.process_time()
    while True:
        method, args = pipe.recv().var
        before = counted
        try:
            try:
                result = getattr(group, method)(*args)
            finally:  # it ends by being killed, so what an environment has printed mustn't wait
                print(end="", flush=True)
            pipe.send((result, (counted := time.process_time()) - before))
        except BaseException as error:
            pipe.send((_portable(error), 0.0))


def _portable(error: BaseException) -> BaseException:
    """The error in a form that can be sent, with its traceback as a note."""
    text = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"It was raised in a worker process:\n{text}")
    return error
