import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecFrameStack, VecMonitor, VecNormalize

from sb3_dtqn.sb3 import wrappers
from tests.helpers import BREAKOUT, Toy


def test_was_real_done_decides_whether_a_reset_starts_a_new_game():
    env = make_vec_env(BREAKOUT, wrapper_class=EpisodicLifeEnv)

    def frame_after_reset():
        env.reset()
        return env.step([0])[3][0]["episode_frame_number"]

    assert [frame_after_reset(), frame_after_reset()] == [1, 3]
    wrappers.abandon_games(env)
    assert frame_after_reset() == 1


def test_was_real_done_can_be_set_between_a_step_and_a_reset():
    env = wrappers.LifeLossTerminal(gym.make(BREAKOUT))
    env.reset()
    while not env.step(1)[2]:
        pass
    assert [env.reset()[1]["lives"], env.reset()[1]["lives"]] == [4, 5]


@pytest.mark.parametrize("vec_monitor", [False, True])
def test_monitors_keep_the_running_score_in_rewards_or_episode_returns(vec_monitor):
    games = [Toy(), Toy(reward=3.0)]
    env = DummyVecEnv([lambda game=game: game if vec_monitor else Monitor(game) for game in games])
    env = VecMonitor(env) if vec_monitor else env
    env.reset()
    for _ in range(7):  # a game of five steps, and two more
        env.step(np.zeros(2, int))
    assert wrappers.running_score(env, 1) == 6


def test_a_frame_stack_keeps_its_depth_in_stacked_obs():
    env = make_vec_env(Toy)
    assert (wrappers.stack_depth(env), wrappers.stack_depth(VecCheckNan(VecFrameStack(env, 3)))) == (1, 3)


def test_seed_leaves_a_seed_for_each_environment_and_indices_count_them():
    env = make_vec_env(Toy, 3, seed=7)
    assert (wrappers.take_seeds(env), wrappers.take_seeds(env)) == ([7, 8, 9], [None] * 3)
    assert [wrappers.chosen(env, indices) for indices in (None, 2, [0, 1])] == [[0, 1, 2], [2], [0, 1]]


@pytest.mark.parametrize("norm_obs", [True, False])
def test_obs_rms_and_ret_rms_are_all_that_vec_normalize_learns(norm_obs):
    source = VecCheckNan(VecNormalize(make_vec_env(Toy), norm_obs=norm_obs))
    target = VecNormalize(make_vec_env(Toy), norm_obs=norm_obs)
    source.reset()
    for _ in range(4):
        source.step(np.zeros(1, int))
    wrappers.copy_normalization(source, target)
    values = np.ones((1, 3), np.float32)
    assert np.array_equal(target.normalize_obs(values), source.normalize_obs(values))
    assert target.normalize_reward(values[0, :1]) == source.normalize_reward(values[0, :1]) != 1
    assert target.ret_rms is not source.ret_rms
