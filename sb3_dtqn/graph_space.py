"""A graph in a form that SB3 can vectorise and store."""

from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_dtqn.spaces import MAX_TOKENS, ListSpace


class GraphSpace(ListSpace):
    """A ``Graph`` as a table of fixed size, with a row for each node, then one for each edge, and then zeros.

    The columns are the node's features, the edge's features, the indices of the edge's two nodes, a flag that is 1 for
    an edge, and a flag that is 1 for any row that isn't padding.
    """

    def __init__(self, graph: spaces.Graph, max_nodes: int, max_edges: int) -> None:
        self.graph, self.max_nodes, self.max_edges = graph, max_nodes, max_edges
        edge_numbers = 0 if graph.edge_space is None else spaces.flatdim(graph.edge_space)
        self.columns = [spaces.flatdim(graph.node_space), edge_numbers, 2, 1, 1]
        spaces.Box.__init__(self, -np.inf, np.inf, (max_nodes + max_edges, sum(self.columns)), np.float32)

    def pad(self, items: Any) -> np.ndarray:
        """The table of one graph, or the tables of a batch of graphs. Tables are returned as they are."""
        if isinstance(items, np.ndarray) and items.shape[-2:] == self.shape:
            return items
        if isinstance(items, spaces.GraphInstance):
            return self._table(items)
        if not isinstance(items, list | tuple) or not all(isinstance(each, spaces.GraphInstance) for each in items):
            raise ValueError(f"A graph must be a gymnasium.spaces.GraphInstance, as its space says, not {items!r}")
        return np.stack([self._table(each) for each in items])

    def _table(self, graph: Any) -> np.ndarray:
        nodes = _graph_rows(self.graph.node_space, graph.nodes, "nodes")
        ends = np.asarray(() if graph.edge_links is None else graph.edge_links)
        if ends.size and (ends.shape[1:] != (2,) or (ends % 1).any() or ends.min() < 0 or ends.max() >= len(nodes)):
            raise ValueError(
                f"edge_links must have a row for each edge, with the numbers of two of the {len(nodes)} nodes, "
                f"counted from 0. It is {ends!r}"
            )
        ends = ends.reshape(-1, 2)
        for what, count, most in (("nodes", len(nodes), self.max_nodes), ("edges", len(ends), self.max_edges)):
            if count > most:
                raise ValueError(
                    f"This graph has {count:,} {what}, and the limit is {most:,}. To raise it, wrap the environment in "
                    f"sb3_dtqn.PadLists(env, max_length=..., max_edges=...), which takes up to {MAX_TOKENS:,} nodes"
                )
        table = np.zeros(self.shape, np.float32)
        table[: len(nodes), : self.columns[0]], table[: len(nodes), -1] = nodes, 1
        edges = table[len(nodes) : len(nodes) + len(ends)]
        edges[:, -4:-2], edges[:, -2:] = ends, 1
        if self.graph.edge_space is not None:
            numbers = _graph_rows(self.graph.edge_space, graph.edges, "edges")
            if len(numbers) != len(ends):
                raise ValueError(f"This graph has {len(ends)} edge_links and {len(numbers)} edges: give one for each")
            edges[:, self.columns[0] : -4] = numbers
        return table


def _graph_rows(space: Any, values: Any, name: str) -> np.ndarray:
    """The features of a graph's nodes or edges as an array (rows, features), with discrete values one-hot."""
    array = np.asarray(() if values is None else values)
    is_category = isinstance(space, spaces.Discrete)
    fits = array.dtype.kind in "biuf" and array.ndim > 0 and array.size == len(array) * prod(space.shape)
    if fits and is_category:
        array = array.reshape(-1, 1) == space.start + np.arange(space.n)
        fits = array.any(axis=1).all()
    if not fits:
        raise ValueError(f"A graph's {name} must be an array with one value of {space} for each, not {values!r}")
    return array.reshape(len(array), spaces.flatdim(space))
