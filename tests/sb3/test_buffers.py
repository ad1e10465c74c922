import pytest
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_dtqn.sb3.buffers import find_owner
from tests.helpers import python, small


class Spy(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.told, self.owner = set(kwargs), find_owner("_setup_model")


def test_sb3_builds_a_custom_buffer_in_setup_model_and_tells_it_nothing():
    with pytest.warns(UserWarning, match="`n_steps=5` is ignored"):
        model = small(n_steps=5, replay_buffer_class=Spy)
    assert model.replay_buffer.owner is model and not model.replay_buffer.told & {"n_steps", "gamma"}


@pytest.mark.slow
def test_its_warning_is_worded_as_our_filter_expects():
    code = """
import warnings, stable_baselines3 as sb3, sb3_dtqn
with warnings.catch_warnings(record=True) as caught:
    sb3.DQN("MlpPolicy", "CartPole-v1", n_steps=5, replay_buffer_class=sb3_dtqn.SequentialReplayBuffer)
print(len(caught))
"""
    assert python("-c", code) == "0\n"
