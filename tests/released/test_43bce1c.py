"""What commit 43bce1c stored, and what it computed, against today's code. write_43bce1c.py made the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch as th

from sb3_dtqn import DTQN, load_agent
from sb3_dtqn.config.stored import write_config
from sb3_dtqn.runs.folder import RunFolder
from tests.helpers import BREAKOUT, cli, weights
from tests.released import write_43bce1c as write
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed onto")
each_env = pytest.mark.parametrize("env", ["Taxi-v4", BREAKOUT])
each_agent = pytest.mark.parametrize("name", write.NAMES)


@pytest.fixture(autouse=True)
def unpacked(in_scratch_folder):
    with tarfile.open(Path(__file__).with_name("43bce1c.tar.xz")) as archive:
        archive.extractall(filter="data")


def assert_as_stored(name, arrays):
    theirs = np.load(f"{name}.npz")
    for what, ours in arrays.items():
        np.testing.assert_allclose(ours, theirs[what], atol=2e-5, err_msg=what)


@each_agent
def test_a_model_and_its_buffer_load_whole_and_train_on(name):
    DTQN.load(f"{name}.zip").save("again")
    model = DTQN.load("again", write.new_agent(name).get_env(), device="cpu")
    model.load_replay_buffer(name)
    assert_as_stored(name, write.answers(model) | write.contents(model.replay_buffer))
    assert model.reward_scale == pytest.approx(json.loads(Path(f"{name}.json").read_text())["reward_scale"])
    before = weights(model)
    model.learn(40, reset_num_timesteps=False)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)


@each_agent
def test_an_agent_file_is_shown_the_same_and_gives_the_same_values(name):
    assert_as_stored(name, write.answers(load_agent(f"{name}.safetensors", "cpu", env=write.env_of(name))))


def test_a_model_that_was_made_without_a_config_keeps_its_settings():
    model = DTQN.load("bare")
    assert (model.loss, model.n_steps, model.batch_size, model.learning_rate) == ("huber", 5, 32, 2.5e-4)


@each_env
def test_a_runs_agent_file_and_a_new_export_give_the_same_values(env):
    cli("export", f"logs/dtqn/{env}_1", "-o", "again.safetensors")
    for path in (f"{env}.safetensors", "again.safetensors"):
        assert_as_stored(env, write.answers(load_agent(path, device="cpu")))


@each_env
def test_a_stopped_run_resumes_and_a_finished_one_is_extended(env):
    cli("train", "--resume", f"logs/dtqn/{env}_2", "--no-progress")
    cli("train", "--resume", f"logs/dtqn/{env}_1", "-n", 200, "--no-progress")
    assert [DTQN.load(f"logs/dtqn/{env}_{run}/{env}.zip").num_timesteps for run in (2, 1)] == [160, 200]


def test_a_study_reports_and_takes_a_third_seed():
    before = {path: path.read_bytes() for path in Path("study/runs").rglob("*.*")}
    with in_process() as started:
        cli(*write.COMPARE.split(), "--seeds", 1, 2, 3)
        assert started == [("tiny", "Taxi-v4", 3)]
    assert before == {path: path.read_bytes() for path in before}
    assert Path("study/report_runs.csv").read_text().count("final model") == 3


@pytest.mark.slow
def test_a_study_that_extended_the_atari_recipe_keeps_that_recipe():
    compare = [*write.COMPARE.split(), "--env", BREAKOUT, "--held-episodes", 0, "--max-steps", 5, "--out", "atari"]
    released = RunFolder(f"logs/dtqn/{BREAKOUT}_1").config
    write_config(Path("tiny.yml"), {"atari": released})
    with in_process():
        cli(*compare, "--seeds", 1, "--algo", "dtqn")
        Path("tiny.yml").write_text(write.CONFIG)
        with pytest.warns(UserWarning, match="tiny carries on with the annealing_cycles, "):
            cli(*compare, "--seeds", 1, 2)
    (second,) = Path("atari").glob("runs/*/*/seed_2/dtqn/*_1")
    assert RunFolder(second).config == released and released["policy"].endswith("SpritePolicy")


def test_a_tuning_study_takes_another_trial(capsys):
    cli(*write.TUNE.split(), "--n-trials", 1)
    assert "the best of 3" in capsys.readouterr().out
