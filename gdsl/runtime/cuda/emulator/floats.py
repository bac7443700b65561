"""What PTX's floating-point instructions and conversions compute.

libdevice's functions lean on fused and directed rounding, so both are emulated. An `.approx`
instruction gives the rounded exact result, which is closer than a GPU's.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gdsl.runtime.cuda.emulator.integers import BOOL, COMPARISONS, U64, Array, Meaning

Function = Callable[..., Array]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded sum and its exact error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded float64 product and its exact error (Dekker), scaled so that no half overflows."""
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)
    a_high, b_high = (x * 134217729.0 - (x * 134217729.0 - x) for x in (a, b))
    a_low, b_low, product = a - a_high, b - b_high, a * b
    error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return np.ldexp(product, a_exponent + b_exponent), np.ldexp(error, a_exponent + b_exponent)


def _exact_fma(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """`a * b + c` as the nearest float64, and what that leaves over."""
    if a.itemsize == 4:
        return _two_sum(np.multiply(a, b, dtype=np.float64), c.astype(np.float64))
    product, low = _two_product(a, b)
    total, error = _two_sum(product, c)
    # The error terms are NaN beside an infinity, and adding a zero would lose the sign of -0.
    rest = error + low
    usable = np.isfinite(rest) & (rest != 0)
    better, rest = _two_sum(total, rest)
    return np.where(usable, better, np.where(np.isfinite(c), total, a * b + c)), rest


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 4:
        return (np.multiply(a, b, dtype=np.float64) + c).astype(np.float32)
    return _exact_fma(a, b, c)[0]


def _round(value: Array, rest: Array | int, dtype: np.dtype, mode: str) -> Array:
    """Round `value + rest` down (rm), up (rp) or towards zero (rz)."""
    nearest = value.astype(dtype)
    gap = value - nearest
    gap = np.where(gap == 0, rest, gap)
    down = (gap < 0) & (mode == "rm" or (mode == "rz") & (nearest > 0))
    up = (gap > 0) & (mode == "rp" or (mode == "rz") & (nearest < 0))
    neighbour = np.nextafter(nearest, np.where(up, np.inf, -np.inf).astype(dtype))
    return np.where(down | up, neighbour, nearest)


def _directed(name: str, mode: str, dtype: np.dtype) -> Function:
    one, zero = np.ones(1, dtype), np.array([-0.0], dtype)
    as_fma: dict[str, Callable[..., tuple[Array, ...]]] = {
        "add": lambda a, b: (a, one, b),
        "sub": lambda a, b: (a, one, -b),
        "mul": lambda a, b: (a, b, zero),
        "fma": lambda a, b, c: (a, b, c),
    }
    return lambda *values: _round(*_exact_fma(*as_fma[name](*values)), dtype, mode)


def _in_float64(function: Function) -> Function:
    return lambda a: function(a.astype(np.float64)).astype(a.dtype)


def _flush(a: Array) -> Array:
    if a.dtype.kind != "f":
        return a
    return np.where(np.abs(a) < np.finfo(a.dtype).tiny, a * 0, a)


def _with_flags(function: Function, flags: set[str]) -> Function:
    if "ftz" in flags:
        flushed = _with_flags(function, flags - {"ftz"})
        return lambda *values: _flush(flushed(*map(_flush, values)))
    if "sat" in flags:
        return lambda *values: np.fmin(np.fmax(function(*values), 0), 1)
    return function


def _upper_word(function: Function) -> Function:
    """The float64 approximations read and write only the upper 32 bits."""
    mask = np.uint64(0xFFFFFFFF00000000)
    return lambda a: (function((a.view(U64) & mask).view(a.dtype)).view(U64) & mask).view(a.dtype)


_OPERATIONS: dict[str, tuple[Function, int]] = {
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "fma": (_fma, 3),
    "abs": (np.abs, 1),
    "neg": (np.negative, 1),
    "min": (np.fmin, 2),
    "max": (np.fmax, 2),
    "copysign": (lambda sign, size: np.copysign(size, sign), 2),
    "sqrt": (np.sqrt, 1),
    "rcp": (np.reciprocal, 1),
    "rsqrt": (_in_float64(lambda a: 1 / np.sqrt(a)), 1),
    "ex2": (_in_float64(np.exp2), 1),
    "lg2": (_in_float64(np.log2), 1),
}
_TESTS: dict[str, Function] = {
    **COMPARISONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_DIRECTED = {"rz", "rm", "rp"}


def meaning(operation: str, dtype: np.dtype) -> Meaning | None:
    """The meaning of an opcode, given as what precedes its type and that type."""
    name, *modifiers = operation.split(".")
    flags = set(modifiers)
    if name == "setp" and modifiers[0] in _TESTS and set(modifiers[1:]) <= {"ftz"}:
        return Meaning(_with_flags(_TESTS[modifiers[0]], flags), BOOL, (dtype, dtype))
    if name not in _OPERATIONS:
        return None
    function, arity = _OPERATIONS[name]
    others = sorted(flags - {"rn", "approx", "full", "ftz", "sat"})
    match name, others:
        case "add" | "sub" | "mul" | "fma", [mode] if mode in _DIRECTED:
            function = _directed(name, mode, dtype)
        case "min" | "max", ["NaN"]:
            function = np.minimum if name == "min" else np.maximum
        case "rcp" | "rsqrt", [] if dtype.itemsize == 8 and "ftz" in flags:
            function = _upper_word(function)
        case _ if others:
            return None
    return Meaning(_with_flags(function, flags), dtype, (dtype,) * arity)


def _saturate(whole: Array, dtype: np.dtype) -> Array:
    limits = np.iinfo(dtype)
    result = np.where(
        whole >= float(limits.max), limits.max, np.fmax(whole, limits.min).astype(dtype)
    )
    # PTX converts NaN to zero from float32 to 32 bits or fewer, and otherwise to the top bit.
    top_bit = np.ones(1, dtype) << (limits.bits - 1)
    return np.where(np.isnan(whole), top_bit * (8 in (whole.itemsize, dtype.itemsize)), result)


def conversion(modifiers: list[str], target: np.dtype, source: np.dtype) -> Meaning | None:
    """The meaning of `cvt`."""
    flags = set(modifiers)
    function: Function
    match sorted(flags - {"rn", "ftz", "sat"}), source.kind == "f", target.kind == "f":
        case [mode], True, True if mode in _TO_WHOLE:
            function = _TO_WHOLE[mode]
        case [mode], True, False if mode in _TO_WHOLE:
            flags.discard("sat")
            function = lambda a: _saturate(_TO_WHOLE[mode](a), target)  # noqa: E731
        case [mode], is_float, True if mode in _DIRECTED and (is_float or source.itemsize < 8):
            function = lambda a: _round(a.astype(np.float64), 0, target, mode)  # noqa: E731
        case [], is_float, to_float if to_float or not (is_float or flags):
            function = lambda a: a.astype(target)  # noqa: E731
        case _:
            return None
    return Meaning(_with_flags(function, flags), target, (source,))
