"""The tokenizers for graphs. Each node is a token, and the edges reach attention as links."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_dtqn.graph_space import GraphSpace
from sb3_dtqn.nets.grids import GridTokenizer
from sb3_dtqn.nets.rows import MOST_AXES, LearnedPlaces, row_embedding
from sb3_dtqn.nets.scaling import NumberOptions, Standardised
from sb3_dtqn.nets.tokens import Tokenizer, Tokens, check_batch, rows_in_use
from sb3_dtqn.sb3.torch import has_free_shapes
from sb3_dtqn.spaces import ListSpace, as_box

_EDGE_CHANNELS = 4  # an edge's features are projected to at most this many channels
_PICTURE_FEATURES = 64
MOST_PICTURED = 64  # a square table with up to this many rows is also read as a board


class _Nodes(Tokenizer):
    """The base of the graph tokenizers. A node's token is made of its features and the sum of its links."""

    ordered, readout, n_summary = False, "set", 1
    learns_places = True

    def build(self, n_numbers: int, edge_channels: int, width: int) -> None:
        self.n_links, self.n_axes = 2 * edge_channels, min(n_numbers, MOST_AXES)
        self.embed = row_embedding(np.ones(n_numbers + self.n_links, bool), width)
        self.places = LearnedPlaces(n_numbers, self.n_axes)

    def tokens(self, nodes: th.Tensor, present: th.Tensor, edges: th.Tensor) -> Tokens:
        """:param edges: (batch, from, to, channels)"""
        # The first half ignores direction, and the second is zero where each edge is listed both ways.
        links = th.cat([edges + edges.transpose(1, 2), edges - edges.transpose(1, 2)], dim=-1)
        numbers = th.cat([nodes, links.sum(dim=1)], dim=-1)
        places = self.places(self.embed.standardise(numbers)[..., : nodes.shape[-1]])
        count = present.sum(dim=1, keepdim=True)
        return Tokens(self.embed(numbers, present), present, places, count / (count + 8.0), links)


class GraphTokenizer(_Nodes):
    """Tokenizes Gymnasium's ``Graph``. It doesn't depend on how nodes are numbered, or on the order of the edges."""

    Options, varies = NumberOptions, True

    def __init__(self, space: spaces.Space, width: int, options: NumberOptions) -> None:
        super().__init__()
        assert isinstance(space, GraphSpace)
        self.cut, self.layout, self.columns = self.describe(space, options), (space.max_nodes,), space.columns
        node_numbers, edge_numbers = space.columns[:2]
        channels = min(edge_numbers, _EDGE_CHANNELS)
        self.embed_edges = None
        if edge_numbers:
            layer = nn.Linear(edge_numbers, channels, bias=False)
            nn.init.orthogonal_(layer.weight, gain=0.5)
            self.embed_edges = Standardised(layer, np.ones(edge_numbers, bool))
        self.build(node_numbers, 1 + channels, width)

    def forward(self, rows: th.Tensor) -> Tokens:
        check_batch(rows, (rows.shape[1], sum(self.columns)))
        nodes, numbers, ends, is_edge, is_row = rows.float().split(self.columns, dim=-1)
        present = (is_row > is_edge)[..., 0]
        longest = max(int(present.sum(dim=1).max()), 1) if has_free_shapes(rows) else self.n_tokens
        # A traced graph can't raise when there are too many nodes, so it gives NaN rather than silently dropping some.
        is_too_large = present.sum(dim=1)[:, None, None] > self.n_tokens
        nodes, present = th.where(is_too_large, th.nan, nodes[:, :longest]), present[:, :longest]

        channels = is_edge  # (batch, rows, channels), zero in rows that aren't edges
        if self.embed_edges is not None:
            channels = th.cat([is_edge, is_edge * self.embed_edges(numbers, is_edge[..., 0] > 0)], dim=-1)
        n = nodes.shape[1]
        pairs = (ends[..., :1].long() * n + ends[..., 1:].long()).expand_as(channels)
        edges = channels.new_zeros(rows.shape[0], n * n, channels.shape[-1]).scatter_add(1, pairs, channels)
        return self.tokens(nodes, present, edges.unflatten(1, (n, n)))

    def cut_padding(self, observations: np.ndarray, step: int) -> np.ndarray:
        return np.ascontiguousarray(observations[:, : rows_in_use(observations[..., -1] > 0, step)])

    def count_tokens(self, observations: np.ndarray) -> int:
        return int((observations[..., -1] > observations[..., -2]).sum(axis=1).max())

    @staticmethod
    def fits(space: spaces.Space) -> bool:
        return isinstance(space, GraphSpace)

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        if not isinstance(space, GraphSpace):
            raise ValueError(f'The kind "graph" is for a Graph space, not {space}: try "AutoPolicy"')
        return options

    @classmethod
    def describe(cls, space: Any, options: Any) -> str:
        return f"a graph of up to {space.max_nodes} nodes"


class MatrixTokenizer(_Nodes):
    """Tokenizes a square table of zeros and ones, which may be a graph's adjacency matrix, a board, or just rows.

    The table is read in all three ways at once. The weights of the board and row readings start at zero, so those count
    only as far as they prove useful.
    """

    class Options(NumberOptions):
        nodes: Sequence[str] = ()
        """In a Dict, the keys that have a number, or a row of numbers, for each node of the matrix."""

    def __init__(self, space: spaces.Space, width: int, options: Options, node_numbers: int = 0) -> None:
        super().__init__()
        self.cut, self.shape = self.describe(space, options), as_box(space).shape
        self.layout, self.node_keys = self.shape[:1], list(options.nodes)
        self.build(node_numbers + 1, 1, width)
        self.lines = nn.Parameter(th.zeros(2 * self.n_tokens, width))  # embeds the node's row and column
        self.board = None
        if self.n_tokens <= MOST_PICTURED:
            self.board = GridTokenizer(space, width, GridTokenizer.settle(space, GridTokenizer.Options()))
            self.picture = nn.Parameter(th.zeros(self.board.n_tokens * width, _PICTURE_FEATURES))
            self.n_summary = 1 + _PICTURE_FEATURES

    def forward(self, matrix: th.Tensor, *node_parts: th.Tensor) -> Tokens:
        check_batch(matrix, self.shape)
        matrix = matrix.float()
        parts = [matrix.diagonal(dim1=1, dim2=2), *node_parts]
        nodes = th.cat([part.float().reshape(matrix.shape[0], self.n_tokens, -1) for part in parts[::-1]], dim=-1)
        tokens = self.tokens(nodes, th.ones_like(matrix[..., 0], dtype=th.bool), matrix[..., None])
        tokens = tokens._replace(values=tokens.values + th.cat([matrix, matrix.mT], dim=-1) @ self.lines)
        if self.board is None:
            return tokens
        picture = F.tanh(self.board(matrix).values.flatten(1) @ self.picture * self.board.n_tokens**-0.5)
        assert tokens.summary is not None
        return tokens._replace(summary=th.cat([tokens.summary, picture], dim=-1))

    @classmethod
    def settle(cls, space: spaces.Space, options: Any) -> Any:
        shape = space.shape or ()
        if isinstance(space, ListSpace) or len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f'A matrix is a Box of shape (nodes, nodes), not {space}: try "AutoPolicy"')
        return options

    @classmethod
    def describe(cls, space: spaces.Space, options: Any) -> str:
        return f"the links among {as_box(space).shape[0]} nodes, or a board"


def describes_nodes(space: spaces.Space, n_nodes: int) -> bool:
    """Whether the space has a number, a category or a row of numbers for each node."""
    if isinstance(space, spaces.MultiDiscrete):
        return space.shape == (n_nodes,) and len(set(space.nvec.tolist())) == 1
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary) and not isinstance(space, ListSpace)
    return is_array and as_box(space).shape[:1] == (n_nodes,) and len(as_box(space).shape) <= 2
