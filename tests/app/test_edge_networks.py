"""The models of the suite `edges` compute what their PyTorch twins do."""

import json

import numpy as np
import pytest

import gdsl
from gdsl.bench import report
from gdsl.bench.edge_networks import gdsl_models, inputs, ours

torch = pytest.importorskip("torch", reason="the `peers` extra is not installed")
pytest.importorskip("torch_geometric", reason="the `peers` extra is not installed")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gdsl.bench.edge_networks import peers, torch_models  # noqa: E402


def parts(out):
    return out if isinstance(out, tuple) else (out,)


@pytest.mark.parametrize("name", [*inputs.MODELS, *inputs.LAYERS])
def test_values_and_gradients_are_pytorchs(name, rng):
    sizes = {"width": 6, "depth": 2} if name in inputs.MODELS else {"width": 6}
    batch = inputs.batches(name, 0.004, 6 * (name in inputs.LAYERS))[0]
    batch = tuple(np.float64(x) if x.dtype.kind == "f" else x for x in batch)
    model = ours.model_of(name, **sizes)
    for parameter in model.parameters():  # so that no norm is left at its neutral start
        parameter.value = parameter.value + np.float32(0.1 * rng.normal(size=parameter.value.shape))
    twin = peers.model_like(model, name, **sizes).double()
    expected = twin(*peers.arguments(name, batch))
    torch_models.square(expected).backward()

    def loss(model, *args):
        return gdsl_models.square(out := model(*args)), out

    gradient = gdsl.grad(loss, has_aux=True)
    grads, out = gradient(model.astype(np.float64), *ours.arguments(name, batch))
    for actual, wanted in zip(parts(out), parts(expected), strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), rtol=1e-8, atol=1e-10)
    theirs = {
        key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in twin.named_parameters()
    }
    torch.testing.assert_close(peers.in_torch_layout(twin, grads), theirs, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("name", ["mesh", *inputs.LAYERS])
def test_the_needed_products_are_pytorchs_but_for_those_of_one_end(name):
    width, sizes = (128, {}) if name == "mesh" else (8, {"width": 8})
    (batch,) = inputs.batches(name, 0.01, **sizes)
    with FlopCounterMode(display=False) as counter:
        torch_models.BY_NAME[name](**sizes)(*peers.arguments(name, batch))
    ends = {"mesh": 12, "edge_conv": 2, "message_network": 2}.get(name, 0)
    spared = 2 * ends * width**2 * (batch[1].shape[1] - len(batch[0]))
    assert inputs.needed_flops(name, batch) == pytest.approx(
        3 * (counter.get_total_flops() - spared), rel=0.01
    )


def test_a_chosen_case_is_timed_beside_pytorch(cli, tmp_path):
    options = "--scale", 0.002, "--seconds", 0, "--out", tmp_path, "--without", "torch:compile"
    done = cli("bench", "edges", "--case", "edge_features 32", *options)
    assert done.code == 0, done.err
    rows = json.loads((tmp_path / "results.json").read_text())["suites"]["edges"]
    assert [row["system"] for row in rows] == ["gdsl", "numpy", "torch:eager"]
    assert rows[0]["checksum"] == pytest.approx(rows[2]["checksum"], rel=1e-4)
    assert "| layer edge_features 32 |" in done.out and "GFLOP/s" in done.out


def test_the_report_gives_each_figure_beside_its_yardstick():
    rows = [
        {"case": "gemm", "system": "numpy", "ms": 10.0, "flops": 1e9},
        {"case": "step mesh", "system": "gdsl", "ms": 40.0, "flops": 3e9},
        {"case": "memory mesh", "system": "torch:eager", "peak_bytes": 5e8},
        {"case": "memory mesh", "system": "gdsl:limited", "peak_bytes": 9e7, "limit": 1e8},
        {"case": "growth turns", "system": "gdsl", "ms": 2000.0, "size": 30},
        {"case": "growth turns", "system": "gdsl", "ms": 9000.0, "size": 300},
    ]
    suites = {"edges": [row | {"graph": "g"} for row in rows]}
    text = report.markdown({"processor": "", "versions": {}}, suites)
    for line in ("| step mesh | 3 | 75 | 75% |", "| 100 | 90 | 18% |", "| 300 | 9 | 4.5× |"):
        assert line in text
