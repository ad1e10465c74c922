import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import VecRepeatPenalty
from tests.helpers import Toy


@pytest.mark.parametrize("wrap", [Monitor, lambda env: env])
def test_held_actions_cost_reward_but_not_score(wrap):
    env = VecRepeatPenalty(DummyVecEnv([lambda: wrap(Toy(length=7))]), penalty=0.25, patience=2)
    env.reset()
    steps = [env.step(np.array([action])) for action in [0, 0, 0, 0, 1, 1, 1, 1]]
    assert [reward[0] for _, reward, _, _ in steps] == [1, 1, 0.75, 0.75, 1, 1, 0.75, 1]
    assert steps[6][3][0]["episode"]["r"] == 7
