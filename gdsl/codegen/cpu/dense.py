"""Dense products: single-threaded BLAS on fixed tiles, as tasks of our own pool.

BLAS is column-major, so it is asked for the transposed product. Its address is an argument, which
keeps these kernels cacheable. Long rows that are mostly zero, as bags of words are, skip BLAS and
their zeros. That is decided from the data, row by row, so it never recompiles.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import numpy as np

from gdsl.codegen.cpu import blocks
from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.cpu.values import pointer_type
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Writer
from gdsl.ir.core import INT32
from gdsl.ir.products import LINEAR
from gdsl.native.host import processor
from gdsl.passes.kernels import dense_operands
from gdsl.passes.memory import aligned

TILE = 144
_DEPTH = 72  # rows whose products a block of a weight's gradient sums before it is stored
_LEAST_SKIPPING = 96  # columns; in shorter rows, finding the zeros costs what it saves
_SPARSE = 4  # rows skip their zeros while under one element in this many is not
_ACCUMULATORS = 8  # registers
_SCANNED = 64  # elements at a time

_LINEAR = """\
call_address(gemm, reference(int32(order)), plain, n_at, reference(int32(end - row)), k_at, one,
             other, reference(int32(stride)), shifted(x, row * k), k_at, zero,
             shifted(out, row * n), n_at)"""

_OUTER = """\
call_address(gemm, plain, reference(int32(order)), n_at, k_at, reference(int32(end - row)), one,
             shifted(other, row * n), n_at, shifted(x, row * k), k_at, one, total, n_at)"""

_ZEROED = """\
total = shifted(out, task * k * n)
for i in range(k * n):
    total[i] = 0"""

_ALL_FINITE = """\
failed = 0
for i in range(0, k * n - 63, 64):
    failed |= not_finite(load({array}, i, 64))
for i in range(k * n - k * n % 64, k * n):
    failed |= not_finite(load({array}, i, 1))"""

_EXACT_OUTER = """\
for row in range(first, last):
    used = 0
    for c in range(n):
        used |= other[row * n + c] != 0
    for i in range(k if used else 0):
        factor, sums, grad = load(x, row * k + i, 1), shifted(total, i * n), shifted(other, row * n)
        for c in range(0, n - 7, 8):
            store(sums, c, load(sums, c, 8) + mul_no_nan(factor, load(grad, c, 8)))
        for c in range(n - n % 8, n):
            store(sums, c, load(sums, c, 1) + mul_no_nan(factor, load(grad, c, 1)))"""


def print_product(nest: LoopNest, name: str) -> Printed:
    product = _Product(nest)
    return product.finish(name, product.speculatively())


def print_exact_product(nest: LoopNest, name: str) -> Printed | None:
    """BLAS makes NaN of zero times infinity, so a weight's gradient may have to be redone."""
    product = _Product(nest)
    if product.is_linear:
        return None
    product.lines(_EXACT_OUTER)
    return product.finish(f"{name}_exact", "")


class _Product:
    def __init__(self, nest: LoopNest) -> None:
        node = nest.kernel.product
        assert node is not None
        x, other, self._transposed = dense_operands(node, "cpu")
        self.is_linear, self._dtype = node.op is LINEAR, node.dtype
        floats = pointer_type(node.dtype)
        self._k, self._n = k, n = node.args[1].shape if self.is_linear else node.shape
        self._skips = k >= _LEAST_SKIPPING and not self._transposed and bool(nest.kernel.space)
        self._scratch: dict[np.dtype, int] = {}
        out = self._out = Writer(("i", "left", "right"))
        out.parameter(Parameter(Role.SIZE, nest.kernel.space), "count", "Int")
        out.parameter(Parameter(Role.CHUNK), "chunk", "Int")
        self._numbers(lead=node.args[0].size // k, k=k, n=n)
        out.parameter(Parameter(Role.BUFFER, x), "x", floats)
        out.parameter(Parameter(Role.SECOND_BUFFER, other), "other", floats)
        if self.is_linear:
            out.parameter(Parameter(Role.BUFFER, node), "out", floats)
        else:
            out.parameter(Parameter(Role.PARTIALS, nest.totals.states[0].current), "out", floats)
        out.quote(node.line)
        out.line(f"# out = {'x' if self.is_linear else 'x.T'} @ other, with k = {k}, n = {n}")
        out.line("first, last = task * chunk * lead, smaller((task + 1) * chunk, count) * lead")
        if not self.is_linear:
            self.lines(_ZEROED)

    def lines(self, text: str) -> None:
        for line in textwrap.dedent(text).splitlines():
            self._out.line(line)

    def finish(self, name: str, result: str) -> Printed:
        source = self._out.finish(name, "task: Int, worker: Int", result=result)
        return Printed(source, self._scratch)

    def speculatively(self) -> str:
        """Returns the type of the kernel's result."""
        out = self._out
        in_blocks = blocks.beats_blas(self._k, self._n, self._dtype) and not self._transposed
        if not in_blocks:
            self._prepare_blas()
        if self._skips and self.is_linear:
            out.line(
                "failed = -1  # whether `other` is not finite, which matters only for skipping"
            )
        with out.block(f"for start in range(first, last, {TILE})"):
            out.line(f"row, end = start, smaller(start + {TILE}, last)")
            if self._skips:
                self._sparse_rows()
            with out.block("if row < end"):
                self._blocks() if in_blocks else self.lines(_LINEAR if self.is_linear else _OUTER)
        if self.is_linear:
            return ""
        self.lines(_ALL_FINITE.format(array="total"))
        out.line("return failed")
        return "Int"

    def _prepare_blas(self) -> None:
        out, dtype = self._out, self._dtype.name
        out.parameter(Parameter(Role.GEMM, self._dtype), "gemm", "Int")
        self._numbers(order=ord("T" if self._transposed or not self.is_linear else "N"))
        out.line(f"plain = reference(int32({ord('N')}))  # 'N': not transposed")
        out.line("k_at, n_at = reference(int32(k)), reference(int32(n))")
        out.line(f"one = reference({dtype}(1))")
        if self.is_linear:
            self._numbers(stride=self._k if self._transposed else self._n)
            out.line(f"zero = reference({dtype}(0))")

    def _blocks(self) -> None:
        """Each block also prefetches its share of the rows that come next."""
        out, n, rows = self._out, self._n, blocks.BLOCK_ROWS
        out.helper("prefetch", "prefetcher(1)")
        each = f"""\
for ahead in range(fetched, smaller(fetched + share, goal), {64 // self._dtype.itemsize}):
    prefetch(x, ahead)
fetched += share"""
        calls = blocks.passes(n, self._dtype)
        if self.is_linear:
            of = blocks.Operands("out", "x", "other", "k", "1", "k", "end", accumulates=False)
            with out.block(f"for block in range(row, end, {rows})"):
                out.line(f"fetched, goal = (block + {rows}) * k, (block + {2 * rows}) * k")
                out.line(f"share = {rows} * k // {calls} + 16")
                blocks.write_block(out, of, n, self._dtype, each)
            return
        of = blocks.Operands("total", "left", "right", "1", "k", "depth", "k", accumulates=True)
        with out.block(f"for part in range(row, end, {_DEPTH})"):
            out.line(f"left, right = shifted(x, part * k), shifted(other, part * {n})")
            out.line(f"depth = smaller({_DEPTH}, end - part)")
            out.line(f"fetched, goal = (part + {_DEPTH}) * k, (part + {2 * _DEPTH}) * k")
            out.line(f"share = {_DEPTH * rows // calls + 16}")
            with out.block(f"for block in range(0, k, {rows})"):
                blocks.write_block(out, of, n, self._dtype, each)

    def _reserve(self, name: str, dtype: np.dtype, count: int) -> None:
        self._scratch[dtype] = aligned(count * dtype.itemsize)
        self._out.parameter(Parameter(Role.SCRATCH, dtype), "scratch", pointer_type(dtype))
        self._out.parameter(Parameter(Role.SCRATCH_STRIDE, dtype), "scratch_stride", "Int")
        self._out.at_top(f"{name} = shifted(scratch, worker * scratch_stride)")

    def _numbers(self, **numbers: int) -> None:
        for key, number in numbers.items():
            self._out.parameter(Parameter(Role.NUMBER, (key, number)), key, "Int")

    def _sparse_rows(self) -> None:
        out, k = self._out, self._k
        self._reserve("places", INT32, k)
        out.line("seen = 0")
        with out.block("while row < end"):
            out.line(f"values, found = shifted(x, row * {k}), 0")
            whole = k - k % _SCANNED
            with out.block(f"for base in range(0, {whole}, {_SCANNED})"):
                self._find("base", _SCANNED)
            if k > whole:
                self._find(str(whole), k - whole)
            out.line("seen += found")
            with out.block(f"if {_SPARSE} * seen > (row - start + 2) * {k}"):
                out.line("break")
            if self.is_linear:
                with out.block("if failed < 0"):
                    self.lines(_ALL_FINITE.format(array="other"))
                with out.block("if failed"):
                    out.line("break")
            for column, lanes in self._columns():
                self._sparse_product(column, lanes)
            out.line("row += 1")

    def _find(self, base: str, lanes: int) -> None:
        self.lines(f"""\
            bits = nonzero_bits(load(values, {base}, {lanes}))
            while bits:
                places[found] = {base} + lowest_bit(bits)
                found, bits = found + 1, bits & (bits - 1)""")

    def _columns(self) -> Iterator[tuple[str, int]]:
        block = _ACCUMULATORS * processor().lanes * 4 // self._dtype.itemsize
        whole = self._n - self._n % block
        if whole:
            with self._out.block(f"for column in range(0, {whole}, {block})"):
                yield "column", block
        if self._n > whole:
            yield str(whole), self._n - whole

    def _sparse_product(self, column: str, lanes: int) -> None:
        held, own = f"held_{lanes}", f"row * {self._n} + {column}"
        place, factor = f"places[i] * {self._n} + {column}", "load(values, places[i], 1)"
        if self.is_linear:
            self.lines(f"""\
                {held} = splat({self._dtype.name}(0), {lanes})
                for i in range(found):
                    {held} = {held} + {factor} * load(other, {place}, {lanes})
                store(out, {own}, {held})""")
        else:
            self.lines(f"""\
                {held} = load(other, {own}, {lanes})
                for i in range(found):
                    place = {place}
                    store(total, place, load(total, place, {lanes}) + {factor} * {held})""")
