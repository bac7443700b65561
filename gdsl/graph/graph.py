"""`Graph`, and the graphs derived from it."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gdsl.errors import DataError, DataTypeError, DeviceError
from gdsl.graph.gpu_arrays import GpuArray, array_module, is_cupy_array, where_they_lie
from gdsl.graph.gpu_grouping import degrees_of, grouping_of
from gdsl.graph.grouping import Grouping
from gdsl.graph.host_views import host_view
from gdsl.graph.remembered import remembered
from gdsl.graph.reverse_edges import without_reverse
from gdsl.graph.untraced import is_tensor, torch_is_compiling, untraced
from gdsl.graph.validation import checked_count, checked_ids, checked_on_gpu, implied_count

End = Literal["src", "dst"]

# An op of `torch.compile` takes only tensors and numbers, so it is given a graph's serial number.
by_serial: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_serials = itertools.count(2)  # it would compile anew for 0 and for 1


def other_end(end: End) -> End:
    return "dst" if end == "src" else "src"


class Graph:
    """An immutable directed multigraph, with edge i running from `src[i]` to `dst[i]`.

    `num_nodes` defaults to the largest id plus one. A pair (sources, targets) makes it bipartite.
    Ids in CuPy arrays or CUDA tensors stay on the GPU.
    """

    # In a sample or a readout, far fewer vertices matter as targets than as sources.
    _has_few_targets = False
    _gpu_ids: dict[End, GpuArray] | None = None

    @untraced
    def __init__(self, src: Any, dst: Any, num_nodes: int | tuple[int, int] | None = None) -> None:
        bipartite = isinstance(num_nodes, tuple | list)
        given: Any = num_nodes if bipartite else (num_nodes, num_nodes)
        if len(given) != 2:
            raise DataError(f"`num_nodes` is {num_nodes!r}, not a count or (sources, targets).")
        counts = [None if num_nodes is None else checked_count("num_nodes", n) for n in given]
        if on_gpu := checked_on_gpu((src, dst), counts):
            (src, dst), largest = on_gpu
        else:
            src, dst = checked_ids("src", src, counts[0]), checked_ids("dst", dst, counts[1])
            largest = max(src.max(initial=-1), dst.max(initial=-1)) if num_nodes is None else -1
        if len(src) != len(dst):
            raise DataError(f"`src` has {len(src)} ids but `dst` has {len(dst)}.")
        if num_nodes is None:
            counts = [implied_count(int(largest))] * 2
        self._adopt(src, dst, tuple(counts) if bipartite else counts[1])

    @staticmethod
    def _unchecked(src: Any, dst: Any, num_nodes: Any) -> Graph:
        """From contiguous int32 ids that are in range, and that nobody else will change."""
        graph = object.__new__(Graph)
        if type(src) is not GpuArray:
            src.flags.writeable = dst.flags.writeable = False
        graph._adopt(src, dst, num_nodes)
        return graph

    def _adopt(self, src: Any, dst: Any, num_nodes: Any) -> None:
        self._bipartite = isinstance(num_nodes, tuple)
        counts = num_nodes if self._bipartite else (num_nodes, num_nodes)
        if type(src) is GpuArray:
            self._gpu_ids = {"src": src, "dst": dst}
        else:
            self._ids = {"src": src, "dst": dst}
        self._counts: dict[End, Any] = {"src": counts[0], "dst": counts[1]}
        # For each transform that led here: the edge count before it, and the edges that it
        # mirrored (None where it added self-loops).
        self._history: tuple[tuple[int, np.ndarray | None], ...] = ()
        self._memory: dict[Any, Any] = {}
        self._num_edges, self._serial = len(src), next(_serials)
        by_serial[self._serial] = self

    @functools.cached_property
    def _ids(self) -> dict[End, np.ndarray]:
        """On the host. Those of a GPU are copied when this is first read."""
        assert self._gpu_ids is not None
        return {end: ids.on_host for end, ids in self._gpu_ids.items()}

    @classmethod
    @untraced
    def from_edge_index(
        cls, edge_index: Any, num_nodes: int | tuple[int, int] | None = None
    ) -> Graph:
        """The graph of a tensor or an array of shape (2, edges), whose rows are `src` and `dst`.

        For as long as a tensor lives and holds the same ids, it gives the same graph.
        """
        of_torch = is_tensor(edge_index)
        if of_torch and str(edge_index.layout) != "torch.strided":
            raise DataTypeError(
                "`edge_index` is a sparse matrix, not a tensor of shape (2, edges). Multiply by it "
                "with `gdsl.torch.matmul`, or pass its `.to_sparse_coo().indices()`."
            )

        def build() -> Graph:
            try:
                ends = _indexable(edge_index)
            except (TypeError, ValueError) as error:
                raise DataError(f"`edge_index` is not two rows of vertex ids: {error}") from None
            if ends.ndim != 2 or len(ends) != 2:
                raise DataError(
                    f"`edge_index` must have shape (2, edges), not {tuple(ends.shape)}."
                )
            return cls(ends[0], ends[1], num_nodes)

        if not of_torch:
            return build()
        if hasattr(edge_index, "as_tensor"):  # PyG's `EdgeIndex`
            edge_index = edge_index.as_tensor()
        return remembered(edge_index, [edge_index], (id(cls), repr(num_nodes)), build)

    @classmethod
    def from_scipy(cls, matrix: Any, *, rows: End) -> tuple[Graph, np.ndarray]:
        """The graph with an edge for each stored entry, and the entries' values.

        `rows` says which end of an edge the row is. A matrix that is not square is bipartite.
        """
        if rows not in ("src", "dst"):
            raise DataError(f"`rows` is {rows!r}. Say whether a row is the 'src' or the 'dst'.")
        if not hasattr(matrix, "tocoo") or matrix.ndim != 2:
            raise DataTypeError(
                f"`matrix` is a {type(matrix).__name__}, not a scipy.sparse matrix."
            )
        entries, step = matrix.tocoo(), 1 if rows == "src" else -1
        sources, targets = entries.shape[::step]
        src, dst = (entries.row, entries.col)[::step]
        graph = cls(src, dst, sources if sources == targets else (sources, targets))
        return graph, entries.data.copy()

    @property
    def src(self) -> np.ndarray:
        return self._wide_ids("src")

    @property
    def dst(self) -> np.ndarray:
        return self._wide_ids("dst")

    @property
    def num_edges(self) -> int:
        return self._num_edges

    @property
    def num_src(self) -> int:
        return self._counts["src"]

    @property
    def num_dst(self) -> int:
        return self._counts["dst"]

    @property
    def num_nodes(self) -> Any:
        """The number of vertices, or (sources, targets) on a bipartite graph."""
        return (self.num_src, self.num_dst) if self._bipartite else self.num_dst

    def with_self_loops(self) -> Graph:
        """These edges, then a self-loop for each vertex that has none."""

        def build() -> Graph:
            self._require_square("with_self_loops")
            add = functools.partial(_with_missing_loops, self.num_dst)
            return self._extended(where_they_lie(add, *self._ends()), None)

        return self._remember("with_self_loops", build)

    def undirected(self) -> Graph:
        """These edges, then the reverse of each one whose reverse is missing."""

        def build() -> Graph:
            src, dst = self._square_ids("undirected")
            mirrored = without_reverse(src, dst)
            ends = np.concatenate([src, dst[mirrored]]), np.concatenate([dst, src[mirrored]])
            return self._extended(ends, mirrored)

        return self._remember("undirected", build)

    def reversed(self) -> Graph:
        """Every edge turned round, in the same order."""

        def build() -> Graph:
            counts = self.num_nodes[::-1] if self._bipartite else self.num_nodes
            graph = Graph(*self._ends()[::-1], counts)
            graph._history = self._history
            return graph

        return self._remember("reversed", build)

    def edge_values(self, values: Any, fill: float | Literal["mean"] = 0) -> Any:
        """An edge array of a graph that this one was derived from, laid onto this one's edges.

        A mirrored edge takes its original's value. An added self-loop takes `fill`, or with "mean"
        the mean over its vertex's other in-edges.
        """
        values = values if is_tensor(values) else np.asarray(values)
        if not values.ndim:
            raise DataError("`values` is one number, but it needs one row for each edge.")
        origins = self._origins(len(values))
        if is_tensor(values):
            return self._tensor_values(values, origins, fill)
        rows, later = len(values), origins[len(values) :]
        mirrored, added = np.flatnonzero(later >= 0), rows + np.flatnonzero(later < 0)
        filler: Any = self._means(values, origins, added) if fills_with_mean(fill) else fill
        with np.errstate(all="ignore"):
            fits = values.dtype.kind == "f" or np.all(
                np.array(filler).astype(values.dtype) == filler
            )
        laid = np.empty((len(origins), *values.shape[1:]), values.dtype if fits else np.float32)
        laid[:rows], laid[added] = values, filler
        laid[rows + mirrored] = values.take(later[mirrored], 0)
        return laid

    def _means(self, values: np.ndarray, origins: np.ndarray, loops: np.ndarray) -> np.ndarray:
        """For each of the edges `loops`, the mean of the values on its target's in-edges."""
        import scipy.sparse

        given, shape = origins >= 0, (self.num_dst, len(values))
        dst, targets = self._ids["dst"][given], self._ids["dst"][loops]
        incidence = scipy.sparse.coo_array((np.ones(len(dst)), (dst, origins[given])), shape)
        width = math.prod(values.shape[1:])
        totals = np.reshape(incidence @ values.reshape(len(values), width), (self.num_dst, width))
        counts = np.bincount(dst, minlength=self.num_dst).clip(min=1)
        return (totals[targets] / counts[targets, None]).reshape(len(loops), *values.shape[1:])

    def _tensor_values(self, values: Any, origins: np.ndarray, fill: Any) -> Any:
        """With PyTorch's own ops, so that it keeps its device and its gradient."""
        torch, rest = sys.modules["torch"], values.shape[1:]
        ids, dst = (
            torch.tensor(x, device=values.device).long() for x in (origins, self._ids["dst"])
        )
        is_given, is_mean = ids >= 0, fills_with_mean(fill)
        if not values.is_floating_point() and (is_mean or not float(fill).is_integer()):
            values = values.float()
        given = values[ids[is_given]]
        if is_mean:
            totals = values.new_zeros((self.num_dst, *rest)).index_add(0, dst[is_given], given)
            counts = dst[is_given].bincount(minlength=self.num_dst).clamp(min=1)
            laid = (totals / counts.view(-1, *[1] * len(rest)))[dst]
        else:
            laid = values.new_full((len(ids), *rest), fill)
        return laid.index_put((is_given,), given)

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"

    def __reduce__(self) -> tuple[Any, ...]:
        # What is remembered holds addresses, which mean nothing in a copy.
        ends = self._ids["src"], self._ids["dst"]
        return Graph, (*ends, self.num_nodes), {"_history": self._history}

    def _remember(self, key: Any, build: Callable[[], Any]) -> Any:
        if key not in self._memory:
            try:
                made = untraced(build)() if torch_is_compiling() else build()
            except MemoryError as error:
                raise DeviceError(f"Out of memory for {self!r}: {error}.") from None
            return self._memory.setdefault(key, made)
        return self._memory[key]

    def _ends(self) -> tuple[Any, Any]:
        """The sources and the targets, where they lie."""
        ids = self._gpu_ids or self._ids
        return ids["src"], ids["dst"]

    def _bound(self, end: End) -> Any:
        """What a compiled call is given for the ids."""
        return (self._gpu_ids or self._ids)[end]

    def _bound_degree(self, end: End) -> Any:
        if not self._gpu_ids:
            return self._degree(end)
        count = functools.partial(degrees_of, self._gpu_ids[end], self._counts[end])
        return self._remember(("degree on the GPU", end), count)

    def _grouping(self, end: End) -> Grouping:
        """CSR by "src", CSC by "dst"."""
        ids = self._gpu_ids or self._ids
        return self._memory.get(end) or self._remember(
            end, functools.partial(grouping_of, ids[end], self._counts[end], ids[other_end(end)])
        )

    def _degree(self, end: End) -> np.ndarray:
        def count() -> np.ndarray:
            return degrees_of(self._ids[end], self._counts[end])

        return self._remember(("degree", end), count)

    def _wide_ids(self, end: End) -> np.ndarray:
        # Users get int64, in which `src * n + dst` does not overflow.
        def widen() -> np.ndarray:
            ids = self._ids[end].astype(np.int64)
            ids.flags.writeable = False
            return ids

        return self._remember(("wide", end), widen)

    def _square_ids(self, transform: str) -> tuple[np.ndarray, np.ndarray]:
        self._require_square(transform)
        return self._ids["src"], self._ids["dst"]

    def _require_square(self, transform: str) -> None:
        if self._bipartite:
            raise DataError(
                f"`{transform}` has no meaning on a bipartite graph, whose sources and targets are "
                "different vertices. In a layer, pass `add_self_loops=False`."
            )

    def _extended(self, ends: Sequence[Any], mirrored: np.ndarray | None) -> Graph:
        """`ends` begin with this graph's edges."""
        checked_count("len(src)", len(ends[0]))
        graph = Graph._unchecked(ends[0], ends[1], self.num_nodes)
        graph._history = (*self._history, (self.num_edges, mirrored))
        graph._has_few_targets = self._has_few_targets and mirrored is None
        return graph

    def _origins(self, rows: int) -> np.ndarray:
        """For each edge, its id in the ancestor that has `rows` edges, or -1."""
        counts = [before for before, _ in self._history] + [self.num_edges]
        if rows not in counts:
            raise DataError(
                f"The edge array has {rows} rows, but the graph has {counts[0]} edges"
                + (f", and {counts[-1]} after its transforms." if counts[0] != counts[-1] else ".")
            )

        def build() -> np.ndarray:
            origins = np.full(self.num_edges, -1, dtype=np.int32)
            origins[:rows] = np.arange(rows)
            for before, mirrored in self._history[counts.index(rows) :]:
                if mirrored is not None:
                    origins[before : before + len(mirrored)] = origins[mirrored]
            return origins

        return self._remember(("origins", rows), build)


def _indexable(edge_index: Any) -> Any:
    """Without moving an array that is on a GPU."""
    if is_tensor(edge_index):
        return edge_index if edge_index.is_cuda else host_view(edge_index, "edge_index")
    return edge_index if is_cupy_array(edge_index) else np.asarray(edge_index)


def _with_missing_loops(count: int, src: Any, dst: Any) -> tuple[Any, Any]:
    xp = array_module(src)
    lacks = xp.ones(count, dtype=bool)
    if len(looped := xp.flatnonzero(src == dst)):
        lacks[src[looped]] = False
    loops = xp.flatnonzero(lacks).astype(np.int32)
    return xp.concatenate([src, loops]), xp.concatenate([dst, loops])


def fills_with_mean(fill: Any) -> bool:
    if isinstance(fill, str) and fill != "mean":
        raise DataError(f"`fill` is {fill!r}. Use a number or 'mean'.")
    return isinstance(fill, str)
