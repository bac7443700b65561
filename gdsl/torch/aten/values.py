"""How a tensor is represented in the IR, and the helpers that the rules for ATen ops share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import INT32, INT64, Node, Space, Type
from gdsl.ir.leaves import INPUT, SIZE, Port, constant, input_of
from gdsl.ir.relations import view

Length = int | Space  # a space stands for a length that differs from call to call
Shape = tuple[Length, ...]

_LARGEST_WHOLE = 1 << 22  # elements. Work on a value with no rows has one thread


class Unsupported(Exception):
    """The op is left to PyTorch, for this reason."""


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Value(NamedTuple):
    node: Node
    axis: int | None = None

    @property
    def shape(self) -> Shape:
        if (space := self.node.space) is None or self.axis is None:
            return self.node.shape
        return inserted(self.node.shape, self.axis, space if space.fixed is None else space.fixed)

    @property
    def ndim(self) -> int:
        return len(self.node.shape) + (self.axis is not None)

    def position(self, dim: int) -> int:
        require(self.ndim, "it names an axis of a single number")
        return dim % self.ndim

    def in_row(self, dim: int) -> int:
        """Which axis of the node an axis of the tensor is."""
        return dim - (self.axis is not None and dim > self.axis)

    def like(self, node: Node) -> Value:
        return Value(node, self.axis)


def inserted(items: Sequence[Any], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at:])


def without(items: Sequence[Any], at: int) -> tuple[Any, ...]:
    return (*items[:at], *items[at + 1 :])


def static(shape: Sequence[Length]) -> tuple[int, ...]:
    lengths = tuple(n for n in shape if isinstance(n, int))
    require(len(lengths) == len(shape), "a tensor has two axes whose lengths vary")
    return lengths


class Entries(Space):
    """Those of a table with a row for each of `vertices`, row by row."""

    def __init__(self, vertices: Space, columns: int) -> None:
        super().__init__("entries")
        self.vertices, self.columns = vertices, columns
        self.row_ids = Port("row", Type(self, (), INT64), "fixed")  # no tensor holds them


@dataclasses.dataclass(frozen=True)
class End:
    """An index that is gathered or reduced along."""

    ids: Node  # the input that holds the tensor's own integers
    index: Node
    target: Space
    degree: Node


class Extreme(NamedTuple):
    """Where a scatter's maximum came from, so that a softmax can be recognised."""

    values: Node
    end: End


class Builder:
    """What the ops of one program share."""

    def __init__(self) -> None:
        self.spaces: dict[Hashable, Space] = {}
        self.ends: dict[tuple[Node, Space], End] = {}
        self.never_negative: set[End] = set()  # the others count back from the end, as in `x[i]`
        self.reduced: set[End] = set()
        self.least_rows: dict[Space, int] = {}  # with fewer, PyTorch runs the ops and may raise
        self.keys: list[Port] = []
        self.maxima: dict[Node, Extreme] = {}

    def space(self, length: Hashable) -> Space:
        if isinstance(length, Space):
            return length
        if length not in self.spaces:
            fixed = length if isinstance(length, int) else None
            self.spaces[length] = Space(f"N{len(self.spaces) + 1}", fixed=fixed)
        return self.spaces[length]

    def needs_rows(self, space: Space, count: int) -> None:
        self.least_rows[space] = max(self.least_rows.get(space, 0), count)

    def random_key(self) -> Node:
        self.keys.append(Port("key", Type(None, (), INT64)))
        return input_of(self.keys[-1])

    def end(self, ids: Value, length: Length, wraps: bool = False) -> End:
        """`ids`, which may be repeated along other axes, as an index into `length` rows."""
        source = ids.node
        while source.op in (rows.RESHAPE, rows.BROADCAST):
            source = source.args[0]
        is_vector = source.op is INPUT and source.size == 1 and source.space
        require(is_vector and source.dtype.kind == "i", "its index is not one vector of integers")
        target = self.space(length)
        if (source, target) not in self.ends:
            index = Port(source.name, Type(source.space, (), INT32), "fixed")
            degree = Port("degree", Type(target, (), INT32), "fixed", counts=index)
            self.ends[source, target] = End(source, input_of(index), target, input_of(degree))
        if not wraps:
            self.never_negative.add(self.ends[source, target])
        return self.ends[source, target]

    def owner(self, entries: Entries) -> End:
        """The vertex in whose row each entry lies."""
        return self.end(Value(input_of(entries.row_ids), 0), entries.vertices)

    def filled(self, number: Node, shape: Shape) -> Value:
        axis = next((i for i, n in enumerate(shape) if isinstance(n, Space)), None)
        if axis is None:
            return Value(rows.broadcast(number, static(shape)))
        row = static(without(shape, axis))
        return Value(rows.broadcast(number, row, self.space(shape[axis])), axis)

    def as_rows(self, x: Value, axis: int) -> Value:
        if x.axis == axis:
            return x
        shape = static(x.shape)
        space, row = self.space(shape[axis]), without(shape, axis)
        if (number := rows.uniform_value(x.node)) is not None:
            return Value(rows.filled(number, Type(space, row, x.node.dtype)), axis)
        first = rows.transpose(whole(x).node, [axis, *without(range(x.ndim), axis)])
        return Value(view(first, space, row), axis)

    def aligned(self, values: Sequence[Value]) -> tuple[list[Node], int | None]:
        """Nodes that broadcast as the tensors do, and the axis of their rows in the result."""
        ndim = max(x.ndim for x in values)
        with_rows = [x for x in values if x.axis is not None]
        if not with_rows:
            return [x.node for x in values], None
        leader = max(with_rows, key=lambda x: (x.node.space and x.node.space.fixed) or math.inf)
        assert leader.axis is not None
        axis, nodes = leader.axis + ndim - leader.ndim, []
        for x in values:
            own = axis - (ndim - x.ndim)
            if own >= 0 and x.shape[own] != 1:
                node = self.as_rows(x, own).node
                require(node.space is leader.node.space, "its tensors may differ in length")
            else:
                node = whole(x).node
                node = node if own < 0 else rows.reshape(node, without(node.shape, own))
            nodes.append(node)
        return nodes, axis

    def apply(self, op: Callable[..., Node], *operands: Any) -> Value:
        """An elementwise function of tensors and Python numbers."""
        nodes, axis = self.aligned([x for x in operands if isinstance(x, Value)])
        found = iter(nodes)
        return Value(op(*(next(found) if isinstance(x, Value) else x for x in operands)), axis)


def whole(x: Value) -> Value:
    """With no axis of rows."""
    if x.axis is None:
        return x
    require(x.node.space and x.node.space.fixed is not None, "it works across the rows of a tensor")
    shape = static(x.shape)
    require(math.prod(shape) <= _LARGEST_WHOLE, "it works across the rows of a tensor")
    joined = view(x.node, None, (shape[x.axis], *x.node.shape))
    return Value(rows.transpose(joined, inserted(range(1, x.ndim), x.axis, 0)))


def within_rows(x: Value, dim: int) -> tuple[Value, int]:
    """`x`, with `dim` as an axis of its node, and which one."""
    dim = x.position(dim)
    x = whole(x) if dim == x.axis else x
    return x, x.in_row(dim)


def reshaped(x: Value, shape: Shape) -> Value:
    if x.axis is not None:
        before, length = math.prod(x.node.shape[: x.axis]), x.shape[x.axis]
        for axis in (i for i, n in enumerate(shape) if n == length):
            row = static(without(shape, axis))
            if math.prod(row[:axis]) == before and math.prod(row) == x.node.size:
                return Value(rows.reshape(x.node, row), axis)
    return Value(rows.reshape(whole(x).node, static(shape)))


def permuted(x: Value, order: Sequence[int]) -> Value:
    node = rows.transpose(x.node, [x.in_row(dim) for dim in order if dim != x.axis])
    return Value(node, None if x.axis is None else list(order).index(x.axis))


def count_of(x: Value, dims: Sequence[int]) -> Node:
    """How many elements lie along those axes, as a float."""
    lengths = [x.shape[dim] for dim in dims]
    count = constant(math.prod(n for n in lengths if isinstance(n, int)), x.node.dtype)
    for space in (n for n in lengths if isinstance(n, Space)):
        count = ew.multiply(ew.cast(SIZE(space=space), x.node.dtype), count)
    return count


class Site(NamedTuple):
    """One call of an op. Its shape and type are those of its first result."""

    builder: Builder
    overload: str
    shapes: list[Shape]
    dtype: np.dtype

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def operand(self, x: Any) -> Value:
        """A tensor or a number, in the result's type."""
        if isinstance(x, Value):
            return x.like(ew.cast(x.node, self.dtype))
        return Value(constant(x, self.dtype))


Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """A rule takes a `Site` and the op's arguments. It also serves the op's in-place form."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
