"""A graph whose edges stay in files, for one that is too large to hold."""

from __future__ import annotations

import itertools

import numpy as np

from gdsl.graph.graph import End, Graph
from gdsl.graph.mapped import rows_of, slabs, spilled
from gdsl.graph.validation import checked_count, checked_ids


class StoredGraph(Graph):
    """`src` and `dst` are read-only int32 maps of files that do not change.

    Its degrees and self-loops are found a slab at a time. Other transforms work in memory.
    """

    def __init__(self, src: np.ndarray, dst: np.ndarray, num_nodes: int | tuple[int, int]) -> None:
        super().__init__([], [], num_nodes)
        self._ids = {"src": np.asarray(src), "dst": np.asarray(dst)}
        self._num_edges = checked_count("len(src)", src.size)
        for end, ids in self._ids.items():
            count, fits = self._counts[end], ids.dtype == np.int32 and ids.shape == (dst.size,)
            if not (fits and all(0 <= x.min() <= x.max() < count for _, x in slabs(ids))):
                Graph(src, dst, num_nodes)  # raises, and says which id is wrong
                self._ids[end] = checked_ids(end, ids, count)

    def with_self_loops(self) -> Graph:
        def build() -> Graph:
            ends = src, dst = self._square_ids("with_self_loops")
            lacks = np.ones(self.num_dst, dtype=bool)
            for start, ids in slabs(src):
                lacks[ids[ids == rows_of(dst, slice(start, start + len(ids)))]] = False
            loops = np.flatnonzero(lacks).astype(np.int32)
            shape = (checked_count("len(src)", self.num_edges + len(loops)),)
            first, second = (
                spilled(itertools.chain((x for _, x in slabs(ids)), [loops]), shape, np.int32)
                for ids in ends
            )
            graph = StoredGraph(first, second, self.num_nodes)
            graph._history = (*self._history, (self.num_edges, None))
            return graph

        return self._remember("with_self_loops", build)

    def _degree(self, end: End) -> np.ndarray:
        def count() -> np.ndarray:
            degree = np.zeros(self._counts[end], np.int32)
            for _, ids in slabs(self._ids[end]):
                np.add.at(degree, ids, np.int32(1))
            return degree

        return self._remember(("degree", end), count)
