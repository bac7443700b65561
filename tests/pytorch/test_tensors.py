"""Decorated functions and wrapped modules on tensors."""

import copy
import os
import pickle
import subprocess
import sys

import graphs
import layers
import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn
from gdsl.frontend.api import tracing

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

EDGES = torch.tensor([[0, 1, 2, 2, 3, 0], [1, 2, 0, 2, 1, 1]])
GRAPH = gdsl.Graph(*EDGES.numpy(), 5)


@gdsl.vertex
def layer(v, x, W, scale=1.0):
    return np.tanh(sum(x[e.src] for e in v.in_edges) @ W) * scale


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


def in_torch(x, W, edges=EDGES):
    return torch.tanh(torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) @ W)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    seed = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, seed) for y in (ours, theirs)))


def test_first_and_second_derivatives_match_finite_differences():
    inputs = leaves((5, 3), (3, 3))
    assert torch.autograd.gradcheck(lambda *args: layer(GRAPH, *args), inputs)
    assert torch.autograd.gradgradcheck(lambda *args: layer(GRAPH, *args), inputs)


@pytest.mark.parametrize("device", ["cpu", "python", "cuda-emulated"])
def test_a_tensor_used_twice_and_a_retained_graph(device):
    if device == "cuda-emulated":
        pytest.importorskip("numba_cuda", reason="needs the cuda extra")
    x, W = leaves((5, 3), (3, 3))
    with gdsl.device(device):
        out = layer(GRAPH, layer(GRAPH, x, W), W.T)
        torch.testing.assert_close(layer(GRAPH, x.detach(), W.detach()), in_torch(x, W))
    out.sum().backward(retain_graph=True)
    assert_same_gradients(out, in_torch(in_torch(x, W), W.T), [x, W])


PUBLISHED = list(layers.CASES) if os.environ.get("GDSL_TEST_FULL") == "1" else ["gine", "dot"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_layers_have_the_gradients_of_the_whole_program(name, rng):
    def loss(graph, *arrays):
        return sum(np.sin(out).sum() for out in graphs.parts(function(graph, *arrays)))

    for make in graphs.hubs, graphs.no_edges, graphs.no_vertices:
        function, (graph, *arrays) = graphs.case(name, make(rng), rng)
        tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
        sum(out.sin().sum() for out in graphs.parts(function(graph, *tensors))).backward()
        places = [place for place, x in enumerate(tensors, 1) if x.requires_grad]
        with gdsl.device("python"):
            expected = gdsl.grad(loss, places)(graph, *arrays)
        for place, grad in zip(places, expected):
            np.testing.assert_allclose(tensors[place - 1].grad, grad, rtol=1e-6, atol=1e-8)


def test_modes_without_gradients_and_no_copies():
    x, W = leaves((5, 3), (3, 3))
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            out = layer(gdsl.Graph.from_edge_index(EDGES.clone(), 5), x * 1, W)
        assert not out.requires_grad
        torch.testing.assert_close(out, in_torch(x, W))
    call = tracing.find(total, total.key, (GRAPH, x), {})
    assert x.data_ptr() in [array.ctypes.data for array in call.binding.arrays.values()]


def test_the_backward_part_repeats_no_pass_over_the_edges():
    @gdsl.vertex
    def attend(v, x):
        alpha = gdsl.softmax(x[e.src] @ x[v] for e in v.in_edges)
        return sum(a * x[e.src] for a, e in zip(alpha, v.in_edges))

    def passes(program):
        return sum(
            kernel.kind == "advance" for kernel in (s.kernel for s in program.executable.steps)
        )

    pullback = attend(GRAPH, *leaves((5, 3))).grad_fn.step.pullback
    assert (passes(pullback.forward), passes(pullback.backward)) == (1, 2)


def test_edits_in_place_between_forward_and_backward():
    x, W = leaves((5, 3), (3, 3))
    assert_same_gradients(layer(GRAPH, x, W).mul_(2), 2 * in_torch(x, W), [x, W])
    array = W.detach().numpy().copy()
    out = layer(GRAPH, x, array)
    array[:] = 0
    assert_same_gradients(out, in_torch(x, W), [x])
    h = x * 1
    h += total(GRAPH, h)  # its gradient does not depend on `h`
    out = layer(GRAPH, h, W)
    out.sum().backward(retain_graph=True)
    h += 1
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.unused = map(torch.nn.Parameter, leaves((3, 3), (2,)))

    @gdsl.vertex
    def forward(self, v, x):
        return layer(v, x, self.W)


def test_tensors_in_attributes_closures_and_containers():
    (x,), net = leaves((5, 3)), Net()
    assert_same_gradients(net(GRAPH, x), in_torch(x, net.W), [x, net.W])
    W = net.W

    @gdsl.jit
    def several(graph, named, unused):
        out = layer(graph, named["x"][0], W)
        return {"out": out, "best": out.argmax(-1)}

    found = several(GRAPH, {"x": [x]}, net.unused)
    assert found["best"].tolist() == in_torch(x, W).argmax(-1).tolist()
    assert torch.autograd.grad(
        found["out"].sum(), net.unused, allow_unused=True, retain_graph=True
    ) == (None,)
    assert_same_gradients(found["out"], in_torch(x, W), [x, W])


def test_a_hand_written_gradient_is_honoured():
    @gdsl.vertex
    def doubled(v, x):
        return x[v] * x[v]

    @doubled.backward("x")
    def _(v, grad, x):
        return 7 * grad[v]

    (x,) = leaves((5, 3))
    assert torch.autograd.grad(doubled(GRAPH, x).sum(), x)[0].unique().tolist() == [7]


def test_sparse_products():
    matrix = scipy.sparse.random_array((4, 5), density=0.5, format="csr", rng=0)
    x, values = leaves((5, 3), (matrix.nnz,))
    dense = (
        torch.zeros(4, 5)
        .double()
        .index_put(tuple(torch.tensor(np.array(matrix.nonzero()))), values)
    )
    assert_same_gradients(gdsl.sparse.spmm(matrix, x, values=values), dense @ x, [x, values])


def test_sparse_products_take_a_sparse_tensor():
    x, y = leaves((4, 3), (5, 3))
    dense = torch.rand(4, 5).double().round() * 2
    expected = (dense * (x @ y.T))[dense != 0]
    assert_same_gradients(gdsl.sparse.sddmm(dense.to_sparse(), x, y), expected, [x, y])


@pytest.mark.parametrize("fill", [2, "mean"])
def test_edge_values_keep_their_gradient(fill):
    (w,), graph = leaves((6, 2)), GRAPH.undirected().with_self_loops()
    expected = graph.edge_values(w.detach().numpy(), fill)
    np.testing.assert_allclose(graph.edge_values(w, fill).detach(), expected)
    assert torch.autograd.gradcheck(lambda w: graph.edge_values(w, fill), w)


def test_checkpointing_repeats_the_dropout_mask():
    @gdsl.vertex
    def dropped(v, x):
        return sum(nn.dropout(x[e.src], 0.5) for e in v.in_edges)

    def twice(x):
        return dropped(GRAPH, x) ** 2

    (x,), outs = leaves((5, 3)), []
    for function in (
        twice,
        lambda x: torch.utils.checkpoint.checkpoint(twice, x, use_reentrant=False),
    ):
        torch.manual_seed(1)
        outs.append(function(x))
    assert_same_gradients(*outs, [x])


def test_a_sparse_gradient_may_come_back():
    x, W = leaves((5, 3), (3, 3))
    looked_up = torch.nn.functional.embedding(EDGES[0], layer(GRAPH, x, W), sparse=True)
    assert_same_gradients(looked_up, in_torch(x, W)[EDGES[0]], [x, W])


@pytest.mark.parametrize("frontier", [None, [1]])
def test_autograd_notices_what_a_functor_changes(frontier):
    def bump(v, changed, read):
        changed[v] += read[v]

    (w,), changed, read = leaves(5), torch.ones(5), torch.ones(5)
    stale, sound = (w * changed).sum(), (w * read).sum()
    gdsl.frontier.filter(GRAPH, bump, changed, read, frontier=frontier)
    assert changed[1] == 2
    sound.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_what_cannot_work_says_so():
    from torch.fx.experimental.proxy_tensor import make_fx

    x, W = leaves((5, 3), (3, 3))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(gdsl.Error, match="forward-mode"):
        total(GRAPH, torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))
    for attempt, message in [
        (lambda: total(GRAPH, x.half()), "float16"),
        (lambda: total(GRAPH, x.bfloat16()), "bfloat16"),
        (lambda: layer(GRAPH, x, W.float()), "float32"),
        (lambda: layer(GRAPH, x, W.to("meta")), "`W` is on meta"),
        (lambda: total(GRAPH, x.detach().to_sparse()), "sparse tensor"),
        (lambda: torch.func.grad(lambda x: total(GRAPH, x).sum())(x), "torch.func"),
        (lambda: make_fx(lambda x: total(GRAPH, x))(x), "make_fx"),
        (lambda: nn.relu(x), "needs a gradient"),
        (lambda: nn.GCNConv(3, 2)(GRAPH, x.float()), "wrap"),
        (lambda: nn.Linear(3, 2)(x.float()), "wrap"),
        (lambda: gdsl.torch.wrap(layer), "no wrapping"),
        (lambda: gdsl.Graph.from_edge_index(EDGES.T), r"\(2, edges\)"),
        (lambda: gdsl.Graph.from_edge_index(EDGES, 3), "only 3 vertices"),
        (lambda: gdsl.Graph.from_edge_index(torch.eye(2).to_sparse()), "sparse matrix"),
    ]:
        with pytest.raises(gdsl.Error, match=message):
            attempt()
    with torch.no_grad():
        assert isinstance(nn.Linear(3, 2)(x.float()), torch.Tensor)


def test_from_edge_index_is_remembered_but_never_stale():
    edges = EDGES.clone()
    graph = gdsl.Graph.from_edge_index(edges)
    assert graph is gdsl.Graph.from_edge_index(edges) and graph.num_nodes == 4
    assert gdsl.Graph.from_edge_index(edges, (4, 3)).num_nodes == (4, 3)
    for value, view in enumerate([edges, edges.data, edges.numpy()], 4):
        view[0, 0] = value
        assert gdsl.Graph.from_edge_index(edges).src[0] == value
    assert gdsl.Graph.from_edge_index([[0], [1]]).dst.tolist() == [1]


def model():
    gdsl.seed(0)
    return nn.Sequential(nn.GCNConv(3, 3), nn.BatchNorm(3)).astype(np.float64)


def test_a_wrapped_module_trains_like_the_module_itself():
    inner, twin, (x, target) = model(), model(), leaves((5, 3), (5, 3))
    wrapped = gdsl.torch.wrap(inner)
    assert set(wrapped.state_dict()) == set(twin.state_dict())
    ours, theirs = torch.optim.SGD(wrapped.parameters(), 0.1), nn.SGD(twin.parameters(), 0.1)
    step = gdsl.jit(lambda x, y: theirs.minimize(nn.mse_loss(twin(GRAPH, x), y)))
    for _ in range(3):
        ours.zero_grad()
        torch.nn.functional.mse_loss(wrapped(GRAPH, x), target).backward()
        ours.step()
        with gdsl.device("python"):
            step(x.detach().numpy(), target.detach().numpy())
    for name, array in twin.state_dict().items():
        np.testing.assert_allclose(wrapped.state_dict()[name], array, atol=1e-9)
        np.testing.assert_allclose(inner.state_dict()[name], array, atol=1e-9)
    with gdsl.device("python"):
        expected = torch.from_numpy(twin.eval()(GRAPH, x.detach().numpy()))
        for other in copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped)), wrapped:
            torch.testing.assert_close(other.eval()(GRAPH, x), expected)
        torch.testing.assert_close(wrapped.float()(GRAPH, x.float()), expected.float())


@pytest.fixture
def compiler():
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def test_torch_compile_has_no_break_and_takes_new_graphs(compiler):
    @torch.compile(fullgraph=True, backend=compiler)
    def twice(graph, x, W):
        return layer(graph, layer(graph, x.sin(), W), W=W, scale=2.0).cos()

    for count in range(5, 17):
        x, W = leaves((count, 3), (3, 3))
        edges = torch.randint(count, (2, 2 * count))
        expected = (2 * in_torch(in_torch(x.sin(), W, edges), W, edges)).cos()
        assert_same_gradients(twice(gdsl.Graph(*edges, count), x, W), expected, [x, W])
    assert compiler.frame_count == 2  # the second has symbolic sizes
    del expected
    assert not gdsl.torch.custom_op._pending


def test_torch_compile_on_modules_and_sparse_products(compiler):
    (x,), net, wrapped = leaves((5, 3)), Net(), gdsl.torch.wrap(model())
    matrix = scipy.sparse.random_array((4, 5), density=0.5, format="csr", rng=0)

    def whole(x):
        return gdsl.sparse.spmm(matrix, wrapped(GRAPH, net(GRAPH, x)))

    compiled = torch.compile(whole, fullgraph=True, backend=compiler)
    assert_same_gradients(compiled(x), whole(x), [x, net.W, *wrapped.parameters()])
    assert wrapped.state_dict()["layers.1.num_batches_tracked"] == 2
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), whole(x))


def test_torch_compile_refuses_a_gradient_that_it_would_lose(compiler):
    x, W = leaves((5, 3), (3, 3))
    closed = gdsl.jit(lambda x: x @ W)
    with pytest.raises(Exception, match="Pass it as an argument"):
        torch.compile(lambda x: closed(x), fullgraph=True, backend=compiler)(x)


def test_torch_compile_keeps_the_value_of_a_tensor_that_it_cannot_see(compiler):
    (x,), factor = leaves((5, 3)), torch.ones(5, 3, dtype=torch.float64)
    closed = gdsl.jit(lambda x: x * factor)
    y = torch.compile(lambda x: closed(x), fullgraph=True, backend=compiler)(x)
    factor.mul_(5)
    assert (torch.autograd.grad(y.sum(), x)[0] == 1).all()


def test_gdsl_imports_torch_only_when_it_is_given_a_tensor():
    code = """
import sys, numpy as np, gdsl
double = gdsl.jit(lambda x: x + x)
double(np.ones(3)), gdsl.nn, gdsl.sparse
assert "torch" not in sys.modules
import torch
x = torch.ones(3, requires_grad=True)
torch.compile(lambda x: double(x).sum(), fullgraph=True, backend="eager")(x).backward()
assert x.grad.tolist() == [2, 2, 2] and "torch_geometric" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
