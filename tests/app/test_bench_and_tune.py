import json

import pytest

from gdsl.bench import report
from gdsl.runtime import tuning

PNG = b"\x89PNG"


def test_the_benchmark_writes_json_tables_and_charts(cli, tmp_path):
    options = "--scale", 0.001, "--seconds", 0, "--out", tmp_path, "--without", "torch"
    done = cli("bench", "density", *options)
    assert done.code == 0, done.err
    rows = json.loads((tmp_path / "results.json").read_text())["suites"]["density"]
    assert len(rows) == 8 and all(row["ms"] > 0 for row in rows)
    assert "| 10.00% | sum 64 |" in done.out and "geometric mean" in done.out
    assert (tmp_path / "density.png").read_bytes().startswith(PNG)


def test_both_systems_train_the_same_models():
    pytest.importorskip("torch_geometric", reason="the `peers` extra is not installed")
    from gdsl.bench import models, ours, peers, problems

    problem = problems.arrays_of("tiny", 1)
    for model in (*models.SUMMING, *models.ATTENDING):
        theirs = peers.layers_and_graph("csr", problem, model, 64, 8)[0]
        sizes = sorted(p.numel() for layer in theirs for p in layer.parameters())
        assert sizes == sorted(p.value.size for p in ours._Net(model, 64, 8).parameters())
    for system, form in (
        (ours, "gdsl"),
        (ours, "repeating"),
        (peers, "csr"),
        (peers, "edge-index"),
    ):
        step, _ = system.epoch(form, problem, "gcn")
        losses = [step() for _ in range(30)]
        assert losses[-1] < 0.7 * losses[0]


def test_gdsl_is_compared_with_the_fastest_form_that_finished():
    times = {"gdsl": 10.0, "gdsl:repeating": 15.0, "pyg:csr": 30.0, "pyg:edge-index": 90.0}
    rows = [{"graph": "g", "case": "gcn", "system": x, "ms": ms} for x, ms in times.items()]
    rows.append({"graph": "g", "case": "gcn", "system": "pyg:compile", "failed": "no compiler"})
    text = report.markdown({"processor": "", "versions": {}}, {"epochs": rows})
    assert "| g | gcn | 10 | pyg:csr | 30 | 3.00× | 15 | 2.00× |" in text
    assert "no compiler" in text and not report.faults({"epochs": rows})


def test_a_wrong_product_or_a_failure_of_ours_spoils_the_run():
    row = {"graph": "g", "case": "sum 16", "ms": 1.0}
    rows = [row | {"system": "gdsl", "checksum": 5.0}, row | {"system": "scipy", "checksum": 5.1}]
    rows.append(row | {"system": "gdsl:repeating", "failed": "out of memory"})
    assert len(report.faults({"products": rows})) == 2


def test_tuning_names_the_best_width_and_draws_it(cli, tmp_path, monkeypatch, write_planetoid):
    monkeypatch.setattr(tuning, "path", lambda device: tmp_path / "tuning.json")
    monkeypatch.setattr(tuning, "_loaded", {})
    data, plot = write_planetoid(tmp_path / "tiny"), tmp_path / "widths.png"
    done = cli("tune", "--data", data, "--width", 16, "--width", 8, "--plot", plot, "--json")
    assert done.code == 0, done.err
    found = json.loads(done.out)
    gains = {row["width"]: row["plain_ms"] / row["tuned_ms"] for row in found["widths"]}
    assert list(gains) == [8, 16] and found["best_width"] == max(gains, key=gains.get)
    assert f"Best hidden size: {found['best_width']}" in done.err
    assert plot.read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "epoch"], "no suite 'epoch'"),
        (["bench", "--without", "jax"], "no peer 'jax'"),
        (["bench", "edges", "--case", "step meshes"], "No case has the words 'step meshes'"),
        (["bench", "--data", "nowhere"], "nowhere"),
        (["bench", "--out", __file__], "Cannot write"),
        (["tune", "--plot", "chart.py"], "must be a .png"),
    ],
)
def test_bad_options_are_refused_before_any_timing(cli, arguments, message, monkeypatch):
    monkeypatch.delenv("GDSL_DATA", raising=False)
    done = cli(*arguments)
    assert done.code == 1 and message in done.err
