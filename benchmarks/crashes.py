"""Kills real training with SIGKILL again and again, and checks that every resume works and loses little.

A third of the kills wait for a checkpoint to be half written. The buffer is small, so it wraps around early.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import load_results

from sb3_dtqn import DTQN, load_checkpoint, make_atari

GAME, N_ENVS = "BreakoutNoFrameskip-v4", 8
INTERVAL, WARM_UP, BUFFER_SIZE = 160, 80, 240


class Heartbeat(BaseCallback):
    """Runs inside the training process, and tells this script which step it has reached."""

    def _on_training_start(self) -> None:
        self._on_step()

    def _on_step(self) -> bool:
        with open(os.environ["HEARTBEAT"], "a") as file:
            file.write(f"{self.model.num_timesteps}\n")
        return True


class Training:
    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.heartbeat, self.output = folder / "heartbeat", folder / "output"
        self.heartbeat.write_text("")
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "HEARTBEAT": str(self.heartbeat), "PYTHONPATH": path}
        with open(self.output, "w") as output:
            command = [sys.executable, "-m", "sb3_dtqn", "train", *flags]
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)

    def steps(self) -> list[int]:
        return [int(line) for line in self.heartbeat.read_text().split("\n")[:-1]]

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            assert self.process.poll() is None, f"Training ended by itself:\n{self.output.read_text()}"
            time.sleep(0.002)

    def kill(self, run: Path, in_checkpoint: bool) -> None:
        self.wait_until(lambda: bool(self.steps()))
        target = self.steps()[0] + random.randrange(INTERVAL // 2, 2 * INTERVAL)
        self.wait_until(lambda: self.steps()[-1] >= target)
        if in_checkpoint:
            pattern = random.choice(["checkpoints/*.state", "checkpoints/*.replay", "rl_model_*.zip"]) + ".partial"
            stale = set(run.glob(pattern))
            # On a fast disk, a small file may come and go unseen. The kill then falls soon after.
            self.wait_until(lambda: bool(set(run.glob(pattern)) - stale) or self.steps()[-1] > target + INTERVAL)
        else:
            time.sleep(random.uniform(0, 0.03))
        self.process.kill()
        self.process.wait()


def crash_and_resume(folder: Path, n_kills: int) -> list[dict[str, int]]:
    budget = (3 * n_kills // 2 + 4) * INTERVAL
    run = folder / "dtqn" / f"{GAME}_1"
    flags = ["--env", GAME, "-n", str(budget), "-f", str(folder), "--save-freq", str(INTERVAL), "--seed", "0"]
    flags += ["--num-threads", "1", "--no-progress", "-params", f"n_envs:{N_ENVS}", f"buffer_size:{BUFFER_SIZE}"]
    flags += [f"learning_starts:{WARM_UP}", "prioritized_replay:True", "callback:'crashes.Heartbeat'"]

    training, kills = Training(folder, flags), []
    for number in range(n_kills):
        training.kill(run, in_checkpoint=number % 3 == 1)
        reached, half_written = training.steps()[-1], any(run.rglob("*.partial"))
        training = Training(folder, ["--resume", str(run)])
        training.wait_until(lambda: bool(training.steps()))  # noqa: B023
        resumed = training.steps()[0]
        kills.append({"killed_at": reached, "resumed_at": resumed, "in_checkpoint": half_written})
        print(json.dumps(kills[-1]), flush=True)
        assert 0 <= reached - resumed <= INTERVAL, "More than one interval was lost"
        assert "Passing over" not in training.output.read_text(), "A kill damaged a checkpoint"
    assert training.process.wait() == 0, training.output.read_text()

    model = load_checkpoint(run, DTQN, make_atari(GAME, N_ENVS))
    assert model.num_timesteps == budget and model.replay_buffer.full
    assert model._n_updates == (budget - WARM_UP) // N_ENVS, "A warm-up was repeated, or updates were"
    assert model.replay_buffer.sample(BUFFER_SIZE).observations.flatten(1).any(dim=1).all()
    assert load_results(str(run))["l"].sum() <= 5 * budget, "The logs hold games that were played twice"
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        kills = crash_and_resume(Path(folder), args.kills)
    print(
        f"{len(kills)} kills, {sum(kill['in_checkpoint'] for kill in kills)} during a checkpoint, "
        f"{sum(kill['killed_at'] > BUFFER_SIZE for kill in kills)} after wrap-around. All resumed, losing at most "
        f"{max(kill['killed_at'] - kill['resumed_at'] for kill in kills)} steps with an interval of {INTERVAL}."
    )


if __name__ == "__main__":
    main()
