"""Atomic updates of one array element, for kernels to import. Each returns the old value.

All but addition read the element first, and write only if it would change: most attempts in a graph
search change nothing, and a read leaves the cache line shared. Memory ordering is relaxed, since
the end of a launch synchronises the threads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gdsl.native.intrinsic import Intrinsic
from gdsl.native.vectors import ELEMENTS, INT32, Parts, Row

# `change(builder, old, *operands)` gives whether to write, and what.
Change = Callable[..., tuple[Any, Any]]


def _compare(builder: Any, symbol: str, a: Any, b: Any) -> Any:
    compare = builder.icmp_signed if isinstance(a.type, ir.IntType) else builder.fcmp_ordered
    return compare(symbol, a, b)


def _sum(builder: Any, old: Any, value: Any) -> tuple[Any, Any]:
    return ir.IntType(1)(1), builder.fadd(old, value)


def _extreme(symbol: str) -> Change:
    def change(builder: Any, old: Any, value: Any) -> tuple[Any, Any]:
        # As in NumPy, NaN wins.
        stays = _compare(builder, symbol, old, value)
        return builder.and_(builder.not_(stays), _compare(builder, "==", old, old)), value

    return change


def _swap(builder: Any, old: Any, expected: Any, value: Any) -> tuple[Any, Any]:
    return _compare(builder, "==", old, expected), value


CHANGES: dict[str, Change] = {
    "add": _sum,
    "min": _extreme("<="),
    "max": _extreme(">="),
    "cas": _swap,
}


def retried(
    builder: Any, first: Any, swap: Callable[[Any, Any], Any], how: str, *operands: Any
) -> Any:
    """A compare-and-swap loop, which repeats the change until no other thread interferes.

    `first` is the element's bits, and `swap(expected, new)` returns the bits that it found.
    """
    entry, element = builder.block, operands[0].type
    look, write, done = (builder.append_basic_block(name) for name in ("look", "write", "done"))
    builder.branch(look)
    builder.position_at_end(look)
    bits = builder.phi(first.type)
    old = builder.bitcast(bits, element)
    wanted, new = CHANGES[how](builder, old, *operands)
    builder.cbranch(wanted, write, done)
    builder.position_at_end(write)
    found = swap(bits, builder.bitcast(new, first.type))
    builder.cbranch(builder.icmp_unsigned("==", found, bits), done, look)
    bits.add_incoming(first, entry)
    bits.add_incoming(found, write)
    builder.position_at_end(done)
    return old


def _bits(builder: Any, row: Row, pointer: Any, offset: Any) -> tuple[Any, Any]:
    """The element's address as a pointer to an integer of its size, and that integer."""
    word = ir.IntType(int(row.dtype[-2:]))
    address = builder.bitcast(builder.gep(pointer, [offset]), word.as_pointer())
    return address, builder.load_atomic(address, "monotonic", word.width // 8)


def _as_row(builder: Any, row: Row, value: Any) -> list[Any]:
    return [builder.insert_element(row.part(None), value, INT32(0))]


def _emit_load(builder: Any, row: Row, pointer: Any, offset: Any) -> list[Any]:
    bits = _bits(builder, row, pointer, offset)[1]
    return _as_row(builder, row, builder.bitcast(bits, ELEMENTS[row.dtype]))


def _update(how: str) -> Intrinsic:
    def emit(builder: Any, row: Row, pointer: Any, offset: Any, *given: Parts) -> list[Any]:
        operands = [builder.extract_element(x.registers[0], INT32(0)) for x in given]
        if how == "add" and row.dtype.startswith("int"):
            old = builder.atomic_rmw("add", builder.gep(pointer, [offset]), *operands, "monotonic")
            return _as_row(builder, row, old)
        address, first = _bits(builder, row, pointer, offset)

        def swap(expected: Any, new: Any) -> Any:
            return builder.extract_value(builder.cmpxchg(address, expected, new, "monotonic"), 0)

        return _as_row(builder, row, retried(builder, first, swap, how, *operands))

    return Intrinsic(f"shared_{how}", lambda pointer, offset, *given: given[-1], emit)


shared_load = Intrinsic("shared_load", lambda pointer, _: Row(pointer.dtype.name, 1), _emit_load)
shared_add, shared_min, shared_max, shared_cas = map(_update, CHANGES)
