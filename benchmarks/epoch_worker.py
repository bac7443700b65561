"""One system's training epochs, for `epoch.py`. Prints what it measured as JSON.

Both models have two layers, hidden width 64 and dropout 0.5 between them; GAT has 8 heads of 8, one
output head, and dropout 0.6 on attention. An epoch is forward, loss, backward and an Adam step.
"""

from __future__ import annotations

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

HIDDEN, HEADS, DROPOUT, ATTENTION_DROPOUT, LR, DECAY = 64, 8, 0.5, 0.6, 0.01, 5e-4

Problem = Mapping[str, np.ndarray]
Step = Callable[[], float]


def gdsl_step(problem: Problem, kind: str) -> Step:
    import gdsl
    from gdsl import nn

    x, y, train = problem["x"], problem["y"], problem["train"]
    graph = gdsl.Graph(problem["src"], problem["dst"], len(x))
    features, classes = x.shape[1], int(y.max()) + 1

    class Net(nn.Module):
        def __init__(self):
            if kind == "gcn":
                self.first, self.second = nn.GCNConv(features, HIDDEN), nn.GCNConv(HIDDEN, classes)
            else:
                self.first = nn.GATConv(features, HIDDEN // HEADS, HEADS, dropout=ATTENTION_DROPOUT)
                self.second = nn.GATConv(HIDDEN, classes, dropout=ATTENTION_DROPOUT)
            self.activation = nn.relu if kind == "gcn" else nn.elu

        def forward(self, graph, x):
            hidden = self.activation(self.first(graph, x))
            return self.second(graph, nn.dropout(hidden, DROPOUT, self.training))

    gdsl.seed(0)
    model = Net()
    optimizer = nn.Adam(model.parameters(), lr=LR, weight_decay=DECAY)

    @gdsl.jit
    def compiled(graph, x, labels, train):
        loss = nn.cross_entropy(model(graph, x)[train], labels)
        optimizer.minimize(loss)
        return loss

    labels = y[train]

    def step() -> float:
        with gdsl.device("cpu"):
            return float(compiled(graph, x, labels, train))

    return step


def pyg_step(problem: Problem, kind: str, form: str, threads: int) -> Step:
    import torch
    from torch.nn import functional
    from torch_geometric.nn import GATConv, GCNConv
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import add_self_loops, sort_edge_index, to_torch_csr_tensor

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    x, y, train = (torch.from_numpy(problem[name]) for name in ("x", "y", "train"))
    (count, features), classes = x.shape, int(y.max()) + 1

    # Self-loops, normalisation and the order of the edges are all settled once, before timing.
    edges = torch.from_numpy(np.stack([problem["src"], problem["dst"]]))
    edges = sort_edge_index(add_self_loops(edges, num_nodes=count)[0], sort_by_row=False)
    weights = gcn_norm(edges, None, count, add_self_loops=False)[1] if kind == "gcn" else None
    if form == "pyg-csr":
        structure = (to_torch_csr_tensor(edges.flip(0), weights, count, is_coalesced=True),)
    else:
        structure = (edges, weights)
    del edges, weights

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            if kind == "gcn":
                self.first = GCNConv(features, HIDDEN, normalize=False)
                self.second = GCNConv(HIDDEN, classes, normalize=False)
            else:
                options = {"dropout": ATTENTION_DROPOUT, "add_self_loops": False}
                self.first = GATConv(features, HIDDEN // HEADS, HEADS, **options)
                self.second = GATConv(HIDDEN, classes, **options)
            self.activation = functional.relu if kind == "gcn" else functional.elu

        def forward(self, x, *structure):
            hidden = self.activation(self.first(x, *structure))
            return self.second(functional.dropout(hidden, DROPOUT, self.training), *structure)

    model, labels = Net(), y[train]
    optimizer = torch.optim.Adam(model.parameters(), lr=LR, weight_decay=DECAY)
    forward = torch.compile(model) if form == "pyg-compile" else model

    def step() -> float:
        optimizer.zero_grad()
        loss = functional.cross_entropy(forward(x, *structure)[train], labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def peak_bytes() -> int:
    """The most resident memory of this process, libraries included."""
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, `ru_maxrss` starts from the parent's peak
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(path: str, kind: str, system: str, epochs: str, threads: str) -> None:
    with np.load(path) as problem:
        ours = system == "gdsl"
        step = gdsl_step(problem, kind) if ours else pyg_step(problem, kind, system, int(threads))
    seconds, losses = [], []
    for _ in range(1 + int(epochs)):
        started = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - started)
    if not np.isfinite(losses).all():
        sys.exit(f"the losses were {losses}")
    measured = {
        "epoch_ms": 1e3 * statistics.median(seconds[1:]),
        "first_epoch_s": seconds[0],
        "seconds": seconds,
        "losses": losses,
        "peak_bytes": peak_bytes(),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    main(*sys.argv[1:])
