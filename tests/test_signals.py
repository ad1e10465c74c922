"""Signals to whole process groups. Each training is forked, which spares it the imports."""

import multiprocessing
import os
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_dtqn import DTQN, ResumableCheckpointCallback, load_checkpoint
from sb3_dtqn.sb3.subproc import DetachedVecEnv
from sb3_dtqn.study.workers import end_with_study
from tests.callbacks.test_checkpoint import At
from tests.helpers import Toy, small

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and process groups")


def exit_code(work):
    """Runs it in a group of its own, and waits for every process that it starts."""

    def in_own_group():
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        work()

    alive, held = os.pipe()
    process = multiprocessing.get_context("fork").Process(target=in_own_group)
    process.start(), os.close(held)
    ended = select.select([alive], [], [], 120)[0]
    process.kill(), process.join(), os.close(alive)
    assert ended, "A process lives on"
    return process.exitcode


def train(env, act, steps=999):
    small(DTQN, env, learning_starts=10**6).learn(steps, [At(10, act), ResumableCheckpointCallback(10**6, "run")])


@pytest.mark.parametrize(
    ("kind", "name", "saved"),
    [
        (DetachedVecEnv, "SIGTERM", True),
        (DetachedVecEnv, "SIGHUP", True),
        (DetachedVecEnv, "SIGKILL", False),
        (SubprocVecEnv, "SIGTERM", False),  # the assumption: SB3's processes die with the group
    ],
)
def test_a_repeated_signal_to_the_group(kind, name, saved):
    number = signal.Signals[name]

    def work():
        env = kind([Toy, Toy], "fork")
        train(env, lambda: [os.killpg(0, number) for _ in range(2)])

    code = exit_code(work)
    assert Path("run/checkpoints/16.json").exists() == saved and code == (-number if kind is DetachedVecEnv else 1)


def test_a_hang_up_takes_the_terminal_with_it():
    def work():
        terminal, ours = os.openpty()
        os.dup2(ours, 1)
        train(Toy(), lambda: (os.close(terminal), signal.raise_signal(signal.SIGHUP), os.write(1, b"a log line")))

    assert exit_code(work) == -signal.SIGHUP and load_checkpoint("run", DTQN, Toy()).num_timesteps == 12


def test_a_worker_checkpoints_and_ends_when_its_study_is_gone():
    def work():
        ours, study = os.pipe()
        os.dup2(ours, 0)
        end_with_study()
        train(Toy(), lambda: (os.close(study), time.sleep(0.1)), steps=10**5)

    assert exit_code(work) == -signal.SIGTERM and load_checkpoint("run", DTQN, Toy()).num_timesteps >= 12


def test_the_handler_of_a_failed_learn_swallows_no_later_signal():
    def work():
        model = small(DTQN, Toy(), learning_starts=999)
        with suppress(ZeroDivisionError):
            model.learn(99, [ResumableCheckpointCallback(999, "run"), At(5, lambda: 1 / 0)])
        stop = At(10, lambda: signal.raise_signal(signal.SIGTERM))
        model.learn(99, [ResumableCheckpointCallback(999, "run"), stop], reset_num_timesteps=False)

    assert exit_code(work) == -signal.SIGTERM and Path("run/checkpoints/13.json").exists()
