"""What a tokenizer is. Patches, cells, rows, sprites and past steps reach the transformer in no other way."""

from math import prod
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from torch import nn

from sb3_dtqn.typed import Flag, Settings

SPREAD = 50.0  # a standard deviation of positions, in the unit of places


class Tokens(NamedTuple):
    """What a tokenizer makes of a batch of observations."""

    values: th.Tensor  # (batch, tokens, width)
    present: th.Tensor | None = None  # (batch, tokens), false for padding
    places: th.Tensor | None = None  # (batch, tokens, axes), in a unit in which the whole scene spans about 200
    summary: th.Tensor | None = None  # (batch, numbers), which go past attention to the dense layers
    links: th.Tensor | None = None  # (batch, from, to, channels), zero between tokens that aren't linked


class PartOptions(Settings):
    normalize_images: Annotated[Flag, Field(exclude=True)] = True
    """Set it to False if the policy has `normalize_images=False`, which SB3 doesn't pass on."""


class Tokenizer(nn.Module):
    """Built from ``(space, width, options)``, it turns what SB3 hands an extractor into ``Tokens``."""

    Options: ClassVar[type[Settings]] = PartOptions  # its own settings, which its extractor takes as overrides
    cut = "each observation"  # what its tokens are cut from, and how, for errors
    layout: tuple[int, ...]  # how its tokens lie, such as (rows, columns). A list may give fewer.
    ordered = True  # whether each token has its own learned position, or all share one
    learns_positions = True  # whether it needs any
    readout = "flatten"  # unless the user names another
    n_axes = 0  # of its places
    n_summary = 0
    n_links = 0  # their channels
    varies = False  # whether the number of tokens does
    learns_places = False  # whether it leaves to attention which of its axes are a position

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        """Whether to read the space as this kind when nobody has said. Saved models rely on the answer."""
        return False

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        """The options, checked against the space and with nothing left to guess."""
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        return str(space)

    def cut_padding(self, observations: np.ndarray, step: int) -> np.ndarray:
        """A batch on the host, without the rows that are padding in all of it. It keeps a multiple of ``step`` rows."""
        return observations

    def count_tokens(self, observations: np.ndarray) -> int:
        """The most that any observation of a batch on the host gives, once its padding is cut."""
        return observations.shape[1] if self.varies else self.n_tokens

    @property
    def n_tokens(self) -> int:
        return prod(self.layout)


def check_batch(values: th.Tensor, shape: tuple[int, ...]) -> None:
    if values.shape[1:] != shape:
        raise ValueError(
            f"This extractor was built for observations of shape {shape}, but got a batch of shape "
            f"{tuple(values.shape)}: put the batch first, and the other axes in that order"
        )


def rows_in_use(present: np.ndarray, step: int) -> int:
    """How many of the first rows hold all that is present (batch, rows), rounded up to a multiple of ``step``."""
    longest = int(np.flatnonzero(present.any(axis=0)).max(initial=0)) + 1
    return min(-(-longest // step) * step, present.shape[1])
