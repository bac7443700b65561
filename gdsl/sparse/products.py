"""Products with a sparse matrix. Entry (i, j) is an edge from column j to row i."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import Preparing
from gdsl.frontend.api.layers import edge, vertex
from gdsl.frontend.language import reductions
from gdsl.sparse.matrix import as_matrix


class Semiring(NamedTuple):
    """`multiply(entry, row)` gives each term, and `combine` is as in `gdsl.reduce`."""

    multiply: Callable[[Any, Any], Any]
    combine: Callable[[Any, Any], Any]
    initial: Any


def _reduced(pairs: Any, reduce: Any) -> Any:
    if isinstance(reduce, tuple) and len(reduce) == 3:
        multiply, combine, initial = reduce
        return reductions.reduce(combine, (multiply(a, row) for a, row in pairs), initial)
    if reduce not in ("sum", "mean", "max", "min"):
        raise DataError(f"`reduce` is {reduce!r}. Use 'sum', 'mean', 'max', 'min' or a `Semiring`.")
    return getattr(reductions, reduce)(a * row for a, row in pairs)


@vertex
def _spmm(v: Any, values: Any, X: Any, reduce: Any) -> Any:
    return _reduced([(values[e], X[e.src]) for e in v.in_edges], reduce)


@edge
def _sddmm(e: Any, values: Any, X: Any, Y: Any) -> Any:
    return values[e] * np.sum(X[e.dst] * Y[e.src])


@vertex
def _fusedmm(v: Any, values: Any, X: Any, Y: Any, function: Any, reduce: Any) -> Any:
    return _reduced([(function(_sddmm(e, values, X, Y)), Y[e.src]) for e in v.in_edges], reduce)


def _structure(A: Any, values: Any) -> tuple[Any, Any]:
    matrix = as_matrix(A)
    return matrix._entries, matrix.values if values is None else values


@Preparing
def spmm(A: Any, X: Any, reduce: str | Semiring = "sum", *, values: Any = None) -> Any:
    """`A @ X`, with each row's terms combined by `reduce`.

    `values` stand in for the stored ones, in the order of `Matrix(A).values`, and have a gradient.
    """
    return _spmm(*_structure(A, values), X, reduce)


@Preparing
def sddmm(A: Any, X: Any, Y: Any, *, values: Any = None) -> Any:
    """`A[i, j] * (X[i] @ Y[j])` for each stored entry, in the order of `Matrix(A).values`."""
    return _sddmm(*_structure(A, values), X, Y)


@Preparing
def fusedmm(
    A: Any,
    X: Any,
    Y: Any,
    function: Callable[[Any], Any],
    reduce: str | Semiring = "sum",
    *,
    values: Any = None,
) -> Any:
    """`spmm(A, Y, values=function(sddmm(A, X, Y)))` in one pass. `function` gets one number."""
    return _fusedmm(*_structure(A, values), X, Y, function, reduce)
