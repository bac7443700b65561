"""Neighbour sampling and negative edges.

Every draw is a hash of the seed, the vertex or position that it is for, and its number. So a result
does not depend on how the work is shared among threads.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.program.randomness import checked_seed, randomness
from gdsl.graph.batching import offsets
from gdsl.graph.graph import Graph
from gdsl.graph.routines import run_over
from gdsl.graph.validation import checked_count, checked_ids
from gdsl.native import pool

ALL = -1  # the fan-out that takes every edge

# SplitMix64's finaliser, on signed words. It leaves 63 random bits in `bits`.
_HASH = """\
bits = (key ^ (({owner} << 32) | {draw})) * -7046029254386353131
bits = (bits ^ ((bits >> 30) & 0x3FFFFFFFF)) * -4658895280553007687
bits = (bits ^ ((bits >> 27) & 0x1FFFFFFFFF)) * -7723592293110705685
bits = (bits ^ ((bits >> 31) & 0x1FFFFFFFF)) & 0x7FFFFFFFFFFFFFFF"""


def _hash(owner: str, draw: str, depth: int) -> str:
    return textwrap.indent(_HASH.format(owner=owner, draw=draw), "    " * depth).lstrip()


_PICK = f"""
def pick_edges(task: Int, worker: Int, items: Int, chunk: Int, key: Int, replace: Int,
               frontier: Int32s, start: Int64s, order: Int32s, neighbours: Int32s, first: Int64s,
               edge_ids: Int64s, sources: Int32s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        v = frontier[i]
        degree, count = start[v + 1] - start[v], first[i + 1] - first[i]
        picks = shifted(edge_ids, first[i])  # holds positions among v's edges at first
        if replace:
            for k in range(count):
                {_hash("v", "k", 4)}
                picks[k] = bits % degree
        elif count == degree:
            for k in range(count):
                picks[k] = k
        elif count * count <= 16 * degree:  # Floyd's method, whose cost ignores the degree
            for k in range(count):
                {_hash("v", "k", 4)}
                last = degree - count + k
                pick = bits % (last + 1)
                for earlier in range(k):
                    pick = last if picks[earlier] == pick else pick
                picks[k] = pick
        else:  # keep each edge with the chance that is left to it
            taken = 0
            for k in range(degree):
                {_hash("v", "k", 4)}
                if bits % (degree - k) < count - taken:
                    picks[taken] = k
                    taken += 1
        for k in range(count):
            slot = start[v] + picks[k]
            picks[k] = order[slot]
            sources[first[i] + k] = neighbours[slot]
"""

# An open hash table of positions in `nodes`, so that the cost follows the sample, not the graph.
_RENUMBER = """
def renumber(task: Int, worker: Int, known: Int, count: Int, mask: Int, table: Int32s,
             nodes: Int32s, sources: Int32s, total: Int64s):
    found = 0
    for i in range(known + count):
        v = nodes[i] if i < known else sources[i - known]
        at = ((v * -7046029254386353131) >> 30) & mask
        while table[at] > 0 and nodes[table[at] - 1] != v:
            at = (at + 1) & mask
        if table[at] == 0:
            nodes[found] = v
            found += 1
            table[at] = found
        if i >= known:
            sources[i - known] = table[at] - 1
    total[0] = found
"""

# Draws a rank among the vertices that are not taken, and finds that vertex by bisection. Nothing is
# rejected, so a nearly full row costs no more than an empty one.
_NEGATIVES = f"""
def draw_negatives(task: Int, worker: Int, items: Int, chunk: Int, key: Int, count: Int,
                   targets: Int, src: Int32s, start: Int64s, taken: Int32s, dst: Int64s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        row, length = shifted(taken, start[src[i]]), start[src[i] + 1] - start[src[i]]
        for k in range(count):
            {_hash("i", "k", 3)}
            rank, low, high = bits % (targets - length), 0, length
            while low < high:
                middle = (low + high) >> 1
                if row[middle] - middle <= rank:
                    low = middle + 1
                else:
                    high = middle
            dst[i * count + k] = rank + low
"""


class Sample(NamedTuple):
    """Vertex i of `graph` is `node_ids[i]` of the whole graph, and edge i is `edge_ids[i]`."""

    graph: Graph
    node_ids: np.ndarray
    edge_ids: np.ndarray


def sample_neighbors(
    graph: Graph,
    seeds: Any,
    fanouts: Sequence[int],
    seed: int | None = None,
    *,
    replace: bool = False,
) -> Sample:
    """Up to `fanouts[0]` in-edges of each seed, up to `fanouts[1]` of each new vertex, and so on.

    A fan-out of -1 takes every in-edge. The seeds come first in `node_ids`, in their order.
    """
    _require_graph(graph)._square_ids("sample_neighbors")
    nodes, limits = _checked_vertices("seeds", seeds, graph.num_nodes), checked_fanouts(fanouts)
    if len(nodes) != len(_renumbered(nodes[:0], nodes.copy())):
        values, counts = np.unique(nodes, return_counts=True)
        raise DataError(f"`seeds` lists vertex {values[counts.argmax()]} more than once.")
    key, incoming, done = _key(seed), graph._grouping("dst"), 0
    hops = [(nodes[:0], nodes[:0], np.empty(0, np.int64))]
    for limit in limits:
        frontier, repeats = nodes[done:], replace and limit != ALL
        counts = incoming.start[frontier + 1] - incoming.start[frontier]
        if limit != ALL:
            counts = np.where(counts > 0, limit, 0) if repeats else np.minimum(counts, limit)
        first = offsets(counts)
        length = checked_count("the sample's edge count", first[-1])
        edge_ids, src = np.empty(length, np.int64), np.empty(length, np.int32)
        run_over(
            _PICK, "pick_edges", len(frontier), 8 * length, key, int(repeats), frontier,
            incoming.start, incoming.order, incoming.neighbours, first, edge_ids, src,
        )  # fmt: skip
        dst = np.repeat(np.arange(done, len(nodes), dtype=np.int32), counts)
        done, nodes = len(nodes), _renumbered(nodes, src)
        hops.append((src, dst, edge_ids))
    src, dst, edge_ids = map(np.concatenate, zip(*hops))
    return Sample(Graph(src, dst, len(nodes)), nodes.astype(np.int64), edge_ids)


def negative_edges(graph: Graph, src: Any, count: int = 1, seed: int | None = None) -> np.ndarray:
    """For each of `src`, a row of `count` vertices to which it has no edge, and which are not it.

    Each is drawn uniformly and independently, so a row may repeat a vertex.
    """
    sources = _checked_vertices("src", src, _require_graph(graph).num_src)
    if checked_count("count", count) and (full := num_unlinked(graph, sources) == 0).any():
        raise DataError(
            f"Vertex {sources[full.argmax()]} has an edge to every other vertex, so there is no "
            "negative edge from it. Leave it out of `src`."
        )
    dst = np.empty((len(sources), count), np.int64)
    run_over(
        _NEGATIVES, "draw_negatives", len(sources), 8 * dst.size, _key(seed), count,
        graph.num_dst, sources, *_taken(graph), dst,
    )  # fmt: skip
    return dst


def num_unlinked(graph: Graph, src: np.ndarray) -> np.ndarray:
    """How many negative edges leave each of `src`."""
    start, _ = _taken(graph)
    return graph.num_dst - (start[src + 1] - start[src])


def checked_fanouts(fanouts: Any) -> list[int]:
    if np.ndim(fanouts) != 1:
        raise DataTypeError(f"`fanouts` is {fanouts!r}, not a count for each hop, as in [10, 5].")
    return [
        ALL if limit == ALL else checked_count(f"fanouts[{hop}]", limit)
        for hop, limit in enumerate(fanouts)
    ]


def _taken(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """In CSR form, each source's distinct targets in order, with the source itself among them."""

    def build() -> tuple[np.ndarray, np.ndarray]:
        width = np.int64(max(graph.num_dst, 1))
        loops = np.arange(0 if graph._bipartite else graph.num_dst) * (width + 1)
        pairs = distinct(np.concatenate([graph._ids["src"] * width + graph._ids["dst"], loops]))
        start = np.searchsorted(pairs, np.arange(graph.num_src + 1) * width)
        return start.astype(np.int64), (pairs % width).astype(np.int32)

    return graph._remember("taken", build)


def distinct(values: np.ndarray) -> np.ndarray:
    """As `np.unique`, which hashes integers before it sorts them, and is slower for it."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def _renumbered(nodes: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """`nodes`, and then the new ones among `sources`, which become positions in the result."""
    most = len(nodes) + len(sources)
    table, total = np.zeros(2 << most.bit_length(), np.int32), np.zeros(1, np.int64)
    grown = np.empty(most, np.int32)
    grown[: len(nodes)] = nodes
    pool.call(
        _RENUMBER, "renumber", len(nodes), len(sources), len(table) - 1, table, grown, sources,
        total,
    )  # fmt: skip
    return grown[: total[0]]


def _require_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise DataTypeError(f"`graph` is a {type(graph).__name__}, not a `gdsl.Graph`.")
    return graph


def _checked_vertices(name: str, given: Any, count: int) -> np.ndarray:
    if getattr(given, "dtype", None) == bool:  # noqa: E721
        raise DataTypeError(f"`{name}` is a mask. Pass `np.flatnonzero({name})`.")
    return checked_ids(name, given, count)


def _key(seed: Any) -> int:
    """With no seed, the next key of the stream that `gdsl.seed` restarts."""
    if seed is None:
        return randomness.take(1)[0]
    words = np.random.SeedSequence(checked_seed(seed)).generate_state(1, np.uint64)
    return int(words.view(np.int64)[0])
