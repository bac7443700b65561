"""The benchmark graphs and features, as arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import gdsl
from gdsl.errors import DataError
from gdsl.graph.generators import skewed_graph


class Shape(NamedTuple):
    vertices: int
    edges: int
    features: int
    classes: int
    density: float = 1.0  # of the features


SHAPES = {
    "tiny": Shape(100, 500, 64, 8),
    "small": Shape(20_000, 89_000, 500, 7, 0.1),
    "medium": Shape(169_000, 2_300_000, 128, 40),
    "large": Shape(233_000, 11_600_000, 602, 41),
    "large-tenth": Shape(233_000, 1_160_000, 602, 41),
    "star": Shape(1_000_001, 2_000_000, 16, 8),
}


# From `np.load`, it reads an array when asked for it, so that a process holds only those it uses.
Problem = Mapping[str, np.ndarray]


def matrix(problem: Problem) -> Any:
    """The edges, from column to row, with random values."""
    count, ends = len(problem["y"]), (problem["dst"], problem["src"])
    values = np.random.default_rng(0).random(len(ends[0]), np.float32)
    return scipy.sparse.csr_array((values, ends), (count, count))


def arrays_of(name: str, scale: float) -> dict[str, np.ndarray]:
    """`name` is one of `SHAPES`, or a data set. `scale` shrinks the generated ones."""
    return _generated(name, scale) if name in SHAPES else _loaded(name)


def _generated(name: str, scale: float) -> dict[str, np.ndarray]:
    shape, rng = SHAPES[name], np.random.default_rng(0)
    count = max(round(shape.vertices * scale), 100) if name != "tiny" else shape.vertices
    if name == "star":
        graph = gdsl.Graph(np.arange(1, count), np.zeros(count - 1, int)).undirected()
    else:
        edges = shape.edges * count // shape.vertices
        graph = skewed_graph(count, min(edges, count * count // 8))
    x = rng.standard_normal((count, shape.features), np.float32)
    if shape.density < 1:
        x *= rng.random(x.shape, np.float32) < shape.density
    y, train = rng.permutation(count) % shape.classes, np.sort(rng.permutation(count)[: count // 2])
    return {**_ends(graph), "x": x, "y": y, "train": train}


def _loaded(name: str) -> dict[str, np.ndarray]:
    data: Any = gdsl.load_dataset(name)
    if data.x is None or data.y is None or data.y.shape != (data.graph.num_nodes,):
        raise DataError(f"{name} needs features, and a class for each vertex.")
    x = data.x.toarray() if scipy.sparse.issparse(data.x) else data.x
    train = np.arange(len(x))[data.train]
    y = np.maximum(data.y, 0).astype(np.int64)
    return {**_ends(data.graph), "x": x.astype(np.float32), "y": y, "train": train}


def _ends(graph: Any) -> dict[str, np.ndarray]:
    return {"src": graph.src.astype(np.int32), "dst": graph.dst.astype(np.int32)}


def features(rows: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((rows, width), np.float32)
