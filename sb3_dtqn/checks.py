"""Argument checks whose messages name the argument and what it takes."""

import sys
from collections.abc import Collection
from math import inf, isnan
from numbers import Integral, Real
from typing import Any

import numpy as np
import psutil
from rich.filesize import decimal


class NewerFormatError(ValueError):
    """A file that a later release wrote."""


class DivergenceError(ValueError):
    """The loss or its gradient is not finite. The weights are as they were before that update."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_flag(name: str, value: object) -> None:
    """Accepts a boolean, 0, 1 or None. Its main job is to reject strings, since Python treats ``"false"`` as true."""
    if not (value is None or (isinstance(value, Integral | np.bool_) and value in (0, 1))):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_number(name: str, value: Any, low: float = -inf, high: float = inf) -> None:
    """The bounds are inclusive, even when they are infinite."""
    if not isinstance(value, Real) or isnan(value) or not low <= float(value) <= high:
        span = f" between {low:g} and {high:g}" if high < inf else f" of at least {low:g}" if low > -inf else ""
        raise ValueError(f"{name} must be a number{span}, not {value!r}")


def check_fraction(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}")


def check_limit(name: str, value: int, limit: int, nbytes: float) -> None:
    """Rejects an unreasonably large count, and says that it would take ``nbytes``. docs/formats.md lists the limits."""
    if value > limit:
        raise ValueError(
            f"{name} is {value:,}, which would take about {decimal(int(nbytes))} of memory. The limit is {limit:,}"
        )


def check_memory(setting: str, nbytes: float) -> None:
    """Raises if ``nbytes`` is more memory than this process can have.

    :param setting: the setting that needs the memory, such as ``"buffer_size=1000"``
    """
    limit = psutil.virtual_memory().total + psutil.swap_memory().total
    if sys.platform == "linux" and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limit = min(limit, cap)
    if nbytes > limit:
        raise ValueError(
            f"{setting} would take about {decimal(int(nbytes))} of memory. "
            f"The limit is the {decimal(limit)} that this process can have: lower it"
        )


def check_format(what: str, version: int, newest: int) -> None:
    check_number("its format", version)
    if version > newest:
        raise NewerFormatError(f"{what} has format {version}, and this release reads up to {newest}: upgrade sb3_dtqn")
