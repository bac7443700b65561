"""A functor's statements as ordinary reductions where they can be, and else as one kernel.

Before:  update(out, dst, m, how=add)
After:   add(out, reduce(m, dst))
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.checks import NO_FAULT, ErrorFor
from gdsl.ir.core import BOOL, INT32, INT64, Node, Space, Type, at_line, rewrite, substitute, walk
from gdsl.ir.effects import CHECK, POSITION, READ, UPDATE, Application
from gdsl.ir.leaves import ROW_ID, Port, constant, drop_markers, iota, placeholder
from gdsl.ir.products import LINEAR, OUTER
from gdsl.ir.relations import (
    DENSIFY,
    GATHER,
    REDUCE,
    SCAN,
    TOTAL,
    VIEW,
    always,
    gather,
    is_graph_end,
)
from gdsl.passes import simplify
from gdsl.passes.contractions import expanded
from gdsl.passes.kernels import EffectKernel, Leaving, buffer_of, cone, is_given, is_large
from gdsl.passes.notes import note

_LEAVING = Leaving._fields[1:]
_REDUCERS = {"add": reducers.SUM, "min": reducers.MIN, "max": reducers.MAX}


def updates_of(statements: Sequence[Node]) -> list[Node]:
    return [node for node in statements if node.op is UPDATE]


def is_own_row(row: Node, space: Space) -> bool:
    return row.op is ROW_ID and row.space is space.root


def first_obstacle(statements: Sequence[Node], results: Sequence[Node] = ()) -> Node | None:
    """What makes the outcome depend on the order of the rows, if anything does."""
    used = walk([*results, *(arg for statement in statements for arg in statement.args)])
    kinds: dict[Node, str] = {}
    for update in updates_of(statements):
        how, (table, row) = update.attrs["how"], update.args[:2]
        is_alone = is_own_row(row, update.attrs["space"])
        if how == "cas" or (kinds.setdefault(table, how) != how and not is_alone):
            return update
    return next((node for node in used if node.op in (READ, UPDATE)), None)


def as_reductions(statements: Sequence[Node]) -> dict[Node, Node]:
    """Each changed array's value after all the rows. There must be no `first_obstacle`."""
    values: dict[Node, Node] = {}
    for update in updates_of(statements):
        table = update.args[0]
        with at_line(update.line):
            values[table] = _reduced(update, values.get(table, table))
    return values


def _reduced(update: Node, old: Node) -> Node:
    _, row, offset, active, value = update.args
    space, how = update.attrs["space"].root, update.attrs["how"]
    assert old.space is not None
    leading = old.shape[: len(old.shape) - len(value.shape)]
    if leading:  # only a part of the row changes
        starts = ew.multiply(iota((*leading, *[1] * len(value.shape))), value.size)
        chosen = ew.equal(starts, offset)
    else:
        chosen = always()
    if how == "store":
        return ew.where(ew.and_(active, chosen), value, old)
    reducer = _REDUCERS[how]
    unit, combine = reducer.fold.unit(value.dtype), reducer.fold.combine
    value = rows.broadcast(ew.where(chosen, value, unit) if leading else value, old.shape, space)
    if is_own_row(row, space):
        return combine(old, ew.where(active, value, unit))
    note("fused", update, f"`atomic_{how}` is a reduction here, and needs no atomic operation.")
    if row.space is None:
        total = TOTAL(ew.where(active, value, unit), reducer=reducer)
        return combine(old, ew.where(ew.equal(ROW_ID(space=old.space), row), total, unit))
    return combine(old, REDUCE(row, active, value, reducer=reducer, space=old.space))


def is_better_pure(call: Application, results: Sequence[Node]) -> bool:
    """Whether every row is visited, and no reduction needs a sort or a copy to do so."""
    if call.frontier is not None or first_obstacle(call.statements, [call.keep, *results]):
        return False
    return all(
        (is_graph_end(row) or row.space is None) and update.shape == table.shape
        for update in updates_of(call.statements)
        for table, row in [update.args[:2]]
    )


def kept_rows(call: Application) -> Node:
    """For a pure call: a flag for each destination of an advance, and else for each row."""
    keep = rows.broadcast(call.keep, (), call.space)
    if not call.ends:
        return keep
    dst = call.ends[1]
    flags = ew.cast(keep, INT32)
    found = REDUCE(dst, always(), flags, reducer=reducers.MAX, space=dst.attrs["port"].target)
    return ew.less(0, found)


def _inline(node: Node) -> Node | None:
    """Work for the rows that are visited, where a pure program would do it for all of them."""
    if node.op is LINEAR and node.space:
        return expanded(node)
    if node.op is not GATHER:
        return None
    table, ids = node.args
    if table.op is ROW_ID:
        return ids
    if table.op is GATHER:
        return GATHER(table.args[0], GATHER(table.args[1], ids))
    if table.op.rowwise and table.op is not rows.BROADCAST:
        return table.with_args(*(gather(arg, ids) for arg in table.args))
    return None


def inlined(roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """`roots` in the form for one kernel, and the values that other kernels must make first."""
    roots = rewrite(roots, *simplify.RULES, drop_markers, _inline)
    ahead: dict[Node, None] = {}

    def operands(node: Node) -> tuple[Node, ...]:
        is_free = is_given(buffer_of(node)) or node.op is rows.BROADCAST
        is_dear = node.space is None and is_large(node) and not is_free
        if node.op in (REDUCE, SCAN, TOTAL, OUTER, LINEAR, DENSIFY) or is_dear:
            ahead[node] = None
            return ()
        if node.op in (GATHER, VIEW):
            if not is_given(buffer_of(node.args[0])):
                ahead[buffer_of(node.args[0])] = None
            return node.args[1:]
        return node.args

    walk(roots, operands=operands)
    return roots, list(ahead)


class FunctorPlan(NamedTuple):
    """A functor's kernel, and the private arrays that the runtime must allocate for it."""

    kernel: EffectKernel
    ahead: dict[Port, Node]  # inputs that a pure program computes first
    checks: list[ErrorFor]  # the error for each element of `faults`
    faults: Port
    results: list[Port]  # each with a row for each position
    # An advance leaves each kept destination, plus one, in `marks`: at its own id if `is_dense`,
    # and else at the edge's position.
    marks: Port | None
    is_dense: Port


def plan(call: Application, results: Sequence[Node]) -> FunctorPlan:
    space, statements, checks = call.space, list[Node](), list[ErrorFor]()
    faults = _own("faults", INT64)
    is_dense = placeholder(Type(None, (), BOOL), "is_dense")
    position, zero, faultless = POSITION(space=space), constant(0, INT32), always()
    guarded: dict[Node, Node] = {}

    def update(table: Node, row: Node, active: Node, value: Node, how: str) -> None:
        statements.append(UPDATE(table, row, zero, active, value, how=how, token=0, space=space))

    for statement in call.statements:
        with at_line(statement.line):
            if statement.op is CHECK:
                (fault,) = statement.args
                wrong = ew.and_(faultless, ew.not_equal(fault, NO_FAULT))
                update(faults, constant(len(checks), INT32), wrong, fault, "max")
                faultless = ew.and_(faultless, ew.equal(fault, NO_FAULT))
                checks.append(statement.attrs["rule"])
            else:
                guarded[statement] = faultless
                statements.append(statement)
    marks, buffers = None, []
    if call.operator == "filter":
        results = [call.keep]
    elif call.ends and rows.uniform_value(call.keep) != 0:
        marks, dst = _own("marks", INT32), call.ends[1]
        update(marks, ew.where(is_dense, dst, position), call.keep, ew.add(dst, 1), "mark")
    for result in results:
        buffers.append(_own(result.name or "result", result.dtype, result.shape))
        update(buffers[-1], position, always(), result, "store")

    statements, ahead = inlined(_stopped_by_faults(statements, guarded))
    inputs = {node: placeholder(node.type, node.name or node.op.name) for node in ahead}
    for node in ahead:
        note("hoisted", node, "A value of whole arrays is computed before the functor runs.")
    kernel = _kernel(call, updates_of(substitute(statements, inputs)))
    return FunctorPlan(
        kernel,
        {_port(new): node for node, new in inputs.items()},
        checks,
        _port(faults),
        list(map(_port, buffers)),
        _port(marks) if marks else None,
        _port(is_dense),
    )


def _own(name: str, dtype: np.dtype, shape: tuple[int, ...] = ()) -> Node:
    return placeholder(Type(Space(name), shape, dtype), name)


def _port(node: Node) -> Port:
    return node.attrs["port"]


def _stopped_by_faults(statements: Sequence[Node], faultless: dict[Node, Node]) -> list[Node]:
    """An index is clamped, so an update that followed a fault would land on another row."""
    new: dict[Node, Node] = {}
    for statement, condition in faultless.items():
        table, row, offset, active, *operands = statement.args
        with at_line(statement.line):
            arguments = [table, row, offset, ew.and_(condition, active), *operands]
            new[statement] = statement.with_args(*substitute(arguments, new))
            new[statement].name = statement.name
    return substitute(statements, new)


def _kernel(call: Application, statements: list[Node]) -> EffectKernel:
    """A read runs after the updates that precede it, and before the next one."""
    reads = [node for node in walk(statements) if node.op is READ]
    order: list[Node] = []
    for statement in statements:
        # The functor's own updates are numbered from 1, and those that `plan` adds have 0.
        before = (read for read in reads if read.attrs["step"] < statement.attrs["token"])
        order += [*before, statement]
    everything = cone(order, lambda node: False)
    tables = {node.args[0] for node in everything.nodes if node.op in (READ, UPDATE)}
    kernel = EffectKernel(
        call.frontier.space if call.frontier else call.space,
        reads=dict.fromkeys([*everything.here, *everything.elsewhere]),
        writes=list(dict.fromkeys(statement.args[0] for statement in statements)),
        frontier=call.frontier,
        work=[node for node in everything.nodes if node not in tables],
        visits_edges=call.space.edges,
    )
    if call.ends and call.frontier:
        own = (_own(name, INT64 if name in ("starts", "offsets") else INT32) for name in _LEAVING)
        kernel.index, kernel.leaving = call.ends[0], Leaving(Space("visited"), *own)
    return kernel
