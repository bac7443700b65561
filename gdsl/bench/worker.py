"""The subprocess that benchmarks one system. It takes a JSON job and prints JSON for each case."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import gc
import importlib
import json
import os
import sys
import time
import warnings
from typing import Any

import numpy as np
import scipy.sparse

import gdsl
from gdsl.bench import problems
from gdsl.bench.harness import Row, median_seconds, peak_bytes, send
from gdsl.native.host import thread_count

_SETTLING_SECONDS = 1.0  # the threads of a library that has just been loaded spin for a while
_MEMORY_SHARE = 0.85  # of the machine's; past it an allocation fails, rather than the machine


def _timed(job: Row, source: Any, case: str) -> Row:
    system, _, form = job["system"].partition(":")
    module = importlib.import_module(f"gdsl.bench.{'ours' if system == 'gdsl' else 'peers'}")
    if system != "gdsl" and job["work"] == "epoch":  # here, since it lasts as long as the process
        importlib.import_module("torch").set_flush_denormal(True)
    call, values = getattr(module, job["work"])(form or system, source, case)
    first = call()
    if isinstance(first, float) and not np.isfinite([first, call()]).all():
        raise ArithmeticError("the loss is not finite")
    if job["measure"] == "memory":
        return {"peak_bytes": peak_bytes()}
    found = {}
    if values:  # weighted by position, so that the order is compared too
        flat = values(first).ravel()
        found["checksum"] = float(np.dot(flat[::7].astype(float), np.arange(len(flat[::7])) % 13))
    del first
    time.sleep(_SETTLING_SECONDS * (case is job["cases"][0] and job["seconds"] > 0))
    return found | {"ms": 1e3 * median_seconds({form: call}, job["seconds"])[form]}


def _profiled(job: Row, source: Any, case: str) -> Row:
    from gdsl.bench import ours

    step, args = ours.training_step("repeating", source, case)
    profile = gdsl.profile(step, *args)
    kernels = [
        {"name": k.name, "graph": k.is_graph_work, "ms": 1e3 * k.seconds, "bytes": k.bytes}
        for k in profile.kernels
    ]
    times = {"graph_ms": 1e3 * profile.graph_seconds, "dense_ms": 1e3 * profile.dense_seconds}
    return {**times, "kernels": kernels, "bandwidth": _bandwidth()}


@functools.cache
def _bandwidth() -> float:
    """Bytes a second that all the threads read from arrays far larger than the caches."""
    arrays = [np.ones((1 << 27) // thread_count(), np.int32) for _ in range(thread_count())]
    with concurrent.futures.ThreadPoolExecutor(len(arrays)) as threads:
        seconds = median_seconds({"read": lambda: list(threads.map(np.max, arrays))}, 0.2)["read"]
    return sum(array.nbytes for array in arrays) / seconds


def main(job: Row) -> None:
    warnings.simplefilter("ignore")
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource

        most = int(_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    if isinstance(job["problem"], list):
        size, share = job["problem"]
        source = scipy.sparse.random_array((size, size), density=share, dtype="f4", rng=0).tocsr()
    else:
        source = np.load(job["problem"])
        source = problems.matrix(source) if job["work"] == "product" else source
    for case in job["cases"]:
        try:
            found = (_profiled if job["measure"] == "profile" else _timed)(job, source, case)
        except Exception as error:  # a peer that cannot run a case is a result too
            found = {"failed": f"{type(error).__name__}: {str(error).strip()[:200]}"}
        send(found)
        gc.collect()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
