"""Values, the spaces that their rows range over, and how to walk and rewrite a program."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.contexts import setting
from gdsl.errors import ShapeError, SourceLine
from gdsl.graph.validation import MOST_IDS

Shape = tuple[int, ...]
BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# How fine a space is. Work on rows that are gathered from a coarser space is moved there.
GRAPHS, VERTICES, EDGES = -1, 0, 1

_serials = itertools.count()


class Space:
    """An index set with one row for each member: vertices, edges, training rows.

    Its size is a run-time value. Tracing merges two spaces when it finds that they must be the
    same.
    """

    def __init__(self, name: str, *, fineness: int = VERTICES, fixed: int | None = None) -> None:
        self.name = name
        self.fineness = fineness
        self.fixed = fixed  # the size, once the program depends on it
        self._merged_into: Space | None = None

    @property
    def root(self) -> Space:
        space = self
        while space._merged_into is not None:
            space = space._merged_into
        return space

    @property
    def edges(self) -> bool:
        """Whether its rows join those of other spaces, and so are many."""
        return self.fineness >= EDGES

    def absorb(self, other: Space) -> None:
        mine, theirs = self.root, other.root
        if mine is not theirs:
            theirs._merged_into = mine
            mine.fineness = max(mine.fineness, theirs.fineness, key=lambda n: (abs(n), n))
            mine.fixed = theirs.fixed if mine.fixed is None else mine.fixed

    def __repr__(self) -> str:
        return self.root.name


class Type(NamedTuple):
    """A value is global (`space` is None) or has a row of `shape` for each member of its space."""

    space: Space | None
    shape: Shape
    dtype: np.dtype


class Op:
    """An operation, declared once for the tracer, the evaluator and autodiff.

    `infer(*args, **attrs)` gives the result's type. `meaning(node, rows, *arrays)` computes it in
    NumPy, where every array has a leading axis for its rows, of length 1 for a global.
    `gradient(grad, node)` builds a gradient for each argument, or None where there is none.
    """

    def __init__(
        self,
        name: str,
        infer: Callable[..., Type],
        meaning: Callable[..., Any],
        gradient: Callable[[Node, Node], Sequence[Node | None]] | None = None,
        *,
        rowwise: bool = True,
        may_be_fixed: Callable[..., bool] = lambda **attrs: True,
    ) -> None:
        self.may_be_fixed = may_be_fixed
        self.name, self.infer, self.meaning, self.gradient = name, infer, meaning, gradient
        self.rowwise = rowwise  # a result's row depends only on the same row of each argument

    def __call__(self, *args: Node, **attrs: Hashable) -> Node:
        key = (self, tuple(arg.serial for arg in args), tuple(sorted(attrs.items())))
        nodes = _interned.nodes
        node = nodes.get(key)
        if node is None:
            node = nodes[key] = Node(self, args, attrs, self.infer(*args, **attrs))
        return node

    def __repr__(self) -> str:
        return self.name


class _Interned(threading.local):
    def __init__(self) -> None:
        self.nodes: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


_interned = _Interned()
_line: contextvars.ContextVar[SourceLine | None] = contextvars.ContextVar("line", default=None)


def live_nodes() -> int:
    """How many this thread has made that still exist."""
    return len(_interned.nodes)


def current_line() -> SourceLine | None:
    return _line.get()


def at_line(line: SourceLine | None) -> contextlib.AbstractContextManager[None]:
    """Nodes made inside point at `line`."""
    return setting(_line, line)


class Node:
    """An op applied to arguments. Equal nodes are one object, so common work is shared."""

    def __init__(self, op: Op, args: tuple[Node, ...], attrs: dict[str, Any], kind: Type) -> None:
        self.op, self.args, self.attrs = op, args, attrs
        self._space, self.shape, self.dtype = kind
        self.size = math.prod(self.shape)  # the number of elements in a row
        if self.size > MOST_IDS:  # positions in a row, and BLAS's sizes, have 32 bits
            raise ShapeError(
                f"A value of shape {self.shape} has {self.size:,} elements, but one row, or an "
                f"array that is used whole, has at most {MOST_IDS:,}.",
                "Cut it into parts.",
                current_line(),
            )
        self.serial = next(_serials)
        self.name = ""  # the user's, where the value has one
        self.line = current_line()
        # Whether it depends only on graphs, Python numbers and arrays marked constant.
        self.fixed: bool = all(arg.fixed for arg in args) and op.may_be_fixed(**attrs)

    @property
    def space(self) -> Space | None:
        return self._space and self._space.root

    @property
    def type(self) -> Type:
        return Type(self.space, self.shape, self.dtype)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def on_edges(self) -> bool:
        return self.space is not None and self.space.edges

    def array_shape(self, sizes: Mapping[Space, int]) -> Shape:
        return (sizes[self.space], *self.shape) if self.space else self.shape

    def array_bytes(self, sizes: Mapping[Space, int]) -> int:
        return self.size * self.dtype.itemsize * (sizes[self.space] if self.space else 1)

    def with_args(self, *args: Node) -> Node:
        return self if args == self.args else self.op(*args, **self.attrs)

    def __repr__(self) -> str:
        return f"<{self.name or self.op.name}: {self.space or ''}{list(self.shape)} {self.dtype}>"


def walk(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] | None = None,
    operands: Callable[[Node], Sequence[Node]] = lambda node: node.args,
) -> list[Node]:
    """`roots` and all that they use, arguments first. The arguments of a `stop` are left out."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                stack += [(arg, False) for arg in reversed(operands(node)) if arg not in seen]
    return order


Rule = Callable[[Node], "Node | None"]


def rewrite(roots: Sequence[Node], *rules: Rule, keep: Iterable[Node] = ()) -> list[Node]:
    """Apply `rules` from the inputs (or `keep`) up, and to what they return, until none applies."""
    final: dict[Node, Node] = {node: node for node in keep}
    replaced: dict[Node, Node] = {}
    stack = list(reversed(roots))
    while stack:
        node = stack[-1]
        if node in final:
            stack.pop()
        elif node in replaced:
            final[node] = _inherit(final[replaced[node]], node)
        elif waiting := [arg for arg in node.args if arg not in final]:
            stack.extend(reversed(waiting))
        else:
            new = _rewritten(node, [final[arg] for arg in node.args], rules)
            if new is node:
                final[node] = node
            else:
                replaced[node] = _inherit(new, node)
                stack.append(new)
    return [final[root] for root in roots]


def _rewritten(node: Node, args: Sequence[Node], rules: Sequence[Rule]) -> Node:
    """`node` on new arguments, or else what the first rule that changes it gives."""
    token = _line.set(node.line)  # as `at_line` does, which is too slow for this loop
    try:
        new = node.with_args(*args)
        for rule in rules:
            if new is not node:
                break
            new = rule(node) or node
        return new
    finally:
        _line.reset(token)


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """`roots` with some nodes replaced. A replacement may lie in another space."""
    new = dict(replacements)
    for node in walk(roots, stop=replacements.__contains__):
        if node not in new:
            with at_line(node.line):
                new[node] = _inherit(node.with_args(*(new[arg] for arg in node.args)), node)
    return [new[root] for root in roots]


def _inherit(new: Node, old: Node) -> Node:
    if new.args:  # constants are shared between programs, and inputs have their own names
        new.name = new.name or old.name
    return new
