"""An Atari game as a list of the things on its screen."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.env_util import unwrap_wrapper
from stable_baselines3.common.type_aliases import AtariResetReturn, AtariStepReturn

from sb3_dtqn.checks import check_choice, check_count, check_limit
from sb3_dtqn.envs.atari import AtariRules, get_protocol
from sb3_dtqn.envs.joystick import switches
from sb3_dtqn.sb3.ale import FramePlayer
from sb3_dtqn.spaces import MAX_PIECES, N_COLUMNS, N_PRESSED, N_SWITCHES, sprite_space

MAX_SPRITES = 56
# The sprite finder's version. Version 1 keeps the palette's low bit, so it tells a colour apart from the grey that a
# PAL console sometimes shows for it.
VERSION = 2
_RULES = ("terminal_on_life_loss", "clip_reward", "fire_on_reset", "move_on_reset")


class _FindSprites(MaxAndSkipEnv):
    """Skips frames and finds sprites. It subclasses ``MaxAndSkipEnv`` so that code that looks for one finds it."""

    def __init__(self, env: gym.Env, skip: int, max_sprites: int, version: int) -> None:
        from sb3_dtqn.envs import tracking  # imported late, because numba takes a second to import

        if inner := unwrap_wrapper(env, gym.ObservationWrapper) or unwrap_wrapper(env, gym.ActionWrapper):
            raise ValueError(f"AtariSprites reads the emulator itself, past {inner.class_name()}: put that outside it")
        if unwrap_wrapper(env, MaxAndSkipEnv):
            raise ValueError("AtariSprites skips frames itself: leave MaxAndSkipEnv out")
        super().__init__(env, skip)
        game: Any = env.unwrapped
        self.ale = game.ale
        self.version = version
        self.find, self.no_tracks = tracking.find_sprites, tracking.no_tracks()
        self.player, self.switches = FramePlayer(env), switches(game.get_action_meanings())
        self.frames = np.zeros((skip, *self.ale.getScreenDims()), np.uint8)
        self.observation_space: Any = sprite_space(max_sprites)
        self.tracks, self.pressed = self.no_tracks, np.zeros(N_PRESSED, np.int16)

    def reset(self, **kwargs: Any) -> AtariResetReturn:
        _, info = self.env.reset(**kwargs)
        self.player.before_last = None
        self.frames[:], self.tracks, self.pressed[:] = self.ale.getScreen(), self.no_tracks, 0
        return self._observe(), info

    def step(self, action: int) -> AtariStepReturn:
        outcome = self.player.play(action, self.frames)
        self.pressed = np.concatenate([self.switches[action], self.pressed[:-N_SWITCHES]])
        return self._observe(), *outcome

    def render(self) -> Any:
        """The pixel-wise maximum of the last two frames, since some sprites are drawn only on alternate frames."""
        screen = self.env.render()
        if not isinstance(screen, np.ndarray) or screen.shape[:2] != self.frames.shape[1:]:
            return screen
        if self.player.before_last is None:
            self.player.before_last = screen.copy()
        return np.maximum(screen, self.player.before_last)

    def _observe(self) -> np.ndarray:
        observation = np.zeros(self.observation_space.shape, np.int16)
        observation[-1, -N_PRESSED:] = self.pressed
        if self.version > 1:
            self.frames &= 0xFE  # the low bit is no part of a colour
        self.tracks = self.find(self.frames, self.tracks, observation[:-1])
        return observation


class AtariSprites(AtariRules):
    """Observes a table with a row for each sprite on the screen, every four frames. docs/atari.md has its columns.

    It reads only the screen, and knows nothing of any one game. The last row holds the last four actions.

    :param env: an Atari environment, ``*NoFrameskip-v4`` or ``ALE/*-v5``
    :param max_sprites: the most sprites to observe. Those that stand still and have many look-alikes are dropped first.
    :param version: the sprite finder's version, so that an agent keeps the observations that it was trained on
    :param overrides: ``terminal_on_life_loss``, ``clip_reward``, ``fire_on_reset`` or ``move_on_reset``,
        as for ``AtariPreprocessing``. The first three are on by default.
    """

    def __init__(self, env: gym.Env, max_sprites: int = MAX_SPRITES, version: int = VERSION, **overrides: bool) -> None:
        self.sprite_settings = settings = sprite_settings(max_sprites, version, **overrides)
        protocol = get_protocol(**{name: settings[name] for name in _RULES})
        super().__init__(env, protocol, partial(_FindSprites, max_sprites=settings["max_sprites"], version=version))


def sprite_settings(max_sprites: int = MAX_SPRITES, version: int = VERSION, **overrides: bool) -> dict[str, Any]:
    """Validates ``AtariSprites``' keyword arguments, and returns all of them with the defaults filled in."""
    check_count("max_sprites", max_sprites)
    check_limit("max_sprites", max_sprites, MAX_PIECES, 1e6 * 2 * N_COLUMNS * max_sprites)
    if version not in range(1, VERSION + 1):
        raise ValueError(f"version must be a whole number from 1 to {VERSION}, not {version!r}")
    for name in overrides:
        check_choice("an override for sprites", name, _RULES)
    protocol = get_protocol(**{"move_on_reset": False, **overrides})  # type: ignore[arg-type]
    return {
        "max_sprites": int(max_sprites),
        "version": int(version),
        **{name: getattr(protocol, name) for name in _RULES},
    }
