"""How an observation, or one key of a Dict, is read: what the user states, and a guess for the rest.

A model that names an extractor without stating these makes the same guesses again when it is loaded, so they can't
change. Better guesses belong in ``AutoPolicy``, which stores what it chose.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from itertools import count
from math import ceil, prod
from numbers import Integral
from typing import Any, ClassVar

from gymnasium import spaces

from sb3_dtqn.checks import check_choice, check_count, check_flag, check_number
from sb3_dtqn.spaces import (
    MAX_CODES,
    as_box,
    frame_layout,
    guess_channel_axis,
    has_codes,
    has_frames,
    is_numeric,
    kind_of,
    may_be_transposed,
    n_codes,
)

_GRID_TOKENS = 25  # at most, unless the user sets the patches: an update's time grows with their number
_IMAGE_CELLS = 15  # along the longer side, after the stem. Patches of three cells then give up to 25 tokens.


@dataclass(frozen=True, kw_only=True)
class Reading:
    kind: ClassVar[str]

    def settled(self, space: spaces.Space) -> "Reading":
        """The same, checked against the space and with nothing left to guess."""
        raise NotImplementedError

    def describe(self, space: spaces.Space) -> str:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class VectorReading(Reading):
    """All its numbers, with discrete values one-hot, make one token."""

    kind: ClassVar[str] = "vector"
    standardise: bool = False  # also the numbers whose bounds say that they needn't be

    def settled(self, space: spaces.Space) -> Reading:
        if not is_numeric(space):
            raise ValueError(f"A vector is a Box, Discrete, MultiDiscrete or MultiBinary space, not {space}")
        return self

    def describe(self, space: spaces.Space) -> str:
        return f"a vector of {spaces.flatdim(space)}"


@dataclass(frozen=True, kw_only=True)
class ImageReading(Reading):
    kind: ClassVar = "image"

    def settled(self, space: spaces.Space) -> "ImageReading":
        if not has_frames(space):
            raise ValueError(f"An image is a Box of two to four axes, not {space}")
        return self

    def describe(self, space: spaces.Space) -> str:
        planes, height, width = frame_layout(as_box(space)).shape
        return f"a {height}x{width} image with {planes} channel{'s' * (planes > 1)}"


def image_stem(space: spaces.Space) -> list[list[int]]:
    """The small conv transformer's stem, with its stride fitted to images of any size."""
    stride = ceil(max(frame_layout(as_box(space)).shape[1:]) / _IMAGE_CELLS)
    return [[32, stride, stride]]


@dataclass(frozen=True, kw_only=True)
class RowReading(VectorReading):
    kind: ClassVar = "rows"
    ordered: bool = True
    padding: float | None = 0.0

    def settled(self, space: spaces.Space) -> "RowReading":
        if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 2):
            raise ValueError(f'A table is a Box of shape (rows, features), not {space}: try "AutoPolicy"')
        check_flag("ordered", self.ordered)
        if self.padding is not None:
            check_number("padding", self.padding)
        return self

    def describe(self, space: spaces.Space) -> str:
        rows, features = as_box(space).shape
        return f"{rows} {'ordered' if self.ordered else 'unordered'} rows of {features}"


@dataclass(frozen=True, kw_only=True)
class GridReading(VectorReading):
    kind: ClassVar = "grid"
    channel_axis: int | None = None  # of the last three axes
    codes: bool | None = None
    patch_size: int | None = None
    stride: int | None = None

    def settled(self, space: spaces.Space) -> "GridReading":
        if not (isinstance(space, spaces.Box | spaces.MultiBinary) and 2 <= len(space.shape) <= 4):
            raise ValueError(
                "A grid is a Box of shape (height, width), the same with an axis of channels, or a stack of those. "
                f'This is {space}: try "AutoPolicy"'
            )
        check_flag("codes", self.codes)
        box = as_box(space)
        if self.codes and n_codes(box) > MAX_CODES:
            raise ValueError(f"codes=True needs bounds that span at most {MAX_CODES:,} codes, not {space}")
        codes = has_codes(box) if self.codes is None else bool(self.codes)
        reading = replace(self, channel_axis=self._axis(box), codes=codes)
        patch_size, stride = self._patches(reading.board(box)[:2])
        return replace(reading, patch_size=patch_size, stride=stride)

    def _axis(self, box: spaces.Box) -> int | None:
        stated = self.channel_axis
        if len(box.shape) == 2:
            if stated is not None:
                raise ValueError(f"A grid of shape {box.shape} has no axis of channels: leave out channel_axis")
            return None
        guess = guess_channel_axis(box)
        if stated is None:
            return guess
        if isinstance(stated, bool) or not isinstance(stated, Integral) or not -3 <= stated < 3:
            raise ValueError(f"channel_axis must be 0, 1, 2 or -1, counting the last three axes, not {stated!r}")
        # The user counts the environment's axes, and SB3 may since have moved the last of them to the front.
        if not (may_be_transposed(box) and (stated + 1) % 3 == guess):
            return int(stated) % 3
        if len(set(box.shape)) == 3:
            warnings.warn(
                f"SB3 puts the last axis of an image first, so channel_axis={stated} is taken to mean axis {guess} of "
                f"{box.shape}. If the environment itself has this shape, give its Box a high below 255.",
                stacklevel=2,
            )
        return guess

    def _patches(self, sides: tuple[int, ...]) -> tuple[int, int]:
        """By default, single cells on a small board, and overlapping patches on a larger one."""
        for name in ("patch_size", "stride"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        stride = self.stride or self.patch_size
        stride = stride or next(step for step in count(1) if prod(ceil(side / step) for side in sides) <= _GRID_TOKENS)
        overlap = 0 if stride == 1 else 2 if (max(sides) - 2) % stride == 0 else 1  # 2 where that needs no padding
        patch_size = self.patch_size or stride + overlap
        if stride > patch_size:
            raise ValueError(f"stride={stride} would skip cells between patches of patch_size={patch_size}: lower it")
        return patch_size, stride

    def board(self, space: spaces.Space) -> tuple[int, int, int]:
        """Height, width and channels. The boards of a stack count as further channels."""
        shape = as_box(space).shape
        height, width = (side for axis, side in enumerate(shape[-3:]) if axis != self.channel_axis)
        return height, width, prod(shape) // (height * width)

    def describe(self, space: spaces.Space) -> str:
        height, width, channels = self.board(space)
        axis = "" if self.channel_axis is None else f" on axis {self.channel_axis} of {space.shape}"
        content = ("codes or counts" if self.standardise else "category codes") if self.codes else "numbers"
        return f"a {height}x{width} grid with {channels} channel{'s' * (channels > 1)} of {content}{axis}"


READINGS = {reading.kind: reading for reading in (ImageReading, GridReading, RowReading, VectorReading)}


def setting_names(kind: str) -> list[str]:
    return [field.name for field in fields(READINGS[kind])]


def read(space: spaces.Space, settings: Mapping[str, Any]) -> Reading:
    """:param settings: any of ``kind`` and that kind's own settings"""
    kind = settings.get("kind") or kind_of(space)
    check_choice("kind", kind, READINGS)
    known = ["kind", *setting_names(kind)]
    if unknown := sorted(set(settings) - set(known)):
        raise ValueError(f"The kind {kind!r} has no setting {', '.join(unknown)}. It takes: {', '.join(known)}")
    check_flag("standardise", settings.get("standardise"))
    return READINGS[kind](**{name: value for name, value in settings.items() if name != "kind"}).settled(space)


def read_keys(space: spaces.Space, keys: Mapping[str, Mapping[str, Any]]) -> dict[str, Reading]:
    """The reading of each key that a network can take."""
    if not isinstance(space, spaces.Dict):
        raise ValueError(f'DictDTQNExtractor takes a Dict space, not {space}: try "AutoPolicy"')
    if not isinstance(keys, Mapping) or not all(isinstance(settings, Mapping) for settings in keys.values()):
        raise ValueError(f'keys must give settings by key, such as {{"cars": {{"kind": "rows"}}}}, not {keys!r}')
    if unknown := [key for key in keys if key not in space.spaces]:
        raise ValueError(f"keys names {unknown}, but the observation's keys are {list(space)}")
    readings = {}
    for key, part in space.items():
        if not is_numeric(part):
            warnings.warn(f"The key {key!r} is left out, as a network can't read {part}", stacklevel=2)
            continue
        try:
            readings[key] = read(part, keys.get(key, {}))
        except ValueError as error:
            raise ValueError(f"For the key {key!r}: {error}") from error
    if not readings:
        raise ValueError(f"No key of {space} holds numbers: encode one with a wrapper")
    return readings
