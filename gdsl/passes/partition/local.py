"""A phase as ordinary programs: one on a chunk of edges, and one on a block of rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, Space, at_line, substitute
from gdsl.ir.leaves import ROW_ID, Port, Relation, input_of, placeholder
from gdsl.ir.reducers import Field, Groups, Item, Nodes, Reducer, Winner
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, gather
from gdsl.passes.fuse import COPY
from gdsl.passes.partition.phases import Partition, Phase, unshaped

T = TypeVar("T")
# A value is read whole, at the block that is swept, at the other ends of a chunk, or at its edges.
Role = Literal["whole", "near", "far", "edges"]
_EXTREMES = {winner: extreme for extreme, winner in reducers.WINNERS.items()}


@dataclasses.dataclass(frozen=True, repr=False)
class StateField(Reducer):
    """One field of another reducer's state. Reductions in one pass share their fields.

    The operands are a value of the field's type, the edges' original ids, and then `inner`'s own.
    """

    inner: Reducer
    position: int
    name = "state"

    @property
    def arity(self) -> int:  # type: ignore[override]
        return self.inner.arity + 2

    def meaning(self, groups: Groups, *operands: np.ndarray) -> np.ndarray:
        raise TypeError("a part of a state exists only in kernels")

    def start(self, item: Item, extras: Nodes) -> list[Field]:
        return self._result_last(self.inner.start(self._unwrapped(item), extras))

    def step(self, state: Nodes, item: Item, extras: Nodes) -> Nodes:
        new = self.inner.step(self._restored(state), self._unwrapped(item), extras)
        return self._result_last(new)

    def merge(self, first: Nodes, second: Nodes, extras: Nodes) -> Nodes:
        new = self.inner.merge(self._restored(first), self._restored(second), extras)
        return self._result_last(new)

    def _unwrapped(self, item: Item) -> Item:
        return Item(item.active, item.values[2:], item.values[1])

    def _result_last(self, fields: Sequence[T]) -> list[T]:
        return [*fields[: self.position], *fields[self.position + 1 :], fields[self.position]]

    def _restored(self, state: Nodes) -> list[Node]:
        return [*state[: self.position], state[-1], *state[self.position : -1]]


class Total(NamedTuple):
    """A value that every block adds to. `outputs` hold one block's state for `reducer`."""

    node: Node
    reducer: Reducer
    outputs: list[int]


class Local:
    """What one run on a block computes, and where each input comes from and each output goes."""

    def __init__(self, partition: Partition, phase: Phase, on_edges: bool) -> None:
        self._partition, self._index = partition, phase.index if on_edges else None
        name = repr(phase.space)
        self.spaces: dict[Role, Space] = {"near": Space(name)}
        self.role: Role = "edges" if on_edges else "near"
        if self._index:
            end = self._index.attrs["port"]
            far = Space(f"{end.opposite.target}'")
            self.spaces |= {"far": far, "edges": Space(repr(self._index.space))}
            targets = {end.name: self.spaces["near"], end.opposite.name: far}
            self.ends = Relation(self.spaces["edges"], targets, "data").ends
        self.loads: dict[Role, dict[Node, Port]] = {"whole": {}, "near": {}, "far": {}, "edges": {}}
        self.states: list[Port] = []  # the first outputs are their new values
        self.reductions: dict[Node, int] = {}  # each one's result among the states
        self.stores: dict[Node, int] = {}
        self.totals: list[Total] = []
        self.outputs: list[Node] = []
        self._alone: dict[Node, Node] = {}  # each continued value, with nothing before its chunk
        self._fields: dict[Hashable, int] = {}
        self._new: dict[Node, Node] = {}

        members = phase.on_edges if on_edges else phase.on_rows
        for node in partition.work(members):
            with at_line(node.line):
                is_elsewhere = node in partition.home and node not in members
                loaded = partition.is_given(node) or is_elsewhere
                self._new[node] = self._load(node, self.role) if loaded else self._rebuilt(node)
                self._new[node].name = self._new[node].name or node.name
        for node in members:
            if partition.is_total(node):
                self._add_total(node)
            elif node in phase.writes and node not in self.reductions:
                self.stores[node] = self._output(self._new[node])

    @property
    def first_outputs(self) -> list[Node]:
        """`outputs` for a block's first chunk, which has no states to continue."""
        return substitute(self.outputs, self._alone)

    def _output(self, node: Node) -> int:
        self.outputs.append(node)
        return len(self.outputs) - 1

    def _load(self, node: Node, role: Role) -> Node:
        stored = unshaped(node)
        role = role if self._partition.is_cut(stored) else "whole"
        if stored not in self.loads[role]:
            kind = stored.type._replace(space=self.spaces.get(role, stored.space))
            self.loads[role][stored] = Port(stored.name or stored.op.name, kind)
        return rows.reshape(input_of(self.loads[role][stored]), node.shape)

    def _rebuilt(self, node: Node) -> Node:
        is_cut = self._partition.is_cut
        if node.op is GATHER and is_cut(node.args[0]):
            far = node.args[1] is not self._index
            return GATHER(
                self._load(node.args[0], "far" if far else "near"), input_of(self.ends[far])
            )
        if node.op in (REDUCE, SCAN) and is_cut(node):
            return self._continued(node)
        args = [self._new[arg] for arg in node.args]
        if node.op is rows.BROADCAST and is_cut(node):
            return rows.broadcast(args[0], node.shape, self.spaces[self.role])
        return node.with_args(*args)

    def _continued(self, node: Node) -> Node:
        """Merge the chunk's state of a reduction or a scan with that of the chunks before it."""
        reducer, near, index = node.attrs["reducer"], self.spaces["near"], input_of(self.ends[0])
        last = 2 + reducer.arity
        active, *values = (self._new[x] for x in node.args[1:last])
        extras = [
            self._load(x, "near") if self._partition.is_cut(x) else self._new[x]
            for x in node.args[last:]
        ]
        if isinstance(reducer, reducers.Recurrence):
            return self._resumed(reducer, active, values, extras)
        numbered = isinstance(reducer, Winner)  # a tie goes to the least original id
        ids = self._load(ROW_ID(space=node.args[0].space), "edges") if numbered else active
        fields = reducer.start(Item(active, values, ids), extras)

        def of_chunk(position: int, field: Field) -> Node:
            if field is fields[-1] and not numbered:
                return REDUCE(index, active, *values, *extras, reducer=reducer, space=near)
            like = rows.filled(0, field.start.type._replace(space=None))
            part = StateField(reducer, position)
            return REDUCE(index, active, like, ids, *values, *extras, reducer=part, space=near)

        chunk = [of_chunk(position, field) for position, field in enumerate(fields)]
        # The result comes first, so that a kernel sees the reducer itself and its speculative form.
        fresh = [i for i, field in enumerate(fields) if field.key not in self._fields][::-1]
        for i in fresh:
            self._fields[fields[i].key] = len(self.states)
            self.states.append(Port(fields[i].name, chunk[i].type))
        before = [input_of(self.states[self._fields[field.key]]) for field in fields]
        merged = reducer.merge(before, chunk, extras)
        self.outputs += [self._either(chunk[i], merged[i]) for i in fresh]
        if node.op is REDUCE:
            self.reductions[node] = self._fields[fields[-1].key]
            return chunk[-1]
        within = SCAN(index, active, *values, *extras, **node.attrs | {"space": near})
        carried, *at_edges = (gather(x, index) for x in (*before, *extras))
        return self._either(within, reducer.merge([carried], [within], at_edges)[0])

    def _resumed(self, reducer: Reducer, active: Node, values: Nodes, extras: Nodes) -> Node:
        """A backward scan that starts where the chunk before it ended."""
        near, index = self.spaces["near"], input_of(self.ends[0])
        ids = ROW_ID(space=self.spaces["edges"])
        last = REDUCE(index, active, ids, reducer=reducers.MIN, space=near)

        def scanned(start: Node) -> tuple[Node, Node]:
            operands = index, active, *values, start, *extras[1:]
            within = SCAN(*operands, reducer=reducer, space=near, backwards=True)
            at_edges = [gather(x, index) for x in extras]
            (after,) = reducer.step([within], Item(active, values, ids), at_edges)
            is_last = ew.equal(ids, gather(last, index))
            end = REDUCE(index, is_last, after, reducer=reducers.SUM, space=near)
            return within, ew.where(ew.equal(last, reducers.NO_WINNER), start, end)

        self.states.append(Port("state", values[0].type._replace(space=near)))
        alone, continued = scanned(extras[0]), scanned(input_of(self.states[-1]))
        self.outputs.append(self._either(alone[1], continued[1]))
        return self._either(alone[0], continued[0])

    def _either(self, alone: Node, continued: Node) -> Node:
        # A user's `combine` may give a constant, or one of its arguments.
        continued = COPY(rows.broadcast(continued, alone.shape, alone.space))
        self._alone[continued] = alone
        return continued

    def _add_total(self, node: Node) -> None:
        new, reducer = self._new[node], node.attrs.get("reducer", reducers.SUM)
        best = [TOTAL(*new.args, reducer=_EXTREMES[reducer])] if reducer in _EXTREMES else []
        self.totals.append(Total(node, reducer, [self._output(x) for x in (*best, new)]))


def merging(total: Total, outputs: Sequence[Node]) -> tuple[list[Node], Nodes]:
    """Stand-ins for the fields of two states, and the state that merging them gives."""
    kinds = [outputs[position].type for position in total.outputs]
    first, second = ([placeholder(kind) for kind in kinds] for _ in range(2))
    return [*first, *second], total.reducer.merge(first, second, [])
