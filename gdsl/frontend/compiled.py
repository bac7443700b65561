"""A finished trace, and the cache that finds the one that fits a call."""

from __future__ import annotations

import contextvars
import copy
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend import casts, fit_checks, text, trees
from gdsl.frontend.context import active_trace, assumed_float, setting
from gdsl.frontend.handles import TracedGraph
from gdsl.frontend.interpreter import Interpreter
from gdsl.frontend.numbers import Number
from gdsl.frontend.outside import Outside
from gdsl.frontend.pullback import Gradients, Pullback
from gdsl.frontend.recorder import Recorder
from gdsl.frontend.state import State, randomness
from gdsl.frontend.trace import NO_FAULT, Check, FloatType, OtherFloatType, Trace
from gdsl.frontend.tracer import Tracer, described
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Node, at_line
from gdsl.ir.leaves import Port
from gdsl.native.library import log_compile
from gdsl.passes import notes
from gdsl.runtime import foreign, program
from gdsl.runtime.binding import Binding, Formulas, Memo

_MOST_FUNCTIONS = 512
_MOST_TRACES = 64  # of one function
_RECURSION_LIMIT = 4000  # a call that is interpreted takes some twenty of Python's own


class _Slot:
    """Stands for a returned value: one of the program's outputs, or one that is passed on."""

    def __init__(self, computed: bool, position: int) -> None:
        self.computed, self.position = computed, position


class Call(NamedTuple):
    """A trace that fits the arguments of one call."""

    compiled: Compiled
    binding: Binding
    passed_on: tuple[Any, ...]
    effects: Callable[[], None] | None
    tensors: tuple[Any, ...]  # one for each of `compiled.tensor_ports`


class Compiled:
    def __init__(self, trace: Trace, result: Any) -> None:
        self.results: list[Node] = []
        self._passed_on: list[str] = []
        self.template = trees.mapped(lambda value: self._slot(trace, value), result)
        self.differentiates, self.empty_shapes = trace.differentiates, trace.empty_shapes
        self.notes: dict[notes.Note, None] = {}
        self.literal_run_differs = trace.precision.literal_run_differs
        self.keys, self.float = trace.keys, trace.float
        self.tensor_ports = list(trace.tensors)
        # Taken now, since a hand-written gradient is traced like any other code.
        self.gradients = Gradients.of_trace(trace, self.results)

        # Checks on integer arguments run before any kernel. The others are further outputs, and
        # hold back the new state when they fail.
        early = [c for c in trace.checks.values() if Formulas([c.fault]).integers_only]
        early = [check for check in early if not fit_checks.runs_in_kernels(check)]
        self._early = [(c, f := Formulas([c.fault]), Memo[list[np.ndarray]](f)) for c in early]
        self._late = [check for check in trace.checks.values() if check not in early]
        written = {
            trace.states[s]: new
            for s, new in trace.state_values.items()
            if new is not trace.states[s]
        }
        if self._late:
            written = {
                old: ew.where(trace.faultless(self._late), new, old) for old, new in written.items()
            }
        self._states = [old.attrs["port"] for old in written]
        self.outputs = [*self.results, *(check.fault for check in self._late), *written.values()]
        roots = [*self.outputs, *(check.fault for check in early)]
        trace.refuse_unusable(roots)

        roots += self.gradients.nodes.values()
        self._ports = [
            p for p in dict.fromkeys([*Formulas(roots).ports, *self._states]) if p in trace.sources
        ]
        self._ports += [
            p.opposite for p in self._ports if p.opposite and p.opposite not in self._ports
        ]
        self._indices = [port for port in self._ports if port in trace.groupings]
        self._spaces = [space for space in trace.sizes if space.root is space]
        if len(trace.states) > 1:
            arrays = ", ".join(
                f"id({trace.sources[node.attrs['port']]})" for node in trace.states.values()
            )
            trace.recorder.require(
                f"len({{{arrays}}}) == {len(trace.states)}", "which parameters are shared"
            )
        columns = (
            [trace.sources[port] for port in self._ports],
            [trace.sizes[space].source for space in self._spaces],
            [trace.groupings[port] for port in self._indices],
            self._passed_on,
            [source for source, _ in trace.tensors.values()],
        )
        self._bind = trace.recorder.finish(
            ", ".join(f"({''.join(f'{x}, ' for x in column)})" for column in columns)
        )
        self._programs: dict[Hashable, Any] = {}

    def _slot(self, trace: Trace, value: Any) -> Any:
        origin = trace.interpreter.outside.origins.get(id(value))
        if isinstance(value, Tracer | State):
            self.results.append(casts.returned(value).node)
            return _Slot(True, len(self.results) - 1)
        if isinstance(value, Number | TracedGraph) or origin:
            self._passed_on.append(origin.source if origin else value.source)
            return _Slot(False, len(self._passed_on) - 1)
        if value is None or isinstance(value, int | float | str | np.generic | np.ndarray):
            return value
        raise CompileError(
            f"A compiled function cannot return {described(value)}.",
            "Return arrays and numbers, or tuples, lists and dicts of them.",
        )

    def fit(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Call | str:
        """The call, or the name of what does not fit."""
        bound = self._bind(function, args, keywords)
        if isinstance(bound, str):
            return bound
        arrays, sizes, groupings, passed_on, tensors, effects = bound
        binding = Binding(
            dict(zip(self._ports, arrays)),
            dict(zip(self._spaces, sizes)),
            dict(zip(self._indices, groupings)),
        )
        return Call(self, binding, passed_on, effects, tensors)

    def program(self, device: str) -> Any:
        if device not in self._programs:
            with notes.collecting(self.notes), at_line(None):
                self._programs[device] = program.build(self.outputs, self._states, device)
        return self._programs[device]

    def pullback(self, wanted: tuple[Port, ...], device: str) -> Pullback:
        """The program in two parts, for the gradients of the `wanted` tensors."""
        if (wanted, device) not in self._programs:
            with at_line(None):
                pullback = Pullback(self.outputs, self._states, self.gradients, wanted, device)
            self._programs[wanted, device] = pullback
        return self._programs[wanted, device]

    def check_arguments(self, binding: Binding) -> None:
        for check, formulas, memo in self._early:
            _raise_fault(check, memo.get(binding, formulas)[0], binding)

    def check_numbers(self, binding: Binding) -> None:
        """For the literal run, which has no kernels to check that numbers fit their types."""
        for check in filter(fit_checks.runs_in_kernels, self._late):
            self.draw_keys(binding, advance=False)
            _raise_fault(check, Formulas([check.fault])(binding)[0], binding)

    def draw_keys(self, binding: Binding, advance: bool = True) -> None:
        if self.keys:
            keys = randomness.take(len(self.keys))
            binding.arrays.update({port: np.array(key) for port, key in zip(self.keys, keys)})
            if not advance:
                randomness.give_back(len(keys))

    def run(self, call: Call, device: str) -> Any:
        if call.tensors:
            return foreign.tensors.run(call, device)
        self.draw_keys(call.binding)
        try:
            values = self.execute(call, self.program(device))
        except BaseException:
            randomness.give_back(len(self.keys))
            raise
        return self.filled([x if x.ndim else x[()] for x in values], call.passed_on)

    def execute(self, call: Call, program: Any) -> list[Any]:
        """Run a program that begins with `outputs`, along with the call's checks and effects."""
        binding = call.binding
        self.check_arguments(binding)
        values = program.run(binding)
        for check, fault in zip(self._late, values[len(self.results) :]):
            _raise_fault(check, fault, binding)
        if call.effects:
            call.effects()
        return values

    def filled(self, values: Sequence[Any], passed_on: Sequence[Any]) -> Any:
        if type(self.template) is _Slot and self.template.computed:
            return values[self.template.position]

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Slot):
                return (values if leaf.computed else passed_on)[leaf.position]
            return copy.copy(leaf)

        return trees.mapped(fill, self.template)


def _raise_fault(check: Check, fault: np.ndarray, binding: Binding) -> None:
    if fault != NO_FAULT:
        raise check.error(int(fault), binding.sizes)


_traces: dict[Hashable, list[Compiled]] = {}
_lock = threading.Lock()


def find(
    function: Any,
    key: Hashable,
    args: Sequence[Any],
    keywords: dict[str, Any],
    quiet: bool = False,
    inspect: Callable[[Trace, Call], None] | None = None,
) -> Call:
    """The trace of `function` that fits the arguments. A new one is first shown to `inspect`."""
    key = key, assumed_float.get()
    known, reason = _traces.get(key, []), "it is the first call"
    for compiled in known:
        call = compiled.fit(function, args, keywords)
        if not isinstance(call, str):
            return call
        reason = f"`{call}` differs" if compiled is known[0] else reason
    log_compile(f"tracing {function.__name__}: {reason}")
    # In a context of its own, or a Ctrl-C at the wrong moment would leave the trace active.
    trace, compiled = contextvars.copy_context().run(_traced, function, args, keywords, quiet)
    call = compiled.fit(function, args, keywords)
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


def _traced(
    function: Any, args: Sequence[Any], keywords: dict[str, Any], quiet: bool
) -> tuple[Trace, Compiled]:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    float_type = FloatType(assumed_float.get())
    while True:
        trace = Trace(Recorder(function=function, args=args, keywords=keywords), float_type, quiet)
        run, found = Interpreter(trace), dict[notes.Note, None]()
        try:
            with setting(active_trace, trace), notes.collecting(found), at_line(None):
                compiled = Compiled(trace, _call_on_stand_ins(run, function, args, keywords))
            compiled.notes = found
            return trace, compiled
        except OtherFloatType as other:
            float_type = other.args[0]
        except Exception as error:
            explained = run.explained(error)
            # The interpreter's own frames would bury the message.
            raise explained.with_traceback(None) from explained.__cause__
        finally:
            run.outside.restore()


def _call_on_stand_ins(
    run: Interpreter, function: Any, args: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    recorder, outside = run.trace.recorder, run.outside
    recorder.require(
        f"len(args) == {len(args)} and list(keywords) == {list(keywords)}", "the arguments"
    )
    names = function.argument_names(args)
    given = [outside.admit_argument(f"args[{i}]", name) for i, name in enumerate(names)]
    named = {name: outside.admit_argument(f"keywords[{name!r}]", name) for name in keywords}
    result = run.call(outside.admit("function", function.__name__), given, named)
    outside.require_distinct()
    return _opened(outside, result)


def _opened(outside: Outside, result: Any) -> Any:
    """With the containers from outside replaced by their contents."""
    result = outside.contents(result)
    if isinstance(result, str):
        text.require_known(result)
    if isinstance(result, tuple | list | dict):
        return trees.like(result, [_opened(outside, part) for part in trees.parts(result)])
    return result
