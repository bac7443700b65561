"""Atomic operations, on elements that other threads may change while a kernel runs."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from gdsl.codegen.cuda.language.compiler import (
    I64,
    Typing,
    define,
    int64,
    is_float,
    is_integer,
    pointer,
)
from gdsl.codegen.cuda.language.memory import element_at
from gdsl.native.atomics import retried


def _assembly(builder: Any, text: str, constraints: str, result: Any, *values: Any) -> Any:
    """It is never moved, merged or dropped."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.asm(kind, text, constraints, values, side_effect=True)


# Atomics on global memory: (array, index, value), or (array, index, expected, value) for
# `atomic_cas`. Each returns the old element. Minimum and maximum are for integers.


def _atomic(operation: str, floats: bool) -> Any:
    def choose(array: Any, operands: int) -> Typing:
        kind = array.dtype if type(array) is pointer else None
        if is_integer(kind) or (floats and is_float(kind)):
            return (kind, array, int64, *[kind] * operands)
        return None

    def emit(builder: Any, kinds: Any, array: Any, index: Any, *values: Any) -> Any:
        element = kinds[0].dtype
        bits = element.bitwidth
        if operation == "cas":
            family = "b"
        elif is_float(element):
            family = "f"
        else:
            family = "s" if element.signed and operation != "add" else "u"
        register = ("fd" if is_float(element) else "rl")[bits == 64]
        operands = ", ".join(f"${2 + k}" for k in range(len(values)))
        text = f"atom.global.{operation}.{family}{bits} $0, [$1], {operands};"
        constraints = ",".join([f"={register}", "l", *register * len(values), "~{memory}"])
        kind, address = element_at(builder, array, index)
        return _assembly(builder, text, constraints, kind, builder.ptrtoint(address, I64), *values)

    if operation == "cas":
        return define("atomic_cas", lambda array, at, expected, value: choose(array, 2), emit)
    return define(f"atomic_{operation}", lambda array, at, value: choose(array, 1), emit)


atomic_add, atomic_cas = _atomic("add", floats=True), _atomic("cas", floats=True)
atomic_min, atomic_max = _atomic("min", floats=False), _atomic("max", floats=False)


def _on_bits(builder: Any, text: str, kind: Any, array: Any, index: Any, *values: Any) -> Any:
    """One instruction on the element as an integer."""
    word, register = ir.IntType(kind.bitwidth), "rl"[kind.bitwidth == 64]
    address = builder.ptrtoint(element_at(builder, array, index)[1], I64)
    constraints = ",".join([f"={register}", "l", *register * len(values), "~{memory}"])
    return _assembly(builder, text.format(bits=kind.bitwidth), constraints, word, address, *values)


def _load_bits(builder: Any, kinds: Any, array: Any, index: Any) -> Any:
    return _on_bits(
        builder, "ld.relaxed.gpu.global.b{bits} $0, [$1];", kinds[0].dtype, array, index
    )


def _emit_load(builder: Any, kinds: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(_load_bits(builder, kinds, array, index), array.type.pointee)


def _emitter(how: str) -> Any:
    def emit(builder: Any, kinds: Any, array: Any, index: Any, *operands: Any) -> Any:
        def swap(expected: Any, new: Any) -> Any:
            text = "atom.global.cas.b{bits} $0, [$1], $2, $3;"
            return _on_bits(builder, text, kinds[0].dtype, array, index, expected, new)

        return retried(builder, _load_bits(builder, kinds, array, index), swap, how, *operands)

    return emit


def _typing(array: Any, operands: int) -> tuple[Any, ...]:
    return (array.dtype, array, int64, *[array.dtype] * operands)


shared_load = define("shared_load", lambda array, at: _typing(array, 0), _emit_load)
# For floats. They compare by value, where `atomic_cas` compares bits.
shared_min = define("shared_min", lambda array, at, value: _typing(array, 1), _emitter("min"))
shared_max = define("shared_max", lambda array, at, value: _typing(array, 1), _emitter("max"))
shared_cas = define("shared_cas", lambda array, at, old, new: _typing(array, 2), _emitter("cas"))
