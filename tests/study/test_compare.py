import csv
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from sb3_dtqn import DTQN
from sb3_dtqn.runs.grid import Grid
from sb3_dtqn.study import workers
from sb3_dtqn.study.job import run_job
from tests.helpers import cli, refused, with_another_packaged_config

COMPARE = ["compare", "--env", "CartPole-v1", "--algo", "dtqn", "--eval-episodes", "2", "--seeds", "1"]


@pytest.fixture(autouse=True)
def configs():
    Path("good.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 2400, learning_starts: 400}")
    Path("bad.yml").write_text(
        "default: {policy: MlpPolicy, n_timesteps: 200, learning_starts: 8, learning_rate: 1e6, loss: mse}"
    )
    Path("typo.yml").write_text("default: {policy: MlpPolicy, n_timesteps: 10, gama: 1}")


@pytest.mark.slow
def test_a_study_outlives_a_signal_and_a_failed_run(capsys):
    command = [*COMPARE, "-conf", "good.yml", "bad.yml", "--save-freq", "200", "--n-jobs", "1"]
    job = Path("study/runs/good/CartPole-v1/seed_1")
    run = job / "dtqn/CartPole-v1_1"
    process = subprocess.Popen([sys.executable, "-m", "sb3_dtqn", *command], stdout=subprocess.DEVNULL)
    try:
        while not any(run.glob("checkpoints/*.json")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    finally:
        process.kill()
    assert not (job / "scores.json").exists()

    assert "1 of 2 runs failed" in refused(capsys, *command, "--n-jobs", 2)
    assert "Resuming at step" in (job / "log.txt").read_text()
    assert DTQN.load(run / "CartPole-v1.zip")._n_updates == 500
    with open("study/report_scores.csv") as file:
        rows = {row["player"]: row for row in csv.DictReader(file)}
    assert (rows["good"]["source"], rows["good"]["steps"], rows["bad"]["flags"]) == ("final model", "2400", "1 failed")
    assert rows["random"]["source"] == "measured" and "not finite" in Path("study/report.html").read_text()

    with patch("sb3_dtqn.study.compare.LocalWorkers") as local, patch("sb3_dtqn.study.compare._watch"):
        cli(*command)
    assert [job.config for job in local.call_args.args[0]] == ["bad"]
    assert "good's n_timesteps was 2400, not 99" in refused(capsys, *command, "-n", 99)
    assert "add 1 to --seeds" in refused(capsys, *command, "--seeds", 2, 3)


def test_a_dry_run_measures_and_writes_nothing(capsys, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", "default_logs")
    cli(*COMPARE, "-conf", "good.yml", "--seeds", 1, 2, "-n", 10**7, "--dry-run", "--n-jobs", 2)
    output = capsys.readouterr().out
    assert output.count("10,000,000") == 2 and "2 runs, 2 at a time" in output and "MB of disk" in output
    assert "about 0:00:0" not in output and not Path("study").exists() and not Path("default_logs").exists()


def test_a_study_with_no_run_yet_takes_corrected_settings():
    with patch("sb3_dtqn.study.compare._watch"):
        cli(*COMPARE, "-conf", "bad.yml")
        cli(*COMPARE, "-conf", "good.yml")
    assert list(Grid.read(Path("study")).configs) == ["good"]


def test_a_study_carries_on_with_its_stored_settings_when_a_packaged_config_has_changed(monkeypatch, capsys):
    command = [*COMPARE, "--env", "CartPoleNoVel-v1", "-conf", "dtqn", "-n", 16]
    with patch("sb3_dtqn.study.compare._watch"), patch("sb3_dtqn.study.compare.LocalWorkers"):
        cli(*command)
        begun, root = Grid.read(Path("study")), Path("study").resolve()
        run_job(begun.jobs(root)[0], save_freq=100, num_threads=1, device="cpu")
        with_another_packaged_config(monkeypatch, "default: {policy: MlpPolicy, n_timesteps: 99, gamma: 0.1}")
        cli(*command)
        assert Grid.read(root) == begun
        assert "other settings" in refused(capsys, *command, "-params", "gamma:0.1")


def test_the_zoos_ppo_is_a_config_like_any_other():
    with patch("sb3_dtqn.study.compare._watch"), patch("sb3_dtqn.study.compare.LocalWorkers"):
        cli("compare", "--env", "CartPole-v1", "-conf", "zoo/ppo", "--seeds", 1, "-n", 256, "--eval-episodes", 2)
    (job,) = Grid.read(Path("study")).jobs(Path("study").resolve())
    run_job(job, save_freq=100, num_threads=1, device="cpu")
    cli("report", "study")
    assert (
        json.loads(job.scores.read_text())["steps"] == 256 and "zoo/ppo" in Path("study/report_scores.csv").read_text()
    )


def test_the_papers_grid():
    with patch("sb3_dtqn.study.compare.print_estimates") as estimates, patch("sb3_dtqn.study.plan.checked"):
        cli("compare", "--paper", "--dry-run")
    grid, jobs, _ = estimates.call_args.args
    assert (len(jobs), grid.seeds, grid.eval_episodes, grid.epsilon) == (12, [42], 5, 0)
    assert grid.configs["paper/vit"]["entries"]["AsteroidsNoFrameskip-v4"]["target_update_interval"] == 100


@pytest.mark.parametrize(
    ("gpus", "asked", "expected"),
    [
        (0, (20, None, None), (8, 1)),
        (0, (2, None, None), (2, 4)),
        (0, (20, None, 4), (2, 4)),
        (2, (20, None, None), (2, 4)),
    ],
)
def test_cores_and_gpus_are_shared_out(gpus, asked, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.delenv("OMP_NUM_THREADS")
    with patch.object(workers, "count_cores", lambda: 8), patch("torch.cuda.device_count", lambda: gpus):
        assert workers.share_out(*asked, "auto") == expected
        assert workers.local_gpus("auto") == ["3", "5"][:gpus]
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        assert workers.share_out(*asked, "auto") == (expected[0], asked[2] or 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-conf", "good.yml", "--seeds", 1, 1], "names one thing twice"),
        (["-conf", "good.yml", "--env", "CartPol-v1"], "Try CartPole-v1"),
        (["-conf", "dqn/vit", "--env", "ALE/Pong-v5"], "leave --algo out"),
        (["-conf", "dqn/vit"], "no settings for CartPole-v1"),
        (["-conf", "good.yml", "typo.yml"], "typo.yml, line 1: gama is no setting"),
        (["-conf", "good.yml", "--out", "."], "isn't empty"),
        (["-conf", "good.yml", "--n-jobs", 0], "--n-jobs"),
        (["-conf", "good.yml", "-params", "policy_kwargs:object"], "numbers, text, lists, tuples or dicts"),
    ],
)
def test_bad_input_is_named_before_anything_runs(flags, message, capsys):
    assert message in refused(capsys, *COMPARE, *flags)
    assert not Path("study").exists()


@pytest.mark.parametrize(("content", "message"), [(json.dumps({"format": 99}), "upgrade"), ("{", "is damaged")])
def test_an_unreadable_study_is_named(content, message):
    Path("study.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Grid.read(Path())


@pytest.mark.parametrize(
    ("budget", "threads"),
    [
        (["-n", 100], 8),
        (["--minutes", 1], 1),
        (["--minutes", 1, "--clock", "cpu"], 1),
        (["--minutes", 1, "--num-threads", 3], 3),
    ],
)
def test_a_lone_run_takes_the_spare_cores_only_if_it_is_not_timed(budget, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    with patch.object(workers, "count_cores", lambda: 8), patch("sb3_dtqn.study.compare._watch") as watch:
        cli(*COMPARE, "-conf", "good.yml", "--device", "cpu", *budget)
    assert watch.call_args.args[2].options["num_threads"] == threads


def test_a_timed_study(capsys):
    command = [*COMPARE, "-conf", "good.yml", "-params", "learning_starts:4", "exploration_fraction:1"]
    cli(*command, "--minutes", 10, "--dry-run")
    assert "about 0:10:00 of training" in capsys.readouterr().out
    with patch("sb3_dtqn.study.compare._watch"):
        cli(*command, "--minutes", 0.005, "--clock", "cpu")
    (job,) = Grid.read(Path("study")).jobs(Path("study").resolve())
    run_job(job, save_freq=100, num_threads=1, device="cpu")
    record = json.loads((job.run / "time.json").read_text())
    assert record["seconds"]["cpu"] >= 0.3 and record["steps"] == json.loads(job.scores.read_text())["steps"]
    assert "clock was cpu, not wall" in refused(capsys, *command, "--minutes", 0.005)
