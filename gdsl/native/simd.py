"""The names that kernel source may use: pointer types, and Numba intrinsics on rows."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from gdsl.native import lanewise, vectors
from gdsl.native.host import IS_X86
from gdsl.native.intrinsic import OPERATORS, Intrinsic
from gdsl.native.vectors import BYTE, ELEMENTS, INT32, INT64, Parts, Row

_STORED = {dtype: types.uint8 if dtype == "bool" else getattr(types, dtype) for dtype in ELEMENTS}
_DTYPES = {stored: dtype for dtype, stored in _STORED.items()}
_CACHE_LINE = 64
_FLUSHING = 0x8040  # MXCSR's bits for flush-to-zero and denormals-are-zero

NAMES: dict[str, Any] = {
    "Int": types.int64,
    "inf": math.inf,
    "nan": math.nan,
    **{f"{dtype.capitalize()}s": types.CPointer(stored) for dtype, stored in _STORED.items()},
}


def _intrinsic(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def define(emit: Callable[..., Any]) -> None:
        NAMES[emit.__name__] = Intrinsic(emit.__name__, result, emit)

    return define


def _nothing(*arguments: Any) -> Any:
    return types.none


def _integer(*arguments: Any) -> Any:
    return types.int64


def _lanewise(name: str, emit: lanewise.Emit, dtype: str | None = None) -> Intrinsic:
    """`emit` on each register. The result has the last argument's dtype unless one is given."""

    def result(*rows: Row) -> Row:
        return Row(dtype or rows[-1].dtype, max(row.lanes for row in rows))

    def each_register(builder: Any, row: Row, *arguments: Parts) -> list[Any]:
        widened = [vectors.widen(builder, parts, row.lanes).registers for parts in arguments]
        return [emit(builder, *registers) for registers in zip(*widened)]

    return Intrinsic(name, result, each_register)


def _conversion(dtype: str) -> Intrinsic:
    """Converts a row, or makes a row of one lane from a number."""

    def emit(builder: Any, row: Row, x: Any) -> list[Any]:
        if isinstance(x, Parts):
            registers = x.registers
        else:
            registers = [builder.insert_element(ir.VectorType(x.type, 1)(None), x, INT32(0))]
        return [lanewise.convert(builder, register, ELEMENTS[dtype]) for register in registers]

    return Intrinsic(f"to_{dtype}", lambda x: Row(dtype, getattr(x, "lanes", 1)), emit)


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS: dict[str, lanewise.Emit] = {
    "add": lanewise.add,
    "sub": lanewise.subtract,
    "mul": lanewise.multiply,
    "neg": lanewise.negative,
    "truediv": lambda b, x, y: b.fdiv(x, y),
    "and_": lambda b, x, y: b.and_(x, y),
    "or_": lambda b, x, y: b.or_(x, y),
    "xor": lambda b, x, y: b.xor(x, y),
    "invert": lambda b, x: b.not_(x),
}
OPERATORS |= {getattr(operator, name): _lanewise(name, emit) for name, emit in _OPERATORS.items()}
OPERATORS |= {
    getattr(operator, name): _lanewise(name, lanewise.comparison(symbol), "bool")
    for name, symbol in _COMPARISONS.items()
}
NAMES |= {name: _lanewise(name, emit) for name, emit in lanewise.FUNCTIONS.items()}
NAMES["random_stream"] = _lanewise("random_stream", lanewise.random_stream, "int32")
NAMES |= {"boolean" if dtype == "bool" else dtype: _conversion(dtype) for dtype in ELEMENTS}


@_intrinsic(lambda pointer, offset, lanes: Row(_DTYPES[pointer.dtype], lanes.literal_value))
def load(builder: Any, row: Row, pointer: Any, offset: Any, lanes: Any) -> list[Any]:
    return vectors.load(builder, builder.gep(pointer, [offset]), row)


@_intrinsic(_nothing)
def store(builder: Any, _: Any, pointer: Any, offset: Any, parts: Parts) -> None:
    vectors.store(builder, builder.gep(pointer, [offset]), parts)


@_intrinsic(lambda pointer, offset: pointer)
def shifted(builder: Any, _: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset])


@_intrinsic(lambda x, lanes: Row(x.dtype, lanes.literal_value))
def splat(builder: Any, row: Row, x: Parts, lanes: Any) -> list[Any]:
    return vectors.widen(builder, x, row.lanes).registers


@_intrinsic(_integer)
def index(builder: Any, _: Any, x: Parts) -> Any:
    """A row of one lane as an integer, to compute an address or to branch."""
    return builder.extract_element(lanewise.convert(builder, x.registers[0], INT64), INT32(0))


@_intrinsic(_integer)
def smaller(builder: Any, _: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@_intrinsic(_integer)
def larger(builder: Any, _: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


@_intrinsic(_integer)
def nonzero_bits(builder: Any, _: Any, x: Parts) -> Any:
    """Bit k says that lane k is not zero, for a row of at most 64 lanes."""
    bits, width = INT64(0), x.row.width
    for position, register in enumerate(x.registers):
        lanes = builder.bitcast(lanewise.convert(builder, register, vectors.BIT), ir.IntType(width))
        bits = builder.or_(bits, builder.shl(builder.zext(lanes, INT64), INT64(position * width)))
    return builder.and_(bits, INT64((1 << x.row.lanes) - 1))


@_intrinsic(_integer)
def lowest_bit(builder: Any, _: Any, bits: Any) -> Any:
    return vectors.call(builder, "llvm.cttz.i64", INT64, bits, vectors.BIT(1))


@_intrinsic(_integer)
def not_finite(builder: Any, _: Any, x: Parts) -> Any:
    """Whether the sum of the lanes is infinite or NaN, as it is when any of them is."""
    whole = x.row.lanes - x.row.lanes % x.row.width
    lanes = [*range(x.row.lanes), *[-1] * (-x.row.lanes % x.row.width)]
    registers = x.registers if whole == len(lanes) else vectors.select_lanes(builder, [x], lanes)[1]
    total = functools.reduce(builder.fadd, registers)
    failed = builder.fcmp_unordered("uno", *[builder.fsub(total, total)] * 2)
    return builder.zext(builder.bitcast(failed, ir.IntType(x.row.width)), INT64)


def prefetcher(size: int, aligned: bool = True) -> Intrinsic:
    """`f(pointer, offset)` asks for the cache lines of a row of `size` bytes.

    `aligned` says that the first of the rows starts on a cache line.
    """

    def emit(builder: Any, _: Any, pointer: Any, offset: Any) -> None:
        row = builder.bitcast(builder.gep(pointer, [offset]), BYTE.as_pointer())
        # A row need not start on a line, so its last byte may lie on one more.
        straddles = size > 8 and math.gcd(size, _CACHE_LINE) < (size - 1) % _CACHE_LINE + 1
        for byte in [*range(0, size, _CACHE_LINE), *[size - 1] * (straddles or not aligned)]:
            address = builder.gep(row, [INT64(byte)])
            read, keep, data = INT32(0), INT32(3), INT32(1)
            vectors.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)

    return Intrinsic(f"prefetcher({size}, {aligned})", _nothing, emit)


def block_multiplier(rows: int, columns: int, accumulates: bool) -> Intrinsic:
    """`f(result, left, right, n, across, along, depth, count)` is a block of a matrix product.

    `result[i * n + c] (+)= sum(left[i * across + p * along] * right[p * n + c] for p < depth)`,
    held in registers. Past `count` rows the last is repeated, and written again with its value.
    """

    def emit(builder: Any, _: Any, result: Any, left: Any, right: Any, *numbers: Any) -> None:
        n, across, along, depth, count = (builder.sext(x, INT64) for x in numbers)
        dtype = next(name for name, kind in ELEMENTS.items() if kind == result.type.pointee)
        row, one, last = Row(dtype, columns), Row(dtype, 1), builder.sub(count, INT64(1))

        def at(pointer: Any, position: Any, stride: Any) -> Any:
            return builder.gep(pointer, [builder.mul(position, stride)])

        held, zeros = [], [vectors.filled(row.part, 0)] * row.count
        for number in map(INT64, range(rows)):
            i = builder.select(builder.icmp_signed("<", number, last), number, last)
            start = vectors.load(builder, at(result, i, n), row) if accumulates else zeros
            sums = [cgutils.alloca_once_value(builder, register) for register in start]
            held.append((sums, at(left, i, across), at(result, i, n)))
        with cgutils.for_range(builder, depth) as loop:
            terms = vectors.load(builder, at(right, loop.index, n), row)
            for sums, factors, _place in held:
                factor = Parts(one, vectors.load(builder, at(factors, loop.index, along), one))
                repeated = vectors.widen(builder, factor, columns).registers
                for total, a, b in zip(sums, repeated, terms):
                    term = lanewise.multiply(builder, a, b)
                    builder.store(lanewise.add(builder, builder.load(total), term), total)
        for sums, _factors, place in held:
            vectors.store(builder, place, Parts(row, [builder.load(total) for total in sums]))

    return Intrinsic(f"block_multiplier({rows}, {columns}, {accumulates})", _nothing, emit)


def _selection(name: str, lanes: Sequence[int]) -> Intrinsic:
    return Intrinsic(
        name,
        lambda *rows: Row(rows[0].dtype, len(lanes)),
        lambda builder, _, *rows: vectors.select_lanes(builder, rows, lanes).registers,
    )


def _places(shape: Sequence[int], strides: Sequence[int], offset: int) -> list[int]:
    positions = itertools.product(*map(range, shape))
    return [offset + sum(map(operator.mul, position, strides)) for position in positions]


def viewer(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Intrinsic:
    """`f(row)` is a strided view of the row: a broadcast, a transpose or a slice."""
    return _selection(f"viewer({shape}, {strides}, {offset})", _places(shape, strides, offset))


def padder(size: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> Intrinsic:
    """`f(row)` is `size` zeros, with the row written over a strided view of them."""
    lane_at = {place: lane for lane, place in enumerate(_places(shape, strides, offset))}
    lanes = [lane_at.get(place, -1) for place in range(size)]
    return _selection(f"padder({size}, {shape}, {strides}, {offset})", lanes)


def joiner(outer: int, sizes: Sequence[int]) -> Intrinsic:
    """`f(*rows)` joins rows of shape (outer, size) along their last axis."""
    starts = [outer * before for before in itertools.accumulate([0, *sizes])]
    lanes = [
        start + o * size + k
        for o in range(outer)
        for start, size in zip(starts, sizes)
        for k in range(size)
    ]
    return _selection(f"joiner({outer}, {sizes})", lanes)


def folder(combine: str, length: int, inner: int, unit: float) -> Intrinsic:
    """`f(row)` combines along the middle axis of a row of shape (any, length, inner)."""
    emit = lanewise.add if combine == "add" else lanewise.FUNCTIONS[combine]
    return Intrinsic(
        f"folder({combine}, {length}, {inner}, {unit})",
        lambda row: Row(row.dtype, row.lanes // length),
        lambda builder, _, row: vectors.fold(builder, row, length, inner, emit, unit).registers,
    )


_MAKERS = prefetcher, block_multiplier, viewer, padder, joiner, folder
NAMES |= {make.__name__: make for make in _MAKERS}


@_intrinsic(_integer)
def atomic_add(builder: Any, _: Any, pointer: Any, offset: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.gep(pointer, [offset]), amount, "acq_rel")


@_intrinsic(_integer)
def atomic_load(builder: Any, _: Any, pointer: Any, offset: Any) -> Any:
    return builder.load_atomic(builder.gep(pointer, [offset]), "acquire", 8)


@_intrinsic(_nothing)
def give_way(builder: Any, _: Any) -> None:
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    vectors.call(builder, name, INT32)


@_intrinsic(_nothing)
def set_float_mode(builder: Any, _: Any, mode: Any) -> None:
    if IS_X86:
        held = cgutils.alloca_once_value(builder, builder.trunc(mode, INT32))
        vectors.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), held)


@_intrinsic(_integer)
def flush_subnormals(builder: Any, _: Any) -> Any:
    """On x86, make this thread treat subnormals as zero. Returns the previous mode, to restore."""
    if not IS_X86:
        return INT64(0)
    held = cgutils.alloca_once(builder, INT32)
    vectors.call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), held)
    mode = builder.load(held)
    builder.store(builder.or_(mode, INT32(_FLUSHING)), held)
    vectors.call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), held)
    return builder.zext(mode, INT64)


@_intrinsic(_integer)
def microseconds(builder: Any, _: Any) -> Any:
    """The time of day, by C11's `timespec_get`."""
    time, utc = cgutils.alloca_once(builder, INT64, size=2), INT32(1)
    name = "_timespec64_get" if sys.platform == "win32" else "timespec_get"
    vectors.call(builder, name, INT32, time, utc)
    seconds, rest = (builder.load(builder.gep(time, [INT64(i)])) for i in range(2))
    nanoseconds = builder.and_(rest, INT64(2**32 - 1))  # a `long`, which may have 32 bits
    return builder.add(builder.mul(seconds, INT64(10**6)), builder.udiv(nanoseconds, INT64(1000)))


@_intrinsic(_nothing)
def copy_bytes(builder: Any, _: Any, target: Any, source: Any, size: Any) -> None:
    name = "llvm.memmove.p0.p0.i64"
    vectors.call(builder, name, ir.VoidType(), target, source, size, vectors.BIT(0))


@_intrinsic(lambda x: types.CPointer(_STORED[x.dtype]))
def reference(builder: Any, _: Any, x: Parts) -> Any:
    """A pointer to a copy of one value, which is how Fortran takes its arguments."""
    return cgutils.alloca_once_value(builder, builder.extract_element(x.registers[0], INT32(0)))


@_intrinsic(lambda address: NAMES["Int64s"])
def words_at(builder: Any, _: Any, address: Any) -> Any:
    return builder.inttoptr(address, INT64.as_pointer())


@_intrinsic(_integer)
def call_kernel(builder: Any, _: Any, entry: Any, *arguments: Any) -> Any:
    function = ir.FunctionType(INT64, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(entry, function.as_pointer()), arguments)


@_intrinsic(_nothing)
def call_address(builder: Any, _: Any, address: Any, *arguments: Any) -> None:
    """Call the C function at `address`, which returns nothing."""
    function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, function.as_pointer()), arguments)
