"""`gdsl.torch.compile` on whole models, and the capture under the patch."""

import copy
import importlib.metadata
import os
import pickle
import re
import tomllib
from pathlib import Path

import pytest
from cases import with_thorough

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

import against_eager  # noqa: E402
import more_torch_models  # noqa: E402
import pyg_layers  # noqa: E402
import random_torch_programs  # noqa: E402
import torch_models  # noqa: E402
from torch_geometric import nn as gnn  # noqa: E402

import gdsl.torch  # noqa: E402
from gdsl.torch import patched, report  # noqa: E402
from gdsl.torch.aten import RULES  # noqa: E402

pytestmark = [pytest.mark.usefixtures("capture"), pytest.mark.filterwarnings("ignore:.*[Ss]parse")]
FULL = os.environ.get("GDSL_TEST_FULL") == "1"
# On "python", NumPy evaluates the optimised programs, and no kernel has to be compiled.
DEVICE = "cpu" if FULL else "python"


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch_models.SignedConv(4, 4), torch.nn.BatchNorm1d(4)
        self.double()

    def forward(self, x, edges):
        return self.norm(self.conv(x, edges))


def problem(vertices=9, edges=30):
    return [
        torch.randn(vertices, 4).double().requires_grad_(),
        torch.randint(vertices - 1, (2, edges)),
    ]


def in_float64(tree):
    return torch.utils._pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, tree)


@pytest.mark.parametrize("name", torch_models.WORKLOADS)
def test_the_workloads_match_eager_and_are_fused_whole(name):
    model, batches, _ = torch_models.WORKLOADS[name](0.003)
    with gdsl.device("cpu" if name == "biased_attention" else DEVICE):
        against_eager.check(model.double(), *in_float64(batches[:2]), tolerance=1e-7)
    assert "accelerated" in report()
    assert "since" not in report() if name == "potential" else "left" not in report()


@pytest.mark.parametrize("name", with_thorough(more_torch_models.WORKLOADS, {"painn", "gps"}))
def test_more_workloads_match_eager_and_a_second_batch_is_not_captured_again(name):
    model, batches, _ = more_torch_models.WORKLOADS[name](0.003, **({} if FULL else {"depth": 1}))
    with gdsl.device(DEVICE):
        compiled = against_eager.check(model.double(), in_float64(batches[0]), tolerance=1e-7)
        with torch.compiler.set_stance("fail_on_recompile"):
            against_eager.check(
                model, in_float64(batches[-1]), compile=lambda _: compiled, tolerance=1e-7
            )
    left = {"nbfnet": {"cat", "gather", "scatter_add_"}, "gps": {"setitem"}}.get(name, set())
    assert "accelerated" in report() and set(re.findall(r"`(\w+)` at", report())) == left


@pytest.mark.thorough
@pytest.mark.parametrize("name", torch_models.WORKLOADS)
def test_the_workloads_match_eager_with_no_edges(name):
    model, (batch, *_), _ = torch_models.WORKLOADS[name](0.003)
    leaves = torch.utils._pytree.tree_leaves(batch)
    counts = {x.shape[1] for x in leaves if x.dtype is torch.int64 and x.ndim == 2}

    def emptied(x):
        return (
            x[:, :0] if x.dtype is torch.int64 and x.ndim == 2 else x[:0] if len(x) in counts else x
        )

    batch = torch.utils._pytree.tree_map(emptied, in_float64(batch))
    against_eager.check(model.double(), batch, tolerance=1e-7)


SOME_LAYERS = "EGConv", "GENConv", "HANConv", "NNConv", "PPFConv", "RGCNConv", "SAGEConv", "TAGConv"


@pytest.mark.parametrize("name", pyg_layers.LAYERS if FULL else SOME_LAYERS)
def test_pygs_layers_match_under_the_patch(name, monkeypatch):
    monkeypatch.setattr("gdsl.torch.eligibility._LEAST_CAPTURED_VALUES", 0)
    layer, names = pyg_layers.LAYERS[name](8)
    twin = copy.deepcopy(layer.double())
    for edges in (40, 0) if FULL else (40,):
        args = pyg_layers.arguments(names, 13, edges, 8)
        try:
            expected = against_eager.outcome(twin, args, list(twin.parameters()))
        except (RuntimeError, IndexError):
            assert not edges
            continue
        with patched(), gdsl.device(DEVICE):
            found = against_eager.outcome(layer, args, list(layer.parameters()))
        against_eager.assert_same(found, expected)
        assert "accelerated" in report() or not edges


def test_the_patch_captures_a_layer_of_ones_own_once_the_call_is_large_enough():
    model, seen = Small(), []
    model.conv.register_forward_hook(lambda *_: seen.append(1))
    small, large = problem(), problem(500, 9000)
    expected = [against_eager.outcome(model, args) for args in (small, large)]
    with patched():
        for args, theirs in zip((small, large), expected):
            against_eager.assert_same(against_eager.outcome(model, args), theirs)
    too_small = "left to PyG: the call is too small to gain (1 call)"
    assert report() == f"conv = SignedConv(): {too_small}; accelerated (1 call)"
    assert len(seen) == 4 and "forward" in vars(torch_models.SignedConv)
    assert not hasattr(torch_models.SignedConv.forward, "__wrapped__")


def test_the_patch_shares_a_ties_gradient_as_pyg_does():
    layer, (x, edges) = gnn.SAGEConv(4, 3, aggr="max").double(), problem()
    args = [x.round().relu(), edges]
    expected = against_eager.outcome(layer, args)
    with patched():
        against_eager.assert_same(against_eager.outcome(layer, args), expected)
    assert report().endswith(": accelerated (1 call)")


def test_the_patch_reports_each_relation_after_to_hetero():
    with patched(), gdsl.device("python"):
        model, (batch,), _ = torch_models.WORKLOADS["typed"](0.003)
        model(*batch)
    lines = report().splitlines()
    assert len(lines) == 12 and all("accelerated (1 call)" in line for line in lines)
    assert lines[0].startswith("first.user__buys__item = SAGEConv")


@pytest.mark.parametrize("seed", range(100 if FULL else 8))
def test_random_programs_match_eager(seed):
    with gdsl.device("cpu" if seed % 8 == 0 else "python"):
        random_torch_programs.check(seed)


def test_new_sizes_need_no_new_capture_or_kernel(monkeypatch, capsys):
    compiled = against_eager.check(Small(), problem())
    monkeypatch.setenv("GDSL_LOG", "compile")
    with torch.compiler.set_stance("fail_on_recompile"):
        for vertices, edges in (30, 30), (4, 4), (50, 7):
            against_eager.outcome(compiled, problem(vertices, edges), list(compiled.parameters()))
    assert not capsys.readouterr().err and "left" not in report()


def test_an_einsum_of_three_operands_is_not_captured_again_for_a_new_size():
    def function(x, edges, W):
        return torch.einsum("ei,ij,ej->e", x[edges[0]], W, x[edges[1]])

    W, was_enabled = torch.randn(4, 4).double(), torch.backends.opt_einsum.enabled
    with gdsl.device("python"):
        compiled = against_eager.check(function, [*problem(), W])
        with torch.compiler.set_stance("fail_on_recompile"):
            against_eager.check(function, [*problem(12, 7), W], compile=lambda _: compiled)
    assert torch.backends.opt_einsum.enabled == was_enabled and "left" not in report()


def test_a_compiled_module_shares_everything_with_its_model():
    model, seen = Small(), []
    compiled = gdsl.torch.compile(model)
    assert list(compiled.state_dict()) == list(model.state_dict()) and isinstance(compiled, Small)
    x, edges = problem()
    with gdsl.device("python"):
        compiled(x, edges)
        assert model.norm.num_batches_tracked == 1 and not compiled.eval().training
        assert not model.norm.training
        torch.testing.assert_close(compiled(x, edges), model(x, edges))
        model.conv.register_forward_hook(lambda module, args, out: out * 2)
        compiled.register_forward_pre_hook(lambda *_: seen.append(1))
        torch.testing.assert_close(compiled(x, edges), model(x, edges))
        assert len(seen) == 2 and "left" not in report()
        model.conv.register_message_forward_hook(lambda module, args, out: -out)
        torch.testing.assert_close(compiled(x, edges), model(x, edges))
    assert "a hook on its message passing" in report()
    fresh = gdsl.torch.compile(Small())
    for twin in copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh)):
        assert twin.norm is not fresh.norm and gdsl.torch.compile(twin) is twin
    with pytest.raises(gdsl.Error, match="takes a"):
        gdsl.torch.compile(Small)


def test_edits_of_the_ids_are_never_missed_and_bad_ones_raise_as_in_pytorch():
    model, (x, edges) = Small(), problem()
    compiled = gdsl.torch.compile(model)
    compiled(x, edges)
    edges.numpy()[0, :9] = 3
    torch.testing.assert_close(compiled(x, edges), model(x, edges))
    for end, wrong in (0, 9), (1, 9), (0, -1), (1, -1), (0, 2**32), (0, -10):
        bad = edges.clone()
        bad[end, 4] = wrong
        with pytest.raises((IndexError, RuntimeError)) as expected:
            model(x, bad)
        with pytest.raises(expected.type):
            compiled(x, bad)
    assert model.norm.num_batches_tracked == 3


def test_a_result_that_comes_from_the_ids_alone_is_the_callers_to_change():
    @gdsl.torch.compile
    def function(x, edges):
        looped = pyg.utils.add_self_loops(edges, num_nodes=len(x))[0]
        return pyg.utils.scatter(x[looped[0]], looped[1]), looped

    x, edges = problem()
    with gdsl.device("python"):
        first, looped = function(x, edges)
        looped.zero_()
        torch.testing.assert_close(function(x, edges)[0], first)


def test_ids_may_be_a_transposed_view():
    def function(x, edges):
        return pyg.utils.scatter(x[edges.t().view(-1)].sin(), edges.reshape(-1)), edges[
            0
        ].contiguous()

    x, edges = problem()
    with gdsl.device("python"):
        against_eager.check(function, [x, edges.t().contiguous().t()])
    assert "accelerated" in report()


def test_gradients_reach_results_and_skip_what_unused_results_depend_on():
    def function(x, edges, a, b):
        h = (x[edges[0]] - x[edges[1]]).sin()
        return h, pyg.utils.scatter(h[:, :2] * x[edges[0], 2:] * a, edges[1]), x[edges[1]] * b

    found, given = [], [*problem(), *(torch.randn(1).double().requires_grad_() for _ in "ab")]
    for f in function, gdsl.torch.compile(function):
        with gdsl.device("python"):
            h, total, _ = f(*given)
        found.append(torch.autograd.grad(total.square().sum(), [h, *given[2:]], allow_unused=True))
    assert found[1][2] is None
    torch.testing.assert_close(*found)


def test_a_loss_on_energies_forces_or_both_has_pytorchs_gradients():
    def energy(x, edges, W, b):
        offsets = x[edges[0]] - x[edges[1]]
        return pyg.utils.scatter((offsets @ W).sin(), edges[1]).tanh() + b

    given = [*problem(), *(torch.randn(n, 4).double().requires_grad_() for n in (4, 1))]
    leaves, found = [given[0], *given[2:]], []
    for f in energy, gdsl.torch.compile(energy):
        with gdsl.device("python"):
            out = f(*given)
        (force,) = torch.autograd.grad(out.sum(), given[0], create_graph=True)
        (curved,) = torch.autograd.grad(out.sin().sum(), given[0], create_graph=True)
        (third,) = torch.autograd.grad(force.square().sum(), given[0], create_graph=True)
        losses = [[out, force], [force], [out], [out, force, curved], [out, force, third]]
        sums = (sum(x.square().sum() for x in terms) for terms in losses)
        found.append(
            [torch.autograd.grad(x, leaves, retain_graph=True, allow_unused=True) for x in sums]
        )
    torch.testing.assert_close(found[1], found[0])


def test_dropout_follows_the_seed_and_its_gradient_uses_the_same_mask():
    compiled = gdsl.torch.compile(lambda x, i: torch.nn.functional.dropout(x[i], 0.25))
    x, ids = torch.ones(4000, 4, requires_grad=True), torch.randperm(4000)
    torch.manual_seed(1)
    out, other = compiled(x, ids), compiled(x, ids)
    torch.manual_seed(1)
    assert torch.equal(out, compiled(x, ids)) and not torch.equal(out, other)
    assert (out == 0).double().mean() == pytest.approx(0.25, abs=0.02) and "left" not in report()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0][ids], out)


def test_half_precision_autocast_and_lazy_weights_are_left_to_pytorch():
    x, edges = problem()
    model = gnn.GraphConv(-1, 3)
    compiled = gdsl.torch.compile(model)
    for dtype in torch.float32, torch.bfloat16:
        assert torch.equal(compiled(x.to(dtype), edges), model(x.to(dtype), edges))
        model.bfloat16()
    model.float()
    with torch.autocast("cpu"):
        assert torch.equal(compiled(x.float(), edges), model(x.float(), edges))
    assert all(word in report() for word in ("no size yet", "bfloat16", "autocast"))
    assert "accelerated" not in report()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_products_run_on_kernels(layout):
    def function(matrix, x):
        return matrix @ torch.sparse.mm(matrix, x).relu()

    matrix, x = torch.randn(9, 9).double().relu().to_sparse(layout=layout), problem()[0]
    found = [f(matrix, x) for f in (function, gdsl.torch.compile(function))]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sin().sum(), x)) for y in found])
    assert "accelerated" in report()


def test_the_entry_point_is_a_backend_that_needs_no_flags():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    place = project["entry-points"]["torch_dynamo_backends"]["gdsl"]
    backend = importlib.metadata.EntryPoint("gdsl", place, "torch_dynamo_backends").load()

    def compile(model):
        return torch.compile(model, backend=backend)

    with gdsl.device("python"):
        against_eager.check(Small(), problem(9, 9), problem(), problem(300, 4), compile=compile)
        for seed in range(40 if FULL else 2):
            random_torch_programs.check(seed, compile)
    assert "accelerated" in report()


def test_explain_and_profile_quote_the_users_lines_and_change_nothing():
    model, args = Small(), problem()
    compiled, before = gdsl.torch.compile(model), copy.deepcopy(model.state_dict())
    explanation, profile = gdsl.explain(compiled, *args), gdsl.profile(compiled, *args)
    assert any("torch.tanh(self.gate(" in kernel.source for kernel in explanation.kernels)
    assert "concatenation is split" in repr(explanation) and "<html" in explanation.html()
    assert profile.graph_seconds > 0
    torch.testing.assert_close(model.state_dict(), before)


def test_debug_mode_finds_a_rule_that_is_wrong(monkeypatch):
    with gdsl.debug(), gdsl.device("python"):
        against_eager.check(Small(), problem())
        torch.compiler.reset()
        monkeypatch.setitem(RULES, "tanh", RULES["sigmoid"])
        with pytest.raises(gdsl.Error, match="differs from PyTorch"):
            gdsl.torch.compile(Small())(*problem())


class Inside(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        steps = [nn.ReLU(inplace=True), nn.LayerNorm(5), nn.GELU(), nn.PReLU(5), nn.LeakyReLU(0.3)]
        steps += [nn.SiLU(), nn.ELU(), nn.Softplus(), nn.Tanh(), nn.Dropout(0.0), gnn.Linear(5, 3)]
        self.network = nn.Sequential(nn.Linear(8, 5), *steps).double()

    def message(self, a, b):
        return torch.sigmoid(self.network(torch.cat([a, torch.nn.functional.elu(b)], dim=-1)))

    @gdsl.vertex
    def forward(self, v, x):
        return sum(self.message(x[e.src], x[v]) for e in v.in_edges)


def test_torchs_modules_work_inside_a_decorated_function():
    layer, (x, edges) = Inside(), problem()
    graph, parameters = gdsl.Graph.from_edge_index(edges, 9), list(layer.parameters())

    def eager(x):
        return pyg.utils.scatter(layer.message(x[edges[0]], x[edges[1]]), edges[1], 0, 9)

    for slope in 0.3, 0.6:
        layer.network[5].negative_slope = slope
        with gdsl.device(DEVICE):
            found = [
                against_eager.outcome(f, [x], parameters)
                for f in (lambda x: layer(graph, x), eager)
            ]
        against_eager.assert_same(*found)
    layer.network[1] = torch.nn.BatchNorm1d(5)
    with pytest.raises(gdsl.CompileError, match="`BatchNorm1d` cannot be called inside"):
        layer(graph, x)
    layer.network[0].register_forward_hook(print)
    with pytest.raises(gdsl.CompileError, match="has a hook"):
        layer(graph, x)


@pytest.mark.parametrize("is_used", [False, True])
def test_a_result_that_an_op_hands_on_unchanged_has_its_whole_gradient(is_used):
    def model(x, edges):
        hidden = x[edges[0]].tanh() * 2
        same = torch.nn.functional.dropout(hidden.contiguous().double(), training=False)
        return same, x.index_add(0, edges[1], hidden * (same if is_used else hidden))

    args = problem()
    with gdsl.device(DEVICE):
        results = [f(*args) for f in (gdsl.torch.compile(model), model)]
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), h) for h, y in results))


def test_unusual_arguments_and_minus_infinity_give_pytorchs_results():
    def model(x, edges):
        h, functional = x[edges[0]] * 2, torch.nn.functional
        return functional.celu(h, -0.5), functional.celu(h, 2), functional.hardswish(h), h**0.5

    x, edges = problem()
    infinite = x.detach().index_fill(1, torch.tensor(0), -torch.inf)
    with gdsl.device(DEVICE):
        against_eager.check(model, [x, edges], [infinite, edges])


def test_a_model_made_from_a_compiled_one_uses_its_own_state():
    compiled, x = gdsl.torch.compile(torch.nn.Linear(4, 2)), torch.randn(3, 4)
    copied, replica = copy.copy(compiled).eval(), compiled._replicate_for_data_parallel()
    assert compiled.training and not copied.training
    replica.weight, replica.bias = torch.randn(2, 4), None
    for other in type(compiled)(4, 2), replica:
        torch.testing.assert_close(
            other(x), torch.nn.functional.linear(x, other.weight, other.bias)
        )


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 4).double())

    def forward(self, x, edges):
        return x.index_add(0, edges[1], x[edges[0]] @ self.weight).sin()


@pytest.mark.parametrize("on_compiled", [False, True])
def test_a_parametrization_may_come_and_go_after_compiling(on_compiled):
    model, args = Weighted(), problem()
    compiled = gdsl.torch.compile(model)
    target = compiled if on_compiled else model
    with gdsl.device("python"):
        compiled(*args)
        torch.nn.utils.parametrizations.weight_norm(target)
        compiled.weight = torch.eye(4).double() * 3
        against_eager.check(model, args, compile=lambda _: compiled)
        torch.nn.utils.parametrize.remove_parametrizations(target, "weight")
        against_eager.check(model, args, compile=lambda _: compiled)
    assert type(model) is Weighted and compiled.weight[0, 0] == 3 and "accelerated" in report()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_compiled_method_calls_the_copy_of_its_model(copied):
    model, args = Weighted(), problem()
    model.fast, model.twins = (
        gdsl.torch.compile(model.forward),
        gdsl.torch.compile(model).forward,
    )
    model.forward = gdsl.torch.compile(model.forward)
    other = copied(model)
    other.weight.data.zero_()
    with gdsl.device("python"):
        for method in other, other.fast, other.twins:
            torch.testing.assert_close(method(*args), args[0].sin())
    assert "accelerated (3 calls)" in report()


@pytest.mark.parametrize("p, training", [(0.5, False), (0.0, True)])
def test_a_change_after_an_idle_dropout_reaches_its_input(p, training):
    def model(x, edges):
        hidden = x[edges[0]] * 2
        dropped = torch.nn.functional.dropout(hidden, p, training)
        dropped += 1
        return x.index_add(0, edges[1], hidden * dropped)

    with gdsl.device(DEVICE):
        against_eager.check(model, problem())
