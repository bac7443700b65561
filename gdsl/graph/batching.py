"""Many graphs as one."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.graph import Graph
from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.graph.routines import run_over
from gdsl.graph.validation import checked_count, checked_ids

_TAKE = """
def take_graphs(task: Int, worker: Int, items: Int, chunk: Int, chosen: Int32s,
                vertex_start: Int64s, vertex_order: Int32s, edge_start: Int64s, edge_order: Int32s,
                local_src: Int32s, local_dst: Int32s, first_vertex: Int64s, first_edge: Int64s,
                node_ids: Int64s, graph_ids: Int64s, edge_ids: Int64s, src: Int32s, dst: Int32s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        g, shift = chosen[i], first_vertex[i]
        for k in range(first_vertex[i + 1] - shift):
            node_ids[shift + k] = vertex_order[vertex_start[g] + k]
            graph_ids[shift + k] = i
        for k in range(first_edge[i + 1] - first_edge[i]):
            e, slot = first_edge[i] + k, edge_start[g] + k
            edge_ids[e] = edge_order[slot]
            src[e] = local_src[slot] + shift
            dst[e] = local_dst[slot] + shift
"""


class Batch:
    """The disjoint union of graphs. `graph_ids` says which one each vertex came from."""

    def __init__(
        self, graph: Graph, graph_ids: np.ndarray, first_vertex: np.ndarray, first_edge: np.ndarray
    ) -> None:
        """Graph i has the vertices from `first_vertex[i]` up to the next one's, and edges alike."""
        self.graph, self.graph_ids, self.num_graphs = graph, graph_ids, len(first_vertex) - 1
        self.graph_ids.flags.writeable = False
        self._first_vertex, self._first_edge = first_vertex, first_edge
        self._graphs: list[Graph] | None = None
        self._membership = _membership(graph_ids, first_vertex)

    def unbatch(self, rows: Any = None) -> list[Any]:
        """The graphs, or an array with a row for each vertex split among them."""
        vertices = itertools.pairwise(self._first_vertex)
        if rows is not None:
            if len(rows) != self.graph.num_nodes:
                raise DataError(f"`rows` has {len(rows)} rows for {self.graph.num_nodes} vertices.")
            return [rows[first:last] for first, last in vertices]
        if self._graphs is None:
            src, dst = self.graph.src, self.graph.dst
            self._graphs = [
                Graph(src[low:high] - first, dst[low:high] - first, last - first)
                for (first, last), (low, high) in zip(
                    vertices, itertools.pairwise(self._first_edge)
                )
            ]
        return list(self._graphs)


def _membership(graph_ids: np.ndarray, first_vertex: np.ndarray) -> Graph:
    """An edge from each vertex to its graph, so that a readout is an ordinary layer."""
    total = len(graph_ids)
    vertices, owners = np.zeros((2, total + LOOKAHEAD), np.int32)
    start = np.arange(total + 1, dtype=np.int64)
    vertices[:total], owners[:total] = start[:-1], graph_ids
    graph = Graph._unchecked(vertices[:total], owners[:total], (total, len(first_vertex) - 1))
    graph._memory["dst"] = Grouping.of(first_vertex, vertices, vertices)
    graph._memory["src"] = Grouping.of(start, vertices, owners)
    graph._has_few_targets = True
    return graph


def batch(graphs: Iterable[Graph]) -> Batch:
    """Join graphs into one. Concatenate their vertex and edge arrays in the same order."""
    graphs = list(graphs)
    for position, graph in enumerate(graphs):
        if not isinstance(graph, Graph):
            raise DataTypeError(f"`graphs[{position}]` is a {type(graph).__name__}, not a Graph.")
        if graph._bipartite:
            raise DataError(f"`graphs[{position}]` is bipartite, and cannot be batched.")
    sizes, lengths = [graph.num_nodes for graph in graphs], [graph.num_edges for graph in graphs]
    first_vertex = offsets(sizes)
    total = checked_count("the batch's vertex count", first_vertex[-1])
    shifts = np.repeat(first_vertex[:-1], lengths)
    src, dst = (
        np.concatenate([shifts[:0], *(graph._ids[end] for graph in graphs)]) + shifts
        for end in ("src", "dst")
    )
    graph_ids = np.repeat(np.arange(len(graphs)), sizes)
    joined = Batch(Graph(src, dst, total), graph_ids, first_vertex, offsets(lengths))
    joined._graphs = graphs
    return joined


class Taken(NamedTuple):
    """A batch, and which vertices and edges of the collection it holds."""

    batch: Batch
    node_ids: np.ndarray
    edge_ids: np.ndarray


class Collection:
    """Many graphs stored as one, in any order of vertices and edges, from which batches are cut."""

    def __init__(self, graph: Graph, graph_ids: Any, num_graphs: int) -> None:
        src, dst = graph._square_ids("Collection")
        self.num_graphs = checked_count("num_graphs", num_graphs)
        owner = checked_ids("graph_ids", graph_ids, None)
        if len(owner) != graph.num_nodes:
            raise DataError(f"`graph_ids` has {len(owner)} rows for {graph.num_nodes} vertices.")
        self._require_graphs("graph_ids", owner)
        edge_owner = owner[src]
        if (crosses := edge_owner != owner[dst]).any():
            e = crosses.argmax()
            raise DataError(f"Edge {e} runs from graph {owner[src[e]]} to graph {owner[dst[e]]}.")
        vertices = self._vertices = Grouping(owner, num_graphs)
        edges = self._edges = Grouping(edge_owner, num_graphs)
        self._sizes, self._lengths = vertices.degree, edges.degree
        local = np.empty(len(owner), np.int32)
        local[vertices.order[: len(owner)]] = np.arange(len(owner))
        local -= vertices.start[owner].astype(np.int32)
        self._ends = [local[end[edges.order[: len(src)]]] for end in (src, dst)]

    def take(self, ids: Any) -> Taken:
        """The graphs `ids`, in that order."""
        chosen = checked_ids("ids", ids, None)
        self._require_graphs("ids", chosen)
        first_vertex, first_edge = offsets(self._sizes[chosen]), offsets(self._lengths[chosen])
        total = checked_count("the batch's vertex count", first_vertex[-1])
        length = checked_count("the batch's edge count", first_edge[-1])
        node_ids, graph_ids, edge_ids = (np.empty(n, np.int64) for n in (total, total, length))
        src, dst = np.empty(length, np.int32), np.empty(length, np.int32)
        run_over(
            _TAKE, "take_graphs", len(chosen), total + length, chosen,
            self._vertices.start, self._vertices.order, self._edges.start, self._edges.order,
            *self._ends, first_vertex, first_edge, node_ids, graph_ids, edge_ids, src, dst,
        )  # fmt: skip
        joined = Batch(Graph._unchecked(src, dst, total), graph_ids, first_vertex, first_edge)
        return Taken(joined, node_ids, edge_ids)

    def _require_graphs(self, name: str, ids: np.ndarray) -> None:
        if (last := ids.max(initial=-1)) >= self.num_graphs:
            raise DataError(f"`{name}` holds {last}, but there are only {self.num_graphs} graphs.")


def offsets(counts: Any) -> np.ndarray:
    """Where each run of `counts` elements starts, and then where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, dtype=np.int64, out=starts[1:])
    return starts
