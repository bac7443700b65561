"""What is common to one kernel's source: its parameters, its workers and their scratch memory."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from gdsl.codegen.cpu.strided import type_name
from gdsl.codegen.cuda.lanes import BLOCK, WARP, Lanes
from gdsl.codegen.cuda.row_storage import Registers, RowInMemory
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Source, Writer
from gdsl.ir.core import Node
from gdsl.ir.printer import label
from gdsl.ir.rows import Fold
from gdsl.passes.kernels import buffer_of

IMPORT = "import gdsl.codegen.cuda.language as gpu"


class Printed(NamedTuple):
    """A kernel. Its first argument is the number of workers, each a group of `lanes` threads."""

    source: Source
    lanes: int
    scratch: dict[np.dtype, int]  # elements for each worker
    is_one_block: bool = False  # whose groups fold a global together
    block: int = BLOCK  # threads

    @property
    def groups(self) -> int:
        """The workers in a block."""
        return self.block // self.lanes


def pointer_type(dtype: np.dtype) -> str:
    return f"gpu.pointer(gpu.{type_name(dtype)})"


def finished(out: Writer, name: str) -> Source:
    return out.finish(name, "workers: gpu.int64", IMPORT)


class Frame:
    def __init__(self, nest: LoopNest, most_lanes: int = WARP, block: int = BLOCK) -> None:
        self.nest, self.kernel, self._block = nest, nest.kernel, block
        self.out = Writer(["gpu", "range", "workers", "kernel"])
        self._root = Scope(self.out)
        self.top = Scope(self.out, 1)
        self.lanes = Lanes(self.top, nest, most_lanes)
        self.groups = block // self.lanes.count  # in a block
        shift = self.lanes.count.bit_length() - 1
        self.worker = Value(self._root.let("worker", f"gpu.global_id() >> {shift}").name, self.top)
        self.workers = Value("workers", self.top)
        work = [] if self.kernel.space else [x for x in nest.epilogue if not nest.is_loaded(x)]
        folds = {x for x in work if isinstance(x.op, Fold)}
        unused = folds.difference(*(x.args for x in work))
        # The workers share the elements of a wide fold that is only stored.
        self.divided_folds = {x for x in unused if self.lanes.is_wide(x.size)}
        # Other blocks would only repeat any other fold.
        self.is_one_block = bool(folds - self.divided_folds)
        self._copies: dict[tuple[Node, Scope], RowInMemory] = {}
        self._scratch: dict[np.dtype, int] = collections.defaultdict(int)

    def finish(self, name: str) -> Printed:
        with self._root.block(f"if {self.worker} >= workers") as idle:
            idle.line("return")
        self._root.write()
        self.top.write()
        source = finished(self.out, name)
        return Printed(source, self.lanes.count, self._scratch, self.is_one_block, self._block)

    @property
    def group(self) -> Value:
        """The worker's number in its block."""
        return self.top.let("group", f"{self.worker} & {self.groups - 1}")

    @property
    def block_number(self) -> Value:
        return self.top.let("block", "gpu.int64(gpu.block_id())")

    def number(self, what: Parameter, wanted: str) -> Value:
        return Value(self.out.parameter(what, wanted, "gpu.int64"), self.top)

    def pointer(self, what: Parameter, wanted: str, dtype: np.dtype) -> str:
        return self.out.parameter(what, wanted, pointer_type(dtype))

    def row(self, node: Node, row: Value | None) -> RowInMemory:
        """A row of the buffer that holds `node`."""
        buffer = buffer_of(node)
        pointer = self.pointer(Parameter(Role.BUFFER, buffer), label(buffer), node.dtype)
        return self.row_at(node, pointer, row if node.space else None)._replace(name=label(buffer))

    def state_row(self, like: Node, role: Role, row: Value) -> RowInMemory:
        """A row of a buffer that holds one field of many states, or a sorted copy."""
        pointer = self.pointer(Parameter(role, like), f"{label(like)}_{role}", like.dtype)
        return self.row_at(like, pointer, row)

    def row_at(self, like: Node, pointer: str, row: Value | None) -> RowInMemory:
        if row is None:
            return RowInMemory(like, pointer, "", self.top)
        base = row.name if like.size == 1 else f"{row} * {like.size}"
        return RowInMemory(like, pointer, base, row.scope)

    def scratch(self, like: Node) -> RowInMemory:
        """A row that only this worker uses."""
        pointer = self.pointer(Parameter(Role.SCRATCH, like.dtype), "scratch", like.dtype)
        start = f"workers * {self._scratch[like.dtype]} + {self.worker} * {like.size}"
        self._scratch[like.dtype] += like.size
        base = self.top.let(f"{label(like)}_row", start)
        return RowInMemory(like, pointer, base.name, self.top, exclusive=False)

    def copy_in_scratch(self, row: Registers) -> RowInMemory:
        """Written once in the row's block, ahead of the first read."""
        key = row.like, row.scope
        if key not in self._copies:
            copy = self._copies[key] = self.scratch(row.like)._replace(scope=row.scope)
            self.lanes.sync(row.scope)
            for stripe in self.lanes.stripes(row.like.size):
                copy.write(row.scope, stripe, [row.values[at] for at in stripe.positions])
            self.lanes.sync(row.scope)
        return self._copies[key]
