"""With no settings, the agent must find the best policy of several decisions, whatever filled its replay buffer."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dtqn import DTQN, make_agent
from sb3_dtqn.learning.reward_scale import RewardScale
from tests.helpers import Toy, small, weights
from tests.solvable import Lanes, log_random_play, loss_on_lanes


class TwoStates(gym.Env):
    """Action 0 takes 0.5 and ends, and action 1 moves on. There, action 0 costs 1 and action 1 pays 1."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0 and action == 1:
            self.state = 1
            return 1, 0.0, False, False, {}
        return self.state, 2.0 * action - 1 if self.state else 0.5, True, False, {}


def test_an_action_is_not_charged_with_the_mistakes_of_exploration():
    model = make_agent(TwoStates, seed=0, device="cpu").learn(2_000)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [1, 1]


def test_it_learns_the_best_policy_and_its_values_from_a_log_of_random_play():
    model = make_agent(env := TwoStates(), seed=0, device="cpu")
    log_random_play(model, env, 2_000)
    model.train(300)
    values, actions = model.q_net(th.arange(2)).max(dim=1)
    assert actions.tolist() == [1, 1] and (values * model.reward_scale).tolist() == pytest.approx([0.99, 1], abs=0.05)


class Disaster(gym.Env):
    """The first of four decisions chooses a lane. In the lane that pays most, one action of each state costs 10."""

    observation_space, action_space = spaces.MultiDiscrete([5, 3]), spaces.Discrete(3)

    def __init__(self, seed):
        draw = np.random.default_rng(seed)
        self.pay, best = draw.uniform(0, 0.5, (4, 3, 3)), draw.integers(3)  # by stage, lane and action
        self.pay[1:, best] += 0.6
        self.pay[np.arange(1, 4), best, draw.integers(3, size=3)] = -10
        self.best_return = (self.pay[0, 0] + self.pay[1:].max(axis=2).sum(axis=0)).max()

    def reset(self, seed=None, options=None):
        self.stage = self.lane = 0
        return np.zeros(2, int), {}

    def step(self, action):
        reward = self.pay[self.stage, self.lane, action]
        self.stage, self.lane = self.stage + 1, self.lane if self.stage else action
        return np.array([self.stage, self.lane]), reward, self.stage == 4, False, {}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_a_disaster_beside_the_best_path_does_not_put_it_off(seed):
    model, env = make_agent(lambda: Disaster(seed), seed=seed, device="cpu").learn(8_000), Disaster(seed)
    observation, total = env.reset()[0], 0
    for _ in range(4):
        observation, reward, *_ = env.step(model.predict(observation, deterministic=True)[0])
        total += reward
    assert total > 0.98 * env.best_return


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_a_drawn_problems_exact_value_is_the_mean_return_of_its_best_policy(seed):
    problem = Lanes(seed)
    values, returns = problem.best_values(), np.zeros(2_000)
    problem.reset(seed=0)
    for episode in range(len(returns)):
        problem.reset()
        ended = False
        while not ended:
            discount = problem.GAMMA**problem.time
            _, reward, ended, *_ = problem.step(values[problem.state].argmax())
            returns[episode] += discount * reward / problem.unit
    assert returns.mean() == pytest.approx(values[0].max(), rel=0.03)


@pytest.mark.parametrize("from_log", [False, True])
@pytest.mark.slow
def test_it_solves_a_drawn_problem_with_chance_loops_and_a_time_limit(from_log):
    assert loss_on_lanes(1002, from_log) < 0.02


class Largest(gym.Env):
    """Pays 1,001 for pointing at the largest of five numbers, and 1,000 otherwise."""

    observation_space, action_space = spaces.Box(0, 100, (5,)), spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.numbers = self.np_random.uniform(0, 100, 5).astype(np.float32)
        return self.numbers, {}

    def step(self, action):
        return self.numbers, 1000.0 + (action == self.numbers.argmax()), True, False, {}


@pytest.mark.slow
def test_a_constant_added_to_every_reward_changes_little():
    model = make_agent(Largest, seed=1, device="cpu").learn(8_000)
    numbers = np.random.default_rng(0).uniform(0, 100, (1_000, 5)).astype(np.float32)
    assert (model.predict(numbers, deterministic=True)[0] == numbers.argmax(axis=1)).mean() >= 0.9
    assert (model.reward_offset, model.reward_scale) == (1000, 1)


@pytest.mark.parametrize(("lengths", "offset"), [([4, 4], 10), ([3, 5], 0)])
def test_no_constant_is_taken_from_rewards_where_a_longer_life_earns_more(lengths, offset):
    scale = RewardScale()
    scale.start(1)
    for length in lengths:
        for step in range(1, length + 1):
            scale.observe(np.array([10.0, 11.0]))
            scale.observe_ends(*np.array([[step == length]] * 2))
    assert scale.offset == offset


def test_a_target_at_the_end_of_a_given_range_is_learned_as_it_is():
    settings = dict(loss="hl_gauss", value_range=[0, 110], learning_rate=0.02, train_freq=1, exploration_final_eps=1.0)
    model = small(DTQN, Toy(spaces.Box(1, 1, (1,)), length=1, reward=0.0), **settings).learn(300)
    assert model.q_net(th.ones(1, 1))[0].tolist() == pytest.approx([0, 0], abs=0.1)


def test_auto_policy_is_the_agent_that_make_agent_gives():
    direct = DTQN("AutoPolicy", gym.make("CartPole-v1"), seed=1, device="cpu").learn(400)
    made = make_agent(gym.make("CartPole-v1"), seed=1, device="cpu").learn(400)
    assert direct._n_updates and th.equal(weights(direct), weights(made))
