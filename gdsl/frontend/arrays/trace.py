"""A trace in progress: its float dtype, its mutable state, and the open loops and branches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError, DataTypeError, ShapeError, SourceLine
from gdsl.frontend.arrays import casts
from gdsl.frontend.arrays.effects import Effects
from gdsl.frontend.arrays.host import Host
from gdsl.frontend.arrays.numbers import Number
from gdsl.frontend.arrays.precision import Precision
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.recorder import Source
from gdsl.frontend.program.versions import Version, new_leaf, stopped
from gdsl.ir import elementwise as ew
from gdsl.ir.core import FLOAT32, FLOAT64, Node, Space, Type, walk
from gdsl.ir.leaves import VARIABLE, Port
from gdsl.runtime.binding import Binding, Formulas

# How firmly an array decides the call's float type.
ASSUMED, CAPTURED, GIVEN = range(3)


class FloatType(NamedTuple):
    dtype: np.dtype = FLOAT32
    firmness: int = ASSUMED
    decided_by: str = ""


class OtherFloatType(BaseException):
    """The trace must start again, with the float type that it has just found."""


class Trace(ProgramBuilder):
    def __init__(self, float_type: FloatType, quiet: bool = False, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.host, self.quiet = Host(), quiet
        self._float_type, self._float_is_used = float_type, False
        self.captured: set[Port] = set()
        self.states: dict[State, Node] = {}  # the input of each that the trace has met
        self.state_values: dict[State, Node] = {}
        self.versions: dict[State, tuple[Version, ...]] = {}
        self._requires_grad: dict[State, bool] = {}
        self._thawed: frozenset[State] = frozenset()  # frozen, but their gradient is asked for
        # The enclosing decorated functions, edge loops and conditions on data, outermost first.
        self.control: list[Scope | Tracer] = []
        self.effects = Effects(self)
        self.precision = Precision()
        self.user_line: SourceLine | None = None
        self.differentiates = False  # or detaches: plain Python on NumPy's arrays can do neither
        self.empty_shapes: dict[Any, list[Any]] = {}  # for the literal run, by call site
        self.indexed_by: dict[Node, Any] = {}  # a handle that has indexed each array
        self.sparse_tables: dict[Node, Node] = {}  # those of sparse lookups, and each as rows
        self.rules: list[Any] = []  # for hand-written gradients
        self.layer_calls: list[Any] = []  # for debug mode
        self._scalars: dict[tuple[Source, np.dtype], Node] = {}

    @property
    def float(self) -> np.dtype:
        self._float_is_used = True
        return self._float_type.dtype

    def meet_float(self, dtype: np.dtype, firmness: int, name: str) -> None:
        known, found = self._float_type, FloatType(dtype, firmness, name)
        if firmness > known.firmness:
            if dtype != known.dtype and self._float_is_used:
                raise OtherFloatType(found)
            self._float_type = found
        elif dtype != known.dtype and firmness == GIVEN:
            raise DataTypeError(
                f"`{name}` is {dtype}, but `{known.decided_by}` is {known.dtype}. "
                "Convert one of them with `.astype`."
            )

    @property
    def scope(self) -> Scope | None:
        return next((entry for entry in reversed(self.control) if isinstance(entry, Scope)), None)

    @contextlib.contextmanager
    def inside(self, *entries: Scope | Tracer) -> Iterator[None]:
        depth = len(self.control)
        self.control.extend(entries)
        try:
            yield
        finally:
            del self.control[depth:]
            for entry in entries:
                if isinstance(entry, Scope):
                    entry.open = False

    def scalar(self, number: Number, dtype: np.dtype) -> Node:
        key = number.source, dtype
        if key not in self._scalars:
            array = f"{self.recorder.hold(np.array)}({number.source}, {self.recorder.hold(dtype)})"
            port = Port(number.name, Type(None, (), dtype), "scalar")
            self._scalars[key] = node = self.add_input(port, array)
            self.precision.unrounded[node] = functools.partial(self.scalar, number, FLOAT64)
        return self._scalars[key]

    def size_of(self, space: Space) -> Number:
        source, name, _ = self.sizes[space]
        return Number(source, name, space)

    def space_of_size(self, size: Any) -> Space:
        if isinstance(size, Number):
            return size.space.root if size.space else self.new_space("N", size.source, size.name)
        space = self.new_space(f"N{size}", str(size), "a size")
        space.fixed = size
        return space

    def meet_state(self, state: State, source: Source, name: str) -> None:
        array, hold = state._stored, self.recorder.hold
        if array.dtype.kind == "f":
            self.meet_float(array.dtype, GIVEN, name)
        fetched = self.recorder.let(f"{source}._stored")
        same = f"{fetched}.shape == {array.shape} and {fetched}.dtype == {hold(array.dtype)}"
        self.recorder.require(same, name)
        port = Port(name, Type(None, array.shape, array.dtype), "state")
        self.states[state] = self.state_values[state] = self.add_input(port, fetched)
        self.versions[state] = (Version(self.states[state]),)

    def present(self, state: State) -> Node:
        """Its value at this point of the step."""
        if state not in self.states:
            raise CompileError(
                "A parameter is created inside a compiled function, so it would never train.",
                "Create modules and parameters outside, and pass them in or close over them.",
            )
        return self.state_values[state]

    def requires_grad(self, state: State) -> bool:
        self.present(state)
        if state._is_trained and state not in self._requires_grad:
            self._requires_grad[state] = flag = state._requires_grad
            source, name = self.host.source_of(state), self.states[state].name
            self.recorder.require(f"{source}._requires_grad is {flag}", f"{name}.requires_grad")
        return self._requires_grad.get(state, False)

    def set_requires_grad(self, state: State, flag: bool) -> None:
        self.present(state)
        self.host.set_outside(state, "_requires_grad", flag)
        self._requires_grad[state] = flag
        self._thawed -= {state}

    def read(self, state: State, frozen: bool = False) -> Tracer:
        node, name = self.present(state), self.states[state].name
        if state._is_trained and state not in self._thawed:
            frozen = frozen or not self.requires_grad(state)
        return Tracer(stopped(node) if frozen else node, argument=name)

    def write(self, state: State, value: Any) -> None:
        old, name = self.present(state), self.states[state].name
        if self.scope is not None:
            raise CompileError(
                f"`{name}` would be changed once for each vertex or edge.",
                "Change state outside the decorated function.",
            )
        new = casts.stored(as_tracer(value, old.dtype), old.dtype).whole()
        if new.shape != old.shape:
            raise ShapeError(f"`{name}` has shape {old.shape}, not {new.shape}.")
        conditions = [entry.whole() for entry in self.control if isinstance(entry, Tracer)]
        condition = ew.all_of(conditions) if conditions else None
        new = new_leaf(new, old) if state._is_trained else stopped(new)
        self.versions[state] += (Version(new, condition),)
        self.state_values[state] = ew.where(condition, new, old) if condition else new

    @contextlib.contextmanager
    def thawing(self, states: Iterable[State]) -> Iterator[None]:
        """In the block, those that are frozen now have a gradient all the same."""
        before = self._thawed
        self._thawed |= {state for state in states if not self.requires_grad(state)}
        try:
            yield
        finally:
            self._thawed = before

    def on_host(self, node: Node, anything: bool = False) -> Source | None:
        """A source for `node`, computed by NumPy before each call, if it is not a model's work."""
        formulas = Formulas([node])
        ports, spaces = formulas.ports, formulas.spaces
        if any(port not in self.sources for port in ports):
            return None
        learned = any(port.kind == "state" for port in ports)
        data = any(
            p.type.dtype.kind == "f" and p.kind != "scalar" for p in set(ports) - self.captured
        )
        # NumPy's own work on a value would lose its gradient.
        data = data or any(part.op is VARIABLE for part in walk([node]))
        if learned or (data and not anything):
            return None
        arguments = [*(self.sources[p] for p in ports), *(self.sizes[s].source for s in spaces)]
        return self.recorder.call(functools.partial(_evaluated, formulas, spaces), *arguments)


def _evaluated(formulas: Formulas, spaces: list[Space], *arguments: Any) -> np.ndarray:
    arrays = dict(zip(formulas.ports, arguments))
    sizes = {space.root: size for space, size in zip(spaces, arguments[len(arrays) :])}
    return formulas(Binding(arrays, sizes, {}))[0]
