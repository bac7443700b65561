"""Elementwise work and products on traced arrays, with NumPy's broadcasting and promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import ShapeError
from gdsl.frontend.arrays import casts, integers
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number, is_number
from gdsl.frontend.arrays.precision import Origin
from gdsl.frontend.arrays.scopes import Scope, meeting
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import BOOL, FLOAT32, INT64, Node
from gdsl.ir.products import linear


def promoted(values: Sequence[Any], least: str = "b") -> list[Tracer]:
    """In one dtype, which is at least of the kind `least`."""
    kind = max([least, *map(kind_of, values)], key="bif".index)
    if kind != "f":
        dtype = INT64 if kind == "i" else BOOL
        tracers = [as_tracer(value, dtype) for value in values]
        return [x if x.dtype == dtype else x.like(ew.cast(x.node, dtype)) for x in tracers]
    tracers = _floats(values)
    if not any(map(casts.is_wide, tracers)) and Origin.ROUNDED in _origins(tracers):
        tracers = list(map(casts.rounded, tracers))
    return list(map(casts.widened, tracers)) if any(map(casts.is_wide, tracers)) else tracers


def _floats(values: Sequence[Any]) -> list[Tracer]:
    dtype = current().float
    return [as_tracer(x, dtype) if is_number(x) else casts.floating(x) for x in values]


def _origins(tracers: Sequence[Tracer]) -> set[Origin]:
    return {current().precision.origin(x.node) for x in tracers if x.dtype == FLOAT32}


def _operands(values: Sequence[Any], least: str, selects: bool) -> tuple[list[Tracer], bool]:
    """`values` promoted, and whether they are float64 only to keep an integer's digits."""
    if least == "f" or "f" in map(kind_of, values):
        tracers = _floats(values)
        origins = _origins(tracers)
        if Origin.EXACT in origins and (selects or Origin.ROUNDED not in origins):
            return list(map(casts.widened, tracers)), not any(map(casts.is_wide, tracers))
    return promoted(values, least), False


def shapes_differ(what: str, tracers: Sequence[Tracer], advice: str = "") -> ShapeError:
    listed = " and ".join(f"{x.name} of shape {x.example_shape}" for x in tracers)
    return ShapeError(f"Cannot {what} {listed}.", advice or "Check the shapes of the arguments.")


def aligned(tracers: Sequence[Tracer]) -> tuple[list[Node], Scope | None]:
    """Nodes whose rows broadcast as the arrays do, and the scope in which they meet."""
    try:
        shape = np.broadcast_shapes(*(x.example_shape for x in tracers))
    except ValueError:
        advice = "Their last axes must agree or be 1. Add an axis with `[:, None]`, or reshape."
        raise shapes_differ("combine", tracers, advice) from None
    if scope := meeting(tracers):
        return [x.within(scope) for x in tracers], scope
    leading = [x for x in tracers if x.ndim == len(shape) and x.example_shape[:1] == shape[:1]]
    space = next((x.rows for x in leading if x.rows), None)
    if space is None:
        return [x.whole() for x in tracers], None
    nodes = []
    for x in tracers:
        if any(x is other for other in leading) and (x.rows or shape[0] != 1):
            nodes.append(node := x.as_rows())
            assert node.space is not None
            current().merge(space, node.space)
        else:
            node = x.whole()
            nodes.append(rows.reshape(node, node.shape[x.ndim == len(shape) :]))
    return nodes, None


def elementwise(
    build: Callable[..., Node], *values: Any, least: str = "b", selects: bool = False
) -> Tracer:
    """An op that only compares or `selects` never has to round an integer that it passes over."""
    tracers, adopts = _operands(values, least, selects)
    nodes, scope = aligned(tracers)
    result = Tracer(build(*nodes), scope)
    return casts.adopted(result) if adopts else integers.typed(result, values)


def as_bool(value: Any) -> Tracer:
    x = casts.finest(value)
    return x.like(ew.cast(x.node, BOOL))


def as_float(value: Any) -> Tracer:
    """In the call's float type, unless it was cast to a wider one."""
    return casts.rounded(casts.floating(value))


def where(condition: Any, a: Any, b: Any) -> Tracer:
    sides, adopts = _operands([a, b], "b", selects=True)
    nodes, scope = aligned([as_bool(condition), *sides])
    result = Tracer(ew.where(*nodes), scope)
    return casts.adopted(result) if adopts else integers.typed(result, [a, b])


def divide(a: Any, b: Any) -> Tracer:
    """No digit of a quotient hangs on the last digits of its divisor, so any integer will do."""
    if kind_of(b) == "i" and not is_number(b) and _origins(_floats([a])) == {Origin.ROUNDED}:
        b = (divisor := as_tracer(b)).like(ew.cast(divisor.node, FLOAT32))
    return elementwise(ew.divide, a, b, least="f")


def power(base: Any, exponent: Any) -> Tracer:
    if isinstance(exponent, Number) and kind_of(exponent) != "f":
        exponent = exponent.pinned()
    is_fixed = isinstance(exponent, int | np.integer)
    if "f" in (kind_of(base), kind_of(exponent)) or (is_fixed and exponent < 0):
        return elementwise(ew.power, base, exponent, least="f")
    if is_fixed:
        return _integer_power(as_tracer(base), int(exponent))
    # A float, since an exponent may be negative, but checked as the integer that NumPy has.
    result = elementwise(ew.power, casts.widened(as_tracer(base)), exponent)
    integers.require_in_range(result, integers.result_type([base, exponent]))
    return casts.as_whole_number(result)


def _integer_power(base: Tracer, exponent: int) -> Tracer:
    if exponent <= 1:
        return base * 1 if exponent else base * 0 + 1
    root = _integer_power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def matmul(left: Any, right: Any) -> Tracer:
    a, b = promoted([left, right], "i")
    if not a.ndim or not b.ndim or a.example_shape[-1] != b.example_shape[-min(b.ndim, 2)]:
        advice = "The last axis of the first must be as long as the first axis of the second."
        raise shapes_differ("take the matrix product of", [a, b], advice)
    if a.node.is_float and _is_weight(b) and not (a.rows and a.ndim == 1):
        weight = b.whole()
        product = linear(
            a.node, rows.reshape(weight, (weight.shape[0], *(weight.shape[1:] or [1])))
        )
        return a.like(rows.reshape(product, (*a.node.shape[:-1], *weight.shape[1:])))
    if a.scope is None and b.scope and b.ndim <= 2 and _is_weight(a) and a.node.is_float:
        return matmul(b.T, Tracer(rows.transpose(a.whole(), range(a.ndim)[::-1]))).T
    if b.ndim == 1:
        total = (a * b).sum(-1)
    elif a.ndim == 1:
        total = (a[:, None] * b).sum(-2)
    else:
        total = (a[..., None] * b[..., None, :, :]).sum(-2)
    return integers.typed(total, [left, right], may_grow=True)


def _is_weight(x: Tracer) -> bool:
    return x.ndim <= 2 and (x.scope is None or x.node.space is None)
