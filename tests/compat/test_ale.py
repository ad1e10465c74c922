import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor

from sb3_dtqn import AtariPreprocessing
from sb3_dtqn.compat.ale import can_run_unseen
from tests.helpers import BREAKOUT


@pytest.mark.parametrize("env_id", [BREAKOUT, "ALE/Centipede-v5"])
@pytest.mark.parametrize("limit", [201, 202, 203, 204, 3000])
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
