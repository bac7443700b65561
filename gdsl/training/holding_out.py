"""Edge splits for link prediction: the target edges, those held out, and those the model sees."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.graph.subsets import distinct
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.training import checks
from gdsl.training.joining import Joined

SHARES = (0.85, 0.05, 0.1)
HELD_OUT = ("val", "test")


class Ends(NamedTuple):
    """The vertices that a link may join, in order. A pair is a place in each of the two."""

    sources: np.ndarray
    targets: np.ndarray
    recommends: bool  # no source is a target. Otherwise the two are the same
    symmetric: bool  # a link is one both ways

    @classmethod
    def of(cls, data: Dataset) -> Ends:
        graph, edges = data.graph, predicted_edges(data)
        src, dst, vertices = graph.src[edges], graph.dst[edges], np.arange(graph.num_dst)
        if isinstance(data, Joined):
            source, _, target = data.relations[0]
            vertices = vertices[data.types[source].start : data.types[source].stop]
            if source != target:
                return cls(vertices, np.asarray(data.types[target]), True, False)
        # The edges as they were given, before `undirected` made every source a target.
        given = slice(graph._history[0][0] if graph._history else None)
        is_target = np.bincount(dst[given], minlength=graph.num_dst) > 0
        if data.is_target is not None or not is_target[src[given]].any():
            is_target = is_target if data.is_target is None else np.asarray(data.is_target)
            return cls(distinct(src[~is_target[src]]), np.flatnonzero(is_target), True, False)
        return cls(vertices, vertices, False, not is_directed(Graph(src, dst, graph.num_dst)))

    def pairs(self, data: Dataset, edges: Any) -> np.ndarray:
        """A key for each of the `edges` that is a link, in their order. Loops are not links."""
        src, dst = data.graph.src[edges], data.graph.dst[edges]
        src, dst = src[src != dst], dst[src != dst]
        if self.recommends or self.symmetric:
            turned = np.isin(src, self.targets) if self.recommends else src > dst
            src, dst = np.where(turned, dst, src), np.where(turned, src, dst)
        places = np.searchsorted(self.sources, src), np.searchsorted(self.targets, dst)
        return places[0] * len(self.targets) + places[1]

    def places(self, keys: np.ndarray) -> np.ndarray:
        """A row of sources and a row of targets."""
        return np.stack(np.divmod(keys, len(self.targets)))

    def graph(self, keys: np.ndarray) -> Graph:
        """From places among the sources to places among the targets."""
        src, dst = self.places(keys)
        if self.symmetric:
            src, dst = np.concatenate([src, dst]), np.concatenate([dst, src])
        counts = len(self.sources), len(self.targets)
        return Graph(src, dst, counts if self.recommends else counts[0])


def is_directed(graph: Graph) -> bool:
    return graph.undirected().num_edges > graph.num_edges


def predicted_edges(data: Dataset) -> np.ndarray:
    if isinstance(data, Joined):
        return np.flatnonzero(data.edge_type == 0)
    return np.arange(data.graph.num_edges)


def with_edge_split(data: Dataset, shares: Sequence[float] = SHARES, seed: int = 0) -> Dataset:
    """`data` with its edges in three splits, unless they are already. By time, if they have one."""
    if data.level == "edge":
        return data
    if data.level == "graph":
        raise DataError("The link task needs one graph, but the data holds many.")
    edges = predicted_edges(data)
    edges = edges[data.graph.src[edges] != data.graph.dst[edges]]
    if (times := _times(data, edges)) is not None:
        masks = _by_time(times, shares)
    else:
        masks = _by_pair(_unordered(data.graph)[edges], shares, seed)
    parts: dict[str, Any] = {name: edges[mask] for name, mask in zip(SPLITS, masks)}
    return dataclasses.replace(data, level="edge", y=None, class_names=(), **parts)


def _by_pair(keys: np.ndarray, shares: Sequence[float], seed: int) -> list[np.ndarray]:
    """All the edges between two vertices go to one split, whichever way they run."""
    pairs, pair_of = np.unique(keys, return_inverse=True)
    val, test = (max(round(share * len(pairs)), int(share > 0)) for share in shares[1:])
    if val + test >= len(pairs):
        raise DataError(f"Only {len(pairs)} pairs of vertices are linked: too few to split.")
    place = np.random.default_rng(seed).permutation(len(pairs))[pair_of]
    return [place >= val + test, place < val, (place >= val) & (place < val + test)]


def _by_time(times: np.ndarray, shares: Sequence[float]) -> list[np.ndarray]:
    """Edges of one time stay together, so a period begins at the nearest change of time."""
    _, moment, counts = np.unique(times, return_inverse=True, return_counts=True)
    if len(counts) < 1 + np.count_nonzero(shares[1:]):
        raise DataError(
            f"The edges have {len(counts)} different times: too few to split by time. Is the time "
            "column right? To split at random, --ignore it."
        )
    before = np.cumsum(counts) - counts

    def nearest(share: float, low: int, high: int) -> int:
        return low + int(np.abs(before[low:high] - share * len(times)).argmin())

    test = nearest(1 - shares[2], 1 + (shares[1] > 0), len(counts)) if shares[2] else len(counts)
    val = nearest(shares[0], 1, test) if shares[1] else test
    return [moment < val, (moment >= val) & (moment < test), moment >= test]


def _times(data: Dataset, edges: np.ndarray) -> np.ndarray | None:
    if data.edge_time is None:
        return None
    times = as_array(data.edge_time, "data.edge_time")
    if times.shape != (count := data.graph.num_edges,):
        raise DataError(f"`data.edge_time` has shape {times.shape}, not ({count},).")
    missing = np.isnan(times[edges])
    if missing.any() and not missing.all():
        raise DataError(f"Edge {edges[missing.argmax()]} has no time, but others have one.")
    return None if missing.all() else times[edges]


def edge_splits(data: Dataset) -> checks.Splits:
    return checks.checked_splits(data, len(predicted_edges(data)), "edge")


def is_split_by_time(data: Dataset) -> bool:
    periods: list[Any] = [_times(data, edges) for edges in edge_splits(data).values()]
    if len(periods) < 2 or periods[0] is None:
        return False
    return all(earlier.max() < later.min() for earlier, later in itertools.pairwise(periods))


def seen_edges(data: Dataset, hidden: Sequence[str] = HELD_OUT) -> np.ndarray:
    """A mask without the edges, of any relation or direction, that join a pair which is `hidden`.

    In a split by time, an edge that has a time is seen if it is earlier than all that is hidden.
    """
    pairs, splits = _unordered(data.graph), edge_splits(data)
    held_out = np.concatenate([splits["train"][:0], *(splits[s] for s in hidden if s in splits)])
    seen = ~np.isin(pairs, pairs[held_out])
    if len(held_out) and is_split_by_time(data):
        times = np.asarray(data.edge_time)
        return np.where(np.isnan(times), seen, times < times[held_out].min())
    return seen


def _unordered(graph: Graph) -> np.ndarray:
    """For each edge, a number that it shares with its reverse and its repeats."""
    return np.minimum(graph.src, graph.dst) * graph.num_dst + np.maximum(graph.src, graph.dst)
