"""Selects, minima and maxima, division and libdevice's functions."""

from __future__ import annotations

from typing import Any

from gdsl.codegen.cuda.language.compiler import (
    Typing,
    boolean,
    call,
    define,
    float32,
    float64,
    int32,
    int64,
    is_float,
    is_integer,
    types,
)
from gdsl.codegen.cuda.language.trigonometry import emit_trigonometry


def _select_typing(condition: Any, chosen: Any, other: Any) -> Typing:
    # Converting a float to the first value's integer type would lose its fraction unnoticed.
    if is_float(other) and not is_float(chosen):
        return None
    return (chosen, boolean, chosen, chosen)


where = define("where", _select_typing, lambda builder, _, *values: builder.select(*values))


def _libdevice(name: str, arity: int = 1) -> Any:
    def emit(builder: Any, kinds: Any, *values: Any) -> Any:
        if kinds[0] == float32 and name in ("sin", "cos", "tan"):
            return emit_trigonometry(builder, name, *values)
        suffix = "f" if kinds[0] == float32 else ""
        return call(builder, f"__nv_{name}{suffix}", values[0].type, *values)

    if arity == 1:
        return define(name, lambda x: (x, x) if is_float(x) else None, emit)
    return define(name, lambda x, y: (x, x, x) if is_float(x) else None, emit)


exp, expm1, log, log1p = map(_libdevice, ("exp", "expm1", "log", "log1p"))
erf, erfc, sqrt = map(_libdevice, ("erf", "erfc", "sqrt"))
sin, cos, tan, asin, acos, atan = map(_libdevice, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_libdevice, ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = map(_libdevice, ("asinh", "acosh", "atanh"))
floor, ceil, rint, trunc = map(_libdevice, ("floor", "ceil", "rint", "trunc"))
atan2, pow = _libdevice("atan2", 2), _libdevice("pow", 2)


def _emit_abs(builder: Any, kinds: Any, x: Any) -> Any:
    if is_float(kinds[0]):
        return call(builder, "__nv_fabsf" if kinds[0] == float32 else "__nv_fabs", x.type, x)
    return builder.select(builder.icmp_signed("<", x, x.type(0)), builder.neg(x), x)


def _extreme(name: str, comparison: str) -> Any:
    """As in NumPy, the result is NaN when either value is."""

    def typing(x: Any, y: Any) -> Typing:
        return (x, x, x) if is_float(x) or (is_integer(x) and not is_float(y)) else None

    def emit(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
        if is_float(kinds[0]):
            is_nan = builder.fcmp_unordered("uno", x, x)
            wins = builder.or_(builder.fcmp_ordered(comparison, x, y), is_nan)
        else:
            compare = builder.icmp_signed if kinds[0].signed else builder.icmp_unsigned
            wins = compare(comparison, x, y)
        return builder.select(wins, x, y)

    return define(name, typing, emit)


absolute = define(
    "absolute", lambda x: (x, x) if x in (float32, float64, int32, int64) else None, _emit_abs
)
maximum, minimum = _extreme("maximum", ">"), _extreme("minimum", "<")


def _division(name: str) -> Any:
    def typing(x: Any, y: Any) -> Typing:
        return (x, x, x) if is_integer(x) and isinstance(y, types.Integer) else None

    def emit(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
        return getattr(builder, ("s" if kinds[0].signed else "u") + name)(x, y)

    return define(name, typing, emit)


# They round towards zero, as in C.
div, rem = _division("div"), _division("rem")
