"""Patched layers against PyG's own code: outputs, and the gradients of all that can have one."""

import copy
import os

import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

from torch_geometric import nn  # noqa: E402
from torch_geometric.utils import to_torch_coo_tensor, to_torch_csr_tensor  # noqa: E402

import gdsl.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*[Ss]parse")
FULL = os.environ.get("GDSL_TEST_FULL") == "1"
SOURCES, TARGETS, WIDTH = 11, 7, 4
BACKWARDS = {"flow": "target_to_source"}


def gin(*_, hidden=3, activation=torch.nn.ReLU, **options):
    steps = torch.nn.Linear(WIDTH, hidden), activation(), torch.nn.Linear(hidden, 3)
    return nn.GINConv(torch.nn.Sequential(*steps), **options)


def appnp(*_, **options):
    return nn.APPNP(2, 0.1, **options)


# A layer, its options, and words for its input. Those after `None` run only with GDSL_TEST_FULL.
CASES = [
    (nn.GCNConv, {}, ""),
    (nn.GCNConv, BACKWARDS | {"improved": True}, "weights"),
    (nn.GCNConv, {"improved": True}, "csr"),
    (nn.GCNConv, {"improved": True}, "weights loopless"),
    (nn.GCNConv, {"cached": True}, ""),
    (nn.GCNConv, {"normalize": False}, "coo"),
    (nn.GCNConv, {"improved": True}, "typed"),
    (nn.SGConv, {"K": 2}, ""),
    (nn.SGConv, {"K": 2, "cached": True}, ""),
    (appnp, {}, ""),
    (appnp, {"dropout": 0.3}, ""),
    (nn.SAGEConv, {"normalize": True}, "pair"),
    (nn.SAGEConv, {}, "csr"),
    (nn.SAGEConv, {"aggr": "max"}, "lone"),
    (nn.GraphConv, BACKWARDS, "weights"),
    (gin, {"train_eps": True}, ""),
    (gin, {"activation": torch.nn.Tanh}, "csr"),
    (nn.GATConv, {"heads": 2}, ""),
    (nn.GATConv, {"heads": 2}, "csr"),
    (nn.GATConv, {"heads": 2, "edge_dim": 2, "concat": False, "residual": True}, "pair attr"),
    (nn.GATv2Conv, {"heads": 2, "edge_dim": 2}, "attr"),
    (nn.TransformerConv, {"heads": 2, "edge_dim": 2, "beta": True}, "pair attr"),
    None,
    (nn.GCNConv, {}, "raw"),
    (nn.SAGEConv, {}, "raw"),
    (gin, {}, "raw"),
    (nn.GATConv, {}, "raw"),
    (nn.GCNConv, {"add_self_loops": False, "bias": False}, ""),
    (nn.GCNConv, {"add_self_loops": False}, "csr"),
    (nn.GCNConv, {"aggr": "mean"}, "weights"),
    (nn.GCNConv, {"aggr": "mean"}, "csr"),
    (nn.GCNConv, {"cached": True}, "coo"),
    (nn.GCNConv, {}, "empty"),
    (nn.SGConv, {"K": 3, "add_self_loops": False}, ""),
    (nn.SGConv, BACKWARDS, "weights"),
    (nn.SGConv, {}, "csr"),
    (appnp, {"normalize": False}, "weights"),
    (appnp, {"cached": True}, "csr"),
    (appnp, {"dropout": 0.3}, "csr"),
    (nn.SAGEConv, {"project": True, "root_weight": False}, ""),
    (nn.SAGEConv, {"project": True} | BACKWARDS, ""),
    (nn.SAGEConv, {"aggr": "min"}, "pair csr"),
    (nn.SAGEConv, {"aggr": nn.aggr.MeanAggregation()}, "typed"),
    (nn.SAGEConv, {}, "empty"),
    (nn.GraphConv, {"aggr": "mean"}, "pair weights"),
    (nn.GraphConv, {"aggr": "max"}, "coo"),
    (gin, {"eps": 0.3}, "pair coo"),
    (gin, BACKWARDS | {"hidden": 6}, ""),
    (gin, {"aggr": "max"}, ""),
    (gin, {"aggr": "mean"}, "csr"),
    (gin, {}, "lone"),
    (nn.GATConv, {"heads": 2} | BACKWARDS, ""),
    (nn.GATConv, {"edge_dim": 2, "fill_value": 0.5} | BACKWARDS, "attr"),
    (nn.GATConv, {"edge_dim": 2} | BACKWARDS, "attr"),
    (nn.GATConv, {"edge_dim": 1, "add_self_loops": False}, "weights"),
    (nn.GATConv, {}, "weights"),
    (nn.GATConv, {"add_self_loops": False}, "pair coo"),
    (nn.GATConv, {}, "pair csr"),
    (nn.GATConv, {}, "lone"),
    (nn.GATConv, {"add_self_loops": False}, "empty"),
    (nn.GATv2Conv, {"heads": 2, "share_weights": True, "residual": True}, "pair"),
    (nn.GATv2Conv, {"concat": False, "heads": 3} | BACKWARDS, ""),
    (nn.GATv2Conv, {}, "coo"),
    (nn.TransformerConv, {"root_weight": False} | BACKWARDS, ""),
    (nn.TransformerConv, {"heads": 2, "concat": False}, "csr"),
]
CASES = [case for case in CASES[: None if FULL else CASES.index(None)] if case]


def arguments(words):
    """Edges with duplicates, repeated self-loops and isolated vertices; and the float tensors."""
    torch.manual_seed(1)
    targets = TARGETS if {"pair", "lone"} & words else SOURCES
    edges = torch.stack([torch.randint(SOURCES - 1, (30,)), torch.randint(targets - 1, (30,))])
    edges = torch.cat([edges, edges[:, :2], torch.tensor([[2, 2, 3], [2, 2, 3]])], 1)
    if "loopless" in words:
        edges = edges[:, edges[0] != edges[1]]
    edges = edges[:, : 0 if "empty" in words else None]
    leaves = []

    def leaf(*shape):
        leaves.append((torch.rand(shape, dtype=torch.float64) + 0.1).requires_grad_())
        return leaves[-1]

    x, extra, named = leaf(SOURCES, WIDTH), [], {}
    if "pair" in words:
        x = x, leaf(targets, WIDTH)
    if "lone" in words:
        x, named = (x, None), {"size": (SOURCES, targets)}
    if {"weights", "attr"} & words:
        extra = [leaf(edges.shape[1], 2) if "attr" in words else leaf(edges.shape[1])]
    if {"csr", "coo"} & words:
        convert = to_torch_csr_tensor if "csr" in words else to_torch_coo_tensor
        values = torch.rand(edges.shape[1], dtype=torch.float64)
        edges = convert(edges.flip(0), values, (targets, SOURCES))
    if "raw" in words:  # with duplicates, and not sorted
        values = torch.rand(edges.shape[1], dtype=torch.float64)
        edges = torch.sparse_coo_tensor(edges.flip(0), values, (targets, SOURCES))
    if "typed" in words:
        edges = pyg.EdgeIndex(edges, sparse_size=(SOURCES, targets))
    return (x, edges, *extra), named, leaves


def results(layer, words):
    args, named, leaves = arguments(words)
    out = layer(*args, **named)
    leaves += layer.parameters()
    return out, torch.autograd.grad(out, leaves, torch.randn_like(out), allow_unused=True)


@pytest.mark.parametrize(
    ("kind", "options", "words"), CASES, ids=lambda x: getattr(x, "__name__", str(x))
)
def test_outputs_and_gradients_match(kind, options, words, monkeypatch):
    monkeypatch.setattr("gdsl.torch.eligibility._LEAST_EDGES", 0)
    torch.manual_seed(0)
    words = set(words.split())
    theirs = kind((WIDTH, WIDTH) if "pair" in words else WIDTH, 3, **options).double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = copy.deepcopy(theirs)
    expected = results(theirs, words)
    with gdsl.torch.patched():
        torch.testing.assert_close(results(ours, words), expected, rtol=1e-9, atol=1e-9)
    assert gdsl.torch.report().endswith(": accelerated (1 call)")
    assert "left to" not in gdsl.torch.report()
    for cache in ("_cached_edge_index", "_cached_x"):
        torch.testing.assert_close(getattr(ours, cache, None), getattr(theirs, cache, None))


def test_attention_dropout_follows_torchs_seed_and_keeps_the_mean():
    layer = nn.GATConv(WIDTH, 3, heads=2, dropout=0.5).double()
    (x, edges), *_ = arguments(set())
    with gdsl.torch.patched(), torch.no_grad():
        torch.manual_seed(3)
        draws = torch.stack([layer(x, edges) for _ in range(1000)])
        torch.manual_seed(3)
        assert torch.equal(layer(x, edges), draws[0]) and not torch.equal(draws[0], draws[1])
    assert "left to" not in gdsl.torch.report()
    with torch.no_grad():
        theirs = torch.stack([layer(x, edges) for _ in range(1000)])
    torch.testing.assert_close(draws.mean(0), layer.eval()(x, edges), rtol=0, atol=0.2)
    torch.testing.assert_close(draws.std(0), theirs.std(0), rtol=0.15, atol=0.01)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_matmul_against_torch(layout, reduce):
    torch.manual_seed(0)
    dense = torch.randn(6, 5, dtype=torch.float64) * (torch.rand(6, 5) < 0.5)
    dense[2] = 0
    x, seed = (torch.randn(n, 3, dtype=torch.float64) for n in (5, 6))
    found = []
    for multiply, form in (gdsl.torch.matmul, layout), (torch.sparse.mm, torch.sparse_csr):
        matrix, features = dense.to_sparse(layout=form).requires_grad_(), x.clone().requires_grad_()
        if multiply is gdsl.torch.matmul and form is torch.sparse_csc:
            matrix.requires_grad_(False)  # PyTorch has no gradient for the values of CSC
        out = multiply(matrix, features, reduce)
        out.backward(seed)
        found.append(
            [out, features.grad, *([] if layout is torch.sparse_csc else [matrix.grad.to_dense()])]
        )
    torch.testing.assert_close(*found)


def test_matmul_sums_duplicates_first_and_refuses_bad_input():
    matrix = torch.sparse_coo_tensor([[0, 0, 0], [1, 1, 0]], [2.0, 3.0, 4.0], (2, 2)).double()
    x = torch.ones(2, 3, dtype=torch.float64)
    assert [gdsl.torch.matmul(matrix, x, how)[0, 0] for how in ("sum", "max")] == [9, 5]
    offsets, column, value = torch.tensor([0, 1, 1]), torch.tensor([2]), torch.ones(1).double()
    for args, message in [
        ((x, x), "CSR, COO or CSC"),
        ((matrix, x[:1]), "2 columns"),
        ((matrix, x.float()), "float32"),
        ((matrix, x, "median"), "median"),
        ((matrix, x.to("meta")), "meta"),
        ((torch.sparse_csr_tensor(offsets, column, value, (2, 2)), x), "only 2 vertices"),
        ((torch.sparse_csr_tensor(offsets * 2, column - 1, value, (2, 2)), x), "offsets"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            gdsl.torch.matmul(*args)
