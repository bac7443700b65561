"""The graph, vertices and edges that a traced function sees."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gdsl.errors import CompileError, ShapeError
from gdsl.frontend.arrays import text
from gdsl.frontend.arrays.arithmetic import promoted, where
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.trace import GIVEN
from gdsl.frontend.arrays.tracer import RowKey, Tracer, as_tracer
from gdsl.frontend.language.sequences import Each, Edges
from gdsl.frontend.program.graphs import ENDS, GraphInput
from gdsl.frontend.program.recorder import Source
from gdsl.graph import typed
from gdsl.graph.graph import End, fills_with_mean, other_end
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers
from gdsl.ir.core import EDGES, INT32, Node, Space, Type
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.ir.relations import gather, reduce


class TracedGraph(GraphInput):
    """Its structure is an input, and a transform runs when a graph is bound."""

    described = "a graph"

    def __init__(self, source: Source, name: str, vertices: dict[End, Space] | None = None) -> None:
        super().__init__(current(), source, name, vertices)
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
        return current().size_of(self.edges)

    @property
    def num_src(self) -> Number:
        return current().size_of(self.vertices["src"])

    @property
    def num_dst(self) -> Number:
        return current().size_of(self.vertices["dst"])

    @property
    def num_nodes(self) -> Any:
        return (self.num_src, self.num_dst) if self.bipartite else self.num_dst

    def with_self_loops(self) -> TracedGraph:
        return self._transformed("with_self_loops", self.vertices)

    def undirected(self) -> TracedGraph:
        return self._transformed("undirected", self.vertices)

    def reversed(self) -> TracedGraph:
        graph = self._transformed("reversed", {end: self.vertices[other_end(end)] for end in ENDS})
        current().merge(self.edges, graph.edges)
        return graph

    def _transformed(self, method: str, vertices: dict[End, Space]) -> TracedGraph:
        if method not in self._derived:
            source = current().recorder.let(f"{self.source}.{method}()")
            self._derived[method] = TracedGraph(source, self.name, vertices)
        return self._derived[method]

    def edge_values(self, values: Any, fill: Any = 0) -> Tracer:
        trace, x = current(), as_tracer(values)
        if not x.ndim or x.scope:
            raise ShapeError(f"{x.name} must be a whole array with one row for each edge.")
        given = x.as_rows()
        assert given.space is not None
        source = trace.recorder.let(f"{self.source}._origins({trace.sizes[given.space].source})")
        origins = trace.add_input(Port("origins", Type(self.edges, (), INT32), "fixed"), source)
        given.space.fineness = max(given.space.fineness, EDGES)
        is_given, laid = ew.less_equal(0, origins), Tracer(gather(given, ew.maximum(origins, 0)))
        if fills_with_mean(fill):
            (laid,), dst = promoted([laid], "f"), self.ends["dst"]
            total, count = (
                reduce(reducers.SUM, value, dst, self.vertices["dst"], is_given)
                for value in (laid.node, ew.cast(is_given, laid.dtype))
            )
            fill = Tracer(gather(ew.divide(total, ew.maximum(count, 1)), dst))
        return where(Tracer(is_given)[(..., *[None] * (x.ndim - 1))], laid, fill)


class TypedGraphs:
    """Graphs by relation, which share their targets. It is the graph of a vertex function's `v`."""

    bipartite = True

    def __init__(self, graphs: dict[Any, TracedGraph]) -> None:
        trace, self.graphs = current(), graphs
        targets = {relation: graph.vertices["dst"] for relation, graph in graphs.items()}
        typed.target_count({relation: trace.count(space) for relation, space in targets.items()})
        first, *others = targets.values()
        for space in others:
            trace.merge(first, space)
        self.vertices = {"dst": first}


@dataclasses.dataclass(eq=False)
class Handle(RowKey):
    """Names a row of `space`: its scope's own row, or the one that `index` holds."""

    scope: Scope
    space: Space
    index: Node | None = None
    graph: Any = dataclasses.field(default=None, kw_only=True)  # by default, its scope's

    described = plural = members = ""
    advice = "Index an array with it: `x[v]`, `x[e.src]` or `w[e]`."
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        self.graph = self.graph or self.scope.graph

    @property
    def id(self) -> Tracer:
        return Tracer(self.index or ROW_ID(space=self.space), self.scope)

    def row_of(self, x: Tracer) -> Tracer:
        trace = current()
        if x.scope and x.node.space:
            raise CompileError(
                f"{x.name} is already one row, and cannot be indexed by {self.described}.",
                "Index the whole array once: `x[e.src]`.",
            )
        if x.source and x.node.is_float and x.python_type is not list:
            # A captured array may adopt the call's float type as a constant does, but not as data.
            given = trace.recorder.value(x.source).dtype
            if given.kind == "f":
                trace.meet_float(given.newbyteorder("="), GIVEN, x.node.name)
        table = Tracer(x.node).as_rows()
        assert table.space is not None
        if trace.count(table.space) != trace.count(self.space):
            raise _wrong_row_count(x, self)
        trace.merge(self.space, table.space)
        trace.indexed_by.setdefault(x.node, self)
        return x.sharing(table if self.index is None else gather(table, self.index), self.scope)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Handle) or type(other) is not type(self):
            raise CompileError(
                f"Here {self.described} is compared with something else.",
                "Vertices compare with vertices. To test an id, pass the ids: `ids[v] == 3`.",
            )
        if (self.plural == "sources") != (other.plural == "sources"):
            raise _not_on_bipartite("A source is compared with a destination")
        if self.graph is not other.graph and self.plural == "edges":
            return np.False_
        if self.graph is not other.graph and self.plural == "sources":
            raise CompileError(
                "The sources of two relations are compared, but they may be of two types.",
                "If they are of one, compare their ids: `int(a.src) == int(b.src)`.",
            )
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
        if not self.graph.bipartite:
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

    def in_edges_of(self, relation: Any) -> Edges:
        scope = self.scope
        while scope.parent:
            scope = scope.parent
        given = None if self.plural == "sources" else getattr(scope.graph, "graphs", None)
        graph = typed.graph_of(given, relation)
        return dataclasses.replace(self, graph=graph, side="dst").in_edges

    def _edges(self, end: End, name: str) -> Edges:
        if isinstance(graph := self.graph, TypedGraphs):
            raise typed.which_relation(name)
        if graph.bipartite and end != self.side:
            raise _not_on_bipartite(f"One of the {self.plural} has no `{name}`")
        loop = Scope(graph, graph.edges, self.scope, graph.ends[end], self.space, self.index, False)
        return Edges([Each(loop, (), Edge(loop, graph.edges))])

    def _degree(self, end: End, name: str) -> Tracer:
        edges, degree = self._edges(end, name), self.graph.degrees[end]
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
        graph = self.graph
        index = graph.ends[end] if self.index is None else gather(graph.ends[end], self.index)
        return Vertex(self.scope, graph.vertices[end], index, end, graph=graph)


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


def _wrong_row_count(x: Tracer, handle: Handle) -> ShapeError:
    trace, graph, name = current(), handle.graph, x.node.name or "x"
    have, want = x.example_shape[0], trace.count(handle.space)
    advice = f"Pass an array with one row for each of the {want} {handle.plural}."
    if isinstance(handle, Edge) and have in map(trace.count, graph.vertices.values()):
        advice += f" If it has one row per vertex, pick an end: `{name}[e.src]` or `{name}[e.dst]`."
    elif isinstance(handle, Edge):
        advice += " After a graph transform, use `graph.edge_values`."
    elif isinstance(graph, GraphInput) and have == trace.count(graph.edges):
        advice += f" If it has one row per edge, index it by the edge: `{name}[e]`."
    return ShapeError(
        f"{x.name} has {have} rows, but it is indexed by {handle.described}, and the graph has "
        f"{want} {handle.plural}.",
        advice,
    )
