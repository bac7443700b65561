"""Flattens a call's arguments and results into what a custom op can take, and rebuilds them.

Tensors, numbers and graphs become the op's arguments, so new ones need no new compile. A "form"
describes how they were nested. It is a pair of a kind and a value, and holds only constants. Any
other object is recorded by its identity.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gdsl.graph.graph import Graph, by_serial
from gdsl.graph.host_views import host_view

Form = tuple[str, Any]

# An older `torch.compile` cannot take an object as a constant, so there a call breaks its graph.
JOINS_GRAPHS = bool(torch.__version__ >= "2.13")

_objects: dict[int, Callable[[], Any]] = {}


@torch.compiler.assume_constant_result
def key_of(value: Any) -> int:
    """PyTorch guards the object's identity, so the compiled code never outlives it."""
    key = id(value)
    try:
        _objects[key] = weakref.ref(value, lambda _: _objects.pop(key, None))
    except TypeError:
        _objects[key] = lambda: value
    return key


def object_of(key: int) -> Any:
    return _objects[key]()


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


class Later:
    """Stands for `function(*args)`, which the op computes each time it runs."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args


class Parts:
    """The op's arguments. `torch.compile` reads `take`, and the op runs `rebuilt`."""

    def __init__(self, tensors: list[Any], integers: list[Any], floats: list[Any]) -> None:
        self.tensors, self.integers, self.floats = tensors, integers, floats

    def take(self, value: Any) -> Form:
        if isinstance(value, torch.Tensor):
            return "tensor", _added(self.tensors, value)
        if isinstance(value, np.ndarray):
            return "array", _added(self.tensors, torch.from_numpy(value))
        if isinstance(value, Graph):
            numbers = value._serial, value.num_src, value.num_dst, value.num_edges
            return "graph", _added(self.integers, *numbers)
        if value is None or isinstance(value, (bool, str)):
            return "constant", value
        if isinstance(value, int):
            return "int", _added(self.integers, value)
        if isinstance(value, float):
            return "float", _added(self.floats, value)
        if isinstance(value, Later):
            return "call", (key_of(value.function), *[self.take(x) for x in value.args])
        if isinstance(value, (tuple, list, dict)):
            return _container(value, self.take)
        if isinstance(value, torch.nn.Module):
            return "module", (key_of(value), _added(self.tensors, *tensors_of(value)))
        return "object", key_of(value)

    def rebuilt(self, form: Form, places: dict[int, int]) -> Any:
        """`places` gets the position among the op's tensors of each tensor, by its id."""
        kind, value = form
        if kind == "tensor":
            tensor = self.tensors[value]
            if id(tensor) in places:  # PyTorch may pass one tensor for two
                tensor = self.tensors[value] = tensor.detach()
            places[id(tensor)] = value
            return tensor
        if kind == "array":
            return host_view(self.tensors[value], "an array")
        if kind == "graph":
            return by_serial[self.integers[value]]
        if kind in ("int", "float"):
            return (self.integers if kind == "int" else self.floats)[value]
        if kind == "module":
            module = object_of(value[0])
            places |= {id(x): place for place, x in enumerate(tensors_of(module), value[1])}
            return module
        if kind == "object":
            return object_of(value)
        return _assembled(form, lambda part: self.rebuilt(part, places))


def _added(values: list[Any], *new: Any) -> int:
    values.extend(new)
    return len(values) - len(new)


def _container(value: Any, take: Callable[[Any], Form]) -> Form:
    if isinstance(value, dict):
        return "dict", (tuple(value.keys()), *[take(x) for x in value.values()])
    parts = [take(x) for x in value]
    if hasattr(value, "_fields"):
        return "call", (key_of(type(value)), *parts)
    return "list" if isinstance(value, list) else "tuple", (None, *parts)


def _assembled(form: Form, rebuild: Callable[[Form], Any]) -> Any:
    kind, value = form
    if kind == "constant":
        return value
    parts = [rebuild(part) for part in value[1:]]
    if kind == "dict":
        return dict(zip(value[0], parts))
    if kind == "call":
        return object_of(value[0])(*parts)
    return parts if kind == "list" else tuple(parts)


def leaves(form: Form, wanted: str) -> list[Any]:
    """The values of all the forms of one kind."""
    kind, value = form
    if kind in ("tuple", "list", "dict", "call"):
        return [found for part in value[1:] for found in leaves(part, wanted)]
    return [value] if kind == wanted else []


def of_result(result: Any) -> Form:
    """`result` has a slice in place of each of the op's results, which starts at its position."""
    if isinstance(result, tuple | list | dict):
        return _container(result, of_result)
    return ("tensor", result.start) if isinstance(result, slice) else ("constant", result)


def filled(form: Form, results: Sequence[torch.Tensor]) -> Any:
    if form[0] == "tensor":
        return results[form[1]]
    return _assembled(form, lambda part: filled(part, results))
