"""Print the kernels of a fixed set of training steps, so that a diff shows what a change did.

    python benchmarks/print_kernels.py > before.txt

Comments are left out, since they quote line numbers. It times nothing, and needs no GPU.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench import models

VERTICES, EDGES, WIDTH, CLASSES = 50, 200, 24, 5


def networks() -> Iterator[tuple[str, Any, Any]]:
    """Each is a name and two layers."""
    for name in (*models.SUMMING, *models.ATTENDING):
        yield name, *models.layers(nn, nn, name, WIDTH, CLASSES)
    last = nn.SAGEConv(WIDTH, CLASSES, aggr="max")
    message = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))
    yield "edge-conv", nn.EdgeConv(message), last
    yield "transformer", nn.TransformerConv(WIDTH, WIDTH // 4, heads=4), last


def training_step(first: Any, second: Any) -> Any:
    optimizer = nn.Adam([*first.parameters(), *second.parameters()])

    def step(graph: Any, x: Any, labels: Any, train: Any) -> Any:
        loss = nn.cross_entropy(second(graph, nn.relu(first(graph, x)))[train], labels)
        optimizer.minimize(loss)
        return loss

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"], choices=["cpu", "cuda"])
    options, random = parser.parse_args(), np.random.default_rng(0)
    graph = gdsl.Graph(*random.integers(0, VERTICES, (2, EDGES)), VERTICES)
    x, train = random.random((VERTICES, WIDTH), np.float32), np.arange(10)
    for name, first, second in networks():
        step = training_step(first, second)
        for device in options.devices:
            explained = gdsl.explain(step, graph, x, train % CLASSES, train, device=device)
            for kernel in explained.kernels:
                print(f"== {name} on {device}: {kernel.kind} kernel {kernel.name}")
                print(re.sub(r"\s*#.*", "", kernel.source))


if __name__ == "__main__":
    main()
