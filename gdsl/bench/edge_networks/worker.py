"""One process of the suite. It is given a job as JSON, and sends a row for each case and system."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gdsl
from gdsl.bench.edge_networks import inputs, ours
from gdsl.bench.harness import Row, median_seconds, peak_bytes, send, timed

_TINY = 0.01  # a scale at which code is loaded, and next to no memory is used
_ROUNDS = 3
_GEMM_SIZE = 2048


def _repeated(system: str, work: str, name: str, sizes: dict[str, int]) -> Any:
    model = ours.model_of(name, **sizes)
    if system.startswith("gdsl"):
        return ours.repeated(work, name, model)
    from gdsl.bench.edge_networks import peers

    return peers.repeated(work, name, peers.model_like(model, name, **sizes), "compile" in system)


def speed(job: Row, case: str) -> Iterator[Row]:
    if case == "gemm":
        a, b, out = np.random.default_rng(0).random((3, _GEMM_SIZE, _GEMM_SIZE), np.float32)
        seconds = median_seconds({case: lambda: np.matmul(a, b, out=out)}, job["seconds"])[case]
        yield {"system": "numpy", "ms": 1e3 * seconds, "flops": 2 * _GEMM_SIZE**3}
        return
    work, name, sizes = inputs.parsed(case)
    batches, calls, losses = inputs.batches(name, job["scale"], **sizes), {}, {}
    for system in job["systems"]:
        try:
            call = _repeated(system, work, name, sizes)(batches)
            losses[system] = call()
            if not math.isfinite(losses[system]):
                raise ArithmeticError("the loss is not finite")
            for _ in batches[1:]:  # another size may compile again
                call()
            calls[system] = call
        except Exception as error:  # a peer that cannot run a case is a result too
            yield {"system": system, "failed": _reason(error)}
    flops = None if work == "inference" else inputs.needed_flops(name, batches[0])
    for system, seconds in (
        median_seconds(calls, job["seconds"], rounds=_ROUNDS).items() if calls else ()
    ):
        row = {"system": system, "ms": 1e3 * seconds, "checksum": losses[system]}
        yield row | ({"flops": flops} if system == "gdsl" else {})


def memory(job: Row, case: str) -> Iterator[Row]:
    """Above what a process holds with its code, its data, the weights and Adam's moments."""
    (system,), name = job["systems"], case.split()[1]
    over = _repeated(system, "step", name, {})
    over(inputs.batches(name, _TINY))()
    call = over(inputs.batches(name, job["scale"]))
    held = _restart_peak()
    with gdsl.device("cpu", memory_limit=job.get("limit")):
        call()  # which plans the step. What it keeps still counts
        _restart_peak()
        call()
    row = {"system": system, "peak_bytes": peak_bytes() - held, "limit": job.get("limit")}
    yield row | {"compiled": "numba" in sys.modules}


def _restart_peak() -> int:
    """Give freed memory back, and count the peak from the resident size, which is returned."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    with contextlib.suppress(OSError):  # only Linux has it
        Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def first_step(job: Row, case: str) -> Iterator[Row]:
    name = {"depth": "mesh"}.get(word := case.split()[1], word)
    sizes = {word: job["size"]} if "size" in job else {}
    call = _repeated("gdsl", "step", name, sizes)(inputs.batches(name, job["scale"]))
    yield {"system": "gdsl", "ms": 1e3 * timed(call)[0]}


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def main(job: Row) -> None:
    warnings.simplefilter("ignore")
    if is_torch := job["systems"][0].startswith("torch"):
        import torch

        torch.set_flush_denormal(True)  # before its threads start, since they inherit it
    measure = {"speed": speed, "memory": memory, "first_step": first_step}[job["measure"]]
    for case in job["cases"]:
        for row in measure(job, case):
            send({"case": case, **row})
        if is_torch:
            torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
