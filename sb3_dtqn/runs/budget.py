"""A run's training budget: a number of steps, or a number of minutes of wall or CPU time."""

import json
import os
import platform
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import stable_baselines3 as sb3
import torch as th
from stable_baselines3.common.callbacks import ProgressBarCallback, tqdm

from sb3_dtqn import __version__
from sb3_dtqn.callbacks.minutes import seconds_trained
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.files import atomic_write
from sb3_dtqn.runs.folder import RunFolder


def describe_budget(spec: RunSpec) -> str:
    return f"{spec.n_timesteps:,} steps" if spec.minutes is None else f"{spec.minutes:g} minutes of {spec.clock} time"


def whole_budget(spec: RunSpec) -> float:
    """The total budget, in steps, or in seconds if it was given in minutes."""
    return spec.n_timesteps if spec.minutes is None else 60 * spec.minutes


def spent_budget(spec: RunSpec, model: Any) -> float:
    """How much of the budget is spent, in the same unit as ``whole_budget``."""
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


def record_time(spec: RunSpec, model: Any, folder: RunFolder) -> None:
    """Saves and prints how long the run trained, and saves the hardware too. It does nothing for an untimed run."""
    if seconds := seconds_trained(model):
        record = dict(format=1, minutes=spec.minutes, clock=spec.clock, steps=model.num_timesteps, seconds=seconds)
        with atomic_write(folder.time_file) as file:
            file.write(json.dumps({**record, "machine": _machine(model.device)}).encode() + b"\n")
        times = " and ".join(f"{value / 60:.2f} minutes of {clock} time" for clock, value in seconds.items())
        print(f"Trained for {model.num_timesteps:,} steps, in {times}")


def _machine(device: th.device) -> dict[str, Any]:
    """The hardware and library versions for a report's methods section, since the report may be written elsewhere."""
    cpuinfo = Path("/proc/cpuinfo")  # on Linux, `platform` knows only the architecture
    lines = cpuinfo.read_text(errors="replace").splitlines() if os.access(cpuinfo, os.R_OK) else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "versions": {
            "sb3_dtqn": __version__,
            "Stable-Baselines3": sb3.__version__,
            "PyTorch": th.__version__,
            "Gymnasium": gym.__version__,
            "ale-py": ale_py.__version__,
            "Python": platform.python_version(),
        },
        "cpu": next(names, platform.processor() or platform.machine()),
        "cores": os.cpu_count(),
        "threads": th.get_num_threads(),
        "device": th.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
