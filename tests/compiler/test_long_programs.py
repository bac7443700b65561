"""What keeps a long program quick to compile, and what is shown meanwhile."""

import cProfile
import io
import pstats
import sys
import time

import graphs
import numpy as np
import pytest

import gdsl
from compiler import oracle
from compiler.test_processes import output_of, started
from gdsl.frontend.interpreter import run
from gdsl.native import progress

mean = gdsl.vertex(lambda v, x: gdsl.mean(x[e.src] for e in v.in_edges))


def diffusion(turns):
    def loss(graph, x, W):
        h = x
        for _ in range(turns):
            h = np.tanh(mean(graph, h) @ W) + x
        return h.sum()

    return gdsl.grad(loss, (1, 2))


def test_planning_takes_work_in_proportion_to_the_turns(rng):
    graph = graphs.plain(rng)
    args = graph, graphs.array(("V", 16), graph, rng), rng.normal(size=(16, 16))

    def calls(turns):
        with cProfile.Profile() as profile:
            gdsl.explain(diffusion(turns), *args)
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(60) < 11 * calls(6)


def test_a_long_chain_is_cut_into_kernels_that_repeat(rng):
    def cooled(x):
        for _ in range(900):
            x = np.sin(x) * 0.999 + 0.01
        return x

    graph = graphs.plain(rng)
    layer, x = gdsl.vertex(lambda v, x: cooled(x[v])), graphs.array(("V", 3), graph, rng)
    oracle.assert_close(layer(graph, x), cooled(x))
    kernels = gdsl.explain(layer, graph, x).kernels
    assert len(kernels) > 5 and sum(kernel.repeats is None for kernel in kernels) <= 5


def test_a_program_that_grows_without_end_is_refused(monkeypatch):
    @gdsl.jit
    def endless(x):
        for turn in range(50_000):
            x = np.sin(x) + turn
        return x

    monkeypatch.setattr(run, "MOST_OPERATIONS", 500)
    with pytest.raises(gdsl.CompileError, match="grown past 500 operations"):
        endless(np.ones(3))


MANY_KERNELS = """
import numpy as np, gdsl
from gdsl.native import compile_all
compile_all.LINES_FOR_A_PROCESS = 1
layer = gdsl.vertex(lambda v, x: gdsl.max(np.exp(x[e.src] - x[v]) for e in v.in_edges))
graph = gdsl.Graph([0, 0, 1], [2, 1, 2])
print(gdsl.grad(lambda x: layer(graph, layer(graph, x)).sum())(np.arange(3.0)))
"""


def test_kernels_compiled_by_several_processes_are_the_same(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(MANY_KERNELS)
    caches = {threads: tmp_path / str(threads) for threads in (1, 3)}
    runs = [started(script, GDSL_CACHE=path, GDSL_NUM_THREADS=n) for n, path in caches.items()]
    assert output_of(runs[0]) == output_of(runs[1])
    alone, together = ({x.name for x in path.glob("kernels/*.o")} for path in caches.values())
    assert alone == together and len(alone) > 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_long_compile_shows_a_line_on_a_terminal_and_erases_it(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.shown("compiling") as say:
        say("compiling kernel 2 of 7")
        for _ in range(1000):
            time.sleep(0 if "2 of 7" in terminal.getvalue() else 0.05)
    *_, line, blank, rest = terminal.getvalue().split("\r")
    assert line.startswith("gdsl: compiling kernel 2 of 7") and (blank, rest) == (
        " " * len(line),
        "",
    )
