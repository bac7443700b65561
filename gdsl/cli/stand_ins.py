"""Dummy arguments that `gdsl explain` builds from shapes, and the function for `--grad`."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any

import numpy as np

import gdsl
from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.api.layers import Layer
from gdsl.frontend.program import trees
from gdsl.graph.graph import Graph
from gdsl.graph.validation import checked_count


def graph_of(vertices: int, edges: int) -> Graph:
    size = 2, checked_count("--edges", edges)
    src, dst = np.random.default_rng(0).integers(checked_count("--vertices", vertices), size=size)
    return Graph(src, dst, vertices)


def call_of(
    function: Any, name: str, graph: Graph, arrays: list[str], values: list[str]
) -> inspect.BoundArguments:
    """The graph goes to a layer's handle, or to a parameter named `graph`."""
    if not callable(function) or isinstance(function, type):
        raise DataTypeError(f"`{name}` is not a function, or an instance of a module.")
    inner = getattr(function, "forward", function)
    signature = inspect.signature(inner)
    parameters = {p.name: p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD}
    if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):
        raise DataError(f"`{name}` takes `*args`. Wrap it in a function that names its arguments.")
    is_layer = isinstance(getattr(inner, "__func__", inner), Layer)
    graphs = list(parameters)[:1] if is_layer else [x for x in parameters if x == "graph"]
    given: dict[str, Any] = dict.fromkeys(graphs, graph)

    for option, texts in (("--arg", arrays), ("--set", values)):
        for text in texts:
            key, equals, spec = map(str.strip, text.partition("="))
            if not equals:
                raise DataError(
                    f"{option} {text} has no `=`. Write it as --arg x=V,64 or --set k=2."
                )
            if key not in parameters:
                known = ", ".join(x for x in parameters if x not in graphs) or "none"
                raise DataError(f"`{name}` has no argument `{key}`. Its arguments are: {known}.")
            if key in given and not (key in graphs and spec == "graph"):
                raise DataError(f"`{key}` is {'the graph' if key in graphs else 'given twice'}.")
            given[key] = _array(text, spec, graph) if option == "--arg" else _literal(spec)

    if missing := [x for x, p in parameters.items() if x not in given and p.default is p.empty]:
        raise DataError(
            f"`{name}` also needs {', '.join(missing)}. Give each a shape, as in "
            f"--arg {missing[0]}=V,64, or a value, as in --set {missing[0]}=2."
        )
    call = signature.bind_partial()
    call.arguments.update(given)
    call.apply_defaults()
    return call


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def _array(text: str, spec: str, graph: Graph) -> Any:
    if spec == "graph":
        return graph
    if isinstance(number := _literal(spec), float):
        return number
    sizes, _, kind = map(str.strip, spec.partition(":"))
    counts, shape = {"V": graph.num_nodes, "E": graph.num_edges}, []
    for size in filter(None, map(str.strip, sizes.strip("()").split(","))):
        if size.upper() not in counts and not size.isdecimal():
            raise DataError(
                f"--arg {text}: {size!r} is not V, E or a size. For a plain value, use --set."
            )
        shape.append(counts[size.upper()] if size.upper() in counts else int(size))
    bounds = re.fullmatch(r"(-?\d{1,18})\.\.(-?\d{1,18})", kind)
    try:
        if kind in ("", "float32", "float64", "bool"):
            return np.zeros(shape, kind or "float32")  # never written, so it takes no memory
        if bounds and int(bounds[1]) <= int(bounds[2]):
            return np.random.default_rng(0).integers(int(bounds[1]), int(bounds[2]) + 1, shape)
    except (MemoryError, ValueError):
        raise DataError(f"--arg {text}: an array of shape {tuple(shape)} is too large.") from None
    raise DataError(
        f"--arg {text}: {kind!r} is not float32, float64, bool, or a range of integers like 0..2."
    )


def gradient_of(function: Any, name: str, call: inspect.BoundArguments, chosen: list[str]) -> Any:
    """The value and gradient of half the squared result, which sends that result backward."""
    floats = {
        key: position
        for position, (key, value) in enumerate(zip(call.arguments, call.args))
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }
    if wrong := [key for key in chosen if key not in floats]:
        raise DataError(f"--wrt {wrong[0]}: the float arrays are: {', '.join(floats) or 'none'}.")
    if not floats:
        raise DataError(f"`{name}` is given no float array to take a gradient for.")

    def loss(*args: Any, **keywords: Any) -> Any:
        return sum((y * y).sum() for y in trees.leaves(function(*args, **keywords))) / 2

    # Kernels take their names from the parameters.
    vars(loss)["__signature__"], loss.__name__ = call.signature, name.rpartition(".")[2]
    return gdsl.value_and_grad(loss, [floats[key] for key in chosen or floats])
