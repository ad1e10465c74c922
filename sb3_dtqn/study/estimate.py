"""``sb3-dtqn compare --dry-run``: what a study would cost, measured on a few seconds of each config and game."""

import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from stable_baselines3.common.logger import Logger

from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.study.grid import Grid, Job
from sb3_dtqn.zoo.build import Builder
from sb3_dtqn.zoo.runs import count_parameters

_SECONDS = 2.0
_WARM_UP = 256  # steps; enough frames to tell how well they compress
_KEPT_MODELS = 4  # three checkpoints and the final model, each with two networks and Adam's two moments


def _measure(model: Any, steps: int) -> tuple[float, float]:
    """The seconds and bytes that a run of so many steps takes."""
    warm_up, model.learning_starts = min(getattr(model, "learning_starts", 0), steps), _WARM_UP
    model.exploration_schedule = lambda _: 0.0  # the network acts at most steps of a real run
    model.set_logger(Logger(None, []))  # or each call of learn leaves a temporary folder
    start = time.perf_counter()
    model.learn(_WARM_UP, log_interval=None, reset_num_timesteps=False)
    warm_up_rate = model.num_timesteps / (time.perf_counter() - start)
    model.learn(1, log_interval=None, reset_num_timesteps=False)  # the first update is slower than the rest

    first, start = model.num_timesteps, time.perf_counter()
    while time.perf_counter() < start + _SECONDS:
        model.learn(1, log_interval=None, reset_num_timesteps=False)
    rate = (model.num_timesteps - first) / (time.perf_counter() - start)

    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, SequentialReplayBuffer):
        frames = sum(segment.size for segment in buffer.store.segments.values()) / model.num_timesteps
        replay = (buffer.store.rows.itemsize + frames) * min(steps, model.buffer_size)
    else:  # each checkpoint holds all of it
        replay = 3 * sum(getattr(values, "nbytes", 0) for values in getattr(buffer, "__dict__", {}).values())
    models = _KEPT_MODELS * 2 * count_parameters(model.policy) * 4
    return warm_up / warm_up_rate + (steps - warm_up) / rate, replay + models


def print_estimates(grid: Grid, jobs: list[Job], n_jobs: int, **machine: Any) -> None:
    table, costs = Table("Config", "Game", "Seed", "Steps", "Time", "Disk"), {}
    seconds = size = 0.0
    for job in jobs:
        steps = int(grid.configs[job.config]["entries"][job.env]["n_timesteps"])
        if job.scores.exists():
            cost = ["finished", ""]
        else:
            key = job.config, job.env
            if key not in costs:
                with Console(stderr=True).status(Text(f"Timing {job}")):
                    builder = Builder(grid.spec(job, verbose=0, **machine))
                    model = builder.make_model(builder.make_env())
                    costs[key] = _measure(model, steps)
                    model.env.close()
            seconds, size = seconds + costs[key][0], size + costs[key][1]
            cost = [_duration(costs[key][0]), decimal(int(costs[key][1]))]
        table.add_row(Text(job.config), Text(job.env), str(job.seed), f"{steps:,}", *cost)
    Console().print(table)
    print(
        f"{len(jobs)} runs, {n_jobs} at a time on this machine: about {_duration(seconds / n_jobs)} of training "
        f"and {decimal(int(size))} of disk. Evaluation comes on top; a run that stops after so many games takes less."
    )


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
