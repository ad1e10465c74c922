"""Hides the parts of a Dict observation that an older model was trained without.

A model of format 1 never saw lists, and one before format 3 never saw ``OneOf`` or ``Graph`` parts.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class _WithoutLists(VecEnvWrapper):
    def reset(self) -> Any:
        return self._kept(self.venv.reset())

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for i in np.flatnonzero(dones):
            infos[i]["terminal_observation"] = self._kept(infos[i]["terminal_observation"])
        return self._kept(observations), rewards, dones, infos

    def _kept(self, observations: Any) -> Any:
        return {key: observations[key] for key in self.observation_space}  # type: ignore[attr-defined]


def without_unseen_lists(env: VecEnv, seen: Collection[str]) -> VecEnv:
    """:param seen: the keys of the model's observations"""
    parts = getattr(env.observation_space, "spaces", {})
    encoded = {key for key, part in parts.items() if vars(part).keys() & {"sequence", "one_of", "graph"}}
    kept = [(key, part) for key, part in parts.items() if key in seen or key not in encoded]
    return env if len(kept) == len(parts) else _WithoutLists(env, spaces.Dict(kept))
