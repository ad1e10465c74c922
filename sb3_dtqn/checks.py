"""Argument checks whose messages name the argument and what it takes."""

from collections.abc import Collection
from numbers import Integral, Real


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def check_fraction(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise ValueError(f"{name} must lie between 0 and 1, not {value!r}")


class NewerFormatError(ValueError):
    """A file that a later release wrote."""


def check_format(what: str, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(f"{what} has format {version}, and this release reads up to {newest}: upgrade sb3_dtqn")
