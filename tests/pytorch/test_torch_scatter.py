"""Programs that use `torch_scatter`: the package itself if it is installed, or else a stand-in."""

import importlib
import importlib.util
import math
import sys
import types

import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")

import against_eager  # noqa: E402

import gdsl.torch  # noqa: E402
from gdsl.torch.capture.backend import backend  # noqa: E402

pytestmark = pytest.mark.usefixtures("capture")
IS_INSTALLED = importlib.util.find_spec("torch_scatter") is not None
package = importlib.import_module("torch_scatter" if IS_INSTALLED else "fake_torch_scatter")


@pytest.fixture(autouse=True)
def imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", package)


def problem(vertices, edges, specials=()):
    """With many ties, and a last vertex that is isolated."""
    x = torch.randn(vertices, 3).double().round()
    for place, value in enumerate(specials):
        x[place :: len(specials), place % 3] = value
    return [x.requires_grad_(), *torch.randint(vertices - 1, (2, edges))]


def attention(x, src, dst):
    weights = package.scatter_softmax((x[src] * x[dst]).sum(1, keepdim=True), dst, dim=0)
    return package.scatter_sum(weights * x[src], dst, 0, dim_size=len(x))


def into_a_tensor(x, src, dst):
    out = torch.zeros_like(x)
    package.scatter_min(x[src], dst, 0, out)
    return out


PROGRAMS = {
    "max": lambda x, src, dst: package.scatter_max(2 * x[src], dst, 0, dim_size=len(x))[0],
    "min of the last axis": lambda x, src, dst: package.scatter_min(x.T[:, src], dst)[0],
    "attention": attention,
    "into a tensor": into_a_tensor,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_scatters_are_fused_and_keep_their_rules_for_ties_and_special_values(name):
    specials = [math.nan, -math.inf, math.inf, torch.finfo(torch.float64).min]
    calls = [problem(9, 30), problem(12, 17, () if name == "attention" else specials)]
    with gdsl.device("cpu" if name == "max" else "python"):
        against_eager.check(PROGRAMS[name], *calls)
    assert gdsl.torch.report().endswith(": accelerated (2 calls)")


def test_the_positions_of_the_winners_are_those_of_the_package():
    def both(x, src, dst):
        return package.scatter_max(x[src], dst, 0, dim_size=len(x))

    with gdsl.device("python"):
        against_eager.check(both, problem(9, 30, [math.nan, -math.inf]), problem(9, 0))


def test_an_index_out_of_range_raises():
    x, src, dst = problem(9, 30)
    dst[3] = 9
    with gdsl.device("python"), pytest.raises(RuntimeError, match="out of bounds"):
        gdsl.torch.compile(PROGRAMS["max"])(x, src, dst)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_call_that_stays_in_the_package_leaves_the_rest_of_the_function_fused():
    def counted(x, src, dst):
        total = x.index_add(0, dst, x[src].tanh())
        latest = package.scatter_max(src, dst, 0, dim_size=len(x))[0]  # of integers
        return total[latest].sin().index_add(0, dst, total[src])

    with gdsl.device("python"):
        against_eager.check(counted, problem(9, 30))
    assert gdsl.torch.report().startswith("counted: accelerated (1 call); Dynamo breaks the graph")


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_masked_edges_without_a_size_only_break_the_graph():
    def masked(x, src, dst):
        total, kept = x.index_add(0, dst, x[src]), src > 3
        return package.scatter_max(total[src[kept]], dst[kept], 0)[0]

    with gdsl.device("python"):
        against_eager.check(masked, problem(9, 30), problem(4, 30))
    assert gdsl.torch.report().startswith("masked: accelerated (2 calls)")


@pytest.mark.parametrize("takes_out", [False, True])
def test_a_module_that_only_has_its_name_keeps_its_own_rules(monkeypatch, takes_out):
    def shared_ties(src, index, dim=-1, out=None, dim_size=None):
        return src.new_zeros(dim_size, 3).scatter_reduce(
            dim, index[:, None].expand_as(src), src, "amax"
        )

    def shorter(src, index, dim, dim_size):
        return shared_ties(src, index, dim, None, dim_size)

    own = types.ModuleType("torch_scatter")
    own.scatter_max = maximum = shared_ties if takes_out else shorter
    monkeypatch.setitem(sys.modules, "torch_scatter", own)
    with gdsl.device("python"):
        against_eager.check(lambda x, s, d: maximum(x[s], d, 0, dim_size=len(x)), problem(9, 30))
    assert gdsl.torch.report().endswith(": accelerated (1 call)")


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("name", ["ties", "a batch axis", "the last message"])
def test_pyg_uses_the_package_wherever_it_does_uncompiled(monkeypatch, name):
    pyg = pytest.importorskip("torch_geometric")
    monkeypatch.setattr(pyg.typing, "WITH_TORCH_SCATTER", True)
    for module in pyg.utils._scatter, pyg.utils._segment:
        monkeypatch.setattr(module, "torch_scatter", package)
    ptr, last = torch.tensor([0, 12, 12, 30]), pyg.nn.models.tgn.LastAggregator()
    program = {
        "ties": lambda x, src, dst: pyg.utils.segment(x[src], ptr, "max"),
        "a batch axis": lambda x, src, dst: pyg.utils.segment(x.T[:, src], ptr[None]),
        "the last message": lambda x, src, dst: last(x[src], dst, src.double(), len(x)),
    }[name]
    with gdsl.device("python"):
        if name == "ties":  # what `torch.compile` captures must not be reused
            torch.compile(program, backend=backend, dynamic=True)(*problem(9, 30))
        against_eager.check(program, problem(9, 30))
    if name == "ties":  # and it keeps PyG's own choice, which needs no graph break
        plain = torch.compile(lambda x: pyg.utils.segment(x, ptr), backend="eager", fullgraph=True)
        assert plain(torch.ones(30)).tolist() == [12, 0, 18]
