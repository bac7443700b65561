"""Putting the patch in and out, what it leaves to PyG, and living in one process with PyTorch."""

import copy
import gc
import os
import runpy
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

from torch_geometric import nn  # noqa: E402
from torch_geometric.utils import spmm  # noqa: E402

from gdsl.graph.graph import by_serial  # noqa: E402
from gdsl.io import datasets  # noqa: E402
from gdsl.torch import patch, patched, report, structure, unpatch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*([Ss]parse|torch.jit)")
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _unpatched():
    torch.manual_seed(0)
    yield
    unpatch()


def problem(count=9):
    return torch.randn(count, 4, dtype=torch.float64), torch.randint(count, (2, 3 * count))


def gcn(kind=nn.GCNConv, **options):
    return kind(4, 3, **options).double()


def snapshot():
    modules = [x for name, x in sys.modules.items() if name.startswith("torch_geometric")]
    owners = [*modules, nn.MessagePassing, *nn.MessagePassing.__subclasses__()]
    return [{name: id(value) for name, value in vars(x).items()} for x in owners], id(spmm)


def test_unpatch_puts_everything_back_and_blocks_nest():
    layer, (x, edges) = gcn(), problem()
    layer(x, edges)
    before, fields = snapshot(), set(vars(layer))
    patch(), patch()
    assert snapshot() != before
    with patched():
        layer(x, edges)
    layer(x, edges)
    unpatch(), unpatch()
    layer(x, edges)
    assert snapshot() == before and set(vars(layer)) == fields
    assert report() == "GCNConv(4, 3): accelerated (2 calls)"
    for decorator in patched, patched():
        with pytest.raises(ZeroDivisionError):
            decorator(lambda: layer(x, edges).shape[0] / 0)()
        assert snapshot() == before and "accelerated (1 call)" in report()


class OwnMessage(nn.GCNConv):
    def message(self, x_j, edge_weight):
        return x_j.sin()


class OwnForward(nn.GCNConv):
    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, edge_weight=None)


def hooked(register, hook):
    layer = gcn()
    register(layer)(hook)
    return layer


def explained():
    layer = gcn(add_self_loops=False)
    pyg.explain.algorithm.utils.set_masks(layer, torch.rand(27).double(), problem()[1])
    return layer


def normed():
    layer = gcn()
    torch.nn.utils.parametrizations.weight_norm(layer.lin)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gcn(OwnMessage), "its own `message`"),
        (lambda: gcn(OwnForward), "its own `forward`"),
        (lambda: gcn(nn.TAGConv), "too small to gain"),
        (lambda: hooked(lambda x: x.register_message_forward_hook, lambda *a: -a[2]), "a hook"),
        (lambda: hooked(lambda x: x.lin.register_forward_hook, lambda *a: -a[2]), "a hook"),
        (lambda: hooked(lambda x: x.aggr_module.register_forward_hook, lambda *a: -a[2]), "a hook"),
        (explained, "explained"),
        (normed, "`lin` is a Parametrized"),
        (lambda: gcn(decomposed_layers=3), "decomposed_layers"),
        (lambda: gcn(nn.SAGEConv, aggr=["mean", "max"]), "MultiAggregation"),
        (lambda: gcn(nn.GATConv, aggr="max"), "not summed"),
    ],
)
def test_what_is_left_to_pyg_gives_its_result(make, reason):
    layer, (x, edges) = make(), problem()
    expected = layer(x, edges)
    with patched():
        assert torch.equal(layer(x, edges), expected)
    assert reason in report() and "accelerated" not in report()


def test_unusual_calls_are_left_to_pyg():
    layer, attention, (x, edges) = gcn(), gcn(nn.GATConv), problem()
    unscaled = gcn(normalize=False)

    def autocast():
        with torch.autocast("cpu"):
            return copy.deepcopy(layer).float()(x.float(), edges)

    for attempt, reason in [
        (lambda: attention(x, edges, return_attention_weights=True), "attention weights"),
        (lambda: layer(torch.stack([x, x]), edges), "dense matrix"),
        (lambda: copy.deepcopy(layer).half()(x.half(), edges), "float16"),
        (autocast, "autocast"),
        (lambda: torch.func.grad(lambda x: layer(x, edges).sum())(x), "torch.func"),
        (lambda: torch.jit.trace(layer, (x, edges), check_trace=False)(-x, edges), "jit.trace"),
        (lambda: torch.jit.script(layer)(x, edges), "No layer"),
        (lambda: torch.export.export(unscaled, (x, edges)).module()(-x, edges), "exported"),
    ]:
        expected = attempt()
        with patched():
            torch.testing.assert_close(attempt(), expected)
        assert reason in report()
    with patched(), pytest.raises((IndexError, RuntimeError)):
        layer(x, edges + 5)


def test_a_toy_graph_is_left_to_pyg():
    layer, (x, edges) = gcn(), problem(4)
    expected = layer(x, edges)
    with patched():
        assert torch.equal(layer(x, edges), expected)
    assert report() == "GCNConv(4, 3): left to PyG: the call is too small to gain (1 call)"


def test_a_lazy_layer_and_a_plain_subclass_are_accelerated():
    class Named(nn.GCNConv):
        pass

    patch()
    layer, (x, edges) = Named(-1, 3).double(), problem()
    torch.testing.assert_close(layer(x, edges), layer(x, edges))
    assert "has no size yet (1 call); accelerated (1 call)" in report()


def test_spmm_is_replaced_where_it_was_imported():
    matrix, x = torch.eye(9).double().roll(1, 0).to_sparse_csr(), problem()[0]
    with patched():
        torch.testing.assert_close(spmm(matrix, x), x.roll(1, 0))
    assert report() == "spmm: accelerated (1 call)"


def test_second_derivatives_match():
    layer, (x, edges), found = gcn(), problem(), []
    x.requires_grad_()
    for switch in unpatch, patch:
        switch()
        (force,) = torch.autograd.grad(layer(x, edges).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(force.square().sum(), [x, *layer.parameters()]))
    torch.testing.assert_close(*found)


def test_edits_in_place_are_never_missed():
    layer, (x, edges) = gcn(), problem()
    matrix = pyg.utils.to_torch_csr_tensor(edges, size=9).double()
    with torch.inference_mode():
        frozen = edges.clone()
    for given, view in [
        (edges, edges),
        (edges, edges.data),
        (edges, edges.numpy()),
        (frozen, frozen.numpy()),
        (matrix, matrix.col_indices()[None, -1:].numpy()),
        (matrix, matrix.values()[None].numpy()),
    ]:
        with patched():
            before = layer(x, given)
            view[0, 0] = (view[0, 0] + 1) % 9
            after = layer(x, given)
        assert not torch.allclose(before, after) and "left to" not in report()
        torch.testing.assert_close(after, layer(x, given.clone()))


def test_structure_is_kept_with_the_tensor_and_freed_with_it():
    edges = problem()[1]
    graph = weakref.ref(structure.of_edge_index(edges, 9, 9, False))
    assert graph() is structure.of_edge_index(edges, 9, 9, False)
    del edges
    assert graph() is None


def test_a_stream_of_small_graphs_is_left_to_pyg_until_one_comes_again():
    layer = gcn()
    patch()
    for _ in range(25):
        layer(*(given := problem()))
    layer(*given)
    assert "accelerated (21 calls)" in report() and "too small to gain (5 calls)" in report()


def test_memory_is_flat_over_fresh_graphs(monkeypatch):
    monkeypatch.setattr("gdsl.torch.eligibility._LEAST_VALUES", 0)
    layer, used = gcn(), []
    patch()
    gc.collect()
    gc.disable()
    graphs = len(by_serial)
    try:
        for step in range(2300):
            layer(*problem(20 + step % 50)).sum().backward()
            if step in (299, 2299):
                assert len(by_serial) == graphs  # with no help from the collector
                gc.collect()  # which empties Python's free lists
                used.append(sys.getallocatedblocks())
    finally:
        gc.enable()
    assert used[1] - used[0] < 1000  # under one object for each graph
    assert "left to" not in report()


def test_two_threads_call_one_layer():
    layer, problems, found = gcn(), [problem(2000), problem(3000)], {}

    def work(place):
        outs = [layer(*problems[place]) for _ in range(20)]
        found[place] = [(y, torch.autograd.grad(y.sin().sum(), layer.lin.weight)) for y in outs]

    work(0), work(1)
    expected = dict(found)
    found.clear()
    patch()
    threads = [threading.Thread(target=work, args=[place]) for place in (0, 1)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    torch.testing.assert_close(found, expected)


def test_patched_layers_compile_with_no_break():
    torch.compiler.reset()
    first, second, third = gcn(), nn.GATConv(3, 2).double(), nn.SAGEConv(2, 2).double()
    parameters = [*first.parameters(), *second.parameters(), *third.parameters()]

    def model(x, edges):
        return third(second(first(x, edges).relu(), edges), edges)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for count in 9, 12, 15:
        given = problem(count)
        with patched():
            ours = compiled(*given)
        assert count > 12 or (report().count("accelerated") == 3 and "left" not in report())
        found = [(y, torch.autograd.grad(y.sin().sum(), parameters)) for y in (ours, model(*given))]
        torch.testing.assert_close(*found)


PROCESS = """
import os, signal, sys, threading, torch, torch_geometric, gdsl
torch.set_num_threads(3)
layer = torch_geometric.nn.GCNConv(4, 3).double()
x, edges = torch.randn(60_000, 4).double(), torch.randint(60_000, (2, 400_000))
expected = layer(x, edges).detach()
if not os.fork():  # before gdsl has met a tensor, and after OpenMP has started its threads
    signal.alarm(200)
    os._exit(int(gdsl.jit(lambda x: x * 2)(torch.from_numpy(x.numpy().repeat(20, 0))).ndim != 2))
assert os.wait()[1] == 0
gdsl.torch.patch()
out = layer(x, edges)
out.sum().backward()
torch.testing.assert_close(out, expected)
assert torch.get_num_threads() == 3 and "left to" not in gdsl.torch.report()
if sys.platform == "linux":  # the kernels ran on its threads
    assert "gdsl" not in [thread.name for thread in threading.enumerate()]

def in_worker(_):
    return layer(x, edges).detach()

loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, collate_fn=in_worker, multiprocessing_context="fork", timeout=100
)
assert [torch.equal(y, out) for y in loader] == [True] * 4
"""


def test_torchs_threads_are_unchanged_and_forked_workers_run():
    settings = os.environ | {"GDSL_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", PROCESS], check=True, env=settings, timeout=300)


def test_the_example_keeps_its_accuracy_on_cora():
    if datasets.local_folder("cora") is None:
        pytest.skip("GDSL_DATA does not hold cora")
    main = runpy.run_path(str(ROOT / "examples" / "patched_pyg.py"))["main"]
    accuracy = main(epochs=30)
    assert report().count("accelerated (31 calls)") == 2
    unpatch()
    assert accuracy == pytest.approx(main(epochs=30), abs=0.005) and accuracy > 0.5
