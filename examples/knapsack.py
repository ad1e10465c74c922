"""A list of things, and an action that picks one: fill a sack with the most value that fits. It takes no settings."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_dtqn import make_agent


class Knapsack(gym.Env):
    def __init__(self, fewest: int = 20, most: int = 20) -> None:
        self.fewest, self.most = fewest, most
        item, room = gym.spaces.Box(0, 1, (2,)), gym.spaces.Box(0, 2, (1,))  # an item is its value and its weight
        self.observation_space = gym.spaces.Dict(items=gym.spaces.Sequence(item, stack=True), room=room)
        self.action_space = gym.spaces.Discrete(most)  # action i packs item i

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        self.items, self.room = self.np_random.random((count, 2), np.float32), np.full(1, 2, np.float32)
        return {"items": self.items, "room": self.room}, {}

    def action_masks(self) -> np.ndarray:
        return np.arange(self.most) < len(self.items)

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        value, weight = self.items[action]
        others, self.room = np.delete(self.items, action, axis=0), self.room - weight
        self.items = others[others[:, 1] <= self.room]  # those that still fit
        return {"items": self.items, "room": self.room}, float(value), len(self.items) == 0, False, {}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    model = make_agent(Knapsack, seed=1).learn(parser.parse_args().steps)
    print(f"Trained for {model.num_timesteps} steps")
    score, _ = evaluate_policy(model, model.get_env(), n_eval_episodes=500)
    print(f"The agent packs {score:.2f}. Taking the best value for its weight each time packs about 5.2.")
