"""Tracks NumPy's integer dtypes. Kernels use 64 bits, and raise where NumPy would wrap around."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.frontend.arrays import fit_checks
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import example_of, is_number
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, INT64, Node, walk
from gdsl.ir.leaves import CONSTANT, INPUT, STOP_GRADIENT, constant_array
from gdsl.ir.relations import GATHER, REDUCE, TOTAL, VIEW

FLOAT32_LIMIT = 2**24  # it holds every integer up to here
_WIDEN = "Widen an operand first, with `.astype(np.int64)`. Then `%` wraps, if that is wanted."
_MOVES = (
    GATHER, VIEW, STOP_GRADIENT, rows.RESHAPE, rows.BROADCAST, rows.TRANSPOSE, rows.SLICE,
    rows.PAD, rows.MAX, rows.MIN,
)  # fmt: skip
_GROWING = (ew.add, ew.subtract, ew.multiply, ew.negative, ew.absolute, ew.floor_divide)


def picked_from(node: Node) -> Sequence[Node]:
    """The operands whose elements it only moves, or chooses among."""
    if node.op in (REDUCE, TOTAL) and node.attrs["reducer"] in (reducers.MAX, reducers.MIN):
        return [node.args[2 if node.op is REDUCE else 0]]
    if node.op in (ew.where, ew.maximum, ew.minimum, rows.CONCAT):
        return node.args[node.op is ew.where :]
    is_promoted = node.op is ew.CAST and node.dtype == INT64 and "declared" not in node.attrs
    return node.args[:1] if node.op in _MOVES or is_promoted else ()


def numpy_type(node: Node) -> np.dtype:
    if node.dtype == BOOL:
        return BOOL
    known = current().precision.integer_types
    if node in known:
        return known[node]
    order = walk([node], known.__contains__, picked_from)
    types = [_own_type(x) for x in order if x in known or not picked_from(x)]
    return _common([dtype for dtype in types if dtype is not None])


def dtype_seen(x: Tracer) -> np.dtype:
    """`x.dtype` in the user's code, which may ask whether an image still holds bytes."""
    trace = current()
    if x.dtype.kind != "i" or trace.effects.functor:
        return x.dtype
    dtype = numpy_type(x.node)
    trace.precision.literal_run_differs |= dtype != INT64  # its integers all have 64 bits
    return dtype if dtype.kind in "iu" else x.dtype


def _own_type(node: Node) -> np.dtype | None:
    """None for a Python integer, which takes the type of what it meets."""
    if node in (known := current().precision.integer_types):
        return known[node]
    if "declared" in node.attrs and not node.is_float:
        return node.attrs["declared"]
    if node.op is CONSTANT and node.size == 1:
        return None
    if node.op is rows.SUM and numpy_type(node.args[0]).kind == "u":
        return np.dtype(np.uint64)
    is_state = node.op is INPUT and node.attrs["port"].kind == "state"
    return node.dtype if is_state or node.dtype == BOOL else INT64


def _common(types: Sequence[np.dtype]) -> np.dtype:
    dtype = np.result_type(BOOL, *types)
    return dtype if dtype.kind in "iu" else INT64


def result_type(operands: Sequence[Any]) -> np.dtype:
    values = [example_of(x) for x in operands]
    scalars = [x.dtype for x in values if isinstance(x, np.generic)]
    return _common([*scalars, *(numpy_type(as_tracer(x).node) for x in values if not is_number(x))])


def typed(result: Tracer, operands: Sequence[Any], may_grow: bool = False) -> Tracer:
    """The `result` of an operation, with the type that NumPy gives it."""
    trace, node = current(), result.node
    if node.dtype != INT64 or trace.effects.functor:  # a functor's arithmetic has 64 bits
        return result
    dtype = result_type(operands)
    if node.op is ew.not_ and dtype.kind == "u" and dtype.itemsize < 8:
        node = ew.xor(node.args[0], np.iinfo(dtype).max)
        trace.precision.literal_run_differs = True  # its integers all have 64 bits
    elif may_grow or node.op in (*_GROWING, ew.not_):
        require_in_range(result, dtype)
    elif not all(_holds(dtype, x) for x in operands if type(x) is int):
        dtype = INT64
    if dtype != INT64 or node.op in _GROWING:
        trace.precision.integer_types[node] = dtype
    return result.like(node)


def _holds(dtype: np.dtype, number: int) -> bool:
    return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def require_in_range(x: Tracer, dtype: np.dtype, advice: str = _WIDEN) -> None:
    if dtype == INT64 or current().effects.functor:
        return
    low, high = np.iinfo(dtype).min, min(np.iinfo(dtype).max, rows.highest(INT64))
    error = fit_checks.Unfit(
        f"{fit_checks.subject(x.node)} comes to {{value}}, which does not fit in {dtype}, where "
        "NumPy would wrap it around.",
        advice,
        current().user_line,
    )
    fit_checks.require(x, ew.or_(ew.less(x.node, low), ew.less(high, x.node)), error)


def in_64_bits(value: Any) -> Any:
    """As NumPy widens small integers before it sums or multiplies along an axis."""
    if isinstance(value, Tracer) and value.dtype.kind == "i" and numpy_type(value.node) != INT64:
        return declared(value, INT64)
    return value


def declared(x: Tracer, dtype: np.dtype, kept: bool = False) -> Tracer:
    """The same integers, of type `dtype` for NumPy. If `kept`, they are returned as integers."""
    return x.like(ew.CAST(x.node, dtype=INT64, declared=dtype, kept=kept))


def is_data(node: Node) -> bool:
    """Whether these integers may be ids or times, whose last digit matters, and not counts."""
    if node.dtype.kind != "i" or numpy_type(node).itemsize <= 2:
        return False
    return any(map(_is_data_source, walk([node], operands=_integer_operands)))


def _integer_operands(node: Node) -> Sequence[Node]:
    if isinstance(node.attrs.get("reducer"), reducers.Winner):
        return ()
    values = node.args[2:] if node.op is REDUCE else picked_from(node) or node.args
    return [x for x in values if x.dtype.kind == "i"]


def _is_data_source(node: Node) -> bool:
    if node.op is CONSTANT:
        return _is_large(constant_array(node))
    if node.op is INPUT:
        is_given = node in current().precision.integer_types
        return is_given or node.attrs["port"].kind in ("scalar", "state")
    return node.op is ew.CAST and node.args[0].is_float


def _is_large(numbers: np.ndarray) -> bool:
    """The two ends of the type only stand in for the items that a maximum leaves out."""
    inside = numbers[
        (numbers != rows.lowest(numbers.dtype)) & (numbers != rows.highest(numbers.dtype))
    ]
    return bool((abs(inside) > FLOAT32_LIMIT).any())
