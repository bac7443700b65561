"""The "python" device: a functor run as plain Python, for one vertex or edge after another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.layers import literal_argument
from gdsl.frontend.arrays.context import assumed_float
from gdsl.frontend.language import literal
from gdsl.frontend.program import compiled
from gdsl.frontier.functor_body import does_not_fit
from gdsl.graph.graph import End, Graph


class Vertex(int, literal.Vertex):
    """In a functor, a vertex is also its id."""

    def __new__(cls, graph: Graph, id: int, side: End) -> Vertex:
        return super().__new__(cls, id)

    in_edges = property(lambda self: [Edge(self._graph, e) for e in self._ids("dst").tolist()])
    out_edges = property(lambda self: [Edge(self._graph, e) for e in self._ids("src").tolist()])


class Edge(int):
    src: Vertex
    dst: Vertex

    def __new__(cls, graph: Graph, id: int) -> Edge:
        edge = super().__new__(cls, id)
        edge.src = Vertex(graph, int(graph._ids["src"][id]), "src")
        edge.dst = Vertex(graph, int(graph._ids["dst"][id]), "dst")
        return edge


class _Shared(np.ndarray):
    """A view of the user's array. As in a kernel, a read gives a copy, with 64-bit integers."""

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key].astype(np.int64 if self.dtype.kind == "i" else self.dtype)

    def __setitem__(self, key: Any, value: Any) -> None:
        wide = np.asarray(value)
        if self.dtype == np.int32 and (wrong := wide != wide.astype(np.int32)).any():
            raise DataError(does_not_fit(wide[wrong].max(), "the array"))
        np.asarray(self)[key] = value

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]


def argument(value: Any) -> Any:
    """Unlike a layer's, an array stays the user's own, since the functor may change it."""
    shared = _captured(value) if isinstance(value, np.ndarray) else value
    return shared if type(shared) is _Shared else literal_argument(value, assumed_float.get())


def _captured(array: np.ndarray) -> Any:
    return array.view(_Shared) if array.ndim and array.dtype.kind in "fib" else array


def results(
    functor: Any,
    firsts: Iterable[Sequence[Any]],
    args: Sequence[Any],
    keywords: dict[str, Any],
    call: compiled.Call | None,
) -> list[Any]:
    """What `functor(*first, *args)` gives for each of `firsts`."""
    args, named = list(map(argument, args)), {k: argument(x) for k, x in keywords.items()}
    function: list[Any] = []

    def at(first: Sequence[Any]) -> Any:
        function[:] = function or [literal.substituted(functor)]
        try:
            return function[0](*first, *args, **named)
        except IndexError as error:
            raise DataError(f"An index in the functor is out of range: {error}.") from error

    return literal.results_for(at, firsts, call.compiled.empty_shapes if call else {}, _captured)
