"""`explain`, `profile` and debug mode."""

import math
import xml.etree.ElementTree

import layers
import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.ir import elementwise

GRAPH = gdsl.Graph([0, 1, 2, 0, 3], [1, 2, 1, 0, 1], 5)


@pytest.fixture
def gat_args(rng):
    shapes = [(5, 12), (12, 64), (8, 8), (8, 8)]
    return GRAPH, *(rng.normal(size=shape).astype("f4") for shape in shapes)


def test_explain_shows_the_users_names_and_lines(rng):
    explanation = gdsl.explain(layers.weighted_sum, GRAPH, np.ones((5, 41), "f4"), np.ones(5, "f4"))
    (kernel,) = explanation.kernels
    assert "total += w[e] * x[e.src]" in kernel.source and {"x", "w"} <= {
        a.name for a in kernel.reads
    }
    assert kernel.name in kernel.assembly and "ret" in kernel.assembly
    assert "total: V[41] = reduce" in explanation.ir
    assert 5 * 41 * 4 <= explanation.peak_bytes < 10_000
    assert kernel.source.splitlines()[-1] in str(explanation)


def test_explain_says_what_moved_and_why(gat_args):
    gradient = gdsl.grad(lambda *args: np.sin(layers.gat(*args)).sum(), 2)
    notes = gdsl.explain(gradient, *gat_args).notes
    assert {"hoisted", "fused", "recomputed"} <= {note.action for note in notes}
    assert any("x[u] @ W" in note.line.text for note in notes if note.action == "hoisted")
    largest = gdsl.vertex(
        lambda v, x: gdsl.reduce(np.maximum, (x[e.src] for e in v.in_edges), -np.inf)
    )
    text = str(gdsl.explain(gdsl.grad(lambda x: largest(GRAPH, x).sum()), gat_args[1]))
    assert "stored: The gradient of `gdsl.reduce`" in text


def test_the_page_holds_the_function_the_picture_and_the_kernels(gat_args):
    explanation = gdsl.explain(layers.gat, *gat_args)
    page = explanation.html()
    picture = xml.etree.ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert len(picture.findall(".//{*}rect")) == len(explanation.kernels) == 3
    assert "Velickovic" in page and all(kernel.name in page for kernel in explanation.kernels)
    assert explanation._repr_html_() in page


def test_the_page_shows_source_as_text():
    layer = gdsl.vertex(lambda v, x: x[v] * len("<script>"))
    assert "<script" not in gdsl.explain(layer, GRAPH, np.ones(5)).html()


def test_inspecting_a_step_changes_nothing(gat_args):
    model, x = nn.GCNConv(12, 8), gat_args[1]
    optimizer, before = nn.Adam(model.parameters()), model.state_dict()

    @gdsl.jit
    def step(x):
        optimizer.minimize(nn.dropout(model(GRAPH, x)).sum())

    gdsl.seed(1)
    gdsl.explain(step, x)
    profile = gdsl.profile(step, x)
    mask = nn.dropout(x)
    gdsl.seed(1)
    np.testing.assert_equal((model.state_dict(), mask), (before, nn.dropout(x)))
    assert profile.graph_seconds > 0 and profile.dense_seconds > 0
    assert sum(kernel.seconds for kernel in profile.kernels) == pytest.approx(profile.seconds)
    assert all(kernel.bytes and kernel.name in str(profile) for kernel in profile.kernels)


@gdsl.vertex
def risky(v, x, w):
    safe = sum(math.log(w[e]) if w[e] > 0 else 0 for e in v.in_edges)
    peak = gdsl.max(x[e.src] for e in v.in_edges)
    root = np.sqrt(x[v] + 1)
    return safe + peak + root


def test_debug_names_the_first_line_that_is_not_finite():
    x, w = np.ones(5, "f4"), np.array([1, -1, 2, 0, 3], "f4")
    with gdsl.debug():
        assert np.isfinite(risky(GRAPH, x, w)).all()
        x[3] = -2
        with pytest.raises(gdsl.Error, match=r"(?s)`sqrt` gives NaN.*row 3.*root = np\.sqrt"):
            risky(GRAPH, x, w)
        x[3] = np.inf
        with pytest.raises(gdsl.Error, match="`x` holds an infinity, in row 3"):
            risky(GRAPH, x, w)
    assert np.isinf(risky(GRAPH, x, w)).any()


def test_debug_finds_a_bad_gradient_before_the_update(monkeypatch):
    weight = nn.Parameter(np.zeros(2, "f4"))
    optimizer = nn.SGD([weight], lr=1.0)

    @gdsl.jit
    def step():
        optimizer.minimize(np.sqrt(weight).sum())

    monkeypatch.setenv("GDSL_DEBUG", "1")
    with pytest.raises(gdsl.Error, match=r"(?s)an infinity.*np\.sqrt\(weight\)"):
        step()
    assert weight.value.tolist() == [0, 0]


def test_debug_catches_a_kernel_that_is_wrong(monkeypatch, rng):
    layer = gdsl.vertex(lambda v, x: sum(np.sinh(x[e.src]) for e in v.in_edges))
    graph = gdsl.Graph(rng.integers(0, 50, 200), rng.integers(0, 50, 200), 50)
    monkeypatch.setattr(elementwise.sinh, "template", "cosh({0})")
    with gdsl.debug(), pytest.raises(gdsl.Error, match="differs from the literal run"):
        gdsl.jit(lambda x: layer(graph, 2 * x).sum())(rng.normal(size=(50, 3)))
