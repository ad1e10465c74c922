"""A control that scores an agent on screens unrelated to its play, to tell whether it looks or only keeps a rhythm.

The screens are recorded ones. A blank screen would be unfamiliar, and that alone might lower the agent's score.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.envs.joystick import STRIP
from sb3_dtqn.evaluation.batch import joined, playing_flags
from sb3_dtqn.evaluation.play import EPSILON, MAX_STEPS, Games, Masks, Strategy, play
from sb3_dtqn.learning.host import rows_of
from sb3_dtqn.spaces import frame_layout, is_picture, is_sb3_image, is_sprites

CONTROL = "agent, unrelated screens"
PATIENCE = 50_000  # in steps: the agent may never get a game going, and two capped games are enough to tell
_FILM_STEPS, _FILM_BYTES = 10_000, 2**28


def has_screen(space: spaces.Space) -> bool:
    """Whether it is an image or a list of sprites, or a Dict with one."""
    if isinstance(space, spaces.Dict):
        return any(map(has_screen, space.values()))
    return is_picture(space) or is_sb3_image(space) or is_sprites(space)


def filmed(env: VecEnv, player: Strategy) -> tuple[Strategy, list[Any]]:
    """Wraps a player so that it records its observations, and returns it with the list that they go into.

    The list holds the earliest observations, up to a limit, with each environment's in one consecutive stretch.
    """
    film: list[Any] = []
    lengths = np.zeros(env.num_envs, int)  # how many of the film's observations come from each environment

    def choose(observations: Any, step: int, masks: Masks) -> np.ndarray:
        parts = observations.values() if isinstance(observations, dict) else [observations]
        if len(film) < min(_FILM_STEPS, _FILM_BYTES * env.num_envs / sum(part.nbytes for part in parts)):
            for i in np.flatnonzero(playing_flags(env)):
                film.insert(lengths[: i + 1].sum(), rows_of(observations, np.array([i])))
                lengths[i] += 1
        return player.choose(observations, step, masks)

    return replace(player, choose=choose), film


def play_control(
    env: VecEnv,
    player: Strategy,
    film: Sequence[Any],
    n_games: int,
    epsilon: float = EPSILON,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
) -> Games:
    """Plays games in which the player sees the recorded ``film``, from a random position, in place of the screen.

    It still sees its own past actions, and those keys of a Dict that aren't screens.
    """
    shows_action = env.has_attr("protocol") and env.get_attr("protocol", 0)[0].show_action
    random, starts = np.random.default_rng([seed, 3]), np.zeros(env.num_envs, int)

    def splice(own: Any, recorded: Any, space: Any) -> Any:
        if isinstance(own, dict):
            return {key: splice(own[key], recorded[key], space[key]) for key in own}
        if not has_screen(space):
            return own
        shown = recorded
        if is_sprites(space):
            shown[:, -1] = own[:, -1]
        elif shows_action:
            strip = np.s_[..., -STRIP:, :, :] if frame_layout(space).channels_last else np.s_[..., -STRIP:, :]
            shown[strip] = own[strip]
        return shown

    def choose(observations: Any, step: int, masks: Masks) -> np.ndarray:
        if step == 0:
            starts[:] = random.integers(len(film), size=env.num_envs)
        recorded = joined([film[place] for place in (starts + step) % len(film)])
        return player.choose(splice(observations, recorded, env.observation_space), step, masks)

    return play(env, replace(player, choose=choose), n_games, epsilon, max_steps, seed, patience=PATIENCE)


def drops_clearly(seeing: list[float], control: list[float]) -> bool:
    """Whether the mean falls by twice its standard error, or falls and a rank test agrees. Each list needs two scores.

    The rank test is there because one excellent game can make the standard error as large as the mean.
    """
    drop = fmean(seeing) - fmean(control)
    variance = sum(float(np.var(scores, ddof=1)) / len(scores) for scores in (seeing, control))
    ranks_agree = stats.mannwhitneyu(seeing, control, alternative="greater").pvalue < 0.01
    return drop > 2 * sqrt(variance) or (drop > 0 and bool(ranks_agree))
