"""Attention for lists and graphs, which knows how far apart two tokens are and how they are linked."""

from typing import NamedTuple

import torch as th
from torch import nn

from sb3_dtqn.nets.readouts import hiding
from sb3_dtqn.nets.tokens import SPREAD

# The initial widths of the Gaussian windows, in standard deviations of the places. The heads cycle through these, and
# then learn their own.
_WINDOWS = (6.0, 0.4, 2.0, 0.8)
_LINK_BIASES = (4.0, 0.0, 4.0, 0.0)  # every other head starts out attending to a node's neighbours
_PACE = 4  # windows and link biases learn this many times as fast as an ordinary weight
_KEY_SIZE, _VALUE_SIZE = 8, 16
_ITSELF = -1e4  # a token's logit for itself: it attends to itself only if it is alone, and never to padding


class Pairs(NamedTuple):
    """What attention knows of the tokens, besides their vectors."""

    present: th.Tensor  # (batch, tokens)
    places: th.Tensor  # (batch, tokens, axes)
    links: th.Tensor | None  # (batch, from, to, channels)


class PairAttention(nn.Module):
    """Each head weighs the other tokens by their content, and by their distance and links to the attending token.

    A head learns how much each axis counts towards distance, so the user needn't say which features are a position. A
    softmax can't count, so the values of a node's neighbours are also summed. All heads share one key and one value.
    """

    def __init__(self, width: int, heads: int, axes: int, channels: int) -> None:
        super().__init__()
        self.heads, self.axes, self.channels = heads, axes, channels
        self.sizes = [heads * _KEY_SIZE, _KEY_SIZE, _VALUE_SIZE]
        self.project = nn.Linear(width, sum(self.sizes))
        self.out = nn.Linear(heads * (_VALUE_SIZE + axes + 2), width)
        turns = th.arange(heads) % len(_WINDOWS)
        self.log_windows = nn.Parameter(th.tensor(_WINDOWS)[turns, None].repeat(1, axes).log() / _PACE)
        self.log_units = nn.Parameter(th.zeros(heads, axes))  # per-axis scale of the distance that each head reports
        if channels:
            self.link_biases = nn.Parameter(th.zeros(channels, heads))
            self.link_biases.data[0] = th.tensor(_LINK_BIASES)[turns] / _PACE
            self.from_links = nn.Linear(channels * (_VALUE_SIZE + heads), width, bias=False)

    def attend(self, x: th.Tensor, pairs: Pairs) -> tuple[th.Tensor, th.Tensor]:
        """The weights (batch, tokens, attending * heads), and the values (batch, tokens, size) that they weigh.

        The softmax runs over axis 1, since a CPU is slow over a last axis as short as a list. As in
        ``RelativeAttention``, the Gaussian window is computed as two more columns of the dot product for each axis.
        """
        queries, keys, values = self.project(x).split(self.sizes, dim=-1)
        places, sharpness = pairs.places / SPREAD, (-2 * _PACE * self.log_windows).exp()
        pulls = places[:, :, None] * sharpness  # (batch, attending, heads, axes)
        queries = queries.unflatten(-1, (self.heads, -1)) * _KEY_SIZE**-0.5
        queries = th.cat([queries, pulls, (-0.5 * sharpness).expand_as(pulls), th.ones_like(queries[..., :1])], dim=-1)
        keys = th.cat([keys, places, places * places, hiding(pairs.present, x.dtype)[..., None]], dim=-1)
        order = th.arange(x.shape[1], device=x.device)
        bias = (_ITSELF * (order[:, None] == order))[..., None].expand(-1, -1, self.heads)
        if pairs.links is not None:
            bias = bias + pairs.links @ (_PACE * self.link_biases)
        return th.baddbmm(bias.flatten(-2), keys, queries.flatten(1, 2).mT).softmax(dim=1), values

    def forward(self, x: th.Tensor, pairs: Pairs) -> th.Tensor:
        """(batch, tokens, width) -> the same shape"""
        with th.autocast(x.device.type, enabled=False):  # the window's large terms cancel, which needs float32
            weights, values = self.attend(x.float(), pairs)
            places = pairs.places / SPREAD
            mixed = weights.mT.bmm(th.cat([values, places], dim=-1)).unflatten(1, (-1, self.heads))
            gathered, looked_at = mixed.split([_VALUE_SIZE, self.axes], dim=-1)
            offsets = looked_at - places[:, :, None]
            squares = (offsets * (_PACE * self.log_units).exp()).square().sum(dim=-1, keepdim=True)
            seen = th.cat([gathered, offsets, (squares + 1e-3).sqrt(), (1 + 4 * squares).reciprocal()], dim=-1)
            result = self.out(seen.flatten(2))
            if pairs.links is not None:
                result = result + self.from_links(self._along_links(pairs.links, weights, values))
        return result

    def _along_links(self, links: th.Tensor, weights: th.Tensor, values: th.Tensor) -> th.Tensor:
        """For each link channel: the sum of the neighbours' values, and each head's attention-weighted mean link."""
        sums = links.flatten(2).mT.bmm(values).unflatten(1, (-1, self.channels))
        weights = weights.unflatten(2, (-1, self.heads))
        followed = th.einsum("bftc,bfth->btch", links, weights)
        return th.cat([sums * (1 + sums.abs()).rsqrt(), followed], dim=-1).flatten(2)
