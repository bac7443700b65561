"""The benchmark suites. Each yields result rows, which `report` compares."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from gdsl.bench.edge_networks.suite import EAGER_AND_COMPILED, edges
from gdsl.bench.harness import Row, run, timed
from gdsl.bench.models import ATTENDING, SUMMING
from gdsl.bench.runner import Runner
from gdsl.native.host import thread_count

GENERATED = ("small", "medium", "large")
WIDTHS = (16, 32, 41, 64, 128, 256)
DENSITIES = (1e-4, 1e-3, 1e-2, 1e-1)
OURS = ("gdsl", "gdsl:repeating")
PYG = ("pyg:edge-index", "pyg:csr", "pyg:compile")
_SUMMERS = ("gdsl", "torch:csr", "torch:csr-64", "scipy")
SYSTEMS = (*OURS, *PYG, "pyg:csr-sparse-x", *_SUMMERS, *EAGER_AND_COMPILED, "dgl", "gdsl:limited")
_SWEPT_ROWS = 10_000


def products(runner: Runner) -> Iterator[Row]:
    sums = [f"sum {width}" for width in WIDTHS]
    others = [f"{kind} {width}" for kind in ("max", "sddmm") for width in (16, 64, 256)]
    for graph in GENERATED:
        for system in _SUMMERS:
            yield from runner.measure("product", graph, system, sums + others * (system != "scipy"))


def density(runner: Runner) -> Iterator[Row]:
    size = max(100, round(_SWEPT_ROWS * runner.options.scale**0.5))
    for share in DENSITIES:
        for system in _SUMMERS:
            yield from runner.measure("product", (size, share), system, ["sum 64"])


def epochs(runner: Runner) -> Iterator[Row]:
    for graph in (*GENERATED, *runner.options.data):
        for system in (*OURS, *PYG):
            yield from runner.measure("epoch", graph, system, SUMMING)
        yield from runner.measure("epoch", graph, "dgl", ("gcn", "sage-mean"))
        if graph not in ("medium", "large"):  # only its GCN takes sparse features
            yield from runner.measure("epoch", graph, "pyg:csr-sparse-x", ["gcn"])


def attention(runner: Runner) -> Iterator[Row]:
    """Memory is that of a second process, with the default allocator."""
    rows = [x for s in (*OURS, *PYG) for x in runner.measure("epoch", "medium", s, ATTENDING)]
    for model in ATTENDING:
        done = sorted((x for x in rows if x["case"] == model and "ms" in x), key=lambda x: x["ms"])
        fastest_peer = [x for x in done if x["system"] in PYG][:1]
        for row in (*(x for x in done if x["system"] == "gdsl"), *fastest_peer):
            (second,) = runner.measure("epoch", "medium", row["system"], [model], "memory")
            row["peak_bytes"] = second.get("peak_bytes")
    yield from rows


def memory(runner: Runner) -> Iterator[Row]:
    for model in ("gat", "gatv2"):
        for row in runner.measure("epoch", "large", "gdsl", [model], "memory"):
            yield row | {"data_bytes": runner.problem("large").stat().st_size}


def _mixed_work(runner: Runner, graph: str, **options: Any) -> list[Row]:
    return [
        *runner.measure("product", graph, "gdsl", ["sum 64"], **options),
        *runner.measure("epoch", graph, "gdsl:repeating", ("gcn", "gat"), **options),
    ]


def scaling(runner: Runner) -> Iterator[Row]:
    for graph in ("large-tenth", "large"):
        yield from _mixed_work(runner, graph)


def threads(runner: Runner) -> Iterator[Row]:
    for graph in ("medium", "star"):
        for count in sorted({1, min(2, thread_count()), thread_count()}):
            yield from (x | {"threads": count} for x in _mixed_work(runner, graph, threads=count))


def start(runner: Runner) -> Iterator[Row]:
    """The whole command for one epoch, so with its evaluation and its exit."""
    data = runner.options.data[:1]
    arguments = ["-m", "gdsl", "train", "--epochs=1", *(f"--data={name}" for name in data)]
    row = {"graph": data[0] if data else "generated", "system": "gdsl"}
    with tempfile.TemporaryDirectory(dir=runner.folder) as cache:
        settings = {"GDSL_CACHE": cache, "GDSL_DEVICE": "cpu"}
        for case in ("empty cache", "warm cache") if runner.chosen(["empty warm cache"]) else ():
            seconds, (_, problem) = timed(
                run, arguments, settings, None, False, runner.options.timeout
            )
            yield row | {"case": case} | ({"failed": problem} if problem else {"ms": 1e3 * seconds})


def calls(runner: Runner) -> Iterator[Row]:
    for system in ("gdsl", *PYG[:2]):
        yield from runner.measure("layer_call", "tiny", system, ("gcn", "sage-mean", "gat"))


def kernels(runner: Runner) -> Iterator[Row]:
    yield from runner.measure("epoch", "medium", "gdsl", SUMMING + ATTENDING, "profile")


SUITES: dict[str, Callable[[Runner], Iterator[Row]]] = {
    suite.__name__: suite
    for suite in (
        products, density, epochs, attention, memory, scaling, threads, start, calls, kernels,
        edges,
    )
}  # fmt: skip
