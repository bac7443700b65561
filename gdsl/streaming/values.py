"""This rank's blocks of the values in a streamed call, and the totals reduced across ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.graph.mapped import file_of, rows_of
from gdsl.ir import reducers
from gdsl.ir.core import INT32, Node, Space
from gdsl.ir.evaluate import evaluate
from gdsl.ir.leaves import INPUT, ROW_ID, SIZE
from gdsl.passes.partition.local import Local, Total, merging
from gdsl.passes.partition.phases import unshaped
from gdsl.passes.partition.relations import IndexRelation, space_of
from gdsl.runtime.binding import Binding
from gdsl.runtime.ranks import Ranks
from gdsl.runtime.residency import Placed, on_host
from gdsl.streaming.grid import Grid, Layout
from gdsl.streaming.session import Session
from gdsl.streaming.storage import Block

ALL = slice(None)


class Values:
    """`held` has a whole array for a value, or else a dict of its blocks."""

    def __init__(self, session: Session, binding: Binding) -> None:
        self._session, self._binding = session, binding
        self._layouts = dict(session.layouts)
        self.held: dict[Node, Any] = {}

    def layout(self, space: Space) -> Layout:
        if space not in self._layouts:
            self._layouts[space] = self._session.index_grid(space, self._binding, self.whole)
        return self._layouts[space]

    def grid(self, space: Space) -> Grid:
        grid = self.layout(space)
        assert isinstance(grid, Grid)
        return grid

    def rows(self, node: Node, block: int, part: slice = ALL) -> Any:
        """A block of a value's rows, or a part of one. Only a whole block may be on a GPU."""
        if isinstance(blocks := self.held.get(node), dict):
            return part_of(blocks[block], part)
        session, port = self._session, node.attrs.get("port")
        carrier, ids = session.carrier, self.layout(space_of(node)).ids(block)
        if node.op is ROW_ID:
            return carrier.read(self.ids(space_of(node), block, part))
        relation = session.plan.partition.relations.get(space_of(node))
        if relation and node in relation.indices and not isinstance(relation, IndexRelation):
            ends = self.grid(relation.space).end_ids(block, relation.indices.index(node))
            return carrier.read(ends[part])
        array = self.whole(node)
        # A chunk's rows lie all over the argument, and a GPU with no limit has room for its share.
        is_dear = session.stays_on_gpu or not isinstance(ids, slice)
        if port and port.kind == "fixed" and is_dear and space_of(node) in session.layouts:
            if (port, block) not in session.laid:
                with carrier.recycling(False):
                    session.laid[port, block] = carrier.kept(rows_of(array, ids))
            return part_of(session.laid[port, block], part)
        if isinstance(ids, slice):
            return carrier.read(array[ids][part])
        if file_of(array) is None:
            return carrier.picked(array, ids[part])
        return carrier.read(rows_of(array, ids[part]))

    def ids(self, space: Space, block: int, part: slice = ALL) -> np.ndarray:
        """The original ids of a block's rows."""
        ids = self.layout(space).ids(block)
        if not isinstance(ids, slice):
            return ids[part]
        span = range(ids.start, ids.stop)[part]
        return np.arange(span.start, span.stop, dtype=INT32)

    def whole(self, node: Node) -> np.ndarray:
        """All the rows, in the caller's order. Every rank must ask for a value that is cut."""
        stored, sizes = unshaped(node), self._session.sizes
        if stored is not node:
            return self.whole(stored).reshape(node.array_shape(sizes))
        if node.op is SIZE:
            return np.array(sizes[node.attrs["space"].root], node.dtype)
        if node.op is ROW_ID and node not in self.held:
            return np.arange(sizes[space_of(node)], dtype=INT32)
        if node.op is INPUT and node not in self.held:
            self.held[node] = on_host(self._binding.arrays[node.attrs["port"]])
        if not isinstance(blocks := self.held[node], dict):
            return blocks
        array, layout = np.empty(node.array_shape(sizes), node.dtype), self.layout(space_of(node))
        parts: Any = ((layout.ids(n), on_host(part_of(x, ALL))) for n, x in blocks.items())
        ranks = self._session.ranks
        for theirs in ranks.gathered(list(parts), is_large=True) if ranks.size > 1 else [parts]:
            for ids, rows in theirs:
                array[ids] = rows
        return array

    def put(self, node: Node, block: int, rows: Any, part: slice = ALL) -> None:
        blocks, carrier = self.held[node], self._session.carrier
        count = self.layout(space_of(node)).size(block)
        if rows.shape[0] == count:
            blocks[block] = carrier.kept(rows)
            return
        if block not in blocks:
            blocks[block] = carrier.empty((count, *node.shape), node.dtype)
        carrier.write(blocks[block], part, rows)


def part_of(block: Block, part: slice) -> Any:
    return block if isinstance(block, Placed) else block[part]


class Totals:
    """The states of a phase's totals: merged from block to block, and then from rank to rank."""

    def __init__(self) -> None:
        self._states: dict[Node, tuple[Total, Local, list[np.ndarray]]] = {}

    def add(self, local: Local, outputs: Sequence[Block], ids: Callable[[], np.ndarray]) -> None:
        """`ids()` gives the original ids of the rows that `outputs` came from."""
        for total in local.totals:
            state = [np.asarray(outputs[position]) for position in total.outputs]
            if isinstance(total.reducer, reducers.Winner):
                known = np.append(ids(), INT32.type(reducers.NO_WINNER))
                state[-1] = np.asarray(known[np.minimum(state[-1], len(known) - 1)])
            if total.node in self._states:
                state = _merged(total, local, self._states[total.node][2], state)
            self._states[total.node] = total, local, state

    def finished(self, ranks: Ranks) -> dict[Node, np.ndarray]:
        sums = {n: s[0] for n, (t, _, s) in self._states.items() if t.reducer is reducers.SUM}
        results = dict(zip(sums, ranks.summed(list(sums.values()))))
        for node, (total, local, own) in self._states.items():
            if node not in sums:
                state, *others = ranks.gathered(own)
                for other in others:
                    state = _merged(total, local, state, other)
                results[node] = state[-1]
        return results


def _merged(
    total: Total, local: Local, first: list[np.ndarray], second: list[np.ndarray]
) -> list[np.ndarray]:
    if total.reducer is reducers.SUM:  # the evaluator's overhead would exceed the work
        with np.errstate(all="ignore"):
            return [np.asarray(first[0] + second[0])]
    inputs, merged = merging(total, local.outputs)
    return evaluate(merged, dict(zip(inputs, [*first, *second])), {})
