"""NumPy's ufuncs, by name, as functions of traced arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.frontend.arrays import arithmetic, integers
from gdsl.frontend.arrays.arithmetic import as_bool, elementwise, where
from gdsl.frontend.arrays.casts import floating
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node
from gdsl.ir.leaves import STOP_GRADIENT

Traced = Callable[..., Any]


def _on(least: str, build: Callable[..., Node], selects: bool = False) -> Traced:
    return functools.partial(elementwise, build, least=least, selects=selects)


def _or_for_bools(op: ew.Elementwise, logical: ew.Elementwise) -> Traced:
    selects = op in (ew.maximum, ew.minimum)
    return _on("b", lambda a, b: (logical if a.dtype.kind == "b" else op)(a, b), selects)


def _rounding(op: ew.Elementwise) -> Traced:
    return _on("i", lambda x: op(x) if x.is_float else x)


def _logical(op: ew.Elementwise) -> Traced:
    return lambda *values: elementwise(op, *map(as_bool, values))


def _bitwise(op: ew.Elementwise) -> Traced:
    def traced(*values: Any) -> Tracer:
        if "f" in map(kind_of, values):
            raise TypeError("`&`, `|`, `^` and `~` need booleans or integers")
        return elementwise(op, *values)

    return traced


def _floor_divide(a: Node, b: Node) -> Node:
    if not a.is_float:
        return ew.floor_divide(a, b)
    exact = ew.rint(ew.divide(ew.subtract(a, ew.remainder(a, b)), b))
    return ew.where(ew.equal(b, 0), ew.floor(ew.divide(a, b)), exact)


def _logaddexp(a: Node, b: Node) -> Node:
    # Two equal infinities have no difference. At a tie this form still gives each side a half.
    first = ew.less_equal(b, a)
    larger, smaller = ew.where(first, a, b), ew.where(first, b, a)
    gap = ew.where(ew.equal(ew.absolute(larger), math.inf), -math.inf, ew.subtract(smaller, larger))
    return ew.where(ew.is_nan(smaller), smaller, ew.add(larger, ew.log1p(ew.exp(gap))))


def sqrt_or_zero(x: Any) -> Tracer:
    """A length, whose gradient at zero is zero."""
    return where(x == 0, 0, np.sqrt(x))


def _hypot(a: Any, b: Any) -> Any:
    """In units of the longer side, so that the squares neither overflow nor vanish."""
    longer = np.maximum(abs(floating(a)), abs(floating(b)))
    unit = where((longer > 0) & (longer < math.inf), longer, 1)
    return unit * sqrt_or_zero(np.square(a / unit) + np.square(b / unit))


def _exact_at_powers(near: Any, x: Any, undo: Traced) -> Any:
    """`near`, but a whole number where that is exact, as `floor(log2(8))` needs."""
    whole = np.rint(near)
    miss = where((undo(whole) == x) & np.isfinite(near), whole - near, 0)
    return near + miss.like(STOP_GRADIENT(miss.node))


def _logarithm(base: float) -> Traced:
    return lambda x: _exact_at_powers(np.log(x) / math.log(base), x, lambda n: base**n)


_FLOAT_OPS = """sqrt exp expm1 log log1p tanh sin cos tan sinh cosh erf arcsin arccos arctan arctan2
    arcsinh arccosh arctanh erfc"""
UFUNCS: dict[str, Traced] = {
    **{name: _on("f", getattr(ew, name.replace("arc", "a"))) for name in _FLOAT_OPS.split()},
    **{name: _rounding(getattr(ew, name)) for name in ("floor", "ceil", "trunc", "rint")},
    **{n: _on("i", getattr(ew, n)) for n in ("subtract", "negative", "absolute", "sign", "square")},
    **{n: _on("i", getattr(ew, n), True) for n in ("less", "less_equal", "equal", "not_equal")},
    **{f"logical_{n}": _logical(getattr(ew, f"{n}_")) for n in ("and", "or", "not")},
    **{f"bitwise_{n}": _bitwise(getattr(ew, f"{n}_")) for n in ("and", "or")},
    "logical_xor": _logical(ew.xor),
    "bitwise_xor": _bitwise(ew.xor),
    "invert": _bitwise(ew.not_),
    "add": _or_for_bools(ew.add, ew.or_),
    "multiply": _or_for_bools(ew.multiply, ew.and_),
    "maximum": _or_for_bools(ew.maximum, ew.or_),
    "minimum": _or_for_bools(ew.minimum, ew.and_),
    "greater": _on("i", lambda a, b: ew.less(b, a), True),
    "greater_equal": _on("i", lambda a, b: ew.less_equal(b, a), True),
    "divide": arithmetic.divide,
    "remainder": _on("i", ew.remainder),
    "floor_divide": _on("i", _floor_divide),
    "power": arithmetic.power,
    "float_power": lambda a, b: arithmetic.power(floating(a), b),
    "matmul": arithmetic.matmul,
    "vecdot": lambda a, b: integers.typed((as_tracer(a) * b).sum(-1), [a, b], may_grow=True),
    "positive": as_tracer,
    "fabs": _on("f", ew.absolute),
    "expit": _on("f", ew.sigmoid),
    "logit": lambda x: np.log(x) - np.log1p(-floating(x)),
    "log_expit": lambda x: -np.logaddexp(0, -floating(x)),
    "logaddexp": _on("f", _logaddexp),
    "isnan": _on("f", ew.is_nan),
    "isinf": lambda x: abs(floating(x)) == math.inf,
    "isfinite": lambda x: abs(floating(x)) < math.inf,
    "reciprocal": lambda x: 1 / x if kind_of(x) == "f" else where(abs(x) == 1, x, 0),
    "exp2": lambda x: 2.0**x,
    "log2": _logarithm(2.0),
    "log10": _logarithm(10.0),
    "cbrt": lambda x: _exact_at_powers(np.sign(x) * abs(x) ** (1 / 3), x, lambda n: n**3),
    "hypot": _hypot,
    "copysign": lambda a, b: where((b < 0) | (1 / floating(b) < 0), -abs(a), abs(a)),
    "fmod": lambda a, b: np.sign(a) * (abs(a) % abs(b)),
    "fmax": lambda a, b: where(np.isnan(a), b, where(np.isnan(b), a, np.maximum(a, b))),
    "fmin": lambda a, b: where(np.isnan(a), b, where(np.isnan(b), a, np.minimum(a, b))),
    "heaviside": lambda x, h: where(x == 0, h, (np.sign(floating(x)) + 1) / 2),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
}
UFUNCS |= {"radians": UFUNCS["deg2rad"], "degrees": UFUNCS["rad2deg"]}
