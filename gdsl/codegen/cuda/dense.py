"""Dense products go to cuBLAS. A weight's gradient is then mended, to multiply as `mul_no_nan`."""

from __future__ import annotations

from gdsl.codegen.cuda.frame import Printed, finished, pointer_type
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Writer
from gdsl.ir.core import Node

_MEND = """\
# cuBLAS makes NaN of zero times infinity, so such an element is summed again with `mul_no_nan`.
i = gpu.global_id()
if i < workers and out[i] != out[i]:
    left, right = gpu.div(i, n), gpu.rem(i, n)
    again, row = gpu.{dtype}(0), 0
    while row < count and again == again:
        again += gpu.mul_no_nan(gpu.load(x, row * k + left), gpu.load(other, row * n + right))
        row += 1
    out[i] = again"""


def print_mending(outer: Node, name: str) -> Printed:
    out = Writer(())
    for number in ("count", "k", "n"):
        out.parameter(Parameter(Role.NAMED, number), number, "gpu.int64")
    for array in ("x", "other", "out"):
        out.parameter(Parameter(Role.NAMED, array), array, pointer_type(outer.dtype))
    out.quote(outer.line)
    for line in _MEND.format(dtype=outer.dtype.name).splitlines():
        out.line(line)
    return Printed(finished(out, name), 1, {})
