import json
import subprocess
import sys
from pathlib import Path

import numpy as np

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
