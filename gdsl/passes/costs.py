"""The cost model: where a product runs, and whether a value is stored or computed again.

Costs are rough cycles of one core for one row. Only shapes enter, never sizes or where the user
wrote something, so a plan serves every graph.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.products import CONTRACTIONS, LINEAR, OUTER, ROW_OUTER, dimensions, multiply_adds
from gdsl.ir.relations import GATHER, TOTAL
from gdsl.passes.compared import compared_values
from gdsl.passes.kernels import GROUPED, cone, is_private
from gdsl.passes.memory import row_bytes

_MULTIPLY_ADDS_A_CYCLE, _ELEMENTS_A_CYCLE, _BYTES_A_CYCLE = 16, 16, 4
_SLOW_OP = 8  # times the cost of an addition, as for `exp`
_SCATTERED_ROW = 32  # cycles that an edge's stored row costs whatever its width
_UNCACHED = 2  # how much longer it takes to read a row that is far from the last
_FREE = (rows.RESHAPE, rows.BROADCAST, rows.SLICE)
_NEVER_KEPT = (rows.RESHAPE, ROW_OUTER)  # the second exists only as a step of its sum
_FAST = (ew.add, ew.subtract, ew.multiply, ew.mul_no_nan, ew.negative, ew.where, ew.maximum)

_TINY = 16  # elements of a weight
_LEAST_DEPTH, _LEAST_WEIGHT, _LEAST_TOTAL = 8, 128, 257  # for a tile of edges to pay
# Short of all these, work on an edge is always done again, so that it takes no memory.
_MOST_GATHERS, _MOST_OPS, _LARGEST_OP = 6, 100, 1023
_MOST_PASSES = 4  # that are counted for one value
_DEEPEST = 96  # ops, one after another, in a kernel
_MOST_READ = 4  # times its own size that recomputing a vertex value may read

_Pass = tuple[int, Node | None]  # how many passes come before it, and the index that it follows


def fits_registers(product: Node) -> bool:
    """Whether it is best done one row at a time."""
    k, n = dimensions(product)
    least = _LEAST_WEIGHT if product.op is LINEAR else _LEAST_TOTAL
    is_narrow = product.args[0].on_edges and (k < _LEAST_DEPTH or k * n < least)
    return min(k, n) <= 1 or k * n <= _TINY or is_narrow


def goes_to_blas(node: Node, device: str) -> bool:
    """Whether it is a product of whole arrays. The CPU does those on the edges in tiles."""
    return node.op in (LINEAR, OUTER) and not (node.args[0].on_edges and device == "cpu")


def kept_on_edges(
    order: Sequence[Node], stored: set[Node], late: Collection[Node] = (), thrift: int = 1
) -> set[Node]:
    """Edge values that several passes need, and that cost more to compute again than to store.

    `late` inputs come only after the other work is done. `thrift` makes storing dearer.
    """
    stored = stored | (exact := compared_values(order))
    narrows, kept = _funnels(order, stored), set[Node]()
    # What is kept spares the later passes all the work before it, so the choice is made twice.
    for _ in range(2):
        if not (kept := _dear(order, stored, _passes(order, stored, kept, late), narrows, thrift)):
            break
    return kept | exact


def _dear(
    order: Sequence[Node],
    stored: set[Node],
    passes: dict[Node, frozenset[_Pass]],
    narrows: dict[Node, Node | None],
    thrift: int,
) -> set[Node]:
    kept: set[Node] = set()

    def has_buffer(node: Node) -> bool:
        return node in stored or node in kept or not node.on_edges

    for node in order:
        if node not in passes or node in stored or not node.op.rowwise or not node.is_float:
            continue
        if (
            node.op in (*_FREE, ROW_OUTER)
            or is_private(node)
            or (again := _count(passes[node]) - 1) < 1
        ):
            continue
        if (later := narrows.get(node)) and later.size <= node.size and later.is_float:
            continue  # storing that one saves more, for no more memory
        work = cone([node], has_buffer)
        read = [_cycles(row_bytes(x)) for x in work.here if x.on_edges and x.is_float]
        own = _cycles(row_bytes(node))
        storing = (2 + again) * own + _SCATTERED_ROW  # a write also reads its cache line
        computed = [x for x in work.nodes if x.on_edges and x not in work.here]
        is_dear = not kept.isdisjoint(work.here) or _is_heavy(computed, work.here)
        # A pass is likely to read one of those rows anyway.
        computing = sum(map(_work, computed)) + _UNCACHED * (sum(read) - max(read, default=0))
        # As for an edge's gradient, which is summed at both ends: storing it spares an earlier one.
        at_once = len({depth for depth, _ in passes[node]}) == 1
        spares = at_once and any(
            x.size >= node.size and _count(passes[x] | passes[node]) == again + 1
            for x in kept.intersection(work.here)
        )
        if spares or (is_dear and again * computing > thrift * storing):
            kept.add(node)
    return kept


def _cycles(size: int) -> float:
    return size / _BYTES_A_CYCLE


def _work(node: Node) -> float:
    if node.op is LINEAR:
        return multiply_adds(node) / _MULTIPLY_ADDS_A_CYCLE
    if node.op in _FREE:
        return 0
    is_slow = isinstance(node.op, ew.Elementwise) and node.op not in _FAST and node.is_float
    size = node.args[0].size if isinstance(node.op, rows.Fold) else node.size
    return max(size / _ELEMENTS_A_CYCLE, 1) * (_SLOW_OP if is_slow else 1)


def _is_heavy(computed: Sequence[Node], loaded: Sequence[Node]) -> bool:
    gathers = sum(x.op is GATHER and x.size > 1 for x in computed)
    has_product = any(x.op in CONTRACTIONS and x.on_edges for x in (*computed, *loaded))
    is_large = len(computed) > _MOST_OPS or any(x.size > _LARGEST_OP for x in computed)
    return has_product or is_large or gathers > _MOST_GATHERS


def _passes(
    order: Sequence[Node], stored: set[Node], kept: set[Node], late: Collection[Node]
) -> dict[Node, frozenset[_Pass]]:
    """The passes that would need each edge value, if only `stored` and `kept` ones were."""
    before: dict[Node, int] = {}
    for node in order:
        waits = (before[x] + (x.op in (*GROUPED, TOTAL, OUTER)) for x in node.args)
        before[node] = len(order) if node in late else max(waits, default=0)
    found: dict[Node, frozenset[_Pass]] = {}
    for node in reversed(order):
        needs = found.get(node, frozenset())
        if node in stored or node in kept or node.op in GROUPED:
            own = frozenset([(before[node], node.args[0] if node.op in GROUPED else None)])
            found |= {node: needs | own} if node in kept else {}
            needs = own
        for arg in node.args:
            if arg.on_edges and len(known := found.get(arg, frozenset())) < 2 * _MOST_PASSES:
                found[arg] = known | needs
    return found


def _count(passes: frozenset[_Pass]) -> int:
    """Work that follows no index can join a pass that does."""
    grouped = [depth for depth, index in passes if index]
    return min(len(grouped) + sum(depth not in grouped for depth, _ in passes), _MOST_PASSES)


def _funnels(order: Sequence[Node], stored: set[Node]) -> dict[Node, Node | None]:
    """For each edge value, the first that all its uses pass through: its post-dominator."""
    found: dict[Node, Node | None] = {}
    places = {node: place for place, node in enumerate(order)}
    for node in reversed(order):
        is_plain = node.on_edges and node.op.rowwise and node not in stored and not is_private(node)
        for arg in (arg for arg in node.args if arg.on_edges):
            first, second = (node if is_plain else None), found.get(arg, node if is_plain else None)
            while first and second and first is not second:
                if places[first] < places[second]:
                    first = found.get(first)
                else:
                    second = found.get(second)
            found[arg] = first and second
    for node in reversed(order):  # a mere rearrangement is never stored, so look past it
        if (later := found.get(node)) and later.op in _FREE:
            found[node] = found.get(later)
    return found


def kept_on_vertices(order: Sequence[Node], stored: set[Node]) -> set[Node]:
    """Vertex values to compute once, as early as can be, and to store if another kernel asks.

    Otherwise a sum over all the layers of a deep model would keep every term alive until its end.
    """
    users = collections.defaultdict(list)
    for node in order:
        for arg in node.args:
            users[arg].append(node)
    kept: set[Node] = set()
    loads: dict[Node, set[Node]] = {}
    for node in order:
        if node.space is None or node.on_edges:
            continue
        loads[node] = {node}
        if node.op.rowwise and node not in stored:
            needed = set().union(*(loads.get(arg, ()) for arg in node.args))
            read = sum(load.size for load in needed)
            running_sum = node.op is ew.add and [user.op for user in users[node]] == [ew.add]
            dear = read > _MOST_READ * node.size or (running_sum and read >= 2 * node.size)
            if dear and len(needed) > 1 and node.op not in _NEVER_KEPT and not is_private(node):
                kept.add(node)
            else:
                loads[node] = needed
    return kept


def kept_in_long_chains(order: Sequence[Node], placed: set[Node]) -> set[Node]:
    """A loop of many turns is cut up, so that its kernels compile quickly and repeat each other."""
    depths: dict[Node, int] = {}
    kept: set[Node] = set()
    for node in order:
        if node.op.rowwise and node not in placed:
            depth = 1 + max(depths.get(arg, 0) for arg in node.args)
            if depth > _DEEPEST and node.op not in (*_FREE, ROW_OUTER) and not is_private(node):
                kept.add(node)
            else:
                depths[node] = depth
    return kept
