"""Thread indices, shuffles and barriers. Grids and blocks have one dimension."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from gdsl.codegen.cuda.language.compiler import (
    I1,
    I32,
    I64,
    Typing,
    call,
    define,
    int32,
    int64,
    is_float,
    is_integer,
    types,
    uint32,
)


def _read_special(builder: Any, register: str) -> Any:
    return call(builder, f"llvm.nvvm.read.ptx.sreg.{register}", I32)


def _emit_global_id(builder: Any, kinds: Any) -> Any:
    block, size, thread = (
        builder.zext(_read_special(builder, register), I64)
        for register in ("ctaid.x", "ntid.x", "tid.x")
    )
    return builder.add(builder.mul(block, size), thread)


thread_id = define("thread_id", lambda: (int32,), lambda b, _: _read_special(b, "tid.x"))
block_id = define("block_id", lambda: (uint32,), lambda b, _: _read_special(b, "ctaid.x"))
global_id = define("global_id", lambda: (int64,), _emit_global_id)


# Warps and blocks. `mask` names the lanes that make the call together. A shuffle takes
# (mask, value, lane or distance, width) and stays inside groups of `width` lanes, a power of two.


def _shuffle(name: str, mode: int) -> Any:
    def typing(mask: Any, value: Any, lane: Any, width: Any) -> Typing:
        shuffles = is_float(value) or is_integer(value)
        return (value, uint32, value, int32, int32) if shuffles else None

    def emit(builder: Any, kinds: Any, mask: Any, value: Any, lane: Any, width: Any) -> Any:
        segment = builder.shl(builder.sub(I32(32), width), I32(8))
        bounds = builder.or_(segment, I32(31))

        def move(word: Any) -> Any:
            result = ir.LiteralStructType([I32, I1])
            operands = (mask, I32(mode), word, lane, bounds)
            pair = call(builder, "llvm.nvvm.shfl.sync.i32", result, *operands)
            return builder.extract_value(pair, 0)

        if kinds[1].bitwidth == 32:
            return builder.bitcast(move(builder.bitcast(value, I32)), value.type)
        bits = builder.bitcast(value, I64)
        low, high = (
            builder.zext(move(builder.trunc(half, I32)), I64)
            for half in (bits, builder.lshr(bits, I64(32)))
        )
        return builder.bitcast(builder.or_(low, builder.shl(high, I64(32))), value.type)

    return define(name, typing, emit)


def _emit_group_mask(builder: Any, kinds: Any, width: Any) -> Any:
    first = builder.and_(_read_special(builder, "laneid"), builder.neg(width))
    return builder.shl(builder.lshr(I32(-1), builder.sub(I32(32), width)), first)


shuffle, shuffle_xor = _shuffle("shuffle", 0), _shuffle("shuffle_xor", 3)
# The mask of the calling lane's group of `width` lanes.
group_mask = define("group_mask", lambda width: (uint32, int32), _emit_group_mask)
sync_block = define(
    "sync_block",
    lambda: (types.void,),
    lambda builder, _: call(builder, "llvm.nvvm.barrier0", ir.VoidType()),
)
sync_warp = define(
    "sync_warp",
    lambda mask: (types.void, uint32),
    lambda builder, _, mask: call(builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), mask),
)
