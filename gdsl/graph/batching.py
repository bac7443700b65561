"""Many graphs as one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.graph import Graph
from gdsl.graph.validation import checked_count


class Batch:
    """The disjoint union of graphs. `graph_ids` says which one each vertex came from."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self._graphs = list(graphs)
        for position, graph in enumerate(self._graphs):
            if not isinstance(graph, Graph):
                raise DataTypeError(
                    f"`graphs[{position}]` is a {type(graph).__name__}, not a Graph."
                )
            if graph._bipartite:
                raise DataError(f"`graphs[{position}]` is bipartite, and cannot be batched.")
        sizes = np.array([graph.num_nodes for graph in self._graphs], dtype=np.int64)
        total = checked_count("the batch's vertex count", sizes.sum())
        self._starts = np.cumsum(sizes) - sizes
        shifts = np.repeat(self._starts, [graph.num_edges for graph in self._graphs])
        src, dst = (
            np.concatenate([shifts[:0], *(graph._ids[end] for graph in self._graphs)]) + shifts
            for end in ("src", "dst")
        )
        self.graph = Graph(src, dst, total)
        self.num_graphs = len(sizes)
        self.graph_ids = np.repeat(np.arange(self.num_graphs), sizes)
        self.graph_ids.flags.writeable = False
        # An edge from each vertex to its graph, so that a readout is an ordinary layer.
        self._membership = Graph(np.arange(total), self.graph_ids, (total, self.num_graphs))

    def unbatch(self, rows: Any = None) -> list[Any]:
        """The graphs, or an array with a row for each vertex split among them."""
        if rows is None:
            return list(self._graphs)
        if len(rows) != self.graph.num_nodes:
            raise DataError(f"`rows` has {len(rows)} rows for {self.graph.num_nodes} vertices.")
        return [rows[at : at + graph.num_nodes] for at, graph in zip(self._starts, self._graphs)]


def batch(graphs: Iterable[Graph]) -> Batch:
    """Join graphs into one. Concatenate their vertex and edge arrays in the same order."""
    return Batch(graphs)
