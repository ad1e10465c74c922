import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import AtariPreprocessing, make_atari
from sb3_dtqn.envs.atari import get_protocol
from sb3_dtqn.envs.threaded import ThreadedAtari
from sb3_dtqn.evaluation.baselines import hold_action, play_randomly
from sb3_dtqn.evaluation.play import Strategy, action_names, play
from tests.helpers import BREAKOUT, Toy

INVADERS = "SpaceInvadersNoFrameskip-v4"


def test_short_games_arent_favoured():
    env = DummyVecEnv([lambda: Toy(length=2), lambda: Toy(length=9)])
    games = play(env, Strategy(lambda *_: np.array([0, 1])), n_games=5)
    assert (games.scores, games.action_counts, games.top_action_share) == ([2, 9, 2, 9, 2], [6, 18], 0.75)


@pytest.mark.parametrize("make", [make_atari, make_atari_env], ids=["ours", "sb3's"])
def test_games_are_whole_and_fresh_after_one_that_was_cut(make):
    env = make(INVADERS)
    cut = hold_action(env, 1, n_games=1, max_steps=500)
    assert cut.capped == [True] and 50 < cut.scores[0] < 285
    whole = hold_action(env, 1, n_games=1)
    assert (whole.scores, whole.capped, whole.collapsed) == ([285], [False], True)


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
def test_a_player_that_never_fires_is_capped(vec_env):
    env = make_atari(BREAKOUT, preprocessing="paper", vec_env=vec_env)
    games = hold_action(env, action_names(env).index("NOOP"), n_games=2, max_steps=50)
    assert (games.scores, games.lengths, games.capped) == ([0, 0], [50, 50], [True, True])


def test_a_blind_player_stops_after_three_endless_games(monkeypatch):
    monkeypatch.setattr("sb3_dtqn.evaluation.baselines.MAX_STEPS", 50)
    env = make_atari(BREAKOUT, preprocessing="paper")
    assert hold_action(env, action_names(env).index("NOOP"), n_games=30, max_steps=50).capped == [True] * 3


def test_epsilon_is_applied_and_global_generators_are_left_alone():
    env, state = make_vec_env("CartPole-v1"), np.random.get_state()[1:3]
    assert play(env, Strategy(lambda *_: np.array([0])), 20, epsilon=1.0).mean > 1.5 * hold_action(env, 0, 20).mean
    assert play_randomly(env, 5, seed=1) == play_randomly(env, 5, seed=1) != play_randomly(env, 5, seed=2)
    assert all(map(np.array_equal, state, np.random.get_state()[1:3]))


@pytest.mark.parametrize("vec_env", ["dummy", "ale"])
def test_a_game_that_the_emulator_cuts_is_capped(vec_env):
    limit = dict(max_num_frames_per_episode=200)
    if vec_env == "ale":
        env = ThreadedAtari(BREAKOUT, 1, get_protocol("paper"), limit)
    else:
        env = make_vec_env(BREAKOUT, env_kwargs=limit, wrapper_class=lambda game: AtariPreprocessing(game, "paper"))
    games = hold_action(env, 0, n_games=2)
    assert (games.scores, games.capped) == ([0, 0], [True, True]) and max(games.lengths) <= 50


def test_a_tasks_own_time_limit_is_a_normal_end():
    games = hold_action(make_vec_env("MountainCar-v0"), 0, n_games=1)
    assert (games.lengths, games.capped) == ([200], [False])


def test_an_episode_that_seems_endless_is_pointed_out():
    with pytest.warns(UserWarning, match="max_episode_steps"):
        games = play(
            DummyVecEnv([lambda: Toy(length=-1)]), Strategy(lambda *_: np.array([0])), n_games=1, max_steps=10_000
        )
    assert games.capped == [True]
