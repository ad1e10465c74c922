import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from stable_baselines3.common.monitor import Monitor

from sb3_dtqn import AtariPreprocessing
from sb3_dtqn.sb3.ale import can_run_unseen, take_frameskip
from tests.helpers import BREAKOUT


@pytest.mark.parametrize("env_id", [BREAKOUT, "ALE/Centipede-v5"])
@pytest.mark.parametrize("limit", [201, 202, 203, 204, 3000])
@pytest.mark.slow
def test_the_emulator_stands_still_after_the_end_so_unseen_frames_change_nothing(env_id, limit):
    fast, slow = (
        Monitor(wrap(gym.make(env_id, max_num_frames_per_episode=limit))) for wrap in (lambda e: e, gym.Wrapper)
    )
    assert can_run_unseen(fast) and not can_run_unseen(slow)
    envs = [AtariPreprocessing(monitor, "paper") for monitor in (fast, slow)]
    for env in envs:
        env.reset(seed=0)
    while not slow.episode_returns:
        action = np.random.randint(4)
        ours, theirs = (env.step(action) for env in envs)
        assert ours[1:4] == theirs[1:4] and (any(ours[2:4]) or np.array_equal(ours[0], theirs[0]))
    for books in ("episode_returns", "episode_lengths", "total_steps"):
        assert getattr(fast, books) == getattr(slow, books)


def test_the_game_reads_its_private_frameskip_at_each_step():
    env = gym.make("ALE/Breakout-v5")
    assert take_frameskip(env.unwrapped) == 4
    env.reset()
    assert env.step(0)[4]["episode_frame_number"] == 1


def test_the_threaded_emulator_presses_the_opening_fire_for_one_frame():
    games = AtariVectorEnv("breakout", 1, noop_max=1, use_fire_reset=True)
    assert games.reset(seed=1)[1]["episode_frame_number"][0] == 1
