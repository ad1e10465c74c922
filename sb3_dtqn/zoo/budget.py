"""How long a run trains: so many steps, or so many minutes by one clock."""

import json
from pathlib import Path
from typing import Any

from stable_baselines3.common.callbacks import ProgressBarCallback, tqdm

from sb3_dtqn.callbacks.minutes import CLOCKS, NO_CPU_CLOCK, check_minutes, seconds_trained
from sb3_dtqn.checks import check_choice, check_count
from sb3_dtqn.files import atomic_write
from sb3_dtqn.zoo.spec import RunSpec

TIME_FILE = "time.json"


def check_budget(n_timesteps: int, minutes: float | None, clock: str | None, vec_env: str | None = None) -> None:
    """The flags as they were given, with -1 or None for those that weren't."""
    if n_timesteps != -1:
        check_count("-n", n_timesteps)
    if minutes is not None:
        check_minutes("--minutes", minutes)
        if n_timesteps != -1:
            raise ValueError("-n and --minutes are two ways to give the budget: leave one out")
    if clock is not None:
        check_choice("--clock", clock, CLOCKS)
        if minutes is None:
            raise ValueError("--clock says how --minutes are counted: add --minutes, or leave it out")
        if clock == "cpu" and vec_env == "subproc":
            raise ValueError(f"{NO_CPU_CLOCK} (--vec-env dummy or ale)")


def describe_budget(spec: RunSpec) -> str:
    return f"{spec.n_timesteps:,} steps" if spec.minutes is None else f"{spec.minutes:g} minutes of {spec.clock} time"


def whole_budget(spec: RunSpec) -> float:
    """In steps, or else in seconds."""
    return spec.n_timesteps if spec.minutes is None else 60 * spec.minutes


def spent_budget(spec: RunSpec, model: Any) -> float:
    """In steps, or else in seconds."""
    return model.num_timesteps if spec.minutes is None else seconds_trained(model)[spec.clock]


class SecondsBar(ProgressBarCallback):
    """The progress bar of a run with a budget of minutes."""

    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spec = spec

    def _on_training_start(self) -> None:
        total = max(round(whole_budget(self.spec)), 1)
        self.pbar = tqdm(total=total, desc=f"Seconds of {self.spec.clock} time")

    def _on_step(self) -> bool:
        self.pbar.update(min(round(spent_budget(self.spec, self.model)), self.pbar.total) - self.pbar.n)
        return True


def record_time(spec: RunSpec, model: Any, folder: Path) -> None:
    """Says what the run really took. One that a release without a stopwatch began has nothing to say."""
    if seconds := seconds_trained(model):
        record = dict(format=1, minutes=spec.minutes, clock=spec.clock, steps=model.num_timesteps, seconds=seconds)
        with atomic_write(folder / TIME_FILE) as file:
            file.write(json.dumps(record).encode() + b"\n")
        times = " and ".join(f"{value / 60:.2f} minutes of {clock} time" for clock, value in seconds.items())
        print(f"Trained for {model.num_timesteps:,} steps, in {times}")
