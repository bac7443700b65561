"""The trace cache: find a trace whose guards accept a call, or else trace the function."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, text
from gdsl.frontend.arrays.context import active_trace, assumed_float, setting
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.trace import FloatType, OtherFloatType, Trace
from gdsl.frontend.arrays.tracer import Tracer, described
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.interpreter.captures import Captures
from gdsl.frontend.language.handles import TracedGraph
from gdsl.frontend.program import trees
from gdsl.frontend.program.compiled import Call, Compiled, PassedOn
from gdsl.ir.core import at_line
from gdsl.native import progress
from gdsl.native.headroom import headroom
from gdsl.native.library import log_compile
from gdsl.passes import notes
from gdsl.runtime.devices import RunOptions, current_options

_MOST_FUNCTIONS = 512
_MOST_TRACES = 64  # of one function

_traces: dict[Hashable, list[Compiled]] = {}
_lock = threading.Lock()


def find(
    function: Any,
    key: Hashable,
    args: Sequence[Any],
    keywords: dict[str, Any],
    options: RunOptions | None = None,
    quiet: bool = False,
    inspect: Callable[[Trace, Call], None] | None = None,
) -> Call:
    """The trace of `function` that fits the arguments. A new one is first shown to `inspect`."""
    key = key, assumed_float.get()
    options = options or current_options((*args, *keywords.values()))
    known, reason = _traces.get(key, []), "it is the first call"
    for compiled in known:
        call = compiled.fit(options, function, args, keywords)
        if not isinstance(call, str):
            return call
        reason = f"`{call}` differs" if compiled is known[0] else reason
    log_compile(f"tracing {function.__name__}: {reason}")
    # In a context of its own, or a Ctrl-C at the wrong moment would leave the trace active.
    with progress.shown(f"tracing {function.__name__}"):
        trace, compiled = contextvars.copy_context().run(_traced, function, args, keywords, quiet)
    call = compiled.fit(options, function, args, keywords)
    if isinstance(call, str):
        raise CompileError(
            f"`{call}` changed while `{function.__name__}` was being compiled.",
            "Compute it outside the function, and pass it in.",
        )
    if inspect:
        inspect(trace, call)
    with _lock:
        _traces[key] = [compiled, *_traces.pop(key, [])][:_MOST_TRACES]
        if len(_traces) > _MOST_FUNCTIONS:
            del _traces[next(iter(_traces))]
    return call


@headroom()
def _traced(
    function: Any, args: Sequence[Any], keywords: dict[str, Any], quiet: bool
) -> tuple[Trace, Compiled]:
    float_type = FloatType(assumed_float.get())
    while True:
        trace = Trace(float_type, quiet, function=function, args=args, keywords=keywords)
        run, found = Interpreter(trace), dict[notes.Note, None]()
        try:
            with setting(active_trace, trace), notes.collecting(found), at_line(None):
                compiled = _finished(run, _call_on_stand_ins(run, function, args, keywords))
            compiled.notes = found
            return trace, compiled
        except OtherFloatType as other:
            float_type = other.args[0]
        except Exception as error:
            explained = run.explained(error)
            # The interpreter's own frames would bury the message.
            raise explained.with_traceback(None) from explained.__cause__
        finally:
            run.captures.restore()


def _call_on_stand_ins(
    run: Interpreter, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    recorder, captures = run.trace.recorder, run.captures
    recorder.require(
        f"len(args) == {len(args)} and list(keywords) == {list(keywords)}", "the arguments"
    )
    names = function.argument_names(args)
    given = [captures.admit_argument(f"args[{i}]", name) for i, name in enumerate(names)]
    named = {name: captures.admit_argument(f"keywords[{name!r}]", name) for name in keywords}
    result = run.call(captures.admit("function", function.__name__), given, named)
    captures.require_distinct()
    return _opened(captures, result)


def _opened(captures: Captures, result: Any) -> Any:
    """With the containers from outside replaced by their contents."""
    result = captures.contents(result)
    if isinstance(result, str):
        text.require_known(result)
    if isinstance(result, tuple | list | dict):
        return trees.like(result, [_opened(captures, part) for part in trees.parts(result)])
    return result


def _finished(run: Interpreter, result: Any) -> Compiled:
    def returned(value: Any) -> Any:
        origin = run.captures.origins.get(id(value))
        if isinstance(value, Tracer | State):
            return casts.returned(value).node
        if isinstance(value, Number | TracedGraph) or origin:
            return PassedOn(origin.source if origin else value.source)
        if value is None or isinstance(value, int | float | str | np.generic | np.ndarray):
            return value
        raise CompileError(
            f"A compiled function cannot return {described(value)}.",
            "Return arrays and numbers, or tuples, lists and dicts of them.",
        )

    trace, result = run.trace, trees.mapped(returned, result)
    trace.updates = {node: trace.state_values[state] for state, node in trace.states.items()}
    trace.trained = [node for state, node in trace.states.items() if state._is_trained]
    differs, dtype = trace.differentiates or trace.precision.literal_run_differs, trace.float
    compiled = Compiled(trace, result)
    compiled.float, compiled.has_literal_run = dtype, not differs
    compiled.empty_shapes = trace.empty_shapes
    return compiled
