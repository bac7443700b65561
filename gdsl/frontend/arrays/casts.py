"""Conversions between number types: the user's own, and those to the call's float type."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError, SourceLine
from gdsl.frontend.arrays import fit_checks, integers
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.integers import FLOAT32_LIMIT
from gdsl.frontend.arrays.precision import Origin
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, traced_dtype
from gdsl.frontend.program import inputs
from gdsl.frontend.program.recorder import Source
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import FLOAT32, FLOAT64, INT64, Node, walk
from gdsl.ir.leaves import INPUT

_WIDEN = (
    "Cast the integers with `.astype(np.float64)`, which widens all that is computed from them, or "
    "subtract an origin from them first. `.astype(np.float32)` accepts the rounding."
)
_KEEP = "To keep it an integer, return it with `.astype(np.int64)`."


def note_input(node: Node, source: Source) -> None:
    """Remember the dtype of the array at `source`, which kernels may read as another."""
    trace, port = current(), node.attrs["port"]
    given = trace.recorder.value(source).dtype.newbyteorder("=")

    def unrounded() -> Node:
        twin = dataclasses.replace(port, type=port.type._replace(dtype=FLOAT64))
        trace.captured.update([twin] if port in trace.captured else [])
        array = trace.recorder.call(inputs.prepared, source, trace.recorder.hold(FLOAT64))
        return trace.add_input(twin, array)

    if given.kind in "iu":
        trace.precision.integer_types[node] = given
    elif (given, node.dtype) == (FLOAT64, FLOAT32):
        trace.precision.unrounded[node] = unrounded


def is_wide(value: Any) -> bool:
    """Whether it is a float64 value in a float32 call."""
    return isinstance(value, Tracer) and value.dtype == FLOAT64 and current().float == FLOAT32


def floating(value: Any) -> Tracer:
    """As floats. Integer data keep their digits until they are `rounded`."""
    x = as_tracer(value)
    if x.dtype.kind == "f":
        return x
    if current().float == FLOAT32 and integers.is_data(x.node):
        return x.like(ew.ADOPT(ew.cast(x.node, FLOAT64), dtype=FLOAT32))
    return x.like(ew.cast(x.node, current().float))


def widened(x: Tracer) -> Tracer:
    return x if x.dtype == FLOAT64 else x.like(current().precision.widened(x.node))


def finest(value: Any) -> Tracer:
    x = as_tracer(value)
    return widened(x) if current().precision.is_exact(x.node) else x


def adopted(x: Any) -> Tracer:
    """A float64 value that takes the call's type, as a Python float does, once it meets that."""
    return x.like(ew.ADOPT(x.node, dtype=FLOAT32)) if is_wide(x) else x


def as_whole_number(x: Tracer) -> Tracer:
    """A float64 value that NumPy has as an integer, so that rounding it raises."""
    current().precision.whole_numbers.add(x.node)
    return adopted(x)


def python_float(value: Any) -> Tracer:
    """`float(value)`"""
    x = floating(value)
    return x if is_wide(x) or is_weak(x) else adopted(widened(x))


def python_number(x: Tracer) -> Tracer:
    """`x.item()`"""
    return python_float(x) if x.dtype.kind == "f" else integers.in_64_bits(x)


def is_weak(x: Tracer) -> bool:
    return x.dtype == FLOAT32 and current().precision.origin(x.node) is Origin.WEAK


def rounded(x: Tracer, advice: str = _WIDEN) -> Tracer:
    """`x` for work in float32. The call raises if that loses the last digits of an integer."""
    trace = current()
    if not trace.precision.is_exact(x.node):
        return x
    wide = widened(x)
    if trace.effects.functor:  # which computes as NumPy does, since its effects cannot be undone
        return wide
    _require_digits(wide, advice)
    return x.like(ew.cast(wide.node, FLOAT32))


def _require_digits(wide: Tracer, advice: str) -> None:
    """A large float is like any other, unless it comes from integers that are large too."""
    node, only_if = wide.node, None
    if not _is_integer(node):
        sources = filter(_is_large_source, walk([node], operands=_wide_operands))
        large = [fit_checks.anywhere(_is_beyond_float32(x)) for x in sources]
        if not large:
            return
        only_if = ew.not_(ew.all_of(list(map(ew.not_, large))))
    changes = ew.not_equal(ew.cast(ew.cast(node, FLOAT32), FLOAT64), node)
    changes = ew.and_(changes, _is_no_filler(node))
    error = _too_long(node, advice, current().user_line)
    fit_checks.require(wide, ew.and_(_is_beyond_float32(node), changes), error, only_if)


def _is_no_filler(node: Node) -> Node:
    """A large integer that the code itself spells out, as for a mask, rounds like any literal."""

    def whole_operands(part: Node) -> Sequence[Node]:
        return [x for x in part.args if x.dtype.kind == "i" or x.dtype == FLOAT64]

    parts = walk([node], operands=whole_operands)
    numbers = {abs(n) for x in parts if (n := rows.uniform_value(x)) is not None}
    size = ew.absolute(node)
    return ew.all_of([ew.not_equal(size, n) for n in sorted(numbers) if FLOAT32_LIMIT < n < 2**63])


def _is_beyond_float32(node: Node) -> Node:
    return ew.less(FLOAT32_LIMIT, ew.absolute(node))


def _wide_operands(node: Node) -> Sequence[Node]:
    return [x for x in node.args if x.dtype == FLOAT64]


def _is_integer(node: Node) -> bool:
    is_converted = node.op is ew.CAST and integers.is_data(node.args[0])
    return is_converted or node in current().precision.whole_numbers


def _is_large_source(node: Node) -> bool:
    """A formula of a step counter, as in Adam, is not worth a check in every step."""
    ports = (x.attrs["port"] for x in walk([node]) if x.op is INPUT)
    return _is_integer(node) and not all(p.kind == "state" and not p.type.shape for p in ports)


def _too_long(node: Node, advice: str, line: SourceLine | None) -> fit_checks.Unfit:
    problem = f"{fit_checks.subject(node)} is {{value}}, which {current().float} cannot hold."
    return fit_checks.Unfit(problem, advice, line or node.line)


def returned(value: Any) -> Tracer:
    """A result, whose floats have the call's type."""
    x = as_tracer(value)
    advice = (
        "Return it with `.astype(np.int64)` to keep it whole, or `.astype(np.float32)` to round it."
    )
    if not is_wide(x):
        return rounded(x, advice)
    current().precision.literal_run_differs |= x.scope is None
    _require_picked_digits(x, advice)
    return x.like(ew.cast(x.node, FLOAT32))


def _require_picked_digits(wide: Tracer, advice: str) -> None:
    if any(map(_is_integer, walk([wide.node], operands=integers.picked_from))):
        _require_digits(wide, advice)


def row_result(x: Tracer, stays_wide: bool) -> Node:
    """What a decorated function gives. Its integers are features, unless they were cast."""
    node, dtype = x.node, current().float
    if node.dtype.kind != "i":
        return (finest(x) if stays_wide else returned(x)).node
    picks = walk([node], operands=integers.picked_from)
    if any(part.attrs.get("kept") for part in picks):
        return node
    dtype = FLOAT64 if stays_wide else dtype
    converted, whole = ew.cast(node, dtype), ew.cast(node, INT64)
    is_small = integers.numpy_type(node).itemsize <= 2
    if not is_small and (dtype == FLOAT32 or integers.is_data(node)):
        changes = ew.not_equal(ew.cast(converted, INT64), whole)
        wrong = ew.and_(ew.or_(changes, ew.less_equal(2.0**63, converted)), _is_no_filler(whole))
        fit_checks.require(x, wrong, _too_long(node, _KEEP, None))
    return converted


def stored(x: Tracer, dtype: np.dtype) -> Tracer:
    """`x` for a parameter or a buffer of `dtype`. The call raises if an integer does not fit."""
    advice = "Keep it in a buffer of `np.int64`, or accept the rounding with `.astype(np.float32)`."
    if dtype == FLOAT32 and not is_wide(x):
        x = rounded(floating(x), advice)
    elif dtype == FLOAT32:
        _require_picked_digits(x, advice)
    elif dtype.kind == "i":
        x = finest(x)
        if x.dtype != dtype and dtype != INT64:
            x = x.like(ew.cast(x.node, INT64))
            integers.require_in_range(x, dtype, "Keep it in a buffer of `np.int64`.")
    return x.like(ew.cast(x.node, dtype))


def receiving(target: Tracer, value: Any) -> Tracer:
    """`target`, as `value` is assigned into it. In NumPy, `np.zeros(3)` holds a float64."""
    return widened(target) if is_wide(value) and is_weak(target) else target


def converted(x: Tracer, dtype: Any) -> Tracer:
    """`x.astype(dtype)`. Another array's `.dtype` asks for no more than to be like it."""
    wanted, is_spelled = np.dtype(dtype), not isinstance(dtype, np.dtype)
    is_small = wanted.kind == "u" or (wanted.kind in "fi" and wanted.itemsize < 4)
    if is_small and not is_spelled and wanted.kind != "f":
        whole = x.like(ew.cast(finest(x).node, INT64))
        if not np.can_cast(integers.numpy_type(whole.node), wanted):
            integers.require_in_range(whole, wanted)
        return integers.declared(whole, wanted)
    if is_small:
        raise CompileError(
            f"gdsl does not round or wrap values to {wanted}.",
            "Use `float`, `int` or `bool`, and `np.round` or `%` for the effect.",
        )
    if wanted.kind == "f":
        return x.like(_as_floats(x, dtype, is_spelled))
    node = ew.cast(finest(x).node, traced_dtype(wanted))
    if wanted.kind == "b" or (not is_spelled and wanted.itemsize == x.dtype.itemsize):
        return x.like(node)
    is_kept = is_spelled and dtype is not int and wanted == INT64
    result = integers.declared(x.like(node), wanted, is_kept)
    if integers.is_data(node) and not np.can_cast(integers.numpy_type(node), wanted):
        integers.require_in_range(result, wanted)
    return result


def _as_floats(x: Tracer, dtype: Any, is_spelled: bool) -> Node:
    trace = current()
    if np.dtype(dtype).itemsize > 4:
        # `mask.astype(float)` wants a number, not more digits for all that the mask multiplies.
        if dtype is float and is_weak(floating(x)):
            return floating(x).node
        trace.precision.literal_run_differs |= trace.scope is None and trace.float == FLOAT32
        return widened(x).node
    if trace.float == FLOAT32 and not is_spelled and not is_wide(x):
        return floating(x).node
    if x.dtype == FLOAT32 and trace.precision.origin(x.node) is Origin.ROUNDED:
        return x.node
    if rows.uniform_value(x.node) in (0, 1):  # the start of an array, which may get any value
        return ew.cast(x.node, trace.float)
    return ew.cast(ew.CAST(finest(x).node, dtype=FLOAT32, declared=FLOAT32), trace.float)
