"""Training epochs of ordinary PyG models, with and without `gdsl.torch.patch()`.

    python benchmarks/patched.py [--problems medium cora batches] [--models gcn gat] [--scale 1]

Each system runs in a process of its own, with glibc told to keep freed memory, which helps PyTorch.
The exit status is 1 if a run fails, the two systems disagree, or a layer on a fixed graph is left
to PyG. Small batches may be left to it on purpose.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gdsl.bench import problems
from gdsl.bench.harness import KEEP_FREED_MEMORY, machine
from gdsl.native.files import write_atomically
from gdsl.native.host import thread_count

PROBLEMS = {"medium": 3, "cora": 30, "batches": 5}  # with the number of epochs that are timed
MODELS = ("gcn", "gcn-cached", "sage", "gin", "gat")
WORKER = Path(__file__).with_name("patched_worker.py")


def target(problem: str, model: str, form: str) -> float:
    if problem != "medium":
        return 1.0
    return 1.3 if form == "csr" and model != "gat" else 3.0


def write(problem: str, path: Path, scale: float) -> None:
    if problem == "batches":
        np.savez(path, steps=max(2, round(100 * scale)))
    else:
        np.savez(path, **problems.arrays_of(problem, scale))


def run_worker(path: Path, system: str, epochs: int, cases: list[str]) -> dict[str, Any]:
    inherited = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
    command = [sys.executable, WORKER, path, system, str(epochs), str(thread_count()), *cases]
    done = subprocess.run(command, env=inherited | KEEP_FREED_MEMORY, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"{system} failed on {path.stem}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(problem: str, folder: Path, options: argparse.Namespace) -> list[dict[str, Any]]:
    write(problem, path := folder / f"{problem}.npz", options.scale)
    models = [m for m in options.models if problem != "batches" or m != "gcn-cached"]
    forms = ("edge_index",) if problem == "batches" else ("edge_index", "csr")
    cases = [f"{model}:{form}" for model in models for form in forms]
    epochs = options.epochs or PROBLEMS[problem]
    theirs, ours = (run_worker(path, system, epochs, cases) for system in ("pyg", "patched"))
    return [
        {
            "problem": problem,
            "model": case.partition(":")[0],
            "form": case.partition(":")[2],
            "pyg_ms": theirs[case]["epoch_ms"],
            "patched_ms": ours[case]["epoch_ms"],
            "agrees": bool(np.allclose(ours[case]["norms"], theirs[case]["norms"], 2e-3, 1e-6)),
            "accelerated": ours[case]["accelerated"],
        }
        for case in cases
    ]


def markdown(report: dict[str, Any]) -> str:
    processor, packages = report["hardware"]["processor"], report["hardware"]["versions"]
    versions = ", ".join(f"{name} {version}" for name, version in packages.items())
    lines = [
        f"{processor}; {versions}. Median epochs.",
        "",
        "| problem | model | edges as | PyG, ms | patched, ms | faster by | target |",
        "|---|---|---|---:|---:|---:|---|",
    ]
    for row in report["rows"]:
        names, ratio = (
            (row["problem"], row["model"], row["form"]),
            row["pyg_ms"] / row["patched_ms"],
        )
        verdict = f"{target(*names):g}×" + " **missed**" * (ratio < target(*names))
        verdict += " **results differ**" * (not row["agrees"])
        verdict += ", left to PyG" * (not row["accelerated"])
        times = f"{row['pyg_ms']:,.1f} | {row['patched_ms']:,.1f} | {ratio:.2f}×"
        lines.append(f"| {' | '.join(names)} | {times} | {verdict} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--scale", type=float, default=1.0, help="of the graph, and of the batches")
    parser.add_argument("--epochs", type=int, help="timed, after the first")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if (options.epochs is not None and options.epochs < 1) or not options.scale >= 0.001:
        parser.error("--epochs must be at least 1, and --scale at least 0.001")
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in options.problems for row in measure(name, Path(folder), options)]
    report = {"hardware": machine(), "rows": rows}
    print(markdown(report))
    if options.json:
        write_atomically(options.json, json.dumps(report, indent=1).encode())
    return int(
        not all(r["agrees"] and (r["accelerated"] or r["problem"] == "batches") for r in rows)
    )


if __name__ == "__main__":
    sys.exit(main())
