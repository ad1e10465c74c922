"""Subprocess environments that run outside our process group.

SB3's subprocesses share the group, so a Ctrl-C or SIGTERM sent to it would end them before we can checkpoint.
"""

import multiprocessing
import os
import threading
from collections.abc import Callable
from functools import partial

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv


def _end_with_parent() -> None:
    """Exits when the parent dies. The pipes wouldn't show that, because forked siblings hold each other's open."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def detach() -> None:
    """Takes this subprocess out of its parent's group, and ends it when the parent dies."""
    if os.name == "posix":
        os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _detached(make_env: Callable[[], gym.Env]) -> gym.Env:
    detach()
    return make_env()


class DetachedVecEnv(SubprocVecEnv):
    """A ``SubprocVecEnv`` whose workers get no signals sent to our group. They end on ``close`` or when we exit."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        super().__init__([partial(_detached, make_env) for make_env in env_fns], start_method)
