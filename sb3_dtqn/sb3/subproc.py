"""SB3's subprocesses share our process group, so a Ctrl-C or a SIGTERM to it ends them before we can checkpoint."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from functools import partial

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv


def _end_with_parent() -> None:
    """Forked processes hold each other's pipes open, so those would never tell them."""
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
    """Its processes get no signal meant for the group. They end when it closes, or when its process dies."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]], start_method: str | None = None) -> None:
        super().__init__([partial(_detached, make_env) for make_env in env_fns], start_method)
