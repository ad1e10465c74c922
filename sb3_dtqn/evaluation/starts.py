"""Starting scored games so that no two are alike."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from ale_py import AtariEnv
from gymnasium.spaces import flatdim
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_dtqn.envs.atari import FRAME_SKIP
from sb3_dtqn.envs.repeat_penalty import monitored
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.sb3.wrappers import abandon_games

_OPENING = 8  # random steps, which is half a second of play
_LONGEST_INTRO = 200  # steps


def is_atari(env: VecEnv) -> bool:
    return isinstance(env.unwrapped, ThreadedAtari) or env.has_attr("ale")


def start_games(env: VecEnv, seed: int) -> VecEnvObs:
    abandon_games(env)
    env.seed(seed)
    return env.reset()


class RandomOpening(VecEnvWrapper):
    """Follows each reset with random actions, which depend only on the seed.

    The emulator is deterministic, and the usual no-op starts give at most 30 different games, and often just one.
    """

    def __init__(self, venv: VecEnv, steps: int) -> None:
        super().__init__(venv)
        self.steps, self.random = steps, np.random.default_rng(0)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        self.random = np.random.default_rng(seed)
        return self.venv.seed(seed)

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        for actions in self.random.integers(flatdim(self.action_space), size=(self.steps, self.num_envs)):
            observations = self.venv.step(actions)[0]
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def with_opening(env: VecEnv) -> VecEnv:
    """Wraps an Atari game in ``RandomOpening``, and returns any other environment unchanged."""
    if is_atari(env) and (spec := env.get_attr("game_spec" if env.has_attr("game_spec") else "spec", 0)[0]):
        return RandomOpening(monitored(env), intro_steps(spec.kwargs["game"]) + _OPENING)
    return env


@cache
def intro_steps(game: str) -> int:
    """Counts the steps for which a game ignores its player: until random actions and no-ops give different screens."""
    idle, busy = (AtariEnv(game, frameskip=FRAME_SKIP, repeat_action_probability=0) for _ in range(2))
    idle.reset(seed=0)
    busy.reset(seed=0)
    for step, action in enumerate(np.random.default_rng(0).integers(flatdim(busy.action_space), size=_LONGEST_INTRO)):
        if (idle.step(0)[0] != busy.step(action)[0]).any():
            return step
    return 0  # don't wait for a game that never seems to respond
