"""SB3 takes callbacks only in ``learn``, lets none drive its schedules, and saves all that is set on a model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

_REPLACEABLE = ("_init_callback", "_update_current_progress_remaining")


def _replace_method(model: BaseAlgorithm, name: str, method: Callable[..., Any], *arguments: Any) -> None:
    """For this one model, which is saved without it. Unlike a closure, a partial follows the model into a deep copy."""
    vars(model).update({name: partial(method, model, *arguments), "_excluded_save_params": partial(_excluded, model)})


def _excluded(model: BaseAlgorithm) -> list[str]:
    return [*type(model)._excluded_save_params(model), *_REPLACEABLE, "_excluded_save_params"]


def attach_callbacks(model: BaseAlgorithm, callbacks: Sequence[BaseCallback]) -> None:
    """Makes each ``learn`` of this one model run them, before any that it is given. They aren't saved with it."""
    _replace_method(model, "_init_callback", _init_callback, callbacks)


def _init_callback(
    model: BaseAlgorithm, attached: Sequence[BaseCallback], given: Any, progress_bar: bool = False
) -> BaseCallback:
    given = [] if given is None else given if isinstance(given, list) else [given]
    own = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in given]
    return type(model)._init_callback(model, [*attached, *own], progress_bar)


def drive_schedules(model: BaseAlgorithm, share_left: Callable[[], float]) -> None:
    """In the ``learn`` that is under way, schedules read this share of the run wherever it is below that of steps."""
    _replace_method(model, "_update_current_progress_remaining", _update_progress, model.start_time, share_left)


def _update_progress(model: BaseAlgorithm, started: int, share_left: Callable[[], float], *steps: int) -> None:
    type(model)._update_current_progress_remaining(model, *steps)
    if model.start_time == started:  # or an exception ended that `learn`, and this is a later one
        model._current_progress_remaining = min(model._current_progress_remaining, share_left())


def release_schedules(model: BaseAlgorithm) -> None:
    vars(model).pop("_update_current_progress_remaining", None)
    if vars(model).keys().isdisjoint(_REPLACEABLE):
        vars(model).pop("_excluded_save_params", None)


def surround_hooks(root: BaseCallback, context: Callable[[], AbstractContextManager]) -> None:
    """Runs within the context each call that ``learn`` makes, once it has started, to its outermost callback."""

    def call(name: str) -> Any:
        with context():
            return getattr(type(root), name)(root)

    for name in ("on_rollout_start", "on_step", "on_rollout_end", "on_training_end"):
        setattr(root, name, partial(call, name))
