import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from sb3_dtqn import HistoryWrapper
from tests.helpers import SPACES, Counter, Toy


def test_the_window_by_hand():
    env = HistoryWrapper(Counter(length=9), context_length=3)
    first = env.reset()[0]
    env.step(1)
    window = {key: rows.tolist() for key, rows in env.step(0)[0].items()}
    assert window == {
        "vector": [[1], [2], [3]],
        "previous_action": [[0, 0], [0, 1], [1, 0]],
        "previous_reward": [0, 20, 30],
        "history_mask": [1, 1, 1],
    }
    assert env.step(0)[0]["vector"].tolist() == [[2], [3], [4]]
    assert (first["vector"].tolist(), first["history_mask"].tolist()) == ([[0], [0], [1]], [0, 0, 1])
    again = env.reset()[0]
    assert not any(rows[:2].any() for rows in again.values())


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_windows_lie_in_their_space(space):
    env = HistoryWrapper(Toy(space), 4)
    assert all(window in env.observation_space for window in (env.reset(seed=0)[0], env.step(0)[0]))


def test_discrete_values_are_one_hot_and_images_stay_bytes():
    image = np.full((16, 16), 7, np.uint8)
    space = spaces.Tuple([spaces.Discrete(3, start=5), spaces.Box(0, 255, (16, 16), np.uint8)])
    window = HistoryWrapper(gym.wrappers.TransformObservation(Toy(), lambda _: (6, image), space), 1).reset()[0]
    assert window["vector"].tolist() == [[0, 1, 0]]
    assert window["image_0"].dtype == np.uint8 and np.array_equal(window["image_0"], image[None, None])


@pytest.mark.parametrize(
    ("make", "length", "message"),
    [
        (Toy, 0, "context_length"),
        (lambda: Toy(spaces.Dict(mission=spaces.Text(5))), 2, "not Text"),
        (lambda: make_vec_env("CartPole-v1"), 2, "wrapper_class=HistoryWrapper"),
        (lambda: HistoryWrapper(Toy(), 2), 2, "wrap it once"),
    ],
)
def test_bad_input_is_named(make, length, message):
    with pytest.raises(ValueError, match=message):
        HistoryWrapper(make(), length)
