"""An agent's score with its screen blanked, which tells whether it plays the game or only keeps a rhythm."""

from hashlib import sha1
from math import sqrt
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.envs.joystick import STRIP
from sb3_dtqn.evaluation.play import EPSILON, MAX_STEPS, Games, Masks, Strategy, act, play, uses_masks
from sb3_dtqn.spaces import frame_layout, is_picture, is_sb3_image

BLANKED = "agent, blanked screen"
PATIENCE = 50_000  # a blanked agent may never start a game, and two games that run to the usual cap say enough
_REMEMBERED = 4_096


def has_screen(space: spaces.Space) -> bool:
    """Whether it is an image, or a Dict with one."""
    if isinstance(space, spaces.Dict):
        return any(map(has_screen, space.values()))
    return is_picture(space) or is_sb3_image(space)


def play_blanked(
    env: VecEnv, model: BaseAlgorithm, n_games: int, epsilon: float = EPSILON, max_steps: int = MAX_STEPS, seed: int = 0
) -> Games:
    """The agent's games with every image zeroed. It still sees its past actions, and the other keys of a Dict."""
    space: Any = env.observation_space
    shows_action = env.has_attr("protocol") and getattr(env.get_attr("protocol", 0)[0], "show_action", False)
    answers: dict[bytes, np.ndarray] = {}  # little or nothing changes from step to step, so the network seldom runs

    def blank(values: Any, part: Any) -> Any:
        if isinstance(values, dict):
            return {key: blank(values[key], part[key]) for key in values}
        if not has_screen(part):
            return values
        blanked = np.zeros_like(values)
        if shows_action:
            strip = np.s_[..., -STRIP:, :, :] if frame_layout(part).channels_last else np.s_[..., -STRIP:, :]
            blanked[strip] = values[strip]
        return blanked

    def choose(observations: Any, step: int, masks: Masks) -> np.ndarray:
        shown = blank(observations, space)
        parts = [masks, *(shown.values() if isinstance(shown, dict) else [shown])]
        seen = sha1(b"".join(part.tobytes() for part in parts if part is not None)).digest()
        if seen not in answers:
            if len(answers) == _REMEMBERED:
                answers.clear()
            answers[seen] = act(model, shown, masks)
        return answers[seen]

    return play(env, Strategy(choose, uses_masks(model)), n_games, epsilon, max_steps, seed, patience=PATIENCE)


def drops_clearly(seeing: list[float], blanked: list[float]) -> bool:
    """Whether the mean falls by more than twice the standard error of the difference. Each needs two games."""
    variance = sum(float(np.var(scores, ddof=1)) / len(scores) for scores in (seeing, blanked))
    return fmean(seeing) - fmean(blanked) > 2 * sqrt(variance)
