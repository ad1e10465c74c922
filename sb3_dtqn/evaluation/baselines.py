"""What a player earns without looking at the screen. A score means something only beside these."""

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_dtqn.checks import check_count
from sb3_dtqn.evaluation.play import MAX_STEPS, Games, list_actions, play


def action_names(env: VecEnv) -> list[str]:
    if env.has_attr("get_action_meanings"):
        return list(env.env_method("get_action_meanings", indices=0)[0])
    return [f"action {action}" for action in list_actions(env)]


def play_randomly(env: VecEnv, n_games: int, max_steps: int = MAX_STEPS, seed: int = 0) -> Games:
    check_count("seed", seed, minimum=0)
    random, actions = np.random.default_rng([seed, 1]), list_actions(env)
    return play(
        env, lambda _: random.integers(actions.start, actions.stop, env.num_envs), n_games, 0.0, max_steps, seed
    )


def hold_action(env: VecEnv, action: int, n_games: int, max_steps: int = MAX_STEPS, seed: int = 0) -> Games:
    check_count("action", action, minimum=list_actions(env).start)
    return play(env, lambda _: np.full(env.num_envs, action), n_games, 0.0, max_steps, seed)


def play_baselines(env: VecEnv, n_games: int, held_games: int, max_steps: int, seed: int) -> dict[str, Games]:
    """``"random"``, then ``"hold <action>"`` for each action, best first."""
    check_count("held_games", held_games)
    random = play_randomly(env, n_games, max_steps, seed)
    names = dict(zip(list_actions(env), action_names(env), strict=True))
    held = {f"hold {name}": hold_action(env, action, held_games, max_steps, seed) for action, name in names.items()}
    return {"random": random, **dict(sorted(held.items(), key=lambda item: -item[1].mean))}
