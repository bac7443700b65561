"""Defining intrinsics and compiling kernels. No other module imports numba-cuda."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from gdsl.errors import DeviceError, how_to_install


@contextlib.contextmanager
def _with_row_stack() -> Iterator[None]:
    """numba-cuda reads `np.row_stack` as it loads its parts, and NumPy 2.5 has dropped that."""
    if "row_stack" in vars(np):
        yield
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        vars(np).pop("row_stack", None)


try:
    with _with_row_stack():
        import numba_cuda  # noqa: F401  (without it, `numba.cuda` is Numba's own, older target)
        from numba import cuda

        if cuda.config.ENABLE_CUDASIM:
            raise DeviceError("CUDA kernels cannot be compiled while NUMBA_ENABLE_CUDASIM is set.")
        from numba.cuda import cgutils as cgutils
        from numba.cuda import types as types
        from numba.cuda.datamodel.models import PointerModel as PointerModel
        from numba.cuda.extending import intrinsic as intrinsic
        from numba.cuda.extending import register_model as register_model
except ImportError as error:
    raise DeviceError(
        f"Compiling CUDA kernels needs numba-cuda ({error}). {how_to_install('cuda-compiler')}"
    ) from error

boolean, int8, uint8 = types.boolean, types.int8, types.uint8
int32, uint32, int64, uint64 = types.int32, types.uint32, types.int64, types.uint64
float32, float64 = types.float32, types.float64
pointer = types.CPointer


I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
GLOBAL_SPACE = 1
_compiling = threading.RLock()  # or one thread would take `np.row_stack` from another

Typing = tuple[Any, ...] | None  # (result, *parameters), or None to refuse the arguments


def compile_kernel(
    function: Callable[..., None], capability: tuple[int, int], max_threads: int | None
) -> str:
    """The PTX of a function whose parameters are annotated with these types."""
    annotations = inspect.get_annotations(function, eval_str=True)
    parameters = tuple(annotations[name] for name in inspect.signature(function).parameters)
    # Left out, `debug` and `opt` would follow the user's settings, and the cache keep the result.
    with _compiling, _with_row_stack():
        ptx, _ = cuda.compile_ptx(
            function, parameters, debug=False, opt=True, cc=capability, launch_bounds=max_threads
        )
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


def is_float(kind: Any) -> bool:
    return kind in (float32, float64)


def is_integer(kind: Any) -> bool:
    return kind in (int32, uint32, int64, uint64)
