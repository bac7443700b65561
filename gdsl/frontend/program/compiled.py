"""A finished program: finding a call's inputs, checking them, and running it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.frontend.program import adapters, trees
from gdsl.frontend.program.builder import ProgramBuilder
from gdsl.frontend.program.early_checks import EarlyChecks
from gdsl.frontend.program.lowering import built
from gdsl.frontend.program.pullback import Gradients, Pullback
from gdsl.frontend.program.randomness import randomness
from gdsl.frontend.program.recorder import Source
from gdsl.ir import elementwise as ew
from gdsl.ir.core import FLOAT32, Node, at_line
from gdsl.ir.leaves import Port
from gdsl.native import progress
from gdsl.passes import notes
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.devices import RunOptions
from gdsl.runtime.program import Runnable


@dataclasses.dataclass(frozen=True)
class PassedOn:
    """A result that no kernel computes. Each call evaluates `source` and returns its value."""

    source: Source


class _Slot:
    """Stands for a returned value: one of the program's outputs, or one that is passed on."""

    def __init__(self, computed: bool, position: int) -> None:
        self.computed, self.position = computed, position


class Call(NamedTuple):
    """A program that fits the arguments of one call."""

    compiled: Compiled
    binding: Binding
    passed_on: tuple[Any, ...]
    effects: Callable[[], None] | None
    tensors: tuple[Any, ...]  # one for each of `compiled.tensor_ports`

    def run(self) -> Any:
        return self.compiled.run(self)


def _is_drawn(node: Node, builder: ProgramBuilder) -> bool:
    """Whether it depends on random keys, which a call draws only when it is about to run."""
    return not set(builder.keys).isdisjoint(Formulas([node]).ports)


class Compiled:
    """A traced function with its guards.

    `result` is a node, a `PassedOn` or a plain value, or tuples, lists and dicts of them.
    """

    # What the literal run needs to know of a traced function.
    float: np.dtype = FLOAT32
    has_literal_run = False
    empty_shapes: dict[Any, list[Any]]

    def __init__(self, builder: ProgramBuilder, result: Any) -> None:
        self.results: list[Node] = []
        self._passed_on: list[Source] = []
        self.template = trees.mapped(self._slot, result)
        self.notes: dict[notes.Note, None] = {}
        self.keys, self.tensor_ports = builder.keys, list(builder.tensors)
        # Taken now, since a hand-written gradient is traced like any other code.
        self.gradients = Gradients.of_program(builder, self.results)

        # Checks on integer arguments run before any kernel. The others are further outputs, and
        # hold back the new state when they fail.
        early = [c for c in builder.checks.values() if Formulas([c.fault]).integers_only]
        early = [c for c in early if not c.needs_kernels and not _is_drawn(c.fault, builder)]
        self.check_arguments = EarlyChecks(early)
        self._late = [check for check in builder.checks.values() if check not in early]
        written = {old: new for old, new in builder.updates.items() if new is not old}
        if self._late:
            sound = builder.faultless(self._late)
            written = {old: ew.where(sound, new, old) for old, new in written.items()}
        self._states = [old.attrs["port"] for old in written]
        self.outputs = [*self.results, *(check.fault for check in self._late), *written.values()]
        roots = [*self.outputs, *(check.fault for check in early)]
        builder.refuse_unusable(roots)

        roots += self.gradients.nodes.values()
        ports = [p for p in (*Formulas(roots).ports, *self._states) if p in builder.sources]
        self._ports = list(dict.fromkeys([*ports, *(p.opposite for p in ports if p.opposite)]))
        self._indices = [port for port in self._ports if port in builder.groupings]
        self._spaces = [space for space in builder.sizes if space.root is space]
        if len(builder.updates) > 1:
            arrays = ", ".join(f"id({builder.sources[x.attrs['port']]})" for x in builder.updates)
            distinct = f"len({{{arrays}}}) == {len(builder.updates)}"
            builder.recorder.require(distinct, "which parameters are shared")
        columns = (
            [builder.sources[port] for port in self._ports],
            [builder.sizes[space].source for space in self._spaces],
            [builder.groupings[port] for port in self._indices],
            self._passed_on,
            [source for source, _ in builder.tensors.values()],
        )
        self._bind = builder.recorder.finish(
            ", ".join(f"({''.join(f'{x}, ' for x in column)})" for column in columns)
        )
        self._programs: dict[Hashable, Any] = {}

    def _slot(self, value: Any) -> Any:
        if isinstance(value, Node):
            self.results.append(value)
            return _Slot(True, len(self.results) - 1)
        if isinstance(value, PassedOn):
            self._passed_on.append(value.source)
            return _Slot(False, len(self._passed_on) - 1)
        return value

    def fit(self, options: RunOptions, *arguments: Any) -> Call | str:
        """The call if the guards accept these arguments, or else the name of what differs."""
        bound = self._bind(*arguments)
        if isinstance(bound, str):
            return bound
        arrays, sizes, groupings, passed_on, tensors, effects = bound
        binding = Binding(
            dict(zip(self._ports, arrays)),
            dict(zip(self._spaces, sizes)),
            dict(zip(self._indices, groupings)),
            options,
        )
        return Call(self, binding, passed_on, effects, tensors)

    def program(self, device: str) -> Runnable:
        if device not in self._programs:
            with notes.collecting(self.notes), at_line(None), progress.shown("planning kernels"):
                self._programs[device] = built(self.outputs, self._states, device)
        return self._programs[device]

    def pullback(self, wanted: tuple[Port, ...], device: str) -> Pullback:
        """A forward and a backward program, for the gradients of the `wanted` tensors."""
        if (wanted, device) not in self._programs:
            with at_line(None), progress.shown("planning kernels"):
                pullback = Pullback(self.outputs, self._states, self.gradients, wanted, device)
            self._programs[wanted, device] = pullback
        return self._programs[wanted, device]

    def check_numbers(self, binding: Binding) -> None:
        """For the literal run, which has no kernels to check that numbers fit their types."""
        for check in (check for check in self._late if check.needs_kernels):
            self.draw_keys(binding, advance=False)
            check.raise_for(Formulas([check.fault])(binding)[0], binding.sizes)

    def draw_keys(self, binding: Binding, advance: bool = True) -> None:
        if self.keys:
            keys = randomness.take(len(self.keys))
            binding.arrays.update({port: np.array(key) for port, key in zip(self.keys, keys)})
            if not advance:
                randomness.give_back(len(keys))

    def run(self, call: Call) -> Any:
        if call.tensors:
            return adapters.tensors.run(call)
        self.draw_keys(call.binding)
        try:
            values = self.execute(call, self.program(call.binding.options.device))
        except BaseException:
            randomness.give_back(len(self.keys))
            raise
        return self.filled([x if x.ndim else x[()] for x in values], call.passed_on)

    def execute(self, call: Call, program: Runnable) -> list[Any]:
        """Run a program that begins with `outputs`, along with the call's checks and effects."""
        binding = call.binding
        self.check_arguments(binding)
        values = program.run(binding)
        for check, fault in zip(self._late, values[len(self.results) :]):
            check.raise_for(fault, binding.sizes)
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
