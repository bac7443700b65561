"""PyG's `radius_graph` and `knn_graph`, for where its extension is not installed."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gdsl.errors import DataError
from gdsl.graph import proximity
from gdsl.graph.host_views import as_array
from gdsl.graph.untraced import untraced


@untraced
def radius_graph(
    x: torch.Tensor,
    r: float,
    batch: torch.Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> torch.Tensor:
    """Of too many neighbours PyG keeps any, and this keeps the nearest."""
    points = _points(x)
    graph, _ = proximity.radius_graph(points, float(r), graph_ids=batch)
    src, dst, most = graph.src, graph.dst, max_num_neighbors - loop
    if np.bincount(dst).max(initial=0) > most:
        order = np.lexsort((((points[src] - points[dst]) ** 2).sum(1), dst))
        kept = np.sort(order[np.arange(len(dst)) - np.searchsorted(dst, dst) < most])
        src, dst = src[kept], dst[kept]
    return _edge_index(x, src, dst, loop, flow)


@untraced
def knn_graph(
    x: torch.Tensor,
    k: int,
    batch: torch.Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> torch.Tensor:
    points = _points(x)
    if cosine:
        points = points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-30)
    graph = proximity.knn_graph(points, k - loop, graph_ids=batch)
    return _edge_index(x, graph.src, graph.dst, loop, flow)


def _points(x: torch.Tensor) -> np.ndarray:
    return as_array((x[:, None] if x.ndim == 1 else x).detach().cpu().double(), "x")


def _edge_index(
    x: torch.Tensor, src: np.ndarray, dst: np.ndarray, loop: bool, flow: str
) -> torch.Tensor:
    if flow not in ("source_to_target", "target_to_source"):
        raise DataError(f"`flow` is {flow!r}. Use 'source_to_target' or 'target_to_source'.")
    ends = np.stack([src, dst] if flow == "source_to_target" else [dst, src])
    if loop:
        own = np.arange(len(x))
        ends = np.insert(ends, np.searchsorted(dst, own), own, axis=1)
    return torch.tensor(ends, device=x.device)


def install() -> list[Callable[[], None]]:
    """Put them in the place of those that cannot run. Gives what undoes that."""
    from torch_geometric import typing
    from torch_geometric.nn import pool

    undo: list[Callable[[], None]] = []
    flags: dict[Any, str] = {radius_graph: "WITH_RADIUS", knn_graph: "WITH_KNN"}
    for ours, flag in flags.items():
        # Before `pyg-lib` had them, they came from `torch-cluster`.
        if not getattr(typing, flag, getattr(typing, "WITH_TORCH_CLUSTER", False)):
            theirs = vars(pool)[ours.__name__]
            _rebind(theirs, ours)
            undo.append(functools.partial(_rebind, ours, theirs))
    return undo


def _rebind(old: Any, new: Any) -> None:
    """In every module that has imported it."""
    for name, module in list(sys.modules.items()):
        is_theirs = isinstance(module, types.ModuleType) and name != __name__
        if is_theirs and vars(module).get(old.__name__) is old:
            vars(module)[new.__name__] = new
