import argparse
from pathlib import Path

import pytest
import rl_zoo3.train
from rl_zoo3 import exp_manager, get_latest_run_id
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn import make_agent
from sb3_dtqn.config.entry import ZooSettings
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.sb3 import zoo


def test_its_commands_build_their_parsers_from_the_global_argparse_and_a_spec_uses_their_names():
    zoo.add_flags(parser := argparse.ArgumentParser(add_help=False), "train", without=["help"])
    ours = {"entry", "places", "minutes", "clock", "extended_at", "trained_agent_steps"}
    assert set(RunSpec.__annotations__) - set(vars(parser.parse_args([]))) == ours
    assert rl_zoo3.train.argparse is argparse


def test_we_read_the_same_keys_of_an_entry_as_it_does():
    own = dict(n_envs=3, frame_stack=2, normalize=False, env_kwargs={}, monitor_kwargs={}, n_timesteps=9)
    own.update(env_wrapper=None, vec_env_wrapper=None, callback=None)
    assert set(own) == set(ZooSettings.model_fields)
    manager = exp_manager.ExperimentManager(argparse.Namespace(), "dqn", "CartPole-v1", "logs", verbose=0)
    assert manager._preprocess_hyperparams(dict(own, gamma=0.5))[0] == dict(gamma=0.5)


def test_statistics_in_the_working_directory_are_not_picked_up():
    Path("CartPole-v1").mkdir()
    VecNormalize(make_vec_env("CartPole-v1")).save("CartPole-v1/vecnormalize.pkl")
    assert make_agent("CartPole-v1").get_vec_normalize_env() is None


def test_it_takes_a_folders_name_for_a_pattern():
    Path("logs[a]/CartPole-v1_4").mkdir(parents=True)
    assert (get_latest_run_id("logs[a]", "CartPole-v1"), zoo.latest_run_number(Path("logs[a]"), "CartPole-v1")) == (
        0,
        4,
    )


def test_its_sampler_and_pruner_read_only_flags():
    assert type(zoo.make_sampler("tpe", seed=0, n_startup_trials=1)).__name__ == "TPESampler"
    assert type(zoo.make_pruner("median", n_startup_trials=1, n_evaluations=3)).__name__ == "MedianPruner"


def test_settings_written_as_python_see_its_modules_names():
    assert zoo.evaluate("nn.Tanh is th.nn.Tanh")


def test_its_configs_are_inside_its_package():
    assert (zoo.CONFIGS / "ppo.yml").is_file()


def test_a_global_that_has_gone_is_noticed():
    with pytest.raises(AssertionError, match="isn't supported"):
        zoo.rebound(DQN.train, make_vec_env=None)
