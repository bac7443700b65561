"""Every schedule gives the same result, and the tuner keeps only what it has checked."""

import json
import shutil
from pathlib import Path

import graphs
import numpy as np
import pytest

import gdsl
from compiler import oracle
from gdsl import nn
from gdsl.frontend.inspect.tuner import tune
from gdsl.runtime import search, tuning
from gdsl.runtime.cpu import CpuExecutable
from gdsl.runtime.tuned import shape_of

SCHEDULES = [
    (270, {"register_block": 3, "prefetch": 64, "source_block": 2, "by_degree": True}),
    (270, {"feature_tile": 32, "prefetch": -1}),
    (41, {"feature_tile": 16, "source_block": 3, "grain": 16}),
]


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "path", lambda device: tmp_path / "tuning" / f"{device}.json")
    monkeypatch.setattr(tuning, "_loaded", {})


@gdsl.vertex
def mixed(v, x, w, b):
    near = [x[e.src] * w[e] for e in v.in_edges]
    weighted = sum(a * x[e.src] for a, e in zip(gdsl.softmax(w[e] for e in v.in_edges), v.in_edges))
    return nn.dropout(weighted + gdsl.max(near) + gdsl.var(near), 0.2, True) + b


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


def places(function, graph, *args):
    kernels = gdsl.explain(function, graph, *args).kernels
    steps = [k._step for k in kernels if k.kind == "advance"]
    shapes = [shape_of(graph._grouping(end)) for end in ("src", "dst")]
    return [(step.tuning_key, shape) for step in steps for shape in shapes]


def running_schedules(monkeypatch):
    """A list that gets the sharing of each pass over edges that runs."""
    seen, replay = [], CpuExecutable._replay

    def watched(self, binding):
        chosen = replay(self, binding)
        seen.extend((g.edge_pass.sharing, g.steps[0]) for g in chosen._groups if g.edge_pass)
        return chosen

    monkeypatch.setattr(CpuExecutable, "_replay", watched)
    return seen


@pytest.mark.parametrize(("width", "settings"), SCHEDULES, ids=str)
def test_every_schedule_gives_the_same_values_and_gradients(width, settings, rng, monkeypatch):
    def loss(*args):
        result = mixed(*args)
        return np.sin(result).sum(), result

    step = gdsl.grad(loss, (1, 3), has_aux=True)
    graph = graphs.hubs(rng)
    x = rng.integers(-2, 3, (12, width)) / 4  # with ties
    args = graph, x, rng.integers(1, 3, graph.num_edges) / 2, rng.normal(size=width)
    expected, seen = oracle.evaluated(step, *args), running_schedules(monkeypatch)
    with tuning.trying(dict.fromkeys(places(step, *args), settings)):
        seen.clear()
        for actual, wanted in zip(oracle.flat(step(*args)), expected, strict=True):
            oracle.assert_close(actual, wanted)
    assert {sharing.source_block for sharing, _ in seen} == {settings.get("source_block", 0)}
    assert all(step.feature_tiles > 1 for _, step in seen) == ("feature_tile" in settings)


@pytest.fixture
def favourite(monkeypatch):
    """Stands in for the clock: sorting by degree halves the time."""

    def times(self, *rivals):
        return [{p: 1 / (1 + ("by_degree" in own)) for p, own in rival.items()} for rival in rivals]

    monkeypatch.setattr(search.Search, "_times", times)
    monkeypatch.setattr(search, "_cpu_candidates", lambda *_: {"grain": [64], "by_degree": [True]})


def test_the_winner_is_stored_and_used_on_graphs_of_that_shape(favourite, rng, monkeypatch):
    graph, x = graphs.hubs(rng), rng.normal(size=(12, 4))
    report = tune(total, graph, x)
    assert [kernel.settings for kernel in report.kernels] == [{"by_degree": True}]
    assert "by_degree=True" in str(report) and "registers of" in str(report)
    monkeypatch.setattr(tuning, "_loaded", {})  # as in a new process
    seen = running_schedules(monkeypatch)
    for other in (graph, graphs.plain(rng)):
        oracle.assert_close(total(other, x), oracle.literally(total, other, x))
    assert [sharing.by_degree for sharing, _ in seen] == [True, False]


def test_a_candidate_with_another_result_is_rejected(favourite, rng, monkeypatch):
    from gdsl.graph import segments

    reordered = segments._reordered
    broken = lambda *args: (runs := reordered(*args))._replace(vertices=runs.vertices[::-1].copy())  # noqa: E731
    monkeypatch.setattr(segments, "_reordered", broken)
    with pytest.warns(UserWarning, match="`by_degree` changes the result"):
        report = tune(total, graphs.hubs(rng), rng.normal(size=(12, 4)))
    assert [kernel.settings for kernel in report.kernels] == [{}]


def test_tuning_a_training_step_leaves_its_state_alone(rng):
    graph, x = graphs.many_vertices(rng), np.float32(rng.normal(size=(400, 4)))
    layer = nn.SAGEConv(4, 2)
    optimizer, before = nn.Adam(layer.parameters()), layer.state_dict()
    report = tune(lambda graph, x: optimizer.minimize((layer(graph, x) ** 2).sum()), graph, x)
    assert len(report.kernels) == 2
    assert all(0 < k.seconds <= k.default_seconds and k.candidates > 5 for k in report.kernels)
    np.testing.assert_equal(layer.state_dict(), before)
    assert "no pass over edges" in str(tune(lambda x: x + 1, x))


@pytest.mark.parametrize(
    "damage",
    [
        "",
        "[]",
        '{"format": 2, "winners": {}}',
        '{"format": 1, "winners": {"k": 3}}',
        *(
            json.dumps({"format": 1, "winners": {"k": {"s": settings}}})
            for settings in ({"prefetch": 65}, {"grain": 0}, {"grain": 99.0}, {"unknown": 1})
        ),
    ],
)
def test_a_damaged_file_is_ignored_with_a_warning(damage, rng):
    tuning.path("cpu").parent.mkdir()
    tuning.path("cpu").write_text(damage)
    args = graphs.plain(rng), rng.normal(size=(12, 4))
    with pytest.warns(UserWarning, match="tuning file .* is ignored"):
        oracle.assert_close(total(*args), oracle.literally(total, *args))


def test_format_1_still_opens():
    tuning.path("cpu").parent.mkdir()
    shutil.copy(Path(__file__).with_name("tuning_format_1.json"), tuning.path("cpu"))
    (shapes,) = tuning.winners("cpu").values()
    assert shapes == {"rows 2^17, edges 2^21, degree 4^6": {"feature_tile": 32, "by_degree": True}}
