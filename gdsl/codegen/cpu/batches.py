"""Products that stay on the edges, run on a batch of edges at a time.

One row times a weight loads the whole weight, and one row's share of a weight's gradient loads and
stores the whole total. A batch shares those loads, and its rows stay in the cache.

    for each edge:
        if the batch is used up:         it may span several vertices
            for each stage:
                for the next edges: compute the stage's operands, and keep what is needed later
                multiply them by their weights, in register blocks
        the rest of the edge's work, reading its place in the batch
        hold the two sides of each outer product, and add them to its total when enough are held
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gdsl.codegen.cpu import blocks
from gdsl.codegen.cpu.values import Scratch, Values, fits_registers
from gdsl.codegen.loops import LoopNest, State
from gdsl.codegen.source import Writer
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.relations import GATHER
from gdsl.passes.factors import unwrapped
from gdsl.passes.kernels import cone

EDGES = 24
_HELD = 48
_LEAST_DEPTH, _LEAST_WEIGHT = 8, 128  # below these, one row at a time is as fast
_LEAST_TOTAL = 512
_FREE = (GATHER, rows.RESHAPE, rows.BROADCAST)  # to repeat in a later stage

Places = dict[Node, tuple[str, str]]


class Product(NamedTuple):
    """`result` is the rows of `left` times `weight`."""

    result: Node
    left: Node
    weight: Node


class Outer(NamedTuple):
    """A sum of the products of `left`, (rows, k, 1), and `right`, (rows, 1, n)."""

    left: Node
    right: Node
    zero_wins: bool


class Stage(NamedTuple):
    nodes: list[Node]
    earlier: list[Node]  # those of them that an earlier stage has kept
    products: list[Product]


def _product(node: Node) -> Product | None:
    """The form that `passes.expand` gives a product."""
    if node.op is not rows.SUM or node.attrs["axis"] != 1 or node.args[0].op is not ew.multiply:
        return None
    weight, left = sorted(node.args[0].args, key=lambda x: x.space is not None)
    if weight.space or not left.space or len(weight.shape) != 2:
        return None
    k, n = weight.shape
    if left.shape[1:] != (k, 1) or n == 1 or k < _LEAST_DEPTH or k * n < _LEAST_WEIGHT:
        return None
    return Product(node, unwrapped(left), weight)


def _outer(term: Node, summed: bool = False) -> Outer | None:
    op, args = term.op, term.args
    if op is rows.RESHAPE and not summed:
        return _outer(args[0])
    if op is rows.SUM and not summed and term.attrs["axis"] == 0 and len(term.shape) == 3:
        return _outer(args[0], summed=True)
    if op is ew.where and args[0].size == 1 and rows.uniform_value(args[2]) == 0:
        if args[1].size != term.size or not (inner := _outer(args[1], summed)):
            return None
        left, right = (ew.where(rows.reshape(args[0], ()), side, 0) for side in inner[:2])
        return inner._replace(left=left, right=right)
    if op not in (ew.multiply, ew.mul_no_nan):
        return None
    narrow, wide = sorted(args, key=lambda x: x.size)
    if narrow.size == 1:
        inner = _outer(wide, summed) if op is ew.multiply else None
        if not inner or inner.zero_wins:
            return None
        return inner._replace(right=ew.multiply(inner.right, rows.reshape(narrow, ())))
    *lead, k, n = (1, 1, *term.shape)[-3:]
    if term.size != (lead[0] if summed else 1) * k * n:
        return None
    for left, right in (args, args[::-1]):
        shapes = [(1, 1, *x.shape)[-3:] for x in (left, right)]
        if shapes == [(*lead, k, 1), (*lead, 1, n)] and left.space and right.space:
            left, right = map(rows.reshape, (left, right), shapes)
            return Outer(left, right, op is ew.mul_no_nan)
    return None


def _held(state: State) -> Outer | None:
    step, total = state.stepped, state.current
    if step.op is not ew.add or step.args[0] is not total or step.args[1].size != total.size:
        return None
    is_wide = total.is_float and total.size >= _LEAST_TOTAL and not fits_registers(total)
    return _outer(step.args[1]) if is_wide else None


class Batches:
    """The stages of a loop's body. `rest` is what remains, and steps the `states` that are left."""

    def __init__(
        self,
        out: Writer,
        scratch: Scratch,
        nest: LoopNest,
        stores: Sequence[Node],
        states: Sequence[State],
    ) -> None:
        self._out, self._scratch = out, scratch
        self.outers = {s: outer for s in states if (outer := _held(s)) and not nest.is_scan}
        self.states = [state for state in states if state not in self.outers]
        sides = [side for outer in self.outers.values() for side in outer[:2]]
        roots = [*stores, *(state.stepped for state in self.states), *sides]
        work = [] if nest.is_scan else nest.work(roots)  # it may run backwards
        waiting = {x: p for x in work if not nest.is_loaded(x) and (p := _product(x))}
        done: set[Node] = set()

        def stage(ends: Sequence[Node], products: list[Product]) -> Stage:
            work = cone(ends, lambda x: nest.is_loaded(x) or x in done)
            found = Stage(work.nodes, [x for x in work.nodes if x in done], products)
            computed = (x for x in work.nodes if x.space and x.op.rowwise and x not in work.here)
            done.update(x for x in computed if x.op not in _FREE)
            done.update(product.result for product in products)
            return found

        self.stages: list[Stage] = []
        while waiting:
            ready = [p for p in waiting.values() if waiting.keys().isdisjoint(nest.work([p.left]))]
            self.stages.append(stage([product.left for product in ready], ready))
            waiting = {x: product for x, product in waiting.items() if x not in done}
        self.rest = stage(roots, [])
        kept = [x for stage in (*self.stages, self.rest) for x in stage.earlier]
        kept += [x for stage in self.stages for product in stage.products for x in product[:2]]
        self._rows = {x: scratch.row(x, EDGES).pointer for x in dict.fromkeys(kept)}

    def enter(self, values: Values, stage: Stage, place: str) -> Places:
        """Load what earlier stages kept for an edge. Returns where this one keeps its own."""
        places = {x: (self._rows[x], f"{place} * {x.size}") for x in stage.nodes if x in self._rows}
        for node in stage.earlier:
            values.load(node, *places.pop(node))
        return places

    def multiply(self, values: Values, stage: Stage, edges: str) -> None:
        out = self._out
        for result, left, weight in stage.products:
            (k, n), lead = weight.shape, result.shape[0]
            last = edges if lead == 1 else f"{edges} * {lead}"
            arrays = self._rows[result], self._rows[left], values.address(weight)
            of = blocks.Operands(*arrays, f"{k}", "1", f"{k}", last, accumulates=False)
            out.quote(result.line)
            with out.block(f"for block in range(0, {last}, {blocks.BLOCK_ROWS})"):
                blocks.write_block(out, of, n, result.dtype, "")

    def hold(self, values: Values, states: Sequence[State], is_last: str) -> None:
        """Step those of `states` that are outer products. They are complete once `is_last`."""
        out, outers = self._out, {s.current: self.outers[s] for s in states if s in self.outers}
        if not outers:
            return
        held = out.names.new("held")
        out.at_top(f"{held} = 0")
        sides = dict.fromkeys(unwrapped(x) for outer in outers.values() for x in outer[:2])
        arrays = {side: self._scratch.row(side, _HELD).pointer for side in sides}
        for side, array in arrays.items():
            values.store(side, array, f"{held} * {side.size}")
        out.line(f"{held} += 1")
        with out.block(f"if {held} == {_HELD} or {is_last}"):
            for total, outer in outers.items():
                left, right = (arrays[unwrapped(side)] for side in outer[:2])
                lead, k, _ = outer.left.shape
                depth = held if lead == 1 else f"{held} * {lead}"
                of = blocks.Operands(
                    values.address(total), left, right, "1", f"{k}", depth, f"{k}", accumulates=True
                )
                self._add(of, outer)
            out.line(f"{held} = 0")

    def _add(self, of: blocks.Operands, outer: Outer) -> None:
        out, k, n = self._out, outer.left.shape[1], outer.right.shape[2]

        def in_blocks() -> None:
            with out.block(f"for block in range(0, {k}, {blocks.BLOCK_ROWS})"):
                blocks.write_block(out, of, n, outer.left.dtype, "")

        if not outer.zero_wins:
            return in_blocks()
        failed = out.assign("failed", "0")
        for array, width in ((of.left, k), (of.right, n)):
            lanes = next(lanes for lanes in (32, 8, 4, 2, 1) if width % lanes == 0)
            with out.block(f"for p in range(0, {of.depth} * {width}, {lanes})"):
                out.line(f"{failed} |= not_finite(load({array}, p, {lanes}))")
        with (
            out.block(f"if {failed}"),
            out.block(f"for p in range({of.depth} * {k})"),
            out.block(f"for column in range(0, {n}, {lanes})"),
        ):
            right = f"load({of.right}, p // {k} * {n} + column, {lanes})"
            at = f"{of.result}, p % {k} * {n} + column"
            out.line(
                f"store({at}, load({at}, {lanes}) + mul_no_nan(load({of.left}, p, 1), {right}))"
            )
        with out.block("else"):
            in_blocks()
