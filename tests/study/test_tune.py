import shlex
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
import yaml

from sb3_dtqn import DTQN, make_agent
from sb3_dtqn.agents.describe import count_parameters
from sb3_dtqn.config.lookup import read_entry
from sb3_dtqn.config.packaged import find_config
from sb3_dtqn.config.stored import write_config
from sb3_dtqn.runs.tuning import open_storage
from sb3_dtqn.study.search_space import SearchSpace
from tests.helpers import BREAKOUT, Toy, cli, refused, with_another_packaged_config

MEMORY = "CartPoleNoVel-v1"
TUNE = ["tune", "--env", MEMORY, "-n", 64, "--n-evaluations", 2, "--eval-episodes", 1, "--seed", 0, "--no-progress"]
TUNE += ["-params", "learning_starts:48"]


def trials(storage=f"logs/dtqn/{MEMORY}-dtqn.log", name=f"{MEMORY}-dtqn"):
    return optuna.load_study(study_name=name, storage=open_storage(storage)).trials


def draw(config, n, cap=None, **overrides):
    algo = "dtqn" if config.startswith("dtqn") else "dqn"
    entry = {**read_entry(find_config(config), BREAKOUT)[0], "n_envs": 1, "buffer_size": 10, **overrides}
    space = SearchSpace(entry, algo, make_agent(BREAKOUT, config, **entry), cap)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    for _ in range(n):
        trial = study.ask()
        write_config(Path("trial.yml"), {BREAKOUT: space.sample(trial)})
        yield trial.params, make_agent(BREAKOUT, "trial.yml", algo=algo)


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize("config", ["dtqn", "dqn/vit", "dqn/projection", "dqn/dcqn"])
def test_every_trial_builds_under_the_cap_as_it_says(config):
    for params, model in draw(config, 2, cap=600_000):
        network = model.q_net.features_extractor.config
        assert count_parameters(model.q_net) <= 600_000
        assert f"dense={network.dense}" in params["shape"]
        assert params.get("gate") == (network.gate if getattr(network, "depth", 0) else None)
        assert model.lr_schedule(1) == pytest.approx(params["learning_rate"])
        for name in ("target_update_interval", "exploration_fraction", "n_steps"):
            assert getattr(model, name) == params[name]
        assert config != "dtqn" or model.loss == params["loss"]


def test_the_papers_callbacks_are_tuned_in_place_and_own_policy_kwargs_stay():
    own = "dict(activation_fn=nn.Tanh, features_extractor_kwargs=dict(readout='mean'))"
    for params, model in draw("dqn/vit", 3, callback=["sb3_dtqn.DTQNCallback"], policy_kwargs=own):
        (callback,) = yaml.safe_load(Path("trial.yml").read_text())[BREAKOUT]["callback"]
        settings = callback["sb3_dtqn.DTQNCallback"]
        assert settings["decay_episodes"] == params["decay_episodes"]
        assert settings.get("initial_loss", "auto") == params["loss"]
        assert (model.policy.activation_fn.__name__, model.q_net.features_extractor.config.readout) == ("Tanh", "mean")


def test_a_study_resumes_and_its_export_trains_the_best_trial(capsys):
    cli(*TUNE, "--n-trials", 1)
    study = optuna.load_study(study_name=None, storage=open_storage(f"logs/dtqn/{MEMORY}-dtqn.log"))
    study.ask()  # as a killed worker leaves it
    cli(*TUNE, "--max-total-trials", 2)
    first, killed, second = trials()
    assert [trial.state.name for trial in (first, killed, second)] == ["COMPLETE", "RUNNING", "COMPLETE"]
    assert first.params != second.params and len(first.intermediate_values) == 2

    cli(*shlex.split(capsys.readouterr().out.split("To train it: sb3-dtqn")[-1]))
    flags = ["--storage", f"logs/dtqn/{MEMORY}-dtqn.log", "--study-name", study.study_name]
    for trial in (study.best_trial, second):  # the first trial is the config itself, and may be the best
        cli("train", "--env", MEMORY, *flags, "--trial-id", trial.number)
    exported, best, sampled = (DTQN.load(f"logs/dtqn/{MEMORY}_{number}/{MEMORY}.zip") for number in (1, 2, 3))
    assert (exported.policy_kwargs, exported.loss, exported.gamma) == (best.policy_kwargs, best.loss, best.gamma)
    network, params = sampled.q_net.features_extractor.config, second.params
    assert f"width={network.width} depth={network.depth} dense={network.dense}" == params["shape"]
    assert (network.gate, network.heads, sampled.loss) == (params["gate"], params["heads"], params["loss"])

    assert "other settings for n_timesteps" in refused(capsys, *TUNE, "-n", 128)
    study.set_user_attr("sb3_dtqn", {"format": 99})
    assert "upgrade" in refused(capsys, *TUNE)


def test_a_worker_killed_with_the_journals_lock_holds_nobody_up():
    holder = "import os; from optuna.storages.journal import JournalFileSymlinkLock as Own; import filelock, sys\n"
    holder += "Own('s.log').acquire(); lock = filelock.FileLock('s.log.flock'); lock.acquire(); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", holder]).returncode == -9
    cli(*TUNE, "--storage", "s.log", "--n-trials", 1)
    assert trials("s.log")[0].state.name == "COMPLETE"


def test_a_trial_that_diverges_is_pruned():
    gym.register("Endless-v0", lambda: Toy(reward=np.inf))
    Path("mine.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 64, learning_starts: 8}")
    cli("tune", "--algo", "dtqn", "--env", "Endless-v0", "-conf", "mine.yml", "--n-trials", 1)
    assert trials("logs/dtqn/Endless-v0-mine.log", None)[0].state.name == "PRUNED"


def test_a_study_carries_on_with_its_stored_settings_when_a_packaged_config_has_changed(monkeypatch, capsys):
    cli(*TUNE, "--n-trials", 1)
    with_another_packaged_config(monkeypatch, f"{MEMORY}: {{policy: MlpPolicy, n_timesteps: 99, gamma: 0.1}}")
    cli(*TUNE, "--n-trials", 1)
    assert [trial.user_attrs["config"]["policy"] for trial in trials()] == ["HistoryPolicy"] * 2
    assert "other settings for" in refused(capsys, *TUNE, "gamma:0.1")


def test_a_worker_leaves_the_other_cores_to_other_workers():
    th.set_num_threads(2)
    cli(*TUNE, "--n-trials", 1)
    assert th.get_num_threads() == 1


def test_a_config_may_evaluate_by_itself_too():
    short = ["-n", 16, "--n-evaluations", 1, "--eval-episodes", 1, "--env-kwargs", "max_num_frames_per_episode:200"]
    small = ["-params", "policy:'sb3_dtqn.nets.policies.ConvPolicy'"]
    cli("tune", "--env", BREAKOUT, "-conf", "paper/conv", "--n-trials", 1, *short, *small)
    (trial,) = trials(f"logs/dqn/{BREAKOUT}-conv.log", None)
    assert trial.state.name == "COMPLETE"


def test_bad_trials_are_pruned_in_a_database():
    storage = ["--storage", "sqlite:///s.db", "--study-name", "s", "--n-startup-trials", 1]
    cli(*TUNE, *storage, "--n-trials", 1)
    study = optuna.load_study(study_name="s", storage="sqlite:///s.db")
    study.add_trial(optuna.create_trial(value=0, intermediate_values={1: 1e9, 2: 1e9}))
    cli(*TUNE, *storage, "--n-trials", 1)
    assert (study.trials[-1].state.name, len(study.trials[-1].intermediate_values)) == ("PRUNED", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-parameters", 10], "the smallest has"),
        (["--storage", "study.db"], "sqlite:///study.db"),
        (["--n-evaluations", 0], "--n-evaluations"),
        (["--algo", "qrdqn", "-conf", "dtqn"], "train -optimize"),
        (["-params", "gama:1"], "gama"),
    ],
)
def test_bad_input_is_named(flags, message, capsys):
    assert message in refused(capsys, *TUNE, *flags)


def test_a_config_without_attention_is_tuned_without_it():
    assert [len(model.q_net.features_extractor.blocks) for _, model in draw("dtqn/no-attention", 2)] == [0, 0]
