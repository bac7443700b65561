"""Seeded random graphs. Each lists every edge in both directions."""

from __future__ import annotations

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.graph.subsets import distinct
from gdsl.graph.validation import checked_count


def community_graph(
    num_nodes: int, communities: int, degree: float = 8.0, mixing: float = 0.2, seed: int = 0
) -> tuple[Graph, np.ndarray]:
    """A graph of equal communities, and each vertex's community.

    The mean degree is about `degree`. A share `mixing` of the edges ends at any vertex at all,
    and the rest stay inside a community. There are no duplicates and no self-loops.
    """
    count = checked_count("num_nodes", num_nodes)
    if not 1 <= checked_count("communities", communities) <= count:
        raise DataError(f"`communities` is {communities}, but it must be from 1 to {count}.")
    if not 0 <= mixing <= 1:
        raise DataError(f"`mixing` is {mixing}, but it must be from 0 to 1.")
    if not 0 <= degree <= count:
        raise DataError(f"`degree` is {degree}, but it must be from 0 to {count}.")
    rng = np.random.default_rng(checked_count("seed", seed))
    # Before ids are shuffled, community c holds the vertices c, c + communities, and so on.
    src = rng.integers(count, size=round(count * degree / 2))
    own = src % communities
    inside = own + communities * rng.integers((count - 1 - own) // communities + 1)
    dst = np.where(rng.random(len(src)) < mixing, rng.integers(count, size=len(src)), inside)
    ids = rng.permutation(count)
    low, high = np.divmod(_distinct_pairs(ids[src], ids[dst], count), count)
    return _both_ways(low, high, count), np.argsort(ids) % communities


def skewed_graph(num_nodes: int, num_edges: int, skew: float = 0.6, seed: int = 0) -> Graph:
    """A graph with hubs: the vertex of rank r has a degree in proportion to about `r ** -skew`.

    Ids and edges are shuffled, so that neighbours do not lie together in memory. There are no
    duplicates and no self-loops, and an odd `num_edges` is rounded down.
    """
    count = checked_count("num_nodes", num_nodes)
    wanted = checked_count("num_edges", num_edges) // 2
    if 4 * wanted > count * (count - 1):
        raise DataError(
            f"`num_edges` is {num_edges}, but a skewed graph of {count} vertices has at most "
            f"{count * (count - 1) // 2}, half of those possible."
        )
    if not 0 <= skew <= 1:
        raise DataError(f"`skew` is {skew}, but it must be from 0 to 1.")
    rng = np.random.default_rng(checked_count("seed", seed))
    weights = rng.permutation(np.arange(1.0, count + 1) ** -skew)
    pairs = np.empty(0, np.int64)
    while len(pairs) < wanted:
        src, dst = rng.choice(count, (2, wanted + wanted // 8 + 8), p=weights / weights.sum())
        pairs = distinct(np.concatenate([pairs, _distinct_pairs(src, dst, count)]))
    low, high = np.divmod(rng.permutation(pairs)[:wanted], max(count, 1))
    return _both_ways(low, high, count)


def _distinct_pairs(src: np.ndarray, dst: np.ndarray, count: int) -> np.ndarray:
    """Each unordered pair of different vertices once, as `low * count + high`."""
    return distinct((np.minimum(src, dst) * count + np.maximum(src, dst))[src != dst])


def _both_ways(low: np.ndarray, high: np.ndarray, count: int) -> Graph:
    return Graph(np.concatenate([low, high]), np.concatenate([high, low]), count)
