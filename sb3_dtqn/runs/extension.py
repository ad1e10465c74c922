"""Giving a run a larger budget than it began with."""

import shutil
import warnings
from collections.abc import Sequence
from typing import Any
from zipfile import BadZipFile

from stable_baselines3.common.callbacks import BaseCallback

from sb3_dtqn.callbacks.epsilon import EpisodeEpsilonCallback
from sb3_dtqn.callbacks.loss_switch import DTQNCallback
from sb3_dtqn.callbacks.minutes import NO_CPU_CLOCK
from sb3_dtqn.checkpoints.folder import Manifest
from sb3_dtqn.config.spec import RunSpec
from sb3_dtqn.runs.budget import describe_budget, spent_budget, whole_budget
from sb3_dtqn.runs.folder import RunFolder
from sb3_dtqn.sb3.models import saved_attribute

_SCHEDULES = {"learning rate": "lr_schedule", "exploration": "exploration_schedule", "clip range": "clip_range"}


def with_budget(spec: RunSpec, n_timesteps: int, minutes: float | None, clock: str | None) -> RunSpec:
    """The spec with the budget that the flags give, or unchanged if they give none."""
    if minutes is not None:
        return spec.but(minutes=minutes, clock=clock or spec.clock)
    if n_timesteps != -1:
        return spec.but(minutes=None, clock="wall").with_settings(n_timesteps=n_timesteps)
    return spec


def check_extension(stored: RunFolder, manifest: Manifest | None, old: RunSpec, new: RunSpec) -> None:
    if any((folder / "study.json").exists() for folder in stored.path.resolve().parents[5:6]):
        raise ValueError(
            f"{stored.path} is part of a study, whose runs share one budget. Copy it elsewhere, and extend the copy"
        )
    step = manifest["step"] if manifest else 0
    if stored.final_model.exists() and step != _final_step(stored, step):
        raise ValueError(
            f"{stored.path} has no sound checkpoint of its last step, so it can't carry on from there. "
            f"To train on from its weights in a new run, use -i {stored.final_model}"
        )
    spent = step if new.minutes is None else _seconds_at(stored, manifest, new)
    same_unit = (old.minutes is None, old.clock) == (new.minutes is None, new.clock)
    if whole_budget(new) <= max(spent, whole_budget(old) if same_unit else 0):
        done = f"{step:,} steps" if new.minutes is None else f"{spent / 60:.2f} minutes"
        raise ValueError(
            f"With --resume, the budget is the run's new total, and can only grow. This run was given "
            f"{describe_budget(old)} and has trained for {done}: ask for more than that"
        )


def _final_step(stored: RunFolder, checkpoint: int) -> int:
    """The step of the final model. If that is damaged, the newest sound checkpoint stands in for it."""
    try:
        return saved_attribute(stored.final_model, "num_timesteps")
    except (BadZipFile, KeyError, ValueError, OSError) as error:
        if not checkpoint:
            raise ValueError(f"{stored.final_model} is damaged, and the run has no checkpoint: restore it") from error
        warnings.warn(f"{stored.final_model} is damaged, so the run goes on from checkpoint {checkpoint}", stacklevel=2)
        return checkpoint


def _seconds_at(stored: RunFolder, manifest: Manifest | None, spec: RunSpec) -> float:
    if spec.clock == "cpu" and spec.vec_env == "subproc":
        raise ValueError(NO_CPU_CLOCK)
    if manifest is None:
        return 0.0
    try:
        return saved_attribute(stored.checkpoints.model_path(manifest["step"]), "seconds_trained")[spec.clock]
    except KeyError:
        raise ValueError(f"{stored.path} was begun before runs were timed: extend it with -n") from None


def reopen(stored: RunFolder, step: int) -> None:
    """Marks a finished run as unfinished. Its final model survives as the last checkpoint's, which is never pruned."""
    stored.checkpoints.keep_model(step)
    for path in (stored.statistics_file, stored.time_file):
        if path.exists():
            shutil.copyfile(path, path.with_stem(f"{path.stem}_{step}_steps"))
    stored.final_model.unlink()
    stored.time_file.unlink(missing_ok=True)
    print(f"The model that it finished with is kept. To score that one, give eval --load-checkpoint {step}")


def describe_schedules(model: Any, callbacks: Sequence[BaseCallback], old: RunSpec, new: RunSpec) -> str:
    before, after = (max(1 - spent_budget(spec, model) / whole_budget(spec), 0.0) for spec in (old, new))
    schedules = {name: getattr(model, attribute) for name, attribute in _SCHEDULES.items() if hasattr(model, attribute)}
    if any(isinstance(callback, EpisodeEpsilonCallback | DTQNCallback) for callback in callbacks):
        del schedules["exploration"]  # epsilon decays by games played, regardless of the budget
    values = {name: (schedule(before), schedule(after)) for name, schedule in schedules.items()}
    changes = [f"{name} goes from {was:.3g} to {now:.3g}" for name, (was, now) in values.items() if was != now]
    return (
        f"Extended from {describe_budget(old)} to {describe_budget(new)}. Schedules are stretched over the new budget, "
        f"so they stand at {1 - after:.0%} where they stood at {1 - before:.0%}: "
        f"{', '.join(changes) or 'the learning rate and exploration stay as they are'}."
    )
