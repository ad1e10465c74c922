"""The tokenizer for boards and symbolic grids."""

import warnings
from itertools import count
from math import ceil, prod
from typing import Annotated, Any

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from torch import nn

from sb3_dtqn.nets.convolutions import make_conv
from sb3_dtqn.nets.limits import check_weights
from sb3_dtqn.nets.scaling import NumberOptions, Standardised, needs_standardising
from sb3_dtqn.nets.tokens import Tokenizer, Tokens, check_batch
from sb3_dtqn.spaces import (
    MAX_CODES,
    ListSpace,
    as_box,
    guess_channel_axis,
    has_axes,
    has_codes,
    is_sb3_image,
    may_be_transposed,
    n_codes,
)
from sb3_dtqn.typed import Count, Flag, Whole

_CODE_WIDTH = 8
_MOST_TOKENS = 25  # for the default patches, since an update's time grows with the number of tokens


class _CellPatches(nn.Module):
    """(batch, height, width, channels) -> (batch, tokens, width)"""

    def __init__(self, board: tuple[int, int, int], spec: tuple[int, int, int], centred: bool) -> None:
        super().__init__()
        check_weights(f"width={spec[0]} and patch_size={spec[1]}", int(spec[0]) * int(spec[1]) ** 2 * board[2])
        self.conv, shape = make_conv((board[2], *board[:2]), spec)
        self.layout = board[:2] if centred else shape[1:]
        if centred:
            self.conv.padding = (1, 1)

    def forward(self, cells: th.Tensor) -> th.Tensor:
        return self.conv(cells.permute(0, 3, 1, 2)).relu().permute(0, 2, 3, 1).flatten(1, 2)


class GridTokenizer(Tokenizer):
    """A token for each cell, or patch of cells."""

    class Options(NumberOptions):
        channel_axis: Annotated[Whole, Field(ge=-3, lt=3), "0, 1, 2 or -1"] | None = None
        """Which of the last three axes holds the channels. By default, it is chosen so that the other two axes form a
    square. Failing that, it is the shorter of the first and the last."""
        codes: Flag | None = None
        """Whether a value names a category, such as wall or key, and so gets a learned vector. By default, integers
        whose bounds span 3 to 256 values do. With `standardise`, each is also read as a number."""
        patch_size: Count | None = None
        """The side of a token's patch, in cells. By default, a board of over 25 cells gets up to 25 patches."""
        stride: Count | None = None
        """The distance between patches."""
        neighbours: Flag = False
        """Whether each cell is a token that also sees the eight around it. It takes the place of the patches."""

    offsets: th.Tensor
    checked_on_host = False  # true during an update whose codes were already checked on the host

    def __init__(self, space: spaces.Space, width: int, options: Any) -> None:
        super().__init__()
        self.cut, space = self.describe(space, options), as_box(space)
        self.shape, self.axis, self.board = space.shape, options.channel_axis, board_of(space, options.channel_axis)
        self.was_divided = options.normalize_images and is_sb3_image(space)
        self.low, self.high, channels = float(space.low.min()), float(space.high.max()), self.board[2]
        self.codes, self.as_numbers = None, options.standardise
        if options.codes:
            check_weights(f"codes=True on {channels} channels", n_codes(space) * channels * _CODE_WIDTH)
            # Each channel has its own vector for each code. Rows are ordered by code first, so that a code that is out
            # of bounds falls outside the table and raises.
            self.codes = nn.Embedding(n_codes(space) * channels, _CODE_WIDTH)
            self.register_buffer("offsets", th.arange(channels) - round(self.low) * channels, persistent=False)
            chosen = np.zeros(channels * _CODE_WIDTH, bool)
            if options.standardise:  # the codes may really be counts, whose order random vectors would hide
                nn.init.zeros_(self.codes.weight)
                chosen = np.r_[chosen, np.ones(channels, bool)]
        else:
            cells = self._cells(th.from_numpy(needs_standardising(space, options.standardise))[None])
            chosen = cells.flatten(0, 2).any(dim=0).numpy()
        patches = _CellPatches(
            (*self.board[:2], len(chosen)), (width, options.patch_size, options.stride), options.neighbours
        )
        self.embed, self.layout = Standardised(patches, chosen), patches.layout

    def _cells(self, grids: th.Tensor) -> th.Tensor:
        """(batch, height, width, channels)"""
        if self.axis is None:
            return grids[..., None]
        cells = grids.movedim(self.axis - 3, -1)
        return cells if len(self.shape) == 3 else cells.movedim(1, -2).flatten(-2)

    def forward(self, grids: th.Tensor) -> Tokens:
        check_batch(grids, self.shape)
        cells = self._cells(self._unscaled(grids))
        if self.codes is not None:
            # Only a CPU raises IndexError. A GPU hits a device-side assert, after which this process can't use it.
            if not (grids.is_cpu or self.checked_on_host or th.compiler.is_compiling() or th.jit.is_tracing()):
                self.check_codes(grids)
            try:
                vectors = self.codes(cells.round().long() * self.board[2] + self.offsets).flatten(-2)
            except IndexError:
                raise self._out_of_range(cells) from None
            cells = th.cat([vectors, cells], dim=-1) if self.as_numbers else vectors
        return Tokens(self.embed(cells))

    def check_codes(self, grids: Any) -> None:
        """Raises if a code is out of range. If the grids are on a GPU, this waits for it."""
        assert self.codes is not None
        values = self._unscaled(grids)
        rows = values.round() - round(self.low)
        if not ((rows >= 0) & (rows < self.codes.num_embeddings // self.board[2])).all():
            raise self._out_of_range(values)

    def _unscaled(self, grids: th.Tensor) -> th.Tensor:
        return grids * 255 if self.was_divided else grids.float()

    def _out_of_range(self, values: th.Tensor) -> ValueError:
        return ValueError(
            f"This grid's codes run from {self.low:g} to {self.high:g}, but it got {values.min().item():g} to "
            f"{values.max().item():g}: widen the Box. "
            "If the policy has normalize_images=False, give the extractor that too."
        )

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        if isinstance(space, ListSpace) or not has_axes(space):
            return False
        box = as_box(space)
        # A board's cells are all alike, where a table's columns have their own bounds, or none.
        alike = box.is_bounded() and box.low.min() == box.low.max() and box.high.min() == box.high.max()
        return len(box.shape) > 2 or (alike and (box.dtype.kind != "f" or box.shape[0] == box.shape[1]))

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not (isinstance(space, spaces.Box | spaces.MultiBinary) and 2 <= len(space.shape) <= 4):
            raise ValueError(
                "A grid is a Box of shape (height, width), the same with an axis of channels, or a stack of those. "
                f'This is {space}: try "AutoPolicy"'
            )
        box = as_box(space)
        if options.codes and n_codes(box) > MAX_CODES:
            raise ValueError(f"codes=True needs bounds that span at most {MAX_CODES:,} codes, not {space}")
        axis = _channel_axis(box, options.channel_axis)
        codes = has_codes(box) if options.codes is None else options.codes
        return options.but(channel_axis=axis, codes=codes, **_patches(board_of(box, axis)[:2], options))

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        height, width, channels = board_of(space, options.channel_axis)
        axis = "" if options.channel_axis is None else f" on axis {options.channel_axis} of {space.shape}"
        content = ("codes or counts" if options.standardise else "category codes") if options.codes else "numbers"
        return f"a {height}x{width} grid with {channels} channel{'s' * (channels > 1)} of {content}{axis}"


def board_of(space: spaces.Space, channel_axis: int | None) -> tuple[int, int, int]:
    """Height, width and channels. The boards of a stack count as further channels."""
    shape = as_box(space).shape
    height, width = (side for axis, side in enumerate(shape[-3:]) if axis != channel_axis)
    return height, width, prod(shape) // (height * width)


def _channel_axis(box: spaces.Box, stated: int | None) -> int | None:
    if len(box.shape) == 2:
        if stated is not None:
            raise ValueError(f"A grid of shape {box.shape} has no axis of channels: leave out channel_axis")
        return None
    guess = guess_channel_axis(box)
    if stated is None:
        return guess
    # The user counts the environment's axes, and SB3 may since have moved the last of them to the front.
    if not (may_be_transposed(box) and (stated + 1) % 3 == guess):
        return stated % 3
    if len(set(box.shape)) == 3:
        warnings.warn(
            f"SB3 puts the last axis of an image first, so channel_axis={stated} is taken to mean axis {guess} of "
            f"{box.shape}. If the environment itself has this shape, give its Box a high below 255.",
            stacklevel=2,
        )
    return guess


def _patches(sides: tuple[int, ...], options: Any) -> dict[str, int]:
    """By default, single cells on a small board, and overlapping patches on a larger one."""
    if options.neighbours:
        return dict(patch_size=3, stride=1)
    stride = options.stride or options.patch_size
    stride = stride or next(step for step in count(1) if prod(ceil(side / step) for side in sides) <= _MOST_TOKENS)
    overlap = 0 if stride == 1 else 2 if (max(sides) - 2) % stride == 0 else 1  # 2 where that needs no padding
    patch_size = options.patch_size or stride + overlap
    if stride > patch_size:
        raise ValueError(f"stride={stride} would skip cells between patches of patch_size={patch_size}: lower it")
    return dict(patch_size=patch_size, stride=stride)
