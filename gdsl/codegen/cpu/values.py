"""Lowering of the ops on one row: in registers where it fits, and else through `strided`."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.codegen.cpu import strided
from gdsl.codegen.cpu.strided import Formula, Nest, Tree, View, dense_strides, literal
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Writer
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, Shape
from gdsl.ir.printer import label
from gdsl.native.host import processor
from gdsl.passes.memory import aligned

ROW_REGISTERS = 16
_BLOCK_REGISTERS = 8  # two multiply-adds a cycle, each four cycles long
_DEEPEST_FORMULA = 12


def fits_registers(node: Node) -> bool:
    return node.size <= ROW_REGISTERS * processor().lanes


def pointer_type(dtype: np.dtype) -> str:
    return f"{dtype.name.capitalize()}s"


def value_name(node: Node) -> str:
    """The user's name for a value. A number or a row of one number is named after it."""
    number = rows.uniform_value(node)
    if node.name or number is None:
        return label(node)
    return "zeros" if number == 0 else f"const_{number:g}".replace("-", "minus_")


class Value(NamedTuple):
    """A row in a register, or as a tree over memory, or both."""

    register: str | None = None
    tree: Tree | None = None


class Scratch:
    """Per-worker scratch rows in memory. They are processed `block` lanes at a time."""

    def __init__(self, out: Writer, registers: int) -> None:
        self._out, self.block = out, (registers or _BLOCK_REGISTERS) * processor().lanes
        self.bytes: dict[np.dtype, int] = collections.defaultdict(int)

    def row(self, like: Node, count: int = 1) -> View:
        out, dtype = self._out, like.dtype
        base = out.parameter(Parameter(Role.SCRATCH, dtype), "scratch", pointer_type(dtype))
        stride = out.parameter(Parameter(Role.SCRATCH_STRIDE, dtype), "scratch_stride", "Int")
        name = out.names.new(f"{label(like)}_{'row' if count == 1 else 'rows'}")
        start = self.bytes[dtype] // dtype.itemsize
        out.at_top(f"{name} = shifted({base}, worker * {stride} + {start})")
        self.bytes[dtype] += aligned(count * like.size * dtype.itemsize)
        return View(name, "0", 0, dense_strides(like.shape))


class Values:
    """The values that are known in one block of a kernel."""

    def __init__(self, out: Writer, scratch: Scratch, outer: Values | None = None) -> None:
        self._out, self._scratch = out, scratch
        self.known: dict[Node, Value] = dict(outer.known) if outer else {}
        self._uses: collections.Counter[Node] = collections.Counter()

    def expect(self, nodes: Iterable[Node]) -> None:
        """Count uses, since a wide value that is used twice is worth keeping."""
        self._uses.update(arg for node in nodes for arg in node.args)

    def in_registers(self, node: Node) -> bool:
        return fits_registers(node)

    def extent(self, node: Node, base: str) -> tuple[str, int]:
        """Where the part of a row that this kernel uses begins, and its length."""
        return base, node.size

    def load(self, node: Node, pointer: str, base: str, name: str = "") -> None:
        view = View(pointer, base, 0, dense_strides(node.shape))
        register = None
        if fits_registers(node):
            register = self._out.assign(
                name or label(node), f"load({pointer}, {base}, {node.size})"
            )
        self.known[node] = Value(register, view)

    def store(self, node: Node, pointer: str, base: str = "0") -> None:
        value = self.known[node]
        if value.register:
            self._out.line(f"store({pointer}, {base}, {value.register})")
        else:
            target = View(pointer, base, 0, dense_strides(node.shape))
            self._write(target, self._tree(node), node.shape)
            self.known[node] = Value(tree=target)

    def keep(self, node: Node) -> View:
        """Compute a described value now, into scratch."""
        target = self._scratch.row(node)
        self.store(node, target.pointer)
        self.known[node] = self.known[node]._replace(tree=target)
        return target

    def compute(self, node: Node) -> None:
        if all(map(fits_registers, (node, *node.args))):
            self.known[node] = self._on_registers(node)
            return
        tree = self._in_memory(node)
        self.known[node] = Value(tree=tree)
        if fits_registers(node):
            dense = isinstance(tree, View) and tree.is_dense(node.shape)
            view: Any = tree if dense else self.keep(node)
            self.load(node, view.pointer, view.address())

    def register(self, node: Node) -> str:
        register = self.known[node].register
        assert register is not None
        return register

    def address(self, node: Node) -> str:
        """A pointer to the value's elements, in order."""
        view = self._tree(node)
        if not isinstance(view, View) or not view.is_dense(node.shape):
            view = self.keep(node)
        start = view.address()
        return view.pointer if start == "0" else f"shifted({view.pointer}, {start})"

    def _write(self, target: View, tree: Tree, shape: Shape, fold: Node | None = None) -> None:
        Nest(self._out, self._scratch.block, target, tree, shape, fold).write()

    def _on_registers(self, node: Node) -> Value:
        op, out = node.op, self._out
        if op is rows.RESHAPE:
            register, tree = self.known[node.args[0]]
            if isinstance(tree, View):
                return Value(register, tree._replace(strides=dense_strides(node.shape)))
            return Value(register)
        x = node.args[0]
        if op is ew.where and node.size == 1 and node.is_float:
            code = f"blend({', '.join(map(self.register, node.args))})"
        elif isinstance(op, ew.Elementwise):
            code = strided.spelled(op, node.dtype, [self._spread(a, node.shape) for a in node.args])
        elif isinstance(op, rows.Fold):
            length, *after = x.shape[node.attrs["axis"] :]
            code = strided.fold_lanes(out, op, x.dtype, self.register(x), length, math.prod(after))
        elif op is rows.CONCAT:
            outer = math.prod(node.shape[: node.attrs["axis"]])
            sizes = tuple(part.size // outer for part in node.args)
            join = out.helper("join", f"joiner(outer={outer}, sizes={sizes})")
            code = f"{join}({', '.join(map(self.register, node.args))})"
        elif op is rows.PAD:
            view = _picked(_lanes(node), node)
            layout = f"shape={x.shape}, strides={view.strides}, offset={view.offset}"
            code = f"{out.helper('pad', f'padder({node.size}, {layout})')}({self.register(x)})"
        elif x.size == 1:
            code = f"splat({self.register(x)}, {node.size})"
        else:
            view = _rearranged(_lanes(x), node)
            code = self._through(view, node.shape, self.register(x))
        return Value(out.assign(value_name(node), code))

    def _through(self, view: View, shape: Shape, register: str) -> str:
        offset = f", offset={view.offset}" if view.offset else ""
        definition = f"viewer(shape={shape}, strides={view.strides}{offset})"
        return f"{self._out.helper('as_' + 'x'.join(map(str, shape)), definition)}({register})"

    def _spread(self, node: Node, shape: Shape) -> str:
        if node.size in (1, math.prod(shape)):
            return self.register(node)
        view = strided.repeated(_lanes(node), node.shape, shape)
        return self._through(view, shape, self.register(node))

    def _tree(self, node: Node) -> Tree:
        register, tree = self.known[node]
        if register and node.size == 1:
            return register
        return self.keep(node) if tree is None else tree

    def _operand(self, node: Node, size: int) -> Tree:
        tree = self._tree(node)
        reused = self._uses[node] > 1 or size > node.size
        if isinstance(tree, Formula) and (reused or tree.depth >= _DEEPEST_FORMULA):
            return self.keep(node)
        return tree

    def _in_memory(self, node: Node) -> Tree:
        op, x = node.op, node.args[0]
        if isinstance(op, ew.Elementwise):
            operands = tuple(self._repeated(arg, node.shape) for arg in node.args)
            depth = 1 + max((a.depth for a in operands if isinstance(a, Formula)), default=0)
            return Formula(node, operands, depth)
        if op is rows.RESHAPE:
            tree = self._operand(x, x.size)
            if not all(view.is_dense(x.shape) for view in strided.views(tree)):
                tree = self.keep(x)
            return strided.remap(
                tree, lambda view: view._replace(strides=dense_strides(node.shape))
            )
        if op in (rows.BROADCAST, rows.TRANSPOSE, rows.SLICE):
            return strided.remap(self._operand(x, node.size), lambda view: _rearranged(view, node))
        target = self._scratch.row(node)
        if op is rows.PAD:
            self._write(target, literal(0, node.dtype), node.shape)
        for part, view in zip(node.args, self._destinations(target, node)):
            fold = node if isinstance(op, rows.Fold) else None
            self._write(view, self._operand(part, part.size), part.shape, fold)
        return target

    def _repeated(self, node: Node, shape: Shape) -> Tree:
        tree = self._operand(node, math.prod(shape))
        return strided.remap(tree, lambda view: strided.repeated(view, node.shape, shape))

    def _destinations(self, target: View, node: Node) -> Sequence[View]:
        if node.op is rows.CONCAT:
            axis = node.attrs["axis"]
            starts = np.cumsum([0, *(part.shape[axis] for part in node.args)]).tolist()
            return [strided.sliced(target, axis, start) for start in starts]
        return [_picked(target, node) if node.op is rows.PAD else target]


def _lanes(node: Node) -> View:
    """A view that numbers the lanes of a register."""
    return View("", "0", 0, dense_strides(node.shape))


def _picked(view: View, node: Node) -> View:
    """The elements that a slice takes, or that a pad writes."""
    return strided.sliced(view, *(node.attrs[name] for name in ("axis", "start", "step")))


def _rearranged(view: View, node: Node) -> View:
    if node.op is rows.BROADCAST:
        return strided.repeated(view, node.args[0].shape, node.shape)
    if node.op is rows.TRANSPOSE:
        return view._replace(strides=tuple(view.strides[axis] for axis in node.attrs["axes"]))
    assert node.op is rows.SLICE, node.op
    return _picked(view, node)
