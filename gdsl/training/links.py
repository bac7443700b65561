"""Link prediction: holding edges out, and telling them from pairs that are no edge."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.nn.module import Module
from gdsl.training import checks
from gdsl.training.feeds import OneGraph
from gdsl.training.objectives import Links
from gdsl.training.sampling import distinct, negative_edges, num_unlinked
from gdsl.training.task import SEEDS_IN_A_BATCH, Examples, Minibatch, Options, Task, output_width

SHARES = (0.85, 0.05, 0.1)


def with_edge_split(data: Dataset, shares: Sequence[float] = SHARES, seed: int = 0) -> Dataset:
    """`data` with its edges in three splits, unless they are already.

    All the edges between two vertices go to one split, whichever way they run.
    """
    if data.level == "edge":
        return data
    if data.level == "graph":
        raise DataError("The link task needs one graph, but the data holds many.")
    edges = np.flatnonzero(data.graph.src != data.graph.dst)
    pairs, pair_of = np.unique(_unordered(data.graph)[edges], return_inverse=True)
    val, test = (max(round(share * len(pairs)), int(share > 0)) for share in shares[1:])
    if val + test >= len(pairs):
        raise DataError(f"Only {len(pairs)} pairs of vertices are linked: too few to split.")
    place = np.random.default_rng(seed).permutation(len(pairs))[pair_of]
    masks = place >= val + test, place < val, (place >= val) & (place < val + test)
    parts: dict[str, Any] = {name: edges[mask] for name, mask in zip(SPLITS, masks)}
    return dataclasses.replace(data, level="edge", y=None, class_names=(), **parts)


def without_held_out(data: Dataset) -> Dataset:
    """What a model may see: no edge, in either direction, joins a validation or a test pair."""
    graph, pairs = data.graph, _unordered(data.graph)
    splits = checks.checked_splits(data, graph.num_edges, "edge")
    held_out = [pairs[ids] for name, ids in splits.items() if name != "train"]
    kept = np.flatnonzero(~np.isin(pairs, np.concatenate([pairs[:0], *held_out])))
    visible = Graph(graph.src[kept], graph.dst[kept], graph.num_nodes)
    edge_attr = None if data.edge_attr is None else as_array(data.edge_attr, "edge_attr")[kept]
    return Dataset(visible, data.x, edge_attr=edge_attr)


def is_directed(graph: Graph) -> bool:
    return graph.undirected().num_edges > graph.num_edges


def roles(embeddings: Any, directed: bool) -> tuple[Any, Any]:
    """Each vertex's row as a source, and as a target. A pair's logit is their dot product."""
    half = embeddings.shape[1] // 2
    return (embeddings[:, :half], embeddings[:, half:]) if directed else (embeddings, embeddings)


@jit
def pair_logits(model: Module, src: Any, dst: Any, directed: bool, *inputs: Any) -> Any:
    sources, targets = roles(model(*inputs), directed)
    return (sources[src] * targets[dst]).sum(-1)


class LinkTask(Task):
    """Whether two vertices are linked, from the embeddings that `model(graph, x)` gives."""

    forward = staticmethod(pair_logits)

    def __init__(self, model: Module, data: Dataset, options: Options) -> None:
        super().__init__(options, None if options.fanouts is None else SEEDS_IN_A_BATCH)
        if options.class_weights:
            raise DataError("The link task draws one negative for each edge, and needs no weights.")
        data = with_edge_split(data)
        self.feed, self.objective = OneGraph(model, without_held_out(data)), Links()
        self.directed = is_directed(data.graph)
        width = output_width(model, self.feed.whole, "(vertices, width)")
        if self.directed and width % 2:
            raise DataError(
                f"The model gives {width} numbers for each vertex, but a directed graph needs an "
                "even number: half for the vertex as a source, and half as a target."
            )
        given = checks.checked_splits(data, data.graph.num_edges, "edge")
        self._positives = {name: self._pairs(data.graph, ids) for name, ids in given.items()}
        self._positives["train"] = self._pairs(self.feed.graph, slice(None))
        self.splits = {name: np.arange(len(p)) for name, p in self._positives.items() if len(p)}
        if "train" not in self.splits:
            raise DataError("No edge between two different vertices is left to train on.")
        # Training avoids only the edges that it may see: to avoid the others would reveal them.
        self._negatives, unlinked = _Negatives(self.feed.graph), _Negatives(data.graph)
        self._scored = {
            name: _labelled(pairs, unlinked.draw(len(pairs), SPLITS.index(name)))
            for name, pairs in self._positives.items()
            if name != "train"
        }

    def _pairs(self, graph: Graph, edges: Any) -> np.ndarray:
        """A row for each link among `edges`, however often it is listed. Loops are not links."""
        keys = graph.src * graph.num_dst + graph.dst if self.directed else _unordered(graph)
        pairs = np.stack(np.divmod(distinct(keys[edges]), graph.num_dst), 1)
        return pairs[pairs[:, 0] != pairs[:, 1]]

    def examples(self, batch: Minibatch) -> Examples:
        negatives = self._negatives.draw(len(batch.ids), batch.key)
        ends, targets = _labelled(self._positives["train"][batch.ids], negatives)
        inputs = self.feed.whole
        if self.options.fanouts is not None:
            seeds = distinct(ends.ravel())
            ends = np.searchsorted(seeds, ends)
            inputs = self.feed.around(seeds, self.options.fanouts, batch.key + 1)
        return Examples(targets, (*ends, self.directed, *inputs))

    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        ends, targets = self._scored[split]
        return pair_logits(model, *ends, self.directed, *self.feed.whole), targets


class _Negatives:
    """Pairs that are no edge of `graph`: any source that has one, and then any of its targets."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._sources = np.flatnonzero(num_unlinked(graph, np.arange(graph.num_src)))
        if not len(self._sources):
            raise DataError("Every pair of vertices is linked, so there is no link to predict.")

    def draw(self, count: int, key: int) -> np.ndarray:
        src = np.random.default_rng([key, 1]).choice(self._sources, count)
        return np.stack([src, negative_edges(self._graph, src, seed=key)[:, 0]], 1)


def _labelled(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of sources and a row of targets, and whether each pair is an edge."""
    ends = np.ascontiguousarray(np.concatenate([positives, negatives]).T)
    return ends, np.arange(ends.shape[1]) < len(positives)


def _unordered(graph: Graph) -> np.ndarray:
    """For each edge, a number that it shares with its reverse and its repeats."""
    return np.minimum(graph.src, graph.dst) * graph.num_dst + np.maximum(graph.src, graph.dst)
