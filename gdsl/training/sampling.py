"""`sample_neighbors` and `negative_edges`: their arguments, and their results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.program.randomness import checked_seed, randomness
from gdsl.graph.graph import Graph
from gdsl.graph.in_edges import ALL, InEdges, Rules, random_bits
from gdsl.graph.neighbour_sampling import Followed, Neighbourhood
from gdsl.graph.routines import run_over
from gdsl.graph.subsets import distinct
from gdsl.graph.times import share_a_dtype
from gdsl.graph.validation import checked_count, checked_ids
from gdsl.io.dataset import Relation
from gdsl.training.edge_times import checked_times, in_edges_by_time

# Draws a rank among the vertices that are not taken, and finds that vertex by bisection. Nothing is
# rejected, so a nearly full row costs no more than an empty one.
_NEGATIVES = f"""
def draw_negatives(task: Int, worker: Int, items: Int, chunk: Int, key: Int, count: Int,
                   targets: Int, src: Int32s, start: Int64s, taken: Int32s, dst: Int64s):
    for i in range(task * chunk, smaller(items, (task + 1) * chunk)):
        row, length = shifted(taken, start[src[i]]), start[src[i] + 1] - start[src[i]]
        for k in range(count):
            {random_bits("key", "i", "k", 3)}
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
    """Vertex i of `graph` is `node_ids[i]` of the whole graph, and edge i is `edge_ids[i]`.

    For a bipartite graph `node_ids` is a pair. For a dict of graphs all three are dicts.
    """

    graph: Any
    node_ids: Any
    edge_ids: Any


def sample_neighbors(
    graph: Graph | Mapping[Relation, Graph],
    seeds: Any,
    fanouts: Sequence[int] | Mapping[Relation, Sequence[int]],
    seed: int | None = None,
    *,
    replace: bool = False,
    edge_time: Any = None,
    seed_time: Any = None,
) -> Sample:
    """Up to `fanouts[0]` in-edges of each seed, up to `fanouts[1]` of each new vertex, and so on.

    A fan-out of -1 takes every in-edge. The seeds come first in `node_ids`, in their order. For a
    dict of graphs, `seeds` is a dict by vertex type, and `fanouts` may be one by relation. With
    times, each seed gets a sample of its own, of edges that are earlier than its time.
    """
    if (edge_time is None) != (seed_time is None):
        raise DataError("Sampling by time needs both `edge_time` and `seed_time`.")
    if isinstance(graph, Mapping):
        return _sampled(graph, seeds, fanouts, seed, replace, edge_time, seed_time, _subscripted)
    is_bipartite, limits = _require_graph(graph)._bipartite, checked_fanouts(fanouts)
    if is_bipartite and len(limits) > 1:
        raise DataError(
            "A bipartite graph's sources have no in-edges, so it takes one fan-out. For more hops, "
            "pass a dict of relations that holds its reverse too."
        )
    relation = "source" if is_bipartite else "target", "", "target"
    if edge_time is not None:
        edge_time, seed_time = {relation: edge_time}, {"target": seed_time}
    graphs, ids, edge_ids = _sampled(
        {relation: graph},
        {"target": seeds},
        limits,
        seed,
        replace,
        edge_time,
        seed_time,
        lambda name, _: name,
    )
    node_ids = (ids["source"], ids["target"]) if is_bipartite else ids["target"]
    return Sample(graphs[relation], node_ids, edge_ids[relation])


def _subscripted(argument: str, key: Hashable) -> str:
    return f"{argument}[{key!r}]"


def _sampled(
    graphs: Mapping[Relation, Graph],
    seeds: Any,
    fanouts: Any,
    seed: int | None,
    replace: bool,
    edge_time: Any,
    seed_time: Any,
    label: Callable[[str, Hashable], str],
) -> Sample:
    """`label` gives the user's name for one entry of an argument."""
    num_nodes, limits = _vertex_counts(graphs), _fanouts_by_relation(fanouts, graphs)
    _require_keys("seeds", seeds, num_nodes, "vertex type")
    first = {
        kind: _checked_vertices(label("seeds", kind), ids, num_nodes[kind])
        for kind, ids in seeds.items()
    }
    edges = {relation: _in_edges(graph) for relation, graph in graphs.items()}
    times = None
    if edge_time is None:
        for kind, ids in first.items():
            _require_distinct(label("seeds", kind), ids)
    else:
        followed = [relation for relation in graphs if any(limits[relation])]
        if len(first) == 1 and not isinstance(seed_time, Mapping):
            seed_time = dict.fromkeys(first, seed_time)
        _require_keys("edge_time", edge_time, graphs, "relation", followed)
        _require_keys("seed_time", seed_time, first, "type of seeds", first)
        for relation in followed:
            name, given = label("edge_time", relation), edge_time[relation]
            edges[relation] = in_edges_by_time(graphs[relation], edges[relation], given, name)
        known = [x.times for x in edges.values() if x.times is not None and len(x.times)]
        parts = [
            checked_times(label("seed_time", kind), seed_time[kind], len(ids), "seeds", known)
            for kind, ids in first.items()
            if len(ids)
        ]
        if parts and not share_a_dtype(*parts):
            kinds = " and ".join(sorted({str(part.dtype) for part in parts}))
            raise DataError(f"`seed_time` mixes {kinds}, which would change a time. Use one dtype.")
        times = np.concatenate(parts) if parts else None
    relations = [Followed(r[0], r[2], edges[r], limits[r]) for r in graphs]
    found = Neighbourhood(
        num_nodes, relations, first, _key(seed), Rules(bool(replace)), times is not None, times
    )
    sample = Sample({}, {kind: found.node_ids(kind) for kind in num_nodes}, {})
    for (relation, graph), sampled in zip(graphs.items(), found.edges):
        counts = found.size(relation[0]), found.size(relation[2])
        is_bipartite = graph._bipartite or relation[0] != relation[2]
        sample.graph[relation] = sampled.graph(counts if is_bipartite else counts[1])
        sample.edge_ids[relation] = sampled.edge_ids
    return sample


def _in_edges(graph: Graph) -> InEdges:
    incoming = graph._grouping("dst")
    return InEdges(incoming.start, incoming.order, incoming.neighbours)


def _vertex_counts(graphs: Mapping[Relation, Graph]) -> dict[Hashable, int]:
    counts: dict[Hashable, int] = {}
    for relation, graph in graphs.items():
        if not isinstance(relation, tuple) or len(relation) != 3:
            raise DataTypeError(f"{relation!r} is no relation: (source type, name, target type).")
        _require_graph(graph, _subscripted("graph", relation))
        for kind, count in ((relation[0], graph.num_src), (relation[2], graph.num_dst)):
            if counts.setdefault(kind, count) != count:
                raise DataError(
                    f"{relation!r} has {count} vertices of type {kind!r}, but elsewhere there are "
                    f"{counts[kind]}. Give each graph `num_nodes=(sources, targets)`."
                )
    return counts


def _fanouts_by_relation(
    fanouts: Any, graphs: Mapping[Relation, Graph]
) -> dict[Relation, list[int]]:
    if not isinstance(fanouts, Mapping):
        return dict.fromkeys(graphs, checked_fanouts(fanouts))
    _require_keys("fanouts", fanouts, graphs, "relation")
    given = {r: checked_fanouts(x, _subscripted("fanouts", r)) for r, x in fanouts.items()}
    hops = max(map(len, given.values()), default=0)
    for relation, limits in given.items():
        if len(limits) < hops:
            raise DataError(
                f"`fanouts[{relation!r}]` has {len(limits)} hops, but another relation has {hops}. "
                "A fan-out of 0 skips a hop."
            )
    return {relation: given.get(relation, [0] * hops) for relation in graphs}


def _require_keys(
    name: str, given: Any, known: Collection[Any], what: str, needed: Collection[Any] = ()
) -> None:
    if not isinstance(given, Mapping):
        raise DataTypeError(f"With a dict of graphs, `{name}` must be a dict by {what}.")
    for key in given:
        if key not in known:
            raise DataError(f"`{name}` names {key!r}, which is no {what}. There are {list(known)}.")
    for key in needed:
        if given.get(key) is None:
            raise DataError(f"`{name}` has no times for {key!r}.")


def _require_distinct(name: str, ids: np.ndarray) -> None:
    ordered = np.sort(ids)
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise DataError(f"`{name}` lists vertex {repeats[0]} more than once.")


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


def checked_fanouts(fanouts: Any, name: str = "fanouts") -> list[int]:
    if np.ndim(fanouts) != 1:
        raise DataTypeError(f"`{name}` is {fanouts!r}, not a count for each hop, as in [10, 5].")
    return [
        ALL if limit == ALL else checked_count(f"{name}[{hop}]", limit)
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


def _require_graph(graph: Any, name: str = "graph") -> Graph:
    if not isinstance(graph, Graph):
        raise DataTypeError(f"`{name}` is a {type(graph).__name__}, not a `gdsl.Graph`.")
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
