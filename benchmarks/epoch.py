"""A training epoch of GCN and GAT, in gdsl and in PyG.

    python benchmarks/epoch.py [--models gcn gat] [--systems gdsl pyg-csr] [--json FILE]

Each system runs in a process of its own, with the same graph, model, dropout and optimiser. Times
are taken with glibc told to keep freed memory, which helps PyTorch. Peak memory is that of a second
process, with the default allocator, over two epochs; it includes the libraries and the data.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from gdsl.graph.generators import skewed_graph
from gdsl.native.files import write_atomically
from gdsl.native.host import processor, thread_count

VERTICES, EDGES, FEATURES, CLASSES = 169_000, 2_300_000, 128, 40
MODELS = ("gcn", "gat")
SYSTEMS = ("gdsl", "pyg-edge-index", "pyg-csr", "pyg-compile")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
WORKER = Path(__file__).with_name("epoch_worker.py")


def write_problem(path: Path, scale: float) -> dict[str, int]:
    graph = skewed_graph(round(VERTICES * scale), round(EDGES * scale))
    rng, count = np.random.default_rng(0), graph.num_nodes
    np.savez(
        path,
        src=graph.src,
        dst=graph.dst,
        x=rng.standard_normal((count, FEATURES), dtype=np.float32),
        y=rng.permutation(count) % CLASSES,
        train=np.sort(rng.permutation(count)[: count // 2]),
    )
    largest = int(np.bincount(graph.dst).max())
    return {"vertices": count, "edges": graph.num_edges, "largest_degree": largest}


def run_worker(
    problem: Path, model: str, system: str, epochs: int, settings: dict[str, str], timeout: float
) -> dict[str, Any]:
    """What the worker measured, or the reason why it failed."""
    inherited = {name: value for name, value in os.environ.items() if "MALLOC_" not in name}
    command = [sys.executable, WORKER, problem, model, system, str(epochs), str(thread_count())]
    with subprocess.Popen(
        command,
        env=inherited | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as worker:
        try:
            output, errors = worker.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return {"failed": f"not finished in {timeout:g} s"}
        finally:
            if worker.poll() is None:
                os.killpg(worker.pid, signal.SIGKILL)  # with the compilers that it started
    if worker.returncode:
        return {"failed": (errors.strip().splitlines() or [f"exit {worker.returncode}"])[-1]}
    return json.loads(output.splitlines()[-1])


def measure(problem: Path, model: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    def run(system: str, epochs: int, settings: dict[str, str]) -> dict[str, Any]:
        print(f"{model}, {system}: {'time' if settings else 'memory'}", file=sys.stderr, flush=True)
        return run_worker(problem, model, system, epochs, settings, options.timeout)

    rows = {
        system: {"model": model, "system": system} | run(system, options.epochs, KEEP_FREED_MEMORY)
        for system in options.systems
    }
    fastest = speedups(list(rows.values())).get(model, {}).get("against")
    compared = ("gdsl", fastest) if fastest else rows
    weighed = {"none": (), "fastest": compared, "all": rows}[options.memory]
    for system, row in rows.items():
        row.pop("peak_bytes", None)  # inflated by the memory that was kept
        if system in weighed and "failed" not in row:
            second = run(system, 1, {})
            if "failed" in second:
                row["memory_failed"] = second["failed"]
            else:
                row["peak_bytes"] = second["peak_bytes"]
    return list(rows.values())


def speedups(rows: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each model, gdsl against the fastest form of PyG that finished."""
    found = {}
    for model in MODELS:
        times = {
            r["system"]: r["epoch_ms"] for r in rows if r["model"] == model and "epoch_ms" in r
        }
        ours = times.pop("gdsl", None)
        if ours and times:
            best = min(times, key=times.__getitem__)
            found[model] = {"against": best, "times_faster": times[best] / ours}
    return found


def hardware() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    packages = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        "processor": names[0] if names else f"{platform.machine()} {processor().name}",
        "vector_bits": 32 * processor().lanes,
        "threads": thread_count(),
        "versions": {
            x: packages[x] for x in ("numba", "torch", "torch_geometric") if x in packages
        },
    }


def markdown(report: dict[str, Any]) -> str:
    machine, graph = report["hardware"], report["graph"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [
        f"{machine['processor']}, {machine['vector_bits']}-bit vectors, "
        f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}; {versions}.",
        f"{graph['vertices']:,} vertices, {graph['edges']:,} edges, largest degree "
        f"{graph['largest_degree']:,}. The median of {report['epochs']} epochs after the first.",
        "",
        "| model | system | epoch, ms | first epoch, s | peak memory, MB |",
        "|---|---|---:|---:|---:|",
    ]
    for row in report["rows"]:
        if "failed" in row:
            cells = f"failed: {row['failed'].replace('|', '/')} | |"
        else:
            peak = f"{row['peak_bytes'] / 1e6:,.0f}" if "peak_bytes" in row else "not measured"
            cells = f"{row['epoch_ms']:,.1f} | {row['first_epoch_s']:.1f} | {peak}"
        lines.append(f"| {row['model']} | {row['system']} | {cells} |")
    lines += [""] + [
        f"- {model}: gdsl is {found['times_faster']:.2f} times as fast as {found['against']}."
        for model, found in report["speedups"].items()
    ]
    return "\n".join(lines).rstrip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--scale", type=float, default=1.0, help="of the vertices and edges")
    parser.add_argument("--epochs", type=int, default=3, help="timed, after the first")
    parser.add_argument(
        "--memory",
        choices=("fastest", "all", "none"),
        default="fastest",
        help="the forms of PyG whose memory is measured beside gdsl's",
    )
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each process")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args()
    if options.epochs < 1 or not options.scale >= 0.001:
        parser.error("--epochs must be at least 1, and --scale at least 0.001")

    with tempfile.TemporaryDirectory() as folder:
        problem = Path(folder) / "problem.npz"
        graph = write_problem(problem, options.scale)
        rows = [row for model in options.models for row in measure(problem, model, options)]
    report = {"hardware": hardware(), "graph": graph, "epochs": options.epochs, "rows": rows}
    report["speedups"] = speedups(rows)
    print(markdown(report))
    if options.json:
        write_atomically(options.json, json.dumps(report, indent=1).encode())
    return int(any("failed" in row or "memory_failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
