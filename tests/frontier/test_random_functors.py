"""Random functors, whose outcome depends on no order, against their literal run."""

import os
import runpy

import graphs
import numpy as np
import pytest

import gdsl
from gdsl.codegen.cuda import toolchain
from gdsl.frontier import advance

SEEDS = range(1, 151 if os.environ.get("GDSL_TEST_FULL") else 7)


class Writer:
    """`own` has a row for each edge, and is read back. The others are only accumulated into."""

    def __init__(self, rng):
        self.pick, self.uses_own = (
            lambda *options: options[rng.integers(len(options))],
            rng.random() < 0.6,
        )

    def vertex(self):
        return self.pick(
            "e.src", "e.dst", "e.dst", *["link[e.src]", "3", "link[link[e.dst]]"] * self.uses_own
        )

    def number(self, depth=2):
        if not depth:
            own = ["own[e, 0]", "own[e].sum()", "atomic_max(own, (e, 1), w[e])"] * self.uses_own
            return self.pick("w[e]", "t", "e.src.out_degree", f"x[{self.vertex()}, 1]", "2", *own)
        a, b = self.number(depth - 1), self.number(depth - 1)
        return self.pick(f"({a} - {b})", f"max({a}, {b})", f"({a} if {self.test(0)} else {b})", a)

    def test(self, depth=1):
        plain = f"{self.number(0)} < {self.number(0)}"
        return f"({plain} {self.pick('and', 'or')} {self.test(0)})" if depth else plain

    def row(self):
        return self.pick(self.number(), f"x[{self.vertex()}] - {self.number(1)}", "x[e.src][::-1]")

    def block(self, depth):
        lines = []
        for _ in range(self.pick(1, 2, 3)):
            kind = self.pick("add", "min", "set", *["if"] * depth, *["own", "cas"] * self.uses_own)
            if kind == "if":
                lines += [f"if {self.test()}:", *self.indented(depth - 1)]
                leave = [f"    return {self.test(0)}"]
                lines += self.pick([], leave, ["else:", *self.indented(depth - 1)])
            else:
                lines.append(
                    {
                        "add": f"atomic_add(total, {self.vertex()}, {self.row()})",
                        "min": f"atomic_min(least, {self.vertex()}, {self.number()})",
                        "set": f"t = {self.number()}",
                        "own": self.pick(f"own[e] = {self.row()}", "own[e] += x[e.src]"),
                        "cas": f"t = atomic_cas(own, e, 0, {self.row()}).max()",
                    }[kind]
                )
        return lines

    def indented(self, depth):
        return [f"    {line}" for line in self.block(depth)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_functor(seed, tmp_path):
    rng = np.random.default_rng(seed)
    header = [
        "from gdsl.frontier import *",
        "def f(e, x, w, link, total, least, own):",
        "    t = 1",
    ]
    (path := tmp_path / "functor.py").write_text("\n".join([*header, *Writer(rng).indented(2), ""]))
    functor, graph = runpy.run_path(str(path))["f"], graphs.plain(rng)
    width, dtype = rng.choice([2, 5, 20]), [np.int32, np.int64, np.float32, np.float64][seed % 4]
    x, w = (rng.integers(-3, 4, n).astype(dtype) for n in ((12, width), graph.num_edges))
    link, frontier = rng.integers(0, 12, 12), [None, [1, 2, 4, 7, 11]][seed // 2 % 2]

    def outcome(device):
        arrays = [np.zeros(n, dtype) for n in ((12, width), 12, (graph.num_edges, width))]
        with gdsl.device(device):
            return [advance(graph, functor, x, w, link, *arrays, frontier=frontier), *arrays]

    expected = outcome("python")
    for device in ["cpu", *["cuda-emulated"] * (toolchain.is_installed() and seed % 3 == 0)]:
        for found, wanted in zip(outcome(device), expected):
            np.testing.assert_array_equal(found, wanted, f"{device}\n{path.read_text()}")
