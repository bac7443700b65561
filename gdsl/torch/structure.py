"""Graphs from an `edge_index` or a sparse tensor. Each is remembered with the tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.graph import Graph
from gdsl.graph.host_views import host_view
from gdsl.graph.remembered import remembered


def _graph(src: Any, dst: Any, sources: int, targets: int) -> Graph:
    return Graph(src, dst, sources if sources == targets else (sources, targets))


def _with_loops(ends: Any, count: int, replace: bool) -> np.ndarray:
    """In PyG's order: the other edges, and then a self-loop for each of `count` vertices."""
    if replace and (is_loop := ends[0] == ends[1]).any():
        ends = np.compress(~is_loop, ends, axis=1)
    looped = np.empty((2, len(ends[0]) + count), np.int64)
    looped[:, : len(ends[0])], looped[:, len(ends[0]) :] = ends, np.arange(count)
    return looped


def _with_loops_on_gpu(ends: torch.Tensor, count: int) -> torch.Tensor:
    """As `_with_loops` with `replace`."""
    loops = torch.arange(count, device=ends.device).expand(2, count)
    return torch.cat([ends[:, ends[0] != ends[1]].long(), loops], 1)


def of_edge_index(
    edge_index: torch.Tensor, sources: int, targets: int, flip: bool, loops: int | None = None
) -> Graph:
    """With `loops`, the first so many vertices get one self-loop, in place of any there are."""

    def build() -> Graph:
        ends: Any
        if edge_index.is_cuda:
            ends = edge_index.as_tensor() if hasattr(edge_index, "as_tensor") else edge_index
            ends = ends if loops is None else _with_loops_on_gpu(ends, loops)
        else:
            ends = host_view(edge_index, "edge_index")
            ends = ends if loops is None else _with_loops(ends, loops, replace=True)
        return _graph(ends[int(flip)], ends[int(not flip)], sources, targets)

    return remembered(edge_index, [edge_index], (sources, targets, flip, loops), build)


def checked_matrix(matrix: Any, name: str, linear: bool = False) -> torch.Tensor:
    """Duplicates in COO are summed, unless the use is `linear` and needs no gradient."""
    layouts = (torch.sparse_csr, torch.sparse_coo, torch.sparse_csc)
    if not isinstance(matrix, torch.Tensor) or matrix.layout not in layouts:
        kind = getattr(matrix, "layout", type(matrix).__name__)
        raise DataTypeError(f"`{name}` must be a CSR, COO or CSC tensor, not {kind}.")
    if matrix.ndim != 2 or matrix.dense_dim():
        raise DataError(
            f"`{name}` must be a matrix with one number in each entry, but its shape is "
            f"{tuple(matrix.shape)}."
        )
    if matrix.layout is torch.sparse_coo and (matrix.requires_grad or not linear):
        return matrix.coalesce()
    return matrix


def values_of(matrix: torch.Tensor) -> torch.Tensor:
    is_raw = matrix.layout is torch.sparse_coo and not matrix.is_coalesced()
    return matrix._values() if is_raw else matrix.values()


def of_matrix(matrix: torch.Tensor, loops: str | None = None) -> Graph:
    """An edge from the column to the row of each stored value, in their order.

    `loops` may "add" the diagonal behind those, or "replace" it, which also merges duplicates.
    """
    layout, (targets, sources) = matrix.layout, matrix.shape
    if layout is torch.sparse_coo:
        parts = [matrix._indices()]
    elif layout is torch.sparse_csr:
        parts = [matrix.crow_indices(), matrix.col_indices()]
    else:
        parts = [matrix.ccol_indices(), matrix.row_indices()]

    def build() -> Graph:
        arrays = [host_view(part, "matrix") for part in parts]
        ends: Any = arrays[0] if layout is torch.sparse_coo else _expanded(*arrays)
        ends = ends[::-1] if layout is torch.sparse_csc else ends
        if loops == "replace":
            keys = ends[0].astype(np.int64) * sources + ends[1]
            if (keys[1:] <= keys[:-1]).any():
                ends = np.take(ends, np.unique(keys, return_index=True)[1], axis=1)
        if loops:
            ends = _with_loops(ends, min(sources, targets), loops == "replace")
        return _graph(ends[1], ends[0], sources, targets)

    return remembered(matrix, parts, (sources, targets, loops), build)


class Entries(NamedTuple):
    """A sparse tensor, as `gdsl.sparse` reads a `Matrix`."""

    graph: Graph
    values: torch.Tensor

    @property
    def _entries(self) -> Graph:
        return self.graph


def entries_of(matrix: torch.Tensor, name: str) -> Entries:
    """In CSR order, with duplicates summed."""
    matrix = checked_matrix(matrix, name)
    matrix = matrix.to_sparse_csr() if matrix.layout is torch.sparse_csc else matrix
    return Entries(of_matrix(matrix), values_of(matrix))


def _expanded(starts: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.diff(starts)
    if starts[:1].tolist() != [0] or lengths.min(initial=0) < 0 or starts[-1] != len(others):
        raise DataError(f"The matrix's offsets do not rise from 0 to its {len(others)} entries.")
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), others
