"""Settings as typed values. Each is declared once, with its type, default, bounds and help."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from math import inf
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
)

from sb3_dtqn.checks import check_limit

_WHOLE = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
_ZERO_OR_ONE = BeforeValidator(lambda v: bool(v) if v is None or (isinstance(v, int) and v in (0, 1)) else v)

# The string in each annotation describes the accepted values, for error messages.
Flag = Annotated[bool, _ZERO_OR_ONE, "True or False"]
Whole = Annotated[int, _WHOLE, "a whole number"]
Natural = Annotated[int, Field(ge=0), _WHOLE, "a whole number of at least 0"]
Count = Annotated[int, Field(ge=1), _WHOLE, "a whole number of at least 1"]
Number = Annotated[float, Field(ge=-1e38, le=1e38), "a number"]
Size = Annotated[int | float, Field(ge=0), "a number of at least 0"]
Positive = Annotated[float, Field(gt=0, lt=inf), "a number above 0"]
Fraction = Annotated[float, Field(ge=0, le=1), "a number between 0 and 1"]
Widths = Annotated[Sequence[Count], "a list of layer widths, such as [64, 64]"]
Keywords = Annotated[Mapping[str, Any], "arguments by name"]

Stored = TypeVar("Stored")


def at_most(limit: int, bytes_each: float) -> AfterValidator:
    """A validator that rejects an unreasonably large count. Its error says how much memory the count would take."""

    def check(value: int, info: ValidationInfo) -> int:
        check_limit(str(info.field_name), value, limit, value * bytes_each)
        return value

    return AfterValidator(check)


class Settings(BaseModel):
    """The base class of typed, immutable settings.

    A wrong value raises a ``ValueError`` that names the setting and what it takes. Strings are never converted to
    numbers.
    """

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        defer_build=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**{name: _native(value) for name, value in given.items()})
        except ValidationError as failure:
            raise ValueError(self._explain(failure.errors(), given)) from None

    @classmethod
    def _explain(cls, errors: list[Any], given: dict[str, Any]) -> str:
        for error in errors:
            if error["type"] == "value_error":
                return str(error["ctx"]["error"])
        name = errors[0]["loc"][0]
        check_keys([name], cls.model_fields, cls.model_config.get("title") or cls.__name__)
        return f"{cls.spelling(name)} must be {cls.takes(name)}, not {given.get(name)!r}"

    @classmethod
    def spelling(cls, name: str) -> str:
        """The setting's name as the user writes it, for error messages."""
        return name

    @classmethod
    def takes(cls, name: str) -> str:
        return _in_words(cls.model_fields[name].rebuild_annotation())

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """The items of ``values`` that are settings of this class."""
        return {name: value for name, value in values.items() if name in cls.model_fields}

    @property
    def given(self) -> dict[str, Any]:
        """The settings that weren't left to their defaults."""
        return {name: copied(value) for name, value in self if name in self.model_fields_set}

    def but(self, **changes: Any) -> Self:
        return type(self)(**{**self.given, **changes})


def check_keys(given: Collection[str], known: Collection[str], owner: str) -> None:
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(sorted(known))}"
            raise ValueError(f"{key} is no setting of {owner}. {advice}")


def copied(value: Any) -> Any:
    """Copies nested dicts, lists and tuples, but not the values in them, which may be objects that the user holds."""
    if type(value) in (list, tuple):
        return type(value)(copied(item) for item in value)
    return {key: copied(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _native(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return type(value)(map(_native, value)) if type(value) in (list, tuple) else copied(value)


def _in_words(kind: Any) -> str:
    parts = get_args(kind)
    if get_origin(kind) is Annotated:
        return next((part for part in parts[:0:-1] if isinstance(part, str)), None) or _in_words(parts[0])
    if get_origin(kind) is Literal:
        return f"{'one of ' * (len(parts) > 1)}{', '.join(map(repr, parts))}"
    return " or ".join(map(_in_words, parts)) or {type(None): "None", str: "text", bool: "True or False"}.get(kind, "")


def as_type(kind: type[Stored], stored: Any) -> Stored:
    """Converts data from a JSON file to ``kind``. A ``ValueError`` names the first value that doesn't fit."""
    try:
        return _adapter(kind).validate_python(stored)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise ValueError(f"at {'/'.join(map(str, error['loc']))}: {error['msg'].lower()}") from None


_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)
