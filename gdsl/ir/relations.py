"""Ops that cross rows: gather and reduce along an index, each the other's gradient.

An index is an int32 value whose rows name rows of another space. It is always in range: the tracer
clamps and checks any that does not come from a graph.
"""

from __future__ import annotations

import numpy as np

from gdsl.errors import CompileError
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import BOOL, Node, Op, Shape, Space, Type
from gdsl.ir.leaves import INPUT, ROW_ID, constant
from gdsl.ir.reducers import Groups, Reducer


def is_end(index: Node) -> bool:
    return index.op is INPUT and index.attrs["port"].relation is not None


def is_graph_end(index: Node) -> bool:
    """Whether it is one of a relation's two ends."""
    return is_end(index) and index.attrs["port"].opposite is not None


def _gather_gradient(grad: Node, node: Node) -> list[Node | None]:
    x, index = node.args
    assert x.space is not None
    return [reduce(reducers.SUM, grad, index, x.space), None]


GATHER = Op(
    "gather",
    lambda x, index: Type(index.space, x.shape, x.dtype),
    lambda node, count, x, index: x[index] if len(x) else 0,
    _gather_gradient,
    rowwise=False,
)


def gather(x: Node, index: Node) -> Node:
    """The rows of `x` that `index` names. A global is the same for all of them."""
    return x if x.space is None else GATHER(x, index)


def _active_edges(
    node: Node, count: int, index: np.ndarray, active: np.ndarray, *operands: np.ndarray
) -> tuple[Groups, list[np.ndarray]]:
    arity = node.attrs["reducer"].arity
    ids = np.flatnonzero(np.broadcast_to(active, index.shape) & (index < count))
    values = [np.broadcast_to(x, (len(index), *x.shape[1:]))[ids] for x in operands[:arity]]
    return Groups(ids, index[ids], count), [*values, *operands[arity:]]


def _reduce_meaning(node: Node, count: int, *arrays: np.ndarray) -> np.ndarray:
    groups, operands = _active_edges(node, count, *arrays)
    return node.attrs["reducer"].meaning(groups, *operands)


def _reduce_gradient(grad: Node, node: Node) -> list[Node | None]:
    index, active, value = node.args[:3]
    reducer, space = node.attrs["reducer"], node.attrs["space"]
    incoming = gather(grad, index)

    def alongside(other: Reducer) -> Node:
        return gather(reduce(other, value, index, space, active), index)

    if reducer in reducers.WINNERS:
        # By id rather than by value, so that a tie has one winner and rounding cannot lose it.
        won = ew.equal(alongside(reducers.WINNERS[reducer]), ROW_ID(space=index.space))
        return [None, None, ew.where(won, incoming, 0)]
    if reducer is reducers.CENTRE:
        count = reduce(reducers.SUM, constant(1, grad.dtype), index, space, active)
        incoming = gather(ew.mul_no_nan(grad, ew.normaliser(count)), index)
    elif reducer is reducers.SPREAD:
        offset = ew.subtract(value, alongside(reducers.CENTRE))
        incoming = ew.mul_no_nan(gather(ew.multiply(2, grad), index), offset)
    elif isinstance(reducer, reducers.Custom):
        from gdsl.ir.custom_gradient import gradients

        return [None, None, *gradients(grad, node)]
    return [None, None, ew.where(active, incoming, 0)]


REDUCE = Op(
    "reduce",
    lambda index, active, value, *_, reducer, space: Type(
        space, value.shape, reducer.result_dtype(value)
    ),
    _reduce_meaning,
    _reduce_gradient,
    rowwise=False,
)


def always() -> Node:
    return constant(True, BOOL)


def reduce(
    reducer: Reducer,
    value: Node,
    index: Node,
    space: Space,
    active: Node | None = None,
    *more: Node,
) -> Node:
    """Combine, for each row of `space`, the active values whose index names it."""
    return REDUCE(index, active or always(), value, *more, reducer=reducer, space=space.root)


def _scan_meaning(node: Node, count: int, index: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
    if not count:  # then there may be no groups either
        return np.zeros((0, *node.shape), node.dtype)
    reducer = node.attrs["reducer"]
    extras = arrays[1 + reducer.arity :]
    number = max(int(index.max(initial=0)) + 1, *map(len, extras))
    groups, operands = _active_edges(node, number, index, *arrays)
    way = slice(None, None, -1 if node.attrs["backwards"] else 1)
    groups = Groups(groups.ids[way], groups.of[way], number)
    scanned = np.zeros((count, *node.shape), dtype=node.dtype)
    values = [x[way] for x in operands[: reducer.arity]]
    scanned[groups.ids] = reducer.running(groups, *values, *extras)[1]
    return scanned


def _no_second_gradient(grad: Node, node: Node) -> list[Node | None]:
    raise CompileError(
        "The gradient of `gdsl.reduce` cannot be differentiated again.",
        "Use a built-in reduction, such as `gdsl.max` or `gdsl.logsumexp`.",
        node.line,
    )


# For each active edge, a custom reduction of the edges before it in its group, or after it.
SCAN = Op(
    "scan",
    lambda index, active, value, *_, **__: Type(index.space, value.shape, value.dtype),
    _scan_meaning,
    _no_second_gradient,
    rowwise=False,
)


def _total_meaning(node: Node, count: int, x: np.ndarray) -> np.ndarray:
    groups = Groups(np.arange(len(x)), np.zeros(len(x), dtype=int), 1)
    return node.attrs["reducer"].meaning(groups, x)


def _total_gradient(grad: Node, node: Node) -> list[Node]:
    x, reducer = node.args[0], node.attrs["reducer"]
    if reducer is reducers.SUM:
        return [grad]
    winner = TOTAL(x, reducer=reducers.WINNERS[reducer])
    return [ew.where(ew.equal(winner, ROW_ID(space=x.space)), grad, 0)]


# A sum, maximum, minimum or winner over all the rows of a space.
TOTAL = Op(
    "total",
    lambda x, reducer: Type(None, x.shape, reducer.result_dtype(x)),
    _total_meaning,
    _total_gradient,
    rowwise=False,
)

# The same memory as rows of a space of fixed size, or as one global.
VIEW = Op(
    "view",
    lambda x, space, shape: Type(space, shape, x.dtype),
    lambda node, count, x: x.reshape(count, *node.shape),
    lambda grad, node: [view(grad, node.args[0].space, node.args[0].shape)],
    rowwise=False,
)


def view(x: Node, space: Space | None, shape: Shape) -> Node:
    x = x.args[0] if x.op is VIEW else x
    return rows.reshape(x, shape) if x.space is space else VIEW(x, space=space, shape=shape)


def _densify_meaning(
    node: Node, count: int, values: np.ndarray, row: np.ndarray, column: np.ndarray
) -> np.ndarray:
    dense = np.zeros((count, *node.shape), dtype=node.dtype)
    np.add.at(dense, (row, column), values)
    return dense


# A sparse matrix: its values, and the row and the column of each. `passes.sparse` removes it.
DENSIFY = Op(
    "densify",
    lambda values, row, column, space, columns: Type(space, (columns.root.fixed,), values.dtype),
    _densify_meaning,
    rowwise=False,
)
