"""A budget of training time, in place of a number of steps."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from numbers import Real
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_dtqn.callbacks.clocks import CLOCKS
from sb3_dtqn.checks import check_choice
from sb3_dtqn.sb3.callbacks import drive_schedules, release_schedules, surround_hooks
from sb3_dtqn.sb3.models import count_updates
from sb3_dtqn.sb3.rollouts import finish_step

NO_CPU_CLOCK = "The cpu clock can't count environments in subprocesses: use the wall clock, or step them in-process"


def check_minutes(name: str, minutes: Any) -> None:
    if isinstance(minutes, bool) or not isinstance(minutes, Real) or not 0 < float(minutes) < inf:
        raise ValueError(f"{name} must be a number above 0, not {minutes!r}")


def seconds_trained(model: Any) -> dict[str, float]:
    """Returns the model's training time in seconds, by each clock that has timed it."""
    return vars(model).get("seconds_trained", {})


class Stopwatch(BaseCallback):
    """Keeps ``model.seconds_trained``, which is saved with the model. The clocks stand still inside callbacks."""

    @property
    def seconds(self) -> dict[str, float]:
        return seconds_trained(self.model)

    def _on_training_start(self) -> None:
        if not self.model.num_timesteps or not self.seconds:
            vars(self.model)["seconds_trained"] = dict.fromkeys(CLOCKS, 0.0)
        if isinstance(self.training_env.unwrapped, SubprocVecEnv):
            self.seconds.pop("cpu", None)
        self.running_since: dict[str, float] = {}
        surround_hooks(self.locals["callback"], self._paused)

    def _count(self) -> None:
        for clock, start in self.running_since.items():
            self.seconds[clock] += CLOCKS[clock]() - start
        self.running_since = {}

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._count()
        yield
        self.running_since = {clock: CLOCKS[clock]() for clock in self.seconds}

    def _on_step(self) -> bool:
        return True


class StopTrainingOnMinutes(Stopwatch):
    """Ends training after so many minutes of it, and makes the model's schedules follow that time.

    Use it with any SB3 algorithm, as ``model.learn(10**12, callback=StopTrainingOnMinutes(5))``. Time spent in
    callbacks, which is where evaluations and checkpoints happen, isn't counted. With ``reset_num_timesteps=False``,
    the time in ``model.seconds_trained`` counts towards the budget.

    :param minutes: the budget. If ``learn``'s steps would run out sooner, the schedules follow the steps instead.
    :param clock: ``"wall"``, or ``"cpu"`` for the CPU time of this process's threads and of our workers
    """

    def __init__(self, minutes: float, clock: str = "wall") -> None:
        check_minutes("minutes", minutes)
        check_choice("clock", clock, CLOCKS)
        super().__init__()
        self.minutes, self.clock = minutes, clock

    def _on_training_start(self) -> None:
        super()._on_training_start()
        if self.clock not in self.seconds:
            raise ValueError(NO_CPU_CLOCK)
        self.warming_up = self.model.num_timesteps < getattr(self.model, "learning_starts", 0)
        drive_schedules(self.model, self._share_left)

    def _share_left(self) -> float:
        return max(1 - self.seconds[self.clock] / (60 * self.minutes), 0.0)

    def _on_step(self) -> bool:
        model: Any = self.model
        if self.warming_up and self.num_timesteps >= model.learning_starts:
            self.warming_up = False
            decays = getattr(model, "exploration_initial_eps", 0) > getattr(model, "exploration_final_eps", 0)
            if decays and 1 - self._share_left() > model.exploration_fraction:
                warnings.warn(
                    f"Exploration is spent before the first update: exploration_fraction={model.exploration_fraction:g}"
                    f" of {self.minutes:g} minutes ended within learning_starts={model.learning_starts:,}. "
                    "Raise the one or lower the other",
                    stacklevel=2,
                )
        return self._share_left() > 0

    def _on_training_end(self) -> None:
        if isinstance(self.model, OffPolicyAlgorithm) and "new_obs" in self.locals:
            finish_step(self.model, self.locals)
        release_schedules(self.model)
        if not self._share_left() and not count_updates(self.model):
            warnings.warn(
                f"No update ran: {self.minutes:g} minutes gave only {self.model.num_timesteps:,} steps. "
                "Train for longer, or lower learning_starts (for PPO, n_steps)",
                stacklevel=2,
            )
