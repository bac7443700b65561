"""`radius_graph` and `knn_graph`: graphs from the positions of points."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.graph.graph import Graph
from gdsl.graph.grouping import Grouping
from gdsl.graph.host_views import as_array
from gdsl.graph.pairs import runs
from gdsl.graph.untraced import untraced
from gdsl.graph.validation import MOST_IDS, checked_count, checked_ids, machine_memory
from gdsl.native.host import thread_count

_BYTES_PER_EDGE = 128  # at the peak of a search
_DOUBT = 1e-7  # of a distance between images, which are rounded
_FLAT = 1e-6  # a cell this much thinner than its vectors are long is singular in float32
_MOST_TREE_AXES = 10  # beyond these a tree visits most points, and a matrix product is faster
_CANCELLED = 1e-8  # of a squared length. A product leaves few digits of a squared distance below it
_DISTANCES_AT_ONCE = 1 << 18


@untraced
def radius_graph(
    positions: Any, cutoff: float, *, graph_ids: Any = None, cell: Any = None, periodic: Any = None
) -> tuple[Graph, np.ndarray]:
    """An edge each way between points closer than `cutoff`, and each edge's shift in whole cells.

    An edge's vector is `positions[e.src] - positions[e.dst] + shifts[e] @ cell`. The rows of `cell`
    are its vectors, and `periodic` says along which it repeats: by default, all. With `graph_ids`,
    only points of one graph are joined, and each graph may have its own `cell` and `periodic`.
    """
    points, ids = _checked_points(positions, graph_ids)
    if isinstance(cutoff, bool) or not isinstance(cutoff, numbers.Real):
        raise DataTypeError(f"`cutoff` must be a number, but it is {cutoff!r}.")
    if not 0 < (cutoff := float(cutoff)) < math.inf:
        raise DataError(f"`cutoff` is {cutoff}, but it must be positive and finite.")
    cells = _repeating_vectors(cell, periodic, points.shape[1], None if graph_ids is None else ids)
    reach = cutoff * (1 + _DOUBT)

    def moved(rows: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        return _products(shifts, cells, ids[rows])

    everyone = np.arange(len(points))
    home, owners, shifts = _images(points, cells, ids, reach)
    # One more axis keeps the graphs of a batch out of each other's reach.
    centres, images = (
        KDTree(np.c_[points[rows] + moved(rows, by), 2 * reach * ids[rows]], balanced_tree=False)
        for rows, by in ((everyone, home), (owners, shifts))
    )
    if len(points) * len(owners) > _most_edges():
        _require_room(centres.count_neighbors(images, reach) - len(points), "edges")
    found = centres.sparse_distance_matrix(images, reach, output_type="ndarray")
    dst, src = found["i"].astype(np.int32), owners[found["j"]]
    shifts = shifts.take(found["j"], 0) - home.take(dst, 0)
    kept = src != dst
    kept[~kept] = shifts[~kept].any(1)
    # Decided from the given positions, so that an edge and its reverse agree.
    close = np.flatnonzero(kept & (found["v"] > cutoff * (1 - _DOUBT)))
    vectors = points[src[close]] - points[dst[close]] + moved(dst[close], shifts[close])
    kept[close] = np.linalg.norm(vectors, axis=1) < cutoff
    order = np.flatnonzero(kept)
    for end in (src, dst):
        order = order[Grouping(end[order], len(points)).order[: len(order)]]
    return Graph(src[order], dst[order], len(points)), shifts.take(order, 0)


def _products(rows: np.ndarray, matrices: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each row times its graph's matrix, or the one that all share."""
    if len(matrices) == 1:
        return rows @ matrices[0]
    return np.einsum("ni,nij->nj", rows, matrices[ids])


def _images(
    points: np.ndarray, cells: np.ndarray, ids: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The shift that takes each point into its cell, and each nearby image's point and shift."""
    repeats: Any = cells.any(2)
    duals = np.linalg.pinv(cells, 1e-12) * repeats[:, None]  # exactly zero where nothing repeats
    fractions = _products(points, duals, ids)
    margins = reach * np.linalg.norm(duals, axis=1)[ids if len(cells) > 1 else 0]
    if np.abs(fractions).max(initial=0) > 2**24:
        raise DataError("A position lies millions of cells away. Wrap the positions into the cell.")
    home = -np.floor(fractions)
    lowest = np.where(margins > 0, np.ceil(-margins - (fractions + home)), 0)
    counts = np.where(margins > 0, np.floor(1 + margins - (fractions + home)) - lowest + 1, 1)
    _require_room(counts.prod(1).sum(), "periodic images")
    owners, shifts = np.arange(len(points), dtype=np.int32), (home + lowest).astype(np.int64)
    for axis in np.flatnonzero((counts > 1).any(0)):
        steps, rows = runs(np.zeros_like(owners), counts[owners, axis].astype(np.int64))
        owners, shifts = owners[rows], shifts[rows]
        shifts[:, axis] += steps
    return home.astype(np.int64), owners, shifts


def _repeating_vectors(cell: Any, periodic: Any, axes: int, ids: np.ndarray | None) -> np.ndarray:
    """One cell, or one for each graph, with zeros for the vectors that do not repeat."""
    flags = as_array(cell is not None if periodic is None else periodic, "periodic")
    if flags.dtype.kind not in "biu" or flags.ndim > 2 or flags.shape[-1:] not in ((), (axes,)):
        raise DataError(
            f"`periodic` must be True, False or {axes} of them, or those for each graph."
        )
    if cell is None and flags.any():
        raise DataError("`periodic` needs a `cell`.")
    cells = np.zeros((axes, axes)) if cell is None else _finite("cell", cell)
    if cells.ndim > 3 or cells.shape[-2:] != (axes, axes):
        raise DataError(
            f"`cell` has shape {cells.shape}, not ({axes}, {axes}) or (graphs, {axes}, {axes}). "
            "Its rows are its vectors: for a box, pass `np.diag(lengths)`."
        )
    counts = {len(x) for x, ndim in ((cells, 3), (flags, 2)) if x.ndim == ndim}
    needed = 1 if ids is None else int(ids.max(initial=0)) + 1
    if len(counts) > 1 or any(n < needed or (ids is None and n > 1) for n in counts):
        raise DataError(
            f"`cell` or `periodic` is given for {' and '.join(map(str, sorted(counts)))} graphs, "
            + ("but there are no `graph_ids`." if ids is None else f"but there are {needed}.")
        )
    cells, repeats = np.broadcast_arrays(cells, flags[..., None] != 0)
    cells, repeats = (x.reshape(-1, axes, axes) for x in (cells * repeats, repeats))
    lengths = np.linalg.norm(cells, axis=2, keepdims=True)
    ranks = np.linalg.matrix_rank(cells / np.where(lengths > 0, lengths, 1), _FLAT)
    for graph in np.flatnonzero(ranks < repeats[..., 0].sum(1)):
        raise DataError(
            f"The cell{f' of graph {graph}' * (len(cells) > 1)} is singular: of the vectors along "
            f"which it repeats, one is zero or lies in the plane of the others.\n{cells[graph]}\n"
            "Set `periodic` to False for an axis that does not repeat."
        )
    return cells


@untraced
def knn_graph(positions: Any, k: int, *, graph_ids: Any = None) -> Graph:
    """Edges into each point from its `k` nearest others, nearest first, or from all if fewer."""
    points, ids = _checked_points(positions, graph_ids)
    _, ids, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    k = min(checked_count("k", k), int(sizes.max(initial=1)) - 1)
    if not k:
        return Graph([], [], len(points))
    _require_room(len(points) * k, "edges")
    search = _nearest_by_tree if points.shape[1] <= _MOST_TREE_AXES else _nearest_by_products
    nearest = search(points, ids, k)
    found = nearest < len(points)
    return Graph(nearest[found], np.nonzero(found)[0], len(points))


def _nearest_by_tree(points: np.ndarray, ids: np.ndarray, k: int) -> np.ndarray:
    """`k` ids for each point, where the number of points stands for none."""
    reach = 2 * np.linalg.norm(np.ptp(points, axis=0)) or 1.0
    apart = np.c_[points, 2 * reach * ids]
    tree = KDTree(apart, balanced_tree=False)
    nearest = tree.query(apart, k + 1, distance_upper_bound=reach, workers=thread_count())[1]
    is_self = nearest == np.arange(len(points))[:, None]
    is_self[:, -1] |= ~is_self.any(1)  # its place was taken by a point that coincides with it
    return nearest[~is_self].reshape(-1, k)


def _nearest_by_products(points: np.ndarray, ids: np.ndarray, k: int) -> np.ndarray:
    nearest = np.full((len(points), k), len(points))
    for members in np.split(np.argsort(ids, kind="stable"), np.cumsum(np.bincount(ids))[:-1]):
        x, count = points[members] - points[members].mean(0), min(k, len(members) - 1)
        halves, step = (x * x).sum(1) / 2, max(_DISTANCES_AT_ONCE // len(x), 16)
        for first in range(0, len(x) if count else 0, step):
            own = np.arange(first, min(first + step, len(x)))
            distances = halves - x[own] @ x.T  # less what is the same for the whole row
            distances[own - first, own] = np.inf
            blurred = distances.min(1) + halves[own] < _CANCELLED * halves[own]
            if blurred.any():  # as when one far point drags the mean away from all the others
                distances[blurred] = cdist(points[members[own[blurred]]], points[members])
                distances[own - first, own] = np.inf
            best = np.argpartition(distances, count - 1, axis=1)[:, :count]
            order = np.argsort(np.take_along_axis(distances, best, 1), axis=1, kind="stable")
            nearest[members[own], :count] = members[np.take_along_axis(best, order, 1)]
    return nearest


def _finite(name: str, value: Any) -> np.ndarray:
    try:
        array = as_array(value, name)
    except CompileError:
        raise CompileError(
            f"A graph is built from `{name}` inside a compiled function.",
            "Build it first, and pass it in. A new graph compiles nothing.",
        ) from None
    except ValueError as error:
        raise DataError(f"`{name}` is not an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise DataTypeError(f"`{name}` must hold numbers, but its dtype is {array.dtype}.")
    array = array.astype(np.float64)
    if not (sound := np.abs(array) < 1e150).all():  # or a squared distance would overflow
        place = np.argwhere(~sound)[0].tolist()
        raise DataError(f"`{name}{place}` is {array[tuple(place)]}, but it must be finite.")
    return array


def _checked_points(positions: Any, graph_ids: Any) -> tuple[np.ndarray, np.ndarray]:
    points = _finite("positions", positions)
    if points.ndim != 2 or not points.shape[1]:
        raise DataError(f"`positions` needs a row for each point, but has shape {points.shape}.")
    if graph_ids is None:
        return points, np.zeros(len(points), np.int32)
    ids = checked_ids("graph_ids", graph_ids, None)
    if len(ids) != len(points):
        raise DataError(f"`graph_ids` has {len(ids)} ids for {len(points)} points.")
    return points, ids


def _most_edges() -> int:
    return int(min(MOST_IDS, machine_memory() / _BYTES_PER_EDGE))


def _require_room(count: float, what: str) -> None:
    if count > _most_edges():
        raise DataError(
            f"The search would make {count:,.0f} {what}, but the limit here is {_most_edges():,}. "
            "Ask for fewer neighbours, and check that all lengths have one unit."
        )
