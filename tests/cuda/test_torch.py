"""PyTorch's CUDA tensors through autograd, the patch and `torch.compile`, against eager PyTorch.

With the fake of CuPy, the tensors stay on the CPU and the kernels get copies.
"""

import contextlib
import copy

import gpus
import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

import against_eager  # noqa: E402
import torch_models  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import gdsl.torch  # noqa: E402
from gdsl.runtime.cuda import drivers  # noqa: E402
from gdsl.runtime.cuda.executable import CudaExecutable  # noqa: E402
from gdsl.torch import forms  # noqa: E402

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*[Ss]parse", "error:gdsl cannot run here"),
]
PLACE = "cpu" if gpus.IS_FAKE else "cuda"
real_only = pytest.mark.skipif(gpus.IS_FAKE, reason="it is about PyTorch's own CUDA")
VERTICES = 60


@pytest.fixture(autouse=True)
def tensors_choose_the_gpu():
    if not gpus.IS_FAKE and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    torch.manual_seed(0)
    drivers.driver_for("cuda")  # so that no test counts the self-test's calls
    with gdsl.device("cuda") if gpus.IS_FAKE else contextlib.nullcontext():
        yield


@pytest.fixture(params=["default", pytest.param("side", marks=real_only)])
def stream(request):
    """Work is queued ahead on a side stream, so a kernel that did not wait would be early."""
    if request.param == "default":
        yield lambda x: x
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        yield lambda x: torch.cuda._sleep(20_000_000) or x * 1
        torch.cuda.synchronize()


@gdsl.vertex
def layer(v, x, W):
    return gdsl.nn.tanh(sum(x[e.src] for e in v.in_edges) @ W)


def in_torch(edges, x, W):
    return (torch.zeros_like(x).index_add(0, edges[1], x[edges[0]]) @ W).tanh()


def in_gdsl(edges, x, W):
    return layer(gdsl.Graph.from_edge_index(edges, len(x)), x, W)


def random_edges(count=400):
    edges = torch.randint(VERTICES - 1, (2, count), device=PLACE)
    edges[1, ::4] = 3  # a hub
    return edges


def leaves(*shapes):
    return [
        (torch.randn(x, dtype=torch.float64, device=PLACE) / 4).requires_grad_() for x in shapes
    ]


def with_gradients(out, inputs):
    return out, torch.autograd.grad(out.sin().sum(), inputs, allow_unused=True)


def test_values_and_gradients_on_the_callers_stream(stream):
    edges, (x, W) = random_edges(), leaves((VERTICES, 8), (8, 8))
    graph = gdsl.Graph.from_edge_index(edges, VERTICES)  # now, since that waits for the stream
    for _ in range(4):
        ours = with_gradients(layer(graph, stream(x), W), [x, W])
        torch.testing.assert_close(ours, with_gradients(in_torch(edges, x, W), [x, W]))
        x.data += 0.1


def test_second_derivatives():
    edges, inputs = random_edges(20) % 5, leaves((5, 2), (2, 2))
    assert torch.autograd.gradgradcheck(lambda *args: in_gdsl(edges, *args), inputs)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_backward_pass_keeps_the_settings(recomputes, monkeypatch):
    seen, run = set(), CudaExecutable.run

    def noting(*args):
        seen.add((args[1].options.balance.name, args[1].options.memory_limit))
        return run(*args)

    monkeypatch.setattr(CudaExecutable, "run", noting)
    edges, inputs = random_edges(), leaves((VERTICES, 8), (8, 8))
    with gdsl.device("cuda", "warp", memory_limit=40_000):
        args = in_gdsl, edges, *inputs
        out = checkpoint(*args, use_reentrant=False) if recomputes else in_gdsl(*args[1:])
        found = with_gradients(out, inputs)
    assert seen == {("warp", 40_000)}
    torch.testing.assert_close(found, with_gradients(in_torch(edges, *inputs), inputs))


LAYERS = {
    "gcn": lambda: pyg.nn.GCNConv(8, 5),
    "sage": lambda: pyg.nn.SAGEConv(8, 5, aggr="max"),
    "gin": lambda: pyg.nn.GINConv(torch.nn.Linear(8, 5)),
    "gat": lambda: pyg.nn.GATConv(8, 4, heads=2),
    "gatv2": lambda: pyg.nn.GATv2Conv(8, 4, heads=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_patch(name, stream):
    conv, edges, (x,) = LAYERS[name]().double().to(PLACE), random_edges(), leaves((VERTICES, 8))
    inputs = [x, *conv.parameters()]
    expected = with_gradients(conv(x, edges), inputs)
    with gdsl.torch.patched():
        torch.testing.assert_close(with_gradients(conv(stream(x), edges), inputs), expected)
    assert gdsl.torch.report().endswith(": accelerated (1 call)")


@real_only
def test_the_patch_leaves_a_stream_of_small_batches_to_pyg():
    conv, (x,) = LAYERS["gat"]().double().to(PLACE), leaves((VERTICES, 8))
    with gdsl.torch.patched():
        for _ in range(30):
            conv(x, random_edges())
    assert "each call brings a new graph" in gdsl.torch.report()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=real_only)])
def test_torch_compile(backend, stream):
    edges, inputs = random_edges(), leaves((VERTICES, 8), (8, 8))
    graph = gdsl.Graph.from_edge_index(edges, VERTICES)
    torch.compiler.reset()
    options = {"backend": backend, "fullgraph": forms.JOINS_GRAPHS}
    model = torch.compile(lambda x, W: layer(graph, x * 2, W) + 1, **options)
    for _ in range(3):
        found = with_gradients(model(stream(inputs[0]), inputs[1]), inputs)
        expected = with_gradients(in_torch(edges, inputs[0] * 2, inputs[1]) + 1, inputs)
        torch.testing.assert_close(found, expected)


def test_the_patch_under_torch_compile():
    conv, edges, (x,) = LAYERS["sage"]().double().to(PLACE), random_edges(), leaves((VERTICES, 8))
    expected = with_gradients(conv(x * 2, edges), [x])
    torch.compiler.reset()
    with gdsl.torch.patched():
        model = torch.compile(lambda x: conv(x * 2, edges), backend="aot_eager")
        torch.testing.assert_close(with_gradients(model(x), [x]), expected)
    assert ": accelerated" in gdsl.torch.report()


@pytest.mark.parametrize("name", torch_models.WORKLOADS)
def test_whole_models_train_as_without_the_patch(name):
    model, batches, loss = torch_models.WORKLOADS[name](0.002 if gpus.IS_FAKE else 0.02)
    batch = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: (x.double() if x.is_floating_point() else x).to(PLACE), batches[0]
    )
    found = []
    for block in (contextlib.nullcontext(), gdsl.torch.patched()):
        trained = copy.deepcopy(model).double().to(PLACE)
        with block, torch.device(PLACE):
            value = loss(trained(*batch))
            value.backward()
        found.append([value, *(x.grad for x in trained.parameters())])
    torch.testing.assert_close(*found)


def test_a_compiled_function_matches_eager():
    def attention(x, edges, W):
        (src, dst), h = edges, x @ W
        alpha = pyg.utils.softmax((h[src] * h[dst]).sum(-1), dst, num_nodes=len(x))
        return pyg.utils.scatter(alpha[:, None] * h[src], dst, 0, len(x))

    x, W = leaves((VERTICES, 8), (8, 8))
    gdsl.torch.reporting.log.clear()
    against_eager.check(attention, [x, random_edges(), W])
    assert gdsl.torch.report() == "attention: accelerated (1 call)"


@real_only
@pytest.mark.parametrize("name", torch_models.WORKLOADS)
def test_compiled_models_match_eager(name):
    model, batches, _ = torch_models.WORKLOADS[name](0.02)
    batch = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: (x.double() if x.is_floating_point() else x).to(PLACE), batches[0]
    )
    torch.compiler.reset()
    gdsl.torch.reporting.log.clear()
    against_eager.check(model.double().to(PLACE), batch, tolerance=1e-6)
    assert "accelerated" in gdsl.torch.report() and "since" not in gdsl.torch.report()


@real_only
def test_results_are_pytorchs_own_memory():
    edges, (x, W) = random_edges(), leaves((VERTICES, 8), (8, 8))
    with torch.no_grad():
        in_gdsl(edges, x, W)
        before = torch.cuda.memory_allocated()
        out = in_gdsl(edges, x, W)
        assert torch.cuda.memory_allocated() >= before + out.nbytes
        for tensor in (out, x):
            tensor.untyped_storage().resize_(0)
        with pytest.raises(gdsl.Error, match="has been freed"):
            in_gdsl(edges, x, W)


@real_only
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_call_inside_the_users_capture_is_refused():
    edges, (x, W) = random_edges(), leaves((VERTICES, 8), (8, 8))
    graph = gdsl.Graph.from_edge_index(edges, VERTICES)
    layer(graph, x, W)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(gdsl.Error, match="captured"):
        layer(graph, x, W)
