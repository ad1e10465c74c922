"""Whole games, scored on the raw reward."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import FiniteFloat
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_dtqn.actions import Choices, is_discrete
from sb3_dtqn.checks import check_count, check_fraction
from sb3_dtqn.envs.masks import NO_MASKS, MaskReader, has_masks
from sb3_dtqn.envs.repeat_penalty import monitored
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.evaluation.batch import playing_flags
from sb3_dtqn.evaluation.starts import is_atari, start_games
from sb3_dtqn.learning.host import rows_of
from sb3_dtqn.sb3.wrappers import running_score

Masks = np.ndarray | None  # (n_envs, n_actions), or None where every action is legal

EPSILON = 0.01
_ENDLESS = 10_000  # steps
MAX_STEPS = 27_000  # the customary 30 minutes of Atari
COLLAPSE_SHARE = 0.9
N_SEEDS = 2**30


@dataclass(frozen=True)
class Games:
    scores: list[FiniteFloat]
    lengths: list[int]
    capped: list[bool]  # stopped at the step cap or the emulator's frame limit, with the score that they had then
    action_counts: list[int]  # of the player's own choices, before epsilon replaces any

    @property
    def mean(self) -> float:
        return float(np.mean(self.scores))

    @property
    def top_action(self) -> int:
        """The index in ``action_counts`` of the most chosen action. Index 0 is the space's first action."""
        return int(np.argmax(self.action_counts))

    @property
    def top_action_share(self) -> float:
        return max(self.action_counts) / sum(self.action_counts)

    @property
    def collapsed(self) -> bool:
        return self.top_action_share >= COLLAPSE_SHARE


@dataclass(frozen=True)
class Strategy:
    """A player. ``choose`` gets the observations, the step within the game (from 0) and, if ``masked``, the masks."""

    choose: Callable[[VecEnvObs, int, Masks], np.ndarray]
    masked: bool = False


def uses_masks(model: BaseAlgorithm) -> bool:
    return bool(getattr(model, "action_masking", False))


def own_play(model: Any, deterministic: bool = True, seed: int = 0, env: VecEnv | None = None) -> Strategy:
    """Wraps a model as a player. A recurrent model keeps its state through each game, and sampling follows ``seed``.

    :param env: if given, the network is run only on those of its games that are still being played
    """
    state, generator = None, th.Generator().manual_seed(seed).get_state()

    def choose(observations: VecEnvObs, step: int, masks: Masks) -> np.ndarray:
        if env is None or step == 0 or state is not None:
            return predict(observations, step, masks)
        rows = np.flatnonzero(playing_flags(env))
        if len(rows) == env.num_envs:
            return predict(observations, step, masks)
        chosen = predict(rows_of(observations, rows), step, rows_of(masks, rows))
        actions = np.repeat(chosen[:1], env.num_envs, axis=0)
        actions[rows] = chosen
        return actions

    def predict(observations: VecEnvObs, step: int, masks: Masks) -> np.ndarray:
        nonlocal state, generator
        given: dict[str, Any] = {} if masks is None else {"action_masks": masks}  # SB3's models have no such argument
        if step and state is not None:
            given["state"] = state
        if deterministic:
            actions, state = model.predict(observations, deterministic=True, **given)
            return actions
        with th.random.fork_rng([]):
            th.set_rng_state(generator)
            actions, state = model.predict(observations, deterministic=False, **given)
            generator = th.get_rng_state()
        return actions

    return Strategy(choose, uses_masks(model))


def as_scored(model: BaseAlgorithm, env: VecEnv) -> Strategy:
    """Wraps a model as the zoo scores it: deterministic, except that an on-policy model samples on Atari.

    A Q-learner's epsilon is added by ``play``.
    """
    return own_play(model, deterministic=not (isinstance(model, OnPolicyAlgorithm) and is_atari(env)), env=env)


def mask_reader(env: VecEnv, masked: bool) -> Callable[..., Masks]:
    """A function from the observations, and the last step's infos and dones, to the actions that are legal now."""
    if masked and not has_masks(env):
        raise ValueError(NO_MASKS)
    return MaskReader(env).read if masked else lambda *_: None


def draw_actions(env: VecEnv, masks: Masks, random: np.random.Generator) -> np.ndarray:
    """Draws an action for each environment, uniformly among the legal ones."""
    choices = Choices(env.action_space)
    if masks is None and isinstance(env.action_space, spaces.Discrete):
        return choices.as_actions(choices.starts + random.integers(choices.n_columns, size=env.num_envs))
    return choices.draw(np.ones((env.num_envs, choices.n_columns), bool) if masks is None else masks, random)


def list_actions(env: VecEnv) -> range:
    """Returns the actions that a blind player can hold. There are none if an action is made of several choices."""
    space = env.action_space
    if not is_discrete(space):
        raise ValueError(f"Evaluation needs discrete actions, not {space}: use SB3's EvalCallback")
    return range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else range(0)


def action_names(env: VecEnv) -> list[str]:
    """Returns a name for each column of Q-values."""
    if env.has_attr("get_action_meanings"):
        return list(env.env_method("get_action_meanings", indices=0)[0])
    if actions := list_actions(env):
        return [f"action {action}" for action in actions]
    choices = Choices(env.action_space)
    return [
        f"{column - choices.shifts[i]} for choice {i}"
        for i, row in enumerate(choices.options)
        for column in np.unique(row)
    ]


def play(
    env: VecEnv,
    player: Strategy,
    n_games: int,
    epsilon: float = EPSILON,
    max_steps: int = MAX_STEPS,
    seed: int = 0,
    *,
    patience: float = inf,
    first_seed: int = 0,
) -> Games:
    """Plays fresh games in rounds of one for each environment, so that short games aren't over-represented.

    It draws on no global random generator, so evaluating doesn't change how training goes on.
    A time limit that is part of the task, such as CartPole's, is a normal end. An Atari game has no such limit.

    :param patience: no more games start once the capped ones have taken this many steps
    :param first_seed: the environment's seeds are drawn from the ``N_SEEDS`` that begin here
    """
    check_count("the number of games", n_games)
    check_count("max_steps", max_steps)
    check_fraction("epsilon", epsilon)
    check_count("seed", seed, minimum=0)
    list_actions(env)
    env, choices, random = monitored(env), Choices(env.action_space), np.random.default_rng(seed)
    atari = is_atari(env)
    games = Games([], [], [], [0] * choices.n_columns)
    legal_actions = mask_reader(env, player.masked)
    while len(games.scores) < n_games and np.dot(games.lengths, games.capped) < patience:
        observations = start_games(env, first_seed + int(random.integers(N_SEEDS)))
        playing = playing_flags(env)
        playing[n_games - len(games.scores) :] = False
        if patience < inf and (not games.scores or any(games.capped)):
            playing[ceil(patience / max_steps) :] = False  # a whole batch of endless games would take far longer
        infos: Any = None
        dones, ended = None, {}
        for step in range(1, max_steps + 1):
            if step == _ENDLESS and not atari:
                warnings.warn(
                    f"An episode has lasted {step:,} steps, and may take up to {max_steps:,}. "
                    "If the environment never ends one, give gym.register a max_episode_steps",
                    stacklevel=2,
                )
            masks = legal_actions(observations, infos, dones)
            rows = choices.as_rows(player.choose(observations, step - 1, masks))
            for row in rows[playing]:
                columns = choices.columns(row)
                if (columns < choices.options[:, 0]).any() or (columns > choices.options[:, -1]).any():
                    raise ValueError(f"The player chose action {row.squeeze()}, which isn't in {env.action_space}")
                for column in columns:
                    games.action_counts[column] += 1
            explore = random.random(env.num_envs) < epsilon
            rows[explore] = choices.as_rows(draw_actions(env, masks, random))[explore]
            observations, _, dones, infos = env.step(choices.as_actions(rows))
            for i in np.flatnonzero(playing):
                over = "episode" in infos[i]  # a lost life sets done, but adds no "episode" info
                if over or step == max_steps:
                    score = float(infos[i]["episode"]["r"]) if over else _score_so_far(env, int(i))
                    ended[i] = score, step, not over or (atari and bool(infos[i].get("TimeLimit.truncated")))
                    playing[i] = False
            if not playing.any():
                break
        # In the order of the environments, since otherwise short games would come first.
        for _, (score, length, capped) in sorted(ended.items()):
            games.scores.append(score)
            games.lengths.append(length)
            games.capped.append(capped)
    return games


def _score_so_far(env: VecEnv, index: int) -> float:
    if isinstance(env.unwrapped, ThreadedAtari):
        return float(env.unwrapped.scores[index])
    return running_score(env, index)
