"""Transforms of a data set's graph that keep its vertex and edge arrays aligned."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.batching import offsets
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import as_array
from gdsl.io.dataset import SPLITS, Dataset

_OF_EDGES = ("edge_attr", "edge_type", "edge_time")


def make_undirected(data: Dataset, only: np.ndarray | None = None) -> None:
    """`only` is a mask of the edges that run both ways, where some do not."""
    before, graph = data.graph.num_edges, data.graph.undirected()
    kept: Any = slice(None)
    if only is not None:
        kept = graph.edge_values(only) | (np.arange(graph.num_edges) < before)
    for name in _OF_EDGES:
        if (values := getattr(data, name)) is not None:
            setattr(data, name, graph.edge_values(values)[kept])
    if only is not None:
        graph = Graph(graph.src[kept], graph.dst[kept], graph.num_nodes)
    data.graph = graph
    data.notes.append(f"Added the {graph.num_edges - before:,} reverse edges that were missing.")
    if data.node_offsets is not None:
        group_by_graph(data, np.repeat(np.arange(data.num_graphs), np.diff(data.node_offsets)))


def with_edges(data: Dataset, kept: np.ndarray) -> Dataset:
    """With only the edges that a mask or an array of ids picks, and no split."""
    graph = Graph(data.graph.src[kept], data.graph.dst[kept], data.graph.num_nodes)
    arrays: dict[str, Any] = dict.fromkeys(SPLITS)
    for name in _OF_EDGES:
        if (array := getattr(data, name)) is not None:
            arrays[name] = as_array(array, name)[kept]
    return dataclasses.replace(data, graph=graph, **arrays)


def group_by_graph(
    data: Dataset, graph_of: np.ndarray, where: Callable[[int], str] = "Edge {}".format
) -> None:
    """Sort vertices and edges by the graph in `data.graph_names` that each vertex belongs to."""
    count, src, dst = len(data.graph_names), data.graph.src, data.graph.dst
    if (crossing := graph_of[src] != graph_of[dst]).any():
        edge = int(crossing.argmax())
        first, second = data.graph_names[graph_of[[src[edge], dst[edge]]]]
        raise DataError(f"{where(edge)} joins a vertex of graph {first} to one of graph {second}.")
    vertices, edges = (np.argsort(keys, kind="stable") for keys in (graph_of, graph_of[src]))
    moved = np.argsort(vertices)
    data.graph = Graph(moved[src[edges]], moved[dst[edges]], len(graph_of))
    orders = {"x": vertices, "ids": vertices} | dict.fromkeys(_OF_EDGES, edges)
    for name, order in orders.items():
        if (values := getattr(data, name)) is not None:
            setattr(data, name, values[order])
    if data.level == "node":
        data.y = None if data.y is None else data.y[vertices]
        for name in SPLITS:
            if (members := getattr(data, name)) is not None:
                setattr(data, name, np.sort(moved[members]))
    data.node_offsets, data.edge_offsets = (
        offsets(np.bincount(keys, minlength=count)) for keys in (graph_of, graph_of[src])
    )
