"""Variants of a program that skip unread rows, and the choice of one for each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.graph import subsets
from gdsl.graph.gpu_arrays import GpuArray, OutOfMemory, cupy_works
from gdsl.ir.core import Node
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.native import interrupts
from gdsl.passes import notes
from gdsl.passes.pruning.demand import Demand
from gdsl.passes.pruning.rewrite import pruned
from gdsl.passes.pruning.row_sets import Rows
from gdsl.runtime.binding import ON_GPU, Binding, Formulas, Memo, stays_on_gpu
from gdsl.runtime.residency import on_host
from gdsl.runtime.selection import GpuSelection, HostSelection, Selection

LEAST_ROWS = 1 << 12  # in a call's largest space. A smaller call takes less time than choosing rows
# On CUDA, for ids that may change: the host has to wait for the size of each new set of rows.
LEAST_ROWS_FOR_NEW_IDS = 1 << 20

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


class _Variants:
    """The row sets that one analysis of a program finds, and the forms that they allow."""

    def __init__(self, demand: Demand) -> None:
        found, waiting = set(), list(demand.used_sets())
        while waiting:
            if (rows := waiting.pop()) not in found:
                found.add(rows)
                waiting += [inner for _, inner in rows.terms if inner]
        self.demand, self.sets = demand, sorted(found, key=lambda rows: rows.number)
        self.forms: dict[frozenset[Rows], Form] = {}
        indices = [term.ids for rows in self.sets for term in rows.terms]
        self.index_ports = [port for port in Formulas(indices).ports if port.type.space]
        sizes = [ROW_ID(space=rows.space) for rows in self.sets]
        # Keeps the choice until an index, or a constant edge array that it copies, changes.
        self.memo = Memo[Choice | None](Formulas([*indices, *demand.copied(), *sizes]))


class Pruner:
    def __init__(
        self, outputs: Sequence[Node], states: Sequence[Port], device: str, build: Build
    ) -> None:
        self._outputs, self._states, self._device, self._build = outputs, states, device, build
        self._variants: dict[bool, _Variants] = {}
        self._copiers: dict[Node, Any] = {}

    def choose(self, binding: Binding, uses_gpu: bool = True) -> Choice | None:
        """The variant for this call, or None if none saves work.

        `binding` must hold the results of the earlier stages.
        """
        size, is_cpu = max(binding.sizes.values(), default=0), self._device == "cpu"
        if size < LEAST_ROWS or not (is_cpu or all(binding.sizes.values())):
            return None
        if binding.options.memory_limit is not None:  # whose plan has no room for the new indices
            return None
        fixed_only = not is_cpu and size < LEAST_ROWS_FOR_NEW_IDS
        if not (variants := self._variants.get(fixed_only)):
            demand = Demand(self._outputs, self._states if is_cpu else (), fixed_only)
            variants = self._variants[fixed_only] = _Variants(demand)
        kinds = set() if is_cpu else {type(binding.arrays[x]) for x in variants.index_ports}
        # A graph on the GPU counts as fixed, but is often a new one at each call.
        if not variants.sets or (fixed_only and kinds == {GpuArray}):
            return None
        uses_gpu &= not is_cpu and not (fixed_only and kinds.isdisjoint(ON_GPU))
        return variants.memo.get(binding, functools.partial(self._chosen, variants, uses_gpu))

    def _chosen(self, variants: _Variants, uses_gpu: bool, binding: Binding) -> Choice | None:
        try:
            selection = self._selection(variants.sets, uses_gpu, binding)
            if not (kept := frozenset(selection.members)):
                return None
            if kept not in variants.forms:
                variants.forms[kept] = Form(variants.demand, kept, self._states, self._build)
            form, members = variants.forms[kept], selection.members
            written = {at: members[rows] for at, rows in form.pruned.written_rows.items()}
            return Choice(form, selection.binding_for(form.pruned), written)
        except OutOfMemory:  # the whole program needs no new indices, and may still fit
            return None

    def _selection(self, sets: Sequence[Rows], uses_gpu: bool, binding: Binding) -> Selection:
        if uses_gpu and stays_on_gpu(binding):
            from gdsl.runtime.cuda.drivers import driver_for

            if (gpu := driver_for(self._device).gpu) is not None and cupy_works(gpu):
                return GpuSelection(sets, binding, gpu, self._by_kernels)
        return HostSelection(sets, binding)

    def _by_kernels(self, node: Node, binding: Binding) -> GpuArray:
        if node not in self._copiers:
            self._copiers[node] = self._build([node], ())
        return self._copiers[node].run(binding, 1)[0].for_cupy()
