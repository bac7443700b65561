"""Steps on mini-batches, beside their targets.

    python benchmarks/minibatches.py [--cases sampled sparse undirected] [--graphs medium large]

`sampled` is a step of three layers of 128 on 1,024 seeds with fan-outs 15, 10 and 5, sampling
included, in gdsl and in DGL, which must be importable. DGL samples anew for each layer, and lists
fan-outs from the input layer, so it is given 5, 10 and 15. It runs with and without a worker that
samples ahead, and its better time counts. Each system runs in a process of its own, with glibc told
to keep freed memory, which helps PyTorch. `graph_epoch.py` times batches of small graphs.
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench import harness, problems
from gdsl.training.task import NodeTask, Options

FANOUTS, SEEDS, HIDDEN, HEADS = [15, 10, 5], 1024, 128, 4
TARGETS = {"medium": 2.0, "large": 1.3}
WARM_UP = 3

Line = tuple[str, float, float, float, str]


def mean_ms(losses: Iterator[float], steps: int) -> float:
    """Work that is done ahead makes single steps uneven, so they are timed together."""
    list(itertools.islice(losses, WARM_UP))
    seconds, taken = harness.timed(list, itertools.islice(losses, steps))
    assert np.isfinite(taken).all()
    return 1e3 * seconds / steps


def layer_shapes(problem: problems.Problem, model: str) -> Iterator[tuple[int, int, int]]:
    """Each layer's inputs, outputs for a head, and heads."""
    heads = HEADS if model == "gat" else 1
    yield problem["x"].shape[1], HIDDEN // heads, heads
    yield HIDDEN, HIDDEN // heads, heads
    yield HIDDEN, int(problem["y"].max()) + 1, 1


def gdsl_losses(problem: problems.Problem, model: str) -> Iterator[float]:
    layers: list[Any] = []
    for inputs, outputs, heads in layer_shapes(problem, model):
        gat = nn.GATConv(inputs, outputs, heads=heads, add_self_loops=False)
        layers += [gat if model == "gat" else nn.SAGEConv(inputs, outputs), nn.ReLU()]
    network = nn.Sequential(*layers[:-1])
    graph = gdsl.Graph(problem["src"], problem["dst"], len(problem["y"]))
    data = gdsl.Dataset(graph, problem["x"], problem["y"], train=problem["train"])
    task = NodeTask(network, data, Options(SEEDS, FANOUTS))
    optimizer = nn.Adam(network.train().parameters(), 0.003)
    for epoch in itertools.count():
        for batch in task.prefetched(task.batches(epoch)):
            yield task.step(network, optimizer, batch)


def dgl_losses(problem: problems.Problem, model: str, workers: int) -> Iterator[float]:
    import dgl
    import torch

    x, y, train = (torch.from_numpy(problem[name]) for name in ("x", "y", "train"))
    ends = tuple(torch.from_numpy(problem[end]).long() for end in ("src", "dst"))
    graph = dgl.graph(ends, num_nodes=len(y)).formats("csc")
    layers = torch.nn.ModuleList(
        dgl.nn.GATConv(inputs, outputs, heads, allow_zero_in_degree=True)
        if model == "gat"
        else dgl.nn.SAGEConv(inputs, outputs, "mean")
        for inputs, outputs, heads in layer_shapes(problem, model)
    )
    optimizer = torch.optim.Adam(layers.parameters(), 0.003, fused=True)
    sampler = dgl.dataloading.NeighborSampler(FANOUTS[::-1])
    loader = dgl.dataloading.DataLoader(
        graph, train, sampler, batch_size=SEEDS, shuffle=True, num_workers=workers
    )
    while True:
        for inputs, seeds, blocks in loader:
            h = x.index_select(0, inputs)
            for depth, (layer, block) in enumerate(zip(layers, blocks)):
                h = layer(block, h.relu_() if depth else h).flatten(1)
            loss = torch.nn.functional.cross_entropy(h, y[seeds])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()


def sampled(options: argparse.Namespace) -> Iterator[Line]:
    settings = {"DGLBACKEND": "pytorch", "GDSL_DEVICE": "cpu"}
    for name in options.graphs:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "graph.npz"
            np.savez(path, **problems.arrays_of(name, options.scale))
            for model in options.models:
                command = [__file__, f"--steps={options.steps}", "--worker", model, path]
                ours, *theirs = (
                    harness.result_of([*command, system], settings=settings)
                    for system in ("gdsl", "dgl", "dgl-worker")
                )
                work = f"{model}, {name}: gdsl, DGL"
                yield work, ours, min(theirs), min(theirs) / ours, f"at least {TARGETS[name]}"


def sparse(options: argparse.Namespace) -> Iterator[Line]:
    """1,024 pairs of rows of 64, new in each step."""

    @gdsl.jit
    def step(table: Any, optimizer: Any, first: Any, second: Any) -> Any:
        loss = nn.softplus(-(table(first) * table(second)).sum(-1)).mean()
        optimizer.minimize(loss)
        return loss

    def prepared(rows: int) -> Callable[[], Any]:
        table, rng = nn.Embedding(rows, 64, sparse=True), np.random.default_rng(0)
        optimizer = nn.SparseAdam(table.parameters())
        # As after the first epochs: the system has given every row of the moments its memory.
        optimizer.load_state_dict(optimizer.state_dict())
        return lambda: step(table, optimizer, *rng.integers(rows, size=(2, 1024)))

    sizes = 10_000, max(round(10**6 * options.scale), 20_000)
    yield growth("sparse embedding", {rows: prepared(rows) for rows in sizes}, 2)


def undirected(options: argparse.Namespace) -> Iterator[Line]:
    """With the graph's construction, since a graph remembers the result."""

    def prepared(edges: int) -> Callable[[], Any]:
        src, dst = np.random.default_rng(0).integers(edges // 10, size=(2, edges), dtype=np.int32)
        return lambda: gdsl.Graph(src, dst).undirected()

    edges = max(round(500_000 * options.scale), 100)
    yield growth("undirected()", {count: prepared(count) for count in (edges, 10 * edges)}, 13)


def growth(work: str, forms: dict[int, Callable[[], Any]], target: int) -> Line:
    for call in forms.values():
        call()
    small, large = (1e3 * x for x in harness.median_seconds(forms).values())
    sizes = ", ".join(f"{size:,}" for size in forms)
    return f"{work}: {sizes}", small, large, large / small, f"at most {target}"


def main() -> None:
    cases = {case.__name__: case for case in (sampled, sparse, undirected)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--graphs", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--models", nargs="+", choices=("sage", "gat"), default=["sage", "gat"])
    parser.add_argument("--steps", type=int, default=10, help="sampled steps that are timed")
    parser.add_argument("--scale", type=float, default=1.0, help="shrinks every size")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        model, path, system = options.worker
        given = dict(np.load(path)), model
        workers = int(system == "dgl-worker")
        losses = gdsl_losses(*given) if system == "gdsl" else dgl_losses(*given, workers)
        harness.send(mean_ms(losses, options.steps))
        return
    with gdsl.device("cpu"):
        lines = [line for name in options.cases for line in cases[name](options)]
    print(harness.table(["work", "first, ms", "second, ms", "ratio", "target"], lines))


if __name__ == "__main__":
    main()
