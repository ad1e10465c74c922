"""An agent's score with its screen blanked, which tells whether it plays the game or only keeps a rhythm."""

from math import sqrt
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.evaluation.play import EPSILON, MAX_STEPS, Games, Masks, Strategy, act, play, uses_masks
from sb3_dtqn.spaces import is_picture, is_sb3_image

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
    """The agent's games with every image zeroed. It still sees the other keys of a Dict, such as its past actions."""
    space = env.observation_space
    shown = [key for key, part in space.items() if not has_screen(part)] if isinstance(space, spaces.Dict) else []
    answers: dict[bytes, np.ndarray] = {}  # little or nothing changes from step to step, so the network seldom runs

    def blank(observations: Any) -> Any:
        if isinstance(observations, dict):
            return {key: part if key in shown else np.zeros_like(part) for key, part in observations.items()}
        return np.zeros_like(observations)

    def choose(observations: Any, step: int, masks: Masks) -> np.ndarray:
        seen = b"".join(part.tobytes() for part in [masks, *(observations[key] for key in shown)] if part is not None)
        if seen not in answers:
            if len(answers) == _REMEMBERED:
                answers.clear()
            answers[seen] = act(model, blank(observations), masks)
        return answers[seen]

    return play(env, Strategy(choose, uses_masks(model)), n_games, epsilon, max_steps, seed, patience=PATIENCE)


def drops_clearly(agent: Games, blanked: Games) -> bool:
    """Whether the mean falls by more than twice the standard error of the difference. Each needs two games."""
    variance = sum(float(np.var(games.scores, ddof=1)) / len(games.scores) for games in (agent, blanked))
    return agent.mean - blanked.mean > 2 * sqrt(variance)
