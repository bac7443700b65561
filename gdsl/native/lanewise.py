"""Arithmetic on one vector register, as LLVM instructions, with NumPy's meaning."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from gdsl.native.vectors import BIT, INT32, INT64, call, filled, suffix

Emit = Callable[..., Any]

# The only liberty taken: `fastmath` would also remove the tests for NaN and infinity.
_FUSE = ("contract",)


def _is_float(x: Any) -> bool:
    return not isinstance(x.type.element, ir.IntType)


def _of(x: Any, element: Any) -> Any:
    return ir.VectorType(element, x.type.count)


def _arithmetic(name: str) -> Emit:
    def emit(b: Any, x: Any, y: Any) -> Any:
        return getattr(b, f"f{name}")(x, y, flags=_FUSE) if _is_float(x) else getattr(b, name)(x, y)

    return emit


add, subtract, multiply = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")


def comparison(symbol: str) -> Emit:
    def emit(b: Any, x: Any, y: Any) -> Any:
        if _is_float(x):
            return (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, x, y)
        return (b.icmp_unsigned if x.type.element == BIT else b.icmp_signed)(symbol, x, y)

    return emit


def _test(b: Any, x: Any, symbol: str, value: float) -> Any:
    return comparison(symbol)(b, x, filled(x.type, value))


def _extreme(symbol: str) -> Emit:
    def emit(b: Any, x: Any, y: Any) -> Any:
        chosen = b.select(comparison(symbol)(b, x, y), x, y)  # y when either is NaN
        if not _is_float(x):
            return chosen
        is_nan = b.fcmp_unordered("uno", x, x)
        if x.type.count == 1:  # two selects of scalars would be merged into one branch
            return b.fsub(chosen, b.select(is_nan, x, filled(x.type, 0)))
        return b.select(is_nan, x, chosen)

    return emit


maximum, minimum = _extreme(">"), _extreme("<")


def blend(b: Any, condition: Any, x: Any, y: Any) -> Any:
    """`where` for one float, without a branch.

    On x86 a scalar select becomes a branch, which is often mispredicted.
    """
    bits = INT32 if isinstance(x.type.element, ir.FloatType) else INT64
    mask = b.sext(b.extract_element(condition, INT32(0)), bits)
    # Empty assembly hides the mask's origin from LLVM, which would make a select of it again.
    mask = b.asm(ir.FunctionType(bits, [bits]), "", "=r,0", [mask], side_effect=False)
    first, second = (b.bitcast(b.extract_element(side, INT32(0)), bits) for side in (x, y))
    chosen = b.xor(second, b.and_(mask, b.xor(first, second)))
    return b.insert_element(x, b.bitcast(chosen, x.type.element), INT32(0))


def _llvm(name: str) -> Emit:
    return lambda b, *xs: call(b, f"llvm.{name}.{suffix(xs[0].type)}", xs[0].type, *xs)


def _libm(name: str) -> Emit:
    def emit(b: Any, *xs: Any) -> Any:
        element, result = xs[0].type.element, xs[0]
        symbol = f"{name}f" if isinstance(element, ir.FloatType) else name
        for lane in map(INT32, range(result.type.count)):
            value = call(b, symbol, element, *(b.extract_element(x, lane) for x in xs))
            b.module.get_global(symbol).attributes.add("readnone")  # so unused lanes are dropped
            result = b.insert_element(result, value, lane)
        return result

    return emit


def negative(b: Any, x: Any) -> Any:
    return b.fneg(x) if _is_float(x) else b.sub(filled(x.type, 0), x)


def absolute(b: Any, x: Any) -> Any:
    return _llvm("fabs")(b, x) if _is_float(x) else maximum(b, x, negative(b, x))


def convert(b: Any, x: Any, element: Any) -> Any:
    source, target = x.type.element, _of(x, element)
    if source == element:
        return x
    if element == BIT:
        return _test(b, x, "!=", 0)
    if isinstance(element, ir.IntType):
        if _is_float(x):  # saturating, since a plain conversion of NaN is undefined
            return call(b, f"llvm.fptosi.sat.{suffix(target)}.{suffix(x.type)}", target, x)
        if source.width > element.width:
            return b.trunc(x, target)
        return (b.zext if source == BIT else b.sext)(x, target)
    if _is_float(x):
        return (b.fpext if isinstance(element, ir.DoubleType) else b.fptrunc)(x, target)
    return (b.uitofp if source == BIT else b.sitofp)(x, target)


def remainder(b: Any, x: Any, y: Any) -> Any:
    """With the sign of `y`, as in Python."""
    if _is_float(x):
        rest = _libm("fmod")(b, x, y)
    else:
        traps = b.or_(_test(b, y, "==", 0), _test(b, y, "==", -1))
        rest = b.srem(x, b.select(traps, filled(y.type, 1), y))
    crossed = b.and_(_test(b, rest, "!=", 0), b.xor(_test(b, rest, "<", 0), _test(b, y, "<", 0)))
    return b.select(crossed, add(b, rest, y), rest)


def floor_divide(b: Any, x: Any, y: Any) -> Any:
    """For integers. Dividing by zero gives zero."""
    zero, minus_one = _test(b, y, "==", 0), _test(b, y, "==", -1)
    divisor = b.select(b.or_(zero, minus_one), filled(y.type, 1), y)
    rounded_up = b.icmp_signed("!=", b.srem(x, divisor), remainder(b, x, y))
    quotient = b.sub(b.sdiv(x, divisor), b.zext(rounded_up, x.type))
    return b.select(zero, filled(x.type, 0), b.select(minus_one, negative(b, x), quotient))


def absorbing_multiply(b: Any, x: Any, y: Any) -> Any:
    """x * y, but zero times anything is zero."""
    neither = b.and_(_test(b, x, "!=", 0), _test(b, y, "!=", 0))
    return b.select(neither, b.fmul(x, y), filled(x.type, 0))


def _polynomial(b: Any, x: Any, coefficients: Sequence[float]) -> Any:
    result = filled(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = add(b, multiply(b, result, x), filled(x.type, coefficient))
    return result


def _vectorised(emit: Emit, name: str) -> Emit:
    """`emit` for float32, and the C library for float64."""
    return lambda b, x: (emit if isinstance(x.type.element, ir.FloatType) else _libm(name))(b, x)


# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


def _reduced(b: Any, x: Any, bias: int) -> tuple[Any, Any]:
    """(r, e) with exp(x) = exp(r) * 2**n, where the low bits of e hold n + `bias`."""
    number = functools.partial(filled, x.type)
    magic = number(1.5 * 2**23 + bias)  # adding it rounds to an integer, left in the low bits
    shifted = add(b, multiply(b, x, number(1 / math.log(2))), magic)
    n = b.fsub(shifted, magic)
    r = subtract(b, x, multiply(b, n, number(_LN2_HIGH)))
    return subtract(b, r, multiply(b, n, number(_LN2_LOW))), b.bitcast(shifted, _of(x, INT32))


def _power_of_two(b: Any, biased: Any) -> Any:
    return b.bitcast(b.shl(biased, filled(biased.type, 23)), _of(biased, ir.FloatType()))


def _at_most(b: Any, x: Any, limit: float) -> Any:
    return b.select(_test(b, x, ">", limit), filled(x.type, limit), x)


def _exponential(b: Any, x: Any) -> tuple[Any, Any, Any]:
    """(p, s, t) with exp(x) = (1 + p) * s * t. Two scales reach the subnormals and infinity."""
    r, exponent = _reduced(b, _at_most(b, x, 89), 2 * 127)
    series = _polynomial(b, r, [1 / math.factorial(k) for k in range(2, 8)])
    half = b.lshr(exponent, filled(exponent.type, 1))
    s, t = (_power_of_two(b, part) for part in (half, b.sub(exponent, half)))
    return add(b, multiply(b, series, multiply(b, r, r)), r), s, t


def _sigmoid(b: Any, x: Any) -> Any:
    """Unlike `_exp`, this needs only one power of two, since adding 1 hides an underflow.

    That power is halved, so that it stays finite.
    """
    one = filled(x.type, 1)
    if not isinstance(x.type.element, ir.FloatType):
        return b.fdiv(one, b.fadd(one, _libm("exp")(b, b.fneg(x))))
    r, exponent = _reduced(b, _at_most(b, b.fneg(_at_most(b, x, 30)), 89), 127 - 1)
    series = _polynomial(b, r, [2 / math.factorial(k) for k in range(7)])
    return b.fdiv(one, add(b, multiply(b, series, _power_of_two(b, exponent)), one))


def _exp(b: Any, x: Any) -> Any:
    vanishes, zero = _test(b, x, "<", -104), filled(x.type, 0)
    p, s, t = _exponential(b, b.select(vanishes, zero, x))  # underflow is slow, so avoid it
    return b.select(vanishes, zero, b.fmul(add(b, multiply(b, p, s), s), t))


def _expm1(b: Any, x: Any) -> Any:
    p, s, t = _exponential(b, b.select(_test(b, x, "<", -20), filled(x.type, -20), x))
    scale = b.fmul(s, t)
    near = add(b, multiply(b, p, scale), b.fsub(scale, filled(x.type, 1)))
    return b.select(_test(b, x, ">", 20), b.fmul(add(b, multiply(b, p, s), s), t), near)


def _tanh(b: Any, x: Any) -> Any:
    size = absolute(b, x)
    size = b.select(_test(b, size, ">", 10), filled(x.type, 10), size)
    grown = _expm1(b, b.fadd(size, size))
    return _llvm("copysign")(b, b.fdiv(grown, b.fadd(grown, filled(x.type, 2))), x)


def _log(b: Any, x: Any) -> Any:
    number, integers = functools.partial(filled, x.type), _of(x, INT32)
    subnormal = _test(b, x, "<", 2.0**-126)
    bits = b.bitcast(b.select(subnormal, b.fmul(x, number(2.0**24)), x), integers)
    # x = m * 2**n with m from sqrt(1/2) to sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    exponent = b.ashr(b.sub(bits, filled(integers, 0x3F3504F3)), filled(integers, 23))
    m = b.bitcast(b.sub(bits, b.shl(exponent, filled(integers, 23))), x.type)
    n = b.fsub(b.sitofp(exponent, x.type), b.select(subnormal, number(24), number(0)))
    z = b.fdiv(b.fsub(m, number(1)), b.fadd(m, number(1)))
    series = multiply(b, z, _polynomial(b, b.fmul(z, z), [2 / k for k in (1, 3, 5, 7, 9)]))
    result = add(b, add(b, series, multiply(b, n, number(_LN2_LOW))), b.fmul(n, number(_LN2_HIGH)))
    result = b.select(_test(b, x, "<", math.inf), result, x)
    result = b.select(_test(b, x, "==", 0), number(-math.inf), result)
    return b.select(_test(b, x, "<", 0), number(math.nan), result)


def _log1p(b: Any, x: Any) -> Any:
    # Scaling by x / ((1 + x) - 1) undoes the rounding of 1 + x.
    grown = b.fadd(x, filled(x.type, 1))
    kept = b.fsub(grown, filled(x.type, 1))
    exact = b.or_(_test(b, kept, "==", 0), _test(b, x, "==", math.inf))
    return b.select(exact, x, b.fmul(_log(b, grown), b.fdiv(x, kept)))


def _scramble(b: Any, x: Any, shifts: Sequence[int], factors: Sequence[int]) -> Any:
    for shift, factor in zip(shifts, [*factors, 1]):
        x = b.mul(b.xor(x, b.lshr(x, filled(x.type, shift))), filled(x.type, factor))
    return x


def random_stream(b: Any, key: Any, row: Any) -> Any:
    """See `gdsl.ir.random`, which defines the generator."""
    mixed = b.add(key, b.mul(convert(b, row, INT64), filled(key.type, 0x9E3779B97F4A7C15)))
    mixed = _scramble(b, mixed, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
    return b.trunc(mixed, _of(key, INT32))


def random_bits(b: Any, stream: Any, column: Any) -> Any:
    mixed = b.xor(stream, b.mul(column, filled(column.type, 0x9E3779B9)))
    mixed = _scramble(b, mixed, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))
    return b.lshr(mixed, filled(mixed.type, 8))


_FROM_LIBM = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc pow"
FUNCTIONS: dict[str, Emit] = {
    **{name: _llvm(name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    **{name: _libm(name) for name in _FROM_LIBM.split()},
    "exp": _vectorised(_exp, "exp"),
    "expm1": _vectorised(_expm1, "expm1"),
    "tanh": _vectorised(_tanh, "tanh"),
    "log": _vectorised(_log, "log"),
    "log1p": _vectorised(_log1p, "log1p"),
    "sigmoid": _sigmoid,
    "blend": blend,
    "absolute": absolute,
    "maximum": maximum,
    "minimum": minimum,
    "remainder": remainder,
    "floor_divide": floor_divide,
    "mul_no_nan": absorbing_multiply,
    "where": lambda b, condition, x, y: b.select(condition, x, y),
    "random_bits": random_bits,
}
