"""Top-k recommendation: each source's best unlinked targets, and their recall and NDCG."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse

from gdsl.graph.graph import Graph

METRICS = ("recall", "ndcg")
_SCORES_AT_ONCE = 1 << 22


class TopLists(NamedTuple):
    """A row for each source, best first. Where too few targets are left, scores are -inf."""

    targets: np.ndarray
    scores: np.ndarray


def top_lists(
    sources: np.ndarray, targets: np.ndarray, known: Graph, rows: np.ndarray, top: int
) -> TopLists:
    """For the `rows` of `sources`, by dot product. `known` has the links to leave out."""
    linked = _matrix(known if isinstance(known.num_nodes, tuple) else known.with_self_loops())
    top, step = min(top, len(targets)), max(1, _SCORES_AT_ONCE // len(targets))
    lists = TopLists(
        np.empty((len(rows), top), np.int64), np.empty((len(rows), top), targets.dtype)
    )
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        costs = -sources[some] @ targets.T
        costs[linked[some].nonzero()] = np.inf
        best = np.sort(np.argpartition(costs, top - 1, 1)[:, :top], 1)
        best = np.take_along_axis(best, np.take_along_axis(costs, best, 1).argsort(1, "stable"), 1)
        lists.targets[first : first + step] = best
        lists.scores[first : first + step] = -np.take_along_axis(costs, best, 1)
    return lists


def recall_and_ndcg(lists: TopLists, rows: np.ndarray, truth: Graph) -> dict[str, float]:
    """The means over `rows`, each of which has a link in `truth`."""
    wanted = _matrix(truth)[rows]
    hits = wanted[np.arange(len(rows))[:, None], lists.targets].toarray() & (lists.scores > -np.inf)
    counts, gains = np.diff(wanted.indptr), 1 / np.log2(np.arange(hits.shape[1]) + 2)
    ideal = np.cumsum(gains)[np.minimum(counts, len(gains)) - 1]
    return {
        "recall": float(np.mean(hits.sum(1) / counts)),
        "ndcg": float(np.mean(hits @ gains / ideal)),
    }


def _matrix(graph: Graph) -> scipy.sparse.csr_matrix:
    entries = np.ones(graph.num_edges, bool), (graph.src, graph.dst)
    return scipy.sparse.csr_matrix(entries, (graph.num_src, graph.num_dst))
