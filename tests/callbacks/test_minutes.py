"""The clocks here are the environment's own count, so every figure is exact: a step takes one second of wall time."""

import json
from pathlib import Path
from unittest.mock import ANY

import gymnasium as gym
import pytest
import torch as th
from sb3_contrib import QRDQN, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_dtqn import DTQN
from sb3_dtqn.callbacks.clocks import CLOCKS
from sb3_dtqn.callbacks.minutes import StopTrainingOnMinutes
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.sb3.torch import one_thread
from tests.helpers import Toy, cli, refused, small

HUGE = 10**15


class Ticking(Toy):
    now, cut_at = 0.0, None

    def step(self, action):
        Ticking.now += 1
        if Ticking.now == Ticking.cut_at:
            raise SystemExit
        return super().step(action)


class Slow(BaseCallback):
    """Takes long, as an evaluation does, and notes what the schedules read."""

    def _on_training_start(self):
        self.left = []

    def _on_rollout_start(self):
        Ticking.now += 1000
        self.left.append((self.model.num_timesteps, self.model._current_progress_remaining))

    def _on_step(self):
        Ticking.now += 1000
        return True


@pytest.fixture(autouse=True)
def ticking(monkeypatch):
    monkeypatch.setattr(Ticking, "now", 0.0)
    monkeypatch.setitem(CLOCKS, "wall", lambda: Ticking.now)
    monkeypatch.setitem(CLOCKS, "cpu", lambda: 2 * Ticking.now)
    monkeypatch.setitem(gym.registry, "Ticking-v0", gym.envs.registration.EnvSpec("Ticking-v0", Ticking))


def make(algorithm, **kwargs):
    falling = LinearSchedule(0.01, 0, 1)
    if algorithm in (PPO, RecurrentPPO):
        policy = "MlpPolicy" if algorithm is PPO else "MlpLstmPolicy"
        return algorithm(policy, Ticking(), falling, n_steps=8, batch_size=8, n_epochs=1, device="cpu")
    return small(algorithm, Ticking(), **{"learning_rate": falling, "exploration_fraction": 1, **kwargs})


@pytest.mark.parametrize("algorithm", [DTQN, DQN, QRDQN, PPO, RecurrentPPO])
def test_schedules_follow_the_time_outside_callbacks_and_the_model_stays_plain(algorithm):
    model, before, after = make(algorithm), Slow(), Slow()
    model.learn(HUGE, [before, StopTrainingOnMinutes(1), after])
    assert model.num_timesteps == 60 and model.seconds_trained == {"wall": 60, "cpu": 120}
    assert len(after.left) > 5 and all(left == pytest.approx(1 - step / 60) for step, left in after.left)
    assert model.policy.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 4 / 60)  # last updated at step 56
    if hasattr(model, "replay_buffer"):
        assert model.replay_buffer.size() == 60 and model.exploration_rate == pytest.approx(model.exploration_final_eps)
    assert not {"_update_current_progress_remaining", "_excluded_save_params"} & vars(model).keys()

    model.save("model")
    for each in (model, algorithm.load("model", Ticking(), device="cpu")):
        each.learn(32, after)
        assert after.left[-1][1] == pytest.approx(1 - after.left[-1][0] / 32)


def test_the_cpu_clock_and_what_is_left():
    model = make(DQN).learn(HUGE, StopTrainingOnMinutes(1, "cpu"))
    assert model.num_timesteps == 30
    assert model.learn(HUGE, StopTrainingOnMinutes(1.5, "cpu"), reset_num_timesteps=False).num_timesteps == 45
    assert model.learn(HUGE, StopTrainingOnMinutes(1, "cpu")).num_timesteps == 30


def test_an_exception_leaves_nothing_that_is_saved_or_that_a_later_learn_feels(monkeypatch):
    model, slow = make(DQN), Slow()
    monkeypatch.setattr(Ticking, "cut_at", 58)
    with pytest.raises(SystemExit):
        model.learn(HUGE, StopTrainingOnMinutes(1))
    model.save("model")
    assert "_update_current_progress_remaining" not in vars(DQN.load("model"))
    model.learn(40, slow)
    assert slow.left[1] == (4, 0.9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"learning_starts": 100}, "No update ran"), ({"exploration_fraction": 0.1}, "Exploration is spent")],
)
def test_a_run_that_is_too_short_warns(settings, message):
    with pytest.warns(UserWarning, match=message):
        make(DTQN, **settings).learn(HUGE, StopTrainingOnMinutes(1))


def test_the_cpu_clock_refuses_subprocesses():
    env = SubprocVecEnv([Toy], "fork")
    with pytest.raises(ValueError, match="subprocesses"):
        small(DQN, env).learn(HUGE, StopTrainingOnMinutes(1, "cpu"))
    env.close()


OFF_POLICY = "learning_starts: 8, exploration_fraction: 1, policy_kwargs: {net_arch: [8]}"
SETTINGS = dict(dtqn=f"{OFF_POLICY}, prioritized_replay: true", qrdqn=OFF_POLICY, ppo="n_steps: 8, batch_size: 8")


def task(algo):
    Path("mine.yml").write_text(f"default: {{policy: MlpPolicy, learning_rate: lin_1e-2, {SETTINGS[algo]}}}")
    return "--algo", algo, "--env", "Ticking-v0", "-conf", "mine.yml", "--eval-freq", 20, "--save-freq", 16


@pytest.mark.filterwarnings("ignore:.*collapsed")
@pytest.mark.parametrize("algo", SETTINGS)
def test_a_timed_run_resumes_with_what_is_left(algo, monkeypatch, capsys):
    monkeypatch.setattr(Ticking, "cut_at", 20 + 25 + 8)  # step 28, after an evaluation of 25 steps
    with pytest.raises(SystemExit):
        cli("train", *task(algo), "--minutes", 2, "--clock", "cpu")
    run = Path(f"logs/{algo}/Ticking-v0_1")
    cli("train", "--resume", run)
    output = capsys.readouterr().out
    assert "at step 16, after 0.53 of 2 minutes of cpu time" in output and "120/120" in output
    record = dict(format=1, minutes=2, clock="cpu", steps=60, seconds={"wall": 60, "cpu": 120})
    assert json.loads((run / "time.json").read_text()) == {**record, "machine": ANY}
    folder = RunFolder(run)
    assert (folder.args["minutes"], folder.args["clock"], folder.args["n_timesteps"]) == (2, "cpu", -1)
    rate = folder.load_model(folder.final_model).policy.optimizer.param_groups[0]["lr"]
    assert rate == pytest.approx(0.01 * 4 / 60)


@pytest.mark.parametrize(("flags", "threads"), [("", 2), ("--clock cpu", 1), ("--clock cpu --num-threads 3", 3)])
def test_the_cpu_clock_uses_one_thread_unless_told_otherwise(flags, threads):
    with one_thread():  # which puts the number back afterwards
        th.set_num_threads(2)
        cli("train", *task("dtqn"), "--minutes", 0.5, *flags.split())
        assert th.get_num_threads() == threads


@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--minutes 1 -n 5", "leave one out"),
        ("--minutes 0", "above 0"),
        ("--minutes nan", "above 0"),
        ("--clock cpu", "add --minutes"),
        ("--minutes 1 --clock cpu --vec-env subproc", "subprocesses"),
    ],
)
def test_a_bad_budget_is_named(command, flags, message, capsys):
    assert message in refused(capsys, command, *flags.split())
    assert not list(Path().iterdir())
