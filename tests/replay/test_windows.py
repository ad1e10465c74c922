import pickle
from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_dtqn import HistoryWrapper, SequentialReplayBuffer
from sb3_dtqn.replay.trajectories import Trajectories, n_step_returns
from tests.helpers import SPACES, Counter, Toy


def fill(envs, context_length, steps, capacity, twin=False, **kwargs):
    env = DummyVecEnv([lambda env=env: HistoryWrapper(env, context_length) for env in envs])
    layout = (capacity * len(envs), env.observation_space, env.action_space, "cpu", len(envs))
    buffers = [SequentialReplayBuffer(*layout, **kwargs), *([DictReplayBuffer(*layout)] if twin else [])]
    env.seed(0)
    window = env.reset()
    for _ in range(steps):
        actions = np.random.randint(2, size=len(envs))
        following, rewards, dones, infos = env.step(actions)
        reached = {
            key: np.stack([info.get("terminal_observation", {key: row})[key] for row, info in zip(rows, infos)])  # noqa: B905
            for key, rows in following.items()
        }
        for buffer in buffers:
            buffer.add(window, reached, actions, rewards, dones, infos)
        window = following
    return buffers


@pytest.mark.parametrize("seed", range(12))
def test_training_sees_the_very_windows_that_acting_saw(seed):
    random = np.random.default_rng(seed)
    envs = [Toy(SPACES["dict" if seed % 2 else "box"], int(length)) for length in random.integers(1, 14, seed % 3 + 1)]
    ours, stock = fill(envs, int(random.integers(1, 8)), int(random.integers(1, 60)), int(random.integers(1, 20)), True)
    for buffer in (ours, pickle.loads(pickle.dumps(ours))):
        for sample in (buffer.sample, partial(buffer.sample_trajectories, n_steps=1, every_step=True)):
            np.random.seed(seed)
            expected = stock.sample(100)
            np.random.seed(seed)
            actual = sample(100)
            for key in expected.observations:
                assert np.array_equal(actual.observations[key], expected.observations[key])
                assert np.array_equal(actual.next_observations[key], expected.next_observations[key])


def test_returns_by_hand():
    # A window of 3 with 2-step returns. The episode ends one step on, and 99 is the next episode's reward.
    rewards, actions = np.array([[1.0, 2, 4, 99]]), np.zeros((1, 3, 1))
    returns = n_step_returns(Trajectories(None, None, actions, rewards, np.array([1]), np.array([True])), gamma=0.5)
    assert returns.next_masks is None
    assert {name: values[0].tolist() for name, values in returns._asdict().items() if name != "next_masks"} == {
        "rewards": [2, 4, 4],
        "dones": [0, 1, 1],
        "discounts": [0.25, 0.25, 0.5],
        "next_positions": [2, 5, 5],
    }


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("n_steps", [1, 3, 6])
def test_every_valid_step_gets_its_own_transition(n_steps, truncate):
    (buffer,) = fill([Counter(7, truncate)], context_length=4, steps=45, capacity=30, n_steps=n_steps, gamma=0.5)
    batch = buffer.sample_trajectories(200, n_steps, every_step=True)
    returns = n_step_returns(batch, 0.5)
    end_to_end = np.concatenate([batch.observations["vector"], batch.next_observations["vector"]], axis=1)
    newest = 1 + 45 + 45 // 7  # each reset counts too
    for sample, position in np.argwhere(batch.observations["history_mask"]):
        count = int(end_to_end[sample, position, 0])
        last = min((count - 1) // 8 * 8 + 8, newest)
        successor = min(count + n_steps, last)
        assert end_to_end[sample, returns.next_positions[sample, position], 0] == successor
        assert returns.rewards[sample, position] == sum(10 * (count + 1 + k) / 2**k for k in range(successor - count))
        assert returns.discounts[sample, position] == 0.5 ** (successor - count)
        assert returns.dones[sample, position] == (successor % 8 == 0 and not truncate)
        if position < 3:
            assert batch.observations["previous_action"][sample, position + 1, batch.actions[sample, position, 0]] == 1


@pytest.mark.parametrize("space", ["box", "colour"])
def test_bytes_per_step_do_not_grow_with_the_window(space):
    short, long = (fill([Toy(SPACES[space], 100)], length, 300, 20_000)[0].nbytes for length in (8, 80))
    assert long < 1.005 * short


def test_a_window_that_did_not_slide_is_refused():
    (buffer,) = fill([Toy()], 3, steps=0, capacity=9)
    first, second = ({key: rows[None] for key, rows in buffer.observation_space.sample().items()} for _ in range(2))
    with pytest.raises(ValueError, match="inside HistoryWrapper"):
        buffer.add(first, second, np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert buffer.size() == 0
