"""A kernel that repairs a weight's gradient after cuBLAS, so that zero times NaN counts as zero."""

from __future__ import annotations

from gdsl.codegen.cuda.frame import Printed, finished, pointer_type
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Writer
from gdsl.ir.core import Node

_MEND = """\
# cuBLAS makes NaN of zero times infinity, so such an element is summed again with `mul_no_nan`.
i = gpu.global_id()
if i < workers and count > 0:
    value = part[i]
    if value != value:
        left, right = gpu.div(i, n), gpu.rem(i, n)
        value, row = gpu.{dtype}(0), 0
        while row < count and value == value:
            value += gpu.mul_no_nan(gpu.load(x, row * k + left), gpu.load(other, row * n + right))
            row += 1
    if adds:
        value += out[i]
    out[i] = value"""


def print_mending(outer: Node, name: str) -> Printed:
    """`part` is what cuBLAS gave for a chunk of rows. For the first chunk, it is `out` itself."""
    out = Writer(())
    for number in ("count", "k", "n", "adds"):
        out.parameter(Parameter(Role.NAMED, number), number, "gpu.int64")
    for array in ("x", "other", "part", "out"):
        out.parameter(Parameter(Role.NAMED, array), array, pointer_type(outer.dtype))
    out.quote(outer.line)
    for line in _MEND.format(dtype=outer.dtype.name).splitlines():
        out.line(line)
    return Printed(finished(out, name), 1, {})
