"""The cases' inputs, as NumPy arrays that both systems read."""

from __future__ import annotations

import math

import numpy as np
from scipy.spatial import Delaunay, cKDTree

MODELS = ("mesh", "equivariant", "potential", "gated_edges")
LAYERS = ("edge_conv", "message_network", "edge_features", "typed_weights")
WIDTHS = (32, 100, 256)
EDGE_TYPES = 100

Arrays = tuple[np.ndarray, ...]


def both_ways(pairs: np.ndarray) -> np.ndarray:
    return np.unique(np.r_[pairs, pairs[:, ::-1]], axis=0).T.astype(np.int64, order="C")


def triangulated(count: int, rng: np.random.Generator) -> np.ndarray:
    corners = Delaunay(rng.random((count, 2))).simplices
    return both_ways(np.r_[corners[:, :2], corners[:, 1:], corners[:, ::2]])


def molecules(count: int, rng: np.random.Generator) -> Arrays:
    """Trees of 10 to 40 atoms with a few rings: the edges, and each atom's molecule."""
    sizes, pairs = rng.integers(10, 41, count), []
    for start, size in zip(np.cumsum(sizes) - sizes, sizes):
        atoms = np.arange(1, size)
        parents = np.maximum(atoms - rng.integers(1, 4, size - 1), 0)
        pairs += [start + np.c_[atoms, parents], start + np.c_[atoms[5::8], atoms[5::8] - 5]]
    return both_ways(np.concatenate(pairs)), np.repeat(np.arange(count), sizes)


def clusters(count: int, atoms: int, rng: np.random.Generator, cutoff: float = 5.0) -> Arrays:
    """Atoms on jittered grids: positions, the edges within the cutoff, and each atom's cluster."""
    side = math.ceil(atoms ** (1 / 3))
    grid = np.indices((side,) * 3).reshape(3, -1).T[:atoms] * 2.0
    places = [grid + rng.uniform(-0.5, 0.5, grid.shape) for _ in range(count)]
    pairs = [
        k * atoms + cKDTree(p).query_pairs(cutoff, output_type="ndarray")
        for k, p in enumerate(places)
    ]
    position = np.concatenate(places, dtype=np.float32)
    return position, both_ways(np.concatenate(pairs)), np.arange(count).repeat(atoms)


def batches(name: str, scale: float, width: int = 0) -> list[Arrays]:
    """The arguments of the PyTorch model or layer `name`, for each batch."""
    rng, values = np.random.default_rng(0), np.random.default_rng(1)
    if name == "gated_edges":
        return [
            (
                values.integers(20, size=len(owner)),
                edges,
                values.integers(5, size=len(edges.T)),
                owner,
            )
            for edges, owner in (molecules(max(2, int(128 * scale)), rng) for _ in range(12))
        ]
    if name in ("equivariant", "potential"):
        atoms = (clusters(max(1, int(24 * scale)), 64, rng) for _ in range(4))
        return [(values.integers(10, size=len(parts[0])), *parts) for parts in atoms]
    count = max(20, int(10_000 * scale))
    edges = triangulated(count, rng)
    x = values.standard_normal((count, width or 11), np.float32)
    if name == "typed_weights":  # sorted by type, which spares the peer a sort
        types = np.sort(values.integers(EDGE_TYPES, size=len(edges.T)))
        return [(x, edges[:, np.argsort(values.permutation(types), kind="stable")].copy(), types)]
    if name in ("mesh", "edge_features"):
        return [(x, edges, values.standard_normal((len(edges.T), width or 3), np.float32))]
    return [(x, edges)]


def needed_flops(name: str, batch: Arrays) -> int | None:
    """Of a training step's products, once those of a single end run on the vertices."""
    if name not in ("mesh", *LAYERS):
        return None
    (vertices, inputs), edges = batch[0].shape, batch[1].shape[1]
    # The width, and how many square products each vertex and each edge has.
    width, per_vertex, per_edge = {
        "mesh": (128, 6 * 6 + 2, 6 * 3 + 1),
        "edge_conv": (inputs, 2, 1),
        "message_network": (inputs, 2, 2),
    }.get(name, (inputs, 0, 1))
    return 3 * 2 * width**2 * (per_vertex * vertices + per_edge * edges)


def parsed(case: str) -> tuple[str, str, dict[str, int]]:
    """The work, the model's name, and its width if the case gives one."""
    work, name, *width = case.split()
    return work, name, {"width": int(width[0])} if width else {}
