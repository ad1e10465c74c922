"""A periodic progress line that, unlike a progress bar, is as readable in a log file as in a terminal."""

import time
from datetime import timedelta
from statistics import fmean

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.evaluation.statistics import number
from sb3_dtqn.runs.budget import spent_budget, whole_budget

PREFIX = "Progress: "
INTERVAL = 30.0  # seconds
_RECENT = 20  # episodes


class StatusLine(BaseCallback):
    def __init__(self, spec: RunSpec) -> None:
        super().__init__()
        self.spec = spec

    def _on_training_start(self) -> None:
        self.began = self.shown = time.monotonic()
        self.spent_before = spent_budget(self.spec, self.model)

    def _on_step(self) -> bool:
        now = time.monotonic()
        if now >= self.shown + INTERVAL and (spent := spent_budget(self.spec, self.model)) > self.spent_before:
            self.shown, whole = now, whole_budget(self.spec)
            left = timedelta(seconds=round(max(whole - spent, 0) * (now - self.began) / (spent - self.spent_before)))
            scores = [episode["r"] for episode in self.model.ep_info_buffer or ()][-_RECENT:]
            recent = f"recent score {number(fmean(scores))}" if scores else "no episode has ended"
            print(f"{PREFIX}step {self.num_timesteps:,} ({spent / whole:.0%}), {recent}, about {left} left", flush=True)
        return True
