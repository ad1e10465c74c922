"""Finds the environment of SB3's ``evaluate_policy`` or the zoo's ``enjoy``, which give ``predict`` no masks."""

import inspect
from typing import Any

from stable_baselines3.common.vec_env import VecEnv

_LOOPS = {("stable_baselines3.common.evaluation", "evaluate_policy"), ("rl_zoo3.enjoy", "enjoy")}


def calling_loop() -> tuple[VecEnv, Any, Any] | None:
    """The calling loop's environment and its last step's infos and dones, or None if neither loop is on the stack.

    The infos and dones are None before the first step.
    """
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _LOOPS:
        frame = frame.f_back
    if frame is None:
        return None
    names = frame.f_locals
    return names["env"], names.get("infos"), names.get("dones", names.get("done"))
