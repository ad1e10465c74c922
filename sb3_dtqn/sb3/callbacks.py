"""Patches a single model so that it keeps callbacks, or so that a callback drives its schedules.

SB3 offers neither. It also saves every attribute of a model, so the patches must be excluded from saving.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

_REPLACEABLE = ("_init_callback", "_update_current_progress_remaining")


def _replace_method(model: BaseAlgorithm, name: str, method: Callable[..., Any], *arguments: Any) -> None:
    """Overrides a method on this model only, and excludes the override from ``save``.

    It uses a partial because, unlike a closure, a partial refers to the new model after a deep copy.
    """
    vars(model).update({name: partial(method, model, *arguments), "_excluded_save_params": partial(_excluded, model)})


def _excluded(model: BaseAlgorithm) -> list[str]:
    return [*type(model)._excluded_save_params(model), *_REPLACEABLE, "_excluded_save_params"]


def attach_callbacks(model: BaseAlgorithm, callbacks: Sequence[BaseCallback]) -> None:
    """Makes every ``learn`` of this model run these callbacks before those passed to it. They aren't saved."""
    _replace_method(model, "_init_callback", _init_callback, callbacks)


def _init_callback(
    model: BaseAlgorithm, attached: Sequence[BaseCallback], given: Any, progress_bar: bool = False
) -> BaseCallback:
    given = [] if given is None else given if isinstance(given, list) else [given]
    own = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in given]
    return type(model)._init_callback(model, [*attached, *own], progress_bar)


def drive_schedules(model: BaseAlgorithm, share_left: Callable[[], float]) -> None:
    """For the current ``learn``, caps the ``progress_remaining`` that schedules read at ``share_left()``."""
    _replace_method(model, "_update_current_progress_remaining", _update_progress, model.start_time, share_left)


def _update_progress(model: BaseAlgorithm, started: int, share_left: Callable[[], float], *steps: int) -> None:
    type(model)._update_current_progress_remaining(model, *steps)
    if model.start_time == started:  # false in a later `learn`, if an exception left this patch in place
        model._current_progress_remaining = min(model._current_progress_remaining, share_left())


def release_schedules(model: BaseAlgorithm) -> None:
    vars(model).pop("_update_current_progress_remaining", None)
    if vars(model).keys().isdisjoint(_REPLACEABLE):
        vars(model).pop("_excluded_save_params", None)


def surround_hooks(root: BaseCallback, context: Callable[[], AbstractContextManager]) -> None:
    """Runs the outermost callback's rollout, step and end-of-training hooks inside ``context``."""

    def call(name: str) -> Any:
        with context():
            return getattr(type(root), name)(root)

    for name in ("on_rollout_start", "on_step", "on_rollout_end", "on_training_end"):
        setattr(root, name, partial(call, name))
