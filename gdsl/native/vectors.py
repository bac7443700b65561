"""A row of any length held in the host's vector registers, as a Numba type and as LLVM values.

A row is cut into parts of one register each. LLVM would split a long vector itself, but it falls
back to scalars when a length that is no power of two crosses a loop's back edge.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from gdsl.native.host import processor

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
ELEMENTS = {
    "bool": BIT,
    "int32": INT32,
    "int64": INT64,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


class Row(types.Type):
    """`lanes` values of one dtype. A row of one lane combines with a row of any length."""

    def __init__(self, dtype: str, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.width = min(processor().lanes, 1 << (lanes - 1).bit_length())
        self.count = -(-lanes // self.width)
        self.part = ir.VectorType(ELEMENTS[dtype], self.width)
        super().__init__(f"{dtype}x{lanes}")


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, ir.ArrayType(row.part, row.count))


class Parts(NamedTuple):
    """The registers of one row. Lanes past the row's length hold anything."""

    row: Row
    registers: list[Any]


def unpack(builder: Any, row: Row, value: Any) -> Parts:
    return Parts(row, [builder.extract_value(value, i) for i in range(row.count)])


def pack(builder: Any, registers: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, list(registers))


def filled(vector: Any, value: float) -> Any:
    return ir.Constant(vector, [vector.element(value)] * vector.count)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    mask = ir.Constant(ir.VectorType(INT32, len(lanes)), [INT32(lane) for lane in lanes])
    return builder.shuffle_vector(first, second, mask)


def widen(builder: Any, parts: Parts, lanes: int) -> Parts:
    """Repeat a row of one lane."""
    if parts.row.lanes == lanes:
        return parts
    row, only = Row(parts.row.dtype, lanes), parts.registers[0]
    return Parts(row, [shuffle(builder, only, only, [0] * row.width)] * row.count)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(vector: Any) -> str:
    """How the name of an LLVM intrinsic spells this vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def select_lanes(
    builder: Any, sources: Sequence[Parts], lanes: Sequence[int], fill: float = 0
) -> Parts:
    """A new row of the given lanes of `sources`, numbered through. Lane -1 is `fill`."""
    row = Row(sources[0].row.dtype, len(lanes))
    registers = [register for parts in sources for register in parts.registers]
    places, first = [], 0
    for parts in sources:
        width = parts.row.width
        places += [(first + lane // width, lane % width) for lane in range(parts.row.lanes)]
        first += parts.row.count
    registers.append(filled(row.part, fill))
    places.append((first, 0))
    wanted = [places[lane] for lane in lanes]
    return Parts(
        row,
        [
            _collect(builder, registers, wanted[start : start + row.width], row.width)
            for start in range(0, row.lanes, row.width)
        ],
    )


def _collect(builder: Any, registers: list[Any], wanted: list[tuple[int, int]], width: int) -> Any:
    """One register from (register, lane) pairs, by two-input shuffles."""
    used = list(dict.fromkeys(register for register, _ in wanted))
    wanted = wanted + [wanted[-1]] * (width - len(wanted))
    first, second = registers[used[0]], registers[used[min(1, len(used) - 1)]]
    if first.type == second.type:
        starts = {used[0]: 0} | {register: first.type.count for register in used[1:2]}
    else:
        starts, second = {used[0]: 0}, first
    result = shuffle(
        builder, first, second, [starts[r] + lane if r in starts else 0 for r, lane in wanted]
    )
    for register in used[len(starts) :]:
        source = registers[register]
        moved = shuffle(builder, source, source, [n if r == register else 0 for r, n in wanted])
        blend = [k + width if r == register else k for k, (r, _) in enumerate(wanted)]
        result = shuffle(builder, result, moved, blend)
    return result


def fold(
    builder: Any, parts: Parts, length: int, inner: int, combine: Callable[..., Any], unit: float
) -> Parts:
    """Combine along the middle axis of a row of shape (any, length, inner), by halving it."""
    outer = parts.row.lanes // (length * inner)
    terms = [  # for each result, the lanes that are still to be combined
        [(o * length + k) * inner + i for k in range(length)]
        for o in range(outer)
        for i in range(inner)
    ]
    while length > 1:
        half, rest = _halves(terms, parts.row)
        low, high = (select_lanes(builder, [parts], side, unit) for side in (half, rest))
        combined = [combine(builder, a, b) for a, b in zip(low.registers, high.registers)]
        place = {lane: position for position, lane in enumerate(half)}
        terms = [[place[lane] for lane in lanes if lane in place] for lanes in terms]
        parts, length = Parts(low.row, combined), len(terms[0])
    return select_lanes(builder, [parts], [lanes[0] for lanes in terms])


def _halves(terms: list[list[int]], row: Row) -> tuple[list[int], list[int]]:
    """Lanes to keep, and the lane to combine with each, or -1."""
    length, width = len(terms[0]), row.width
    adjacent = all(a % 2 == 0 and a + 1 == b for t in terms for a, b in zip(t[::2], t[1::2]))
    if adjacent and length % 2 == 0 and length <= width and row.lanes % (2 * width) == 0:
        # Many short sums: even and odd lanes of two registers, never leaving a group of four.
        evens = [
            first + register + group + lane
            for first in range(0, row.lanes, 2 * width)
            for group in range(0, width, 4)
            for register in (0, width)
            for lane in (0, 2)
        ]
        return evens, [lane + 1 for lane in evens]
    half = 1 << ((length - 1).bit_length() - 1)
    pairs = sorted(
        (t[k], t[k + half] if k + half < length else -1) for t in terms for k in range(half)
    )
    return [low for low, _ in pairs], [high for _, high in pairs]


def _pieces(builder: Any, pointer: Any, row: Row) -> list[tuple[Any, Any, int]]:
    """Each register's type in memory, its address, and how many of its lanes are used."""
    stored = ir.VectorType(BYTE if row.dtype == "bool" else row.part.element, row.width)
    return [
        (stored, builder.gep(pointer, [INT64(start)]), min(row.width, row.lanes - start))
        for start in range(0, row.lanes, row.width)
    ]


def _as_lanes(builder: Any, address: Any, vector: Any, lanes: int) -> Any:
    return builder.bitcast(address, ir.VectorType(vector.element, lanes).as_pointer())


def _mask(vector: Any, used: int) -> Any:
    return ir.Constant(
        ir.VectorType(BIT, vector.count), [BIT(k < used) for k in range(vector.count)]
    )


def load(builder: Any, pointer: Any, row: Row) -> list[Any]:
    registers = []
    for stored, address, used in _pieces(builder, pointer, row):
        if used.bit_count() == 1:
            register = builder.load(_as_lanes(builder, address, stored, used), align=1)
            lanes = [min(lane, used) for lane in range(row.width)]
            register = shuffle(builder, register, filled(register.type, 0), lanes)
        else:
            name, mask = f"llvm.masked.load.{suffix(stored)}.p0", _mask(stored, used)
            address = _as_lanes(builder, address, stored, row.width)
            register = call(builder, name, stored, address, INT32(1), mask, filled(stored, 0))
        if row.dtype == "bool":
            register = builder.icmp_unsigned("!=", register, filled(stored, 0))
        registers.append(register)
    return registers


def store(builder: Any, pointer: Any, parts: Parts) -> None:
    pieces = _pieces(builder, pointer, parts.row)
    for (stored, address, used), register in zip(pieces, parts.registers):
        if parts.row.dtype == "bool":
            register = builder.zext(register, stored)
        # Before AVX-512 a masked store is slower than two or three short ones.
        if used.bit_count() == 1 or processor().lanes < 16:
            register = shuffle(builder, register, register, range(used))
            builder.store(register, _as_lanes(builder, address, stored, used), align=1)
        else:
            name, mask = f"llvm.masked.store.{suffix(stored)}.p0", _mask(stored, used)
            address = _as_lanes(builder, address, stored, stored.count)
            call(builder, name, ir.VoidType(), register, address, INT32(1), mask)
