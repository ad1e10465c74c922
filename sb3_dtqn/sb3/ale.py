"""Running the emulator beneath its Python wrappers, which otherwise cost almost as much as it does."""

from collections.abc import Sequence
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
from ale_py import AtariEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.atari_wrappers import (
    EpisodicLifeEnv,
    FireResetEnv,
    MaxAndSkipEnv,
    NoopResetEnv,
    StickyActionEnv,
)
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor


def take_frameskip(game: AtariEnv) -> object:
    """Makes the game play one frame a step, and returns the ``frameskip`` that it had."""
    frameskip, game._frameskip = game._frameskip, 1
    return frameskip


def can_run_unseen(env: gym.Env) -> bool:
    """Whether ``run_unseen`` is safe: ``env`` is a ``Monitor``, and no wrapper inside it needs to see every frame."""
    inner: Any = env.env if type(env) is Monitor else None
    while type(inner) in (OrderEnforcing, PassiveEnvChecker):
        inner = inner.env
    return type(inner) is AtariEnv and not inner.continuous


def run_unseen(monitor: Any, game: Any, action: int, frames: int) -> float:
    """Plays frames without drawing them, and records their rewards in the monitor. Follow it with an ordinary step.

    If the game ends on the way, that step reports it: the emulator does nothing more after the end.
    """
    total, ale, button, rewards = 0.0, game.ale, game._action_set[action], monitor.rewards
    for _ in range(frames):
        reward = float(ale.act(button))
        total += reward
        if ale.game_over():
            rewards[-1] += reward  # the ordinary step counts this frame
            break
        rewards.append(reward)
        monitor.total_steps += 1
    return total


class FramePlayer:
    """Repeats an action for several frames and stores each as palette indices, avoiding RGB rendering where it can."""

    before_last: np.ndarray | None = None  # if set to an array, it receives the second-to-last frame in RGB

    def __init__(self, env: gym.Env) -> None:
        inner = env.env if isinstance(env, NoopResetEnv) else env
        self.env, self.game, self.monitor = env, env.unwrapped, inner if can_run_unseen(inner) else None

    def play(self, action: int, frames: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """Fills ``frames`` (frames, height, width). Returns the reward, terminated, truncated and info."""
        game: Any = self.game
        total, terminated, truncated, info = 0.0, False, False, None
        for frame in frames:
            if self.before_last is not None:
                game.ale.getScreenRGB(self.before_last)
            if not (terminated or truncated):
                if self.monitor is not None:
                    total += run_unseen(self.monitor, game, action, 1)
                if self.monitor is None or game.ale.game_over():
                    _, reward, terminated, truncated, info = self.env.step(action)
                    total += float(reward)
            game.ale.getScreen(frame)
        return total, terminated, truncated, info or game._get_info()


class BareGame:
    """Plays an environment's emulator directly, by the same rules as its wrappers but without drawing any frame.

    The wrappers' state goes out of date, so give the environment a full reset afterwards.

    :param wrappers: those around the game, outermost first
    """

    def __init__(self, game: Any, wrappers: Sequence[Any]) -> None:
        def each(kind: type) -> list[Any]:
            return [wrapper for wrapper in wrappers if isinstance(wrapper, kind)]

        self.ale, self.buttons, self.frames = game.ale, game._action_set, game._frameskip
        for skipper in each(MaxAndSkipEnv):
            self.frames *= skipper._skip
        # Where a lost life ends an episode, the wrappers' reset presses these before the player's next turn.
        fires = [1, 2] if each(FireResetEnv) else [wrapper.fire for wrapper in wrappers if "fire" in vars(wrapper)]
        self.after_lost_life = [0, *fires] if each(EpisodicLifeEnv) else []
        self.rules = dict(  # everything that determines a game, except its seed and its player
            emulator=ale_py.__version__,
            game={name: value for name, value in game.spec.kwargs.items() if name != "render_mode"},
            frames=self.frames,
            noops=[wrapper.override_num_noops or wrapper.noop_max for wrapper in each(NoopResetEnv)],
            wrappers=[type(wrapper).__name__ for wrapper in wrappers],
        )

    @classmethod
    def beneath(cls, env: VecEnv) -> "BareGame | None":
        """The first environment's game, or None unless it is Atari and the effect of all its wrappers is known."""
        wrappers: list[Any] = []
        inner: Any = env
        while isinstance(inner, VecEnvWrapper | DummyVecEnv | gym.Wrapper):
            wrappers.append(inner)
            if isinstance(inner, gym.Wrapper):
                inner = inner.env
            else:
                inner = inner.venv if isinstance(inner, VecEnvWrapper) else inner.envs[0]
        scorer = next((wrapper for wrapper in wrappers if isinstance(wrapper, Monitor | VecMonitor)), None)
        if not (isinstance(scorer, Monitor) and can_run_unseen(scorer) and all(map(_is_known, wrappers))):
            return None
        return cls(inner, wrappers) if inner.spec and isinstance(inner._frameskip, int) else None

    def snapshot(self) -> ale_py.ALEState:
        return self.ale.cloneState(include_rng=True)

    def play(self, start: ale_py.ALEState, cycle: Sequence[int], max_steps: int) -> tuple[float, int, bool]:
        """Repeats ``cycle`` from ``start``. Returns the score gained, the steps, and whether the game was truncated."""
        ale, score, steps = self.ale, 0.0, 0
        ale.restoreState(start)
        lives = ale.lives()
        while steps < max_steps and not ale.game_over():
            score += self._press(cycle[steps % len(cycle)])
            steps += 1
            if 0 < ale.lives() < lives:
                score += sum(map(self._press, self.after_lost_life))
            lives = ale.lives()
        return score, steps, not ale.game_over(with_truncation=False)

    def _press(self, action: int) -> int:
        return sum(map(self.ale.act, [self.buttons[action]] * self.frames))


def _is_known(wrapper: Any) -> bool:
    if isinstance(wrapper, OrderEnforcing | PassiveEnvChecker | gym.ObservationWrapper):
        return True
    package = type(wrapper).__module__.partition(".")[0]
    return package in ("sb3_dtqn", "stable_baselines3") and not isinstance(wrapper, StickyActionEnv)
