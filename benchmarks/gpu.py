"""On a GPU: weighted sums beside cuSPARSE, and training steps beside PyG in each of its forms.

    python benchmarks/gpu.py [--cases sums gat:medium ...] [--json FILE] [--require-targets]

Each case is prepared and compiled in a process of its own, all at once. Then they are timed one
after another. Cora is read from GDSL_DATA; without it, a random graph of its size stands in.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import multiprocessing
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpu_cases

import gdsl
from gdsl.bench.harness import median_seconds, timed
from gdsl.native.files import write_atomically
from gdsl.runtime.cuda.drivers import driver_for

CASES = ("sums", "gcn:cora", "gat:cora", "gcn:medium", "gat:medium", "molecules")
TARGETS = {"gat:medium": 3.0, "gcn:medium": 0.0}  # times the best peer's speed. The others' is 1
ROUND_SECONDS = 0.04
PATIENCE_SECONDS = 90


def milliseconds(forms: dict[str, Callable[[], Any]], wait: Callable[[], None]) -> dict[str, float]:
    """The median of several rounds, in which the forms take turns. Each waits for the GPU."""

    def burst(work: Callable[[], Any], repeats: int) -> None:
        for _ in range(repeats):
            work()
        wait()

    repeats = {
        name: 1 + int(3 * ROUND_SECONDS / timed(burst, work, 3)[0]) for name, work in forms.items()
    }
    bursts = {name: functools.partial(burst, forms[name], n) for name, n in repeats.items()}
    return {name: 1e3 * x / repeats[name] for name, x in median_seconds(bursts, 0).items()}


def measure(case: str, device: str, ready: Any, turn: Any, results: Any) -> None:
    rows: list[dict[str, Any]] = []
    try:
        with gdsl.device(device):
            try:
                comparisons = gpu_cases.prepared(case, device)
            finally:
                # Past this, a case that is slow to compile would cost all the others' figures.
                with contextlib.suppress(threading.BrokenBarrierError):
                    ready.wait(PATIENCE_SECONDS)
            with turn:
                for name, (forms, refused) in comparisons.items():
                    times = milliseconds(forms, driver_for(device).synchronize)
                    row = {"case": name, "milliseconds": times, "refused": refused}
                    rows.append(judged(row | {"machine_was_idle": not ready.broken}))
    except Exception:
        rows.append({"case": case, "error": traceback.format_exc()})
    results.put(rows)


def judged(row: dict[str, Any]) -> dict[str, Any]:
    """The form "gdsl" against the fastest peer. gdsl's other forms are only listed."""
    times = row["milliseconds"]
    peer = min((name for name in times if not name.startswith("gdsl")), key=times.get)
    ratio, target = times[peer] / times["gdsl"], TARGETS.get(row["case"], 1.0)
    return row | {"best_peer": peer, "ratio": ratio, "meets_target": ratio >= target}


def show(row: dict[str, Any]) -> None:
    if "error" in row:
        return print(f"{row['case']} failed:\n{row['error']}")
    verdict = "" if row["meets_target"] else ", below its target"
    verdict += "" if row["machine_was_idle"] else ", while another case was compiling"
    print(f"{row['case']}: {row['ratio']:.2f} times as fast as {row['best_peer']}{verdict}")
    print(*(f"  {form:28}{ms:9.3f} ms" for form, ms in row["milliseconds"].items()), sep="\n")
    for form, reason in row["refused"].items():
        print(f"  {form:28}does not run: {reason}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--json", type=Path, help="write the times to this file")
    parser.add_argument("--require-targets", action="store_true", help="exit with 1 on a miss")
    parser.add_argument(
        "--device",
        default="cuda",
        choices=("cuda", "cuda-emulated"),
        help="on the emulator, tiny cases only show that the script runs",
    )
    options = parser.parse_args()
    try:
        print(identity := driver_for(options.device).identity, flush=True)
    except gdsl.Error as error:
        print(error, file=sys.stderr)
        return 2
    spawn, count = multiprocessing.get_context("spawn"), len(options.cases)
    shared = spawn.Barrier(count), spawn.Lock(), spawn.Queue()
    workers = [
        spawn.Process(target=measure, args=(x, options.device, *shared)) for x in options.cases
    ]
    for worker in workers:
        worker.start()
    rows: list[dict[str, Any]] = []
    while any(worker.is_alive() for worker in workers) or not shared[2].empty():
        with contextlib.suppress(queue.Empty):
            for row in shared[2].get(timeout=0.2):
                rows.append(row)
                show(row)
            if options.json:
                write_atomically(options.json, json.dumps({"gpu": identity, "rows": rows}).encode())
    if any(worker.exitcode for worker in workers):
        print("A case's process crashed.", file=sys.stderr)
        return 1
    is_missed = options.require_targets and not all(row.get("meets_target") for row in rows)
    return int(is_missed or any("error" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
