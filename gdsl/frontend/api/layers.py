"""`@vertex` and `@edge`: functions of one vertex or one edge, called on a whole graph."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataTypeError, ShapeError
from gdsl.frontend.api.functions import Function
from gdsl.frontend.arrays import casts
from gdsl.frontend.arrays.context import assumed_float, current
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.language.definitions import definition_of, remember_file
from gdsl.frontend.language.handles import Edge, Handle, TracedGraph, TypedGraphs, Vertex
from gdsl.frontend.program import compiled, inputs, trees
from gdsl.graph.graph import End, Graph
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, at_line, walk
from gdsl.ir.leaves import OWN_GRADIENT, variable
from gdsl.ir.relations import TOTAL, view


class Layer(Function):
    kind: str  # "vertex" or "edge"

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.rules: dict[str, Callable[..., Any]] = {}

    def backward(self, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Decorate a function of `(handle, grad, *args)` that gives the gradient for `name`.

        Its handle ranges over what indexes that argument. For an argument that is used whole, it
        ranges over this function's own handle, and the results are summed.
        """
        names = list(inspect.signature(self.function).parameters)[1:]
        if name not in names:
            raise CompileError(
                f"`{self.__name__}` has no argument {name!r} to write a gradient for.",
                f"Name one of {names}, as in `@{self.__name__}.backward('x')`.",
            )

        def register(rule: Callable[..., Any]) -> Callable[..., Any]:
            remember_file(rule)
            self.rules[name] = rule
            return rule

        return register

    def argument_names(self, args: Sequence[Any]) -> list[str]:
        names = super().argument_names(args)
        return [
            "graph" if isinstance(arg, Graph) else "graphs" if _are_graphs(arg) else name
            for name, arg in zip(names, args)
        ]

    def _place_of_graph(self, args: Sequence[Any], kinds: Any) -> int:
        """0, or 1 for a method."""
        for place, arg in enumerate(args[:2]):
            if isinstance(arg, kinds) or (self.kind == "vertex" and _are_graphs(arg)):
                return place
        classes = type(args[0]).__mro__ if args else ()
        is_method = any(self is member for kind in classes for member in vars(kind).values())
        given = args[is_method:]
        advice = (
            "Pass the graph first, and the arrays after it."
            if any(isinstance(arg, kinds) for arg in given)
            else "Make one with `gdsl.Graph(src, dst)`, or from PyG's `edge_index` with "
            "`gdsl.Graph.from_edge_index(edge_index, num_nodes)`, and pass it first."
        )
        raise DataTypeError(
            f"The first argument of `{self.__name__}` must be a `gdsl.Graph`, but it is "
            f"{described(given[0]) if given else 'missing'}. {advice}"
        )

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        args = list(map(run.captures.adopt, args))
        place = self._place_of_graph(args, Handle | TracedGraph)
        function, rules = (run.attribute(self, name) for name in ("function", "rules"))
        rules, first = run.plain(rules), args[place]
        if isinstance(first, Handle) and not rules:
            return run.call(function, args, keywords)
        graph = first.graph if isinstance(first, Handle) else first
        if isinstance(first, dict):
            graph = TypedGraphs({key: run.captures.adopt(x) for key, x in run.plain(first).items()})
        is_typed = isinstance(graph, TypedGraphs)
        if is_typed and rules:
            raise CompileError(
                f"`{self.__name__}` has a hand-written gradient, so it runs on one graph.",
                "Call it for each relation, or let its gradient be derived.",
            )
        draws = len(run.trace.keys)
        call = GraphCall(run, graph, args[:place], args[place + 1 :], keywords)
        if rules:
            result = call.with_own_gradients(self, function, rules)
        else:
            result = call.apply(function, self.kind)
        if isinstance(result, Tracer) and result.node.args:
            result.node.name = result.node.name or self.__name__
        if isinstance(first, Handle):
            return result[first]
        # The literal run has dropout masks of its own, and takes floats of only one type.
        if len(run.trace.keys) == draws and not call.has_wide_arguments() and not is_typed:
            run.trace.layer_calls.append((self, call))
        return result

    def inside_literal_run(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        first = next(
            (x for x in args[:2] if isinstance(x, literal.Vertex | literal.Edge | Graph | dict)),
            None,
        )
        if isinstance(first, Graph) or _are_graphs(first):
            return self.on_python(args, keywords)
        return super().inside_literal_run(args, keywords)

    def literally(
        self, args: Sequence[Any], keywords: dict[str, Any], call: compiled.Call | None
    ) -> Any:
        place, like, dtype = self._place_of_graph(args, Graph), None, assumed_float.get()
        if call:
            nodes = call.compiled.results
            like = call.compiled.filled([np.zeros(node.shape, node.dtype) for node in nodes], ())
        before = args[:place]
        after = [literal_argument(arg, dtype) for arg in args[place + 1 :]]
        named = {name: literal_argument(value, dtype) for name, value in keywords.items()}
        function: list[Any] = []

        def at(handle: Any) -> Any:
            function[:] = function or [literal.substituted(self.function)]
            return function[0](*before, handle, *after, **named)

        shapes = call.compiled.empty_shapes if call else {}
        return literal.stacked(literal.results_for_each(at, args[place], self.kind, shapes), like)


class VertexLayer(Layer):
    kind = "vertex"


class EdgeLayer(Layer):
    kind = "edge"


def vertex(function: Callable[..., Any]) -> Any:
    """Make `f(v, ...)` a layer `f(graph, ...)` that gives one row for each vertex."""
    return VertexLayer(function)


def edge(function: Callable[..., Any]) -> Any:
    """Make `f(e, ...)` a layer `f(graph, ...)` that gives one row for each edge, in their order."""
    return EdgeLayer(function)


def _are_graphs(value: Any) -> bool:
    graphs = value.values() if isinstance(value, dict) else ()
    return bool(graphs) and all(isinstance(graph, Graph | TracedGraph) for graph in graphs)


def literal_argument(value: Any, dtype: np.dtype) -> Any:
    if inputs.is_sparse(value):
        value = value.toarray()
    elif inputs.is_list_of_numbers(value):
        value = np.asarray(value)
        value = value.astype(dtype) if value.dtype.kind == "f" else value
    if not isinstance(value, np.ndarray):
        return literal.substituted(value)
    array = np.asarray(value, dtype=np.int64 if value.dtype.kind in "iu" else None).view()
    array.flags.writeable = False
    return array


class GraphCall:
    """A call of a layer on a whole graph, inside a trace."""

    def __init__(
        self,
        run: Interpreter,
        graph: Any,
        before: Sequence[Any],
        args: Sequence[Any],
        keywords: dict[str, Any],
    ) -> None:
        self.run, self.graph = run, graph
        self.before, self.args, self.keywords = before, args, keywords
        for value in trees.leaves([args, keywords]):
            if isinstance(value, Handle) or (
                isinstance(value, Tracer) and value.scope and value.node.space
            ):
                raise CompileError(
                    "A function that runs on the whole graph, as one with a hand-written gradient "
                    "does, is given a value of one vertex or edge.",
                    "Pass whole arrays, and index them inside it.",
                )

    def has_wide_arguments(self, *more: Any) -> bool:
        return any(map(casts.is_wide, trees.leaves([more, self.args, self.keywords])))

    def apply(self, function: Any, kind: str, first: Sequence[Any] = (), side: End = "dst") -> Any:
        graph, trace = self.graph, self.run.trace
        scope = Scope(graph, graph.edges if kind == "edge" else graph.vertices[side])
        handle = (
            Edge(scope, scope.space) if kind == "edge" else Vertex(scope, scope.space, None, side)
        )
        with trace.inside(scope):
            result = self.run.call(
                function, [*self.before, handle, *first, *self.args], self.keywords
            )
            try:
                return _whole_results(result, scope, self.has_wide_arguments(*first))
            except CompileError as error:
                error.at = error.at or _last_line(function)
                raise

    def with_own_gradients(self, layer: Layer, function: Any, rules: dict[str, Any]) -> Tracer:
        bound = inspect.signature(function).bind(*self.before, None, *self.args, **self.keywords)
        arrays = {
            name: as_tracer(value)
            for name, value in bound.arguments.items()
            if isinstance(value, Tracer | State) and value.dtype.kind == "f"
        }

        for name in rules.keys() - arrays.keys():
            value = bound.arguments.get(name, bound.signature.parameters[name].default)
            if not (value is None or is_number(value) or isinstance(value, Tracer | np.ndarray)):
                raise CompileError(
                    f"`{name}` has a hand-written gradient, so it must be given as one array.",
                    "Pass each array as an argument of its own.",
                )

        def call_on(nodes: Sequence[Node]) -> GraphCall:
            bound.arguments.update(
                {name: Tracer(node, argument=name) for name, node in zip(arrays, nodes)}
            )
            return GraphCall(
                self.run, self.graph, self.before, bound.args[len(self.before) + 1 :], bound.kwargs
            )

        variables = [variable(array.node) for array in arrays.values()]
        result = call_on(variables).apply(function, layer.kind)
        if not isinstance(result, Tracer):
            raise CompileError(
                f"`{layer.__name__}` has a hand-written gradient, so it must return one array.",
                "Concatenate its results.",
                _last_line(function),
            )
        handles = [self.run.trace.indexed_by.get(node) for node in variables]

        def gradients(grad: Node, *nodes: Node) -> list[Node | None]:
            call = call_on(nodes)
            return [
                call.own_gradient(rules[name], grad, node, handle, layer.kind)
                if name in rules
                else None
                for name, node, handle in zip(arrays, nodes, handles)
            ]

        # Only the trace holds the rule, or the program would keep this call's arrays alive.
        self.run.trace.rules.append(gradients)
        rule: Any = weakref.ref(gradients)
        return Tracer(OWN_GRADIENT(result.node, *variables, rule=lambda *nodes: rule()(*nodes)))

    def own_gradient(
        self, rule: Any, grad: Node, of: Node, handle: Handle | None, kind: str
    ) -> Node:
        if handle is not None:
            kind = "edge" if isinstance(handle, Edge) else "vertex"
        side = handle.side if isinstance(handle, Vertex) else "dst"
        result = self.apply(rule, kind, [Tracer(grad, argument="grad")], side)
        target = Tracer(of)
        wanted = target.example_shape[handle is not None :]
        if not isinstance(result, Tracer) or result.node.shape not in (wanted, ()):
            got = result.node.shape if isinstance(result, Tracer) else "several arrays"
            raise ShapeError(
                f"The hand-written gradient for {target.name} gives {got}, "
                f"but needs shape {wanted}.",
                "Return the gradient of what the handle indexes, or of the whole argument.",
                _last_line(rule),
            )
        node = rows.broadcast(ew.cast(with_zero_winning(result.node, grad), of.dtype), wanted)
        if handle is None:
            node = TOTAL(node, reducer=reducers.SUM)
        if of.space and node.space is None:
            current().pin(of.space)
        return view(node, of.space, of.shape)


def with_zero_winning(result: Node, grad: Node) -> Node:
    """As in a derived gradient, a row that is not used must add nothing, not even NaN."""
    new = {grad: grad}
    for node in walk([result], stop=lambda x: x is grad):
        if node not in new and any(arg in new for arg in node.args):
            args = [new.get(arg, arg) for arg in node.args]
            with at_line(node.line):
                if node.op is ew.divide and node.args[1] not in new:
                    new[node] = ew.mul_no_nan(args[0], ew.divide(1, args[1]))
                else:
                    scales = node.op is ew.multiply and node.is_float
                    new[node] = ew.mul_no_nan(*args) if scales else node.with_args(*args)
    return new.get(result, result)


def _last_line(function: Any) -> Any:
    if definition := definition_of(function) if inspect.isfunction(function) else None:
        return definition.file.line(definition.node.end_lineno or 1, function.__name__)
    return None


def _whole_results(result: Any, scope: Scope, is_wide: bool) -> Any:
    """What all the rows give together."""
    result = running().captures.contents(result)
    if isinstance(result, tuple | dict):
        parts = (
            _whole_results(part, scope, is_wide)
            for part in (result.values() if isinstance(result, dict) else result)
        )
        if isinstance(result, dict):
            return dict(zip(result, parts))
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    if result is None:
        raise CompileError("The function returns nothing.", "Return an array or a number.")
    node = as_tracer(result).within(scope)
    if node.dtype.kind != "i" or not _is_position(node):
        node = casts.row_result(Tracer(node, scope), is_wide)
    node = rows.broadcast(node, node.shape, scope.space)
    return Tracer(node)


def _is_position(node: Node) -> bool:
    """Whether an integer comes from an `argmax`, and so is no feature."""
    integers = walk([node], stop=lambda x: x.dtype.kind != "i")
    return any(
        x.op is rows.MIN and x.args[0].op is ew.where and x.dtype.itemsize == 4 for x in integers
    )
