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
    while length > 1:
        half = 1 << ((length - 1).bit_length() - 1)
        low, high = (
            select_lanes(
                builder,
                [parts],
                [
                    (o * length + k) * inner + i if k < length else -1
                    for o in range(outer)
                    for k in range(start, start + half)
                    for i in range(inner)
                ],
                unit,
            )
            for start in (0, half)
        )
        combined = [combine(builder, a, b) for a, b in zip(low.registers, high.registers)]
        parts, length = Parts(low.row, combined), half
    return parts


def _pieces(builder: Any, pointer: Any, row: Row) -> list[tuple[Any, Any]]:
    """Each register's address, and the mask of its lanes where they are not all used."""
    stored = ir.VectorType(BYTE if row.dtype == "bool" else row.part.element, row.width)
    pieces = []
    for start in range(0, row.lanes, row.width):
        address = builder.bitcast(builder.gep(pointer, [INT64(start)]), stored.as_pointer())
        used = [BIT(start + lane < row.lanes) for lane in range(row.width)]
        whole = start + row.width <= row.lanes
        pieces.append(
            (address, None if whole else ir.Constant(ir.VectorType(BIT, row.width), used))
        )
    return pieces


def load(builder: Any, pointer: Any, row: Row) -> list[Any]:
    registers = []
    for address, mask in _pieces(builder, pointer, row):
        stored = address.type.pointee
        if mask is None:
            register = builder.load(address, align=1)
        else:
            name = f"llvm.masked.load.{suffix(stored)}.p0"
            register = call(builder, name, stored, address, INT32(1), mask, filled(stored, 0))
        if row.dtype == "bool":
            register = builder.icmp_unsigned("!=", register, filled(stored, 0))
        registers.append(register)
    return registers


def store(builder: Any, pointer: Any, parts: Parts) -> None:
    for (address, mask), register in zip(_pieces(builder, pointer, parts.row), parts.registers):
        stored = address.type.pointee
        if parts.row.dtype == "bool":
            register = builder.zext(register, stored)
        if mask is None:
            builder.store(register, address, align=1)
        else:
            name = f"llvm.masked.store.{suffix(stored)}.p0"
            call(builder, name, ir.VoidType(), register, address, INT32(1), mask)
