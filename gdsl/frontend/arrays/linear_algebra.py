"""NumPy's functions of small matrices, unrolled into products and selections."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import arithmetic, shaping
from gdsl.frontend.arrays.arithmetic import where
from gdsl.frontend.arrays.casts import floating
from gdsl.frontend.arrays.tracer import Tracer, as_tracer


def _square(name: str, a: Any, largest: float) -> tuple[Tracer, int]:
    x = floating(a)
    if x.ndim < 2 or x.example_shape[-1] != x.example_shape[-2]:
        raise arithmetic.shapes_differ(f"apply `{name}` to", [x], "It needs a square matrix.")
    n = operator.index(x.shape[-1])
    if not 0 < n <= largest:
        raise CompileError(
            f"gdsl compiles `{name}` for up to {largest} rows, but {x.name} has {n}.",
            "Compute it outside, or use a few steps of an iteration.",
        )
    return x, n


def _det(a: Any) -> Any:
    """By cofactors, which divide by nothing, so a singular matrix has its gradient too."""
    x, n = _square("det", a, 4)

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Any:
        if not columns:
            return 1
        others = [columns[:i] + columns[i + 1 :] for i in range(len(columns))]
        terms = (x[..., n - len(columns), c] * minor(rest) for c, rest in zip(columns, others))
        return sum(-term if i % 2 else term for i, term in enumerate(terms))

    return minor(tuple(range(n)))


def _solve(a: Any, b: Any) -> Any:
    """Gauss-Jordan elimination, with the largest pivot in each column."""
    (x, n), right = _square("solve", a, 8), floating(b)
    if right.ndim == 1:
        return _solve(x, right[:, None])[..., 0]
    sides = x + np.zeros_like(right[..., :1]), right + np.zeros_like(x[..., :1])
    table, places = shaping.concatenate(sides, -1), np.arange(n)[:, None]
    for i in range(n):
        best = where(places >= i, abs(table[..., i : i + 1]), -1).argmax(-2)
        is_best = best[..., None] == places
        pivot = where(is_best, table, 0).sum(-2, keepdims=True)
        table = where(is_best, table[..., i : i + 1, :], table)
        pivot = pivot / pivot[..., i : i + 1]
        table = where(places == i, pivot, table - table[..., i : i + 1] * pivot)
    return table[..., n:]


def _inv(a: Any) -> Any:
    x, n = _square("inv", a, 8)
    return _solve(x, np.eye(n))


def _matrix_power(a: Any, n: Any) -> Any:
    (x, size), n = _square("matrix_power", a, np.inf), operator.index(n)
    if n <= 0:
        return _matrix_power(_inv(x), -n) if n else np.zeros_like(x) + np.eye(size)
    if n == 1:
        return x.copy()
    even = _matrix_power(x @ x, n // 2)
    return even @ x if n % 2 else even


def _kron(a: Any, b: Any) -> Any:
    ndim = max(as_tracer(x).ndim for x in (a, b))
    a, b = (as_tracer(x)[(*[None] * (ndim - as_tracer(x).ndim), ...)] for x in (a, b))
    terms = a[(slice(None), None) * ndim] * b[(None, slice(None)) * ndim]
    return terms.reshape([operator.index(m) * operator.index(n) for m, n in zip(a.shape, b.shape)])


FUNCTIONS: dict[Any, Any] = {
    np.linalg.det: _det,
    np.linalg.inv: _inv,
    np.linalg.solve: _solve,
    np.linalg.matrix_power: _matrix_power,
    np.linalg.multi_dot: lambda arrays: functools.reduce(arithmetic.matmul, arrays),
    np.kron: _kron,
}
