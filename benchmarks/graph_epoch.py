"""An epoch of GIN on PROTEINS in shuffled batches, in gdsl and in PyG with its DataLoader.

    python benchmarks/graph_epoch.py [--graphs 1113] [--epochs 10] [--threads 1 2]

Needs `tu/PROTEINS.zip` under GDSL_DATA. The model is that of `gdsl train --task graph`. An epoch
includes shuffling and making every batch. Each system and thread count runs in a process of its
own, with glibc told to keep freed memory, which helps PyTorch. All must give the same first losses
from the same weights and batches, with dropout off.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from task_accuracy import tu_graphs

import gdsl
from gdsl.bench.harness import median_seconds, result_of, send, table
from gdsl.io.dataset import Dataset
from gdsl.training.loop import Trainer
from gdsl.training.recipes import recipe_for, trainer_for

SYSTEMS = ("gdsl", "pyg", "pyg-compile")
TARGET, CHECKED_STEPS = 5.0, 2

# The first losses without dropout, and a function that runs the epoch of a given number.
System = tuple[list[float], Callable[[int], Any]]


def gdsl_system(trainer: Trainer) -> System:
    model, task = trainer.model.train(), trainer.task

    def steps(batches: Iterable[Any]) -> list[float]:
        return [task.step(model, trainer.optimizer, batch) for batch in batches]

    p, model.dropout.p = model.dropout.p, 0.0
    losses = steps(task.batches(0)[:CHECKED_STEPS])
    model.dropout.p = p
    return losses, lambda epoch: steps(task.batches(epoch))


def pyg_system(trainer: Trainer, data: Dataset, compiled: bool) -> System:
    import torch
    from torch_geometric.data import Batch, Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GINConv, global_add_pool

    def twin(module: Any) -> torch.nn.Module:
        if isinstance(module, gdsl.nn.BatchNorm):
            return torch.nn.BatchNorm1d(module.in_channels)
        if isinstance(module, gdsl.nn.ReLU):
            return torch.nn.ReLU(inplace=True)
        linear = torch.nn.Linear(*module.weight.shape, bias=module.bias is not None)
        linear.load_state_dict({k: torch.tensor(a.T) for k, a in module.state_dict().items()})
        return linear

    class GIN(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.layers = torch.nn.ModuleList(GINConv(torch.nn.Identity()) for _ in model.layers)
            for layer, original in zip(self.layers, model.layers):
                layer.nn = torch.nn.Sequential(*map(twin, original.nn))  # the constructor resets it
            self.heads, self.p = torch.nn.ModuleList(map(twin, model.heads)), 0.0

        def forward(self, x: Any, edge_index: Any, batch: Any, graphs: int) -> Any:
            logits = 0
            for depth, head in enumerate(self.heads):
                x = self.layers[depth - 1](x, edge_index) if depth else x
                scores = head(global_add_pool(x, batch, graphs))
                logits = logits + torch.nn.functional.dropout(scores, self.p)
            return logits

    def graph(g: int) -> Data:
        first, last = data.node_offsets[g : g + 2]
        edges = slice(*data.edge_offsets[g : g + 2])
        ends = np.stack([data.graph.src[edges], data.graph.dst[edges]]) - first
        x, y = torch.tensor(data.x[first:last]), torch.tensor([int(data.y[g])])
        return Data(x=x, edge_index=torch.tensor(ends), y=y)

    graphs, model = [graph(g) for g in data.train], GIN(trainer.model)
    optimizer = torch.optim.Adam(model.parameters(), lr=trainer.optimizer.lr, fused=True)

    def steps(forward: Any, batches: Iterable[Any]) -> list[float]:
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            logits = forward(batch.x, batch.edge_index, batch.batch, batch.num_graphs)
            loss = torch.nn.functional.cross_entropy(logits, batch.y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    first = trainer.task.batches(0)[:CHECKED_STEPS]
    losses = steps(model, (Batch.from_data_list([graph(g) for g in b.ids]) for b in first))
    model.p = trainer.model.dropout.p
    forward = torch.compile(model, dynamic=True) if compiled else model
    loader = DataLoader(graphs, trainer.task.batch_size, shuffle=True)
    return losses, lambda epoch: steps(forward, loader)


def measure(system: str, graphs: int, epochs: int) -> dict[str, Any]:
    data = tu_graphs("PROTEINS")
    chosen = np.sort(np.random.default_rng(0).permutation(data.num_graphs)[:graphs])
    data = dataclasses.replace(data, train=chosen, val=None, test=None)
    trainer = trainer_for(recipe_for("gin", task="graph"), data, seed=0, decay=0.0)
    with gdsl.device("cpu"):
        losses, run = (
            gdsl_system(trainer) if system == "gdsl" else pyg_system(trainer, data, system != "pyg")
        )
        run(1), run(2)
        numbers = itertools.count(3)
        seconds = median_seconds({system: lambda: run(next(numbers))}, 0, rounds=epochs)[system]
    return {"losses": losses, "epoch_ms": 1e3 * seconds}


def in_own_process(system: str, threads: int) -> dict[str, Any] | None:
    try:
        row = result_of([__file__, *sys.argv[1:], "--worker", system], threads=threads)
    except gdsl.Error as error:
        print(error, file=sys.stderr)
        return None
    return row | {"system": system, "threads": threads}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=1113, help="train on so many of them")
    parser.add_argument("--epochs", type=int, default=10, help="timed, after two that are not")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, os.cpu_count() or 1}))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS[:2])
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        send(measure(options.worker, options.graphs, options.epochs))
        return 0
    runs = [in_own_process(system, n) for system in options.systems for n in options.threads]
    rows = [row for row in runs if row]
    lines = [(x["system"], x["threads"], x["epoch_ms"], np.round(x["losses"], 4)) for x in rows]
    print(table(["system", "threads", "ms an epoch", "first losses"], lines))
    if not all(np.allclose(row["losses"], rows[0]["losses"], rtol=5e-3) for row in rows):
        sys.exit("The systems' losses differ, so their times cannot be compared.")
    ours = [row["epoch_ms"] for row in rows if row["system"] == "gdsl"]
    theirs = [row["epoch_ms"] for row in rows if row["system"] != "gdsl"]
    if ours and theirs:
        ratio = min(theirs) / min(ours)
        print(f"\nAt each one's fastest, gdsl is {ratio:.2f}× PyG. The target is {TARGET:g}×.")
    return int(len(rows) < len(runs))


if __name__ == "__main__":
    sys.exit(main())
