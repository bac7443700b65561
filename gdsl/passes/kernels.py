"""The kernel plan: which kernel computes what, and which values get a buffer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gdsl.ir import rows
from gdsl.ir.core import Node, Space, walk
from gdsl.ir.effects import UPDATE
from gdsl.ir.leaves import CONSTANT, INPUT, Port
from gdsl.ir.products import LINEAR, OUTER, TYPED
from gdsl.ir.relations import GATHER, REDUCE, SCAN, TOTAL, VIEW

SMALL_GLOBAL = 64  # elements
CACHED_WEIGHT_BYTES = 3 << 16  # a weight up to this size stays in a CPU core's cache
GROUPED = (REDUCE, SCAN, TYPED)  # they follow their first argument, an index into their `space`


def buffer_of(node: Node) -> Node:
    """The value whose memory `node` shares."""
    while node.op in (VIEW, rows.RESHAPE):
        node = node.args[0]
    return node


def is_given(node: Node) -> bool:
    return node.op in (INPUT, CONSTANT)


def is_large(node: Node) -> bool:
    """Of a global: whether it is too much work for every task to compute for itself."""
    return any(x.size > SMALL_GLOBAL for x in (node, *node.args))


def is_private(node: Node) -> bool:
    """Whether it is only right in the kernel that uses it."""
    return node.attrs.get("private", False)


def dense_operands(node: Node, device: str) -> tuple[Node, Node, bool]:
    """The buffers that a product reads, and whether BLAS transposes the second.

    On the CPU a small weight is transposed beforehand, so that each tile of rows need not do it.
    """
    first, second = node.args
    is_small = second.size * second.dtype.itemsize <= CACHED_WEIGHT_BYTES
    beforehand = device == "cpu" and is_small and node.space is not None
    transposed = node.op is LINEAR and second.op is rows.TRANSPOSE and not beforehand
    return buffer_of(first), buffer_of(second.args[0] if transposed else second), transposed


@dataclasses.dataclass(eq=False)
class Kernel:
    """One pass over the rows of `space`, or over one global row.

    With an `index` it is an *advance*: for each row, a pass over the edges that name it, then an
    epilogue. `on_edges` holds the reductions, totals and stored values that are fed from that inner
    pass, and `on_rows` the totals and stored values of the rows. A dense product is alone in its
    kernel. All that lies between a kernel's members and the buffers it `reads` is recomputed.
    """

    space: Space | None
    index: Node | None = None
    on_edges: list[Node] = dataclasses.field(default_factory=list)
    on_rows: list[Node] = dataclasses.field(default_factory=list)
    reads: dict[Node, None] = dataclasses.field(default_factory=dict)
    writes: list[Node] = dataclasses.field(default_factory=list)
    product: Node | None = None  # its one member, if that goes to BLAS
    by_slot: frozenset[Node] = frozenset()  # edge buffers whose rows lie in this pass's order

    @property
    def members(self) -> list[Node]:
        return [*self.on_edges, *self.on_rows]

    @property
    def task_space(self) -> Space | None:
        """Whose rows the CPU's tasks share."""
        return self.space

    @property
    def grouped_by(self) -> Port:
        """For a pass over edges: the input under which a call holds their grouping."""
        assert self.index is not None
        return self.index.attrs["port"]

    @property
    def kind(self) -> str:
        if self.product:
            return "dense"
        if self.index is None:
            return "global" if self.space is None else "edges" if self.space.edges else "rows"
        return "scan" if self.on_edges and self.on_edges[0].op is SCAN else "advance"


class Leaving(NamedTuple):
    """The out-edges of a frontier, as inputs. Each has one of the `positions`."""

    positions: Space
    starts: Node  # each member's first slot in the graph's grouping
    offsets: Node  # its first position, with the total at the end
    order: Node
    neighbours: Node


@dataclasses.dataclass(eq=False)
class EffectKernel(Kernel):
    """Runs `work` in order, and changes the inputs that it `writes` in place.

    It visits the members of `frontier`, or the edges `leaving` them, or else all of `space`.
    """

    frontier: Node | None = None
    leaving: Leaving | None = None
    work: list[Node] = dataclasses.field(default_factory=list)
    visits_edges: bool = False

    @property
    def members(self) -> list[Node]:
        return [node for node in self.work if node.op is UPDATE]

    @property
    def task_space(self) -> Space | None:
        return self.leaving.positions if self.leaving else self.space

    @property
    def grouped_by(self) -> Port:
        assert self.leaving is not None
        return self.leaving.offsets.attrs["port"]

    @property
    def kind(self) -> str:
        return "functor"


def kernel_name(kernel: Kernel) -> str:
    """After the user's function, and what the kernel does."""
    line = next((node.line for node in kernel.members if node.line), None)
    function = line.function.rpartition(".")[2].strip("<>_") if line else ""
    if kernel.product:
        return f"{function}_{kernel.product.op.name}".lstrip("_")
    by = f"_by_{kernel.index.name}" if kernel.index else ""
    return f"{function}_{kernel.kind}{by}".lstrip("_")


class Plan(NamedTuple):
    kernels: list[Kernel]  # in the order in which they run
    outputs: list[Node]  # each with a buffer of its own


class Cone(NamedTuple):
    """The backward slice of some values: all that must be computed for one row of them."""

    nodes: list[Node]  # in order, with the loads
    here: list[Node]  # buffers that are read at this row
    elsewhere: list[Node]  # buffers that are read at other rows


def cone(roots: Iterable[Node], has_buffer: Callable[[Node], bool]) -> Cone:
    def is_load(node: Node) -> bool:
        return is_given(node) or node.op is VIEW or has_buffer(node)

    def operands(node: Node) -> tuple[Node, ...]:
        if is_load(node):
            return ()
        return node.args[1:2] if node.op in (GATHER, TYPED) else node.args

    found = Cone(walk(roots, operands=operands), [], [])
    for node in found.nodes:
        if node.op is VIEW or (node.op is GATHER and not is_load(node)):
            found.elsewhere.append(buffer_of(node.args[0]))
        elif is_load(node):
            found.here.append(node)
    return found


def operands_of(member: Node) -> tuple[list[Node], list[Node]]:
    """What a member needs in its own loop, and the buffers of a reduction's extras."""
    if member.op in (REDUCE, SCAN):
        last = 2 + member.attrs["reducer"].arity
        extras = member.args[last:]
        inline = [*member.args[1:last], *(extra for extra in extras if extra.space is None)]
        return inline, [buffer_of(extra) for extra in extras if extra.space]
    if member.op is TYPED:
        return [member], [buffer_of(member.args[2])]
    return list(member.args) if member.op in (TOTAL, OUTER) else [member], []
