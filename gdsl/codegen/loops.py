"""The loop-nest form of a kernel, which every target prints.

    setup                       globals, once for each task
    for each row:
        prologue                the row's own values that its edges use
        for each of its edges:
            edges               ends with a step of `reductions` and of `edge_totals`
        epilogue                ends with a step of `row_totals`

A kernel without an index has only a setup and an epilogue.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gdsl.ir import reducers, rows
from gdsl.ir.compensated import COMPENSATED_SUM
from gdsl.ir.core import Node, Space, Type, at_line, rewrite
from gdsl.ir.leaves import CONSTANT, INPUT, ROW_ID, constant_array, placeholder
from gdsl.ir.products import CONTRACTIONS, OUTER, ROW_OUTER
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, always, gather, is_graph_end
from gdsl.passes import simplify
from gdsl.passes.kernels import EffectKernel, Kernel, cone, operands_of
from gdsl.passes.speculative_math import speculative_forms

_WIDEST_COMPENSATED = 256


def is_spelled_out(node: Node) -> bool:
    """Other floats are arguments, so that layers which differ only in them share a kernel."""
    if node.op is not CONSTANT or node.size != 1:
        return False
    return not node.is_float or constant_array(node).item() in (0, 1, -1, math.inf, -math.inf)


class State(NamedTuple):
    """One field of a reduction's state. `current` and `other` are placeholders."""

    start: Node
    current: Node
    stepped: Node  # from `current` and one edge
    other: Node
    merged: Node  # from `current` and `other`, the state of the edges that come next
    speculative: tuple[Node, Node] | None = None  # as `Reducer.speculative_sum` gives
    outer: tuple[Node, ...] = ()  # two rows, if each step adds their outer product

    @property
    def needs(self) -> tuple[Node, ...]:
        """Of each row. Outer products are added a tile at a time, with no `stepped`."""
        return self.outer or (self.stepped,)


class Accumulator(NamedTuple):
    """Reductions that run together."""

    states: list[State]
    results: dict[Node, State]


class LoopNest:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.reductions = self._accumulator([x for x in kernel.on_edges if x.op in (REDUCE, SCAN)])
        self.edge_totals = self._accumulator([x for x in kernel.on_edges if x.op in (TOTAL, OUTER)])
        self.row_totals = self._accumulator([x for x in kernel.on_rows if x.op in (TOTAL, OUTER)])
        stores = [x for x in kernel.writes if x.op not in (TOTAL, OUTER, SCAN)]
        self.edge_stores = [x for x in stores if x in kernel.on_edges and x.op is not REDUCE]
        self.row_stores = [x for x in stores if x not in self.edge_stores]
        # In a speculative nest: the sums that must be finite, each with its true value after the
        # edges.
        self.checked: dict[Node, Node] = {}
        self._arrange()

    def speculative(self) -> LoopNest | None:
        """A nest that is right if its `checked` sums come out finite, where that saves work."""
        states = [*self.reductions.states, *self.edge_totals.states]
        sums = {
            state: state.speculative
            for state in states
            if state.speculative and state.current.is_float
        }
        exact = [
            *self.edge_stores,
            *(x for state in states if state not in sums for x in state.needs),
        ]
        steps = speculative_forms([step for step, _ in sums.values()], exact, self.is_loaded)
        new = {s: s._replace(stepped=x) for s, x in zip(sums, steps) if x is not s.stepped}
        if not new:
            return None
        nest = copy.copy(self)
        nest.checked = {state.current: sums[state][1] for state in new}
        nest.reductions, nest.edge_totals = (
            old._replace(states=[new.get(state, state) for state in old.states])
            for old in (self.reductions, self.edge_totals)
        )
        nest._arrange()
        return nest

    def _arrange(self) -> None:
        kernel = self.kernel
        steps = [x for s in (*self.reductions.states, *self.edge_totals.states) for x in s.needs]
        inner = self.work([*self.edge_stores, *steps])
        needed = dict.fromkeys([*inner, *(s.start for s in self.reductions.states)])
        own = [x for x in needed if x.op is GATHER and x.args[1] is kernel.index]
        self.prologue = [x for x in own if x not in kernel.reads]
        self.edges = [x for x in inner if x.space and x not in self.prologue]
        outer = self.work([*self.row_stores, *(x for s in self.row_totals.states for x in s.needs)])
        self.epilogue = [x for x in outer if x.space or kernel.space is None]
        everything = (*self.reductions.states, *self.totals.states)
        ends = (x for state in everything for x in (state.start, state.merged))
        around = self.work([*ends, *self.checked.values()])
        used = [*inner, *around, *(outer if kernel.space else ())]
        self.setup = [x for x in dict.fromkeys(used) if x.space is None]

    @property
    def totals(self) -> Accumulator:
        """Each task leaves its states for these, and a second kernel merges them in order."""
        inner, outer = self.edge_totals, self.row_totals
        return Accumulator([*inner.states, *outer.states], inner.results | outer.results)

    @property
    def tiled_products(self) -> list[Node]:
        """The contractions that it runs on tiles of edges."""
        reduced = (x.args[2] for x in self.kernel.on_edges if x.op is REDUCE)
        work = dict.fromkeys([*self.edges, *self.epilogue, *self.kernel.members, *reduced])
        found = [x for x in work if x.op in CONTRACTIONS and x not in self.kernel.reads]
        return [] if self.kernel.product else found

    def is_neighbour(self, node: Node) -> bool:
        """Whether it is the end of an edge that the pass is not grouped by."""
        index = self.kernel.index
        if index is None or not is_graph_end(index):
            return False
        return node.op is INPUT and node.attrs["port"] is index.attrs["port"].opposite

    def work(self, roots: Sequence[Node]) -> list[Node]:
        """The loads and the ops that give `roots`, in order."""
        return cone(roots, self.is_loaded).nodes

    def is_loaded(self, node: Node) -> bool:
        return node in self.kernel.reads or node.op is REDUCE

    def _accumulator(self, members: Sequence[Node]) -> Accumulator:
        fields: dict[Hashable, State] = {}
        results = {}
        for member in members:
            with at_line(member.line):
                results[member] = self._add_fields(member, fields)
        return Accumulator(list(fields.values()), results)

    def _is_long_sum(self, member: Node) -> bool:
        """Whether a total repays a second state. Wider ones are the gradients of weights."""
        if member.op is not TOTAL or member.attrs["reducer"] is not reducers.SUM:
            return False
        widest = 1 if member in self.kernel.on_edges else _WIDEST_COMPENSATED
        return member.is_float and member.size <= widest

    def _add_fields(self, member: Node, known: dict[Hashable, State]) -> State:
        reducer = member.attrs.get("reducer", reducers.SUM)
        if self._is_long_sum(member):
            reducer = COMPENSATED_SUM
        space = member.args[0].space or Space("product")
        extras: list[Node]
        if member.op is OUTER:  # only `merged` is used
            operands, extras = [always(), placeholder(member.type._replace(space=space))], []
        elif member.op is TOTAL:
            operands, extras = [always(), member.args[0]], []
        else:
            operands = operands_of(member)[0][: 1 + reducer.arity]
            extras = [gather(x, member.args[0]) for x in member.args[2 + reducer.arity :]]
        item = reducers.Item(operands[0], operands[1:], ROW_ID(space=space))
        fields = reducer.start(item, extras)

        def stand_in(field: reducers.Field, position: int) -> Any:
            if field.key in known:
                return known[field.key][position]
            name = member.name if member.name and field is fields[-1] else field.name
            kind = Type(space, field.start.shape, field.start.dtype)
            return placeholder(kind, name if position == 1 else f"next_{name}")

        current, other = ([stand_in(field, position) for field in fields] for position in (1, 3))
        new = [*reducer.step(current, item, extras), *reducer.merge(current, other, extras)]
        new = [rows.broadcast(x, like.shape, space) for x, like in zip(new, current * 2)]
        new += reducer.speculative_sum(current, item) or ()
        new = rewrite(new, *simplify.RULES, keep=[*operands, *extras])
        for i, field in enumerate(fields):
            state = State(field.start, current[i], new[i], other[i], new[len(fields) + i])
            if field is fields[-1] and len(new) > 2 * len(fields):
                state = state._replace(speculative=(new[-2], new[-1]))
            if outer := _outer_sides(member, self.kernel):
                state = state._replace(outer=outer, speculative=None)
            known.setdefault(field.key, state)
        return known[fields[-1].key]


def _outer_sides(member: Node, kernel: Kernel) -> tuple[Node, ...]:
    if member.op is REDUCE and member.args[2].op is ROW_OUTER:
        return member.args[2].args
    return member.args if member.op is OUTER and not kernel.product else ()


class EffectNest(LoopNest):
    """The loop nest of a functor: no reductions, and statements that run in order."""

    kernel: EffectKernel

    def __init__(self, kernel: EffectKernel) -> None:
        super().__init__(Kernel(kernel.space, kernel.index))
        self.kernel, self.frontier = kernel, kernel.frontier
        self.setup = [node for node in kernel.work if node.space is None]
        self.work_of_row = [node for node in kernel.work if node.space]
        self.edges, self.epilogue = (
            (self.work_of_row, []) if kernel.index else ([], self.work_of_row)
        )


def nest_of(kernel: Kernel) -> LoopNest:
    return EffectNest(kernel) if isinstance(kernel, EffectKernel) else LoopNest(kernel)
