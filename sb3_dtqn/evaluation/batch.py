"""Playing several scored games at once. A small network takes hardly longer for ten screens than for one."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_dtqn.sb3.wrappers import chosen

_LARGEST_BATCH = 16  # in a larger batch, many finished games would wait for the longest one


def batch_size(n_games: int) -> int:
    """How many games to play at once, so that the batches are equally full."""
    return ceil(n_games / ceil(n_games / _LARGEST_BATCH))


def joined(batches: Sequence[Any]) -> Any:
    """Concatenates several batches of observations."""
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


class GameBatch(VecEnv):
    """Joins vector environments of one game each into one. Only those marked in ``playing`` take steps."""

    def __init__(self, envs: Sequence[VecEnv]) -> None:
        self.envs, self.playing = envs, np.ones(len(envs), bool)
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return [env.seed(None if seed is None else seed + i)[0] for i, env in enumerate(self.envs)]

    def reset(self) -> VecEnvObs:
        self.playing[:] = True
        self.observations = [env.reset() for env in self.envs]
        self.infos = self.reset_infos = [env.unwrapped.reset_infos[0] for env in self.envs]
        return joined(self.observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        infos = list(self.infos)  # a finished game keeps its last info, which may hold its action mask
        for i in np.flatnonzero(self.playing).tolist():
            self.observations[i], (rewards[i],), (dones[i],), (infos[i],) = self.envs[i].step(self.actions[i : i + 1])
        self.infos, self.reset_infos = infos, [env.unwrapped.reset_infos[0] for env in self.envs]
        return joined(self.observations), rewards, dones, infos

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [self.envs[i].get_attr(attr_name)[0] for i in chosen(self, indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for i in chosen(self, indices):
            self.envs[i].set_attr(attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [self.envs[i].env_method(method_name, *args, **kwargs)[0] for i in chosen(self, indices)]

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return [self.envs[i].env_is_wrapped(wrapper_class)[0] for i in chosen(self, indices)]


def playing_flags(env: VecEnv) -> np.ndarray:
    """Returns a flag for each environment, true while its game is being played.

    Clearing a flag stops that game in a ``GameBatch``. Any other vector environment steps all of its games regardless.
    """
    batch = env.unwrapped
    return batch.playing if isinstance(batch, GameBatch) else np.ones(env.num_envs, bool)
