import json
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import pytest

from sb3_dtqn.runs.grid import Grid
from sb3_dtqn.study import estimate
from tests.helpers import cli, refused, with_another_packaged_config
from tests.study.in_process import in_process

pytestmark = pytest.mark.filterwarnings("ignore:.*collapsed")
POLE, CAR = "CartPole-v1", "MountainCar-v0"
COMPARE = ["compare", "--env", POLE, "--seeds", 1, "-n", 32, "--eval-episodes", 1, "--held-episodes", 0]
TINY = "{policy: MlpPolicy, n_timesteps: 99, learning_starts: 2, buffer_size: 50, gamma: 0.8}"


@pytest.fixture(autouse=True)
def tiny_recipe(monkeypatch):
    with_another_packaged_config(monkeypatch, f"default: {TINY}\natari: {TINY}")
    with patch("sb3_dtqn.study.compare.write_report"):
        yield


def grown(*flags):
    with in_process() as started:
        cli(*COMPARE, *flags)
    return started


def entries(config):
    return Grid.read(Path("study")).configs[config]["entries"]


def test_a_study_of_dtqn_and_ppo_takes_a_third_seed():
    both = ["-conf", "dtqn", "zoo/ppo", "-params", "n_envs:1", "batch_size:32"]
    assert len(grown(*both, "--seeds", 1, 2)) == 4
    before = {path: path.stat().st_mtime_ns for path in Path("study/runs").rglob("*.*")}
    assert grown(*both, "--seeds", 1, 2, 3) == [("dtqn", POLE, 3), ("zoo/ppo", POLE, 3)]
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert len(list(Path("study").rglob("scores.json"))) == 6


def test_a_study_takes_games_and_variants_and_drops_nothing(capsys):
    grown()
    variant, more = "dtqn,gamma=0.5", ["--env", CAR, POLE]
    assert grown("-conf", "dtqn", variant, *more) == [("dtqn", CAR, 1), (variant, CAR, 1), (variant, POLE, 1)]
    assert (entries("dtqn")[CAR]["gamma"], entries(variant)[CAR]["gamma"]) == (0.8, 0.5)
    assert f"add {variant} to --conf-file" in refused(capsys, *COMPARE, *more)
    assert f"add {CAR} to --env" in refused(capsys, *COMPARE, "-conf", "dtqn", variant)
    assert "is part of a study" in refused(capsys, "train", "--resume", next(Path().rglob(f"{POLE}_1")), "-n", 99)


def test_a_name_cannot_come_to_mean_other_overrides(capsys):
    grown("-conf", "dtqn,name=mine,gamma=0.5,tau=0.5")
    assert "mine's tau was 0.5, not None" in refused(capsys, *COMPARE, "-conf", "dtqn,name=mine,gamma=0.5")


def test_a_new_game_gets_the_stored_settings_of_a_config_that_has_changed():
    grown("-conf", "dtqn,tau=0.5")
    Path("later/dtqn.yml").write_text(f"default: {TINY.replace('0.8', '0.1')}")
    with pytest.warns(UserWarning) as caught:
        assert grown("-conf", "dtqn,tau=0.5", "--env", POLE, CAR) == [("dtqn,tau=0.5", CAR, 1)]
    assert any(f"those stored for {POLE}" in str(warning.message) for warning in caught)
    assert entries("dtqn,tau=0.5")[CAR]["gamma"] == 0.8


def dry_run(capsys, *flags):
    """What it prints, the game and seed of each row, and how many runs it measured."""
    with patch.object(estimate, "_measure", return_value=estimate._Cost(7, 1, 1)) as measure:
        cli("compare", "--dry-run", "-params", "policy_kwargs:dict(net_arch=[1])", *flags)
    output = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("│")[2:4]] for line in output.splitlines() if line.startswith("│")]
    return output, rows, measure.call_args_list


def test_atari_100k(capsys):
    output, rows, measured = dry_run(capsys, "--preset", "atari-100k", "--seeds", 7)
    assert len({game for game, _ in rows}) == len(rows) == 26 and all(game in gym.registry for game, _ in rows)
    assert (rows[0], rows[-1]) == (["AlienNoFrameskip-v4", "7"], ["UpNDownNoFrameskip-v4", "7"])
    (call,) = measured
    assert (call.args[0].n_timesteps, call.args[0].eval_episodes) == (100_000, 100)
    assert "Sticky actions are off" in output and "Runs last" not in output


def test_atari_5_and_departures_from_it(capsys):
    output, rows, _ = dry_run(capsys, "--preset", "atari-5", "--env-kwargs", "repeat_action_probability:0.25")
    games = ["BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"]
    assert rows == [[f"{game}NoFrameskip-v4", seed] for seed in "123" for game in games]
    assert "on, with probability 0.25" in output and "Runs last 99 steps, and the published ones 50,000,000" in output


def test_a_preset_is_stored_and_gives_way_to_flags(capsys):
    flags = ["--env", "ALE/Pong-v5", "--minutes", 2, "--epsilon", 0.5, "-params", "policy_kwargs:dict(net_arch=[1])"]
    with patch("sb3_dtqn.study.compare._watch"):
        cli("compare", "--preset", "atari-100k", *flags)
    stored, output = json.loads(Path("study/study.json").read_text()), capsys.readouterr().out
    assert (stored["preset"], stored["minutes"], stored["epsilon"]) == ("atari-100k", 2, 0.5)
    assert all(text in output for text in ("probability 0.25", "2 minutes", "--epsilon is 0.5", "left out"))
