import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def run(script, *options):
    command = [sys.executable, BENCHMARKS / script, *map(str, options)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_missed_accuracy_is_reported_as_a_miss(tmp_path, monkeypatch, write_planetoid):
    # Two test vertices alike in everything but their labels: only one can be right.
    graph = {vertex: [] for vertex in range(7)}
    folder = write_planetoid(tmp_path, "cora", graph=graph, tx=np.ones((2, 3)))
    monkeypatch.setenv("GDSL_DATA", str(folder))
    options = "--models", "sgc", "--data", "cora", "--seeds", 2, "--json", tmp_path / "out.json"
    done = run("accuracy.py", *options)
    assert done.returncode == 1 and "**missed**" in done.stdout
    (row,) = json.loads((tmp_path / "out.json").read_text())
    assert (row["mean"], row["published"], len(row["runs"])) == (50, 81.0, 2)


@pytest.mark.parametrize(("system", "options"), [("gdsl", []), ("pyg-csr", ["--memory", "none"])])
def test_the_epoch_benchmark_runs(tmp_path, system, options):
    if system != "gdsl":
        pytest.importorskip("torch_geometric", reason="the `peers` extra is not installed")
    small = "--scale", 0.002, "--models", "gcn", "--systems", system
    done = run("epoch.py", *small, *options, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["losses"][-1] < row["losses"][0] and ("peak_bytes" in row) == (not options)
    assert f"| gcn | {system} |" in done.stdout


def test_gdsl_is_compared_with_the_fastest_form_that_finished():
    times = {"gdsl": 10.0, "pyg-csr": 30.0, "pyg-edge-index": 90.0}
    rows = [{"model": "gcn", "system": system, "epoch_ms": ms} for system, ms in times.items()]
    rows.append({"model": "gcn", "system": "pyg-compile", "failed": "no compiler"})
    speedups = runpy.run_path(str(BENCHMARKS / "epoch.py"))["speedups"]
    assert speedups(rows) == {"gcn": {"against": "pyg-csr", "times_faster": 3.0}}
