"""With no settings, the agent must find the policy that is known to be best."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_dtqn import make_agent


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
def test_a_rare_reward_counts_in_full(usual, rare, best):
    model = make_agent(lambda: Gamble(0.5, usual, rare), seed=1, device="cpu").learn(4_000)
    assert model.predict(np.zeros(1, np.float32), deterministic=True)[0] == best


@pytest.mark.parametrize("freak", [-1e6, 1e6])
def test_one_freak_reward_does_not_ruin_a_run(freak):
    clock = iter(range(10**6))
    model = make_agent(lambda: Largest(freak, clock), seed=1, device="cpu").learn(8_000)
    numbers = np.random.default_rng(0).random((1_000, 5), np.float32)
    assert (model.predict(numbers, deterministic=True)[0] == numbers.argmax(axis=1)).mean() >= 0.9
