"""`for_each`: a functor on the elements or the rows of arrays, with no graph."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.trace import GIVEN
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.program import compiled, inputs, trees
from gdsl.frontier import literal as plain
from gdsl.frontier.functor_body import Functor
from gdsl.frontier.operators import Operator, applied, parameters, require_functor
from gdsl.ir.core import BOOL
from gdsl.ir.effects import Application
from gdsl.ir.leaves import ROW_ID, constant
from gdsl.runtime.foreign import ForeignArray


class ForEach(Operator):
    place_of_functor = 0

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        _, results = super().__call__(*args, **keywords)
        if results is None or self.takes_handle(args, keywords):
            return results
        shape = next(np.shape(x) for x in args[1:] if np.ndim(x))
        return trees.mapped(lambda x: x.reshape(*shape, *x.shape[1:]), results)

    def takes_handle(self, args: Sequence[Any], keywords: Iterable[str] = ()) -> bool:
        return _takes_index(args[0], len(args) - 1, keywords)

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.begin(run)
        (function, *rest), trace, recorder = args, run.trace, run.trace.recorder
        arrays = [x for x in rest if isinstance(x, Tracer) and x.rows]
        if not arrays:
            raise DataTypeError("`for_each` needs an array to run over.")
        by_index = recorder.call(_takes_index, "args[0]", str(len(rest)), "keywords")
        by_index = recorder.pin(by_index, "the functor's parameters")
        if not by_index:
            rest = [_flat(x, arrays[0]) if any(x is a for a in arrays) else x for x in rest]
            arrays = [x for x in rest if isinstance(x, Tracer) and x.rows]
        space: Any = arrays[0].rows
        scope = Scope(None, space)  # type: ignore[arg-type]
        functor, index = Functor(scope, is_predicate=False), Tracer(ROW_ID(space=space), scope)
        with trace.inside(scope):
            if by_index:
                result = functor.run(function, [index, *rest], keywords)
            else:
                result = functor.run(_of_elements, [function, index, rest, arrays], keywords)
            result = run.captures.contents(result)
            leaves = [] if result is None else trees.leaves(result)
            nodes = [as_tracer(x).within(scope) for x in leaves]
        call = Application("for_each", space, constant(False, BOOL), None, (), ())
        ids, *results = applied(call, functor, nodes)
        left = iter(results)
        return ids, None if result is None else trees.mapped(lambda _: next(left), result)

    def literally(
        self, args: Sequence[Any], keywords: dict[str, Any], call: compiled.Call | None
    ) -> Any:
        functor, *rest = args
        count = next(np.shape(x) for x in rest if np.ndim(x))
        if self.takes_handle(args, keywords):
            found = plain.results(functor, ([i] for i in range(count[0])), rest, keywords, call)
        else:
            flat = [np.ravel(plain.argument(x)) if np.ndim(x) else None for x in rest]
            elements = (
                [x if a is None else a[i] for x, a in zip(rest, flat)]
                for i in range(int(np.prod(count)))
            )
            found = plain.results(functor, elements, (), keywords, call)
        like = None
        if call:
            zeros = [np.zeros(node.shape, node.dtype) for node in call.compiled.results]
            like = call.compiled.filled(zeros, ())[1]
        is_silent = like is None if call else all(x is None for x in found)
        return None, None if is_silent else literal.stacked(found, like)


def _takes_index(functor: Any, count: int, keywords: Iterable[str]) -> bool:
    """Whether it needs one argument more than the `count` that were given."""
    if type(functor) is types.FunctionType and not hasattr(functor, "__wrapped__"):  # quicker
        code = functor.__code__
        needed = code.co_varnames[: code.co_argcount - len(functor.__defaults__ or ())]
    else:
        needed = tuple(p.name for p in parameters(functor) if p.default is p.empty)
    return len(set(needed).difference(keywords)) == count + 1


@takes_traced_values
def _of_elements(function: Any, index: Tracer, args: Any, arrays: Any, /, **keywords: Any) -> Any:
    elements = [x[index] if any(x is array for array in arrays) else x for x in args]
    return running().call(function, elements, keywords)


def _flat(array: Tracer, first: Tracer) -> Tracer:
    trace, name = current(), array.node.name
    names = repr(name), repr(first.node.name)
    source = trace.recorder.call(_flattened, array.source, first.source, *names)
    if array.ndim == 1:
        return array
    return running().captures.admit(source, name, GIVEN)


def _flattened(array: Any, first: Any, name: str, first_name: str) -> Any:
    if array.shape != first.shape:
        raise DataError(f"`{name}` has shape {array.shape}, but `{first_name}` has {first.shape}.")
    if isinstance(array, ForeignArray):
        return ForeignArray(array.array.reshape(-1), name)
    return np.asarray(array.toarray() if inputs.is_sparse(array) else array).reshape(-1)


@ForEach
def for_each(functor: Callable[..., Any], /, *arrays: Any, **keywords: Any) -> Any:
    """Map `functor` over the elements of arrays of one shape, and return what it returns.

    A functor with one parameter more is called as `functor(i, *arrays)`, for each row `i` of the
    first array, and may store to `array[i]`.
    """
    require_functor("for_each", functor)
    if not any(map(np.ndim, arrays)):
        raise DataTypeError("`for_each` needs an array to run over.")
