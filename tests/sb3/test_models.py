from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.dqn.policies import QNetwork

from sb3_dtqn.sb3 import models
from tests.helpers import Toy, images, small


def test_wrap_env_monitors_vectorises_and_transposes():
    env = models.wrap_as_in_training(small(), Toy(images(8, 9, 3)))
    assert (env.reset().shape, env.env_is_wrapped(Monitor)) == ((1, 3, 8, 9), [True])


def test_net_args_and_a_fresh_extractor_make_a_q_network_that_ends_in_a_linear_layer():
    policy = small().policy
    network = QNetwork(**models.network_arguments(policy))
    assert str(network) == str(policy.q_net) and network.features_extractor is not policy.q_net.features_extractor
    assert (network.q_net[-1].in_features, network.q_net[-1].out_features) == (64, 2)


def test_sb3s_q_network_ignores_where_actions_start():
    env = Toy()
    env.action_space = gym.spaces.Discrete(2, start=5)
    model = small(DQN, env)
    assert model.predict(np.zeros(3), deterministic=True)[0] in (0, 1)
    with pytest.raises(ValueError, match="plays actions from 0"):
        models.check_first_action(model)


def test_a_buffer_reads_its_device_at_each_sample():
    buffer = small().learn(8).replay_buffer
    buffer.device = th.device("meta")
    assert models.sample_on_host(buffer, 2, None).rewards.tolist() == [[1], [1]]
    assert buffer.sample(2).rewards.is_meta


def test_a_saved_model_is_a_zip_whose_data_is_json():
    model = small()
    model.notes = [{"scores": [1.5]}]
    model.save("model.zip")
    assert models.saved_attribute(Path("model.zip"), "notes") == [{"scores": [1.5]}]


def test_dqn_sets_epsilon_from_its_schedule_after_callbacks_and_before_it_acts():
    model = small()
    model.exploration_schedule = lambda _: 0.25
    model.learn(4, lambda *_: setattr(model, "exploration_rate", 0.5) is None)
    assert model.exploration_rate == 0.25


def test_a_q_network_knows_its_arguments_and_a_model_its_updates():
    model = small(policy_kwargs=dict(net_arch=[3])).learn(28)
    assert models.count_updates(model) == 2
    assert type(model.q_net)(**models.arguments_of(model.q_net)).q_net[0].out_features == 3
