"""The tokenizers for tables and vectors."""

from math import inf
from typing import Annotated, Any

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from torch import nn

from sb3_dtqn.nets.limits import check_weights, dense_weights
from sb3_dtqn.nets.scaling import NumberOptions, Standardised, needs_standardising
from sb3_dtqn.nets.tokens import Tokenizer, Tokens, check_batch
from sb3_dtqn.spaces import as_box, has_axes, is_numeric, is_sb3_image
from sb3_dtqn.typed import Flag


def row_embedding(chosen: np.ndarray, width: int) -> Standardised:
    check_weights(f"width={width} on {len(chosen):,} numbers", dense_weights([len(chosen), 2 * width, width]))
    return Standardised(
        nn.Sequential(nn.Linear(len(chosen), 2 * width), nn.ReLU(), nn.Linear(2 * width, width)), chosen
    )


class RowTokenizer(Tokenizer):
    """A token for each row. All rows share the weights, and the statistics of each column."""

    class Options(NumberOptions):
        ordered: Flag = True
        """Whether the network knows which row is which. With False the rows are a set, whose order changes nothing."""
        padding: Annotated[float, Field(ge=-inf), "a number"] | None = 0.0
        """A row that holds only this number is ignored. None makes every row count."""

    def __init__(self, space: spaces.Space, width: int, options: Options) -> None:
        super().__init__()
        self.cut, space = self.describe(space, options), as_box(space)
        self.shape, self.layout, self.padding = space.shape, space.shape[:1], options.padding
        self.ordered, self.readout = options.ordered, "flatten" if options.ordered else "attention"
        self.embed = row_embedding(needs_standardising(space, options.standardise).max(axis=0), width)

    def forward(self, rows: th.Tensor) -> Tokens:
        check_batch(rows, self.shape)
        if self.padding is None:
            return Tokens(self.embed(rows.float()))
        present = (rows != self.padding).any(dim=-1)
        return Tokens(self.embed(th.where(present[..., None], rows.float(), 0), present), present)

    fits = staticmethod(has_axes)

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not (isinstance(space, spaces.Box | spaces.MultiBinary) and len(space.shape) == 2):
            raise ValueError(f'A table is a Box of shape (rows, features), not {space}: try "AutoPolicy"')
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        rows, features = as_box(space).shape
        return f"{rows} {'ordered' if options.ordered else 'unordered'} rows of {features}"


def vector_inputs(space: spaces.Space, always: bool) -> np.ndarray:
    """For each number that SB3 makes of the space, whether to standardise it. Discrete values arrive one-hot."""
    if isinstance(space, spaces.Box) and not is_sb3_image(space):
        return needs_standardising(space, always).ravel()
    return np.zeros(spaces.flatdim(space), bool)


class VectorTokenizer(Tokenizer):
    """All its numbers, with discrete values one-hot, make one token."""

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
