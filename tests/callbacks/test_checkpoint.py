import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_dtqn import (
    DTQN,
    DTQNCallback,
    EpisodeEvalCallback,
    ResumableCheckpointCallback,
    SequentialReplayBuffer,
    load_checkpoint,
)
from sb3_dtqn.checkpoints.folder import CheckpointFolder
from tests.helpers import Toy, images, small, weights
from tests.replay.test_buffer import assert_same_samples


def stacked():
    return VecFrameStack(make_vec_env(lambda: Toy(images(1, 20, 20), length=30)), 4)


def collector(buffer_size=160):
    """Fills a buffer with frames, and never trains."""
    return small(
        env=stacked(), learning_starts=10_000, buffer_size=buffer_size, replay_buffer_class=SequentialReplayBuffer
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class At(BaseCallback):
    def __init__(self, step, act):
        super().__init__()
        self.step, self.act = step, act

    def _on_step(self):
        if self.num_timesteps == self.step:
            self.act()
        return True


class Constant(Toy):
    """It has no state for a resume to lose."""

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(3, self.steps / 4, np.float32), float(action), self.steps == 4, False, {}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(DQN, {}), (DQN, dict(replay_buffer_class=SequentialReplayBuffer)), (DTQN, dict(prioritized_replay=True))],
)
def test_a_resumed_run_is_the_run_that_never_stopped(algorithm, settings, tmp_path):
    def callbacks(name):
        rules = DTQNCallback(decay_episodes=40, window=30, cooldown=0, flat_tolerance=100)
        return [rules, ResumableCheckpointCallback(40, tmp_path / name)]

    def make():
        return small(algorithm, Constant(), buffer_size=64, learning_rate=lambda left: 1e-3 * left, **settings)

    whole = make().learn(200, callbacks("whole"))
    expected = random.random(), th.rand(1)
    with pytest.raises(ZeroDivisionError):
        make().learn(200, [*callbacks("cut"), At(110, lambda: 1 / 0)])
    random.seed(5), th.manual_seed(5)
    resumed = load_checkpoint(tmp_path / "cut", algorithm, Constant(), device="cpu")
    assert resumed.num_timesteps == 80
    resumed.learn(120, callbacks("cut"), reset_num_timesteps=False)
    assert th.equal(weights(resumed), weights(whole))
    assert (resumed.exploration_rate, resumed.loss_switches) == (whole.exploration_rate, whole.loss_switches)
    assert (random.random(), th.rand(1)) == expected


@pytest.mark.parametrize(("buffer_size", "save_freq"), [(160, 12), (160, 200), (1000, 20), (3, 8)])
def test_the_buffer_comes_back_whole_again_and_again(buffer_size, save_freq, tmp_path):
    model = collector(buffer_size)
    for steps in (52, 236, 8, 404):
        model.learn(steps, ResumableCheckpointCallback(save_freq, tmp_path), reset_num_timesteps=False)
        live, model = model.replay_buffer, load_checkpoint(tmp_path, DQN, stacked(), device="cpu")
        assert_same_samples(model.replay_buffer, live)


def test_only_new_steps_are_written_and_only_a_few_checkpoints_kept(tmp_path):
    (tmp_path / "rl_model_7_steps.zip").write_text("someone else's")
    collector().learn(800, ResumableCheckpointCallback(40, tmp_path, keep=2))
    assert {path.name for path in tmp_path.glob("*.zip")} == {f"rl_model_{step}_steps.zip" for step in (7, 760, 800)}
    sizes = [path.stat().st_size for path in tmp_path.glob("checkpoints/*.replay")]
    assert len(sizes) == 5 and max(sizes) < 40 * 1000


def test_a_moved_folder_with_normalization_and_qrdqn(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1", 2))
    small(QRDQN, env).learn(64, ResumableCheckpointCallback(32, tmp_path / "a"))
    shutil.move(tmp_path / "a", tmp_path / "b")
    fresh = VecNormalize(make_vec_env("CartPole-v1", 2))
    assert load_checkpoint(tmp_path / "b", QRDQN, fresh).replay_buffer.size() == 32
    assert np.array_equal(fresh.obs_rms.mean, env.obs_rms.mean) and fresh.ret_rms.var == env.ret_rms.var
    with pytest.raises(ValueError, match="VecNormalize"):
        load_checkpoint(tmp_path / "b", QRDQN, make_vec_env("CartPole-v1", 2))
    with pytest.raises(ValueError, match="2 environments, not 1"):
        load_checkpoint(tmp_path / "b", QRDQN, VecNormalize(make_vec_env("CartPole-v1")))


DAMAGE = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "flipped": lambda path: path.write_bytes(path.read_bytes()[:-9] + b"\xaa" + path.read_bytes()[-8:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["rl_model_120_steps.zip", *(f"checkpoints/120.{end}" for end in ("json", "state", "replay"))]
)
def test_a_damaged_checkpoint_falls_back(name, damage, tmp_path):
    collector().learn(120, ResumableCheckpointCallback(40, tmp_path))
    DAMAGE[damage](tmp_path / name)
    with pytest.warns(UserWarning, match="Passing over checkpoint 120"):
        model = load_checkpoint(tmp_path, DQN, stacked(), device="cpu")
    assert model.num_timesteps == model.replay_buffer.size() == 80
    model.learn(20, ResumableCheckpointCallback(40, tmp_path), reset_num_timesteps=False)
    assert CheckpointFolder(tmp_path).steps() == [100, 80, 40]
    assert_same_samples(load_checkpoint(tmp_path, DQN, stacked(), device="cpu").replay_buffer, model.replay_buffer)


@pytest.mark.parametrize("writes_left", range(4))
def test_a_full_disk_damages_nothing(writes_left, tmp_path, monkeypatch):
    model = collector().learn(40, ResumableCheckpointCallback(40, tmp_path))
    before, replace, left = contents(tmp_path), os.replace, iter(range(writes_left))

    def fill_up(source, target):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fill_up)
    with pytest.raises(OSError, match=r"Couldn't write.*No space left"):
        model.learn(80, ResumableCheckpointCallback(40, tmp_path), reset_num_timesteps=False)
    assert before.items() <= contents(tmp_path).items() and not list(tmp_path.rglob("*.partial"))
    assert load_checkpoint(tmp_path, DQN, stacked()).num_timesteps == 40


def test_a_newer_format_and_another_run_are_refused(tmp_path):
    collector().learn(80, ResumableCheckpointCallback(40, tmp_path))
    manifest = tmp_path / "checkpoints/80.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 99}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        load_checkpoint(tmp_path, DQN, stacked())
    with pytest.raises(ValueError, match="already holds checkpoints"):
        collector().learn(80, ResumableCheckpointCallback(40, tmp_path))
    assert contents(tmp_path) == before
    with pytest.raises(ValueError, match="no checkpoint"):
        load_checkpoint(tmp_path / "nothing", DQN, stacked())


def test_a_second_process_is_kept_out_until_the_first_dies(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    command = [sys.executable, "-c", code, tmp_path / "checkpoints/lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(ValueError, match="Another process"):
            collector().learn(8, ResumableCheckpointCallback(4, tmp_path))
        other.kill()
    collector().learn(8, ResumableCheckpointCallback(4, tmp_path))
    assert CheckpointFolder(tmp_path).steps() == [8, 4]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_takes_effect_after_a_checkpoint(number, tmp_path):
    original = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            collector().learn(
                999, [ResumableCheckpointCallback(500, tmp_path), At(42, lambda: signal.raise_signal(number))]
            )
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, original)
    assert load_checkpoint(tmp_path, DQN, stacked()).replay_buffer.size() == 44


def test_ctrl_c_still_works_after_training_has_failed(tmp_path):
    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(ZeroDivisionError):
        collector().learn(99, [ResumableCheckpointCallback(500, tmp_path), At(5, lambda: 1 / 0)])
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, original)


def test_a_resume_winds_evaluations_back_and_keeps_a_better_best_model(tmp_path):
    def evaluation(reward):
        return EpisodeEvalCallback(Toy(reward=reward), 6, 1, best_model_save_path=tmp_path, log_path=tmp_path)

    model = small(env=Toy()).learn(40, [evaluation(1), ResumableCheckpointCallback(40, tmp_path)])
    model.learn(20, evaluation(100), reset_num_timesteps=False)  # and then a crash
    resumed = load_checkpoint(tmp_path, DQN, Toy()).learn(4, evaluation(2), reset_num_timesteps=False)
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[5]]
    resumed.learn(20, evaluation(2), reset_num_timesteps=False)
    assert np.load(tmp_path / "evaluations.npz")["results"].tolist() == [[5], [10]]
    assert DQN.load(tmp_path / "best_model.zip").evaluations[-1]["scores"] == [500]


def test_a_lost_replay_file_is_written_again(tmp_path):
    lose = At(50, (tmp_path / "checkpoints/40.replay").unlink)
    model = collector().learn(80, [ResumableCheckpointCallback(40, tmp_path), lose])
    assert_same_samples(load_checkpoint(tmp_path, DQN, stacked(), device="cpu").replay_buffer, model.replay_buffer)


def test_an_old_model_that_windows_keeps_open_is_removed_later(tmp_path, monkeypatch):
    def unlink(path, missing_ok=False):
        if path.name == "rl_model_8_steps.zip" and model.num_timesteps < 24:
            raise PermissionError
        if path.exists():
            os.remove(path)

    monkeypatch.setattr(type(tmp_path), "unlink", unlink)
    model = collector()
    model.learn(24, ResumableCheckpointCallback(8, tmp_path, keep=1))
    assert [path.name for path in tmp_path.glob("*.zip")] == ["rl_model_24_steps.zip"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *(
            (lambda **given: ResumableCheckpointCallback(**{"save_freq": 1, **given}, save_path="."), name)
            for name in ("save_freq", "keep", "verbose")
        ),
        *(
            (DTQNCallback, name)
            for name in ("window", "cooldown", "flat_tolerance", "spike_ratio", "decay_episodes", "verbose")
        ),
        *(
            (lambda **given: load_checkpoint(".", **{"algorithm": DQN, **given}, env=Toy()), name)
            for name in ("algorithm", "force_reset")
        ),
    ],
)
@pytest.mark.parametrize("value", ["false", float("nan")])
def test_bad_settings_are_named(make, name, value):
    with pytest.raises(ValueError, match=name):
        make(**{name: value})
