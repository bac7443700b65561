"""Products on the edges, run on a tile of edges at a time.

One row times a weight would load the whole weight, and one row's share of a weight's gradient would
load and store the whole total. A tile shares those loads, and its rows stay in the cache.

    for each edge:
        if the tile is used up:         it may span several vertices, but never two types
            for each stage:
                for the next edges: compute the stage's operands, and keep what is needed later
                multiply them, as matrices
        the rest of the edge's work, reading its place in the tile
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cpu import blocks
from gdsl.codegen.cpu.values import Scratch, Values
from gdsl.codegen.loops import LoopNest, State
from gdsl.codegen.source import Writer
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.products import LINEAR, TYPED, dimensions
from gdsl.ir.relations import GATHER
from gdsl.passes.kernels import cone
from gdsl.passes.memory import row_bytes

_CACHED_BYTES = 3 << 17  # of a tile's rows
_FEWEST_EDGES, _MOST_EDGES = 48, 192
_FREE = (GATHER, rows.RESHAPE, rows.BROADCAST)  # to repeat in a later stage

Places = dict[Node, tuple[str, str]]


class Stage(NamedTuple):
    nodes: list[Node]
    earlier: list[Node]  # those of them that an earlier stage has kept
    products: list[Node]
    outers: list[State]


def _left(product: Node) -> Node:
    return product.args[product.op is TYPED]


class Batches:
    """A loop body split into tile stages. `rest` is the remaining work, which steps `states`."""

    def __init__(
        self,
        out: Writer,
        scratch: Scratch,
        nest: LoopNest,
        stores: Sequence[Node],
        states: Sequence[State],
    ) -> None:
        self._out, self.states = out, [state for state in states if not state.outer]
        roots = [*stores, *(state.stepped for state in self.states)]
        outers = [state for state in states if state.outer]
        work = nest.work([*roots, *(side for state in outers for side in state.outer)])
        waiting = [x for x in work if x.op in (LINEAR, TYPED) and not nest.is_loaded(x)]
        # Whether a weight or a total changes with the segment.
        self.is_typed = any(x.op is TYPED for x in waiting) or any(
            state.outer for state in nest.reductions.states
        )
        done: set[Node] = set()

        def is_ready(*operands: Node) -> bool:
            return set(waiting).isdisjoint(cone(operands, is_known).nodes)

        def is_known(node: Node) -> bool:
            return nest.is_loaded(node) or node in done

        def stage(ends: Sequence[Node], products: list[Node], outers: list[State]) -> Stage:
            work = cone(ends, is_known)
            found = Stage(work.nodes, [x for x in work.nodes if x in done], products, outers)
            computed = (x for x in work.nodes if x.space and x.op.rowwise and x not in work.here)
            done.update(x for x in computed if x.op not in _FREE)
            done.update(products)
            return found

        self.stages: list[Stage] = []
        operands: list[Node] = []
        while waiting or outers:
            products = [x for x in waiting if is_ready(_left(x))]
            ready = [state for state in outers if is_ready(*state.outer)]
            ends = [*map(_left, products), *(side for state in ready for side in state.outer)]
            operands += [*ends, *products]
            self.stages.append(stage(ends, products, ready))
            waiting = [x for x in waiting if x not in products]
            outers = [state for state in outers if state not in ready]
        self.rest = stage(roots, [], [])
        earlier = (x for stage in (*self.stages, self.rest) for x in stage.earlier)
        kept = dict.fromkeys([*earlier, *operands])
        fitting = _CACHED_BYTES // max(sum(map(row_bytes, kept)), 1) // 24 * 24
        shapes = [(*dimensions(x), x.dtype) for stage in self.stages for x in stage.products]
        shapes += [(x.current.size, 1, x.current.dtype) for x in states if x.outer]
        # BLAS copies the weight for each call, which only a long tile repays.
        in_blocks = all(blocks.fits_cache(*shape) for shape in shapes)
        self.edges = min(max(fitting, _FEWEST_EDGES), _MOST_EDGES) if in_blocks else _MOST_EDGES
        self._products = sum(len(x.products) + len(x.outers) for x in self.stages)
        self._prefetches: list[list[str]] = []
        self._end = self._next_tile = ""
        self._rows = {x: scratch.row(x, self.edges).pointer for x in kept}

    def enter(self, values: Values, stage: Stage, place: str) -> Places:
        """Load what earlier stages kept for an edge. Returns where this one keeps its own."""
        places = {x: (self._rows[x], f"{place} * {x.size}") for x in stage.nodes if x in self._rows}
        for node in stage.earlier:
            values.load(node, *places.pop(node))
        return places

    def prefetch(self, statements: Sequence[str], end: str) -> None:
        """Share out among the products what the next tile, which stops at `end`, reads and writes.

        A product waits for no memory, so those rows come meanwhile. `statements` use `ahead`.
        """
        self._prefetches = [list(statements[i :: self._products]) for i in range(self._products)]
        self._end = end

    def _spread(self, rows: int, n: int, dtype: np.dtype) -> str:
        """What a product of at most so many rows does before each of its blocks."""
        if not (self._prefetches and (statements := self._prefetches.pop(0))):
            return ""
        fetched = self._out.assign("fetched", self._next_tile)
        goal = self._out.assign(
            "goal", f"{fetched} + smaller({self.edges}, {self._end} - {fetched})"
        )
        share = -(-self.edges // (-(-rows // blocks.BLOCK_ROWS) * blocks.passes(n, dtype)))
        loop = f"for ahead in range({fetched}, smaller({fetched} + {share}, {goal})):"
        return "\n".join([loop, *(f"    {x}" for x in statements), f"{fetched} += {share}"])

    def multiply(
        self,
        values: Values,
        stage: Stage,
        first: str,
        edges: str,
        typed_weight: Callable[[Node], str],
    ) -> None:
        self._next_tile = f"{first} + {edges}"
        # A Gaussian basis is full of subnormals, and each costs some processors a hundred cycles.
        mode = self._out.assign("float_mode", "flush_subnormals()")
        for product in stage.products:
            left, (k, n) = _left(product), dimensions(product)
            weight = (
                typed_weight(product) if product.op is TYPED else values.address(product.args[1])
            )
            count = _times(edges, left.size // k)
            of = blocks.Operands(
                self._rows[product], self._rows[left], weight, f"{k}", "1", f"{k}", count, False
            )
            self._out.quote(product.line)
            each = self._spread(self.edges * (left.size // k), n, product.dtype)
            transposed = product.attrs.get("transposed", False)
            blocks.write_product(self._out, of, n, product.dtype, each, transposed)
            if product.attrs.get("zero_wins"):
                self._mend(of, product)
        for state in stage.outers:
            (left, right), (k, _) = state.outer, state.current.shape
            sides, depth = (self._rows[left], self._rows[right]), _times(edges, left.size // k)
            of = blocks.Operands(
                values.address(state.current), *sides, "1", f"{k}", depth, f"{k}", True
            )
            self._add(of, state.current)
        self._out.line(f"set_float_mode({mode})")

    def _not_finite(self, rows: str, *arrays: tuple[str, int]) -> str:
        """Whether any element is, in arrays of these widths."""
        failed = self._out.assign("failed", "0")
        for array, width in arrays:
            # Rows lie end to end. The last load overlaps the one before it.
            lanes, length = min(width, 64), f"{rows} * {width}"
            with self._out.block(f"for p in range(0, {length}, {lanes})"):
                at = f"smaller(p, {length} - {lanes})"
                self._out.line(f"{failed} |= not_finite(load({array}, {at}, {lanes}))")
        return failed

    def _mend(self, of: blocks.Operands, typed: Node) -> None:
        """A row with no gradient takes no NaN from its weight, which may be mere padding."""
        out, (k, n) = self._out, dimensions(typed)
        failed = self._not_finite(of.last, (of.result, n))
        with out.block(f"for p in range({of.last} * {n} if {failed} else 0)"):
            total = out.assign("sum", f"splat({typed.dtype}(0), 1)")
            at = f"p % {n} * {k} + i" if typed.attrs["transposed"] else f"i * {n} + p % {n}"
            with out.block(f"for i in range({k})"):
                factors = f"load({of.left}, p // {n} * {k} + i, 1), load({of.right}, {at}, 1)"
                out.line(f"{total} = {total} + mul_no_nan({factors})")
            out.line(f"store({of.result}, p, {total})")

    def _add(self, of: blocks.Operands, total: Node) -> None:
        """A matrix product makes NaN of zero times infinity, so such a tile takes a slow way."""
        out, (k, n) = self._out, total.shape
        failed = self._not_finite(of.depth, (of.left, k), (of.right, n))
        lanes = next(lanes for lanes in (8, 4, 2, 1) if n % lanes == 0)
        with (
            out.block(f"if {failed}"),
            out.block(f"for p in range({of.depth} * {k})"),
            out.block(f"for column in range(0, {n}, {lanes})"),
        ):
            right = f"load({of.right}, p // {k} * {n} + column, {lanes})"
            at = f"{of.result}, p % {k} * {n} + column"
            term = f"mul_no_nan(load({of.left}, p, 1), {right})"
            out.line(f"store({at}, load({at}, {lanes}) + {term})")
        with out.block("else"):
            blocks.write_product(out, of, n, total.dtype, self._spread(k, n, total.dtype))


def _times(count: str, factor: int) -> str:
    return count if factor == 1 else f"{count} * {factor}"
