"""The tokenizers for tables and vectors."""

from collections.abc import Sequence
from math import inf
from typing import Annotated, Any

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from torch import nn

from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.scaling import NumberOptions, Standardised, needs_standardising
from sb3_dtqn.nets.tokens import SPREAD, Tokenizer, Tokens, check_batch, rows_in_use
from sb3_dtqn.sb3.torch import has_free_shapes
from sb3_dtqn.spaces import ListSpace, as_box, has_axes, is_numeric, is_sb3_image
from sb3_dtqn.typed import Flag, Natural

_ORDER_SCALES = (0.5, 2.0, 8.0, 32.0)  # rows; an item's distance from each end of the list is encoded at these scales
_FARTHEST = 2_000.0  # places are clamped to this size
_MIXING_PACE = 0.25  # slows the learning of the mixing, whose noise would distort distances that start out right
MOST_AXES = 8


def row_embedding(chosen: np.ndarray, width: int) -> Standardised:
    check_weights(f"width={width} on {len(chosen):,} numbers", dense_weights([len(chosen), 2 * width, width]))
    return Standardised(
        nn.Sequential(nn.Linear(len(chosen), 2 * width), nn.ReLU(), nn.Linear(2 * width, width)), chosen
    )


class LearnedPlaces(nn.Module):
    """A learned linear map from a row's columns to the axes of its place.

    It starts by taking the first columns as the axes. It can learn to mix them, since two lists may have their columns
    in different orders.
    """

    def __init__(self, columns: int, axes: int) -> None:
        super().__init__()
        self.mixing = nn.Parameter(th.eye(columns, axes) / _MIXING_PACE)

    def forward(self, standardised: th.Tensor) -> th.Tensor:
        """(..., columns) -> (..., axes)"""
        with th.autocast(standardised.device.type, enabled=False):
            return (standardised @ self.mixing * (_MIXING_PACE * SPREAD)).clamp(-_FARTHEST, _FARTHEST)


class RowTokenizer(Tokenizer):
    """A token for each row of a table, or item of a list. All rows share the weights and each column's statistics."""

    class Options(NumberOptions):
        ordered: Flag = True
        """Whether the network knows which row is which. With False the rows are a set, whose order changes nothing."""
        padding: Annotated[float, Field(ge=-inf), "a number"] | None = 0.0
        """A row of a table that holds only this number is ignored. None makes every row count."""
        position: Annotated[Sequence[Natural], Field(max_length=3), "up to three column numbers"] = ()
        """The columns that say where a thing is. Attention then knows where each is relative to the others."""
        learn_position: Flag = False
        """Without `position`, attention learns which columns are a position."""
        as_list: Flag = False
        """Whether a table is read as a `Sequence` is: the rows are pooled, and each row knows only roughly where in the
    table it stands."""

    decays: th.Tensor
    position: th.Tensor

    def __init__(self, space: spaces.Space, width: int, options: Options) -> None:
        super().__init__()
        self.cut, self.flagged, space = self.describe(space, options), isinstance(space, ListSpace), as_box(space)
        self.shape, self.layout, self.padding = space.shape, space.shape[:1], options.padding
        self.as_list, self.n_axes, self.varies = options.as_list, len(options.position), self.flagged
        self.learns_places = options.learn_position and not options.position
        if self.learns_places:
            self.n_axes = min(self.shape[1] - self.flagged, MOST_AXES)
            self.places = LearnedPlaces(self.shape[1] - self.flagged, self.n_axes)
        self.register_buffer("position", th.tensor(options.position, dtype=th.long), persistent=False)
        self.ordered, self.n_summary = options.ordered and not self.as_list, int(self.as_list)
        self.readout = "set" if self.as_list else "flatten" if self.ordered else "attention"
        chosen = needs_standardising(space, options.standardise).max(axis=0)[: self.shape[1] - self.flagged]
        chosen[list(options.position)] = True  # `_places` needs these columns' statistics
        self.embed, self.order = row_embedding(chosen, width), None
        # The order's weights start at zero, so that order counts only where it proves to matter.
        if self.as_list and options.ordered:
            self.order = nn.Parameter(th.zeros(2 * len(_ORDER_SCALES), width))
            self.register_buffer("decays", -1 / th.tensor(_ORDER_SCALES), persistent=False)

    def forward(self, rows: th.Tensor) -> Tokens:
        check_batch(rows, (rows.shape[1], self.shape[1]) if self.flagged else self.shape)  # a list's length may vary
        if self.flagged:
            rows, present = rows[..., :-1], rows[..., -1] > 0
        elif self.padding is not None:
            present = (rows != self.padding).any(dim=-1)
        elif self.as_list or self.n_axes:
            present = th.ones_like(rows[..., 0], dtype=th.bool)
        else:
            return Tokens(self.embed(rows.float()))
        if self.as_list and has_free_shapes(rows):
            longest = int(present.any(dim=0).nonzero().max()) + 1 if present.any() else 1
            rows, present = rows[:, :longest], present[:, :longest]
        rows = th.where(present[..., None], rows.float(), 0)
        tokens, count = self.embed(rows, present), present.sum(dim=1, keepdim=True)
        if self.order is not None:
            before = present.cumsum(dim=1) - present.long()  # (batch, rows)
            from_ends = th.stack([before, (count - 1 - before).clamp(min=0)], dim=-1)
            tokens = tokens + (from_ends[..., None] * self.decays).exp().flatten(-2) @ self.order
        summary = (count / (count + 8.0)) if self.as_list else None  # pooling would lose the count
        return Tokens(tokens, present, self._places(rows) if self.n_axes else None, summary)

    def cut_padding(self, observations: np.ndarray, step: int) -> np.ndarray:
        if not self.flagged:
            return observations
        return np.ascontiguousarray(observations[:, : rows_in_use(observations[..., -1] > 0, step)])

    def _places(self, rows: th.Tensor) -> th.Tensor:
        if self.learns_places:
            return self.places(self.embed.standardise(rows))
        # All axes share one unit, so that distances keep their proportions.
        variance = self.embed.running_var[self.position].mean()
        centred = rows[..., self.position] - self.embed.running_mean[self.position]
        return (centred * (SPREAD * th.where(variance > 0, variance, 1).rsqrt())).clamp(-_FARTHEST, _FARTHEST)

    fits = staticmethod(has_axes)

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 2):
            raise ValueError(f'A table is a Box of shape (rows, features), not {space}: try "AutoPolicy"')
        columns = space.shape[1] - isinstance(space, ListSpace)
        if any(column >= columns for column in options.position):
            raise ValueError(f"position={options.position} names a column that isn't among 0 to {columns - 1}")
        return options.but(as_list=True) if isinstance(space, ListSpace) else options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        rows, features = as_box(space).shape
        if isinstance(space, ListSpace):
            return f"a list of up to {rows} items of {features - 1}"
        return f"{rows} {'ordered' if options.ordered else 'unordered'} rows of {features}"


def vector_inputs(space: spaces.Space, always: bool) -> np.ndarray:
    """Whether to standardise each input that SB3's preprocessing gives. Discrete values arrive one-hot."""
    if isinstance(space, spaces.Box) and not is_sb3_image(space):
        return needs_standardising(space, always).ravel()
    return np.zeros(spaces.flatdim(space), bool)


class VectorTokenizer(Tokenizer):
    """Makes a single token of all the numbers, with discrete values one-hot."""

    Options, layout = NumberOptions, (1,)

    def __init__(self, space: spaces.Space, width: int, options: NumberOptions) -> None:
        super().__init__()
        self.cut, self.embed = (
            self.describe(space, options),
            row_embedding(vector_inputs(space, options.standardise), width),
        )

    def forward(self, vectors: th.Tensor) -> Tokens:
        return Tokens(self.embed(vectors.reshape(vectors.shape[0], 1, -1).float()))

    fits = staticmethod(is_numeric)

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not is_numeric(space):
            raise ValueError(f"A vector is a Box, Discrete, MultiDiscrete or MultiBinary space, not {space}")
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        return f"a vector of {spaces.flatdim(space)}"
