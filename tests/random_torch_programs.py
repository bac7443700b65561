"""Seeded random programs of gathers and scatters, compiled and compared with eager PyTorch.

    python tests/random_torch_programs.py 2000 [--first 0] [--device cpu]

On the "python" device NumPy evaluates the optimised programs, so no kernel is compiled.
"""

import argparse
import random
import warnings

import against_eager
import torch
import torch.nn.functional as F
from torch_geometric.utils import degree, scatter, softmax

import gdsl.torch

HEADER = "def program(x, y, e, edges, batch, kind, W, b, table):"
START = ["src, dst = edges", "V, E, G = len(x), edges.shape[1], int(batch.max()) + 1"]
# For each index: the space of its rows, and the space that it names.
INDICES = {"src": "EV", "dst": "EV", "batch": "VG"}
WIDTH = 4

GATHERS = [
    "{a}[{i}]",
    "{a}[{i} - {n}]",
    "{a}.index_select(0, {i})",
    "{a}.t().index_select(1, {i}).t()",
    "{a}.gather(0, {i}[:, None].expand(-1, 4))",
    "F.embedding({i}, {a})",
    "torch.stack([{a}, {a} * 2])[:, {i}].sum(0)",
    "{a}.view(-1, 2, 2)[{i}].flatten(1)",
]
SCATTERS = [
    "{a}.new_zeros({n}, 4).index_add_(0, {i}, {a})",
    "{c}.index_add(0, {i}, {a}, alpha=0.5)",
    "{c}.scatter_add(0, {i}.unsqueeze(1).repeat(1, 4), {a})",
    "{c}.index_put(({i},), {a}, accumulate=True)",
    "{c}.scatter_reduce(0, {i}.view(-1, 1).expand_as({a}), {a}, {how!r}, include_self={flag})",
    "{c}.scatter_reduce(0, {i}.view(-1, 1).expand_as({a}), {a}, {how!r}, include_self={flag})",
    "scatter({a}, {i}, 0, {n}, {pyg!r})",
    "scatter({a}, {i}, 0, {n}, {pyg!r})",
    "scatter(torch.stack([{a}, -{a}]), {i}, 1, {n}, {pyg!r})[1]",
    "scatter({a} * softmax({b}, {i}, num_nodes={n}), {i}, 0, {n})",
    "scatter({a} * softmax({b}.sum(1), {i})[:, None], {i}, 0, {n})",
    "scatter({a}[keep := {i} % 3 > 0], {i}[keep], 0, {n})",
    "scatter({a}, {i}, 0, {n}) / degree({i}, {n}, x.dtype).clamp(min=1)[:, None]",
]
ROWS = [
    "{a} + {b}",
    "{a} - 0.5 * {b}",
    "{a} * {b}.tanh()",
    "{a} / (1 + {b}.square())",
    "{a} * {b}[:, 1:2].sigmoid()",
    "torch.maximum({a}, {b})",
    "torch.where({a} > 0.3, {a}, {b})",
    "{a}.masked_fill({b} < 0.1, 2.0)",
    "{a}.relu()",
    "{a}.abs()",
    "{a}.clamp(-1, 1)",
    "F.relu6({a})",
    "F.leaky_relu({a}, 0.2)",
    "F.elu({a})",
    "F.gelu({a})",
    "F.silu({a})",
    "F.softplus({a})",
    "F.logsigmoid({a})",
    "{a} @ W",
    "F.linear({a}, W, b)",
    "torch.cat([{a}, {b}], -1) @ torch.cat([W, W.t()])",
    "torch.einsum('nhi,hij->nhj', {a}.reshape(-1, 2, 2), W[:2].view(2, 2, 2)).reshape(-1, 4)",
    "({a}.reshape(-1, 2, 2) @ {b}.reshape(-1, 2, 2).mT).flatten(1).tanh()",
    "{a}.softmax(-1)",
    "{a}.log_softmax(1)",
    "F.layer_norm({a}, (4,), b, eps=0.1)",
    "{a} / (1 + {a}.norm(dim=1, keepdim=True))",
    "{a} - {b}.amax(1, keepdim=True)",
    "{a} - {b}.sum(0) / 8",
    "{a} * {b}.var(1, keepdim=True).cos()",
    "torch.cat({a}.chunk(2, 1)[::-1], 1)",
    "{a}.flip(1).roll(1, 1)",
    "{a}.detach() * {b}.sin()",
    "{a}.cumsum(0)",
    "{a}.cumsum(1)",
]
# Each is given a new tensor `{t}`.
CHANGES = [
    "{t} += {b}",
    "{t}.mul_(0.5).tanh_()",
    "{t}[:, 0] = {b}[:, 1]",
    "{t}[:, 2:] += {b}[:, :2]",
    "{t}[{b} > 0.2] = 0",
    "{t}.view(-1, 2, 2).add_(1)",
]


def source_of(seed):
    pick = random.Random(seed)
    known = {"V": ["x", "y"], "E": ["e", "table[kind]"], "G": []}
    lines = list(START)

    def recent(space):
        return pick.choice(known[space][-3:])

    def add(space, form, **parts):
        how, pyg = pick.choice(["sum", "mean", "amax", "amin"]), pick.choice(["sum", "mean", "max"])
        text = form.format(how=how, pyg=pyg, flag=pick.random() < 0.5, **parts)
        lines.append(f"t{len(lines)} = {text}")
        known[space].append(f"t{len(lines) - 1}")

    for _ in range(pick.randint(4, 12)):
        index = pick.choice(["src", "src", "dst", "dst", "dst", "batch"])
        (fine, coarse), chance = INDICES[index], pick.random()
        space = pick.choice([space for space, names in known.items() if names])
        if chance < 0.25 and known[coarse]:
            add(fine, pick.choice(GATHERS), a=recent(coarse), i=index, n=coarse)
        elif chance < 0.55:
            own = recent(coarse) if known[coarse] else "x.new_ones(G, 4)"
            add(
                coarse,
                pick.choice(SCATTERS),
                a=recent(fine),
                b=recent(fine),
                c=own,
                i=index,
                n=coarse,
            )
        elif chance < 0.93:
            add(space, pick.choice(ROWS), a=recent(space), b=recent(space))
        else:
            other = recent(space)
            add(space, "({a} * 2).contiguous()", a=recent(space))
            target = known[space][-1]
            add(space, "{a} + 1", a=target)
            lines.append(pick.choice(CHANGES).format(t=target, b=other))
    results = [" + ".join(names[-3:]) for names in known.values() if names]
    return "\n    ".join([HEADER, *lines, f"return {', '.join(results)}"])


def arguments(vertices, edges, ties):
    """With isolated vertices and duplicates. With `ties`, the features are a few whole numbers."""

    def leaf(*shape, whole=ties):
        x = torch.randn(shape, dtype=torch.float64)
        return (x.round() if whole else x).requires_grad_()

    ids = torch.randint(vertices - 1, (2, edges))
    batch = torch.randint(3, (vertices,)).sort().values
    rows = leaf(vertices, WIDTH), leaf(vertices, WIDTH), leaf(edges, WIDTH)
    weights = leaf(WIDTH, WIDTH, whole=False), leaf(WIDTH, whole=False), leaf(3, WIDTH)
    return [*rows, ids, batch, torch.randint(3, (edges,)), *weights]


def check(seed, compile=gdsl.torch.compile):
    scope = {"torch": torch, "F": F, "scatter": scatter, "softmax": softmax, "degree": degree}
    exec(source_of(seed), scope)
    torch.manual_seed(seed)
    # A softmax sums to 1 only up to rounding, which would then decide a tie, in PyTorch too.
    ties = seed % 2 and "* softmax(" not in source_of(seed)
    calls = [arguments(7, 19, ties), arguments(11, 14, False)]
    calls += [arguments(5, 0, False)] if seed % 10 == 0 else []
    try:
        against_eager.check(scope["program"], *calls, compile=compile, tolerance=1e-7)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{source_of(seed)}")
        raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--device", default="python")
    options, failures, fused = parser.parse_args(), 0, 0
    warnings.filterwarnings("error", "A graph is left to PyTorch")
    for seed in range(options.first, options.first + options.count):
        torch.compiler.reset()
        gdsl.torch.reporting.log.clear()
        try:
            with gdsl.device(options.device):
                check(seed)
        except Exception as error:
            failures += 1
            print(repr(error)[:300], *error.__notes__, sep="\n", flush=True)
        fused += "accelerated" in gdsl.torch.report()
    print(f"{failures} of {options.count} programs disagree, and {fused} had fused parts")
    return failures


if __name__ == "__main__":
    raise SystemExit(main() > 0)
