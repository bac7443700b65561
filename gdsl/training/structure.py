"""Features made from a graph: its edges' directions, types and ages, and its vertices' degrees.

The link task makes them after it has held edges out, so they give none of those away.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.frontend.program.inputs import is_sparse
from gdsl.io.dataset import Dataset
from gdsl.training.joining import Joined

_MOST_TYPE_COLUMNS = 32
_FORGETTING = (0.5, 2, 8)  # an age, in deviations of the times, becomes exp(-rate * age) for each


def with_reverses(data: Dataset) -> Dataset:
    """Typed data has them already."""
    if isinstance(data, Joined):
        return data
    return dataclasses.replace(data, graph=data.graph.undirected(), edge_attr=None)


def with_structure(data: Dataset) -> Dataset:
    """`data`, whose edge features and times are scaled, with all that its edges say.

    An edge gets its features, its age and its type, and lastly its weight in a mean in which every
    type counts alike. A vertex gains its degree in each type, and the mean and the latest of its
    edges. An added reverse is of a type of its own.
    """
    graph, count = with_reverses(data).graph, data.graph.num_edges
    types = max(len(data.relation_names), 1)
    edge_type = np.zeros(count, np.int64) if data.edge_type is None else np.asarray(data.edge_type)
    recency = _recency(data)
    values = np.column_stack([recency, *([] if data.edge_attr is None else [data.edge_attr])])
    if not isinstance(data, Joined):
        values, recency = graph.edge_values(values), graph.edge_values(recency)
        edge_type = graph.edge_values(edge_type) + types * (np.arange(graph.num_edges) >= count)
        types *= 2

    edges = np.arange(graph.num_edges)
    entries = np.ones(len(edges), np.float32), (graph.dst, edges)
    into = scipy.sparse.csr_matrix(entries, (graph.num_dst, len(edges)))
    known, values, codes = ~np.isnan(values), np.nan_to_num(values), _codes(types)[edge_type]
    means = (into @ values) / np.maximum(into @ known.astype(np.float32), 1)
    latest = np.zeros((graph.num_dst, recency.shape[1]), np.float32)
    np.fmax.at(latest, graph.dst, recency)
    _, group, sizes = np.unique(graph.dst * types + edge_type, False, True, True)
    x = _beside(data.x, np.column_stack([np.log1p(into @ codes) / 2, means, latest]))
    edge_attr = np.column_stack([values, codes, 1 / sizes[group]]).astype(np.float32)
    return dataclasses.replace(data, graph=graph, x=x, edge_attr=edge_attr)


def _recency(data: Dataset) -> np.ndarray:
    """From 1 for its graph's latest edge, so that it means the same when time has moved on."""
    if data.edge_time is None:
        return np.zeros((data.graph.num_edges, 0), np.float32)
    starts = [0] if data.node_offsets is None else data.node_offsets
    member = np.searchsorted(starts, data.graph.dst, "right") - 1
    now = np.full(len(starts), np.nan)
    np.fmax.at(now, member, data.edge_time)
    return np.exp(np.outer(data.edge_time - now[member], _FORGETTING)).astype(np.float32)


def _codes(types: int) -> np.ndarray:
    """One-hot, or for many types a fixed pattern of bits, so that an edge's row stays short."""
    if types <= _MOST_TYPE_COLUMNS:
        return np.eye(types, dtype=np.float32)
    return (np.random.default_rng(0).random((types, _MOST_TYPE_COLUMNS)) < 0.25).astype(np.float32)


def _beside(x: Any, more: np.ndarray) -> Any:
    if is_sparse(x):
        return scipy.sparse.hstack([x, scipy.sparse.csr_matrix(more)], "csr", np.float32)
    return np.column_stack([x, more]).astype(np.float32)
