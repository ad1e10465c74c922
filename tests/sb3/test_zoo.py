import argparse
from pathlib import Path

import pytest
import rl_zoo3.train
from rl_zoo3 import exp_manager, get_latest_run_id
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_dtqn.config.entry import ZooSettings
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.sb3 import zoo


def experiment(**entry):
    return zoo.Experiment("dqn", "CartPole-v1", dict(policy="MlpPolicy", n_timesteps=9, **entry), "logs", verbose=0)


def test_its_commands_build_their_parsers_from_the_global_argparse_and_a_spec_uses_their_names():
    zoo.add_flags(parser := argparse.ArgumentParser(add_help=False), "train", without=["help"])
    ours = {"entry", "places", "minutes", "clock", "extended_at"}
    assert set(RunSpec.__annotations__) - set(vars(parser.parse_args([]))) == ours
    assert rl_zoo3.train.argparse is argparse


def test_preprocess_hyperparams_takes_just_these_keys_out_of_an_entry():
    own = dict(n_envs=3, frame_stack=2, normalize=False, env_kwargs={}, monitor_kwargs={})
    own.update(env_wrapper=None, vec_env_wrapper=None, callback=None)
    assert {*own, "n_timesteps"} == set(ZooSettings.model_fields)
    assert experiment(**own, gamma=0.5).arguments == dict(policy="MlpPolicy", gamma=0.5)


def test_create_envs_calls_the_global_make_vec_env_and_monitors_in_save_path():
    asked = {}
    env = experiment(frame_stack=2).make_env(
        3, Path("run"), base=lambda *a, **k: asked.update(k) or make_vec_env(*a, 3)
    )
    assert (asked["n_envs"], asked["monitor_dir"], env.observation_space.shape) == (3, "run", (8,))
    assert exp_manager.make_vec_env is make_vec_env


def test_statistics_in_the_working_directory_are_not_picked_up():
    Path("CartPole-v1").mkdir()
    VecNormalize(make_vec_env("CartPole-v1")).save("CartPole-v1/vecnormalize.pkl")
    assert not isinstance(experiment().make_env(1), VecNormalize)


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
