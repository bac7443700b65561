"""Each way of writing graph code, compiled and compared with eager PyTorch.

NumPy evaluates the programs here. `test_capture.py` runs kernels.
"""

import math

import pytest

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pyg = pytest.importorskip("torch_geometric", reason="needs the `peers` extra")

import against_eager  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch_geometric import nn as gnn  # noqa: E402
from torch_geometric.utils import remove_self_loops, scatter, softmax  # noqa: E402

import gdsl.torch  # noqa: E402

pytestmark = [pytest.mark.usefixtures("capture"), pytest.mark.filterwarnings("ignore:.*torch.jit")]


def problem(vertices=7, edges=20):
    """Whole numbers, which meet every kink and tie."""
    x = torch.randn(vertices, 6, dtype=torch.float64).mul(1.5).round().requires_grad_()
    return [x, torch.randint(vertices - 1, (2, edges)), torch.randn(6, 6).double().requires_grad_()]


def check(function):
    with gdsl.device("python"):
        against_eager.check(function, problem(), problem(12, 9))
    return gdsl.torch.report()


def summed(messages, i, x):
    return messages.new_zeros(len(x), *messages.shape[1:]).index_add(0, i, messages)


@torch.jit.script
def scripted(x: torch.Tensor, i: torch.Tensor):
    return torch.zeros_like(x).index_add_(0, i[1], x[i[0]].tanh())


def changed_in_place(a, b, W):
    a = a * 2
    a += b
    a[a > 1] = 0.5
    a[:, 1:3], a[:, -1], a[..., 4:5] = b[:, :2], b[:, 0], 2
    return a.clamp_(min=-2).mul_(W[0].detach()).relu_()


def untracked(a, b, W):
    with torch.no_grad():
        scale = b.abs() + 1
    return a / scale


# Functions of both ends' rows, in groups that share one capture.
ROWS = {
    "kinks": lambda a, b, W: [
        a.relu(), a.abs(), a.sign() * b, a.clamp(-1, 1), a.clamp_min(0), a.clamp(max=b),
        F.hardtanh(a), F.relu6(a * 6), F.leaky_relu(a), F.prelu(a, W[0]), F.threshold(a, 0, 2),
        torch.maximum(a, b), torch.min(a, b), a.floor() * b, F.hardsigmoid(a * 3),
        F.hardswish(a * 3), F.glu(a),
    ],
    "smooth": lambda a, b, W: [
        F.elu(a, 0.7), F.selu(a), F.celu(a, 2), F.gelu(a), F.gelu(a, approximate="tanh"), F.mish(a),
        F.softplus(a * 9, 2, 15), F.logsigmoid(a), F.softsign(a), F.tanhshrink(a), 2**a, 1 - a,
        (a * a + 1).rsqrt(), (a.abs() + 1).log2(), torch.atan2(a, b), a.lerp(b, 0.3), a % 2.5,
        torch.addcmul(a, a, b, value=2), (a.detach() / b.detach()).nan_to_num(1, 2, 3),
    ],
    "reductions": lambda a, b, W: [
        a.amax(1), a.amin(-1, keepdim=True), a.max(1).values, a.view(-1, 2, 3).amax((1, 2)),
        a.max(), a.amin(0), a.mean(0), a.sum(), a.var(1), a.std(0, unbiased=False), a.var(),
        (a - b).norm(dim=1), a.norm(p=1, dim=1), a.logsumexp(1), a.softmax(0),
        F.normalize(a - b, eps=0.1),
        F.cosine_similarity(a + 0.1, b + 0.2), F.pairwise_distance(a, b), a.sum(0) / len(a),
    ],
    "norms": lambda a, b, W: [
        F.layer_norm(a, [6], W[0], W[1], 0.1), F.rms_norm(a, [6], W[0], 0.1),
        F.group_norm(a, 2, W[0], W[1], 0.1), F.batch_norm(a, None, None, W[0], W[1], True),
        F.batch_norm(a.view(-1, 2, 3), W[0, :2].detach(), W[1, :2].detach().exp()),
    ],
    "products": lambda a, b, W: [
        a @ W[0], a.view(-1, 2, 3) @ W[:3], W[:, :2] @ a.view(-1, 2, 3), (W @ a.T).T, a.T @ b,
        torch.bmm(a.view(-1, 2, 3), b.view(-1, 3, 2)), torch.einsum("ei,ij,ej->e", a, W, b),
        torch.einsum("...i,...j", a, b), F.bilinear(a, b, torch.stack([W, W.T]), W[0, :2]),
        torch.addmm(a, b, W, beta=0.5, alpha=2), torch.cross(a[:, :3], b[:, 3:], dim=1),
        torch.gru_cell(a, b[:, :2], W, W[:, :2], W[0], W[1]),
        *torch.lstm_cell(a, (b[:, :2], b[:, 2:4]), W.repeat(2, 1)[:8], W.view(18, 2)[:8]),
    ],
    "layouts": lambda a, b, W: [
        a.T * 2, torch.stack([a, b]).sin(), torch.stack([a, b], -1).flatten(1), a[:, 1::2] * 2,
        a.repeat(1, 2), a.repeat_interleave(2, 1), F.pad(a, (1, 2), value=3), a.flip(1),
        a.split([2, 4], 1)[1] + b[..., -1, None], a.detach().float(), (a > b).to(a) * b,
        W[0].expand_as(a).cos(), a.view(-1, 3, 2).permute(2, 0, 1).exp(), (a > 0) & ~(b == 1),
    ],
    "short axes": lambda a, b, W: [
        a.cumsum(1), a.cumprod(-1), a.prod(1), *torch.var_mean(a, 1), *torch.std_mean(a + W[0], 0),
        (a > 0).any(1)[:, None] * b, (a > -2).all(-1, keepdim=True) * b, a[:, [4, 0, -1, 0]] * 2,
        a.view(-1, 2, 3)[..., [1, 2]] * 2, a.view(-1, 2, 3).diagonal(1, 1, 2) * 2,
        a.view(-1, 3, 2).diagonal(-1, -2, -1) * 2, a.view(-1, 2, 3).tril(), torch.diag_embed(a),
        a.view(-1, 3, 2).triu(-1), torch.sinc(a / 2), torch.logaddexp(a, b), (a / 2).frac(),
        torch.logaddexp(a, b + math.inf), torch.logaddexp(a - math.inf, b),
        F.conv1d(a.view(-1, 2, 3), W[:, :2, None], W[0]), F.conv1d(a.T[None], W[..., None]),
    ],
    "effects": lambda a, b, W: [changed_in_place(a, b, W), untracked(a, b, W), a.data * b],
}  # fmt: skip


@pytest.mark.parametrize("group", ROWS)
def test_work_on_rows_is_fused(group):
    assert check(lambda x, i, W: ROWS[group](x[i[0]], x[i[1]], W)).endswith(
        ": accelerated (2 calls)"
    )


def reduced(how, include_self):
    def function(x, i, W):
        index = i[1][:, None].expand(-1, 6)
        return x.scatter_reduce(0, index, x[i[0]], how, include_self=include_self)

    return function


def without_loops(x, i, W):
    i, weights = remove_self_loops(i, (x[i[0]] @ W[0]).tanh())
    return summed(x[i[0]] * weights[:, None], i[1], x)


def twice_without_loops(x, i, W):
    weights = (i[0] - i[1]).double().cos()
    for _ in range(2):
        kept, w = remove_self_loops(i, weights)
        x = summed(x[kept[0]] * w[:, None], kept[1], x) @ W
    return x


GRAPHS = {
    **{
        f"{how} {flag}": reduced(how, flag)
        for how in ("sum", "mean", "amax", "amin")
        for flag in (False, True)
    },
    "negative": lambda x, i, W: x.index_put((i[1] - len(x),), x[-1 - i[0]], accumulate=True),
    "gather": lambda x, i, W: summed(x.gather(0, i[0][:, None].repeat(1, 6)), i[1], x),
    "int32": lambda x, i, W: summed(x.index_select(0, i[0].int()), i[1].int(), x),
    "padding": lambda x, i, W: summed(F.embedding(i[0] % 6, W, padding_idx=2), i[1], x),
    "typed weights": lambda x, i, W: summed(
        (x[i[0]][:, None, :3] @ W.view(4, 3, 3)[i.sum(0) % 4])[:, 0], i[1], x
    ),
    "batch axes": lambda x, i, W: scatter(torch.stack([x, x * x])[:, i[0]], i[1], 1, len(x), "max"),
    "softmax": lambda x, i, W: summed(softmax(x[i[0]] @ W, i[1]) * x[i[0]], i[1], x),
    "masked softmax": lambda x, i, W: softmax(
        x[i[0]].masked_fill(x[i[1]] > 0, -math.inf), i[1], num_nodes=len(x)
    ),
    "pools": lambda x, i, W: [
        pool(x[i[0]] @ W, i[1].sort().values)
        for pool in (gnn.global_add_pool, gnn.global_mean_pool, gnn.global_max_pool)
    ],
    "self-loops twice": twice_without_loops,
    "two counts": lambda x, i, W: scatter(x[i[0]], i[1]) * scatter(x[i[1]], i[1].flip(0)),
    "only compared": lambda x, i, W: summed(x[i[0]] * (W[0] > 0), i[1], x),
    "scripted": lambda x, i, W: scripted(x, i),
    "self-loops": without_loops,
    "triplets": lambda x, i, W: summed(
        summed(
            (e := x[i[0]] - x[i[1]])[i[0].argsort().repeat(2)].sin(), i[1].argsort().repeat(2), e
        ),
        i[1],
        x,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_gathers_and_scatters_are_fused(name):
    assert check(GRAPHS[name]).endswith(": accelerated (2 calls)")


def table_problem(vertices, columns=3):
    x, _, W = problem(vertices)
    bonds = torch.randn(vertices, columns, 6).double().requires_grad_()
    return [x, torch.randint(-1, vertices, (vertices, columns)), bonds, W]


# Functions of each vertex's own row (N, 1, 6) and its neighbours' rows (N, k, 6).
TABLES = {
    "along the neighbours": lambda a, b, W: [
        b.sum(1), b.mean(-2, keepdim=True), b.amax(1), b.amin(1), b.max(1).values, b.mean(),
        ((a * b).sum(-1).softmax(1)[..., None] * b).sum(1), b.sum((0, 1)), b - b.mean(1, True),
        torch.einsum("nk,nkd->nd", torch.einsum("nd,de,nke->nk", a[:, 0], W, b), b),
    ],
    "on each entry": lambda a, b, W: [
        torch.cat([a.expand_as(b), b - a], -1).relu(), F.linear(b, W, W[0]), b @ W[0],
        F.layer_norm(b, [6], W[0]), b[:, :, 1:3].norm(dim=2), b.chunk(2, 2)[1].exp(),
        b.softmax(-1), torch.stack([b, b * a], 2).flatten(2), torch.max(a, b), b[..., 0] > 0,
        F.batch_norm(b.flatten(0, 1), None, None, training=True).view_as(b) * a,
    ],
    "across entries": lambda a, b, W: [
        b[:, 1] * 2, b.flip(1) * b, b.transpose(1, 2) @ b, b.flatten(1).sin(), b.sum(0),
        b * W[: b.shape[1], :1], torch.cat([a, b], 1), b.var(1), F.layer_norm(b, b.shape[1:]),
        b.log_softmax(1), b.norm(dim=1), a[:, 0, :1] * b[..., 0], b[:, :1] + b, b.sum((1, 2)),
        torch.einsum("nkd,njd->nkj", b, b), torch.einsum("nkd,nd->kn", b, a[:, 0]),
    ],
}  # fmt: skip


@pytest.mark.parametrize("group", TABLES)
def test_a_table_of_neighbours_is_fused_as_edges_are(group):
    def function(x, ids, bonds, W):
        mask = (ids > 0)[..., None]
        flat = x.index_select(0, ids.flatten().abs()).view(*ids.shape, -1)
        return TABLES[group](x[:, None], x[ids] * mask + flat + bonds.round(), W)

    with gdsl.device("python"):
        against_eager.check(function, table_problem(7), table_problem(3), table_problem(5, 2))
    report = gdsl.torch.report()
    assert "accelerated (3 calls)" in report and ("left" in report) == (group == "across entries")


def test_a_leading_batch_axis_may_also_be_the_length_of_an_index():
    def function(x, i, W, ids):
        return scatter((x * W[ids][:, None])[:, i[0]].sin(), i[1], 1, len(x))

    with gdsl.device("python"):
        calls = ([*problem(n, 3 * n), torch.randint(6, (4,))] for n in (7, 12))
        against_eager.check(function, *calls)
    assert gdsl.torch.report().endswith(": accelerated (2 calls)")


def test_a_table_with_a_bad_id_raises_as_in_pytorch():
    function, (x, ids, *_) = gdsl.torch.compile(lambda x, i: x[i].sin().sum(1)), table_problem(7)
    torch.testing.assert_close(function(x, ids), x[ids].sin().sum(1))
    ids[2, 1] = 7
    with pytest.raises(IndexError):
        function(x, ids)


class Cubed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x**3

    @staticmethod
    def backward(context, grad):
        return grad * 7  # on purpose not the derivative


def through_a_view(x, i, W):
    h = x @ W
    left, before = h[:, :3], summed(h[i[0]], i[1], x)
    left += 1
    return before, summed(h[i[0]], i[1], x)


def changes_an_argument(x, i, W):
    before = summed(x[i[0]], i[1], x)
    i[0] = i[1] // 2
    return before, summed(x[i[0]].sin(), i[1].clone(), x)


def breaks(x, i, W):
    h = summed(x[i[0]] @ W, i[1], x)
    return summed(h[i[0]], i[1], x) if h.sum() > 0 else summed(-h[i[1]], i[0], x)


def between(function):
    return lambda x, i, W: summed(function(summed(x[i[0]] @ W, i[1], x))[i[0]], i[1], x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (between(lambda h: h.sort(0).values), "gdsl has no `sort`"),
        (between(lambda h: h.cumsum(0)), "across the rows"),
        (between(lambda h: h * h.max(1, keepdim=True)[1]), "it gives positions"),
        (between(lambda h: torch.cat([h, h])), "across the rows"),
        (between(Cubed.apply), "a function of its own"),
        (
            between(lambda h: torch.utils.checkpoint.checkpoint(torch.sin, h, use_reentrant=False)),
            "its own",
        ),
        (between(lambda h: (h @ h.T).softmax(1) @ h), "two axes"),
        (between(lambda h: h.half().double()), "float16"),
        (through_a_view, "changed in place"),
        (breaks, "Dynamo breaks the graph"),
    ],
)
def test_the_rest_runs_in_pytorch_between_programs(function, reason):
    report = check(function)
    assert "accelerated" in report and reason in report


def test_an_argument_that_is_changed_in_place_is_read_before_and_after():
    def function(x, i, W):
        return changes_an_argument(x.detach(), i, W)

    assert "accelerated" in check(function)
