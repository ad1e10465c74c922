"""From an environment of your own to a trained, scored agent."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn import make_agent


class Fetch(gym.Env):
    """Walk to the coin on a 5x5 board, within 20 steps. A cell holds 0 if empty, 1 for the player or 2 for the coin."""

    observation_space = gym.spaces.Box(0, 2, (5, 5), np.int64)
    action_space = gym.spaces.Discrete(4)
    MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.player, self.coin = (np.array(divmod(cell, 5)) for cell in self.np_random.choice(25, 2, replace=False))
        self.steps = 0
        return self.board(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.player = (self.player + self.MOVES[action]).clip(0, 4)
        self.steps += 1
        found = np.array_equal(self.player, self.coin)
        return self.board(), float(found), found, self.steps == 20, {}

    def board(self) -> np.ndarray:
        cells = np.zeros((5, 5), np.int64)
        cells[tuple(self.coin)], cells[tuple(self.player)] = 2, 1
        return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)

    model = make_agent(Fetch, seed=0).learn(parser.parse_args().steps)
    score, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=200)
    print(f"Trained for {model.num_timesteps} steps. It finds {score:.0%} of the coins.")
