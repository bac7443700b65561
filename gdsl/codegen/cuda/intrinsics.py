"""What generated CUDA kernels are written in, and the only module that imports numba-cuda.

Numba widens `int32 + int32` to int64, and `float32 * 0.5` or `float32 / int32` to float64. Every
function here keeps the type of its first value (or of its pointer) and converts the others to it.

    import gdsl.codegen.cuda.intrinsics as gpu

    def halve(count: gpu.int32, x: gpu.pointer(gpu.float32), y: gpu.pointer(gpu.float32)):
        i = gpu.global_id()
        if i < count:
            gpu.store(y, i, gpu.load(x, i) * gpu.float32(0.5))
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from gdsl.errors import DeviceError

try:
    import numba_cuda  # noqa: F401  (without it, `numba.cuda` is Numba's own, older target)
    from numba import cuda
    from numba.cuda import cgutils, types
    from numba.cuda.datamodel.models import PointerModel
    from numba.cuda.extending import intrinsic, register_model
except ImportError as error:
    raise DeviceError(
        f"Compiling CUDA kernels needs the `cuda` extra: pip install 'gdsl[cuda]' ({error})"
    ) from error

boolean, int8, uint8 = types.boolean, types.int8, types.uint8
int32, uint32, int64, uint64 = types.int32, types.uint32, types.int64, types.uint64
float32, float64 = types.float32, types.float64
pointer = types.CPointer

FULL_MASK = 0xFFFFFFFF

_I1, _I32, _I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
_GLOBAL_SPACE, _SHARED_SPACE = 1, 3

Typing = tuple[Any, ...] | None  # (result, *parameters), or None to refuse the arguments


def inline(function: Callable[..., Any]) -> Any:
    """Decorate a helper that kernels call."""
    return cuda.jit(device=True, inline="always")(function)


def compile_kernel(
    function: Callable[..., None], capability: tuple[int, int], max_threads: int | None
) -> str:
    """The PTX of a function whose parameters are annotated with the types above."""
    annotations = inspect.get_annotations(function, eval_str=True)
    parameters = tuple(annotations[name] for name in inspect.signature(function).parameters)
    ptx, _ = cuda.compile_ptx(function, parameters, cc=capability, launch_bounds=max_threads)
    return str(ptx)


def define(name: str, typing: Callable[..., Typing], emit: Callable[..., Any]) -> Any:
    """An intrinsic. `emit(builder, kinds, *values)` gets values converted as `typing` asked."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = emit(builder, signature.args, *values)
        return context.get_dummy_value() if signature.return_type == types.void else result

    def resolve(context: Any, *kinds: Any) -> Any:
        chosen = typing(*map(types.unliteral, kinds))
        return chosen and (chosen[0](*chosen[1:]), lower)

    # Numba binds a call's arguments by this signature, so it cannot be left as *kinds.
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [context, *inspect.signature(typing).parameters.values()]
    vars(resolve)["__signature__"] = inspect.Signature(parameters)
    resolve.__name__ = resolve.__qualname__ = name
    return intrinsic(resolve)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _assembly(builder: Any, text: str, constraints: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.asm(kind, text, constraints, values, side_effect=True)


def _is_float(kind: Any) -> bool:
    return kind in (float32, float64)


def _is_integer(kind: Any) -> bool:
    return kind in (int32, uint32, int64, uint64)


# Where a thread is. Grids and blocks have one dimension.


def _read_special(builder: Any, register: str) -> Any:
    return call(builder, f"llvm.nvvm.read.ptx.sreg.{register}", _I32)


def _special(name: str, register: str) -> Any:
    return define(name, lambda: (int32,), lambda builder, _: _read_special(builder, register))


def _emit_global_id(builder: Any, kinds: Any) -> Any:
    block, size, thread = (
        builder.zext(_read_special(builder, register), _I64)
        for register in ("ctaid.x", "ntid.x", "tid.x")
    )
    return builder.add(builder.mul(block, size), thread)


thread_id = _special("thread_id", "tid.x")
block_id = _special("block_id", "ctaid.x")
block_size = _special("block_size", "ntid.x")
grid_size = _special("grid_size", "nctaid.x")
lane_id = _special("lane_id", "laneid")
global_id = define("global_id", lambda: (int64,), _emit_global_id)


# Global memory. Indices count elements, for vectors too, and a vector's address must be a
# multiple of its size. `load*` use the read-only cache, so they must not follow a write to that
# element in the same launch; `array[index]` is an ordinary load.


def _element(builder: Any, array: Any, index: Any, count: int = 1) -> tuple[Any, Any]:
    """The type of `count` elements, and their address in the global space."""
    kind = array.type.pointee if count == 1 else ir.VectorType(array.type.pointee, count)
    array = builder.addrspacecast(array, array.type.pointee.as_pointer(_GLOBAL_SPACE))
    address = builder.gep(array, [index], inbounds=True)
    return kind, builder.bitcast(address, kind.as_pointer(_GLOBAL_SPACE))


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
        family = "f" if _is_float(element) else "i"
        suffix = f"{family}{bits}" if count == 1 else f"v{step}{family}{bits}"
        function = f"llvm.nvvm.ldg.global.{family}.{suffix}.p1{suffix}"
        pieces = []
        for first in range(0, count, step):
            kind, address = _element(builder, array, builder.add(index, _I64(first)), step)
            pieces.append(call(builder, function, kind, address, _I32(alignment)))
        if count > 1:
            pieces = [builder.extract_element(p, _I32(k)) for p in pieces for k in range(step)]
        if element == boolean:
            pieces = [cgutils.is_true(builder, piece) for piece in pieces]
        return pieces[0] if count == 1 else cgutils.pack_array(builder, pieces)

    return define(name, typing, emit)


def _store_typing(array: Any, index: Any, count: int) -> Typing:
    if type(array) is not pointer or not isinstance(index, types.Integer):
        return None
    return (types.void, array, int64, *[array.dtype] * count)


def _emit_store(builder: Any, kinds: Any, array: Any, index: Any, *values: Any) -> None:
    kind, address = _element(builder, array, index, len(values))
    if kinds[0].dtype == boolean:
        values = tuple(builder.zext(value, array.type.pointee) for value in values)
    packed = values[0]
    if len(values) > 1:
        packed = kind(ir.Undefined)
        for position, value in enumerate(values):
            packed = builder.insert_element(packed, value, _I32(position))
    builder.store(packed, address, align=_alignment(kinds[0].dtype, len(values)))


load, load2, load4 = _load("load", 1), _load("load2", 2), _load("load4", 4)
store = define("store", lambda array, at, a: _store_typing(array, at, 1), _emit_store)
store2 = define("store2", lambda array, at, a, b: _store_typing(array, at, 2), _emit_store)
store4 = define("store4", lambda array, at, a, b, c, d: _store_typing(array, at, 4), _emit_store)


# Shared and local arrays: (constant length, type), indexed with []. Unlike Numba's own, they
# spend no instructions on negative indices, and start unwritten.


class _Scratch(types.CPointer):
    """A type of its own, so that the functions for global memory refuse it."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"scratch({dtype})"


register_model(_Scratch)(PointerModel)


def _scratch(shared: bool) -> Any:
    def array(context: Any, length: Any, dtype: Any) -> Any:
        if not isinstance(length, types.IntegerLiteral):
            return None

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            element = context.get_data_type(dtype.instance_type)
            kind = ir.ArrayType(element, max(1, length.literal_value))
            if shared:
                storage = cgutils.add_global_variable(builder.module, kind, "buffer", _SHARED_SPACE)
                storage.initializer, storage.linkage = kind(ir.Undefined), "internal"
            else:
                with builder.goto_entry_block():
                    storage = builder.alloca(kind)
            storage.align = 16
            convert = builder.addrspacecast if shared else builder.bitcast
            return convert(storage, element.as_pointer())

        return _Scratch(dtype.instance_type)(length, dtype), lower

    return intrinsic(array)


shared_array, local_array = _scratch(shared=True), _scratch(shared=False)


# Atomics on global memory: (array, index, value), or (array, index, expected, value) for
# `atomic_cas`. Each returns the old element. Minimum and maximum are for integers.


def _atomic(operation: str, floats: bool) -> Any:
    def choose(array: Any, operands: int) -> Typing:
        kind = array.dtype if type(array) is pointer else None
        if _is_integer(kind) or (floats and _is_float(kind)):
            return (kind, array, int64, *[kind] * operands)
        return None

    def emit(builder: Any, kinds: Any, array: Any, index: Any, *values: Any) -> Any:
        element = kinds[0].dtype
        bits = element.bitwidth
        if operation == "cas":
            family = "b"
        elif _is_float(element):
            family = "f"
        else:
            family = "s" if element.signed and operation != "add" else "u"
        register = ("fd" if _is_float(element) else "rl")[bits == 64]
        operands = ", ".join(f"${2 + k}" for k in range(len(values)))
        text = f"atom.global.{operation}.{family}{bits} $0, [$1], {operands};"
        constraints = ",".join([f"={register}", "l", *register * len(values), "~{memory}"])
        kind, address = _element(builder, array, index)
        return _assembly(builder, text, constraints, kind, builder.ptrtoint(address, _I64), *values)

    if operation == "cas":
        return define("atomic_cas", lambda array, at, expected, value: choose(array, 2), emit)
    return define(f"atomic_{operation}", lambda array, at, value: choose(array, 1), emit)


atomic_add, atomic_cas = _atomic("add", floats=True), _atomic("cas", floats=True)
atomic_min, atomic_max = _atomic("min", floats=False), _atomic("max", floats=False)


# Warps and blocks. `mask` names the lanes that make the call together. A shuffle takes
# (mask, value, lane or distance, width) and stays inside groups of `width` lanes, a power of two.


def _shuffle(name: str, mode: int) -> Any:
    def typing(mask: Any, value: Any, lane: Any, width: Any) -> Typing:
        shuffles = _is_float(value) or _is_integer(value)
        return (value, uint32, value, int32, int32) if shuffles else None

    def emit(builder: Any, kinds: Any, mask: Any, value: Any, lane: Any, width: Any) -> Any:
        segment = builder.shl(builder.sub(_I32(32), width), _I32(8))
        bounds = segment if name == "shuffle_up" else builder.or_(segment, _I32(31))

        def move(word: Any) -> Any:
            result = ir.LiteralStructType([_I32, _I1])
            operands = (mask, _I32(mode), word, lane, bounds)
            pair = call(builder, "llvm.nvvm.shfl.sync.i32", result, *operands)
            return builder.extract_value(pair, 0)

        if kinds[1].bitwidth == 32:
            return builder.bitcast(move(builder.bitcast(value, _I32)), value.type)
        bits = builder.bitcast(value, _I64)
        low, high = (
            builder.zext(move(builder.trunc(half, _I32)), _I64)
            for half in (bits, builder.lshr(bits, _I64(32)))
        )
        return builder.bitcast(builder.or_(low, builder.shl(high, _I64(32))), value.type)

    return define(name, typing, emit)


def _vote(name: str, mode: int, result: Any) -> Any:
    def emit(builder: Any, kinds: Any, mask: Any, condition: Any) -> Any:
        both = ir.LiteralStructType([_I32, _I1])
        pair = call(builder, "llvm.nvvm.vote.sync", both, mask, _I32(mode), condition)
        return builder.extract_value(pair, int(result == boolean))

    return define(name, lambda mask, condition: (result, uint32, boolean), emit)


def _emit_group_mask(builder: Any, kinds: Any, width: Any) -> Any:
    first = builder.and_(_read_special(builder, "laneid"), builder.neg(width))
    return builder.shl(builder.lshr(_I32(-1), builder.sub(_I32(32), width)), first)


shuffle, shuffle_up = _shuffle("shuffle", 0), _shuffle("shuffle_up", 1)
shuffle_down, shuffle_xor = _shuffle("shuffle_down", 2), _shuffle("shuffle_xor", 3)
vote_all, vote_any = _vote("vote_all", 0, boolean), _vote("vote_any", 1, boolean)
ballot = _vote("ballot", 3, uint32)
# The mask of the calling lane's group of `width` lanes.
group_mask = define("group_mask", lambda width: (uint32, int32), _emit_group_mask)
sync_block = cuda.syncthreads
sync_warp = define(
    "sync_warp",
    lambda mask: (types.void, uint32),
    lambda builder, _, mask: call(builder, "llvm.nvvm.bar.warp.sync", ir.VoidType(), mask),
)


# Arithmetic.


def _select_typing(condition: Any, chosen: Any, other: Any) -> Typing:
    # Converting a float to the first value's integer type would lose its fraction unnoticed.
    if _is_float(other) and not _is_float(chosen):
        return None
    return (chosen, boolean, chosen, chosen)


select = define("select", _select_typing, lambda builder, _, *values: builder.select(*values))


_TWO_OVER_PI = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F  # times 2**198


def _emit_trigonometry(builder: Any, name: str, x: Any) -> Any:
    """float32 sin, cos or tan. libdevice's reduce a large angle in float64 and local memory."""
    # |x| = mantissa * 2**(exponent - 150), so only 96 bits of 2/pi, chosen by the exponent,
    # affect the number of quarter turns modulo 4 (Payne and Hanek). It gets 62 fraction bits.
    if "two_over_pi" not in builder.module.globals:
        windows = [_TWO_OVER_PI << exponent >> 254 for exponent in range(256)]
        words = [word for w in windows for word in ((w >> 32) % 2**64, w % 2**32)]
        kind = ir.ArrayType(_I64, len(words))
        table = cgutils.add_global_variable(builder.module, kind, "two_over_pi", _GLOBAL_SPACE)
        table.initializer, table.global_constant, table.linkage = kind(words), True, "internal"
    table, bits = builder.module.globals["two_over_pi"], builder.bitcast(x, _I32)
    row = builder.and_(builder.lshr(bits, _I32(22)), _I32(510))
    mantissa = builder.zext(builder.or_(builder.and_(bits, _I32(2**23 - 1)), _I32(2**23)), _I64)
    high, low = (
        builder.mul(mantissa, builder.load(builder.gep(table, [_I32(0), index])))
        for index in (row, builder.add(row, _I32(1)))
    )
    turns = builder.add(high, builder.lshr(low, _I64(32)))
    turns = builder.select(builder.icmp_signed("<", bits, _I32(0)), builder.neg(turns), turns)
    quadrant = builder.lshr(builder.add(turns, _I64(2**61)), _I64(62))
    fraction = builder.sitofp(builder.shl(turns, _I64(2)), x.type)
    # Adding x * 0 makes the angle NaN when x is not finite.
    angle = builder.fadd(
        builder.fmul(fraction, x.type(math.pi / 2**65)), builder.fmul(x, x.type(0))
    )
    angle = builder.select(builder.fcmp_ordered("<", builder.fmul(x, x), x.type(0.6)), x, angle)

    def taylor(highest: int) -> Any:
        total, square = x.type(0), builder.fmul(angle, angle)
        for power in range(highest, -1, -2):
            term = x.type((-1) ** (power // 2) / math.factorial(power))
            total = builder.fadd(builder.fmul(total, square), term) if power < highest else term
        return total

    def sine(quadrant: Any) -> Any:
        odd, lower_half = (builder.trunc(builder.lshr(quadrant, _I64(k)), _I1) for k in (0, 1))
        value = builder.select(odd, taylor(10), builder.fmul(angle, taylor(9)))
        return builder.select(lower_half, builder.fsub(x.type(-0.0), value), value)

    both = {"sin": sine(quadrant), "cos": sine(builder.add(quadrant, _I64(1)))}
    return builder.fdiv(*both.values()) if name == "tan" else both[name]


def _libdevice(name: str, arity: int = 1) -> Any:
    def emit(builder: Any, kinds: Any, *values: Any) -> Any:
        if kinds[0] == float32 and name in ("sin", "cos", "tan"):
            return _emit_trigonometry(builder, name, *values)
        suffix = "f" if kinds[0] == float32 else ""
        return call(builder, f"__nv_{name}{suffix}", values[0].type, *values)

    if arity == 1:
        return define(name, lambda x: (x, x) if _is_float(x) else None, emit)
    return define(name, lambda x, y: (x, x, x) if _is_float(x) else None, emit)


exp, expm1, log, log1p = map(_libdevice, ("exp", "expm1", "log", "log1p"))
exp2, log2, log10, erf, sqrt = map(_libdevice, ("exp2", "log2", "log10", "erf", "sqrt"))
sin, cos, tan, asin, acos, atan = map(_libdevice, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_libdevice, ("sinh", "cosh", "tanh"))
asinh, acosh, atanh = map(_libdevice, ("asinh", "acosh", "atanh"))
floor, ceil, rint, trunc = map(_libdevice, ("floor", "ceil", "rint", "trunc"))
atan2, pow, fmod, copysign = (_libdevice(name, 2) for name in ("atan2", "pow", "fmod", "copysign"))


def _emit_abs(builder: Any, kinds: Any, x: Any) -> Any:
    if _is_float(kinds[0]):
        return call(builder, "__nv_fabsf" if kinds[0] == float32 else "__nv_fabs", x.type, x)
    return builder.select(builder.icmp_signed("<", x, x.type(0)), builder.neg(x), x)


def _extreme(name: str, comparison: str) -> Any:
    """As in NumPy, the result is NaN when either value is."""

    def typing(x: Any, y: Any) -> Typing:
        return (x, x, x) if _is_float(x) or (_is_integer(x) and not _is_float(y)) else None

    def emit(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
        if _is_float(kinds[0]):
            is_nan = builder.fcmp_unordered("uno", x, x)
            wins = builder.or_(builder.fcmp_ordered(comparison, x, y), is_nan)
        else:
            compare = builder.icmp_signed if kinds[0].signed else builder.icmp_unsigned
            wins = compare(comparison, x, y)
        return builder.select(wins, x, y)

    return define(name, typing, emit)


abs = define("abs", lambda x: (x, x) if x in (float32, float64, int32, int64) else None, _emit_abs)
maximum, minimum = _extreme("maximum", ">"), _extreme("minimum", "<")


def _wrapping(name: str, signed: str, unsigned: str | None = None) -> Any:
    def typing(x: Any, y: Any) -> Typing:
        return (x, x, x) if _is_integer(x) and isinstance(y, types.Integer) else None

    def emit(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
        return getattr(builder, signed if kinds[0].signed else unsigned or signed)(x, y)

    return define(name, typing, emit)


def _emit_mul_high(builder: Any, kinds: Any, x: Any, y: Any) -> Any:
    return call(builder, "__nv_umulhi" if kinds[0] == uint32 else "__nv_umul64hi", x.type, x, y)


# Integers that wrap at their own width. `div` and `rem` round towards zero, as in C, and a
# shift's distance must be less than the width.
add, sub, mul = _wrapping("add", "add"), _wrapping("sub", "sub"), _wrapping("mul", "mul")
div, rem = _wrapping("div", "sdiv", "udiv"), _wrapping("rem", "srem", "urem")
bit_and, bit_or = _wrapping("bit_and", "and_"), _wrapping("bit_or", "or_")
bit_xor = _wrapping("bit_xor", "xor")
shift_left, shift_right = _wrapping("shift_left", "shl"), _wrapping("shift_right", "ashr", "lshr")
mul_high = define(
    "mul_high", lambda x, y: (x, x, x) if x in (uint32, uint64) else None, _emit_mul_high
)
count_bits = define(
    "count_bits",
    lambda mask: (int32, uint32),
    lambda builder, _, mask: call(builder, "__nv_popc", _I32, mask),
)
