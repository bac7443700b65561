"""Functors that accumulate into a new array, as ordinary reductions inside any trace."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataTypeError, ShapeError
from gdsl.frontend.api.functions import Function
from gdsl.frontend.api.layers import literal_argument, with_zero_winning
from gdsl.frontend.api.primitives import floats
from gdsl.frontend.arrays.arithmetic import as_float
from gdsl.frontend.arrays.context import assumed_float, current
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.state import State, values_of
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.language.handles import Edge, TracedGraph
from gdsl.frontend.program import compiled
from gdsl.frontier import literal as plain
from gdsl.frontier.functor_body import EffectError, Functor
from gdsl.ir import rows
from gdsl.ir.core import Node, Type, substitute
from gdsl.ir.leaves import OWN_GRADIENT, placeholder, variable
from gdsl.ir.relations import view
from gdsl.passes import pipeline
from gdsl.passes.effect_kernels import as_reductions, first_obstacle


class _Accumulate(Function):
    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        graph, forward, backward, shape, x, *more = map(run.captures.adopt, args)
        if not isinstance(graph, TracedGraph) or run.trace.scope:
            raise DataTypeError(
                "A `FunctorLayer` is called on a whole `gdsl.Graph`, outside any decorated "
                f"function, but here it is given {described(graph)}."
            )
        x = as_float(x)
        if not x.ndim:
            raise ShapeError("`x` is one number, but a `FunctorLayer` needs an array.")
        row = x.example_shape[1:] if shape is None else tuple(run.for_native(shape))
        kind = Type(graph.vertices["dst"].root, row, x.dtype)
        if backward is None:
            return Tracer(_accumulated(graph, forward, x, kind, "out", more))

        places = [i for i, a in enumerate(more) if isinstance(a, Tracer | State)]
        places = [i for i in places if more[i].dtype.kind == "f"]
        variables = [variable(as_tracer(a).node) for a in (x, *(more[i] for i in places))]

        def others(nodes: Sequence[Node]) -> list[Any]:
            marked = {i: Tracer(node, argument=node.name) for i, node in zip(places, nodes)}
            return [marked.get(i, value) for i, value in enumerate(more)]

        def gradients(grad: Node, of: Node, *nodes: Node) -> list[Node | None]:
            given, like = placeholder(grad.type, "grad"), Tracer(of).as_rows().type
            incoming = Tracer(given, argument="grad")
            found = _accumulated(graph, backward, incoming, like, "dx", others(nodes))
            # Factors move to the vertices first, as they do before a gradient is derived.
            (found,) = pipeline.run_pass([found], *pipeline.BEFORE_GRADIENTS.values())
            (found,) = substitute([with_zero_winning(found, given)], {given: grad})
            return [view(found, of.space, of.shape), *[None] * len(nodes)]

        first = Tracer(variables[0], argument="x")
        result = _accumulated(graph, forward, first, kind, "out", others(variables[1:]))
        # Only the trace holds the rule, or the program would keep this call's arrays alive.
        run.trace.rules.append(gradients)
        rule: Any = weakref.ref(gradients)
        return Tracer(OWN_GRADIENT(result, *variables, rule=lambda *nodes: rule()(*nodes)))

    def literally(
        self, args: Sequence[Any], keywords: dict[str, Any], call: compiled.Call | None
    ) -> Any:
        graph, forward, _, shape, x, *more = args
        x, *more = (literal_argument(values_of(a), assumed_float.get()) for a in (floats(x), *more))
        out = np.zeros((graph.num_dst, *(x.shape[1:] if shape is None else shape)), x.dtype)
        edges = ([plain.Edge(graph, i)] for i in range(graph.num_edges))
        plain.results(forward, edges, [x, out, *more], {}, call)
        return out


def _accumulated(
    graph: TracedGraph, function: Any, first: Tracer, kind: Type, name: str, more: Sequence[Any]
) -> Node:
    trace, zeros, scope = current(), placeholder(kind, name), Scope(graph, graph.edges)
    output = Tracer(zeros, argument=name)
    functor = Functor(scope, is_predicate=False, output=output)
    with trace.inside(scope):
        functor.run(function, [Edge(scope, scope.space), first, output, *more], {})
    statements, _ = functor.finish([])
    if not statements:
        raise EffectError(
            f"The functor never changes `{name}`, so the result would be all zeros.",
            f"Accumulate into its third argument, as in `atomic_add({name}, e.dst, message)`.",
        )
    if obstacle := first_obstacle(statements):
        raise EffectError(
            f"What `{name}` holds here depends on the order of the edges.",
            "A layer's functor accumulates in one way, such as `atomic_add`, and neither reads "
            f"`{name}` nor uses the old value.",
            obstacle.line,
        )
    return substitute([as_reductions(statements)[zeros]], {zeros: rows.filled(0, kind)})[0]


@_Accumulate
def accumulate(graph: Any, forward: Any, backward: Any, shape: Any, x: Any, *more: Any) -> Any:
    """What `forward(e, x, out, *more)` leaves in `out`, which starts as zeros."""
