"""Describes an Atari action by the joystick switches that it closes, and draws them into the agent's frames."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
from stable_baselines3.common.type_aliases import AtariStepReturn

SWITCHES = ("UP", "DOWN", "LEFT", "RIGHT", "FIRE")
STRIP = 3  # rows at the bottom of a frame; one row survives a random shift of two pixels
_BRIGHTNESS = 128


def switches(action_names: Sequence[str]) -> np.ndarray:
    """Which switches each action closes, as booleans (actions, 5), from names such as ``UPLEFTFIRE``."""
    return np.array([[switch in name for switch in SWITCHES] for name in action_names])


def strips(action_names: Sequence[str], width: int) -> np.ndarray:
    """For each action, a row of pixels with a bar for each closed switch: (actions, 1, width, 1)."""
    bar, margin = divmod(width, len(SWITCHES))
    bars = switches(action_names).repeat(bar, axis=1) * np.uint8(_BRIGHTNESS)
    return np.pad(bars, [(0, 0), (margin // 2, margin - margin // 2)])[:, None, :, None]


class ShowAction(gym.Wrapper):
    """Draws the action that led to a frame over its bottom rows, so a stack of frames shows the last few actions.

    Some games fire only when the button is pressed anew, and the screen doesn't tell whether it is down.
    """

    def __init__(self, env: gym.Env, action_names: Sequence[str]) -> None:
        super().__init__(env)
        self.strips = strips(action_names, env.observation_space.shape[1])  # type: ignore[index]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        frame, info = self.env.reset(seed=seed, options=options)
        frame[-STRIP:] = 0
        return frame, info

    def step(self, action: int) -> AtariStepReturn:
        result = self.env.step(action)
        result[0][-STRIP:] = self.strips[action]
        return result
