"""The layers of `layers.py` on every device. With GDSL_TEST_FULL=1, under every mapping."""

import functools
import itertools
import os
import re

import graphs
import layers
import numpy as np
import pytest

import gdsl
from gdsl.frontend.api import tracing
from gdsl.runtime.devices import BALANCES

CUT = 4  # so that the small graph's hubs need several rounds of joins
WIDTHS = (1, 7, 41, 130)
FULL = bool(os.environ.get("GDSL_TEST_FULL"))


def widened(name, w):
    """The shapes of `layers.CASES`, with `w` features."""
    x, kinds = ("V", w), layers.Kinds(3)
    return {
        "gcn": [x, (w, w), (w,)],
        "weighted_sum": [x, ("E",)],
        "dot": [x, x],
        "sage": [x, (w, w), (w, w)],
        "gine": [x, ("E", w), (), (w, 16), (16, 5)],
        "gat": [("V", 12), (12, 2 * w), (2, w), (2, w)],
        "gatv2": [("V", 12), (12, 2 * w), (12, 2 * w), (2, w)],
        "transformer": [("V", 2, w)] * 3,
        "gated_gcn": [x, (w, w), (w, w), (w, 3)],
        "edge_conv": [("V", 3), (6, 5), (5, w)],
        "pna": [x, (8 * w, 4)],
        "rgcn": [x, kinds, (3, w, w), (w, w)],
        "typed_sum": [x, kinds, (3, w, 3)],
        "monet": [x, ("E", 2), (3, 2), (3, 2), (w, 3 * w)],
        "egnn": [("V", 8), ("V", 3), (17, w), (w,)],
        "attention_weight": [("E", w)],
        "signed_roots": [x, ("E",)],
        "graph_sum": [x, ("E",)],
        "flow": [x, ("E",)],
    }[name]


def combinations():
    """(layer, mapping, width), where no width means the shapes of `layers.CASES`."""
    if FULL:
        widths = zip(itertools.product(layers.CASES, WIDTHS), itertools.cycle(BALANCES))
        published = itertools.product(layers.CASES, BALANCES, [None])
        return [*published, *((name, balance, w) for (name, w), balance in widths)]
    turns = itertools.cycle(["block", "warp", "auto", "thread", "merge_path"])
    widths = {"sage": 1, "flow": 7, "signed_roots": 41, "graph_sum": 130}
    return [(name, balance, widths.get(name)) for name, balance in zip(layers.CASES, turns)]


@functools.cache
def values_and_gradients(layer, varying):
    def loss(graph, *arrays):
        results = graphs.parts(layer(graph, *arrays))
        return sum((result * result).sum() for result in results), results

    return gdsl.grad(loss, varying, has_aux=True)


def problem(name, width, graph, rng, monkeypatch, dtype=np.float32):
    if width:
        monkeypatch.setitem(layers.CASES, name, widened(name, width))
    layer, args = graphs.case(name, graph, rng, dtype)
    varying = tuple(i for i in range(1, len(args)) if args[i].dtype.kind == "f")
    return values_and_gradients(layer, varying), args


def check(function, args, device, tolerance=2e-4):
    with gdsl.device("python"):
        expected = function(*args)
    with device:
        found = function(*args)
    for mine, theirs in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        allowed = tolerance * np.abs(theirs).max(initial=1)
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=allowed, strict=True)


@pytest.mark.parametrize(("name", "balance", "width"), combinations())
def test_values_and_gradients(on_device, name, balance, width, graph, rng, monkeypatch):
    check(*problem(name, width, graph, rng, monkeypatch), on_device(balance, CUT))


@pytest.mark.parametrize(("name", "balance", "width"), combinations())
def test_kernels_assemble_with_no_float64_or_atomics(
    compiler, name, balance, width, graph, rng, monkeypatch
):
    function, args = problem(name, width, graph, rng, monkeypatch)
    program = tracing.find(function, function.key, args, {}).compiled.program("cuda")
    with gdsl.device("cuda", balance):
        for step in (step for part in program.parts() for step in part.executable.steps):
            assert not re.search(r"\.f64|\b(atom|red)\.", step.assembly())
            for capability in [(8, 0), (9, 0)]:
                assert all(report.cubin for report in step.assembled(capability))


@pytest.mark.parametrize("balance", BALANCES)
def test_graphs_with_nothing_in_them(on_device, balance, rng, monkeypatch):
    for make in (graphs.no_edges, graphs.no_vertices):
        check(*problem("weighted_sum", 7, make(rng), rng, monkeypatch), on_device(balance, CUT))


def test_float64(on_device, graph, rng, monkeypatch):
    check(*problem("transformer", 4, graph, rng, monkeypatch, np.float64), on_device(), 1e-12)


def test_workers_that_take_many_tasks(on_device, rng, monkeypatch):
    """Totals bound the number of workers, and their partial totals merge in several rounds."""
    monkeypatch.setattr("gdsl.runtime.cuda.steps._MOST_THREADS", 512)
    graph = gdsl.Graph(*rng.integers(0, 1500, (2, 3000)), 1500)
    for balance in ("auto", "block"):
        check(*problem("weighted_sum", 7, graph, rng, monkeypatch), on_device(balance, CUT))
        check(*problem("gine", 1, graph, rng, monkeypatch), on_device(balance, CUT))
