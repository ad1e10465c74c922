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
    """A forked process that steps environments. It inherits them through the fork, so they needn't be picklable."""

    cpu_seconds = 0.0  # the total over all workers so far

    def __init__(self, group: Group, seed: int) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end, group, seed), daemon=True)
        # Python 3.12 warns about forking a process that has threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.process.start()
        other_end.close()
        self.unanswered = 0
        self.stop = weakref.finalize(self, _stop, self.process)

    def ask(self, method: str, *args: Any) -> None:
        with suppress(OSError):  # if the worker has died, `answer` reports that
            self.pipe.send(CloudpickleWrapper((method, args)))  # unlike pickle, cloudpickle can send a lambda
        self.unanswered += 1

    def answer(self) -> Any:
        """Returns the reply to the last request, skipping any earlier replies that an error left unread."""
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
    gc.freeze()  # collecting garbage inherited from the parent would delete the parent's temporary files
    detach()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)  # the parent's handlers would write checkpoints
    th.set_num_threads(1)
    # Each worker gets its own seed, in case an environment starts to use the global generators. Otherwise all workers
    # would draw the same numbers.
    random.seed(seed)
    np.random.seed(seed)
    counted = time.process_time()
    while True:
        method, args = pipe.recv().var
        before = counted
        try:
            try:
                result = getattr(group, method)(*args)
            finally:  # a worker is stopped by a kill, which would lose any output that isn't flushed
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
