"""Scores of blind players, which ignore the screen. An agent's score means something only beside these."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.checks import check_count
from sb3_dtqn.envs.masks import has_masks
from sb3_dtqn.evaluation.play import MAX_STEPS, Games, Strategy, action_names, draw_actions, list_actions, play
from sb3_dtqn.evaluation.search import in_turn, search
from sb3_dtqn.evaluation.starts import is_atari

_ENDLESS_ATARI_GAMES = 3  # more than elsewhere, since on Atari some of a player's games may end and others not


def _play_blind(env: VecEnv, player: Strategy, n_games: int, max_steps: int, seed: int) -> Games:
    """Plays a blind player's games. It may never end an episode, so play stops after a few reach the usual step cap."""
    endless_games = _ENDLESS_ATARI_GAMES if is_atari(env) else 1
    return play(env, player, n_games, 0.0, max_steps, seed, patience=endless_games * MAX_STEPS)


def play_randomly(env: VecEnv, n_games: int, max_steps: int = MAX_STEPS, seed: int = 0, masked: bool = False) -> Games:
    check_count("seed", seed, minimum=0)
    random = np.random.default_rng([seed, 1])
    player = Strategy(lambda _, __, masks: draw_actions(env, masks, random), masked)
    return _play_blind(env, player, n_games, max_steps, seed)


def hold_action(
    env: VecEnv, action: int, n_games: int, max_steps: int = MAX_STEPS, seed: int = 0, masked: bool = False
) -> Games:
    check_count("action", action, minimum=list_actions(env).start)
    check_count("seed", seed, minimum=0)
    return _play_blind(env, in_turn(env, [action], masked, seed), n_games, max_steps, seed)


def play_baselines(
    env: VecEnv, n_games: int, held_games: int, max_steps: int, seed: int, masked: bool | None = None
) -> dict[str, Games]:
    """Plays the blind players, and returns their games by name.

    The names are ``"random"``, then ``"hold <action>"`` for each action that was tried, best first, and then
    ``"cycle <action> <action>"``.

    Random play, the best held action and the cycle each play the ``n_games`` games of this seed. The last two are
    chosen on other games, since the best of many scores is partly luck. The other held actions report the
    ``held_games`` games that they played in that search.

    :param masked: whether the players keep to legal actions; by default they do if the environment has masks
    """
    check_count("held_games", held_games)
    masked = has_masks(env) if masked is None else masked
    players = {"random": play_randomly(env, n_games, max_steps, seed, masked)}
    if not list_actions(env):
        return players
    names = dict(zip(list_actions(env), action_names(env), strict=True))
    held, cycle = search(env, held_games, max_steps, masked)
    best = next(iter(held))
    held[best] = hold_action(env, best, n_games, max_steps, seed, masked)
    players.update({f"hold {names[action]}": games for action, games in held.items()})
    if cycle:
        name = " ".join(["cycle", *(names[action] for action in cycle)])
        players[name] = _play_blind(env, in_turn(env, cycle, masked, seed), n_games, max_steps, seed)
    return players
