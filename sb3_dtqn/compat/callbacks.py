"""SB3 takes callbacks only as an argument of ``learn``, and saves whatever else is set on a model."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback


def attach_callbacks(model: BaseAlgorithm, callbacks: Sequence[BaseCallback]) -> None:
    """Makes each ``learn`` of this one model run them, before any that it is given. They aren't saved with it."""

    def init_callback(given: Any, progress_bar: bool = False) -> BaseCallback:
        given = [] if given is None else given if isinstance(given, list) else [given]
        own = [each if isinstance(each, BaseCallback) else ConvertCallback(each) for each in given]
        return type(model)._init_callback(model, [*callbacks, *own], progress_bar)

    def excluded() -> list[str]:
        return [*type(model)._excluded_save_params(model), "_init_callback", "_excluded_save_params"]

    vars(model).update(_init_callback=init_callback, _excluded_save_params=excluded)
