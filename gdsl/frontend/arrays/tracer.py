"""`Tracer`, the symbolic array that replaces a real one during tracing."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gdsl.errors import CompileError
from gdsl.frontend.arrays import dispatch, text
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import PLAIN_NUMBERS, Number
from gdsl.frontend.arrays.precision import fixed
from gdsl.frontend.arrays.scopes import Scope, carried
from gdsl.frontend.arrays.state import State
from gdsl.frontend.program.versions import stopped
from gdsl.ir.core import BOOL, INT64, Node, Space
from gdsl.ir.relations import DENSIFY, view
from gdsl.runtime.binding import same_contents

UNKNOWN_FUNCTION = "A function that gdsl does not know"
_METHODS = """sum mean max min prod var std any all argmax argmin dot clip squeeze ravel swapaxes
    repeat cumsum trace diagonal round copy take argsort argpartition""".split()
_SPARSE_METHODS: dict[str, Any] = {
    "toarray": np.array,
    "tocsr": np.asarray,
    "multiply": np.multiply,
}


class Tracer(NDArrayOperatorsMixin):
    """With a `scope`, the row of one vertex or edge. Without one, a whole array.

    A whole array whose node has a space shows that space as its first axis.
    """

    __array_priority__ = 100
    scalar_types: tuple[type, ...] = ()  # what Python would have for one number, where it is known
    chosen_from: tuple[Any, ...] = ()  # the two sides, if a branch on data gave it
    members = (
        "Here an array has NumPy's methods, not PyTorch's: `x[None]`, `x.reshape(...)`, "
        "`np.exp(x)`, `nn.relu(x)`."
    )

    def __init__(self, node: Node, scope: Scope | None = None, argument: str = "") -> None:
        self.node, self.scope = node, scope
        self.argument = argument  # the argument whose memory it shares in plain Python
        self.memory: tuple[Any, ...] = (object(),)  # what it may share with other arrays
        self.python_type: Any = np.ndarray  # what it was there
        self.source = ""  # where an array from outside comes from
        self.counts: Any = None  # the edges whose number it is

    @property
    def rows(self) -> Space | None:
        """The space that is its first axis."""
        return self.node.space if self.scope is None else None

    @property
    def shape(self) -> tuple[Any, ...]:
        return (current().size_of(self.rows), *self.node.shape) if self.rows else self.node.shape

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (current().count(self.rows), *self.node.shape) if self.rows else self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape) + bool(self.rows)

    @property
    def size(self) -> Any:
        return self.shape[0] * self.node.size if self.rows else self.node.size

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.transpose(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    @property
    def name(self) -> str:
        return f"`{self.node.name}`" if self.node.name else "a value"

    def call_it(self, name: str) -> None:
        """Give a computed value the name of the first variable that holds it."""
        if self.node.args and not self.node.name:
            self.node.name = name

    def whole(self) -> Node:
        """All that the user sees of it, as a node's row. This ties the trace to its length."""
        return current().whole(self.node) if self.rows else self.node

    def within(self, scope: Scope | None) -> Node:
        return self.whole() if scope is None else carried(self.whole(), self.scope, scope)

    def as_rows(self) -> Node:
        """A whole array, with its first axis as a space."""
        if self.rows:
            return self.node
        length, *shape = self.node.shape
        return view(self.node, current().space_of_size(length), tuple(shape))

    def like(self, node: Node) -> Tracer:
        return Tracer(node, self.scope)

    def sharing(self, node: Node, scope: Scope | None = None) -> Tracer:
        """What NumPy would give as a view."""
        tracer = Tracer(node, scope or self.scope)
        if tracer.ndim:
            tracer.argument, tracer.memory = self.argument, self.memory
        return tracer

    def concrete(self, purpose: str, advice: str) -> Any:
        """The value itself, which the trace is then tied to. Only for what is no model's data."""
        trace = current()
        source = None if self.scope and self.node.space else trace.on_host(self.node)
        if source is None:
            raise CompileError(f"{purpose}, but {self.name} depends on the data.", advice)
        value, hold = trace.recorder.value(source), trace.recorder.hold
        trace.recorder.require(f"{hold(same_contents)}({source}, {hold(value)})", self.name)
        return value.copy()[()]

    def __bool__(self) -> bool:
        advice = (
            "Branches on data need the function's source, so define it in a file or a notebook "
            "cell. Or write `np.where(condition, a, b)`, and `np.sort` for `sorted`."
        )
        return bool(self.concrete("Python needs a truth value here", advice))

    def __index__(self) -> int:
        advice = "Index an array instead of a list, and loop over `v.in_edges` or a fixed range."
        return operator.index(self.concrete("Python needs a fixed integer here", advice))

    def __hash__(self) -> int:
        return hash(self.as_key())

    def as_key(self) -> Any:
        if self.ndim or self.argument:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        advice = "Read a fixed dict, with `table[key]`, `table.get` or `in`, or index an array."
        return self.concrete("A key of a dict or a set must be fixed here", advice)

    def __int__(self) -> int:
        return int(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        advice = "Write it with the operators and the NumPy functions that gdsl compiles."
        purpose = f"{UNKNOWN_FUNCTION} needs an actual array here"
        return np.asarray(self.concrete(purpose, advice), dtype=dtype)

    def __len__(self) -> int:
        return operator.index(self.length())

    def length(self) -> Any:
        if not self.ndim:
            raise TypeError(f"{self.name} is a single number, and has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tracer]:
        return iter([self[i] for i in range(len(self))])

    def __getitem__(self, key: Any) -> Tracer:
        return dispatch.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not ((functor := current().effects.functor) and functor.owns(self)):
            raise CompileError("An array is changed in place.", "Build a new one with `np.where`.")
        functor.update("store", self, key, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return dispatch.ufunc(ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return dispatch.function(function, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return functools.partial(getattr(np, name), self)
        if name in _SPARSE_METHODS and hasattr(self.python_type, "tocsr"):
            return functools.partial(_SPARSE_METHODS[name], self)
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise CompileError(
                f"gdsl does not compile the array method `{name}`.",
                "Write it with the operations in the language reference.",
            )
        raise AttributeError(f"an array has no attribute {name!r}")

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return self.reshape(-1).copy()

    def detach(self) -> Tracer:
        current().differentiates = True  # NumPy's arrays lack the method
        return self.without_gradient()

    def without_gradient(self) -> Tracer:
        node = as_tracer(self).node  # a sparse matrix has no gradient, and is to stay sparse
        return self if node.op is DENSIFY else self.sharing(stopped(node))

    def item(self) -> Any:
        from gdsl.frontend.arrays.casts import python_number

        number = python_number(self.reshape(()))
        number = number.like(number.node)
        number.scalar_types = ({"b": bool, "i": int, "f": float}[self.dtype.kind],)
        return number

    def astype(self, dtype: Any, copy: bool = True) -> Tracer:
        from gdsl.frontend.arrays.casts import converted

        result = converted(self, dtype)
        return self if not copy and result.node is self.node else result

    def __deepcopy__(self, memo: Any = None) -> Tracer:
        return self.like(self.node)

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return text.placeholder(f"{self.dtype} array of shape {self.example_shape}")

    def __format__(self, spec: str) -> str:
        return text.placeholder(f"{self.dtype} array of shape {self.example_shape}")


class RowKey(abc.ABC):
    """An index that picks one row by its own rule, such as a vertex or an edge."""

    @property
    @abc.abstractmethod
    def id(self) -> Tracer: ...

    @abc.abstractmethod
    def row_of(self, array: Tracer) -> Tracer: ...


def traced_dtype(dtype: np.dtype) -> np.dtype:
    """A call has one float type and one integer type."""
    if dtype.kind not in "fiub":
        raise CompileError(f"gdsl has no arrays of dtype {dtype}.", "Use floats or integers.")
    return current().float if dtype.kind == "f" else BOOL if dtype.kind == "b" else INT64


def kind_of(value: Any) -> str:
    """ "f", "i" or "b"."""
    if isinstance(value, Number | int | float):
        number = value.example if isinstance(value, Number) else value
        return "b" if isinstance(number, bool | np.bool_) else "fi"[hasattr(number, "__index__")]
    return as_tracer(value).dtype.kind


def described(value: Any) -> str:
    """For a message."""
    kind = "an array" if is_numeric(value) else f"a {type(value).__name__}"
    kind = "a number" if isinstance(value, (Number, *PLAIN_NUMBERS)) else kind
    return getattr(type(value), "described", kind)


def is_numeric(value: Any) -> bool:
    return isinstance(value, (Tracer, State, Number, np.ndarray, *PLAIN_NUMBERS))


def as_tracer(value: Any, dtype: np.dtype | None = None) -> Tracer:
    """`dtype` is what a Python number becomes. An array keeps its own."""
    if isinstance(value, State):
        value = value.value
    if isinstance(value, Tracer):
        current().effects.require_intact(value.memory)
        return value
    if isinstance(value, Number):
        dtype = dtype or traced_dtype(np.dtype({"b": bool, "i": int, "f": float}[kind_of(value)]))
        return Tracer(current().scalar(value, dtype))
    if isinstance(value, list | tuple | range):
        items = current().host.fixed_items(value, "An array")
        if all(isinstance(item, PLAIN_NUMBERS) for item in items):
            return as_tracer(np.array(items))
        return dispatch.function(np.stack, [items], {})
    if current().effects.functor and isinstance(value, RowKey):
        return value.id  # in a functor, a vertex or an edge is also its id
    if not is_numeric(value):
        raise CompileError(
            f"An array or a number is needed here, but this is {described(value)}.",
            getattr(value, "advice", ""),
        )
    array = np.asarray(value)
    dtype = dtype if dtype and not array.ndim else traced_dtype(array.dtype)
    tracer = Tracer(fixed(value, dtype))
    tracer.memory = (value,) if array.ndim else ()
    current().effects.require_intact(tracer.memory)
    return tracer
