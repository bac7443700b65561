"""Demand analysis: which rows of each value have to be computed.

Two things save rows. A value may be *read* only at some, as `out` is by `out[ids]`. Or it may be
zero outside some, its *support*, as the gradient of `out` is then, and rows that are only combined
with those zeros are not read. Supports propagate forward from the inputs, and reads backward from
the outputs.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import Node, walk
from gdsl.ir.leaves import CONSTANT, INPUT, ROW_ID, SIZE, Port
from gdsl.ir.products import LINEAR, OUTER, ROW_OUTER, TYPED
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, VIEW, is_end
from gdsl.passes.compared import compared_values
from gdsl.passes.memory import row_bytes
from gdsl.passes.pruning.row_sets import Rows, RowSets

_KEEP_ZEROS = (
    ew.add, ew.subtract, ew.negative, ew.CAST, rows.SUM, rows.RESHAPE, rows.BROADCAST,
    rows.TRANSPOSE, rows.SLICE, rows.PAD, rows.CONCAT,
)  # fmt: skip
_WIDEST_COPIED = 32  # bytes
_EARLY = INPUT, CONSTANT, SIZE, ROW_ID, GATHER, VIEW  # and all that works row by row


class RowWrite(NamedTuple):
    """A state's new value, where that is `where(changed, new, old)` and few rows are changed."""

    changed: Node
    new: Node
    old: Node
    rows: Rows


class Demand:
    """`homes` has the sets of rows on which each value is computed, with the outputs first."""

    def __init__(
        self, outputs: Sequence[Node], states: Sequence[Port] = (), fixed_only: bool = False
    ) -> None:
        """The last outputs are new values of `states`, of which single rows can be written.

        With `fixed_only`, ids that may differ from call to call save nothing.
        """
        self.outputs, self.sets, self._fixed_only = outputs, RowSets(), fixed_only
        self.is_known = functools.cache(self._is_known)
        order = walk(outputs)
        self.supports: dict[Node, Rows] = {}
        for node in order:
            if node.space and (support := self._support(node)):
                self.supports[node] = support
        first = len(outputs) - len(states)
        writes = {first + i: self._row_write(outputs[first + i], x) for i, x in enumerate(states)}
        self.writes = {position: write for position, write in writes.items() if write}
        self._exposed = _winners_read_as_numbers(order, outputs)
        self._compared = compared_values(order)
        self.homes: dict[Node, dict[Rows | None, None]] = {}
        reads: dict[Node, dict[Rows | None, None]] = collections.defaultdict(dict)
        for position, output in enumerate(outputs):
            write = self.writes.get(position)
            for node in write[:3] if write else [output]:
                reads[node][write.rows if write else None] = None
        for node in reversed(walk(list(reads))):
            wanted = reads[node] if self._is_recomputed(node) else [self.sets.union(reads[node])]
            self.homes[node] = dict.fromkeys(self._home_for(node, x) for x in wanted)
            for home in self.homes[node]:
                for arg, needed in zip(node.args, self.needs(node, home)):
                    reads[arg][needed if arg.space else None] = None

    def home(self, node: Node, wanted: Rows | None) -> Rows | None:
        """Where `node` is computed for a user that reads these rows."""
        if self._is_recomputed(node):
            return self._home_for(node, wanted)
        return next(iter(self.homes[node]))

    def needs(self, node: Node, home: Rows | None) -> list[Rows | None]:
        """The rows that it reads of each argument."""
        op, args = node.op, node.args
        if op is GATHER:
            table, index = args
            is_pruned = table.space and self.is_known(index) and not self.is_in_place(table)
            return [self.sets.image(index, home, table.space) if is_pruned else None, home]  # type: ignore[arg-type]
        if op in (REDUCE, SCAN):
            targets, edges = self.ends_of(node, home)
            on_edges = 2 + node.attrs["reducer"].arity
            return [edges] * on_edges + [targets] * (len(args) - on_edges)
        if op is TYPED:
            return [home, home, None]
        if op is OUTER and args[0].space is args[1].space:
            return [self.supports.get(args[1]) or self.supports.get(args[0])] * 2
        if op is TOTAL and _is_sum(node):
            return [self.supports.get(args[0])]
        return [home if op.rowwise else None] * len(args)

    def ends_of(self, node: Node, home: Rows | None) -> tuple[Rows | None, Rows | None]:
        """The rows that a reduction or a scan runs for, and the edges that it visits."""
        index, space, sets = node.args[0], node.attrs["space"].root, self.sets
        if not self.is_known(index):
            return None, None
        if node.op is SCAN:
            return (home.preimage.targets, home) if home and home.preimage else (None, None)
        nonzero = self.supports.get(node.args[2]) if _is_sum(node) else None
        if nonzero and sets.covers(home, sets.image(index, nonzero, space)):
            return home, nonzero
        return home, sets.preimage(index, home)

    def is_in_place(self, table: Node) -> bool:
        """Whether its rows are already in memory, if need be under the ids of a lookup."""
        is_lookup = table.op is GATHER and _is_given(table.args[0]) and self.is_known(table.args[1])
        return is_lookup or _is_given(table)

    def _is_known(self, index: Node) -> bool:
        """Whether these ids can be had before the program's own kernels run."""
        if index.space is None or (self._fixed_only and not index.fixed):
            return False
        return all((x.op.rowwise or x.op in _EARLY) and not x.is_float for x in walk([index]))

    def _is_recomputed(self, node: Node) -> bool:
        """Whether each user computes its own rows of it. Any other is computed once, for all."""
        if node.op in (INPUT, VIEW, ROW_ID, rows.BROADCAST):
            return True
        if node.op is GATHER and _is_given(node.args[0]):
            return True
        is_cheap = node.op is GATHER or (node.op.rowwise and node.op is not LINEAR)
        return node.on_edges and is_cheap and node not in self._compared

    def _home_for(self, node: Node, wanted: Rows | None) -> Rows | None:
        op, support = node.op, self.supports.get(node)
        if node.space is None or node in self._exposed:
            return None
        if op in (REDUCE, SCAN, TYPED) and not self.is_known(node.args[0]):
            return None
        if op is SCAN:  # it needs all the edges of a vertex, or none
            index, space = node.args[0], node.attrs["space"].root
            return self.sets.preimage(index, self.sets.image(index, wanted, space))
        if not (op.rowwise or op in (INPUT, ROW_ID, VIEW, GATHER, REDUCE, TYPED)):
            return None
        # A sum writes its zeros for less than it would cost to spread its rows out afterwards.
        if support is None or op in (REDUCE, ew.add, ew.subtract):
            return wanted
        return support if self.sets.covers(wanted, support) else wanted

    def _support(self, node: Node) -> Rows | None:
        """Outside it the other arguments may hold anything, even NaN. Weights count as finite."""
        op, args, found = node.op, node.args, self.supports
        if op is REDUCE and _is_sum(node) and self.is_known(args[0]):
            return self.sets.image(args[0], found.get(args[2]), node.attrs["space"].root)
        if found.keys().isdisjoint(args):
            return None
        if op is GATHER:
            return self.sets.preimage(
                args[1], found.get(args[0]) if self.is_known(args[1]) else None
            )
        if op is TYPED:
            return found.get(args[1])
        first = next(found[x] for x in args if x in found)
        numbers = [number for number in map(rows.uniform_value, args) if number is not None]
        scales = op is ew.multiply and numbers and math.isfinite(numbers[0])
        if op in (ew.mul_no_nan, ROW_OUTER) or scales or _is_gradient_product(node):
            return first
        if op is ew.and_ or (op is ew.less and numbers == [0]):
            return first
        terms = args[1:] if op is ew.where else args if op in _KEEP_ZEROS else ()
        nonzero = [found.get(x) for x in terms if rows.uniform_value(x) != 0]
        return self.sets.union(nonzero) if nonzero else None

    def _row_write(self, value: Node, state: Port) -> RowWrite | None:
        checks = []
        while value.op is ew.where and value.args[0].size == 1 and _reads(value.args[2], state):
            checks.append(rows.reshape(value.args[0], ()))  # a failed check holds the write back
            value = value.args[1]
        if value.op is not VIEW or (value := value.args[0]).op is not ew.where:
            return None
        changed, new, old = value.args
        if changed not in self.supports or not _reads(old, state) or old.type != value.type:
            return None
        if checks:
            new = ew.where(ew.all_of(checks), new, old)
        return RowWrite(changed, new, old, self.supports[changed])

    def used_sets(self) -> Iterator[Rows]:
        yield from (write.rows for write in self.writes.values())
        for node, homes in self.homes.items():
            for home in homes:
                yield from filter(None, [home, *self.needs(node, home)])

    def copied(self) -> Iterator[Node]:
        """All from which a selection may have to make an input of the pruned program."""
        for node, homes in self.homes.items():
            index = (
                node.args[node.op is GATHER] if node.op in (GATHER, REDUCE, SCAN, TYPED) else None
            )
            if index and self.is_known(index):
                yield index
            elif node.op is INPUT and any(homes) and is_copied(node):
                yield node


def is_copied(given: Node) -> bool:
    """Whether the selection picks its rows. Kernels can then read a sorted copy of them."""
    is_constant = given.attrs["port"].kind == "fixed"
    return is_end(given) or (is_constant and given.on_edges and row_bytes(given) <= _WIDEST_COPIED)


def _reads(node: Node, state: Port) -> bool:
    node = node.args[0] if node.op is VIEW else node
    return node.op is INPUT and node.attrs["port"] is state


def _is_gradient_product(node: Node) -> bool:
    """Rows times a weight, as autodiff makes it, or in the form of any small product."""
    if node.op is ew.multiply:
        x, weight = node.args
        return weight.space is None and len(weight.shape) == 2 and x.shape[2:] == (1,)
    return node.op is LINEAR and node.attrs["derived"]


def _is_sum(node: Node) -> bool:
    return node.attrs["reducer"] is reducers.SUM


def _is_given(node: Node) -> bool:
    return node.op in (INPUT, VIEW)


def winner_compared(node: Node) -> Node | None:
    """In `winner[end] == e`, which gives the gradient of a maximum to one edge: that reduction."""
    if node.op is not ew.equal or node.args[1].op is not ROW_ID or node.args[0].op is not GATHER:
        return None
    winner, index = node.args[0].args
    return winner if _is_winner(winner) and winner.args[0] is index else None


def _is_winner(node: Node) -> bool:
    return node.op is REDUCE and isinstance(node.attrs["reducer"], reducers.Winner)


def _winners_read_as_numbers(order: Sequence[Node], outputs: Sequence[Node]) -> set[Node]:
    """A winner is a position among the edges that were visited, so these must visit them all."""
    read = set(outputs)
    for node in reversed(order):
        if not winner_compared(node) and (node.op is not GATHER or node in read):
            read.update(node.args)
    return set(filter(_is_winner, read))
