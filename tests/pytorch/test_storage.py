"""A call leaves tensors as they were, and its results are PyTorch's own."""

import numpy as np
import pytest

import gdsl

torch = pytest.importorskip("torch", reason="needs the `torch` extra")


@gdsl.vertex
def squares(v, x):
    return sum(x[e.src] * x[e.src] for e in v.in_edges)


def in_torch(edges, x):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]] ** 2)


def resizable(*tensors):
    return [x.untyped_storage().resizable() for x in tensors] == [True] * len(tensors)


def case(count):
    torch.manual_seed(0)
    edges = torch.randint(count, (2, 3 * count))
    return edges, torch.randn(count, 4, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("device", ["cpu", "python"])
@pytest.mark.parametrize("count", [5, 140_000])  # results that are copied, and written in place
def test_inputs_results_and_gradients_can_be_resized(device, count):
    edges, x = case(count)
    seed = torch.randn_like(x)
    with gdsl.device(device):
        out = squares(gdsl.Graph.from_edge_index(edges, count), x)
    (first,) = torch.autograd.grad(out, x, seed, retain_graph=True)
    (again,) = torch.autograd.grad(out, x, seed, create_graph=True)
    (second,) = torch.autograd.grad(again.sum(), x)
    assert resizable(edges, x, seed, out, first, again, second)
    expected = in_torch(edges, x)
    torch.testing.assert_close((out, first), (expected, *torch.autograd.grad(expected, x, seed)))
    assert out.untyped_storage().nbytes() == out.nbytes and out._base is None


def test_a_large_result_is_not_copied(monkeypatch):
    edges, x = case(5000)
    graph = gdsl.Graph(*edges, 5000)
    monkeypatch.delattr(torch, "from_numpy")
    torch.testing.assert_close(squares(graph, x), in_torch(edges, x))
    assert resizable(edges)


@pytest.mark.parametrize("device", ["cpu", "python"])
def test_results_share_no_memory(device):
    x = torch.ones(5000, 4)
    with gdsl.device(device):
        results = gdsl.jit(lambda x: (x, x + 1, x + 1))(x)
    assert len({y.data_ptr() for y in (x, *results)}) == 4 and resizable(x, *results)


def test_views_are_read_as_pytorch_reads_them():
    edges, x = case(5)
    graph, wide = gdsl.Graph(*edges, 5), torch.randn(12, 9, dtype=torch.float64)
    negated = torch.complex(x, x).detach().conj().imag
    for view in wide[2:7, 1:5], wide.T[:5, ::3], wide[0, :4].expand(5, 4), negated:
        torch.testing.assert_close(squares(graph, view), in_torch(edges, view))
        assert resizable(view)


def test_a_storage_that_is_freed_raises_until_it_is_restored():
    edges, x = case(5)
    h = x * 1
    out, saved = squares(gdsl.Graph(*edges, 5), h), h.detach().clone()
    for size in 0, 8:
        h.untyped_storage().resize_(size)
        with pytest.raises(gdsl.Error, match="freed or shrunk"):
            out.sum().backward(retain_graph=True)
    h.untyped_storage().resize_(saved.nbytes).copy_(saved.untyped_storage())
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), x) for y in (out, in_torch(edges, x)))
    )


def test_sparse_tensors_and_torch_compile():
    edges, x = case(5)
    matrix = torch.rand(5, 5, dtype=torch.float64).round().to_sparse_csr()
    out = gdsl.torch.matmul(matrix, x)
    assert resizable(matrix.crow_indices(), matrix.col_indices(), matrix.values(), x, out)
    graph = gdsl.Graph(*edges, 5)
    out = torch.compile(lambda x: squares(graph, x), fullgraph=True, backend="aot_eager")(x)
    assert resizable(x, out, *torch.autograd.grad(out.sum(), x))


def test_tensors_that_are_only_read_into_arrays():
    ids, counts, times, x = torch.tensor([0, 1]), torch.tensor([1, 2]), torch.ones(2), torch.ones(2)
    graph = gdsl.Graph(ids, ids)
    gdsl.sample_neighbors(graph, ids, [1])
    gdsl.frontier.filter(graph, lambda v, x: x[v] > 0, x, frontier=ids)
    gdsl.temporal.DynamicGraph().insert(ids, ids, times)
    gdsl.nn.PNAConv(1, 1, ["mean"], ["identity"], counts)
    gdsl.nn.Embedding(2, 1)(ids)
    gdsl.nn.Parameter(x).value = times
    kept = gdsl.constant(x)
    assert resizable(ids, counts, times, x)
    x.zero_()
    assert kept.tolist() == [1, 1]


def test_a_data_set_from_pyg_leaves_its_tensors():
    pyg = pytest.importorskip("torch_geometric.data", reason="needs PyG")
    (edges, x), y = case(5), torch.tensor([0, 1, 0, 1, 1])
    data = gdsl.load_dataset(pyg.Data(x, edges, y=y))
    assert resizable(edges, x, y) and data.y.tolist() == y.tolist()


def test_a_reversible_layer_trains_as_it_does_unpatched():
    pyg = pytest.importorskip("torch_geometric.nn", reason="needs PyG")
    edges, x = case(6)
    first, layer = torch.nn.Linear(4, 8), pyg.GroupAddRev(pyg.SAGEConv(4, 4), num_groups=2)
    model = torch.nn.ModuleList([first, layer]).double()

    def gradients():
        model.zero_grad()
        layer(first(x), edges).sin().sum().backward()
        return [p.grad.clone() for p in model.parameters()]

    expected = gradients()
    with gdsl.torch.patched():
        found = gradients()
        assert "accelerated" in gdsl.torch.report()
    assert resizable(edges, *model.parameters())
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)
