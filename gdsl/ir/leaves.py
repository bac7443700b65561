"""Where values come from (inputs and constants), and markers that only pass a value on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from gdsl.ir.core import INT32, INT64, Node, Op, Shape, Space, Type


@dataclasses.dataclass(eq=False)
class Port:
    """One input of a program."""

    name: str
    type: Type
    # "fixed" arrays never change, "scalar"s are Python numbers, "state" may be written.
    kind: Literal["data", "fixed", "scalar", "state"] = "data"
    opposite: Port | None = None  # for one end of a graph's edges: the other end
    target: Space | None = None  # and the vertices that it names
    counts: Port | None = None  # for a degree: the end whose ids it counts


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


def iota(shape: Shape, dtype: np.dtype = INT32) -> Node:
    """Each element's flat position in a row."""
    return constant(np.arange(np.prod(shape, dtype=int)).reshape(shape), dtype)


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
# An edge value that is kept, since computing it again would cost more.
STORED: Op = _marker("stored", lambda grad, node: [STORED(grad)], rowwise=False)
# A result and then the variables that it came from. `rule(grad, *variables)` gives their
# hand-written gradients, and None for those that are still derived.
OWN_GRADIENT = _marker("own_gradient", rowwise=False)


def drop_markers(node: Node) -> Node | None:
    """The rule for when every gradient is taken."""
    return node.args[0] if node.op in (VARIABLE, STOP_GRADIENT, OWN_GRADIENT) else None


def variable(x: Node) -> Node:
    marked = VARIABLE(x, token=object())
    marked.name = x.name
    return marked
