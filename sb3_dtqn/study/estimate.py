"""``sb3-dtqn compare --dry-run``: what a study would cost, measured on a few seconds of each config and game."""

import time
from datetime import timedelta
from typing import Any, NamedTuple

from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text
from stable_baselines3.common.logger import Logger

from sb3_dtqn.agents.build import Builder
from sb3_dtqn.agents.describe import count_parameters
from sb3_dtqn.callbacks.clocks import CLOCKS
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.replay.buffer import SequentialReplayBuffer
from sb3_dtqn.runs.grid import Grid, Job

_SECONDS = 2.0
_WARM_UP = 256  # steps; enough frames to tell how well they compress
_KEPT_MODELS = 4  # three checkpoints and the final model, each with two networks and Adam's two moments


class _Cost(NamedTuple):
    steps: int
    seconds: float  # of wall time
    size: float


def _measure(spec: RunSpec, model: Any) -> _Cost:
    clock = CLOCKS[spec.clock]
    warm_up, model.learning_starts = min(getattr(model, "learning_starts", 0), spec.n_timesteps), _WARM_UP
    model.exploration_schedule = lambda _: 0.0  # the network acts at most steps of a real run
    model.set_logger(Logger(None, []))  # otherwise each call of learn leaves a temporary folder
    start = clock()
    model.learn(_WARM_UP, log_interval=None, reset_num_timesteps=False)
    warm_up_rate = model.num_timesteps / max(clock() - start, 1e-3)  # a CPU clock may tick coarsely
    model.learn(1, log_interval=None, reset_num_timesteps=False)  # the first update is slower than the rest

    first, start, wall_start = model.num_timesteps, clock(), time.perf_counter()
    while time.perf_counter() < wall_start + _SECONDS:
        model.learn(1, log_interval=None, reset_num_timesteps=False)
    elapsed, wall_elapsed = clock() - start, time.perf_counter() - wall_start
    rate = (model.num_timesteps - first) / elapsed

    if spec.minutes is None:
        steps, seconds = spec.n_timesteps, warm_up / warm_up_rate + (spec.n_timesteps - warm_up) / rate
    else:
        seconds = 60 * spec.minutes
        warm_up = min(warm_up, seconds * warm_up_rate)
        steps = round(warm_up + (seconds - warm_up / warm_up_rate) * rate)
    return _Cost(steps, seconds if spec.clock == "wall" else seconds * wall_elapsed / elapsed, _disk(model, steps))


def _disk(model: Any, steps: int) -> float:
    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, SequentialReplayBuffer):
        frames = sum(segment.size for segment in buffer.store.segments.values()) / model.num_timesteps
        replay = (buffer.store.rows.itemsize + frames) * min(steps, model.buffer_size)
    else:  # each of the three checkpoints holds the whole buffer
        replay = 3 * sum(getattr(values, "nbytes", 0) for values in getattr(buffer, "__dict__", {}).values())
    models = _KEPT_MODELS * 2 * count_parameters(model.policy) * 4
    return replay + models


def print_estimates(grid: Grid, jobs: list[Job], n_jobs: int, **machine: Any) -> None:
    table, costs = Table(Column("Config", overflow="fold"), Column("Game", overflow="fold")), {}
    for heading in ("Seed", "Steps", "Time", "Disk"):
        table.add_column(heading, no_wrap=True)
    seconds = size = 0.0
    for job in jobs:
        spec = grid.spec(job, verbose=0, **machine)
        if job.scores.exists():
            cells = ["" if grid.minutes else f"{spec.n_timesteps:,}", "finished", ""]
        else:
            key = grid.kind(job.config, job.env)
            if key not in costs:
                with Console(stderr=True).status(Text(f"Timing {job}")):
                    builder = Builder(spec)
                    model = builder.make_model(builder.make_env())
                    costs[key] = _measure(spec, model)
                    model.env.close()
            cost = costs[key]
            seconds, size = seconds + cost.seconds, size + cost.size
            cells = [f"{'~' if grid.minutes else ''}{cost.steps:,}", _duration(cost.seconds), decimal(int(cost.size))]
        table.add_row(Text(job.config), Text(job.env), str(job.seed), *cells)
    Console().print(table)
    if len(costs) < len({(job.config, job.env) for job in jobs if not job.scores.exists()}):
        print("Atari games with the same settings share the estimate that was measured on the first of them.")
    print(
        f"{len(jobs)} runs, {n_jobs} at a time on this machine: about {_duration(seconds / n_jobs)} of training "
        f"and {decimal(int(size))} of disk. Evaluation comes on top; a run that stops after so many games takes less."
    )


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
