"""Variants of a program that skip unread rows, and the choice of one for each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.graph import subsets
from gdsl.graph.gpu_arrays import GpuArray
from gdsl.ir.core import Node
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.native import interrupts
from gdsl.passes import notes
from gdsl.passes.pruning.demand import Demand
from gdsl.passes.pruning.rewrite import pruned
from gdsl.passes.pruning.row_sets import Rows
from gdsl.runtime.binding import Binding, Formulas, Memo
from gdsl.runtime.residency import on_host
from gdsl.runtime.selection import Selection

LEAST_ROWS = 1 << 12  # in a call's largest space. A smaller call takes less time than choosing rows

Build = Callable[[Sequence[Node], Sequence[Port]], Any]  # an executable, from outputs and states


class Form:
    """A variant that computes only the `kept` sets of rows. Other values get all their rows."""

    def __init__(
        self, demand: Demand, kept: frozenset[Rows], states: Sequence[Port], build: Build
    ) -> None:
        self.notes: dict[notes.Note, None] = {}
        with notes.collecting(self.notes):
            self.pruned = pruned(demand, kept)
            # Kernels commit whole states only, and all states must be written together.
            self.by_host = states if self.pruned.written_rows else ()
            self.executable = build(self.pruned.outputs, () if self.by_host else states)


class Choice(NamedTuple):
    form: Form
    added: Binding
    written_rows: dict[int, np.ndarray]

    def binding(self, given: Binding) -> Binding:
        added = self.added
        return given._replace(
            arrays=given.arrays | added.arrays,
            sizes=given.sizes | added.sizes,
            groupings=given.groupings | added.groupings,
        )

    def run(self, binding: Binding) -> list[Any]:
        values = self.form.executable.run(self.binding(binding))
        if not self.form.by_host:
            return values
        first = len(values) - len(self.form.by_host)
        with interrupts.held_back():
            for position, port in enumerate(self.form.by_host, first):
                state, new = on_host(binding.arrays[port]), values[position]
                if position in self.written_rows:
                    subsets.put(state, self.written_rows[position], new)
                else:
                    state[...] = new
        return values[:first]


class Pruner:
    def __init__(
        self, outputs: Sequence[Node], states: Sequence[Port], device: str, build: Build
    ) -> None:
        self._outputs, self._states, self._build = outputs, states, build
        self._is_on_host = device == "cpu"
        self._forms: dict[frozenset[Rows], Form] = {}

    def choose(self, binding: Binding) -> Choice | None:
        """The variant for this call, or None if none saves work.

        `binding` must hold the results of the earlier stages.
        """
        if max(binding.sizes.values(), default=0) < LEAST_ROWS or not self._sets:
            return None
        if binding.options.memory_limit is not None:  # whose plan has no room for the new indices
            return None
        if not self._is_on_host and self._has_only_gpu_ids(binding):
            return None
        return self._memo.get(binding, self._chosen)

    def _has_only_gpu_ids(self, binding: Binding) -> bool:
        """Such ids may change with each call, and choosing rows would copy them to the host."""
        kinds = {type(binding.arrays[port]) for port in self._indices.ports if port.type.space}
        return kinds == {GpuArray}

    @functools.cached_property
    def _indices(self) -> Formulas:
        return Formulas([term.ids for rows in self._sets for term in rows.terms])

    @functools.cached_property
    def _demand(self) -> Demand:
        # Rows are chosen on the host, which for new ids would keep a GPU waiting.
        states = self._states if self._is_on_host else ()
        return Demand(self._outputs, states, fixed_only=not self._is_on_host)

    @functools.cached_property
    def _sets(self) -> list[Rows]:
        found, waiting = set(), list(self._demand.used_sets())
        while waiting:
            if (rows := waiting.pop()) not in found:
                found.add(rows)
                waiting += [inner for _, inner in rows.terms if inner]
        return sorted(found, key=lambda rows: rows.number)

    @functools.cached_property
    def _memo(self) -> Memo[Choice | None]:
        """Keeps the choice until an index, or a constant edge array that it copies, changes."""
        indices = [term.ids for rows in self._sets for term in rows.terms]
        sizes = [ROW_ID(space=rows.space) for rows in self._sets]
        return Memo(Formulas([*indices, *self._demand.copied_by_host(), *sizes]))

    def _chosen(self, binding: Binding) -> Choice | None:
        selection = Selection(self._sets, binding)
        if not (kept := frozenset(selection.members)):
            return None
        if kept not in self._forms:
            self._forms[kept] = Form(self._demand, kept, self._states, self._build)
        form = self._forms[kept]
        written = {at: selection.members[rows] for at, rows in form.pruned.written_rows.items()}
        return Choice(form, selection.binding_for(form.pruned), written)
