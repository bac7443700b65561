"""Feature tiling: a kernel with independent columns can traverse the graph for a few at a time."""

from __future__ import annotations

from gdsl.codegen.cpu import strided
from gdsl.codegen.cpu.values import Scratch, Value, Values, fits_registers, value_name
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.source import Writer
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.printer import label
from gdsl.ir.products import TYPED
from gdsl.native.host import processor

_KEEP_COLUMNS = (rows.RESHAPE, rows.BROADCAST)


def tileable_width(nest: LoopNest) -> int:
    """The one size that its rows have, besides 1, if no op moves an element. Else 0."""
    merges = nest.work([state.merged for state in nest.reductions.states])
    work = [*nest.setup, *nest.prologue, *nest.edges, *merges, *nest.epilogue]
    computed = (x for x in work if x.op.rowwise and x not in nest.kernel.reads)
    stays = all(isinstance(x.op, ew.Elementwise) or x.op in _KEEP_COLUMNS for x in computed)
    sizes = {node.size for node in work} - {1}
    stays &= not any(state.outer for state in (*nest.reductions.states, *nest.totals.states))
    stays &= not any(x.op is TYPED for x in nest.kernel.on_edges)
    return sizes.pop() if nest.kernel.kind == "advance" and stays and len(sizes) == 1 else 0


def default_tile(nest: LoopNest) -> int:
    """A sum does well in memory. Other reductions do better on as much as registers can hold."""
    wide, cpu = [state for state in nest.reductions.states if state.current.size > 1], processor()
    if all(state.speculative or fits_registers(state.current) for state in wide):
        return 0
    return cpu.lanes * max(cpu.registers // 2 // len(wide), 2)


class TileValues(Values):
    """Each wide value is `width` of its elements, from the kernel's variable `column` on."""

    def __init__(self, out: Writer, scratch: Scratch, outer: Values | None, width: int) -> None:
        super().__init__(out, scratch, outer)
        self._width = width

    def in_registers(self, node: Node) -> bool:
        return True

    def extent(self, node: Node, base: str) -> tuple[str, int]:
        return (base, 1) if node.size == 1 else (f"{base} + column", self._width)

    def load(self, node: Node, pointer: str, base: str, name: str = "") -> None:
        code = "load({}, {}, {})".format(pointer, *self.extent(node, base))
        self.known[node] = Value(self._out.assign(name or label(node), code))

    def store(self, node: Node, pointer: str, base: str = "0") -> None:
        super().store(node, pointer, self.extent(node, base)[0])

    def compute(self, node: Node) -> None:
        operands = [self.register(arg) for arg in node.args]
        if isinstance(node.op, ew.Elementwise):
            code = strided.spelled(node.op, node.dtype, operands)
        elif node.size > node.args[0].size:
            code = f"splat({operands[0]}, {self._width})"
        else:
            self.known[node] = Value(operands[0])
            return
        self.known[node] = Value(self._out.assign(value_name(node), code))
