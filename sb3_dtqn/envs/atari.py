"""Atari preprocessing as one wrapper, for Python and for the zoo's YAML files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ale_py
import cv2
import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import (
    ClipRewardEnv,
    FireResetEnv,
    MaxAndSkipEnv,
    NoopResetEnv,
    WarpFrame,
)
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import AtariResetReturn, AtariStepReturn

from sb3_dtqn.checks import check_choice, check_flag
from sb3_dtqn.envs.joystick import ShowAction
from sb3_dtqn.sb3.ale import can_run_unseen, run_unseen, take_frameskip
from sb3_dtqn.sb3.wrappers import LifeLossTerminal

FRAME_SKIP = 4
NOOP_MAX = 30
SIDE = 84
PAPER_HEIGHT = 110  # before the centre crop


@dataclass(frozen=True)
class Protocol:
    terminal_on_life_loss: bool
    clip_reward: bool
    fire_on_reset: bool
    centre_crop: bool
    move_on_reset: bool = True  # take a second action after FIRE, as the zoo does; it does harm in some games
    show_action: bool = False


_PROTOCOLS = {
    "standard": Protocol(terminal_on_life_loss=True, clip_reward=True, fire_on_reset=True, centre_crop=False),
    "paper": Protocol(terminal_on_life_loss=False, clip_reward=False, fire_on_reset=False, centre_crop=True),
}


def get_protocol(preprocessing: str = "standard", **overrides: bool) -> Protocol:
    check_choice("preprocessing", preprocessing, _PROTOCOLS)
    for name, value in overrides.items():
        check_choice("an override of the preprocessing", name, vars(_PROTOCOLS[preprocessing]))
        check_flag(name, value)
    return replace(_PROTOCOLS[preprocessing], **{name: bool(value) for name, value in overrides.items()})


def frames_per_step(frameskip: object) -> int:
    """How many emulator frames one step takes, given the ``frameskip`` that the environment was made with."""
    if not isinstance(frameskip, int):
        raise ValueError(
            f"This Atari id skips a random number of frames {frameskip}. Use <Game>NoFrameskip-v4 or ALE/<Game>-v5."
        )
    return frameskip if frameskip > 1 else FRAME_SKIP


def check_discrete(continuous: bool) -> None:
    if continuous:
        raise ValueError(
            "Our Atari wrappers press the joystick's buttons, so leave continuous=True out. "
            "For continuous actions, use SB3's SAC or PPO under gymnasium.wrappers.AtariPreprocessing."
        )


def lost_life(before: Any, after: Any, most: Any) -> Any:
    """Whether a life was lost. ``most`` is the most lives that the game has shown.

    A game without lives reports one life until it ends, even in a win, so a drop counts only if ``most`` is above 1.
    """
    return (after < before) & (most > 1)


def crop_centre(frames: np.ndarray) -> np.ndarray:
    """(..., 110, 84, 1) -> (..., 84, 84, 1)"""
    top = (PAPER_HEIGHT - SIDE) // 2
    return frames[..., top : top + SIDE, :, :]


class _MaxAndSkip(MaxAndSkipEnv):
    """SB3's wrapper, but faster: OpenCV takes the maximum, and skipped frames aren't drawn."""

    def __init__(self, env: gym.Env, skip: int) -> None:
        super().__init__(env, skip)
        self.game: Any = env.unwrapped
        inner = env.env if isinstance(env, NoopResetEnv) else env
        self.monitor: Any = inner if can_run_unseen(inner) else None
        self.unseen_frames, self.earlier = skip - 1, np.zeros(env.observation_space.shape or (), np.uint8)

    def step(self, action: int) -> AtariStepReturn:
        if self.monitor is None:
            return super().step(action)
        unseen = run_unseen(self.monitor, self.game, action, self.unseen_frames)
        self.game.ale.getScreenRGB(self.earlier)
        frame, reward, terminated, truncated, info = self.monitor.step(action)
        return cv2.max(self.earlier, frame), unseen + float(reward), terminated, truncated, info


class _MarkLostLives(gym.Wrapper):
    """Puts ``lost_life`` in the info of a step that loses one."""

    most = 0  # the most lives seen so far

    def step(self, action: int) -> AtariStepReturn:
        ale = self.unwrapped.ale  # type: ignore[attr-defined]
        before = ale.lives()
        result = self.env.step(action)
        self.most = max(self.most, before)
        if lost_life(before, ale.lives(), self.most):
            result[4]["lost_life"] = True
        return result


class _FireOnly(gym.Wrapper):
    """Presses only FIRE on reset. SB3's wrapper takes a second action too, and rejects board games that lack NOOP."""

    def __init__(self, env: gym.Env, fire: int) -> None:
        super().__init__(env)
        self.fire = fire

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        self.env.reset(**kwargs)
        frame, _, terminated, truncated, info = self.env.step(self.fire)
        return self.env.reset() if terminated or truncated else (frame, info)


class _PaperFrame(WarpFrame):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env, width=SIDE, height=PAPER_HEIGHT)
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)

    def observation(self, frame: np.ndarray) -> np.ndarray:
        return crop_centre(super().observation(frame))


class AtariRules(gym.Wrapper):
    """The Atari wrappers that pixels and sprites share: random starts, frame skip, lives and reward clipping.

    :param observe: takes the game and the frame skip, and returns a wrapper that skips frames and makes the observation
    """

    def __init__(self, env: gym.Env, protocol: Protocol, observe: Callable[[gym.Env, int], gym.Env]) -> None:
        game, name = env.unwrapped, type(self).__name__
        if not isinstance(game, ale_py.AtariEnv):
            raise ValueError(f"{name} needs an Atari game, such as BreakoutNoFrameskip-v4, not {game}")
        check_discrete(game.continuous)
        if env.observation_space.shape != (*game.ale.getScreenDims(), 3):
            raise ValueError(
                f"{name} needs the raw colour screen, not shape {env.observation_space.shape}: "
                "leave obs_type at 'rgb', and apply no other preprocessing first. With 'ram', leave this wrapper out."
            )
        # Turn off the built-in frame skip of v5 ids. It would multiply with ours, and takes no maximum over two frames.
        skip = frames_per_step(take_frameskip(game))
        self.game_spec, self.protocol = game.spec, protocol  # `make_twin` copies the game from these

        if not is_wrapped(env, Monitor):  # otherwise SB3 would add one outermost, and report clipped rewards per life
            env = Monitor(env)
        actions = game.get_action_meanings()
        env = _MarkLostLives(observe(NoopResetEnv(env, NOOP_MAX) if "NOOP" in actions else env, skip))
        if protocol.terminal_on_life_loss:
            env = LifeLossTerminal(env)
        if protocol.fire_on_reset and "FIRE" in actions:
            moves = protocol.move_on_reset and "NOOP" in actions
            env = FireResetEnv(env) if moves else _FireOnly(env, actions.index("FIRE"))
        env = self._finish(env, actions)
        super().__init__(ClipRewardEnv(env) if protocol.clip_reward else env)

    def _finish(self, env: gym.Env, actions: list[str]) -> gym.Env:
        """Lets a subclass add the wrappers that needn't process the steps taken during a reset."""
        return env


class AtariPreprocessing(AtariRules):
    """Grey 84x84 uint8 frames, four emulator frames a step, for ``*NoFrameskip-v4`` and ``ALE/*-v5`` alike.

    :param env: an Atari environment
    :param preprocessing: ``"standard"`` (the RL Zoo's) or ``"paper"`` (centre crop, raw rewards, whole games)
    :param overrides: ``terminal_on_life_loss``, ``clip_reward``, ``fire_on_reset``, ``move_on_reset``, ``centre_crop``,
        ``show_action``
    """

    def __init__(self, env: gym.Env, preprocessing: str = "standard", **overrides: bool) -> None:
        super().__init__(env, get_protocol(preprocessing, **overrides), _MaxAndSkip)

    def _finish(self, env: gym.Env, actions: list[str]) -> gym.Env:
        env = _PaperFrame(env) if self.protocol.centre_crop else WarpFrame(env, SIDE, SIDE)
        return ShowAction(env, actions) if self.protocol.show_action else env
