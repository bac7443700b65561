"""Register-blocked matrix products with a small weight.

BLAS first copies both operands into its own layout, but for some small products under AVX-512. With
a weight that stays in the cache, that copy is up to a third of the time. These loops do without it,
and can prefetch while they multiply.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Writer
from gdsl.native.host import processor
from gdsl.passes.kernels import CACHED_WEIGHT_BYTES

BLOCK_ROWS = 12  # of the result, at a time; also the registers that accumulate


def fits_cache(k: int, n: int, dtype: np.dtype) -> bool:
    return processor().lanes >= 8 and k * n * dtype.itemsize <= CACHED_WEIGHT_BYTES


def beats_blas(k: int, n: int, dtype: np.dtype) -> bool:
    """For a product of whole arrays. On Zen with AVX-512, BLAS's small products are as fast."""
    cpu = processor()
    return fits_cache(k, n, dtype) and not (cpu.lanes == 16 and cpu.name.startswith("znver"))


class Operands(NamedTuple):
    """`result[i, :] (+)= sum(left[i * across + p * along] * right[p, :] for p in range(depth))`"""

    result: str
    left: str
    right: str
    across: str
    along: str
    depth: str
    last: str  # the rows are `block` to `last`, and at most `BLOCK_ROWS`
    accumulates: bool


def passes(n: int, dtype: np.dtype) -> int:
    """How often `write_block` runs its statement: once for each register of a row."""
    return -(-n * dtype.itemsize // (4 * processor().lanes))


def write_product(
    out: Writer, of: Operands, n: int, dtype: np.dtype, each: str, transposed: bool = False
) -> None:
    """All `of.last` rows. One of the two strides is 1, and `right` may be `transposed`."""
    k = int(of.depth if of.along == "1" else of.along)
    if fits_cache(k, n, dtype) and not transposed:
        with out.block(f"for block in range(0, {of.last}, {BLOCK_ROWS})"):
            return write_block(out, of, n, dtype, each)
    # BLAS is column-major, so it is asked for the transposed product.
    flags = "T" if transposed else "N", "N" if of.along == "1" else "T"
    sizes = [f"int32({x})" for x in (*map(ord, flags), n, of.last, of.depth)]
    one, beta = (f"reference({dtype}({x}))" for x in (1, int(of.accumulates)))
    right, left, result = (f"reference(int32({x}))" for x in (k if transposed else n, k, n))
    gemm = out.parameter(Parameter(Role.GEMM, dtype), "gemm", "Int")
    out.line(f"call_address({gemm}, {', '.join(f'reference({x})' for x in sizes)},")
    operands = f"{one}, {of.right}, {right}, {of.left}, {left}, {beta}, {of.result}, {result}"
    out.line(f"             {operands})")


def write_block(out: Writer, of: Operands, n: int, dtype: np.dtype, each: str) -> None:
    """`each` is a statement to spread over the work, such as a prefetch."""
    lanes = processor().lanes * 4 // dtype.itemsize
    for column, width in _panels(out, n, lanes):
        count = BLOCK_ROWS // -(-width // lanes)
        with out.block(f"for i in range(block, smaller(block + {BLOCK_ROWS}, {of.last}), {count})"):
            for line in each.splitlines():
                out.line(line)
            definition = f"block_multiplier({count}, {width}, accumulates={of.accumulates})"
            multiply = out.helper(f"multiply_{count}_by_{width}", definition)
            left, right = f"shifted({of.left}, i * {of.across})", f"shifted({of.right}, {column})"
            out.line(f"{multiply}(shifted({of.result}, i * {n} + {column}), {left}, {right},")
            out.line(f"    {n}, {of.across}, {of.along}, {of.depth}, {of.last} - i)")


def _panels(out: Writer, n: int, lanes: int) -> Iterator[tuple[str, int]]:
    """Columns of two registers, in a loop, and then the rest, of at most three."""
    registers = -(-n // lanes)
    whole = max(registers - 2, 0) // 2 * 2 * lanes + 2 * lanes * (n % (2 * lanes) == 0)
    if whole:
        with out.block(f"for column in range(0, {whole}, {2 * lanes})"):
            yield "column", 2 * lanes
    if n > whole:
        yield str(whole), n - whole
