"""What commit 91b4e64 stored, and what it computed, against today's code. write_91b4e64.py made the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch as th

from sb3_dtqn import DTQN, load_agent
from sb3_dtqn.cli import main
from sb3_dtqn.report.finding import read_records
from tests.helpers import BREAKOUT, cli, weights
from tests.released import write_91b4e64 as write
from tests.released.updates import as_released
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed onto")
each_env = pytest.mark.parametrize("env", ["CartPole-v1", BREAKOUT])


@pytest.fixture(autouse=True)
def unpacked(in_scratch_folder):
    with tarfile.open(Path(__file__).with_name("91b4e64.tar.xz")) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("name", write.SPACES)
def test_a_model_and_its_buffer_load_whole_and_train_on(name):
    theirs = np.load(f"{name}.npz")
    for what, ours in write.one_update(name, as_released).items():
        assert np.linalg.norm(ours - theirs[what]) <= 1e-4 * np.linalg.norm(theirs[what]), what
    DTQN.load(f"{name}.zip").save("again")
    model = DTQN.load("again", write.make_env(name), device="cpu")
    model.load_replay_buffer(name)
    np.testing.assert_allclose(write.q_values(model, write.make_env(name)), theirs["q_values"], atol=2e-5)
    assert model.reward_scale == pytest.approx(json.loads(Path(f"{name}.json").read_text())["reward_scale"])
    before = weights(model)
    model.learn(8, reset_num_timesteps=False)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)


@each_env
def test_an_agent_file_and_a_new_export_of_its_run_give_the_same_values(env):
    cli("export", f"logs/dtqn/{env}_1", "-o", "again.safetensors")
    for path in (f"{env}.safetensors", "again.safetensors"):
        agent = load_agent(path, device="cpu")
        np.testing.assert_allclose(write.q_values(agent, agent.get_env()), np.load(f"{env}.npy"), atol=2e-5)


@each_env
def test_a_stopped_run_resumes_and_a_finished_one_is_extended(env):
    cli("train", "--resume", f"logs/dtqn/{env}_2", "--no-progress")
    cli("train", "--resume", f"logs/dtqn/{env}_1", "-n", 160, "--no-progress")
    assert [DTQN.load(f"logs/dtqn/{env}_{run}/{env}.zip").num_timesteps for run in (2, 1)] == [120, 160]


@each_env
@pytest.mark.parametrize("path", ["{0}.safetensors", "logs/dtqn/{0}_1/{0}.zip"])
@pytest.mark.slow
def test_fine_tuning_keeps_the_network_and_its_head(env, path):
    cli("train", "--env", env, "-i", path.format(env), "-n", 16, "--eval-freq", -1)
    old, new = (DTQN.load(f"logs/dtqn/{env}_{run}/{env}.zip") for run in (1, 3))
    assert th.equal(weights(old), weights(new)) and old.learner.objective == new.learner.objective


def test_a_study_reports_and_takes_a_third_seed():
    before = {path: path.read_bytes() for path in Path("study/runs").rglob("*.*")}
    with in_process() as started:
        cli(*write.COMPARE.split(), "--seeds", 1, 2, 3)
        assert started == [("tiny", "CartPole-v1", 3)]
    assert before == {path: path.read_bytes() for path in before}
    assert Path("study/report_runs.csv").read_text().count("final model") == 3


@pytest.mark.parametrize("own", ["gamma: 0.99", "exploration_final_eps: 0.5"])
def test_a_study_keeps_the_earlier_defaults_only_if_its_own_config_is_unchanged(own, capsys):
    Path("tiny.yml").write_text(f"{write.CONFIG}  {own}\n")
    assert main(write.COMPARE.split()) and "holds a study with other settings" in capsys.readouterr().err


def test_an_atari_study_reports_the_same_figures():
    theirs = {path: pd.read_csv(path) for path in Path("atari_study").glob("report_[irs]*.csv")}
    cli("report", "atari_study")
    assert len(theirs) == 3
    for path, table in theirs.items():
        if "parameters" in table:  # it counted the habit's four numbers
            table["parameters"] -= 4
        table = table.replace(
            "dopamine, baselines;", "dopamine, baselines/atari/data;", regex=True
        )  # a fuller citation
        pd.testing.assert_frame_equal(pd.read_csv(path), table)


def test_an_atari_study_takes_a_second_seed_once_its_config_names_the_pixel_recipe(capsys):
    Path("tiny.yml").write_text(write.CONFIG.replace("extends: dtqn", "extends: dtqn/conv"))
    with in_process() as started:
        cli(*write.ATARI_COMPARE.split(), "--seeds", 1, 2)
        assert started == [("tiny", BREAKOUT, 2)]
    assert "tiny is the only config to rank" in capsys.readouterr().out


def test_a_tuning_study_takes_another_trial(capsys):
    cli(*write.TUNE.split(), "--n-trials", 1)
    assert "the best of 3" in capsys.readouterr().out


def test_a_studys_files_as_an_editor_leaves_them_give_the_same_runs_or_name_the_value():
    def read():
        return [(record.status, record.scores, record.seconds) for record in read_records(Path("study"))]

    expected, settings = read(), json.loads(Path("study/study.json").read_text())
    Path("study/study.json").write_text(json.dumps({**settings, "seeds": [1.0, 2.0]}))
    assert read() == expected
    time = next(Path("study").rglob("time.json"))
    time.write_text(json.dumps({**json.loads(time.read_text()), "seconds": {"wall": float("nan")}}))
    with pytest.warns(UserWarning, match="at seconds/wall: input should be a finite number"):
        read()
    settings["configs"]["tiny"]["algo"] = "dtqn."
    Path("study/study.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="tiny's algo"):
        read()
    Path("study/study.json").write_text(json.dumps({**settings, "format": "1"}))
    with pytest.warns(UserWarning, match="its format must be a number"):
        read()
    del settings["configs"]["tiny"]["algo"]
    Path("study/study.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="tiny lacks its algo"):
        read()
