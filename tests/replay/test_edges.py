import pickle

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dtqn import DTQN, SequentialReplayBuffer
from sb3_dtqn.replay.priorities import Priorities
from tests.helpers import Toy, images, small, weights
from tests.replay.test_buffer import ACTIONS, STACK, experience, filled

OURS = dict(replay_buffer_class=SequentialReplayBuffer, policy_kwargs=dict(net_arch=[4]))


@pytest.mark.parametrize("steps", [0, 7, 33])
def test_sb3s_arrays_are_read_only_copies(steps):
    ours, theirs = (kind(40, STACK, ACTIONS, "cpu", 2) for kind in (SequentialReplayBuffer, ReplayBuffer))
    for step in experience("stack", 2, steps, np.random.default_rng(0)):
        ours.add(*step), theirs.add(*step)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
        assert not getattr(ours, name).flags.writeable
    with pytest.raises(AttributeError, match=r"use sample\(\)"):
        _ = SequentialReplayBuffer(10**5, images(4, 84, 84), ACTIONS).observations


def test_int32_step_numbers_read_the_same_frames():
    store, steps, envs = filled().store, np.arange(30, 80), np.zeros(50, int)
    wide, narrow = (store.read(("obs", steps.astype(kind), envs))[0][""] for kind in (np.int64, np.int32))
    assert np.array_equal(wide, narrow) and len(np.unique(wide, axis=0)) > 25


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("buffer_size", value) for value in (10**12, 0, "5,000", np.inf, np.nan)),
        *(("n_envs", value) for value in (0, 1.5)),
        *(("n_steps", value) for value in (0, 10**12)),
        ("gamma", "0.9"),
        ("optimize_memory_usage", "false"),
        ("handle_timeout_termination", "false"),
    ],
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        SequentialReplayBuffer(**{"buffer_size": 10, name: value}, observation_space=STACK, action_space=ACTIONS)


def test_pickled_priorities_follow_the_steps_stored():
    priorities = Priorities(10**7)
    priorities.set(np.arange(5000), np.arange(1.0, 5001))
    pickled = pickle.dumps(priorities)
    assert len(pickled) < 60_000
    (whole := Priorities.__new__(Priorities)).__setstate__(vars(priorities))  # as the first release pickled it
    for loaded in (pickle.loads(pickled), whole):
        assert np.array_equal(loaded.values, priorities.values) and np.array_equal(loaded.sums, priorities.sums)


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_frames_train_the_same_under_a_vec_normalize_that_does_nothing(algorithm):
    def trained(wrap):
        return weights(small(algorithm, wrap(make_vec_env(lambda: Toy(images(36, 36, 3)))), **OURS).learn(32))

    assert trained(lambda env: VecNormalize(env, norm_obs=False, norm_reward=False)).equal(trained(lambda env: env))


@pytest.mark.parametrize("algorithm", [DQN, DTQN])
def test_rewards_are_stored_raw_under_a_stack_outside_vec_normalize(algorithm):
    env = VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 4)
    assert (small(algorithm, env, **OURS).learn(40).replay_buffer.rewards[:40] == 1).all()
    with pytest.raises(ValueError, match="outermost"):
        small(DTQN, env, replay_buffer_class=ReplayBuffer, n_steps=1).learn(1)
