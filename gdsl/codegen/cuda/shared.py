"""Intrinsics on elements that change while a kernel runs."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from gdsl.codegen.cuda.intrinsics import boolean, define, int64, types
from gdsl.native.atomics import retried

_WORD = ir.IntType(64)


def _on_bits(builder: Any, text: str, kind: Any, array: Any, index: Any, *values: Any) -> Any:
    """One instruction on the element as an integer. It is never moved, merged or dropped."""
    word, register = ir.IntType(kind.bitwidth), "rl"[kind.bitwidth == 64]
    array = builder.addrspacecast(array, array.type.pointee.as_pointer(1))
    address = builder.ptrtoint(builder.gep(array, [index]), _WORD)
    constraints = ",".join([f"={register}", "l", *register * len(values), "~{memory}"])
    signature = ir.FunctionType(word, [_WORD, *[word] * len(values)])
    code = text.format(bits=kind.bitwidth)
    return builder.asm(signature, code, constraints, [address, *values], side_effect=True)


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


def _emit_load_flag(builder: Any, kinds: Any, array: Any, index: Any) -> Any:
    byte = builder.load(builder.gep(array, [index]))
    return builder.icmp_unsigned("!=", byte, byte.type(0))


def _emit_store_flag(builder: Any, kinds: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(builder.zext(value, array.type.pointee), builder.gep(array, [index]))


# Ordinary accesses to booleans, where Numba's own `array[index]` confuses a bit with a byte.
load_flag = define("load_flag", lambda array, at: (boolean, array, int64), _emit_load_flag)
store_flag = define(
    "store_flag", lambda array, at, value: (types.void, array, int64, boolean), _emit_store_flag
)
