"""The tasks on which defaults.py measures the default entry, each with its steps and the score that solves it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from examples.knapsack import Knapsack

EVALUATION_SEED = 1000


class BestRatio(gym.Env):
    """One decision: which row has the largest ratio of its two columns?"""

    def __init__(self, rows: int = 120) -> None:
        self.observation_space, self.action_space = gym.spaces.Box(0, 10, (rows, 2)), gym.spaces.Discrete(rows)
        self.rows = rows

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.table = self.np_random.uniform(1, 10, (self.rows, 2)).astype(np.float32)
        return self.table, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        ratios = self.table[:, 0] / self.table[:, 1]
        return self.table, float(ratios[action] / ratios.max()), True, False, {}


class Coincidence(BestRatio):
    """Five rows and five actions that have nothing to do with them: which fifth of its range is a column's mean in?"""

    def __init__(self) -> None:
        super().__init__(5)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.table, float(action == np.digitize(self.table[:, 0].mean(), [4.5, 5.2, 5.8, 6.5])), True, False, {}


class Dials(gym.Env):
    """Eight dials of five settings, which makes 390,625 actions. Each step pays the share that match their targets."""

    observation_space, action_space = gym.spaces.MultiDiscrete([5] * 8), gym.spaces.MultiDiscrete([5] * 8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.targets, self.steps = self.np_random.integers(5, size=8), 0
        return self.targets, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward, self.steps = float(np.mean(action == self.targets)) / 10, self.steps + 1
        self.targets = self.np_random.integers(5, size=8)
        return self.targets, reward, False, self.steps == 10, {}


def returns(env: gym.Env, act: Callable[[Any, Any], Any], episodes: int) -> np.ndarray:
    """Of the same seeded episodes for every player, which is given the observation and any mask."""
    totals = np.zeros(episodes)
    for episode in range(episodes):
        (observation, info), over = env.reset(seed=EVALUATION_SEED + episode), False
        while not over:
            mask = env.get_wrapper_attr("action_masks")() if env.has_wrapper_attr("action_masks") else None
            observation, reward, *ends, info = env.step(act(observation, info.get("action_mask", mask)))
            totals[episode], over = totals[episode] + float(reward), any(ends)
    return totals


@cache
def greedy_packing(items: int) -> float:
    return returns(Knapsack(items, items), lambda seen, _: np.divide(*seen["items"].T).argmax(), 1000).mean()


class Problem(NamedTuple):
    env: Any  # an id or a function
    steps: int
    mark: float | None
    episodes: int = 100
    scored_on: Any = None  # another environment
    score: Callable[[np.ndarray], float] = np.mean
    settings: dict[str, Any] = {}
    few_states: bool = False  # so each one's action is worth remembering


PROBLEMS = {
    "LunarLander": Problem("LunarLander-v3", 100_000, 200),
    "Taxi": Problem("Taxi-v4", 100_000, 7),
    "CartPole": Problem("CartPole-v1", 50_000, 475, 30),
    "Acrobot": Problem("Acrobot-v1", 100_000, -90),
    "MountainCar": Problem("MountainCar-v0", 100_000, -125),
    # These two are scored as a share of what the rule "best value for its weight" packs.
    "Knapsack": Problem(Knapsack, 60_000, 1, 1000, score=lambda totals: totals.mean() / greedy_packing(20)),
    "Knapsack, longer": Problem(
        partial(Knapsack, 10, 20),
        16_000,
        0.97,
        1000,
        partial(Knapsack, 40, 40),
        lambda totals: totals.mean() / greedy_packing(40),
    ),
    "Best of 120": Problem(BestRatio, 4_000, 0.7, 500, score=lambda totals: np.mean(totals == 1)),
    "Coincidence": Problem(Coincidence, 8_000, None, 1000),
    "Coincidence, no picks": Problem(Coincidence, 8_000, None, 1000, settings=dict(policy_kwargs=dict(picks=False))),
    "Dials": Problem(Dials, 50_000, 0.9),
    "FrozenLake": Problem("FrozenLake-v1", 50_000, 0.7, 1000),
    "CliffWalking": Problem(lambda: gym.make("CliffWalking-v1", max_episode_steps=200), 30_000, -13, 1),
    "Blackjack": Problem("Blackjack-v1", 50_000, -0.06, 100_000, few_states=True),
}
