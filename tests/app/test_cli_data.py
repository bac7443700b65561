import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pyarrow", reason="needs the tables extra")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("edges.csv").write_text("ann;bob\ncy;di\ncy;cy\n")
    Path("labels.csv").write_text("name,label\nann,x\ncy,y\ndi,x\n")


def test_info(cli):
    refused = cli("info", "edges.csv")
    assert refused.code == 1 and "--header no" in refused.err
    arguments = "info", "edges.csv", "--header", "edges=no", "--labels", "labels.csv"
    facts = json.loads(cli(*arguments, "--undirected", "--json").out)
    assert [facts[key] for key in ("num_nodes", "num_edges", "self_loops")] == [4, 5, 1]
    assert facts["in_degree"] == {"min": 1, "median": 1, "mean": 1.25, "max": 2}
    assert facts["classes"] == {"x": 2, "y": 1}
    assert "edges.csv: 3 rows, separated by semicolons, no header." in cli(*arguments).out


def test_convert_replaces_nothing_unasked(cli):
    convert = "convert", "edges.csv", "out", "--header", "no"
    assert cli(*convert).code == 0
    assert "--overwrite" in cli(*convert, "--undirected").err
    assert json.loads(cli("info", "out", "--json").out)["num_edges"] == 3
    assert cli("convert", "out", "out", "--undirected", "--overwrite").code == 0
    assert json.loads(cli("info", "out", "--json").out)["num_edges"] == 5
    Path("out/notes.txt").write_text("mine")
    assert "would lose notes.txt" in cli(*convert, "--overwrite").err
    assert "not a converted data set" in cli("convert", "out", ".", "--overwrite").err
    assert sorted(path.name for path in Path().iterdir()) == ["edges.csv", "labels.csv", "out"]


def test_the_reading_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "reading.py"
    command = [sys.executable, script, "--edges", "2000", "--repeats", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "| text |" in done.stdout, done.stderr
