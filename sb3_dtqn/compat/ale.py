"""Running the emulator beneath its Python wrappers, which otherwise cost almost as much as it does."""

from typing import Any

import gymnasium as gym
from ale_py import AtariEnv
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker
from stable_baselines3.common.monitor import Monitor


def take_frameskip(game: AtariEnv) -> object:
    """Makes the game play one frame a step, and returns the ``frameskip`` that it had."""
    frameskip, game._frameskip = game._frameskip, 1
    return frameskip


def can_run_unseen(env: gym.Env) -> bool:
    """Whether it is a ``Monitor`` with no wrapper inside that would miss a frame."""
    inner: Any = env.env if type(env) is Monitor else None
    while type(inner) in (OrderEnforcing, PassiveEnvChecker):
        inner = inner.env
    return type(inner) is AtariEnv and not inner.continuous


def run_unseen(monitor: Any, game: Any, action: int, frames: int) -> float:
    """Plays frames without drawing them, and keeps the monitor's books. Follow it with an ordinary step.

    If the game ends on the way, that step reports it: the emulator does nothing more after the end.
    """
    total, ale, button, rewards = 0.0, game.ale, game._action_set[action], monitor.rewards
    for _ in range(frames):
        reward = float(ale.act(button))
        total += reward
        if ale.game_over():
            rewards[-1] += reward  # the ordinary step counts this frame
            break
        rewards.append(reward)
        monitor.total_steps += 1
    return total
