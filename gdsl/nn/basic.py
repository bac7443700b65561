"""Modules that need no graph."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, ShapeError
from gdsl.frontend.primitives import floats
from gdsl.frontend.python_api import at_each_call
from gdsl.frontend.state import randomness
from gdsl.graph.graph import Graph
from gdsl.nn import functional
from gdsl.nn.module import Module, Parameter


def checked_width(name: str, width: Any) -> int:
    if isinstance(width, bool) or not isinstance(width, int | np.integer):
        raise DataTypeError(f"`{name}` must be a whole number, but it is {width!r}.")
    if width < 1:
        raise DataError(f"`{name}` is {width}, but it must be at least 1. Sizes are not inferred.")
    return int(width)


def uniform(bound: float, *shape: int) -> Parameter:
    return Parameter(randomness.generator.uniform(-bound, bound, shape).astype(np.float32))


def glorot(*shape: int) -> Parameter:
    return uniform(math.sqrt(6 / sum(shape[-2:])), *shape)


def zeros(*shape: int) -> Parameter:
    return Parameter(np.zeros(shape, np.float32))


class Linear(Module):
    """`x @ weight + bias`, for dense or sparse `x`. `weight` has shape (in, out)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        shape = (
            checked_width("in_features", in_features),
            checked_width("out_features", out_features),
        )
        self.weight = uniform(in_features**-0.5, *shape)
        self.bias = uniform(in_features**-0.5, out_features) if bias else None

    def forward(self, x: Any) -> Any:
        x, weight = floats(x), self.weight.value
        if x.shape[-1:] != weight.shape[:1]:
            raise ShapeError(
                f"This `Linear` takes {len(weight)} features, but `x` has shape {x.shape}."
            )
        return x @ weight if self.bias is None else x @ weight + self.bias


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
        self.p = p

    def forward(self, x: Any) -> Any:
        return functional.dropout(x, self.p, self.training)


class _Activation(Module):
    """The function of that name as a module. It takes the function's options."""

    function: Any

    def __init__(self, *options: Any, **named: Any) -> None:
        inspect.signature(self.function).bind(None, *options, **named)
        self.options, self.named = options, named

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.options, **self.named)


class ReLU(_Activation):
    function = staticmethod(functional.relu)


class LeakyReLU(_Activation):
    function = staticmethod(functional.leaky_relu)


class ELU(_Activation):
    function = staticmethod(functional.elu)


class GELU(_Activation):
    function = staticmethod(functional.gelu)


class SiLU(_Activation):
    function = staticmethod(functional.silu)


class Sigmoid(_Activation):
    function = staticmethod(functional.sigmoid)


class Tanh(_Activation):
    function = staticmethod(functional.tanh)


class Softplus(_Activation):
    function = staticmethod(functional.softplus)


class Softmax(_Activation):
    function = staticmethod(functional.softmax)
