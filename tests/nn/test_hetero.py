"""`HeteroConv` beside PyG's, with the same weights."""

import numpy as np
import pytest

import gdsl
from gdsl import nn

COUNTS, WIDTHS = {"paper": 9, "author": 6}, {"paper": 4, "author": 3}
CITES, WRITES = ("paper", "cites", "paper"), ("author", "writes", "paper")
WRITTEN = ("paper", "rev_writes", "author")


@pytest.fixture
def graphs(rng):
    def graph(source, _, target):
        size = COUNTS[source] if source == target else (COUNTS[source], COUNTS[target])
        return gdsl.Graph(*(rng.integers(COUNTS[end], size=14) for end in (source, target)), size)

    return {relation: graph(*relation) for relation in (CITES, WRITES, WRITTEN)}


@pytest.fixture
def x(rng):
    return {name: rng.normal(size=(COUNTS[name], width)) for name, width in WIDTHS.items()}


def build(library, aggr):
    convs = {
        CITES: library.GCNConv(4, 5),
        WRITES: library.GATConv((3, 4), 5, edge_dim=2, add_self_loops=False),
        WRITTEN: library.SAGEConv((4, 3), 5),
    }
    return library.HeteroConv(convs, aggr)


@pytest.mark.parametrize("aggr", ["sum", "mean", "min", "max", "cat", None])
def test_outputs_and_gradients_are_pygs(graphs, x, rng, aggr):
    torch = pytest.importorskip("torch", reason="needs the peers extra")
    pyg = pytest.importorskip("torch_geometric.nn", reason="needs the peers extra")
    ours, theirs = build(nn, aggr).astype(np.float64), build(pyg, aggr).double()
    for relation, conv in ours.convs.items():
        state = {k: v.numpy() for k, v in theirs.convs[relation].state_dict().items()}
        conv.load_state_dict(
            {
                name: (state[name].T if name.endswith(".weight") else state[name]).reshape(a.shape)
                for name, a in conv.state_dict().items()
            }
        )
    attr = {WRITES: rng.normal(size=(14, 2))}
    tensors = {name: torch.tensor(rows, requires_grad=True) for name, rows in x.items()}
    edges = {r: torch.tensor(np.stack([g.src, g.dst])) for r, g in graphs.items()}
    expected = theirs(tensors, edges, edge_attr_dict={WRITES: torch.tensor(attr[WRITES])})
    sum(rows.sin().sum() for rows in expected.values()).backward()

    def loss(x):
        out = ours(graphs, x, edge_attr_dict=attr)
        return sum(np.sin(rows).sum() for rows in out.values())

    found, by_place, gradients = (
        ours(graphs, x, edge_attr_dict=attr),
        ours(graphs, x, attr),
        gdsl.grad(loss)(x),
    )
    assert list(found) == list(expected)
    for name in COUNTS:
        np.testing.assert_allclose(found[name], expected[name].detach(), rtol=1e-6, atol=1e-9)
        np.testing.assert_array_equal(by_place[name], found[name])
        np.testing.assert_allclose(gradients[name], tensors[name].grad, rtol=1e-6, atol=1e-9)


def test_a_relation_with_no_graph_is_left_out_and_weights_are_saved(graphs, x, tmp_path):
    layer = build(nn, "mean").astype(np.float64)
    layer.save(tmp_path / "weights")
    out = build(nn, "mean").astype(np.float64).load(tmp_path / "weights")({CITES: graphs[CITES]}, x)
    assert list(out) == ["paper"]
    np.testing.assert_allclose(out["paper"], layer.convs[CITES](graphs[CITES], x["paper"]))


def test_mistakes_are_named(graphs, x):
    layer = build(nn, "sum")
    uneven = nn.HeteroConv({CITES: nn.GCNConv(4, 1), ("paper", "b", "paper"): nn.GCNConv(4, 5)})
    x = {name: np.float32(rows) for name, rows in x.items()}
    for mistake, message in [
        (lambda: layer(x, graphs), "graphs come first"),
        (lambda: layer(graphs[CITES], x), "with dicts"),
        (lambda: layer(graphs, x, edge_attr={}), "edge_attr_dict"),
        (lambda: layer(graphs, {"author": x["author"]}), "no rows for either type"),
        (lambda: uneven(dict.fromkeys(uneven.convs, graphs[CITES]), x), "aggr='cat'"),
        (lambda: nn.HeteroConv({WRITES: nn.GATConv((3, 4), 5)}), "add_self_loops=False"),
        (lambda: nn.HeteroConv({"cites": nn.GCNConv(4, 5)}), "is no relation"),
        (lambda: build(nn, "median"), "'median'"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            mistake()
    with pytest.warns(UserWarning, match="No relation leads to 'author'"):
        nn.HeteroConv({WRITES: nn.SAGEConv((3, 4), 5)})
