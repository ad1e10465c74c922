"""Tokenizers for the parts that an observation can have: a grid, a table, a vector or an image."""

from math import prod

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_dtqn.nets.frames import Frames
from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.readings import GridReading, ImageReading, Reading, RowReading, VectorReading, image_stem
from sb3_dtqn.nets.scaling import Standardised, needs_standardising
from sb3_dtqn.nets.tokenizers import PatchTokenizer, make_conv
from sb3_dtqn.spaces import as_box, is_sb3_image, n_codes

Tokens = tuple[th.Tensor, th.Tensor | None]  # (batch, tokens, width), and which aren't padding, (batch, tokens)
_CODE_WIDTH = 8


class Part(nn.Module):
    """Turns what SB3 hands an extractor into ``Tokens``."""

    layout: tuple[int, ...]  # how the tokens lie: (rows, columns), or (rows,)
    ordered = True

    @property
    def n_tokens(self) -> int:
        return prod(self.layout)


def _check_batch(values: th.Tensor, shape: tuple[int, ...]) -> None:
    if values.shape[1:] != shape:
        raise ValueError(
            f"This extractor was built for observations of shape {shape}, but got a batch of shape "
            f"{tuple(values.shape)}: put the batch first, and the other axes in that order"
        )


class _CellPatches(nn.Module):
    """(batch, height, width, channels) -> (batch, tokens, width)"""

    def __init__(self, board: tuple[int, int, int], spec: tuple[int, int, int]) -> None:
        super().__init__()
        check_weights(f"width={spec[0]} and patch_size={spec[1]}", int(spec[0]) * int(spec[1]) ** 2 * board[2])
        self.conv, shape = make_conv((board[2], *board[:2]), spec)
        self.layout = shape[1:]

    def forward(self, cells: th.Tensor) -> th.Tensor:
        return self.conv(cells.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1).flatten(1, 2)


class GridPart(Part):
    """A token for each cell, or patch of cells."""

    offsets: th.Tensor

    def __init__(self, space: spaces.Box, reading: GridReading, width: int, normalize_images: bool) -> None:
        super().__init__()
        assert reading.patch_size and reading.stride
        self.shape, self.axis, self.board = space.shape, reading.channel_axis, reading.board(space)
        self.was_divided = normalize_images and is_sb3_image(space)
        self.low, self.high, channels = float(space.low.min()), float(space.high.max()), self.board[2]
        self.codes, self.as_numbers = None, reading.standardise
        if reading.codes:
            check_weights(f"codes=True on {channels} channels", n_codes(space) * channels * _CODE_WIDTH)
            # Each channel has its own vector for each code. In this order, a code out of bounds is out of the table.
            self.codes = nn.Embedding(n_codes(space) * channels, _CODE_WIDTH)
            self.register_buffer("offsets", th.arange(channels) - round(self.low) * channels, persistent=False)
            chosen = np.zeros(channels * _CODE_WIDTH, bool)
            if reading.standardise:  # they may be counts, whose order random vectors would hide
                nn.init.zeros_(self.codes.weight)
                chosen = np.r_[chosen, np.ones(channels, bool)]
        else:
            cells = self._cells(th.from_numpy(needs_standardising(space, reading.standardise))[None])
            chosen = cells.flatten(0, 2).any(dim=0).numpy()
        patches = _CellPatches((*self.board[:2], len(chosen)), (width, reading.patch_size, reading.stride))
        self.embed, self.layout = Standardised(patches, chosen), patches.layout

    def _cells(self, grids: th.Tensor) -> th.Tensor:
        """(batch, height, width, channels)"""
        if self.axis is None:
            return grids[..., None]
        cells = grids.movedim(self.axis - 3, -1)
        return cells if len(self.shape) == 3 else cells.movedim(1, -2).flatten(-2)

    def forward(self, grids: th.Tensor) -> Tokens:
        _check_batch(grids, self.shape)
        cells = self._cells(grids * 255 if self.was_divided else grids.float())
        if self.codes is not None:
            try:
                vectors = self.codes(cells.round().long() * self.board[2] + self.offsets).flatten(-2)
            except IndexError:
                raise ValueError(
                    f"This grid's codes run from {self.low:g} to {self.high:g}, but it got {cells.min():g} to "
                    f"{cells.max():g}: widen the Box. "
                    "If the policy has normalize_images=False, give the extractor that too."
                ) from None
            cells = th.cat([vectors, cells], dim=-1) if self.as_numbers else vectors
        return self.embed(cells), None


def _row_embedding(chosen: np.ndarray, width: int) -> Standardised:
    check_weights(f"width={width} on {len(chosen):,} numbers", dense_weights([len(chosen), 2 * width, width]))
    return Standardised(
        nn.Sequential(nn.Linear(len(chosen), 2 * width), nn.ReLU(), nn.Linear(2 * width, width)), chosen
    )


class RowPart(Part):
    """A token for each row. All rows share the weights, and the statistics of each column."""

    def __init__(self, space: spaces.Box, reading: RowReading, width: int) -> None:
        super().__init__()
        self.shape, self.layout = space.shape, space.shape[:1]
        self.ordered, self.padding = bool(reading.ordered), reading.padding
        self.embed = _row_embedding(needs_standardising(space, reading.standardise).max(axis=0), width)

    def forward(self, rows: th.Tensor) -> Tokens:
        _check_batch(rows, self.shape)
        if self.padding is None:
            return self.embed(rows.float()), None
        valid = (rows != self.padding).any(dim=-1)
        return self.embed(th.where(valid[..., None], rows.float(), 0), valid), valid


def vector_inputs(space: spaces.Space, always: bool) -> np.ndarray:
    """For each number that SB3 makes of the space, whether to standardise it. Discrete values arrive one-hot."""
    if isinstance(space, spaces.Box) and not is_sb3_image(space):
        return needs_standardising(space, always).ravel()
    return np.zeros(spaces.flatdim(space), bool)


class VectorPart(Part):
    """One token."""

    layout = (1,)

    def __init__(self, space: spaces.Space, reading: VectorReading, width: int) -> None:
        super().__init__()
        self.embed = _row_embedding(vector_inputs(space, reading.standardise), width)

    def forward(self, vectors: th.Tensor) -> Tokens:
        return self.embed(vectors.reshape(vectors.shape[0], 1, -1).float()), None


class ImagePart(Part):
    """Up to 25 tokens, made as the small conv transformer makes them."""

    def __init__(self, space: spaces.Box, width: int, normalize_images: bool) -> None:
        super().__init__()
        self.frames = Frames(space)
        self.frames.scale |= is_sb3_image(space) and not normalize_images
        self.patches = PatchTokenizer(self.frames.shape, (width, 3, 3), image_stem(space), False, 1.0, pad=True)
        self.layout = self.patches.layout

    def forward(self, images: th.Tensor) -> Tokens:
        return self.patches(self.frames(images)), None


def make_part(space: spaces.Space, reading: Reading, width: int, normalize_images: bool) -> Part:
    """:param normalize_images: the policy's setting: whether SB3 divides what it takes for an image by 255"""
    if isinstance(reading, GridReading):
        return GridPart(as_box(space), reading, width, normalize_images)
    if isinstance(reading, RowReading):
        return RowPart(as_box(space), reading, width)
    if isinstance(reading, ImageReading):
        return ImagePart(as_box(space), width, normalize_images)
    assert isinstance(reading, VectorReading)
    return VectorPart(space, reading, width)
