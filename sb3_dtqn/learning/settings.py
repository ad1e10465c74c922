"""What the settings of a Q-learner may be. ``DTQN`` and every run, whatever its algorithm, are held to this."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from math import ceil, inf
from typing import Any

import numpy as np

from sb3_dtqn.checks import check_count, check_flag, check_fraction, check_limit, check_number
from sb3_dtqn.nets.limits import MAX_BINS


def _count(limit: int, bytes_each: int) -> Callable[[str, Any], None]:
    def check(name: str, value: Any) -> None:
        check_count(name, value)
        check_limit(name, value, limit, value * bytes_each)

    return check


def _or_none(check: Callable[[str, Any], None]) -> Callable[[str, Any], None]:
    return lambda name, value: None if value is None else check(name, value)


def _positive(name: str, value: Any) -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be above 0, or None for no limit, not {value!r}")


def _train_freq(name: str, value: Any) -> None:
    check_count(name, value[0] if isinstance(value, tuple | list) and value else value)


def _bf16(name: str, value: Any) -> None:
    if value not in (True, False, None, "auto"):
        raise ValueError(f"{name} must be True, False or 'auto', not {value!r}")


_FLAGS = "double_q dueling prioritized_replay compile optimize_memory_usage action_masking online_gap"
_FRACTIONS = "gamma tau priority_alpha priority_beta exploration_initial_eps exploration_final_eps"
_RULES: dict[str, Callable[[str, Any], None]] = {
    **dict.fromkeys(_FLAGS.split(), check_flag),
    **dict.fromkeys(_FRACTIONS.split(), check_fraction),
    "random_shift": partial(check_count, minimum=0),
    "gap_weight": partial(check_number, low=0, high=0.99),
    "warm_up_rewards": partial(check_count, minimum=0),
    "stats_window_size": _or_none(partial(check_count, minimum=0)),
    "batch_size": _count(1_000_000, 1_000),  # at least so many bytes, with the smallest of networks
    "n_steps": _count(1_000_000, 1_000),
    "n_bins": _or_none(_count(MAX_BINS, 4_000)),
    "n_quantiles": _count(10_000, 4_000),
    "buffer_size": partial(check_number, low=1, high=1e18),
    "learning_starts": check_number,
    "target_update_interval": partial(check_number, low=0),
    "gradient_steps": partial(check_count, minimum=-1),
    "train_freq": _train_freq,
    "learning_rate": lambda name, value: None if callable(value) else check_number(name, value, 0, 1e6),
    "exploration_fraction": partial(check_number, low=0),
    "max_grad_norm": _or_none(_positive),
    "terminal_value": partial(check_number, low=-1e38, high=1e38),
    "lost_life_value": _or_none(partial(check_number, low=-1e38, high=1e38)),
    "habit_noise": partial(check_number, low=0, high=100),
    "bf16": _bf16,
}
_NEEDS: dict[str, tuple[Any, str, Any]] = {  # a setting's default, and the other setting's value that it acts on
    "n_bins": (51, "loss", "hl_gauss"),
    "action_parts": (None, "dueling", True),
    "priority_alpha": (0.5, "prioritized_replay", True),
    "priority_beta": (0.4, "prioritized_replay", True),
}


def check_settings(settings: Mapping[str, Any]) -> None:
    """Checks the type and range of each one that it knows."""
    for name in filter(_RULES.__contains__, settings):
        if isinstance(settings[name], bool) and name in _FRACTIONS.split():
            raise ValueError(f"{name} must be a number between 0 and 1, not {settings[name]}")
        _RULES[name](name, settings[name])


def warn_of_idle_settings(settings: Mapping[str, Any]) -> None:
    for name, (default, other, needed) in _NEEDS.items():
        if not np.array_equal(np.array(settings[name], dtype=object), default) and settings[other] != needed:
            warnings.warn(f"{name}={settings[name]} has no effect without {other}={needed!r}", stacklevel=3)


def warn_of_short_run(model: Any, steps: int) -> None:
    """Says so if a fresh run of this length would spend its updates, or its exploration, on the warm-up."""
    rollout = model.n_envs * model.train_freq.frequency if model.train_freq.unit.value == "step" else 1
    decays = model.exploration_initial_eps > model.exploration_final_eps
    if model.gradient_steps == 0:
        warnings.warn("No update will run, since gradient_steps is 0", stacklevel=3)
    elif steps < inf and ceil(steps / rollout) * rollout <= model.learning_starts:
        warnings.warn(
            f"No update will run: all {steps:,} steps fall within learning_starts={model.learning_starts:,}. "
            "Train for longer, or lower learning_starts",
            stacklevel=3,
        )
    elif decays and model.exploration_fraction * steps < model.learning_starts:
        warnings.warn(
            f"Exploration is spent before the first update: exploration_fraction={model.exploration_fraction:g} of "
            f"{steps:,} steps ends within learning_starts={model.learning_starts:,}. Raise the one or lower the other",
            stacklevel=3,
        )
