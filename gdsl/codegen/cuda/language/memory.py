"""Loads and stores."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from gdsl.codegen.cuda.language.compiler import (
    GLOBAL_SPACE,
    I32,
    I64,
    PointerModel,
    Typing,
    boolean,
    call,
    cgutils,
    define,
    int64,
    intrinsic,
    is_float,
    pointer,
    register_model,
    types,
)

_SHARED_SPACE = 3


# Global memory. Indices count elements, for vectors too, and a vector's address must be a
# multiple of its size. `load*` use the read-only cache, so they must not follow a write to that
# element in the same launch; `array[index]` is an ordinary load.


def element_at(builder: Any, array: Any, index: Any, count: int = 1) -> tuple[Any, Any]:
    """The type of `count` elements, and their address in the global space."""
    kind = array.type.pointee if count == 1 else ir.VectorType(array.type.pointee, count)
    array = builder.addrspacecast(array, array.type.pointee.as_pointer(GLOBAL_SPACE))
    address = builder.gep(array, [index], inbounds=True)
    return kind, builder.bitcast(address, kind.as_pointer(GLOBAL_SPACE))


def _alignment(kind: Any, count: int) -> int:
    # The widest access is 16 bytes; four float64s are moved in two.
    return min(16, max(8, getattr(kind, "bitwidth", 8)) // 8 * count)


def _load(name: str, count: int) -> Any:
    def typing(array: Any, index: Any) -> Typing:
        if type(array) is not pointer or not isinstance(index, types.Integer):
            return None
        return (array.dtype if count == 1 else types.UniTuple(array.dtype, count), array, int64)

    def emit(builder: Any, kinds: Any, array: Any, index: Any) -> Any:
        element = kinds[0].dtype
        alignment = _alignment(element, count)
        bits = getattr(element, "bitwidth", 8)
        step = alignment * 8 // bits
        family = "f" if is_float(element) else "i"
        suffix = f"{family}{bits}" if count == 1 else f"v{step}{family}{bits}"
        function = f"llvm.nvvm.ldg.global.{family}.{suffix}.p1{suffix}"
        pieces = []
        for first in range(0, count, step):
            kind, address = element_at(builder, array, builder.add(index, I64(first)), step)
            pieces.append(call(builder, function, kind, address, I32(alignment)))
        if count > 1:
            pieces = [builder.extract_element(p, I32(k)) for p in pieces for k in range(step)]
        if element == boolean:
            pieces = [cgutils.is_true(builder, piece) for piece in pieces]
        return pieces[0] if count == 1 else cgutils.pack_array(builder, pieces)

    return define(name, typing, emit)


def _store_typing(array: Any, index: Any, count: int) -> Typing:
    if type(array) is not pointer or not isinstance(index, types.Integer):
        return None
    return (types.void, array, int64, *[array.dtype] * count)


def _emit_store(builder: Any, kinds: Any, array: Any, index: Any, *values: Any) -> None:
    kind, address = element_at(builder, array, index, len(values))
    if kinds[0].dtype == boolean:
        values = tuple(builder.zext(value, array.type.pointee) for value in values)
    packed = values[0]
    if len(values) > 1:
        packed = kind(ir.Undefined)
        for position, value in enumerate(values):
            packed = builder.insert_element(packed, value, I32(position))
    builder.store(packed, address, align=_alignment(kinds[0].dtype, len(values)))


load, load2, load4 = _load("load", 1), _load("load2", 2), _load("load4", 4)
store = define("store", lambda array, at, a: _store_typing(array, at, 1), _emit_store)
store2 = define("store2", lambda array, at, a, b: _store_typing(array, at, 2), _emit_store)
store4 = define("store4", lambda array, at, a, b, c, d: _store_typing(array, at, 4), _emit_store)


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


# A block's shared memory. Unlike Numba's own arrays, these spend no instructions on negative
# indices, and start unwritten.


class _Scratch(types.CPointer):
    """A type of its own, so that the functions for global memory refuse it."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"scratch({dtype})"


register_model(_Scratch)(PointerModel)


@intrinsic
def shared_array(context: Any, length: Any, dtype: Any) -> Any:
    """`length` is a constant. The result is indexed with []."""
    if not isinstance(length, types.IntegerLiteral):
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_data_type(dtype.instance_type)
        kind = ir.ArrayType(element, max(1, length.literal_value))
        storage = cgutils.add_global_variable(builder.module, kind, "buffer", _SHARED_SPACE)
        storage.initializer, storage.linkage, storage.align = kind(ir.Undefined), "internal", 16
        return builder.addrspacecast(storage, element.as_pointer())

    return _Scratch(dtype.instance_type)(length, dtype), lower
