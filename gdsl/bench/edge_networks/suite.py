"""The suite's cases, and the processes that measure them."""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

from gdsl.bench.edge_networks.inputs import LAYERS, MODELS, WIDTHS
from gdsl.bench.harness import Row, run
from gdsl.bench.runner import SETTINGS, Runner

EAGER_AND_COMPILED = ("torch:eager", "torch:compile")
_GROWTH = {"turns": (30, 300), "depth": (2, 20)}
_GROWTH_SCALE = 0.02  # so that the time is the compiler's
_LIMIT_OF_EAGER, _LIMIT_OF_OWN = 0.2, 0.5  # the second where PyTorch is left out


def edges(runner: Runner) -> Iterator[Row]:
    """PyTorch's models need PyG too."""
    peers = [x for x in EAGER_AND_COMPILED if runner.has(x) and runner.has("pyg")]
    for part in (_speed, _memory):
        yield from part(runner, peers)
    for part_alone in (_start, _growth, _epochs):
        yield from part_alone(runner)


def _measured(
    runner: Runner, measure: str, systems: Sequence[str], cases: Sequence[str], **more: Any
) -> list[Row]:
    if not systems or not cases:
        return []
    print(f"{', '.join(cases)}: {', '.join(systems)}", file=sys.stderr, flush=True)
    job: Row = {"measure": measure, "systems": systems, "cases": cases}
    job |= {"scale": runner.options.scale, "seconds": runner.options.seconds, **more}
    settings = SETTINGS | ({"GDSL_CACHE": more["cache"]} if "cache" in more else {})
    command = "-m", "gdsl.bench.edge_networks.worker", json.dumps(job)
    rows, failure = run(command, settings, None, measure == "speed", runner.options.timeout)
    sent = {(row["case"], row["system"]) for row in rows}
    missing = (x for x in itertools.product(cases, systems) if x not in sent)
    rows += [{"case": case, "system": system, "failed": failure} for case, system in missing]
    return [{"graph": "generated", **row} for row in rows]


def _speed(runner: Runner, peers: Sequence[str]) -> Iterator[Row]:
    models = [f"{work} {name}" for work in ("step", "inference") for name in MODELS]
    cases = runner.chosen([*models, *(f"layer {name} {n}" for name in LAYERS for n in WIDTHS)])
    yield from (rows := _measured(runner, "speed", ["gdsl"], cases))
    if runner.chosen(["gemm"]) or any(row.get("flops") for row in rows):
        yield from _measured(runner, "speed", ["numpy"], ["gemm"])
    yield from _measured(runner, "speed", peers, cases)


def _memory(runner: Runner, peers: Sequence[str]) -> Iterator[Row]:
    cases = runner.chosen(f"memory {name}" for name in MODELS)
    yield from (eager := _measured(runner, "memory", [x for x in peers if "eager" in x], cases))
    peaks = {row["case"]: row.get("peak_bytes", 0) for row in eager}
    for case in cases:  # each in a new process, which has no buffers of another model
        yield (own := _own_peak(runner, "gdsl", case))
        limit = _LIMIT_OF_EAGER * peaks.get(case, 0) or _LIMIT_OF_OWN * own.get("peak_bytes", 0)
        if limit > 0 and runner.has("gdsl:limited"):
            yield _own_peak(runner, "gdsl:limited", case, int(limit))


def _own_peak(runner: Runner, system: str, case: str, limit: int | None = None) -> Row:
    """Compiling keeps memory of its own, so a process that had to compile is run once more."""
    (row,) = _measured(runner, "memory", [system], [case], limit=limit)
    if row.get("compiled"):
        (row,) = _measured(runner, "memory", [system], [case], limit=limit)
    return row


def _start(runner: Runner) -> Iterator[Row]:
    for case in runner.chosen(f"start {name}" for name in MODELS):
        with tempfile.TemporaryDirectory(dir=runner.folder) as cache:
            for state in ("empty", "warm"):
                (row,) = _measured(runner, "first_step", ["gdsl"], [case], cache=cache)
                yield row | {"cache": state}


def _growth(runner: Runner) -> Iterator[Row]:
    for case in runner.chosen(f"growth {what}" for what in _GROWTH):
        for size in _GROWTH[case.split()[1]]:
            with tempfile.TemporaryDirectory(dir=runner.folder) as cache:
                given = {"cache": cache, "size": size, "scale": _GROWTH_SCALE}
                (row,) = _measured(runner, "first_step", ["gdsl"], [case], **given)
                yield row | {"size": size}


def _epochs(runner: Runner) -> Iterator[Row]:
    cases = runner.chosen(["epoch gcn", "epoch sage-mean"])
    for system in ("gdsl", "gdsl:repeating", "dgl"):
        rows = runner.rows("epoch", "medium", system, [case.split()[1] for case in cases])
        yield from (row | {"case": case} for case, row in zip(cases, rows))
