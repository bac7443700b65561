"""`grad` and `value_and_grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gdsl.errors import CompileError, DataError, DataTypeError, ShapeError
from gdsl.frontend.api import tracing
from gdsl.frontend.api.functions import Function
from gdsl.frontend.arrays.arithmetic import as_float
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described, is_numeric
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.program import trees, versions
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.leaves import variable
from gdsl.ir.relations import DENSIFY
from gdsl.passes import pipeline
from gdsl.runtime.devices import ON_PYTHON


def differentiate(output: Any, variables: Sequence[Node]) -> list[Tracer]:
    trace = current()
    if not is_numeric(output) or as_tracer(output).ndim:
        got = f"a {type(output).__name__}"
        if is_numeric(output):
            got = f"shape {as_tracer(output).example_shape}"
        raise ShapeError(
            f"A gradient is taken of one number, but the function gives {got}.",
            "Reduce it, as with `.sum()`. To return more beside it, pass `has_aux=True`.",
        )
    scalar = as_float(output)
    node = scalar.within(trace.scope)
    trace.refuse_unusable([node])
    trace.differentiates = True
    if trace.scope:
        node = rows.broadcast(node, (), trace.scope.space)
    return [Tracer(grad, trace.scope) for grad in pipeline.gradients(node, variables)]


@takes_traced_values
def gradients_of(loss: Any, parameters: Sequence[State]) -> list[Tracer | None]:
    """For a loss that has already been traced. A parameter that is frozen or unused gets None."""
    trace = current()
    states = running().items(parameters)
    used = versions.reached([as_tracer(loss).node] if is_numeric(loss) else [])
    present, is_connected = {}, False
    for state in states:
        leaves = [version.leaf for version in trace.versions[state]]
        is_used = not used.isdisjoint(leaves)
        is_frozen = not trace.requires_grad(state)
        is_connected |= is_used or (is_frozen and trace.read(state).node in used)
        if is_used and not is_frozen:
            if leaves[-1] not in used:
                raise CompileError(
                    "This loss was computed before the parameters were last updated.",
                    "Compute it again after the update, or add the losses up and minimize once.",
                )
            present[state] = versions.candidates(trace.versions[state])
    leaves = [version.leaf for listed in present.values() for version in listed]
    grads = {leaf: grad.node for leaf, grad in zip(leaves, differentiate(loss, leaves))}
    if not is_connected:
        raise CompileError(
            "The loss does not depend on any of this optimiser's parameters.",
            "Make the optimiser from the parameters of the model that gives the loss. No gradient "
            "passes `stop_gradient`, `.detach()`, `.data`, or a value that is written to a state.",
        )
    found = {state: versions.of_present(listed, grads) for state, listed in present.items()}
    return [Tracer(found[state], trace.scope) if state in found else None for state in states]


class _Marked:
    """The variables of one gradient, and the arguments that hold them."""

    def __init__(self, run: Interpreter) -> None:
        self._run, self._trace = run, run.trace
        self.variables: list[Node] = []
        self._states: dict[State, tuple[Node, int]] = {}

    def mark(self, value: Any, name: str) -> tuple[Any, Any]:
        """The argument to pass, and a tree of positions in `variables` shaped like its gradient."""
        run = self._run
        if isinstance(value, State):
            return value, self._mark_state(value)
        if hasattr(value, "named_parameters"):
            named = run.plain(run.call_with(run.attribute(value, "named_parameters")))
            trained = {key: p for key, p in named.items() if self._trace.requires_grad(p)}
            return value, {key: self._mark_state(state) for key, state in trained.items()}
        if isinstance(value, list | tuple | dict):
            value = run.plain(value)
            parts = value.values() if isinstance(value, dict) else value
            pairs = [self.mark(part, name) for part in parts]
            return tuple(trees.like(value, [pair[i] for pair in pairs]) for i in (0, 1))
        if value is None:
            return None, None
        if not is_numeric(value) or as_tracer(value).node.op is DENSIFY:
            kind = "a sparse matrix" if is_numeric(value) else described(value)
            raise DataTypeError(
                f"`{name}` is {kind}, which has no gradient. Choose another with `argnums=`."
            )
        x, scope = as_float(value), self._trace.scope
        node = rows.broadcast(x.within(scope), x.example_shape, scope.space) if scope else x.node
        self.variables.append(variable(node))
        return Tracer(self.variables[-1], scope, name), len(self.variables) - 1

    def _mark_state(self, state: State) -> int:
        if self._trace.scope:
            raise CompileError(
                "Inside a decorated function, a gradient cannot be taken of a parameter.",
                "Pass its `.value`, which is an array, to get a gradient for each vertex or edge.",
            )
        if state not in self._states:
            before = self._trace.present(state)
            self.variables.append(variable(before))
            self._states[state] = before, len(self.variables) - 1
        return self._states[state][1]

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        values = self._trace.state_values
        values |= {state: self.variables[i] for state, (_, i) in self._states.items()}
        with self._trace.thawing(self._states):
            yield
        for state, (before, i) in self._states.items():
            if values[state] is self.variables[i]:
                values[state] = before


class Gradient(Function):
    def __init__(
        self,
        function: Callable[..., Any],
        argnums: Any = 0,
        has_aux: bool = False,
        with_value: bool = False,
    ) -> None:
        super().__init__(function)
        numbers = tuple(argnums) if isinstance(argnums, list | tuple) else (argnums,)
        if not all(hasattr(number, "__index__") for number in numbers):
            raise DataTypeError(
                f"`argnums` must be a position or a tuple of them, not {argnums!r}."
            )
        self.options = (
            tuple(map(int, numbers)),
            isinstance(argnums, list | tuple),
            bool(has_aux),
            with_value,
        )
        self.key = self.key, self.options

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        numbers, several, has_aux, with_value = run.for_native(run.attribute(self, "options"))
        if not all(-len(args) <= number < len(args) for number in numbers):
            raise DataError(
                f"`argnums` is {numbers}, but there are {len(args)} positional arguments."
            )
        marked, names, args = _Marked(run), self.argument_names(args), list(args)
        places = {}
        for number in numbers:
            holds_state = isinstance(args[number], State) or hasattr(
                args[number], "named_parameters"
            )
            if holds_state and sum(arg is args[number] for arg in (*args, *keywords.values())) > 1:
                raise DataError(
                    f"`{names[number]}` is passed twice, so its gradient would count both uses. "
                    "Pass a `copy.deepcopy` of it as the other argument."
                )
        for number in dict.fromkeys(number % len(args) for number in numbers):
            args[number], places[number] = marked.mark(args[number], names[number])
        with marked.in_force():
            result = run.call(run.attribute(self, "function"), args, keywords)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise CompileError(
                "With `has_aux=True` the function must return a pair.", "Return `loss, aux`."
            )
        found = differentiate(result[0] if has_aux else result, marked.variables)
        grads = [
            trees.mapped(lambda i: i if i is None else found[i], places[n % len(args)])
            for n in numbers
        ]
        gradient = tuple(grads) if several else grads[0]
        if with_value:
            return result, gradient
        return (gradient, result[1]) if has_aux else gradient

    def on_python(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return tracing.find(self, self.key, args, keywords, ON_PYTHON).run()

    inside_literal_run = on_python


@takes_traced_values
def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Any:
    """The gradient of a function that gives one number, or `(number, aux)` with `has_aux`.

    For a module, it is a dict by name of the parameters that are not frozen. Gradients nest.
    """
    return Gradient(f, argnums, has_aux)


@takes_traced_values
def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Any:
    """As `grad`, but the function gives `(value, gradient)`."""
    return Gradient(f, argnums, has_aux, with_value=True)
