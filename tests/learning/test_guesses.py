"""Problems on which a guess about the actions, or choices made apart, would cost the task. None has any settings."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_dtqn import make_agent

POINTS = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)


def one_decision(observation_space, action_space, draw, pay):
    class Decision(gym.Env):
        def __init__(self):
            self.observation_space, self.action_space = observation_space, action_space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.seen = draw(self.np_random)
            return self.seen, {}

        def step(self, action):
            return self.seen, float(pay(self.seen, action)), True, False, {}

    return Decision


def mean_pay(task, steps, **settings):
    model, envs = make_agent(task, seed=0, **settings).learn(steps), [task() for _ in range(1_000)]
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    actions = model.predict(seen, deterministic=True)[0]
    return np.mean([env.step(action)[1] for env, action in zip(envs, actions, strict=True)]), model


def points(random, n):
    return random.uniform(-1, 1, (n, 2)).astype(np.float32)


@pytest.mark.slow
def test_moves_beside_a_list_of_coins_are_learned_though_they_pick_none():
    moves = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])

    def is_towards_the_nearest(coins, move):
        return move == (moves @ coins[np.linalg.norm(coins, axis=1).argmin()]).argmax()

    task = one_decision(POINTS, spaces.Discrete(5), lambda random: points(random, 6), is_towards_the_nearest)
    pay, model = mean_pay(task, 6_000)
    assert pay > 0.8 and model.q_net.running_own


@pytest.mark.parametrize(("rows", "trusted"), [(5, True), (12, False)])
def test_a_short_table_needs_less_evidence_that_its_actions_pick_nothing(rows, trusted):
    task = one_decision(spaces.Box(-1, 1, (rows, 2)), spaces.Discrete(rows), lambda r: points(r, rows), lambda *_: 0)
    network = make_agent(task).q_net
    network.weigh(th.ones(3, 9), th.ones(9, dtype=th.bool))  # a gain of 9, with a standard error of 3
    assert bool(network.running_own) == trusted


@pytest.mark.slow
def test_actions_that_name_a_lists_quadrant_are_learned():
    task = one_decision(
        POINTS,
        spaces.Discrete(4),
        lambda random: points(random, random.integers(3, 9)),
        lambda seen, action: action == (seen.mean(axis=0) > 0) @ [1, 2],
    )
    told = mean_pay(task, 3_000, policy_kwargs=dict(picks=False))[0]
    assert mean_pay(task, 4_500)[0] >= told > 0.9


@pytest.mark.slow
def test_it_finds_which_of_two_lists_an_action_picks_from():
    task = one_decision(
        spaces.Dict(jobs=POINTS, machines=POINTS),
        spaces.Discrete(12),
        lambda random: dict(jobs=points(random, 12), machines=points(random, 3)),
        lambda seen, job: seen["jobs"][job, 0] - seen["jobs"][:, 0].max(),
    )
    pay, model = mean_pay(task, 2_400)
    assert pay > -0.02 and not model.q_net.running_own  # a random job is worth -0.85


@pytest.mark.parametrize("seen", [spaces.Box(0, 1, (1,)), POINTS], ids=["vector", "unrelated list"])
@pytest.mark.slow
def test_options_that_pay_only_together_are_found(seen):
    pays = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5]])
    draw = (lambda random: points(random, 3)) if seen is POINTS else (lambda _: np.zeros(1, np.float32))
    task = one_decision(seen, spaces.MultiDiscrete([3, 3]), draw, lambda _, pair: pays[tuple(pair)])
    assert mean_pay(task, 3_000)[0] == 11


@pytest.mark.slow
def test_it_finds_which_columns_are_a_position():
    def closeness_to_another(rows, action):
        distances = np.linalg.norm(rows[:, None, 2:] - rows[:, 2:], axis=-1) + 9 * np.eye(len(rows))
        return distances.min() - distances[action].min()

    space, draw = spaces.Box(-1, 1, (6, 4)), lambda random: points(random, 12).reshape(6, 4)
    assert mean_pay(one_decision(space, spaces.Discrete(6), draw, closeness_to_another), 5_000)[0] > -0.08  # or -0.28


def links(random, n):
    upper = np.triu(random.random((n, n)) < 0.2, 1)
    return (upper | upper.T).astype(np.int8)


@pytest.mark.slow
def test_a_square_table_may_be_a_graph_whose_nodes_another_key_describes():
    def regret(seen, node):
        sums = seen["links"] @ seen["weights"]
        return sums[node] - sums.max()

    space = spaces.Dict(links=spaces.MultiBinary((16, 16)), weights=spaces.Box(-1, 1, (16,)))
    task = one_decision(
        space,
        spaces.Discrete(16),
        lambda random: dict(links=links(random, 16), weights=points(random, 8).ravel()),
        regret,
    )
    assert mean_pay(task, 3_000)[0] > -0.15  # a random node is worth -1.6


@pytest.mark.slow
def test_a_square_table_may_also_be_a_board():
    def draw(random):
        return np.eye(64, dtype=np.int8)[random.integers(64)].reshape(8, 8)

    def names_the_quarter(board, action):
        return action == np.argwhere(board)[0] // 4 @ [1, 2]

    assert (
        mean_pay(one_decision(spaces.MultiBinary((8, 8)), spaces.Discrete(4), draw, names_the_quarter), 2_000)[0] > 0.97
    )
