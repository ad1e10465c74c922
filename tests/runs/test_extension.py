import json
import shutil
from pathlib import Path

import pytest
import torch as th
from stable_baselines3.common.monitor import load_results

from sb3_dtqn.runs.folder import RunFolder
from tests.callbacks.test_minutes import Ticking, task, ticking  # noqa: F401
from tests.helpers import cli, refused


def train(algo, *flags):
    cli("train", *task(algo), "--eval-freq", -1, "--no-progress", *flags)
    return Path(f"logs/{algo}/Ticking-v0_1")


def load(path, step=None):
    run = RunFolder(path)
    return run.load_model(run.model_path(step=step))


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*.*")}


@pytest.mark.parametrize("algo", ["dtqn", "ppo"])
def test_a_finished_run_is_extended_and_keeps_its_first_result(algo, capsys):
    run = train(algo, "-n", 40, "-params", "normalize:True")
    first = load(run)
    cli("train", "--resume", run, "-n", 160)
    output = capsys.readouterr().out
    assert "stand at 25% where they stood at 100%: learning rate goes from 0 to 0.0075" in output
    assert (load(run).num_timesteps, load_results(run)["l"].sum()) == (160, 160)
    assert all(map(th.equal, load(run, 40).policy.parameters(), first.policy.parameters()))
    assert not (run / "checkpoints/40.state").exists() and (run / "Ticking-v0/vecnormalize_40_steps.pkl").exists()
    stored = RunFolder(run)
    assert (stored.args["n_timesteps"], stored.config["n_timesteps"], stored.args["extended_at"]) == (160, 160, [40])
    assert json.loads((run / "time.json").read_text())["seconds"]["wall"] == 160
    cli("train", "--resume", run, "-n", 160)
    assert "finished already" in capsys.readouterr().out


@pytest.mark.parametrize(("callback", "by_steps"), [("EvalEpsilonCallback", True), ("EpisodeEpsilonCallback", False)])
def test_exploration_is_stretched_unless_it_goes_by_games(callback, by_steps, capsys):
    cli("train", "--resume", train("dtqn", "-n", 16, "-params", f"callback:'sb3_dtqn.{callback}'"), "-n", 32)
    assert ("exploration goes from 0.01 to 0.505" in capsys.readouterr().out) == by_steps


def test_an_extension_outlives_a_crash_and_may_change_its_unit(monkeypatch):
    monkeypatch.setattr(Ticking, "cut_at", 20)
    with pytest.raises(SystemExit):
        train("dtqn", "-n", 32)
    run = Path("logs/dtqn/Ticking-v0_1")
    monkeypatch.setattr(Ticking, "cut_at", 60)
    with pytest.raises(SystemExit):
        cli("train", "--resume", run, "--minutes", 2, "--clock", "cpu")
    for flags, steps in (([], 60), (["--minutes", 3], 90), (["-n", 102], 102)):
        cli("train", "--resume", run, *flags)
        assert load(run).num_timesteps == steps


def test_what_cannot_be_extended_is_left_alone(capsys):
    run = train("dtqn", "-n", 40)
    before = files(run)
    assert "can only grow" in refused(capsys, "train", "--resume", run, "-n", 20)
    assert "has trained for 0.67 minutes" in refused(capsys, "train", "--resume", run, "--minutes", 0.5)
    assert "leave one out" in refused(capsys, "train", "--resume", run, "--minutes", 5, "-n", 99)
    assert files(run) == before
    shutil.rmtree(run / "checkpoints")
    before = files(run)
    assert "use -i" in refused(capsys, "train", "--resume", run, "-n", 80)
    assert files(run) == before
