"""What the library's layers do beyond agreeing with PyG."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from nn.cases import CASES, EDGES, SOURCES, build, graph_for, inputs_for

import gdsl
from gdsl import nn


def test_c3_readout_keeps_empty_graphs():
    batch = gdsl.batch([gdsl.Graph([], [], n) for n in (2, 0, 1, 0)])
    expected = {"sum": [8, 0, 7, 0], "mean": [4, 0, 7, 0], "max": [5, 0, 7, 0]}
    for reduce, rows in expected.items():
        np.testing.assert_array_equal(nn.readout(batch, [3, 5, 7], reduce=reduce), rows)


def test_a_new_number_of_graphs_is_not_traced_again(compile_log):
    @gdsl.grad
    def gradient(x, batch):
        return nn.readout(batch, x, reduce="mean").sum()

    for call, sizes in enumerate([(2, 4), (1, 2, 4), (4,)]):
        batch = gdsl.batch([gdsl.Graph([], [], n) for n in sizes])
        grad = gradient(np.ones((sum(sizes), 3), np.float32), batch)
        np.testing.assert_array_equal(grad[:, 0], 1 / np.repeat(sizes, sizes))
        assert bool(compile_log()) == (call == 0)


def test_graph_sum():
    graph, x = gdsl.Graph([0, 0], [0, 1]), [[2.0], [6.0]]
    np.testing.assert_allclose(nn.GraphSum()(graph, x), [[2], [4.414214]], rtol=1e-6)
    np.testing.assert_array_equal(nn.GraphSum(normalize=False)(graph, x, [3, 5]), [[6], [10]])


@pytest.mark.parametrize("name", ["gcn", "sage min", "gat", "gin", "cheb", "ggnn", "pna"])
def test_features_may_be_lists_integers_or_a_parameter(name, graph, rng):
    layer, counts = build(CASES[name]), rng.integers(0, 5, (20, 4))
    expected = layer(graph, np.float32(counts))
    for given in (counts, counts.tolist(), nn.Parameter(counts)):
        np.testing.assert_allclose(layer(graph, given), expected, rtol=1e-4, atol=1e-5)


def test_a_given_self_loop_keeps_its_attributes():
    layer, graph = nn.GATConv(1, 1, edge_dim=1), gdsl.Graph([0, 1], [1, 1])
    x, attr = np.float32([[1], [2]]), np.float32([[3], [-4]])
    bare, looped = copy.deepcopy(layer), graph.with_self_loops()
    bare.add_self_loops = False
    expected = bare(looped, x, looped.edge_values(attr, "mean"))
    np.testing.assert_allclose(layer(graph, x, attr), expected, rtol=1e-6)


class Typed(nn.Module):
    def __init__(self):
        self.kinds = nn.Embedding(3, 4)
        self.mlp = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Dropout(0.5), nn.Tanh())

    @gdsl.vertex
    def forward(self, v, x, kind):
        return sum(self.mlp(x[e.src] * self.kinds(kind[e])) for e in v.in_edges)

    def on_whole_arrays(self, graph, x, kind):
        return (
            (np.arange(20)[:, None] == graph.dst) * 1.0 @ self.mlp(x[graph.src] * self.kinds(kind))
        )


def test_dense_modules_work_in_an_edge_loop(graph, x, rng):
    model, x, kind = Typed().astype(np.float64).eval(), np.float64(x), rng.integers(0, 3, 90)
    expected = model.on_whole_arrays(graph, x, kind)
    np.testing.assert_allclose(model(graph, x, kind), expected, atol=1e-12)
    with gdsl.device("python"):
        np.testing.assert_allclose(model(graph, x, kind), expected, atol=1e-12)

    grads = gdsl.grad(lambda model: np.sin(model(graph, x, kind)).sum())(model)
    for name, parameter in model.named_parameters().items():
        start, shift, ends = parameter.copy(), rng.normal(size=parameter.shape) * 1e-7, []
        for value in (start + shift, start - shift, start):
            parameter.value = value
            ends.append(np.sin(model.on_whole_arrays(graph, x, kind)).sum())
        assert (grads[name] * shift).sum() == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-4)

    assert not np.allclose(model.train()(graph, x, kind), expected)
    with pytest.raises(gdsl.Error, match="3 embeddings"):
        model(graph, x, kind + 1)


@pytest.mark.parametrize("device", ["cpu", "python"])
def test_batch_norm_in_an_edge_loop_is_refused(device, graph, x):
    layer = nn.EdgeConv(nn.Sequential(nn.Linear(8, 3), nn.BatchNorm(3)))
    with gdsl.device(device), pytest.raises(gdsl.CompileError, match=r"(?s)BatchNorm.*LayerNorm"):
        layer(graph, x)


def test_batch_norm_after_a_sum_is_allowed(graph, x):
    out = nn.GINConv(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3)))(graph, x)
    np.testing.assert_allclose([out.mean(0), out.std(0) - 1], 0, atol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, gdsl.jit], ids=["direct", "jit"])
def test_batch_norm_of_one_row(wrap, x):
    strict, lenient = nn.BatchNorm(4), nn.BatchNorm(4, allow_single_element=True)
    np.testing.assert_allclose(wrap(lenient)(x[:1]), x[:1], rtol=1e-4)
    wrap(strict)(x)
    with pytest.raises(gdsl.Error, match="at least 2 rows"):
        wrap(strict)(x[:1])


ONE_OF_EACH = [
    *"gcn sgc appnp gcn2 cheb sage gin edge pna gat gatv2 ggnn rgcn gmm".split(),
    *("gcn weighted", "gine edge_dim", "gat edges", "transformer edges", "resgated edges"),
]


def with_edge_count(case, inputs, pick):
    on_edges = ("weight", "attr", "kind")
    return [x[pick] if name in on_edges else x for name, x in zip(case.inputs.split(), inputs)]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_edges_and_a_pickled_copy(name, rng):
    case = CASES[name]
    layer, inputs = build(case).astype(np.float64), with_edge_count(case, inputs_for(case, rng), [])
    graph = gdsl.Graph([], [], graph_for(case, rng).num_nodes)
    with gdsl.device("python"):
        expected = pickle.loads(pickle.dumps(layer))(graph, *inputs)
    np.testing.assert_allclose(layer(graph, *inputs), expected, atol=1e-12, equal_nan=False)


def wide_mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 32))


WIDE = {
    "gcn": (lambda: nn.GCNConv(32, 32), "weight"),
    "sgc": (lambda: nn.SGConv(32, 32, 2), ""),
    "appnp": (lambda: nn.APPNP(2, 0.1, 0.5), ""),
    "gcn2": (lambda: nn.GCN2Conv(32, 0.1), "x"),
    "cheb": (lambda: nn.ChebConv(32, 32, 3), "weight"),
    "sage": (lambda: nn.SAGEConv(32, 32, ["mean", "max"]), ""),
    "gin": (lambda: nn.GINConv(wide_mlp(32)), ""),
    "gine": (lambda: nn.GINEConv(wide_mlp(32), edge_dim=2), "attr"),
    "edge": (lambda: nn.EdgeConv(wide_mlp(64)), ""),
    "pna": (lambda: nn.PNAConv(32, 32, ["mean", "max", "std"], ["linear"], [0, 1], 2), "attr"),
    "gat": (lambda: nn.GATConv(32, 16, 2, dropout=0.5, edge_dim=2), "attr"),
    "gatv2": (lambda: nn.GATv2Conv(32, 16, 2, dropout=0.5, edge_dim=2), "attr"),
    "transformer": (lambda: nn.TransformerConv(32, 16, 2, dropout=0.5, edge_dim=2), "attr"),
    "resgated": (lambda: nn.ResGatedGraphConv(32, 32, edge_dim=2), "attr"),
    "ggnn": (lambda: nn.GatedGraphConv(32, 2), "weight"),
    "rgcn": (lambda: nn.RGCNConv(32, 32, 5), "kind"),
    "gmm": (lambda: nn.GMMConv(32, 32, 2, 3), "attr"),
}


@pytest.mark.parametrize("name", WIDE)
def test_no_array_has_a_wide_row_for_each_edge(name, rng):
    """A row of 32 floats would take 128 bytes. Only a product on the edges is worth keeping."""
    make, extra = WIDE[name]
    layer, x = make(), np.zeros((200, 32), np.float32)
    gradient = gdsl.grad(lambda layer, x, graph, *rest: (layer(graph, x, *rest) ** 2).sum(), (0, 1))

    def peak_bytes(edges):
        graph = gdsl.Graph(*rng.integers(0, 200, (2, edges)), 200)
        arrays = {
            "x": x,
            "weight": np.ones(edges, np.float32),
            "attr": np.ones((edges, 2), np.float32),
            "kind": np.arange(edges) % 5,
        }
        return gdsl.explain(gradient, layer, x, graph, *map(arrays.get, extra.split())).peak_bytes

    kept = 128 if name == "pna" else 0
    assert (peak_bytes(60_000) - peak_bytes(20_000)) / 40_000 <= 32 + kept


@pytest.mark.parametrize(
    ("make", "weighted"),
    [
        (lambda: nn.GCNConv(2000, 4), False),
        (lambda: nn.GCNConv(2000, 4), True),
        (lambda: nn.GCNConv(2000, 4, add_self_loops=False), False),
        (lambda: nn.SGConv(2000, 4, K=2), False),
        (lambda: nn.SGConv(2000, 4, K=2), True),
        (lambda: nn.ChebConv(2000, 4, K=3), False),
        (lambda: nn.SAGEConv(2000, 4), False),
        (lambda: nn.GATConv(2000, 4, residual=True), False),
        (lambda: nn.GATv2Conv(2000, 4), False),
        (lambda: nn.TransformerConv(2000, 4), False),
        (lambda: nn.ResGatedGraphConv(2000, 4), False),
    ],
)
def test_sparse_features_are_never_made_dense(make, weighted, rng):
    graph = gdsl.Graph(*rng.integers(0, 500, (2, 1000)), 500)
    x = scipy.sparse.eye_array(500, 2000, dtype=np.float32, format="csr")
    gradient = gdsl.grad(lambda layer, graph, x, *w: (layer(graph, nn.dropout(x), *w) ** 2).sum())
    plan = gdsl.explain(gradient, make(), graph, x, *[np.ones(1000, np.float32)] * weighted)
    assert plan.peak_bytes < 4 * 500 * 2000 / 2


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_no_vertices(name, rng):
    case = CASES[name]
    graph = gdsl.Graph([], [], (0, 0) if "pair" in case.inputs else 0)
    inputs = [tuple(p[:0] for p in x) if type(x) is tuple else x[:0] for x in inputs_for(case, rng)]
    assert build(case).astype(np.float64)(graph, *inputs).shape in [(0, w) for w in (3, 4, 5, 6)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.GCNConv(-1, 4), "`in_channels` is -1.*not inferred"),
        (lambda: nn.GCNConv(4, 4.0), "`out_channels` must be a whole number"),
        (lambda: nn.GCNConv(4, 4, add_self_loops=True, normalize=False), "`add_self_loops`"),
        (lambda: nn.GCNConv(4, 4, improved=True, add_self_loops=False), "`improved`"),
        (lambda: nn.GCN2Conv(4, 0.1, theta=0.5), "`theta` and `layer`"),
        (lambda: nn.ChebConv(4, 4, 2, "row"), "`normalization` is 'row'"),
        (lambda: nn.SAGEConv(4, 4, aggr="lstm"), "`aggr` is 'lstm'.*'mean'"),
        (lambda: nn.GATConv(4, 4, fill_value="max"), "`fill_value` is 'max'"),
        (lambda: nn.GATConv(4, 4, dropout=2), "`dropout` is 2"),
        (lambda: nn.GATv2Conv((4, 5), 4, share_weights=True), "`share_weights`"),
        (lambda: nn.GINConv("mlp"), "`nn` must be"),
        (lambda: nn.GINEConv(nn.relu, edge_dim=2), "start with a `Linear`"),
        (lambda: nn.RGCNConv(4, 4, 2, 2, 2), "not both"),
        (lambda: nn.RGCNConv(4, 4, 2, num_blocks=3), "3 blocks"),
        (lambda: nn.PNAConv(4, 4, ["sum"], ["identity"], [0, 1], towers=3), "3 `towers`"),
        (lambda: nn.PNAConv(4, 4, ["sum"], ["cubic"], [0, 1]), "`scalers` is 'cubic'"),
        (lambda: nn.PNAConv(4, 4, ["sum"], ["linear"], [5]), "`deg`"),
        (lambda: nn.Embedding(4, 4, padding_idx=4), "`padding_idx`"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(make, message):
    with pytest.raises(gdsl.Error, match=message):
        make()


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="flow"):
        nn.GCNConv(4, 4, flow="target_to_source")


BIPARTITE = gdsl.Graph([0], [0], (SOURCES, SOURCES))


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("gcn", lambda f, g, x: f(x, np.stack([g.src, g.dst])), r"layer\(graph, x\)"),
        ("gcn", lambda f, g, x: f(g, x[:, :3]), "takes 4 features"),
        ("gcn", lambda f, g, x: f(g, x[:5]), "`x` has 5 rows"),
        ("gcn", lambda f, g, x: f(g, x[0]), "`x` must be a matrix"),
        ("gcn", lambda f, g, x: f(g, (x, x)), "one array"),
        ("gcn", lambda f, g, x: f(g, x, x[:, 0]), "`edge_weight` has 12 rows.*40 edges"),
        ("gcn", lambda f, g, x: f(g, x, x), "one number for each edge"),
        ("gcn", lambda f, g, x: f(g, np.float64(x)), "float64"),
        ("gcn", lambda f, g, x: f(BIPARTITE, x), "bipartite"),
        ("gat", lambda f, g, x: f(BIPARTITE, (x, x)), "add_self_loops=False"),
        ("gat", lambda f, g, x: f(g, x, x), "`edge_dim=`"),
        ("sage", lambda f, g, x: f(BIPARTITE, x), r"\(x_src, x_dst\)"),
        ("gatv2", lambda f, g, x: f(g, (x, None)), "both arrays"),
        ("transformer edges", lambda f, g, x: f(g, x), "needs `edge_attr`"),
        ("gine", lambda f, g, x: f(g, x, x[:, :2]), "width 4"),
        ("ggnn weighted", lambda f, g, x: f(g, np.c_[x, x]), "more than `out_channels`"),
        ("rgcn", lambda f, g, x: f(g, x, np.full(EDGES, 3)), "`edge_type` holds 3.*3 relations"),
        ("rgcn max", lambda f, g, x: f(g, x, np.full(EDGES, -1)), "`edge_type` holds -1"),
    ],
)
def test_bad_calls(name, call, message, rng):
    layer, graph = build(CASES[name]), graph_for(CASES[name], rng)
    with pytest.raises(gdsl.Error, match=message):
        call(layer, graph, np.ones((SOURCES, 4), np.float32))
