"""What commit 94120ff stored, and what it computed, against today's code. write_94120ff.py made the archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch as th
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.save_util import load_from_pkl

from sb3_dtqn import DTQN, load_checkpoint, make_agent
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.tuning import open_storage
from tests.helpers import BREAKOUT, cli, refused, weights
from tests.released import write_94120ff as write
from tests.released.updates import as_released
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed onto")
FINISHED, STOPPED = Path("logs/dtqn/CartPole-v1_1"), Path("logs/dtqn/CartPole-v1_2")


@pytest.fixture(autouse=True)
def unpacked(in_scratch_folder):
    with tarfile.open(Path(__file__).with_name("94120ff.tar.xz")) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("name", write.MODELS)
def test_a_model_and_its_buffer_load_whole_and_train_on(name):
    model = write.MODELS[name][0].load(f"{name}.zip", write.make_env(name), device="cpu")
    model.load_replay_buffer(name)
    np.testing.assert_allclose(write.q_values(model, name), np.load(f"{name}.npz")["q_values"], atol=2e-5)
    for attribute, value in json.loads(Path(f"{name}.json").read_text()).items():
        assert getattr(model, attribute, []) == value or not (value or getattr(model, attribute))
    before, updates = weights(model), model._n_updates
    model.learn(8, write.make_callbacks(name), reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates, model.replay_buffer.full) == (108, updates + 4, True)
    assert weights(model).isfinite().all() and not th.equal(weights(model), before)


@pytest.mark.parametrize("name", write.MODELS)
def test_a_fixed_batch_gives_the_same_loss_gradients_and_priorities(name):
    theirs = np.load(f"{name}.npz")
    for what, ours in write.one_update(name, as_released).items():
        assert np.linalg.norm(ours - theirs[what]) <= 1e-4 * np.linalg.norm(theirs[what]), what


def test_a_stopped_run_resumes():
    stopped = load_checkpoint(STOPPED, DTQN, write.gym.make("CartPole-v1"), device="cpu")
    games = load_results(STOPPED)["r"].tolist()
    assert stopped.num_timesteps == stopped.replay_buffer.size() == 60
    cli("train", "--resume", STOPPED, "--no-progress")
    finished = load_checkpoint(STOPPED, DTQN, stopped.env, device="cpu")
    assert finished.num_timesteps == finished.replay_buffer.size() == 120 and finished._n_updates == 25
    assert (finished.replay_buffer.store.rows[:60] == stopped.replay_buffer.store.rows[:60]).all()
    assert load_results(STOPPED)["r"].tolist()[: len(games)] == games


def test_a_run_scores_as_its_score_file_says():
    cli(*write.EVAL.split(), "today.json")
    theirs, ours = (json.loads(Path(name).read_text()) for name in ("scores.json", "today.json"))
    their_players, our_players = theirs.pop("players"), ours.pop("players")
    assert {key: ours[key] for key in theirs} == theirs and their_players.keys() < our_players.keys()
    # The held actions now play other games: some to choose the best, and then the agent's own to score it.
    assert all(our_players[name] == their_players[name] for name in ("agent", "random"))
    best = next(name for name in our_players if name.startswith("hold"))
    assert our_players[best]["scores"][:2] == their_players[best]["scores"]


@pytest.mark.slow
def test_a_study_reports_the_same_figures_and_carries_on():
    tables = {path: path.read_text() for path in Path("study").glob("report_[is]*.csv")}
    cli("report", "study")
    assert len(tables) == 2 and tables == {path: path.read_text() for path in tables}
    scores = Path("study/runs/tiny/CartPole-v1/seed_2/scores.json")
    theirs = json.loads(scores.read_text())
    scores.unlink()
    cli(*write.COMPARE.split())
    assert json.loads(scores.read_text())["players"]["agent"] == theirs["players"]["agent"]


def test_a_study_takes_a_third_seed():
    before = {path: path.read_bytes() for path in Path("study/runs").rglob("*.*")}
    with in_process() as started:
        cli(*write.COMPARE.split(), "--seeds", 1, 2, 3)
        assert started == [("tiny", "CartPole-v1", 3)]
    assert before == {path: path.read_bytes() for path in before}
    assert Path("study/report_runs.csv").read_text().count("final model") == 3


def test_a_finished_run_is_extended(capsys):
    theirs = DTQN.load(FINISHED / "CartPole-v1.zip")
    assert "before runs were timed" in refused(capsys, "train", "--resume", FINISHED, "--minutes", 1)
    cli("train", "--resume", FINISHED, "-n", 240, "--no-progress")
    ours = load_checkpoint(FINISHED, DTQN, write.gym.make("CartPole-v1"), device="cpu")
    assert ours.num_timesteps == 240 and ours._n_updates == theirs._n_updates + 30
    assert th.equal(weights(DTQN.load(FINISHED / "rl_model_120_steps.zip")), weights(theirs))


def test_a_tuning_study_takes_another_trial():
    def values():
        study = optuna.load_study(
            study_name="CartPole-v1-tiny", storage=open_storage("tuning/dtqn/CartPole-v1-tiny.log")
        )
        return [trial.value for trial in study.trials]

    theirs = values()
    cli(*write.TUNE.split(), "--n-trials", 1)
    assert len(theirs) == 2 and values()[:-1] == theirs and values()[-1] > 0


def test_a_stock_model_with_the_buffer_of_one_environment_trains_on(capsys):
    train = ["train", "--env", BREAKOUT, "-conf", "dqn/dcqn", "-n", 16, "--eval-freq", -1, "--save-replay-buffer"]
    cli(*train, "-params", "n_envs:1", "n_steps:1", "train_freq:4")  # the first release's
    old = RunFolder(f"logs/dqn/{BREAKOUT}_1").final_model
    assert "n_envs=1, not 2" in refused(capsys, *train, "-i", old, "-params", "n_envs:2")
    with pytest.warns(UserWarning, match="filled with n_envs=1"):
        cli(*train, "-i", old, "-params", "learning_starts:0")
    new = RunFolder(f"logs/dqn/{BREAKOUT}_2")
    buffer = load_from_pkl(new.path / "replay_buffer.pkl")
    assert (new.config["n_envs"], buffer.size(), buffer.n_steps) == (1, 32, 10)


def test_an_atari_model_of_the_first_release_trains_on_without_naming_a_config():
    model = make_agent(BREAKOUT, "dtqn/first-release", n_envs=1, buffer_size=100)
    model.save("old.zip", exclude=["habit_noise", "action_parts", "lost_life_value", "action_masking"])
    cli("train", "--env", BREAKOUT, "-i", "old.zip", "-n", 16, "--eval-freq", -1, "-params", "learning_starts:0")
    assert RunFolder(f"logs/dtqn/{BREAKOUT}_1").config["value_range"] == [-10, 10]
