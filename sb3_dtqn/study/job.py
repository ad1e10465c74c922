"""Trains or resumes one run of a study, and scores it. Local processes and Ray tasks both use this module."""

import json
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch as th
from filelock import FileLock, Timeout
from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.config.packaged import register
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.evaluation.baselines import play_baselines
from sb3_dtqn.evaluation.starts import with_opening
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.budget import spent_budget
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.runs.grid import Grid, Job, baselines_path
from sb3_dtqn.runs.run import resume, run
from sb3_dtqn.runs.scores import FORMAT, score_run

EVALUATION_SEED = 1000


class _Progress(BaseCallback):
    """Writes the steps or seconds spent to a file, so that the study's progress bars can read them on any machine."""

    def __init__(self, path: Path, spec: RunSpec) -> None:
        super().__init__()
        self.path, self.spec, self.written = path, spec, 0.0

    def _on_step(self) -> bool:
        if time.monotonic() > self.written + 1:
            self.written = time.monotonic()
            self.path.write_text(str(int(spent_budget(self.spec, self.model))))
        return True


def run_job(job: Job, save_freq: int, num_threads: int, device: str) -> None:
    """Trains and scores the job. It writes ``job.scores`` on success, and ``job.error`` on failure."""
    grid = Grid.read(job.root)
    job.folder.mkdir(parents=True, exist_ok=True)
    # Waits for any process that still has this job: one on a dying node, or one that outlived its study.
    with FileLock(job.folder / "lock"), open(job.folder / "log.txt", "a", buffering=1, encoding="utf-8") as log:
        if job.scores.exists():
            return
        try:
            with redirect_stdout(log), redirect_stderr(log):
                _train(grid, job, save_freq, num_threads=num_threads, device=device)
                th.set_num_threads(1)  # a game is played one frame at a time
                _score(grid, job, device)
        except Exception as error:
            traceback.print_exc(file=log)
            job.error.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")


def _train(grid: Grid, job: Job, save_freq: int, **machine: Any) -> None:
    callbacks = [_Progress(job.progress, grid.spec(job))]
    if job.run is not None:
        resume(job.run, callbacks, **machine)
    else:
        run(grid.spec(job, save_freq=save_freq, log_interval=100, **machine), callbacks)


def _score(grid: Grid, job: Job, device: str) -> None:
    assert job.run is not None
    register()
    trained, path = RunFolder(job.run), baselines_path(grid, job)
    if grid.held_episodes:
        with suppress(Timeout), FileLock(path.with_suffix(".lock"), blocking=False):  # skip if another job holds it
            if not path.exists():
                env = with_opening(trained.make_env()) if grid.opening else trained.make_env()
                players = play_baselines(env, grid.eval_episodes, grid.held_episodes, grid.max_steps, EVALUATION_SEED)
                record = {"format": FORMAT, "players": {name: asdict(games) for name, games in players.items()}}
                with atomic_write(path) as file:
                    file.write(json.dumps(record).encode())
    score_run(
        trained,
        trained.final_model,
        n_games=grid.eval_episodes,
        held_games=0,
        epsilon=grid.epsilon,
        max_steps=grid.max_steps,
        seed=EVALUATION_SEED,
        device=device,
        json_path=str(job.scores),
        opening=grid.opening,
        control=grid.held_episodes > 0,
    )
