"""Primitives that `gdsl.nn` needs beyond NumPy. Each works on traced values and plain arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.frontend.arrays import indexing, numbers
from gdsl.frontend.arrays.arithmetic import as_float, elementwise
from gdsl.frontend.arrays.context import active_trace, assumed_float
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.state import State, values_of
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described, is_numeric
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.language.edge_arrays import itemwise
from gdsl.frontend.language.edge_reductions import mapped
from gdsl.frontend.language.sequences import Edges, varies
from gdsl.frontend.program import inputs, trees
from gdsl.frontend.program.randomness import randomness
from gdsl.graph.host_views import as_array
from gdsl.graph.untraced import is_tensor
from gdsl.ir import elementwise as ew
from gdsl.ir import random
from gdsl.ir.core import INT32
from gdsl.ir.leaves import GRADIENT_OF, ROW_ID, constant, iota
from gdsl.runtime.foreign import is_cuda_array


@takes_traced_values
def is_compiling() -> bool:
    return active_trace.get() is not None


@takes_traced_values
@itemwise
def floats(x: Any) -> Any:
    """`x` as an array of the call's float type. A sparse matrix stays one."""
    if active_trace.get():
        return as_float(running().captures.adopt(x))
    x = values_of(x)
    array = x if inputs.is_sparse(x) else inputs.array_from(x, "x")
    if is_tensor(x) and isinstance(array, np.ndarray):
        array = array.copy()  # the caller may return it, and a view must not outlive the call
    from_python = isinstance(x, list | tuple) or (type(x) is float and not literal.running.get())
    if not inputs.is_sparse(x):
        inputs.stored_dtype("x", array)
    return (
        array if array.dtype.kind == "f" and not from_python else array.astype(assumed_float.get())
    )


@takes_traced_values
def dense_floats(x: Any) -> Any:
    """As `floats`, for work that SciPy cannot do on a sparse matrix."""
    if inputs.is_sparse(x) and not is_compiling():
        raise DataTypeError(
            "An activation, a norm or a loss is given a sparse matrix. Put an `nn.Linear` or a "
            "graph layer first, or pass `x.toarray()`."
        )
    return floats(x)


@takes_traced_values
@itemwise
def sigmoid(x: Any) -> Any:
    if is_compiling():
        return elementwise(ew.sigmoid, x, least="f")
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-dense_floats(x)))


@takes_traced_values
def stop_gradient(x: Any) -> Any:
    """`x`, through which no gradient passes. It may be a tuple, a list or a dict of arrays."""
    if isinstance(x, State) or is_tensor(x):
        return x.detach()
    trace = active_trace.get()
    if isinstance(x, Tracer):
        return x.without_gradient()
    if isinstance(x, tuple | list | dict):
        x = running().plain(x) if trace else x
        if varies(x):
            return Edges(mapped(stop_gradient, x[:]))
        return trees.like(x, [stop_gradient(part) for part in trees.parts(x)])
    if x is None or is_numeric(x) or inputs.is_sparse(x) or is_cuda_array(x):
        return x
    raise DataTypeError(
        f"`stop_gradient` takes arrays, not {described(x)}. Put a generator in a list. To freeze "
        "a module, call its `requires_grad_(False)`."
    )


@takes_traced_values
def refuse_inside_layer(what: str) -> None:
    """For work on statistics of all the rows, which one vertex or edge cannot see."""
    trace = active_trace.get()
    if (trace and trace.scope) or (not trace and literal.running.get()):
        raise CompileError(
            f"{what} needs statistics of all the rows, but a decorated function sees only one.",
            "Apply it to the layer's result, or use `nn.LayerNorm`.",
        )


@takes_traced_values
def checked_ids(ids: Any, count: Any, limit: str, name: str) -> Any:
    """`ids`, which must be integers from 0 up to `count`. `limit` completes the message."""
    if is_compiling():
        tracer = as_tracer(ids)
        label = tracer.name if tracer.node.name or tracer.node.args else f"`{name}`"
        if tracer.node.is_float:
            raise DataTypeError(f"{label} must hold integers, but it is {tracer.dtype}.")
        return tracer.like(indexing.checked(tracer, int(count), limit, from_end=False))
    array = as_array(values_of(ids), name)
    if array.dtype.kind not in "iub" and array.size:
        raise DataTypeError(f"`{name}` must hold integers, but it is {array.dtype}.")
    if (wrong := array[(array < 0) | (array >= count)]).size:
        raise DataError(
            f"`{name}` holds {wrong.max()}, but {limit.replace('{bound}', str(count))}."
        )
    return array.astype(np.int64)


def _scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


@takes_traced_values
@itemwise
def drop(x: Any, p: Any) -> Any:
    """Zero each element with probability `p`, and scale the others to keep the mean."""
    x, trace = floats(x), active_trace.get()
    if trace is None:
        return _drop_now(x, p)
    scope = trace.scope and trace.scope.widest
    loops = [entry for entry in trace.control if isinstance(entry, Scope) and entry.parent]
    if len(loops) > 1 and not all(loop.encloses(scope) for loop in loops):
        raise CompileError(
            "Dropout in a nested edge loop cannot draw for each pass of the loops around it.",
            "Build the inner list inside those loops, or apply it outside the inner one.",
        )
    # A global's first axis counts as its rows, as it does for a plain array.
    node = x.within(scope) if scope else x.as_rows() if x.ndim else x.node
    space = scope.space if scope else node.space
    stream = random.random_stream(
        trace.random_key(), ROW_ID(space=space) if space else constant(0, INT32)
    )
    least = as_tracer(numbers.apply(random.threshold, p), INT32).node
    keep = ew.less_equal(least, random.random_bits(stream, iota(node.shape)))
    scale = as_tracer(numbers.apply(_scale, p), node.dtype).node
    return Tracer(ew.where(keep, ew.multiply(node, scale), 0), scope)


def _drop_now(x: Any, p: float) -> Any:
    (key,) = randomness.take(1)
    if inputs.is_sparse(x):
        kept = x.tocsr(copy=True)
        row_ids = np.repeat(np.arange(x.shape[0]), np.diff(kept.indptr))
        keep = random.draws(key, row_ids, kept.indices) >= random.threshold(p)
        kept.data = np.where(keep, kept.data * _scale(p), 0)
        return kept
    row_ids, columns = np.arange(math.prod(x.shape[:1])), np.arange(math.prod(x.shape[1:]))
    keep = random.draws(key, row_ids[:, None], columns) >= random.threshold(p)
    return np.where(keep.reshape(x.shape), x * _scale(p), 0)


@takes_traced_values
def with_gradient_of(value: Any, stand_in: Any) -> Any:
    """`value`, whose gradient goes to `stand_in`. The two have one shape."""
    return elementwise(GRADIENT_OF, value, stand_in) if active_trace.get() else value
