"""Dense products: single-threaded BLAS on fixed tiles, as tasks of our own pool.

BLAS is column-major, so it is asked for the transposed product. Its address is an argument, which
keeps these kernels cacheable.
"""

from __future__ import annotations

from gdsl.codegen.cpu.printer import Printed
from gdsl.codegen.cpu.values import pointer_type
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.source import Parameter, Writer
from gdsl.ir.products import LINEAR
from gdsl.passes.kernels import dense_operands

_TILE = 128

_LINEAR = """\
for row in range(first, last, {tile}):
    m = smaller({tile}, last - row)
    call_address(gemm, reference(int32(order)), plain, n_at, reference(int32(m)), k_at, one,
                 other, reference(int32(stride)), shifted(x, row * k), k_at, zero,
                 shifted(out, row * n), n_at)"""

_OUTER = """\
total = shifted(out, task * k * n)
for i in range(k * n):
    total[i] = 0
for row in range(first, last, {tile}):
    m = smaller({tile}, last - row)
    call_address(gemm, plain, reference(int32(order)), n_at, k_at, reference(int32(m)), one,
                 shifted(other, row * n), n_at, shifted(x, row * k), k_at, one, total, n_at)
# BLAS makes NaN of zero times infinity, so such an element is summed again with `times`.
for i in range(k * n):
    if total[i] != total[i]:
        again, row = {dtype}(0), first
        while row < last and index(again == again):
            again = again + times(load(x, row * k + i // n, 1), load(other, row * n + i % n, 1))
            row += 1
        store(total, i, again)"""


def print_product(nest: LoopNest, name: str) -> Printed:
    node = nest.kernel.product
    assert node is not None
    x, other, transposed = dense_operands(node)
    is_linear, floats, dtype = node.op is LINEAR, pointer_type(node.dtype), node.dtype.name
    k, n = node.args[1].shape if is_linear else node.shape
    numbers = {
        "lead": node.args[0].size // k,
        "k": k,
        "n": n,
        "order": ord("T" if transposed or not is_linear else "N"),
        "stride": k if transposed else n,
    }
    out = Writer(())
    out.parameter(Parameter("gemm", node.dtype), "gemm", "Int")
    out.parameter(Parameter("size", nest.kernel.space), "count", "Int")
    out.parameter(Parameter("chunk"), "chunk", "Int")
    for key, number in numbers.items():
        out.parameter(Parameter("number", (key, number)), key, "Int")
    out.parameter(Parameter("buffer", x), "x", floats)
    out.parameter(Parameter("second_buffer", other), "other", floats)
    if is_linear:
        out.parameter(Parameter("buffer", node), "out", floats)
    else:
        out.parameter(Parameter("partials", nest.totals.states[0].current), "out", floats)
    out.quote(node.line)
    out.line(f"# {'out = x @ other' if is_linear else 'out = x.T @ other'}, with k = {k}, n = {n}")
    out.line("first, last = task * chunk * lead, smaller((task + 1) * chunk, count) * lead")
    out.line(f"plain = reference(int32({ord('N')}))  # 'N': not transposed")
    out.line("k_at, n_at = reference(int32(k)), reference(int32(n))")
    out.line(f"zero, one = reference({dtype}(0)), reference({dtype}(1))")
    for line in (_LINEAR if is_linear else _OUTER).format(tile=_TILE, dtype=dtype).splitlines():
        out.line(line)
    return Printed(out.finish(name, "task: Int, worker: Int"), {})
