"""A table whose answer lies in a relation between its rows. One row names another, whose colour must be told."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn import DTQN, AutoPolicy


class Relation(gym.Env):
    """One step. Each row holds a name and a colour, both one-hot, and a mark.

    The one marked row has no colour, and shares its name with one other row. That row's colour is the right action.
    Rows come in any order, and unused ones are zeros.

    :param reward: what the right action pays
    """

    ROWS, NAMES, COLOURS = 8, 8, 4

    def __init__(self, reward: float = 1.0) -> None:
        self.observation_space = gym.spaces.Box(0, 1, (self.ROWS, self.NAMES + self.COLOURS + 1))
        self.action_space = gym.spaces.Discrete(self.COLOURS)
        self.reward = reward

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        named = self.np_random.integers(4, self.ROWS)
        names = self.np_random.permutation(self.NAMES)[:named]
        colours = self.np_random.integers(self.COLOURS, size=named)
        table = np.zeros((self.ROWS, self.NAMES + self.COLOURS + 1), np.float32)
        table[range(named), names] = table[range(named), self.NAMES + colours] = 1
        table[named, [names[0], -1]] = 1
        self.table, self.answer = self.np_random.permutation(table), colours[0]
        return self.table, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.table, self.reward * float(action == self.answer), True, False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000)
    steps = parser.parse_args().steps

    as_set = dict(features_extractor_kwargs=dict(ordered=False))
    model = DTQN(AutoPolicy, Relation(), learning_rate=1e-3, exploration_fraction=0.2, policy_kwargs=as_set, seed=102)
    model.learn(steps)
    score, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=200)  # type: ignore[arg-type]
    print(f"Trained for {model.num_timesteps} steps. It names {score:.0%} of the colours; guessing gets 25%.")
