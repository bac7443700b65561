"""Finds the fixed arrays that are mostly zero, so that their entries can be compiled in."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.ir.core import walk
from gdsl.ir.leaves import INPUT, VARIABLE, Port, constant
from gdsl.runtime import residency
from gdsl.runtime.binding import Binding, Formulas, same_contents

_MOST_NON_ZEROS = 512  # each is a term of the compiled code
_MOST_DENSITY = 1 / 3
_MOST_ENTRIES = 1 << 16  # which are read before each call


class SparseTable(NamedTuple):
    array: Tracer
    values: np.ndarray

    @property
    def positions(self) -> list[tuple[int, ...]]:
        """Of its non-zeros."""
        return list(map(tuple, np.argwhere(self.values).tolist()))

    def entries(self) -> Iterator[tuple[tuple[int, ...], Tracer]]:
        """As numbers in the code, so asking for them ties the trace to the table's contents."""
        trace, node = current(), self.array.node
        if Formulas([node]).ports:
            source = (
                trace.sources[node.attrs["port"]] if node.op is INPUT else trace.on_host(node, True)
            )
            check, values = map(trace.recorder.hold, (_still_holds, self.values))
            trace.recorder.require(f"{check}({source}, {values})", self.array.name)
        return ((at, Tracer(constant(self.values[at], node.dtype))) for at in self.positions)


def sparse_table(x: Tracer) -> SparseTable | None:
    is_small = math.prod(x.example_shape) <= _MOST_ENTRIES
    if x.ndim < 2 or not is_small or not x.node.is_float or not _is_fixed(x):
        return None
    trace, formulas = current(), Formulas([x.node])
    arrays = {port: trace.recorder.value(trace.sources[port]) for port in formulas.ports}
    if not all(map(_is_on_host, arrays.values())):
        return None
    (values,) = formulas(Binding(arrays, {s.root: trace.count(s) for s in formulas.spaces}, {}))
    is_sparse = 0 < np.count_nonzero(values) <= min(_MOST_NON_ZEROS, _MOST_DENSITY * values.size)
    return SparseTable(x, values) if is_sparse else None


def _is_fixed(x: Tracer) -> bool:
    """Not data, and not what may get a gradient, which has values where the array has none."""
    trace = current()
    if (x.scope and x.node.space) or trace.effects.functor:  # a functor may write to any array
        return False
    is_buffer = any(
        node is x.node and not state._is_trained for state, node in trace.states.items()
    )

    def stays(port: Port) -> bool:
        # A matrix that can be written to is more likely a mask that changes than a table.
        is_table = len(port.type.shape) + bool(port.type.space) > 2 and (
            is_buffer or (port in trace.captured and port.kind != "state")
        )
        return port in trace.sources and (
            is_table or (port.kind == "fixed" and port.type.dtype.kind == "f")
        )

    parts = walk([x.node])
    return not any(
        p.op is VARIABLE or (p.op is INPUT and not stays(p.attrs["port"])) for p in parts
    )


def _is_on_host(array: Any) -> bool:
    loan = residency.loans.get(id(array))
    return isinstance(array, np.ndarray) and not (loan and loan.is_newer)


def _still_holds(array: Any, values: np.ndarray) -> bool:
    return _is_on_host(array) and same_contents(array, values)
