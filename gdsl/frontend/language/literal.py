"""The "python" device: a decorated function run as plain Python, once for each vertex or edge.

It differs from a plain call in two ways. `sum` and `math` are the language's, and a reduction over
no edges gets the shape that the trace found, since nothing else could tell it.
"""

from __future__ import annotations

import ast
import collections
import contextvars
import copy
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.arrays.casts import finest
from gdsl.frontend.arrays.context import active_trace, current, setting
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.language.definitions import definition_of, is_interpreted
from gdsl.frontend.language.ieee import FUNCTIONS, ieee_math
from gdsl.graph import typed
from gdsl.graph.graph import End, Graph


class _Run:
    def __init__(self, shapes: dict[Any, list[Any]], captured: Any = None) -> None:
        self.shapes, self.captured = shapes, captured
        self.visits: collections.Counter[Any] = collections.Counter()  # for the current row


running: contextvars.ContextVar[_Run | None] = contextvars.ContextVar("literal", default=None)


def call_site() -> Any:
    """Where the user's call of a reduction ends. The trace and the literal run agree on it."""
    trace = active_trace.get()
    if trace and trace.host.call_site:
        return trace.host.call_site
    if not trace and not running.get():
        return None
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("gdsl.frontend"):
        frame = frame.f_back
    _, line, _, column = next(
        itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    )
    return frame.f_code.co_filename, line, column


def _zeros_like(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_zeros_like, value))
    return np.zeros(value.example_shape, finest(value).dtype) if isinstance(value, Tracer) else None


def note_shape(site: Any, result: Any) -> None:
    current().empty_shapes.setdefault(site, []).append(_zeros_like(result))


def expected(site: Any) -> Any:
    run = running.get()
    if run is None or site not in run.shapes:
        return None
    run.visits[site] += 1
    return run.shapes[site][(run.visits[site] - 1) % len(run.shapes[site])]


def shaped_like(zeros: Any, value: Any) -> Any:
    if isinstance(zeros, tuple):
        return tuple(map(shaped_like, zeros, value))
    return value if zeros is None else zeros + value


Graphs = dict[Any, Graph]


class Vertex:
    _relation: Any = None  # of the edge that led to it

    def __init__(self, graph: Any, id: int, side: End, graphs: Graphs | None = None) -> None:
        """With `graphs`, its `graph` is that of the edge that led to it, if one did."""
        self._graph, self._id, self._side, self._graphs = graph, id, side, graphs

    def in_edges_of(self, relation: Any) -> list[Edge]:
        is_source = self._side == "src" and self._graph._bipartite
        graph = typed.graph_of(None if is_source else self._graphs, relation)
        ids = graph._grouping("dst").members(self._id).tolist()
        return [Edge(graph, e, self._graphs, relation) for e in ids]

    def _edges(self, end: End) -> list[Edge]:
        return [Edge(self._graph, e, self._graphs, self._relation) for e in self._ids(end).tolist()]

    def _ids(self, end: End) -> np.ndarray:
        if self._graph is None:
            raise typed.which_relation("in_edges" if end == "dst" else "out_edges")
        if self._graph._bipartite and end != self._side:
            raise DataError(
                "On a bipartite graph, sources have only out-edges and targets in-edges."
            )
        return self._graph._grouping(end).members(self._id)

    in_edges = property(lambda self: self._edges("dst"))
    out_edges = property(lambda self: self._edges("src"))
    # NumPy's integers, so that dividing by a degree of zero follows IEEE.
    in_degree = property(lambda self: np.int64(len(self._ids("dst"))))
    out_degree = property(lambda self: np.int64(len(self._ids("src"))))

    def __index__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vertex) and self._id == other._id

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"vertex {self._id}"


class Edge:
    def __init__(
        self, graph: Graph, id: int, graphs: Graphs | None = None, relation: Any = None
    ) -> None:
        self._id, self._relation = id, relation
        self.src = Vertex(graph, int(graph._ids["src"][id]), "src", graphs)
        self.dst = Vertex(graph, int(graph._ids["dst"][id]), "dst", graphs)
        self.src._relation = self.dst._relation = relation

    def __index__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edge) and (self._id, self._relation) == (
            other._id,
            other._relation,
        )

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"edge {self._id} ({self.src._id} -> {self.dst._id})"


def results_for_each(
    call: Callable[[Any], Any], graph: Graph | Graphs, kind: str, shapes: dict[Any, list[Any]]
) -> list[Any]:
    if isinstance(graph, dict):
        count = typed.target_count({relation: x.num_dst for relation, x in graph.items()})
        return results_for(call, (Vertex(None, i, "dst", graph) for i in range(count)), shapes)
    if kind == "edge":
        return results_for(call, (Edge(graph, i) for i in range(graph.num_edges)), shapes)
    return results_for(call, (Vertex(graph, i, "dst") for i in range(graph.num_dst)), shapes)


def results_for(
    call: Callable[[Any], Any],
    handles: Iterable[Any],
    shapes: dict[Any, list[Any]],
    captured: Callable[[np.ndarray], Any] | None = None,
) -> list[Any]:
    """`captured` gives what the function sees of an array among its globals or in its closure."""
    run, results = _Run(shapes, captured), []
    with setting(running, run), np.errstate(all="ignore"):
        for handle in handles:
            run.visits.clear()
            results.append(call(handle))
    return results


def stacked(results: Sequence[Any], like: Any) -> Any:
    """`like` is one row of the traced result, or None if the function was refused."""
    first = results[0] if like is None and results else like
    if isinstance(first, tuple):
        parts = [stacked([r[i] for r in results], like and like[i]) for i in range(len(first))]
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    if isinstance(first, dict):
        return {key: stacked([r[key] for r in results], like and like[key]) for key in first}
    if like is None:
        return np.array(np.broadcast_arrays(*results))
    with np.errstate(all="ignore"):
        rows = [np.broadcast_to(result, like.shape) for result in results]
        return np.array(rows, dtype=like.dtype).reshape(len(rows), *like.shape)


class _Globals(dict[str, Any]):
    """Another module's globals, with the substitutions made as they are looked up."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__({key: real[key] for key in ("__name__", "__builtins__") if key in real})
        self._real = real

    def __missing__(self, name: str) -> Any:
        if name == "__gdsl_widen__":
            return lambda site, value: shaped_like(expected(site), value)
        if name == "sum" and name not in self._real:
            return substituted(sum)
        return substituted(self._real[name])


def substituted(value: Any) -> Any:
    """`value` as the literal run sees it. In a helper, the same substitutions are made."""
    if value is sum:
        from gdsl.frontend.language import reductions

        return reductions.sum
    if isinstance(value, np.ndarray) and (run := running.get()) and run.captured:
        return run.captured(value)
    if value is math:
        return ieee_math
    if isinstance(value, types.BuiltinFunctionType) and value.__self__ is math:
        return getattr(ieee_math, value.__name__) if value.__name__ in FUNCTIONS else value
    if isinstance(value, types.MethodType):
        return types.MethodType(substituted(value.__func__), value.__self__)
    if not isinstance(value, types.FunctionType) or not is_interpreted(value):
        return value
    if isinstance(value.__globals__, _Globals):
        return value
    cells = dict(zip(value.__code__.co_freevars, value.__closure__ or ()))
    code = _with_widened_accumulators(value)
    closure = tuple(_substituted_cell(cells[name]) for name in code.co_freevars)
    function = types.FunctionType(
        code, _Globals(value.__globals__), None, value.__defaults__, closure
    )
    function.__kwdefaults__ = value.__kwdefaults__
    return function


def _substituted_cell(cell: types.CellType) -> types.CellType:
    try:
        value = cell.cell_contents
    except ValueError:
        return cell
    if isinstance(value, types.FunctionType):  # when it is called, since it may refer to itself
        return types.CellType(lambda *args, **keywords: substituted(value)(*args, **keywords))
    new = substituted(value)
    return cell if new is value else types.CellType(new)


def _with_widened_accumulators(function: types.FunctionType) -> types.CodeType:
    """After a `for` over no edges, `total = 0` has to become zeros of the message's shape."""
    run, code = running.get(), function.__code__
    sites = [
        s for s in (run.shapes if run else ()) if isinstance(s[2], str) and s[0] == code.co_filename
    ]
    definition = definition_of(function) if sites else None
    if definition is None or run is None or not isinstance(definition.node, ast.FunctionDef):
        return code
    if (key := ("code", code, 0)) not in run.shapes:
        node = copy.deepcopy(definition.node)
        for loop in (part for part in ast.walk(node) if isinstance(part, ast.For)):
            for site in (site for site in sites if site[1] == loop.lineno):
                widen = ast.parse(f"{site[2]} = __gdsl_widen__({site!r}, {site[2]})").body[0]
                loop.orelse.insert(0, widen)
                for part in ast.walk(widen):
                    ast.copy_location(part, loop.target)
        outer: Any = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
        outer.body[0].body = [node]
        module = compile(outer, code.co_filename, "exec", dont_inherit=True)
        found = next(c for c in module.co_consts if isinstance(c, types.CodeType)).co_consts
        new = next(c for c in found if getattr(c, "co_name", None) == node.name)
        run.shapes[key] = [new if set(new.co_freevars) <= set(code.co_freevars) else code]
    return run.shapes[key][0]
