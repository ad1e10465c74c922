"""Helpers that rely on the internals of SB3's environment wrappers."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import Any

from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.type_aliases import AtariResetReturn, AtariStepReturn
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    unwrap_vec_wrapper,
)
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices


class LifeLossTerminal(EpisodicLifeEnv):
    """SB3's ``EpisodicLifeEnv``, except that only an unseeded reset right after a lost life continues the game."""

    def step(self, action: int) -> AtariStepReturn:
        result = super().step(action)
        self.was_real_done = self.was_real_done or not result[2]
        return result

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        self.was_real_done = self.was_real_done or kwargs.get("seed") is not None
        result = super().reset(**kwargs)
        self.was_real_done = True
        return result


def abandon_games(env: VecEnv) -> None:
    """Makes the next reset start a new game. SB3's life-loss wrapper would otherwise continue the last one."""
    if all(env.env_is_wrapped(EpisodicLifeEnv)):
        env.env_method("set_wrapper_attr", "was_real_done", True)


def running_score(env: VecEnv, index: int) -> float:
    """The raw score of an unfinished game, from its ``VecMonitor`` or ``Monitor``."""
    if isinstance(monitor := unwrap_vec_wrapper(env, VecMonitor), VecMonitor):
        return float(monitor.episode_returns[index])
    return float(sum(env.get_attr("rewards", index)[0]))


def stack_depth(env: VecEnv) -> int:
    """How many frames its ``VecFrameStack`` holds, and 1 without one."""
    stack = unwrap_vec_wrapper(env, VecFrameStack)
    return stack.stacked_obs.n_stack if isinstance(stack, VecFrameStack) else 1


def take_seeds(env: VecEnv) -> Sequence[int | None]:
    """Returns the seeds that ``env.seed`` left for the next reset, and clears them so that they are used once."""
    seeds = env._seeds
    env._reset_seeds()
    return seeds


def chosen(env: VecEnv, indices: VecEnvIndices) -> list[int]:
    """The environments that an ``indices`` argument stands for."""
    return list(env._get_indices(indices))


def copy_normalization(source: VecEnv, target: VecEnv) -> None:
    """Copies the ``VecNormalize`` statistics from ``source`` to ``target``.

    SB3's ``sync_envs_normalization`` fails unless both have the same wrappers in the same order.
    """
    for theirs, ours in zip(_normalizers(source), _normalizers(target), strict=False):
        vars(ours).update(deepcopy({name: vars(theirs)[name] for name in vars(theirs).keys() & {"obs_rms", "ret_rms"}}))


def _normalizers(env: VecEnv) -> Iterator[VecNormalize]:
    while isinstance(env, VecEnvWrapper):
        if isinstance(env, VecNormalize):
            yield env
        env = env.venv
