"""With no settings, the agent must find the policy that is known to be best."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_dtqn import make_agent
from tests.solvable import Solvable, is_solved


class Gamble(gym.Env):
    """Action 0 pays a sure amount. Action 1 usually pays one amount, and with a chance of 2% another."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, sure, usual, rare):
        self.sure, self.usual, self.rare = sure, usual, rare

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        gamble = self.rare if self.np_random.random() < 0.02 else self.usual
        return np.zeros(1, np.float32), gamble if action else self.sure, True, False, {}


class Largest(gym.Env):
    """Pays 1 for pointing at the largest of five numbers. Whatever is chosen, one step of a run pays ``freak``."""

    observation_space, action_space = gym.spaces.Box(0, 1, (5,)), gym.spaces.Discrete(5)

    def __init__(self, freak, clock):
        self.freak, self.clock = freak, clock

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.random(5, np.float32)
        return self.numbers, {}

    def step(self, action):
        reward = self.freak if next(self.clock) == 300 else float(action == self.numbers.argmax())
        return self.numbers, reward, True, False, {}


@pytest.mark.parametrize(("usual", "rare", "best"), [(1.0, -100.0, 0), (0.0, 100.0, 1)])
@pytest.mark.slow
def test_a_rare_reward_counts_in_full(usual, rare, best):
    model = make_agent(lambda: Gamble(0.5, usual, rare), seed=1, device="cpu").learn(4_000)
    assert model.predict(np.zeros(1, np.float32), deterministic=True)[0] == best


@pytest.mark.parametrize("freak", [-1e6, 1e6])
@pytest.mark.slow
def test_one_freak_reward_does_not_ruin_a_run(freak):
    clock = iter(range(10**6))
    model = make_agent(lambda: Largest(freak, clock), seed=1, device="cpu").learn(8_000)
    numbers = np.random.default_rng(0).random((1_000, 5), np.float32)
    assert (model.predict(numbers, deterministic=True)[0] == numbers.argmax(axis=1)).mean() >= 0.9


class Table(gym.Env):
    """Pays 1 for pointing at the row of ``draw`` whose first number is the largest."""

    action_space = gym.spaces.Discrete(5)

    def __init__(self, space, draw):
        self.observation_space, self.draw = space, draw

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.rows = self.draw(self.np_random).astype(self.observation_space.dtype)
        return self.rows, {}

    def step(self, action):
        first = self.rows.reshape(5, -1)[:, 0]
        return self.rows, float(first[action] == first.max()), True, False, {}


@pytest.mark.parametrize(
    ("space", "draw"),
    [
        (gym.spaces.Box(0, 200, (5, 2), np.int64), lambda random: random.integers(201, size=(5, 2))),
        (gym.spaces.Box(0, 1, (5,)), lambda random: random.random(5) / 1000),
    ],
    ids=["counts", "far below their bound"],
)
@pytest.mark.slow
def test_numbers_are_compared_whatever_their_space_suggests(space, draw):
    model, env = make_agent(lambda: Table(space, draw), seed=1, device="cpu").learn(8_000), Table(space, draw)
    right = [env.step(model.predict(env.reset(seed=seed)[0], deterministic=True)[0])[1] for seed in range(500)]
    assert np.mean(right) >= 0.9


@pytest.mark.parametrize("seed", range(1000, 1004))
@pytest.mark.slow
def test_the_default_agent_finds_the_best_policy_of_a_drawn_problem(seed):
    assert is_solved(seed), Solvable(seed)


class Patience(gym.Env):
    """Action 0 pays 1 at once, and action 1 pays 3 after 30 steps."""

    observation_space, action_space = gym.spaces.Box(0, 30, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.waited = 0
        return np.float32([0]), {}

    def step(self, action):
        hasty, self.waited = not (self.waited or action), self.waited + 1
        return np.float32([self.waited]), 1.0 * hasty + 3 * (self.waited == 30), hasty or self.waited == 30, False, {}


@pytest.mark.slow
def test_a_larger_reward_is_waited_for():
    model = make_agent(Patience, seed=1, device="cpu").learn(8_000)
    assert model.predict(np.float32([0]), deterministic=True)[0] == 1
