"""The tokenizer interface. Patches, cells, rows, sprites and past steps all reach the transformer through it."""

from math import prod
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from pydantic import Field
from torch import nn

from sb3_dtqn.typed import Flag, Settings

SPREAD = 50.0  # places are scaled so that their standard deviation is about this


class Tokens(NamedTuple):
    """What a tokenizer makes of a batch of observations."""

    values: th.Tensor  # (batch, tokens, width)
    present: th.Tensor | None = None  # (batch, tokens), false for padding
    places: th.Tensor | None = None  # (batch, tokens, axes), in a unit in which the whole scene spans about 200
    summary: th.Tensor | None = None  # (batch, numbers), which bypass attention and go to the dense layers
    links: th.Tensor | None = None  # (batch, from, to, channels), zero between tokens that aren't linked


class PartOptions(Settings):
    normalize_images: Annotated[Flag, Field(exclude=True)] = True
    """Set it to False if the policy has `normalize_images=False`, which SB3 doesn't pass on."""


class Tokenizer(nn.Module):
    """Turns the observations that SB3 gives an extractor into ``Tokens``. It is built from (space, width, options)."""

    Options: ClassVar[type[Settings]] = PartOptions  # its own settings, which its extractor takes as overrides
    cut = "each observation"  # describes, for error messages, what its tokens are cut from and how
    layout: tuple[int, ...]  # the arrangement of its tokens, such as (rows, columns). A list may give fewer tokens.
    ordered = True  # whether each token has its own learned position, or all share one
    learns_positions = True  # whether it needs learned position embeddings at all
    readout = "flatten"  # its default read-out
    n_axes = 0  # the number of axes of its places
    n_summary = 0
    n_links = 0  # the number of channels of its links
    varies = False  # whether the number of tokens varies
    learns_places = False  # whether attention must learn which of its axes are a position

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        """Whether to read the space as this kind when the user names no kind. Saved models rely on the answer."""
        return False

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        """Checks the options against the space, and returns them with every guess filled in."""
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        return str(space)

    def cut_padding(self, observations: np.ndarray, step: int) -> np.ndarray:
        """Drops the rows that are padding throughout a batch on the host, keeping a multiple of ``step`` rows."""
        return observations

    def count_tokens(self, observations: np.ndarray) -> int:
        """The most tokens that any observation gives, for a batch on the host whose padding has been cut."""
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
    """How many leading rows cover all that is ``present`` (batch, rows), rounded up to a multiple of ``step``."""
    longest = int(np.flatnonzero(present.any(axis=0)).max(initial=0)) + 1
    return min(-(-longest // step) * step, present.shape[1])
