"""The IR's ops that take several instructions."""

from __future__ import annotations

from typing import Any

from gdsl.codegen.cuda.language.compiler import (
    Typing,
    call,
    define,
    float32,
    float64,
    int32,
    int64,
)


def _alike(x: Any, y: Any) -> Typing:
    return (x, x, x)


def _test(builder: Any, kind: Any, x: Any, symbol: str, value: int) -> Any:
    if kind not in (float32, float64):
        return builder.icmp_signed(symbol, x, x.type(value))
    compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return compare(symbol, x, x.type(value))


def _emit_mul_no_nan(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
    """x * y, but zero times anything is zero."""
    neither = builder.and_(*(_test(builder, kinds[0], value, "!=", 0) for value in (x, y)))
    return builder.select(neither, builder.fmul(x, y), x.type(0))


def _safe_divisor(builder: Any, kind: Any, y: Any) -> Any:
    undefined = builder.or_(_test(builder, kind, y, "==", 0), _test(builder, kind, y, "==", -1))
    return builder.select(undefined, y.type(1), y)


def _emit_remainder(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
    """With the sign of `y`, as in Python."""
    kind = kinds[0]
    if kind in (float32, float64):
        name = "__nv_fmodf" if kind == float32 else "__nv_fmod"
        rest = call(builder, name, x.type, x, y)
        moved = builder.fadd(rest, y)
    else:
        rest = builder.srem(x, _safe_divisor(builder, kind, y))
        moved = builder.add(rest, y)
    differ = builder.xor(*(_test(builder, kind, value, "<", 0) for value in (rest, y)))
    return builder.select(builder.and_(_test(builder, kind, rest, "!=", 0), differ), moved, rest)


def _emit_floor_divide(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
    """For integers. Dividing by zero gives zero."""
    exact = builder.sub(x, _emit_remainder(builder, kinds, x, y))
    quotient = builder.sdiv(exact, _safe_divisor(builder, kinds[0], y))
    quotient = builder.select(_test(builder, kinds[0], y, "==", -1), builder.neg(x), quotient)
    return builder.select(_test(builder, kinds[0], y, "==", 0), x.type(0), quotient)


def _scramble(builder: Any, x: Any, shifts: tuple[int, ...], factors: tuple[int, ...]) -> Any:
    for shift, factor in zip(shifts, [*factors, 1]):
        x = builder.mul(builder.xor(x, builder.lshr(x, x.type(shift))), x.type(factor))
    return x


def _emit_random_stream(builder: Any, kinds: Any, key: Any, row: Any) -> Any:
    """See `gdsl.ir.random`, which defines the generator."""
    mixed = builder.add(key, builder.mul(row, key.type(0x9E3779B97F4A7C15)))
    mixed = _scramble(builder, mixed, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
    return builder.trunc(mixed, type(key.type)(32))


def _emit_random_bits(builder: Any, kinds: Any, stream: Any, column: Any) -> Any:
    mixed = builder.xor(stream, builder.mul(column, column.type(0x9E3779B9)))
    mixed = _scramble(builder, mixed, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))
    return builder.lshr(mixed, mixed.type(8))


mul_no_nan = define("mul_no_nan", _alike, _emit_mul_no_nan)
remainder = define("remainder", _alike, _emit_remainder)
floor_divide = define("floor_divide", _alike, _emit_floor_divide)
random_stream = define("random_stream", lambda key, row: (int32, int64, int64), _emit_random_stream)
random_bits = define("random_bits", lambda stream, column: (int32, int32, int32), _emit_random_bits)
