"""The leaves of a program (inputs and constants), and identity ops that mark gradients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from gdsl.ir.core import EDGES, INT32, INT64, Node, Op, Shape, Space, Type


@dataclasses.dataclass(eq=False)
class Port:
    """One input of a program."""

    name: str
    type: Type
    # "fixed" arrays never change, "scalar"s are Python numbers, "state" may be written.
    kind: Literal["data", "fixed", "scalar", "state"] = "data"
    relation: Relation | None = None  # of which it is one end
    counts: Port | None = None  # for a degree: the end whose ids it counts
    names_few_rows: bool = False  # for an end: far fewer than the other, as a sample's targets are

    @property
    def target(self) -> Space:
        """For an end: the space whose rows it names."""
        assert self.relation is not None
        return self.relation.targets[self.relation.ends.index(self)]

    @property
    def opposite(self) -> Port | None:
        others = (end for end in self.relation.ends if end is not self) if self.relation else ()
        return next(iter(others), None)


class Relation:
    """A space whose rows each name a row of another at one end or at two.

    The ends are inputs that hold those ids, in range, and a call brings them already grouped. With
    two ends the space is finer than both targets, as edges are than vertices, and pairs of edges
    than edges. A space may have several relations.
    """

    def __init__(
        self, space: Space, targets: Mapping[str, Space], kind: Literal["data", "fixed"] = "fixed"
    ) -> None:
        space = space.root
        if len(targets) == 2:
            space.fineness = max(
                EDGES, space.fineness, *(x.root.fineness + 1 for x in targets.values())
            )
        self._space, self._targets = space, list(targets.values())
        self.ends = [Port(name, Type(space, (), INT32), kind, self) for name in targets]

    @property
    def space(self) -> Space:
        return self._space.root

    @property
    def targets(self) -> list[Space]:
        return [target.root for target in self._targets]

    @property
    def indices(self) -> list[Node]:
        """The ends as values."""
        return list(map(input_of, self.ends))


def _unbound(node: Node, rows: int) -> Any:
    raise KeyError(f"no value was given for {node}")


INPUT = Op(
    "input",
    lambda port: port.type,
    _unbound,
    rowwise=False,
    may_be_fixed=lambda port: port.kind in ("fixed", "scalar"),
)


def input_of(port: Port) -> Node:
    node = INPUT(port=port)
    node.name = port.name
    return node


def placeholder(kind: Type, name: str = "value") -> Node:
    """A value that stands for another until it is substituted."""
    return input_of(Port(name, kind))


CONSTANT = Op(
    "constant",
    lambda data, shape, dtype: Type(None, shape, dtype),
    lambda node, rows: constant_array(node)[None],
    rowwise=False,
)


def constant(value: Any, dtype: np.dtype) -> Node:
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype=dtype)
    return CONSTANT(data=array.tobytes(), shape=array.shape, dtype=array.dtype)


def constant_array(node: Node) -> np.ndarray:
    return np.frombuffer(node.attrs["data"], dtype=node.dtype).reshape(node.shape)


def iota(shape: Shape) -> Node:
    """Each element's flat position in a row."""
    return constant(np.arange(np.prod(shape, dtype=int)).reshape(shape), INT32)


ROW_ID = Op(
    "row_id",
    lambda space: Type(space, (), INT32),
    lambda node, rows: np.arange(rows),
    rowwise=False,
)
SIZE = Op("size", lambda space: Type(None, (), INT64), _unbound, rowwise=False)


def _marker(name: str, gradient: Callable[..., Any] | None = None, **options: Any) -> Op:
    return Op(name, lambda x, *_, **__: x.type, lambda node, rows, x, *_: x, gradient, **options)


STOP_GRADIENT = _marker("stop_gradient")
# What a gradient is taken with respect to. No pass looks through it.
VARIABLE = _marker(
    "variable", lambda grad, node: [grad], rowwise=False, may_be_fixed=lambda token: False
)
# A result and then the variables that it came from. `rule(grad, *variables)` gives their
# hand-written gradients, and None for those that are still derived.
OWN_GRADIENT = _marker("own_gradient", rowwise=False)
# A value and then a stand-in, which gets its gradient and is never computed.
GRADIENT_OF = _marker("gradient_of", lambda grad, node: [None, grad])


def drop_markers(node: Node) -> Node | None:
    """The rule for when every gradient is taken."""
    markers = VARIABLE, STOP_GRADIENT, OWN_GRADIENT, GRADIENT_OF
    return node.args[0] if node.op in markers else None


def variable(x: Node) -> Node:
    marked = VARIABLE(x, token=object())
    marked.name = x.name
    return marked
