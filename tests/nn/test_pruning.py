"""Steps that read only some rows of a model's output, against the trace as NumPy evaluates it."""

import gc
import os
import runpy
import types
import weakref

import gpus
import numpy as np
import pytest
from compiler import fuzz, oracle, random_programs
from nn import cases

import gdsl
from gdsl import nn
from gdsl.frontend.program import trees
from gdsl.ir.core import walk
from gdsl.runtime import program, pruning

WIDTH = 5


def leaves(tree):
    found = []
    trees.mapped(lambda x: found.append(x) if x is not None else None, tree)
    return found


def assert_agrees(step, *args, device="cpu", tolerance=1e-9, **options):
    results = []
    for name, settings in ((device, options), ("python", {})):
        gdsl.seed(0)
        with gdsl.device(name, **settings):
            results.append(leaves(step(*args)))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def rows_written(step, *args, kind="dense", **options):
    """For each kernel of that kind that gives rows, how many it gives."""
    kernels = (k for k in gdsl.explain(step, *args, **options).kernels if k.kind == kind)
    arrays = (x for k in kernels if not k.once for x in k.writes)
    return {
        x.bytes // (8 * WIDTH) for x in arrays if x.type.endswith(f"[{WIDTH}]") and x.type[0] == "V"
    }


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(pruning, "LEAST_ROWS", 0)


@pytest.fixture
def reduced_rows(monkeypatch, any_size, request):
    """The spaces of each program. NumPy runs it, since compiling every layer takes minutes.

    The full tests compile the layers, and the first 80 random programs.
    """
    spaces, build = set(), program._built
    seed = request.getfixturevalue("seed") if "seed" in request.fixturenames else 0

    def built(device, outputs, states):
        spaces.update(node.space.name for node in walk(outputs) if node.space)
        if os.environ.get("GDSL_TEST_FULL") and seed < 80:
            return build(device, outputs, states)
        evaluated = program.Evaluated(outputs, states)
        return types.SimpleNamespace(run=lambda binding, left=0: evaluated.run(binding))

    monkeypatch.setattr(program, "_built", built)
    return spaces


@pytest.mark.parametrize("name", cases.CASES)
def test_every_layer_gives_the_same_pruned(name, rng, reduced_rows):
    case = cases.CASES[name]
    layer, graph = cases.build(case).astype("float64"), cases.graph_for(case, rng)
    x, *rest = cases.inputs_for(case, rng)
    before = nn.SAGEConv(4, 4).astype("float64")
    is_deep = case.inputs.split()[0] == "x"

    def loss(layer, before, x, rest, ids):
        x = nn.dropout(np.tanh(before(graph, x)), 0.3) if is_deep else x
        return np.sin(layer(graph, x, *rest)[ids]).sum()

    step = gdsl.value_and_grad(loss, argnums=(0, 1, 2) if is_deep else 0)
    for ids in ([3, 8, 3], [8], [0, 1], range(9)):  # vertex 8 has no in-edges
        assert_agrees(step, layer, before, x, rest, np.array(ids), tolerance=1e-7)
    assert any(space.startswith("E_") for space in reduced_rows)


@pytest.mark.parametrize("seed", range(600 if os.environ.get("GDSL_TEST_FULL") else 30))
def test_random_programs_give_the_same_pruned(seed, tmp_path, reduced_rows):
    written, rng = random_programs.generate(seed), np.random.default_rng(seed)
    (path := tmp_path / "program.py").write_text(written.source)
    model = runpy.run_path(str(path))["model"]
    graph = gdsl.Graph(*rng.integers(40, size=(2, 70)), 40)
    arrays = [fuzz._array(x, graph, rng, np.float64) for x in written.arguments.values()]
    both = gdsl.value_and_grad(
        lambda ids, _, *arrays: np.sin(model(graph, *arrays)[ids]).sum(), written.varying[1:]
    )
    for count in (2, 12):
        arguments = rng.integers(40, size=count), None, *arrays
        for mine, theirs in zip(
            leaves(both(*arguments)), oracle.evaluated(both, *arguments), strict=True
        ):
            oracle.assert_close(mine, theirs, slack=1e-7)


def test_wide_weights_by_edge_type_are_pruned_too(rng, any_size):
    graph, layer = chain(60), nn.RGCNConv(24, 24, 40).astype("float64")
    kind, x = rng.integers(40, size=59), rng.normal(size=(60, 24))
    typed = gdsl.grad(lambda layer, x, ids: np.sin(layer(graph, x, kind)[ids]).sum(), (0, 1))
    assert_agrees(typed, layer, x, np.array([2, 7]))
    kernels = gdsl.explain(typed, layer, x, np.array([2, 7])).kernels
    assert not [a for k in kernels for a in k.writes if a.type.startswith("E[24")]


def chain(count=5000):
    """Vertex v has edges from 2v + 1 and 2v + 2, so each layer needs twice the rows."""
    children = np.arange(1, count)
    return gdsl.Graph(children, (children - 1) // 2)


def three_layers(*middle):
    layers = (
        nn.SAGEConv(WIDTH, WIDTH),
        *middle,
        nn.Dropout(0.5),
        nn.SAGEConv(WIDTH, WIDTH),
        nn.SAGEConv(WIDTH, WIDTH),
    )
    return nn.Sequential(*layers).astype("float64")


@gdsl.value_and_grad
def step(model, graph, x, ids):
    return np.sin(model(graph, x)[ids]).sum()


def test_each_layer_runs_for_the_rows_that_the_next_reads(rng):
    arguments = three_layers(), chain(), rng.normal(size=(5000, WIDTH)), np.array([0])
    assert rows_written(step, *arguments) == {1, 3, 7}
    assert_agrees(step, *arguments)
    arguments[3][0] = 4999  # in place, and to a vertex with no in-edges
    assert_agrees(step, *arguments)
    assert_agrees(step, *arguments[:3], np.zeros(0, int))


def test_pruning_stops_at_a_batch_norm_in_training(rng):
    model = three_layers(nn.BatchNorm(WIDTH))
    arguments = model, chain(), rng.normal(size=(5000, WIDTH)), np.array([0])
    assert {1, 3, 5000} == rows_written(step, *arguments)
    model.eval()
    assert {1, 3, 7} == rows_written(step, *arguments)


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_sees_all_its_rows(training, rng, reduced_rows):
    model = three_layers(nn.BatchNorm(WIDTH)).train(training)
    own = gdsl.grad(lambda model, graph, x, ids: np.sin(model(graph, x)[ids]).sum())
    assert_agrees(own, model, chain(50), rng.normal(size=(50, WIDTH)), np.array([1, 9]))
    assert "V_1" in reduced_rows


def test_what_is_not_read_may_be_nan(rng):
    arguments = three_layers(), chain(), rng.normal(size=(5000, WIDTH)), np.array([0])
    gdsl.seed(0)
    expected = leaves(step(*arguments))
    arguments[2][15:] = np.nan
    gdsl.seed(0)
    assert all(map(np.array_equal, leaves(step(*arguments)), expected))


@gdsl.vertex
def product_of(v, x):
    return gdsl.reduce(lambda a, b: a * b, [x[e.src] for e in v.in_edges], 1.0)


@gdsl.edge
def difference(e, x):
    return x[e.src] * np.tanh(x[e.dst])


@gdsl.vertex
def best_neighbour(v, x):
    return x[max(v.in_edges, key=lambda e: x[e.src][0]).src] if v.in_degree else x[v]


READS = {
    "own reduction": lambda g, h, a, b: product_of(g, h)[a].sum(),
    "edges": lambda g, h, a, b: difference(g, h)[a].sum(),
    "chosen edge": lambda g, h, a, b: best_neighbour(g, h)[a].sum(),
    "pairs": lambda g, h, a, b: (h[a] * h[b]).sum(),
    "rows of ids": lambda g, h, a, b: (h[np.stack([a, b], 1)] ** 2).sum(),
    "twice indexed": lambda g, h, a, b: np.sin(h[a])[b % 2].sum(),
    "both directions": lambda g, h, a, b: (product_of(g, h)[a] * MEAN(g.reversed(), h)[b]).sum(),
    "all rows too": lambda g, h, a, b: h[a].sum() + np.sin(h).mean(),
    "a slice": lambda g, h, a, b: np.sin(h[2:5]).sum(),
    "ids from data": lambda g, h, a, b: np.sin(h[h[a].argmax(1)]).sum(),
    "second gradient": lambda g, h, a, b: (
        gdsl.grad(lambda h: np.sin(MEAN(g, h)[a]).sum())(h) ** 2
    ).sum(),
}
MEAN = gdsl.vertex(lambda v, x: gdsl.mean(x[e.src] for e in v.in_edges))


@pytest.mark.parametrize("name", READS)
def test_other_ways_to_read_some_rows(name, rng, reduced_rows):
    graph, model = gdsl.Graph(*rng.integers(80, size=(2, 120)), 80), three_layers()
    read, x = READS[name], rng.normal(size=(80, WIDTH))
    both = gdsl.value_and_grad(lambda model, x, a, b: read(graph, model(graph, x), a, b), (0, 1))
    for count in (3, 40):
        assert_agrees(both, model, x, *rng.integers(80, size=(2, count)))


@pytest.mark.parametrize("layer", [nn.GATConv, lambda *n: nn.SAGEConv(*n, "max")])
def test_a_sampled_step_compiles_once(layer, rng, compile_log):
    graph, x = (
        gdsl.Graph(*rng.integers(20_000, size=(2, 200_000))),
        rng.normal(size=(20_000, WIDTH)),
    )
    model = nn.Sequential(layer(WIDTH, WIDTH), nn.Dropout(0.5), layer(WIDTH, WIDTH)).astype(
        "float64"
    )
    sampled = gdsl.value_and_grad(
        lambda model, sample, x, n: np.sin(model(sample.graph, x[sample.node_ids])[:n]).sum()
    )
    for seed in range(2):
        compile_log()
        sample = gdsl.sample_neighbors(graph, np.arange(200 + seed), [6, 6], seed)
        assert_agrees(sampled, model, sample, x, 200 + seed)
    assert not compile_log()
    assert 201 in rows_written(sampled, model, sample, x, 201, kind="advance")
    ids, sample = weakref.ref(sample.graph._ids["src"]), None
    gc.collect()
    assert ids() is None


def test_features_are_read_in_place(rng):
    graph, x = (
        gdsl.Graph(*rng.integers(20_000, size=(2, 200_000))),
        rng.normal(size=(20_000, WIDTH)),
    )
    sample, model = gdsl.sample_neighbors(graph, np.arange(200), [4, 4, 4], 0), three_layers()
    forward = gdsl.jit(lambda x: model(sample.graph, x[sample.node_ids])[:200])
    first = next(k for k in gdsl.explain(forward, x).kernels if k.kind == "advance")
    assert x.nbytes in [array.bytes for array in first.reads]


def test_a_wide_first_layer_of_a_sample_multiplies_only_its_targets(rng):
    graph, layer = gdsl.Graph(*rng.integers(9000, size=(2, 90_000))), nn.SAGEConv(64, 32)
    sample = gdsl.sample_neighbors(graph, np.arange(600), [9], 0)
    x = np.zeros((sample.graph.num_nodes, 64), "f4")
    kernels = gdsl.explain(lambda x: layer(sample.graph, x)[:600], x).kernels
    assert [k.writes[0].bytes for k in kernels if k.kind == "dense"] == [600 * 32 * 4] * 2


def test_other_devices_and_limits_agree(rng, any_size):
    gpus.require_compiler()
    model = nn.Sequential(
        nn.SAGEConv(WIDTH, WIDTH), nn.Dropout(0.5), nn.SAGEConv(WIDTH, WIDTH)
    ).astype("float64")
    arguments = model, chain(40), rng.normal(size=(40, WIDTH)), gdsl.constant(np.array([1, 30]))
    assert max(rows_written(step, *arguments, device="cuda-emulated")) == 4
    assert_agrees(step, *arguments, device="cuda-emulated")
    arguments = model, chain(), rng.normal(size=(5000, WIDTH)), arguments[3]
    with gdsl.device("cpu", memory_limit="600KB"):
        assert gdsl.explain(step, *arguments).streaming
    assert_agrees(step, *arguments, memory_limit="600KB")
