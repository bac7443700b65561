"""A short comparison with the CPU, before a GPU is trusted with a user's work."""

from __future__ import annotations

import functools

import numpy as np

from gdsl.codegen.cuda import toolchain
from gdsl.errors import DeviceError
from gdsl.graph.grouping import Grouping
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import FLOAT32, Node, Space, Type
from gdsl.ir.leaves import Port, Relation, input_of
from gdsl.ir.products import OUTER, linear
from gdsl.ir.relations import TOTAL, gather, reduce
from gdsl.native import cache
from gdsl.passes.fuse import fuse
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.cuda.driver import Driver
from gdsl.runtime.cuda.executable import CudaExecutable
from gdsl.runtime.devices import Balance, RunOptions

_VERTICES, _EDGES, _WIDTH = 50, 600, 16


def require_pass(driver: Driver) -> None:
    """A pass is remembered for this GPU, driver and compiler. A failure is not."""
    key = cache.key(driver.identity, toolchain.compiler_identity(), np.__version__)
    cache.fetch(key, ".passed", functools.partial(compare_with_cpu, driver))


def compare_with_cpu(driver: Driver) -> bytes:
    outputs, binding = _problem()
    executable = CudaExecutable(fuse(list(outputs.values()), "cuda"), (), lambda: driver)
    expected = Formulas(list(outputs.values()))(binding)
    for balance in ("auto", "block"):
        found = executable.run(binding._replace(options=RunOptions("cuda", Balance(balance))))
        for name, mine, theirs in zip(outputs, found, expected):
            if not np.allclose(mine, theirs, rtol=1e-3, atol=1e-3):
                raise DeviceError(
                    f"The GPU ({driver.identity}) failed its self-test: under {balance!r}, {name} "
                    f"differs from the CPU's by {np.abs(mine - theirs).max():.3g}. "
                    "It will not be used. Use device 'cpu', and please report this."
                )
    return b"passed"


def _problem() -> tuple[dict[str, Node], Binding]:
    """Vector loads, shuffles, barriers, a hub's joins, totals and both dense products."""
    vertices, edges, rng = Space("V"), Space("E"), np.random.default_rng(0)
    dst, src = Relation(edges, {"dst": vertices, "src": vertices}).ends
    x = Port("x", Type(vertices, (_WIDTH,), FLOAT32))
    weight = Port("W", Type(None, (_WIDTH, _WIDTH), FLOAT32))
    h = linear(input_of(x), input_of(weight))
    near = gather(h, input_of(src))
    message = ew.multiply(ew.tanh(rows.fold(rows.SUM, near, [0])), near)
    total = reduce(reducers.SUM, message, input_of(dst), vertices)
    outputs = {
        "a dense product": h,
        "a sum over edges": total,
        "a sum over vertices": TOTAL(total, reducer=reducers.SUM),
        "a weight's gradient": OUTER(input_of(x), total),
    }
    ids = rng.integers(_VERTICES - 1, size=(2, _EDGES), dtype=np.int32)
    ids[1, ::2] = 0
    arrays = {
        src: ids[0],
        dst: ids[1],
        x: rng.uniform(-1, 1, (_VERTICES, _WIDTH)).astype(FLOAT32),
        weight: rng.uniform(-0.2, 0.2, (_WIDTH, _WIDTH)).astype(FLOAT32),
    }
    grouping = Grouping(ids[1], _VERTICES, ids[0])
    sizes = {vertices: _VERTICES, edges: _EDGES}
    return outputs, Binding(arrays, sizes, {dst: lambda groups: grouping})
