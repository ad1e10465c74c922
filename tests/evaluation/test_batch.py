from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import make_atari
from sb3_dtqn.evaluation.batch import GameBatch, batch_size
from sb3_dtqn.evaluation.control import filmed
from sb3_dtqn.evaluation.play import Strategy, as_scored, play
from sb3_dtqn.evaluation.starts import with_opening


class Countdown(gym.Env):
    """It shows the steps that are left, and pays 1 for each."""

    observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.steps_taken = length, 0

    def reset(self, *, seed=None, options=None):
        self.left = self.length
        return np.float32([self.left]), {"action_mask": self.left % 2 == np.arange(2)}

    def step(self, action):
        self.left, self.steps_taken = self.left - 1, self.steps_taken + 1
        return (
            np.float32([self.left]),
            1.0,
            self.left == 0,
            False,
            {"action_mask": self.left % 2 == np.arange(2)},
        )


def countdowns(*lengths):
    return GameBatch([make_vec_env(Countdown, env_kwargs={"length": length}) for length in lengths])


IDLE = Strategy(lambda seen, *_: np.zeros(len(seen), int))


@pytest.mark.parametrize(("n_games", "size"), [(1, 1), (10, 10), (16, 16), (17, 9), (30, 15), (100, 15)])
def test_batches_are_equally_full(n_games, size):
    assert batch_size(n_games) == size


def test_a_game_that_is_over_takes_no_more_steps_and_is_not_filmed():
    batch = countdowns(2, 7, 4)
    player, film = filmed(batch, IDLE)
    assert play(batch, player, 5, max_steps=6).scores == [2, 6, 4, 2, 6]
    assert batch.get_attr("steps_taken") == [4, 12, 4]
    assert [frame.item() for frame in film] == [2, 1] * 2 + [7, 6, 5, 4, 3, 2] * 2 + [4, 3, 2, 1]


def test_the_network_sees_only_the_games_that_go_on_and_their_masks():
    batch, seen = countdowns(2, 5, 3), []

    def predict(observations, deterministic, action_masks):
        seen.append(observations[:, 0].tolist())
        assert action_masks.argmax(axis=1).tolist() == [left % 2 for left in seen[-1]]
        return action_masks.argmax(axis=1), None

    games = play(batch, as_scored(SimpleNamespace(predict=predict, action_masking=True), batch), 3)
    assert seen == [[2, 5, 3], [1, 4, 2], [3, 1], [2], [1]] and games.action_counts == [4, 6]


def test_a_whole_batch_starts_only_once_some_games_have_ended():
    endless, ending = countdowns(*[1000] * 8), countdowns(*[3] * 8)
    assert play(endless, IDLE, 10, max_steps=27, patience=50).capped == [True, True]
    assert play(ending, IDLE, 10, max_steps=27, patience=50).scores == [3] * 10
    assert ending.get_attr("steps_taken") == [6, 6, 3, 3, 3, 3, 3, 3]


def test_atari_games_score_as_in_sb3s_own_vector_environment():
    player = Strategy(lambda tables, *_: tables[:, :3, 1].sum(axis=1) % 4)
    batch = GameBatch([make_atari("BreakoutNoFrameskip-v4", observation="sprites") for _ in range(3)])
    plain = make_atari("BreakoutNoFrameskip-v4", 3, observation="sprites")
    ours, theirs = (play(with_opening(env), player, 3, 0.1, max_steps=400) for env in (batch, plain))
    assert ours == theirs and len(set(ours.lengths)) > 1
