"""`np.add.at` and its kin on whole arrays: a reduction along the ids."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataTypeError
from gdsl.frontend.arrays import indexing, integers, shaping
from gdsl.frontend.arrays.arithmetic import promoted
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.ir import reducers
from gdsl.ir.relations import reduce

_REDUCERS: dict[Any, reducers.Plain] = {
    np.add: reducers.SUM,
    np.subtract: reducers.SUM,
    np.maximum: reducers.MAX,
    np.minimum: reducers.MIN,
}


def scattered(ufunc: np.ufunc, array: Any, key: Any, values: Any) -> Tracer:
    """What `array` would be after `ufunc.at(array, key, values)`."""
    name = f"`np.{ufunc.__name__}.at`"
    if current().scope:
        raise CompileError(
            f"{name} works on whole arrays, not inside a vertex or edge function.",
            "Write `total[k] += value`.",
        )
    target, ids = as_tracer(array), None if isinstance(key, tuple | slice) else as_tracer(key)
    if ufunc not in _REDUCERS or ids is None or ids.ndim != 1 or not target.ndim:
        raise CompileError(
            f"gdsl does not compile this {name}.",
            "Use `add`, `subtract`, `maximum` or `minimum`, with one flat array of row ids.",
        )
    if kind_of(ids) != "i":
        raise DataTypeError(f"The ids of {name} must be integers, but they are {ids.dtype}.")
    if kind_of(target) != "f" and (kind_of(target) == "b" or kind_of(values) == "f"):
        raise DataTypeError(f"{name} would round its result to {target.dtype}. Start from floats.")
    table, index = target.as_rows(), ids.as_rows()
    assert table.space and index.space
    if not indexing.names_rows_of(index, table.space):
        index = indexing.checked(Tracer(index), table.space, f"{target.name} has {{bound}} rows")
    assert index.space
    shape = current().size_of(index.space), *table.shape
    terms = shaping.full(shape, promoted([values, target])[0])
    result = Tracer(reduce(_REDUCERS[ufunc], terms.node, index, table.space))
    result = integers.typed(result, [terms], may_grow=_REDUCERS[ufunc] is reducers.SUM)
    combined: Any = ufunc(Tracer(table), result)
    return combined if kind_of(target) == "f" else combined.astype(integers.numpy_type(target.node))
