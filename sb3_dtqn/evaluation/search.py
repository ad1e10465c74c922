"""Searches for the best action to hold and the best pair to alternate, on games other than the scored ones."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from itertools import combinations, permutations
from math import inf
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.evaluation.cache import cached
from sb3_dtqn.evaluation.play import N_SEEDS, Games, Masks, Strategy, draw_actions, list_actions, play
from sb3_dtqn.evaluation.starts import is_atari, start_games
from sb3_dtqn.sb3.ale import BareGame
from sb3_dtqn.sb3.wrappers import running_score

METHOD = 1  # part of the cache's key: raise it after any change that could alter the search's result
MAX_HELD = 64  # if there are more actions, only a random sample of this many is tried
MAX_PAIRED = 18  # cycles are made from this many of the best held actions, which on Atari is all of them
MAX_ORDERED = 12  # with at most this many actions, both orders of each pair are tried
# Successive halving. Each round gives the games per cycle, their step cap, and how many cycles go on to the next.
ROUNDS = ((1, 500, 40), (2, 1_000, 12), (4, 2_000, 4), (8, 4_000, 1))
_PATIENCE = 2_000  # a trial starts no more games once its capped ones have taken this many steps

Trial = Callable[[Sequence[int], int, int, int], Games]  # a cycle, and the number, step cap and seed of its games


def in_turn(env: VecEnv, cycle: Sequence[int], masked: bool = False, seed: int = 0) -> Strategy:
    """Returns a player that repeats the cycle from each game's start. A random legal action replaces an illegal one."""
    choices, random = list_actions(env), np.random.default_rng([seed, 2])

    def choose(_: object, step: int, masks: Masks) -> np.ndarray:
        action = cycle[step % len(cycle)]
        if masks is None or action not in choices:  # `play` raises for an action outside the space
            return np.full(env.num_envs, action)
        return np.where(masks[:, action - choices.start], action, draw_actions(env, masks, random))

    return Strategy(choose, masked)


def search(env: VecEnv, held_games: int, max_steps: int, masked: bool = False) -> tuple[dict[int, Games], list[int]]:
    """Returns each held action's games, best first, and the best cycle, which is empty if there is only one action.

    Only Atari results are cached, since there is no way to tell when another environment's code has changed.
    """
    actions = list_actions(env)
    if not masked and (game := BareGame.beneath(env)):
        key = dict(game.rules, method=[METHOD, ROUNDS], held_games=int(held_games), max_steps=int(max_steps))
        found = cached(key, lambda: _search(bare_trial(env, game), actions, held_games, max_steps, ordered=False))
    else:
        # Atari starts after a random number of frames, so the order within a cycle makes no difference there.
        ordered = len(actions) <= MAX_ORDERED and not env.has_attr("game_spec")
        found = _search(wrapped_trial(env, masked), actions, held_games, max_steps, ordered)
    return {action: Games(**games) for action, games in found["held"]}, found["cycle"]


def _search(trial: Trial, actions: range, held_games: int, max_steps: int, ordered: bool) -> dict[str, Any]:
    tried = sorted(np.random.default_rng(0).permutation(actions)[:MAX_HELD].tolist())
    held = _ranked({action: trial([action], held_games, max_steps, 0) for action in tried})
    cycles = list((permutations if ordered else combinations)(sorted(list(held)[:MAX_PAIRED]), 2))
    for seed, (n_games, steps, kept) in enumerate(ROUNDS, 1):
        if len(cycles) > kept:
            played = {cycle: trial(cycle, n_games, min(steps, max_steps), seed) for cycle in cycles}
            cycles = list(_ranked(played))[:kept]
    best = list(cycles[0]) if cycles else []
    return {"held": [(action, asdict(games)) for action, games in held.items()], "cycle": best}


def _ranked(players: dict[Any, Games]) -> dict[Any, Games]:
    """Sorts players best first. In a tie, the one with fewer capped games comes first, since it is quicker to score."""
    return dict(sorted(players.items(), key=lambda item: (-item[1].mean, sum(item[1].capped))))


def wrapped_trial(env: VecEnv, masked: bool = False) -> Trial:
    """Returns a trial that plays in the wrapped environment, on seeds above those of every scored game.

    Outside Atari, a player whose games don't end gets only a few of them.
    """
    patience = inf if is_atari(env) else _PATIENCE
    return lambda cycle, n_games, max_steps, seed: play(
        env, in_turn(env, cycle, masked, seed), n_games, 0.0, max_steps, seed, first_seed=N_SEEDS, patience=patience
    )


def bare_trial(env: VecEnv, game: BareGame) -> Trial:
    """Returns a trial that plays on the bare emulator, where a step takes 0.4 of the time and starts are cached."""

    @cache
    def starts(n_games: int, seed: int) -> list[tuple[Any, float]]:
        states = []
        for drawn in np.random.default_rng(seed).integers(N_SEEDS, size=n_games):
            start_games(env, N_SEEDS + int(drawn))
            states.append((game.snapshot(), running_score(env, 0)))
        return states

    def trial(cycle: Sequence[int], n_games: int, max_steps: int, seed: int) -> Games:
        games = Games([], [], [], [0] * len(game.buttons))
        for state, first_score in starts(n_games, seed):
            score, steps, capped = game.play(state, cycle, max_steps)
            games.scores.append(first_score + score)
            games.lengths.append(steps)
            games.capped.append(capped)
            for turn, action in enumerate(cycle):
                games.action_counts[action] += len(range(turn, steps, len(cycle)))
        return games

    return trial
