"""Stops real training again and again, and checks that every resume works and that no run is lost.

The stops take turns at kill -9, SIGTERM to the process group and SIGHUP to it. Half of them fall within a checkpoint,
and the runs take turns at one process, --vec-env subproc and our workers. The buffer is small, so it wraps around
early. It needs Linux and two cores.
"""

import argparse
import json
import multiprocessing
import os
import random
import select
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from machine import RESULTS, describe_commit, describe_machine
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results

from sb3_dtqn import DTQN, cli, load_checkpoint, make_atari
from sb3_dtqn.envs import vector

GAME, N_ENVS = "BreakoutNoFrameskip-v4", 2
INTERVAL, WARM_UP, BUFFER_SIZE, TRAIN_FREQ = 48, 24, 80, 4
STOPS_A_RUN, PATIENCE = 10, 120  # seconds
SIGNALS = signal.SIGKILL, signal.SIGTERM, signal.SIGHUP
VEC_ENVS = "dummy", "subproc", "auto"
CONFIG = f"""
{GAME}:
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[2])
  env_wrapper: [sb3_dtqn.AtariPreprocessing]
  frame_stack: 4
  n_timesteps: {INTERVAL}
  n_envs: {N_ENVS}
  train_freq: {TRAIN_FREQ}
  batch_size: 4
  buffer_size: {BUFFER_SIZE}
  learning_starts: {WARM_UP}
  exploration_fraction: 1.0
  prioritized_replay: true
  callback: {__name__}.Heartbeat
"""


class Heartbeat(BaseCallback):
    """Runs inside the training process, and tells this script which step it has reached."""

    path, step = Path(os.devnull), 0

    def _on_training_start(self) -> None:
        self._beat()

    def _on_step(self) -> bool:
        if isinstance(env := self.training_env.unwrapped, vector.WorkerVecEnv) and self.n_calls > vector.TRIAL_STEPS:
            assert env.workers, "The environments have stayed in this process"
        self._beat()
        return True

    def _beat(self) -> None:
        Heartbeat.step = self.model.num_timesteps
        with open(self.path, "a") as file:
            file.write(f"{self.step}\n")


def stop_in_checkpoint(number: int, after_step: int, operations: int) -> None:
    """Signals this process's group as it is about to open, rename or remove one of a checkpoint's files."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal operations
        if event in ("open", "os.rename", "os.remove") and Heartbeat.step >= after_step:
            path = str(arguments[0])
            if ("checkpoints" in path or "rl_model" in path) and (operations := operations - 1) == 0:
                os.killpg(0, number)

    sys.addaudithook(hook)


class Training:
    """``sb3-dtqn train`` in a process group of its own. Forking spares each one the imports."""

    def __init__(self, folder: Path, flags: list[str], prepare: Callable[[], None] = lambda: None) -> None:
        self.heartbeat, self.output = folder / "heartbeat", folder / "output"
        self.heartbeat.write_text("")
        self.alive, held = os.pipe()  # it closes when the last process of the run has ended
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            status = 1
            try:
                os.setsid()
                output = os.open(self.output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                os.dup2(output, 1), os.dup2(output, 2)
                signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even under nohup
                fork: Any = multiprocessing.get_context("fork")
                vars(multiprocessing)["get_context"] = lambda method=None: fork  # for the environments' processes
                Heartbeat.path = self.heartbeat
                prepare()
                status = cli.main(["train", *flags])
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                sys.stdout.flush()
                os._exit(status)
        os.close(held)

    def steps(self) -> list[int]:
        return [int(line) for line in self.heartbeat.read_text().split("\n")[:-1]]

    def has_ended(self, timeout: float) -> bool:
        return bool(select.select([self.alive], [], [], timeout)[0])

    def reach(self, step: int) -> None:
        while max(self.steps(), default=-1) < step:
            assert not self.has_ended(0.005), f"Training ended by itself:\n{self.output.read_text()}"

    def wait(self) -> int:
        if not self.has_ended(PATIENCE):
            os.killpg(self.pid, signal.SIGKILL)
            raise AssertionError(f"A process lives on:\n{self.output.read_text()}")
        os.close(self.alive)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def new_run(folder: Path, budget: int, vec_env: str) -> list[str]:
    (folder / "config.yml").write_text(CONFIG)
    flags = ["--algo", "dtqn", "--env", GAME, "-conf", folder / "config.yml", "-f", folder, "-n", budget, "--seed", 0]
    flags += ["--save-freq", INTERVAL, "--eval-freq", -1, "--vec-env", vec_env, "--device", "cpu"]
    flags += ["--num-threads", 2 if vec_env == "auto" else 1]
    return [*map(str, flags), "--no-progress"]


def stop_and_resume(folder: Path, numbers: range, vec_env: str) -> list[dict[str, Any]]:
    """One run, from its start to its budget."""
    budget, run = (3 * len(numbers) + 4) * INTERVAL, folder / "dtqn" / f"{GAME}_1"
    flags, reached = new_run(folder, budget, vec_env), 0
    stops: list[dict[str, Any]] = []

    def check_resume(training: Training) -> None:
        assert "Passing over" not in training.output.read_text(), "A stop damaged a checkpoint"
        if stops:
            lost = stops[-1]["lost_steps"] = stops[-1]["step"] - training.steps()[0]
            print(json.dumps(stops[-1]), flush=True)
            assert 0 <= lost <= (INTERVAL if stops[-1]["signal"] == "SIGKILL" else 0), "Too many steps were lost"

    for number in numbers:
        sent, in_checkpoint = SIGNALS[number % 3], number % 2 == 1
        target = reached + random.randrange(INTERVAL // 2, 3 * INTERVAL // 2)
        if in_checkpoint:
            operation = random.randint(2, 20)
            training = Training(folder, flags, lambda: stop_in_checkpoint(sent, target, operation))  # noqa: B023
        else:
            training = Training(folder, flags)
            training.reach(target)
            os.killpg(training.pid, sent)
        assert training.wait() == -sent, training.output.read_text()
        check_resume(training)
        flags, reached = ["--resume", str(run)], training.steps()[-1]
        stops.append({"signal": sent.name, "vec_env": vec_env, "in_checkpoint": in_checkpoint, "step": reached})
    training = Training(folder, flags)
    assert training.wait() == 0, training.output.read_text()
    check_resume(training)

    model = load_checkpoint(run, DTQN, make_atari(GAME, N_ENVS), device="cpu")
    assert model.num_timesteps == budget and (run / f"{GAME}.zip").exists()
    assert model.replay_buffer.store.end * N_ENVS == budget, "The buffer lost a step"
    assert model._n_updates == (budget - WARM_UP) // (N_ENVS * TRAIN_FREQ), "A warm-up was repeated, or updates were"
    assert model.replay_buffer.sample(BUFFER_SIZE).observations.flatten(1).any(dim=1).all()
    assert load_results(str(run))["l"].sum() <= 5 * budget, "The logs hold games that were played twice"
    for monitor in run.glob("*monitor.csv"):
        seconds = [float(line.split(",")[2]) for line in monitor.read_text().splitlines()[2:]]
        assert (np.diff(seconds) > 0).all(), "A monitor's clock went back"
    return stops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="default: results/crashes.json, for 200 stops or more")
    args, started = parser.parse_args(), time.monotonic()
    th.set_num_threads(1)  # a pool of threads wouldn't survive a fork
    vector.TRIAL_STEPS, vector.LEAST_WORK = 1, 1e-9  # so that even these short runs have workers
    stops = []
    with tempfile.TemporaryDirectory() as scratch:
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):  # imports all that training needs
            assert cli.main(["train", *new_run(Path(scratch), INTERVAL, "dummy")]) == 0
        Heartbeat.step = 0
        for run, first in enumerate(range(0, args.stops, STOPS_A_RUN)):
            random.seed(f"{args.seed} {run}")  # loading a checkpoint has set the generator
            (folder := Path(scratch, str(run))).mkdir()
            numbers = range(first, min(first + STOPS_A_RUN, args.stops))
            stops += stop_and_resume(folder, numbers, VEC_ENVS[run % 3])
    result = {
        "stops": len(stops),
        "by_signal": Counter(stop["signal"] for stop in stops),
        "in_checkpoint": sum(stop["in_checkpoint"] for stop in stops),
        "by_vec_env": Counter(stop["vec_env"] for stop in stops),
        "runs": run + 1,
        "runs_lost": 0,
        "checkpoint_interval": INTERVAL,
        "most_steps_lost": {
            sent.name: max((stop["lost_steps"] for stop in stops if stop["signal"] == sent.name), default=0)
            for sent in SIGNALS
        },
        "seconds": round(time.monotonic() - started),
    }
    print(f"Every run survived {len(stops)} kills and signals: {json.dumps(result)}")
    if out := args.out or (args.stops >= 200 and RESULTS / "crashes.json"):
        command = shlex.join(["python", "benchmarks/crashes.py", *sys.argv[1:]])
        origin = {"commit": describe_commit(), "command": command, "machine": describe_machine()}
        out.write_text(json.dumps({**origin, **result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
