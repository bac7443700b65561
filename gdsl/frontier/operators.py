"""`advance` and `filter`: compiled functions that take the functor as an argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import ArgumentError, CompileError, DataError, DataTypeError, ShapeError
from gdsl.frontend.api import tracing
from gdsl.frontend.api.functions import Function, code_of
from gdsl.frontend.arrays.context import active_trace, current
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.tracer import Tracer, described
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.language import literal
from gdsl.frontend.language.handles import Edge, TracedGraph, Vertex
from gdsl.frontend.program import adapters, compiled
from gdsl.frontier import frontiers
from gdsl.frontier import literal as plain
from gdsl.frontier.functor_body import EffectError, Functor, refuse_effects_in
from gdsl.graph.graph import Graph
from gdsl.ir import rows
from gdsl.ir.core import BOOL, INT64, Node, Type, walk
from gdsl.ir.effects import Application
from gdsl.ir.leaves import Port, constant
from gdsl.ir.relations import REDUCE, is_graph_end
from gdsl.passes import effect_kernels
from gdsl.runtime.devices import ON_PYTHON, RunOptions, current_options


class Operator(Function):
    """The decorated function gives the signature and the docstring, and checks the arguments."""

    place_of_functor = 1

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if active_trace.get() or literal.running.get():
            raise self._not_at_top()
        if len(args) <= self.place_of_functor:  # the graph and the functor may come by name
            missing = parameters(self.function)[len(args) :]
            args += tuple(keywords.pop(p.name) for p in missing if p.name in keywords)
        self.function(*args, **keywords)
        if type(keywords.get("frontier")) is not np.ndarray and "frontier" in keywords:
            frontier = keywords.pop("frontier")
            keywords |= {} if frontier is None else {"frontier": frontiers.as_array(frontier)}
        options = current_options((*args, *(x for k, x in keywords.items() if k != "frontier")))
        if options.device == "python":
            return self.on_python(args, keywords)
        return self._find(args, keywords, options).run()

    def _find(
        self,
        args: Sequence[Any],
        keywords: dict[str, Any],
        options: RunOptions,
        quiet: bool = False,
    ) -> compiled.Call:
        key = self.key, code_of(args[self.place_of_functor])
        call = tracing.find(self, key, args, keywords, options, quiet)
        if call.tensors and any(map(adapters.tensors.needs_gradient, call.tensors)):
            raise DataTypeError(
                f"`{self.__name__}` is given a tensor that needs a gradient, but it has none. "
                "Pass it detached, or use `nn.FunctorLayer`."
            )
        return call

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self

    def __reduce__(self) -> Any:
        return self.__name__

    def traced_if_possible(
        self, args: Sequence[Any], keywords: dict[str, Any]
    ) -> compiled.Call | None:
        try:
            return self._find(args, keywords, ON_PYTHON, quiet=True)
        except CompileError as error:
            if isinstance(error, ShapeError | ArgumentError | EffectError):
                raise
            return None  # it can still be run, and debugged

    def argument_names(self, args: Sequence[Any]) -> list[str]:
        own = ["graph", "functor"][1 - self.place_of_functor :][: len(args)]
        given = args[len(own) :]
        found = parameters(args[len(own) - 1])[self.takes_handle(args) :] if given else []
        names = [parameter.name for parameter in found]
        return own + [names[i] if i < len(names) else f"argument {i}" for i in range(len(given))]

    def takes_handle(self, args: Sequence[Any]) -> bool:
        return True

    def begin(self, run: Interpreter) -> None:
        """The operator must be all that is traced."""
        recorder = run.trace.recorder
        if run.frames or recorder.value("function") is not self:
            raise self._not_at_top()
        self.function(*recorder.value("args"), **recorder.value("keywords"))

    def _not_at_top(self) -> CompileError:
        return EffectError(
            f"`{self.__name__}` changes arrays in place, so it cannot be called inside a compiled "
            "function.",
            "Call it from plain Python. In a model or a `jit` step, use `nn.FunctorLayer`.",
        )


def parameters(functor: Any) -> list[inspect.Parameter]:
    try:
        found = inspect.signature(functor).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def applied(call: Application, functor: Functor, results: Sequence[Node]) -> list[Tracer]:
    """The ids that are kept, and then the results."""
    statements, (keep, *results) = functor.finish([call.keep, *results])
    call = call._replace(keep=keep, statements=statements)
    if not effect_kernels.is_better_pure(call, results):
        for value in effect_kernels.inlined([*statements, keep, *results])[1]:
            refuse_effects_in(value)
            loops = (x for x in walk([value]) if x.op is REDUCE and is_graph_end(x.args[0]))
            if call.frontier is not None and (loop := next(loops, None)):
                raise CompileError(
                    "A loop over edges would run on the whole graph, however small the frontier.",
                    "Visit the edges with `advance`, or leave out `frontier`.",
                    loop.line,
                )
    return [Tracer(call.node()), *(Tracer(rows.broadcast(x, x.shape, call.space)) for x in results)]


class OnGraph(Operator):
    """An advance, or a filter."""

    def _over_edges(self, keywords: dict[str, Any]) -> bool:
        return self.__name__ == "advance" or keywords.pop("over", "vertices") == "edges"

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.begin(run)
        (graph, function, *rest), keywords, trace = args, dict(keywords), run.trace
        is_advance, on_edges = self.__name__ == "advance", self._over_edges(keywords)
        scope = Scope(graph, graph.edges if on_edges else graph.vertices["dst"])
        frontier = None
        if keywords.pop("frontier", None) is not None:
            frontier = _frontier(graph, "src" if is_advance else "edges" if on_edges else "dst")
        handle = (Edge if on_edges else Vertex)(scope, scope.space)
        functor = Functor(scope, is_predicate=True)
        with trace.inside(scope):
            keep = run.truth(functor.run(function, [handle, *rest], keywords))
            node = constant(keep, BOOL) if isinstance(keep, bool) else keep.within(scope)
        ends = [graph.ends["src"], graph.ends["dst"]] if is_advance else []
        call = Application(self.__name__, scope.space, node, frontier, ends, ())
        return applied(call, functor, [])[0]

    def literally(
        self, args: Sequence[Any], keywords: dict[str, Any], call: compiled.Call | None
    ) -> Any:
        (graph, functor, *rest), keywords = args, dict(keywords)
        is_advance, on_edges = self.__name__ == "advance", self._over_edges(keywords)
        ids = np.arange(graph.num_edges if on_edges else graph.num_dst)
        if (frontier := keywords.pop("frontier", None)) is not None and is_advance:
            sources = frontiers.members(frontier, graph.num_src, "vertices")
            ids = np.concatenate([ids[:0], *map(graph._grouping("src").members, sources)])
        elif frontier is not None:
            ids = frontiers.members(frontier, len(ids), "edges" if on_edges else "vertices")
        handles = (
            [plain.Edge(graph, i) if on_edges else plain.Vertex(graph, i, "dst")]
            for i in ids.tolist()
        )
        answers = plain.results(functor, handles, rest, keywords, call)
        kept = ids[np.array(list(map(bool, answers)), bool)]
        return np.unique(graph.dst[kept]) if is_advance else kept


def _frontier(graph: TracedGraph, of: Any) -> Node:
    trace, plural = current(), "edges" if of == "edges" else "vertices"
    count = trace.sizes[graph.edges if of == "edges" else graph.vertices[of]]
    ids = trace.recorder.call(frontiers.members, "keywords['frontier']", count.source, repr(plural))
    space = trace.new_space("F", f"len({ids})", "frontier")
    return trace.add_input(Port("frontier", Type(space, (), INT64)), ids)


def require_functor(name: str, functor: Any) -> None:
    if not callable(functor):
        raise DataTypeError(f"`{name}` needs a function, but is given {described(functor)}.")


def _require_graph(name: str, graph: Any, functor: Any) -> None:
    if not isinstance(graph, Graph):
        raise DataTypeError(
            f"The first argument of `{name}` must be a `gdsl.Graph`, but it is {described(graph)}."
        )
    require_functor(name, functor)


@OnGraph
def advance(
    graph: Graph, functor: Callable[..., Any], /, *args: Any, frontier: Any = None, **keywords: Any
) -> Any:
    """Call `functor(e, *args)` on every edge that leaves `frontier`, or on all the edges.

    Returns the destinations for which it returned true, sorted and without repeats.
    """
    _require_graph("advance", graph, functor)


@OnGraph
def filter(
    graph: Graph,
    predicate: Callable[..., Any],
    /,
    *args: Any,
    frontier: Any = None,
    over: str = "vertices",
    **keywords: Any,
) -> Any:
    """The ids in `frontier`, or of all the vertices, for which `predicate(v, *args)` is true.

    With `over="edges"`, the frontier and the result are ids of edges. The result is sorted.
    """
    _require_graph("filter", graph, predicate)
    if not isinstance(over, str) or over not in ("vertices", "edges"):
        raise DataError(f"`over` is {over!r}. Use 'vertices' or 'edges'.")
