"""One system's training epochs, for `patched.py`. Prints what it measured as JSON.

Each model has two layers, hidden width 64 and dropout between them. GIN's layers hold two linear
maps each; GAT has 8 heads of 8, one output head, and dropout on attention. A step is forward, loss,
backward and an Adam update. A small batch is 32 graphs of 10 to 40 vertices, and is never reused.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
import warnings

import numpy as np
import torch
from torch.nn import Linear, ReLU, Sequential, functional
from torch_geometric import nn
from torch_geometric.utils import to_torch_csr_tensor

import gdsl

HIDDEN, HEADS, GRAPHS, SMALL_FEATURES, SMALL_CLASSES = 64, 8, 32, 16, 4


def layer(model: str, inputs: int, outputs: int, heads: int) -> torch.nn.Module:
    if model == "gin":
        return nn.GINConv(Sequential(Linear(inputs, HIDDEN), ReLU(), Linear(HIDDEN, outputs)))
    if model == "gat":
        return nn.GATConv(inputs, outputs // heads, heads, dropout=0.6)
    if model == "sage":
        return nn.SAGEConv(inputs, outputs)
    return nn.GCNConv(inputs, outputs, cached=model == "gcn-cached")


class Net(torch.nn.Module):
    def __init__(self, model: str, inputs: int, classes: int):
        super().__init__()
        self.first, self.second = (
            layer(model, inputs, HIDDEN, HEADS),
            layer(model, HIDDEN, classes, 1),
        )

    def forward(self, x, edges):
        hidden = functional.dropout(self.first(x, edges).relu(), 0.5, self.training)
        return self.second(hidden, edges)


def small_batch(rng: np.random.Generator) -> tuple[torch.Tensor, ...]:
    sizes = rng.integers(10, 41, GRAPHS)
    first, size = (np.repeat(x, 2 * sizes) for x in (sizes.cumsum() - sizes, sizes))
    src = rng.integers(size)
    ends = first + np.stack([src, (src + rng.integers(1, size)) % size])
    count = int(sizes.sum())
    x = rng.standard_normal((count, SMALL_FEATURES), dtype=np.float32)
    arrays = x, np.hstack([ends, ends[::-1]]), np.arange(count), np.arange(count) % SMALL_CLASSES
    return tuple(map(torch.from_numpy, arrays))


def epochs_of(problem, form: str):
    """For each epoch, its batches: features, edges, the rows trained on, and their labels."""
    rng = np.random.default_rng(0)
    while "steps" in problem:
        yield [small_batch(rng) for _ in range(int(problem["steps"]))]
    x, y, train = (torch.from_numpy(problem[name]) for name in ("x", "y", "train"))
    edges = torch.from_numpy(np.stack([problem["src"], problem["dst"]])).long()
    if form == "csr":
        edges = to_torch_csr_tensor(edges.flip(0), size=len(x))
    while True:
        yield [(x, edges, train, y[train].long())]


def measure(problem, case: str, epochs: int) -> dict:
    model, form = case.split(":")
    source = epochs_of(problem, form)
    x, edges, train, labels = next(source)[0]
    torch.manual_seed(0)
    net = Net(model, x.shape[1], int(labels.max()) + 1)
    logits = net.eval()(x, edges)
    functional.cross_entropy(logits[train], labels).backward()
    norms = [logits.double().norm().item(), *(p.grad.norm().item() for p in net.parameters())]
    optimizer, seconds = torch.optim.Adam(net.train().parameters(), 0.01), []
    for _ in range(1 + epochs):
        batches, started = next(source), time.perf_counter()
        while batches:  # each is freed after its step
            x, edges, train, labels = batches.pop()
            optimizer.zero_grad()
            functional.cross_entropy(net(x, edges)[train], labels).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - started)
    return {"epoch_ms": 1e3 * statistics.median(seconds[1:]), "norms": norms}


def main(path: str, system: str, epochs: str, threads: str, *cases: str) -> None:
    warnings.filterwarnings("ignore", ".*[Ss]parse")
    torch.set_num_threads(int(threads))
    problem, found = dict(np.load(path)), {}
    for case in cases:
        print(f"{system}, {case}", file=sys.stderr, flush=True)
        if system == "pyg":
            found[case] = measure(problem, case, int(epochs))
        else:
            found[case] = gdsl.torch.patched(measure)(problem, case, int(epochs))
            found[case]["accelerated"] = "left to PyG" not in gdsl.torch.report()
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
