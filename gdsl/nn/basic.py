"""Modules that need no graph."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, ShapeError
from gdsl.frontend.api.primitives import checked_ids, floats, stop_gradient
from gdsl.frontend.api.sparse_gradients import sparse_lookup
from gdsl.frontend.interpreter.python_api import at_each_call
from gdsl.frontend.program.randomness import randomness
from gdsl.graph.graph import Graph
from gdsl.nn import functional
from gdsl.nn.arguments import checked_choice, checked_function, checked_probability, checked_size
from gdsl.nn.module import Module, Parameter


def uniform(bound: float, *shape: int) -> Parameter:
    return Parameter(randomness.generator.uniform(-bound, bound, shape).astype(np.float32))


def glorot(*shape: int) -> Parameter:
    return uniform(math.sqrt(6 / sum(shape[-2:])), *shape)


def zeros(*shape: int) -> Parameter:
    return Parameter(np.zeros(shape, np.float32))


def plus(x: Any, bias: Parameter | None) -> Any:
    return x if bias is None else x + bias


def require_width(module: Module, name: str, x: Any, width: int) -> None:
    if not x.ndim or x.shape[-1] != width:
        raise ShapeError(
            f"This `{type(module).__name__}` takes {width} features, but `{name}` has shape "
            f"{x.shape}."
        )


class Linear(Module):
    """`x @ weight + bias`, for dense or sparse `x`. `weight` has shape (in, out)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = checked_size("in_features", in_features)
        self.out_features = checked_size("out_features", out_features)
        self.weight = uniform(in_features**-0.5, in_features, out_features)
        self.bias = uniform(in_features**-0.5, out_features) if bias else None

    def forward(self, x: Any) -> Any:
        x, weight = floats(x), self.weight.value
        require_width(self, "x", x, len(weight))
        return plus(x @ weight, self.bias)


def glorot_linear(in_features: int, out_features: int, bias: bool = False) -> Linear:
    linear = Linear(in_features, out_features, bias)
    linear.weight = glorot(in_features, out_features)
    return linear


class Embedding(Module):
    """A table of rows, looked up by integer ids. The row `padding_idx` gets no gradient.

    If it is `sparse`, a step of `SparseAdam` or plain `SGD` costs only the rows that were used.
    """

    sparse = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
    ) -> None:
        self.sparse = bool(sparse)
        self.num_embeddings = checked_size("num_embeddings", num_embeddings)
        self.embedding_dim = checked_size("embedding_dim", embedding_dim)
        shape = num_embeddings, embedding_dim
        self.weight = Parameter(randomness.generator.standard_normal(shape, np.float32))
        self.padding_idx = None
        if padding_idx is not None:
            if checked_size("padding_idx", padding_idx, -num_embeddings) >= num_embeddings:
                raise DataError(f"`padding_idx` is {padding_idx}, past the last embedding.")
            self.padding_idx = padding_idx % num_embeddings
            self.weight[padding_idx] = 0

    def forward(self, ids: Any) -> Any:
        ids = checked_ids(ids, self.num_embeddings, "there are {bound} embeddings, from 0", "ids")
        rows = sparse_lookup(self.weight, ids) if self.sparse else self.weight[ids]
        if self.padding_idx is None:
            return rows
        return np.where(ids[..., None] == self.padding_idx, stop_gradient(rows), rows)


class Sequential(Module):
    """Calls its layers in turn. Given `(graph, x)`, it passes the graph to those that take one."""

    def __init__(self, *layers: Any) -> None:
        self.layers = list(layers)

    def forward(self, *args: Any) -> Any:
        *graph, x = args
        if len(graph) > 1 or not all(isinstance(first, Graph) for first in graph):
            raise DataTypeError("Call a `Sequential` as `model(x)` or `model(graph, x)`.")
        for layer in self.layers:
            x = layer(*graph, x) if _takes_graph(layer) else layer(x)
        return x

    def __getitem__(self, position: int) -> Any:
        return self.layers[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


@at_each_call
def _takes_graph(layer: Any) -> bool:
    """Whether it needs two arguments, as a graph layer does and an activation does not."""
    if isinstance(layer, Sequential):
        return any(map(_takes_graph, layer.layers))
    function = getattr(layer, "forward", layer)
    bound, function = hasattr(function, "__self__"), getattr(function, "__func__", function)
    return not isinstance(function, np.ufunc) and _required_arguments(function) - bound >= 2


@functools.lru_cache(maxsize=256)
def _required_arguments(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


class Dropout(Module):
    def __init__(self, p: float = 0.5) -> None:
        self.p = checked_probability("p", p)

    def forward(self, x: Any) -> Any:
        return functional.dropout(x, self.p, self.training)


class _Activation(Module):
    """The function of that name as a module. It takes the function's options."""

    _function: Any

    def __init__(self, *options: Any, **named: Any) -> None:
        inspect.signature(self._function).bind(None, *options, **named)
        self._options, self._named = options, named

    def forward(self, x: Any) -> Any:
        return self._function(x, *self._options, **self._named)


class ReLU(_Activation):
    _function = staticmethod(functional.relu)


class LeakyReLU(_Activation):
    _function = staticmethod(functional.leaky_relu)


class ELU(_Activation):
    _function = staticmethod(functional.elu)


class GELU(_Activation):
    _function = staticmethod(functional.gelu)


class SiLU(_Activation):
    _function = staticmethod(functional.silu)


class Sigmoid(_Activation):
    _function = staticmethod(functional.sigmoid)


class Tanh(_Activation):
    _function = staticmethod(functional.tanh)


class Softplus(_Activation):
    _function = staticmethod(functional.softplus)


class Softmax(_Activation):
    _function = staticmethod(functional.softmax)


_BY_NAME = {
    kind.__name__.lower(): kind
    for kind in (ReLU, LeakyReLU, ELU, GELU, SiLU, Sigmoid, Tanh, Softplus)
}


def _identity(x: Any) -> Any:
    return x


def activation(act: Any, options: dict[str, Any] | None = None) -> Any:
    """From a function, a module, None, or a name such as "leaky_relu" with its options."""
    if isinstance(act, str):
        name = checked_choice("act", act.lower().replace("_", ""), _BY_NAME)
        return _BY_NAME[name](**(options or {}))
    if options:
        raise DataError("`act_kwargs` needs `act` to be a name.")
    return _identity if act is None else checked_function("act", act)
