"""The graph, vertices and edges that a traced function sees."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from gdsl.errors import CompileError, ShapeError
from gdsl.frontend import text
from gdsl.frontend.context import current
from gdsl.frontend.numbers import Number
from gdsl.frontend.recorder import Source
from gdsl.frontend.scopes import Scope
from gdsl.frontend.sequences import Each, Edges
from gdsl.frontend.tracer import Tracer, as_tracer
from gdsl.graph.graph import End, Graph, fills_with_mean, other_end
from gdsl.graph.grouping import Grouping
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import INT32, Node, Space, Type
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.ir.relations import gather, reduce

_ENDS: tuple[End, End] = ("src", "dst")


def _grouping(graph: Graph, end: End, groups: int) -> Grouping:
    return graph._grouping(end)


class TracedGraph:
    """Its structure is an input, and a transform runs when a graph is bound."""

    described = "a graph"

    def __init__(self, source: Source, name: str, vertices: dict[End, Space] | None = None) -> None:
        trace, recorder = current(), current().recorder
        self.source, self.name = source, name
        self.bipartite = recorder.pin(recorder.let(f"{source}._bipartite"), name)
        if vertices is None:
            targets = trace.new_space("V", f"{source}._counts['dst']", name)
            sources = (
                trace.new_space("Vsrc", f"{source}._counts['src']", name)
                if self.bipartite
                else targets
            )
            vertices = {"src": sources, "dst": targets}
        self.vertices = vertices
        self.edges = trace.new_space("E", f"{source}.num_edges", name, edges=True)
        ports = {end: Port(end, Type(self.edges, (), INT32), "fixed") for end in _ENDS}
        self.ends = {end: trace.add_input(ports[end], f"{source}._bound({end!r})") for end in _ENDS}
        self.degrees = {}
        for end, port in ports.items():
            port.opposite, port.target = ports[other_end(end)], vertices[end]
            bound = f"{recorder.hold(_grouping)}, {source}, {end!r}"
            trace.groupings[port] = f"{recorder.hold(functools.partial)}({bound})"
            label = "in_degree" if end == "dst" else "out_degree"
            degree = Port(label, Type(vertices[end], (), INT32), "fixed", counts=port)
            self.degrees[end] = trace.add_input(degree, f"{source}._degree({end!r})")
        self._derived: dict[str, TracedGraph] = {}

    def __repr__(self) -> str:
        return text.placeholder("graph")

    @property
    def src(self) -> Tracer:
        return Tracer(self.ends["src"], argument=self.name)

    @property
    def dst(self) -> Tracer:
        return Tracer(self.ends["dst"], argument=self.name)

    @property
    def num_edges(self) -> Number:
        return current().sizes[self.edges]

    @property
    def num_src(self) -> Number:
        return current().sizes[self.vertices["src"]]

    @property
    def num_dst(self) -> Number:
        return current().sizes[self.vertices["dst"]]

    @property
    def num_nodes(self) -> Any:
        return (self.num_src, self.num_dst) if self.bipartite else self.num_dst

    def with_self_loops(self) -> TracedGraph:
        return self._transformed("with_self_loops", self.vertices)

    def undirected(self) -> TracedGraph:
        return self._transformed("undirected", self.vertices)

    def reversed(self) -> TracedGraph:
        graph = self._transformed("reversed", {end: self.vertices[other_end(end)] for end in _ENDS})
        current().merge(self.edges, graph.edges)
        return graph

    def _transformed(self, method: str, vertices: dict[End, Space]) -> TracedGraph:
        if method not in self._derived:
            source = current().recorder.let(f"{self.source}.{method}()")
            self._derived[method] = TracedGraph(source, self.name, vertices)
        return self._derived[method]

    def edge_values(self, values: Any, fill: Any = 0) -> Tracer:
        from gdsl.frontend.arithmetic import promoted, where

        trace, x = current(), as_tracer(values)
        if not x.ndim or x.scope:
            raise ShapeError(f"{x.name} must be a whole array with one row for each edge.")
        given = x.as_rows()
        assert given.space is not None
        source = trace.recorder.let(f"{self.source}._origins({trace.sizes[given.space].source})")
        origins = trace.add_input(Port("origins", Type(self.edges, (), INT32), "fixed"), source)
        given.space.edges = True
        is_given, laid = ew.less_equal(0, origins), Tracer(gather(given, ew.maximum(origins, 0)))
        if fills_with_mean(fill):
            (laid,), dst = promoted([laid], "f"), self.ends["dst"]
            total, count = (
                reduce(reducers.SUM, value, dst, self.vertices["dst"], is_given)
                for value in (laid.node, ew.cast(is_given, laid.dtype))
            )
            fill = Tracer(gather(ew.divide(total, ew.maximum(count, 1)), dst))
        return where(Tracer(is_given)[(..., *[None] * (x.ndim - 1))], laid, fill)


@dataclasses.dataclass(eq=False)
class Handle:
    """Names a row of `space`: its scope's own row, or the one that `index` holds."""

    scope: Scope
    space: Space
    index: Node | None = None

    described = plural = members = ""
    advice = "Index an array with it: `x[v]`, `x[e.src]` or `w[e]`."
    __array_ufunc__ = None

    @property
    def id(self) -> Tracer:
        return Tracer(self.index or ROW_ID(space=self.space), self.scope)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Handle) or type(other) is not type(self):
            raise CompileError(
                f"Here {self.described} is compared with something else.",
                "Vertices compare with vertices. To test an id, pass the ids: `ids[v] == 3`.",
            )
        if self.plural != other.plural:
            raise _not_on_bipartite("A source is compared with a destination")
        return self.id == other.id

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __hash__(self) -> int:
        raise CompileError(
            f"Here {self.described} is used as a key of a dict or a set.", self.advice
        )

    def __index__(self) -> int:
        raise CompileError(
            f"Here {self.described} indexes something that is not an array argument.",
            "Pass the data as a NumPy array argument, and index that.",
        )

    def __repr__(self) -> str:
        return text.placeholder(type(self).__name__.lower())

    def __format__(self, spec: str) -> str:
        return text.placeholder(type(self).__name__.lower())


@dataclasses.dataclass(eq=False, repr=False)
class Vertex(Handle):
    side: End = "dst"
    described = "a vertex"
    members = (
        "A vertex has `in_edges`, `out_edges`, `in_degree` and `out_degree`. Its neighbours' rows "
        "are `x[e.src] for e in v.in_edges`."
    )

    @property
    def plural(self) -> str:  # type: ignore[override]
        if not self.scope.graph.bipartite:
            return "vertices"
        return "sources" if self.side == "src" else "destinations"

    @property
    def in_edges(self) -> Edges:
        return self._edges("dst", "in_edges")

    @property
    def out_edges(self) -> Edges:
        return self._edges("src", "out_edges")

    @property
    def in_degree(self) -> Tracer:
        return self._degree("dst", "in_degree")

    @property
    def out_degree(self) -> Tracer:
        return self._degree("src", "out_degree")

    def _edges(self, end: End, name: str) -> Edges:
        graph = self.scope.graph
        if graph.bipartite and end != self.side:
            raise _not_on_bipartite(f"One of the {self.plural} has no `{name}`")
        loop = Scope(graph, graph.edges, self.scope, graph.ends[end], self.space, self.index, False)
        return Edges([Each(loop, (), Edge(loop, graph.edges))])

    def _degree(self, end: End, name: str) -> Tracer:
        edges, degree = self._edges(end, name), self.scope.graph.degrees[end]
        count = Tracer(degree if self.index is None else gather(degree, self.index), self.scope)
        count.counts = edges
        return count


@dataclasses.dataclass(eq=False, repr=False)
class Edge(Handle):
    described, plural = "an edge", "edges"
    members = "An edge has `src` and `dst`. Pass its data as an array, and index that: `w[e]`."

    @property
    def src(self) -> Vertex:
        return self._end("src")

    @property
    def dst(self) -> Vertex:
        return self._end("dst")

    def _end(self, end: End) -> Vertex:
        graph = self.scope.graph
        index = graph.ends[end] if self.index is None else gather(graph.ends[end], self.index)
        return Vertex(self.scope, graph.vertices[end], index, end)


def as_id(value: Any) -> Any:
    """In a functor, a vertex or an edge is also its id."""
    return value.id if isinstance(value, Handle) and current().effects.functor else value


def chosen(condition: Tracer, first: Handle, second: Handle) -> Handle:
    """One handle or the other."""
    ids: Any = np.where(condition, first.id, second.id)
    return dataclasses.replace(first, scope=ids.scope, index=ew.cast(ids.node, INT32))


def _not_on_bipartite(what: str) -> CompileError:
    return CompileError(
        f"{what}, which has no meaning on a bipartite graph.",
        "Its edges all run from sources to destinations, and `v` is a destination. For the other "
        "direction, call the layer on `graph.reversed()`.",
    )
