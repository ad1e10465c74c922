"""Encodes settings for JSON, which lacks tuples and non-string keys. Studies, agents and scores all use this."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_TUPLE = "!tuple"
_DICT = "!dict"  # a dict that is stored as a list of [key, value] pairs


def _refuse(value: Any) -> NoReturn:
    raise ValueError(f"Settings that get stored must be numbers, text, lists, tuples or dicts, unlike {value!r}")


def to_json(value: Any, fallback: Callable[[Any], Any] = _refuse) -> Any:
    """Encodes a value so that it survives JSON unchanged. ``from_json`` decodes it.

    :param fallback: converts objects of any other type, for records that are displayed but never loaded
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):  # an enum would come back as its number or text
        return value
    if type(value) is list:
        return [to_json(item, fallback) for item in value]
    if type(value) is tuple:
        return {_TUPLE: to_json(list(value), fallback)}
    if not isinstance(value, dict):
        return fallback(value)
    if all(type(key) is str and key not in (_TUPLE, _DICT) for key in value):
        return {key: to_json(item, fallback) for key, item in value.items()}
    return {_DICT: to_json([list(pair) for pair in value.items()], fallback)}


def from_json(stored: Any) -> Any:
    if isinstance(stored, float) and math.isnan(stored):
        return math.nan  # settings that hold a NaN are equal only if it is the same object
    if isinstance(stored, list):
        return [from_json(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if stored.keys() == {_TUPLE}:
        return tuple(from_json(stored[_TUPLE]))
    if stored.keys() == {_DICT}:
        return dict(from_json(stored[_DICT]))
    return {key: from_json(item) for key, item in stored.items()}


def plain(settings: Any) -> Any:
    """A copy of the settings as they would be read back from JSON. Raises for values that can't be stored."""
    return from_json(to_json(settings))
