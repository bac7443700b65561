"""The graphs that are timed, as folders of arrays that each system's process reads."""

from __future__ import annotations

from pathlib import Path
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


class Problem:
    """Reads an array when it is first asked for, so that a process holds only those it uses."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def __getitem__(self, name: str) -> np.ndarray:
        return np.load(self.folder / f"{name}.npy")

    def matrix(self) -> Any:
        """The edges, from column to row, with random values."""
        count, ends = len(self["y"]), (self["dst"], self["src"])
        values = np.random.default_rng(0).random(len(ends[0]), np.float32)
        return scipy.sparse.csr_array((values, ends), (count, count))

    def data_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.npy"))


def arrays_of(name: str, scale: float) -> dict[str, np.ndarray]:
    """`name` is one of `SHAPES`, or a data set. `scale` shrinks the generated ones."""
    return _generated(name, scale) if name in SHAPES else _loaded(name)


def written(name: str, folder: Path, scale: float) -> Problem:
    folder.mkdir()
    for key, array in arrays_of(name, scale).items():
        np.save(folder / f"{key}.npy", array)
    return Problem(folder)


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


def uniform_matrix(size: int, density: float) -> Any:
    """For the density sweep."""
    rng = np.random.default_rng(0)
    return scipy.sparse.random_array(
        (size, size), density=density, format="csr", dtype="f4", rng=rng
    )


def features(rows: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((rows, width), np.float32)
