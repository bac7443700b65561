"""Row-sparse gradients of embedding tables: a mask of the rows looked up, and their gradient.

An optimiser writes `np.where(touched, new, old)` with it. That is right on every device, and
`passes.pruning` finds from it that no other row has to be computed or written.
"""

from __future__ import annotations

import functools
from typing import Any

from gdsl.frontend.arrays.context import active_trace, current
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontend.program import versions
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import INT32
from gdsl.ir.leaves import STOP_GRADIENT, constant
from gdsl.ir.relations import GATHER, reduce, view


@takes_traced_values
def sparse_lookup(table: State, ids: Any) -> Any:
    """`table[ids]`, noted so that an optimiser can tell which rows it reads."""
    if (trace := active_trace.get()) is None:
        return table[ids]
    whole, ids = trace.read(table), as_tracer(ids)
    if whole.node not in trace.sparse_tables:
        trace.sparse_tables[whole.node] = whole.as_rows()
    by_row = whole.sharing(trace.sparse_tables[whole.node])
    return by_row[ids] if ids.node.space or ids.ndim else by_row[ids[None]][0]


@takes_traced_values
def touched_rows(loss: Any, table: State, grad: Tracer) -> tuple[Tracer, Tracer] | None:
    """A column that marks the rows that `loss` looks up, and the gradient as rows of their space.

    None unless sparse lookups are all that gives the table a gradient.
    """
    trace = current()
    leaf = trace.present(table)
    if loss is None or (by_row := trace.sparse_tables.get(leaf)) is None or not by_row.space:
        return None
    reached = sorted(versions.reached([as_tracer(loss).node]), key=lambda node: node.serial)
    users = [x for x in reached if x.op is not STOP_GRADIENT and {leaf, by_row} & {*x.args}]
    lookups = [x for x in users if x is not by_row]
    if not lookups or any(x.op is not GATHER for x in lookups):
        return None
    counts = (reduce(reducers.SUM, constant(1, INT32), x.args[1], by_row.space) for x in lookups)
    touched = rows.reshape(ew.less(0, functools.reduce(ew.add, counts)), (1,) * len(by_row.shape))
    return Tracer(touched), Tracer(view(grad.node, by_row.space, by_row.shape))
