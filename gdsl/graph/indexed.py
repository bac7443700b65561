"""A graph on disk with a CSR index for each direction, so that a process can read only a part."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import End, Graph, other_end
from gdsl.graph.mapped import rows_of
from gdsl.graph.stored import StoredGraph
from gdsl.graph.validation import checked_count

Edges = tuple[np.ndarray, dict[End, np.ndarray]]  # their ids, and their ends


class Damaged(DataError):
    """A stored graph is corrupt. The message already names its folder."""


class Adjacency(NamedTuple):
    """CSR: vertex v has entries `offsets[v]` to `offsets[v + 1]` of `neighbours` and `edges`."""

    offsets: np.ndarray
    neighbours: np.ndarray
    edges: np.ndarray


class EdgeFiles:
    """The stored edges, followed by a self-loop at each vertex of `loops`.

    Ids are checked as they are read.
    """

    def __init__(
        self,
        name: str,
        ids: dict[End, np.ndarray],
        by: dict[End, Adjacency],
        num_nodes: Any,
        loops: np.ndarray | None = None,
    ) -> None:
        self.name, self.ids, self.by, self.num_nodes = name, ids, by, num_nodes
        self.loops = np.zeros(0, np.int32) if loops is None else loops
        self._stored = ids["src"].size
        self.count = checked_count("len(src)", self._stored + len(self.loops))
        for end, (offsets, *columns) in by.items():
            if any(x.dtype != np.int32 or x.shape != (self._stored,) for x in (ids[end], *columns)):
                raise self.damaged("its lists of edges differ in length or type")
            if offsets[0] != 0 or offsets[-1] != self._stored or (np.diff(offsets) < 0).any():
                raise self.damaged(f"the offsets by {end} do not rise from 0 to {self._stored}")

    def damaged(self, reason: str) -> DataError:
        return Damaged(f"{self.name} is damaged ({reason}). Convert the data set again.")

    @functools.cached_property
    def whole(self) -> Graph:
        """The graph in memory, for which every edge is read."""
        try:
            graph = StoredGraph(self.ids["src"], self.ids["dst"], self.num_nodes)
        except DataError as error:
            raise self.damaged(str(error).rstrip(".")) from None
        whole = graph.with_self_loops() if len(self.loops) else graph
        if whole.num_edges != self.count:
            raise self.damaged("it lists the wrong self-loops")
        return whole

    def degree(self, end: End) -> np.ndarray:
        degree = np.diff(self.by[end].offsets).astype(np.int32)
        degree[self.loops] += 1
        return degree

    def at(self, end: End, vertices: range, slab: int) -> Iterator[Edges]:
        """The edges whose `end` is one of `vertices`, up to `slab` at a time."""
        (offsets, neighbours, edges), other = self.by[end], other_end(end)
        offsets = np.array(offsets[vertices.start : vertices.stop + 1])
        for start in range(offsets[0], offsets[-1], slab):
            span = slice(start, min(start + slab, offsets[-1]))
            far, ids = rows_of(neighbours, span), rows_of(edges, span)
            for values, count in ((far, len(self.by[other].offsets) - 1), (ids, self._stored)):
                if not 0 <= values.min() <= values.max() < count:
                    raise self.damaged(f"the edges by {end} name a row that is not there")
            near = np.searchsorted(offsets, np.arange(span.start, span.stop), "right") - 1
            yield ids, {end: (vertices.start + near).astype(np.int32), other: far}
        first, last = np.searchsorted(self.loops, [vertices.start, vertices.stop])
        for start in range(first, last, slab):
            loops = self.loops[start : min(start + slab, last)]
            ids = np.arange(len(loops), dtype=np.int32) + np.int32(self._stored + start)
            yield ids, {"src": loops, "dst": loops}


class UnreadEnd:
    """A lazy array of all edges' sources or destinations. Converting it to NumPy reads it whole."""

    dtype = np.dtype(np.int32)

    def __init__(self, files: EdgeFiles, end: End) -> None:
        self.files, self.end = files, end
        self.size, self.shape, self.nbytes = files.count, (files.count,), 4 * files.count

    @property
    def unchecked(self) -> np.ndarray:
        return np.asarray(self) if len(self.files.loops) else self.files.ids[self.end]

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.files.whole._ids[self.end], dtype, copy=copy)


class IndexedGraph(Graph):
    """A graph whose degrees and self-loops are found without reading its edges.

    `looped` are the vertices that have a stored self-loop.
    """

    def __init__(self, files: EdgeFiles, looped: np.ndarray) -> None:
        super().__init__([], [], files.num_nodes)
        del self._ids
        self._files, self._looped, self._num_edges = files, looped, files.count
        self._unread = {end: UnreadEnd(files, end) for end in files.by}
        if len(looped) and not 0 <= looped.min() <= looped.max() < self.num_dst:
            raise files.damaged("a self-loop is at a vertex that is not there")

    @functools.cached_property
    def _ids(self) -> dict[End, np.ndarray]:
        return self._files.whole._ids

    def _bound(self, end: End) -> Any:
        return self._unread[end]

    def _degree(self, end: End) -> np.ndarray:
        return self._remember(("degree", end), functools.partial(self._files.degree, end))

    def with_self_loops(self) -> Graph:
        def build() -> Graph:
            old, lacks = self._files, np.ones(self.num_dst, bool)
            lacks[self._looped] = False
            loops = np.flatnonzero(lacks).astype(np.int32)
            files = EdgeFiles(old.name, old.ids, old.by, old.num_nodes, loops)
            graph = IndexedGraph(files, self._looped)
            graph._history = (*self._history, (self.num_edges, None))
            return graph

        return (
            super().with_self_loops()
            if self._bipartite
            else self._remember("with_self_loops", build)
        )
