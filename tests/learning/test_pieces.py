"""Training in many calls of ``learn``, after loading, and with settings that are assigned on the way."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import DTQN, load_agent, make_agent, save_agent
from tests.helpers import Toy, small, weights


def score(model):
    return evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=0), 10)[0]


@pytest.mark.slow
def test_forty_short_calls_balance_the_pole_and_a_little_more_after_loading_does_no_harm():
    in_pieces = make_agent("CartPole-v1", seed=1, device="cpu")
    for _ in range(40):
        in_pieces.learn(500, reset_num_timesteps=False)
    before = score(in_pieces)
    assert before >= 450
    in_pieces.save("model")
    save_agent(in_pieces, "pole.safetensors")
    loaded = [DTQN.load("model", make_vec_env("CartPole-v1", n_envs), device="cpu") for n_envs in (8, 1)]
    for model in [*loaded, load_agent("pole.safetensors", device="cpu")]:
        model.set_random_seed(0)
        assert score(model.learn(1_000)) >= 0.95 * before
        assert not th.equal(weights(model), weights(in_pieces))


def test_calls_of_one_step_move_the_weights():
    model = make_agent("CartPole-v1", seed=1, device="cpu").learn(240)
    for _ in range(3):
        before = weights(model)
        assert not th.equal(weights(model.learn(1, reset_num_timesteps=False)), before)


def test_a_model_loaded_with_fewer_environments_makes_as_many_updates_for_each_step():
    make_agent("CartPole-v1", seed=1, device="cpu").save("model")
    model = DTQN.load("model", make_vec_env("CartPole-v1", 1), device="cpu").learn(280)
    assert model._n_updates == 80 / 8


def test_restarted_schedules_explore_as_a_new_agents_do():
    model, rates = small(DTQN, exploration_fraction=0.5).learn(100), []
    model.restart_schedules()
    model.learn(100, lambda *_: rates.append(model.exploration_rate) or True)
    assert rates[0] == 1 and rates[-1] == model.exploration_final_eps


def test_assigned_settings_are_used():
    model = small(DTQN, train_freq=4).learn(40)
    model.learning_rate, model.train_freq = 0.123, 2
    model.exploration_fraction, model.exploration_final_eps = 0.001, 0.7
    updates = model._n_updates
    model.learn(40, reset_num_timesteps=False)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0.123
    assert model.exploration_rate == 0.7 and model._n_updates == updates + 20
    with pytest.raises(ValueError, match="learning_rate"):
        model.learning_rate = np.nan


def test_predict_explores_no_more_after_a_second_call_than_after_the_first():
    model = small(DTQN).learn(100)
    assert model.learn(20, reset_num_timesteps=False).exploration_rate == model.exploration_final_eps


def test_a_new_task_keeps_the_network_and_nothing_of_the_old_rewards():
    model = small(DTQN, Toy(reward=1.0), "AutoPolicy").learn(40)
    before = weights(model)
    model.set_env(Toy(reward=2**-10))
    model.start_new_task()
    assert model.learn(20).reward_scale == 2**-10 and th.equal(weights(model), before)  # which is its new warm-up
    assert model.replay_buffer.size() == 20


def test_an_agents_file_keeps_the_settings_of_training_also_those_that_were_assigned():
    model = DTQN("AutoPolicy", gym.make("CartPole-v1"), device="cpu")
    for rate, at_half in [(model.learning_rate, 1e-3), (1e-5, 1e-5)]:
        model.learning_rate, model.exploration_final_eps = rate, 0.3
        save_agent(model, "pole.safetensors")
        loaded = load_agent("pole.safetensors", device="cpu")
        for name in ("batch_size", "prioritized_replay", "learning_starts", "exploration_final_eps", "train_freq"):
            assert getattr(loaded, name) == getattr(model, name), name
        assert loaded.lr_schedule(0.5) == at_half
    with pytest.raises(ValueError, match="without VecNormalize"):
        load_agent("pole.safetensors", env=VecNormalize(make_vec_env("CartPole-v1")))
    with pytest.raises(ValueError, match="load_agent"):
        DTQN.load("pole.safetensors")


def test_a_subclass_is_told_of_a_hook_that_would_never_be_called():
    with pytest.raises(TypeError, match=r"never call Mine\._on_step"):
        type("Mine", (DTQN,), {"_on_step": lambda self: None})
