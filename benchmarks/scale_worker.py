"""One process of `streaming.py` or `ring.py`: trains on a converted folder, and prints JSON.

python benchmarks/scale_worker.py FOLDER MODEL EPOCHS [--limit BYTES] [--ring]
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench.harness import peak_bytes, result_of, send, timed
from gdsl.graph.generators import skewed_graph
from gdsl.io import converted
from gdsl.io.dataset import Dataset
from gdsl.runtime.ranks import current_ranks
from gdsl.training.classifiers import GAT, TwoLayers

FEATURES, CLASSES = 128, 40
MODELS = {
    "gcn": lambda: TwoLayers(nn.GCNConv, FEATURES, CLASSES),
    "gat": lambda: GAT(FEATURES, CLASSES),
}


def parsed(parser: argparse.ArgumentParser, vertices: int, edges: int) -> tuple[Any, int, int]:
    """The options, with those that both benchmarks have, and the sizes at their scale."""
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    options = parser.parse_args()
    return options, round(vertices * options.scale), round(edges * options.scale)


def write_problem(folder: Path, vertices: int, edges: int) -> Path:
    graph, rng = skewed_graph(vertices, edges), np.random.default_rng(0)
    x = rng.standard_normal((vertices, FEATURES), dtype=np.float32)
    train = np.sort(rng.permutation(vertices)[: vertices // 2])
    converted.write(Dataset(graph, x, rng.permutation(vertices) % CLASSES, train=train), folder)
    return folder


def measured(*arguments: Any, **options: Any) -> dict[str, Any]:
    return result_of([__file__, *arguments], keep_freed_memory=False, **options)


@gdsl.jit
def step(model: Any, optimizer: Any, graph: Any, x: Any, train: Any, labels: Any) -> Any:
    loss = nn.cross_entropy(model(graph, x)[train], labels)
    optimizer.minimize(loss)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("epochs", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--ring", action="store_true")
    options = parser.parse_args()
    data = gdsl.load_dataset(options.folder)
    gdsl.seed(0)
    model = MODELS[options.model]()
    arrays = data.x, data.train.astype(np.int32), data.y[data.train].astype(np.int32)
    args = model, nn.Adam(model.parameters(), lr=0.01), data.graph, *map(gdsl.constant, arrays)
    shared = gdsl.distributed.ring() if options.ring else contextlib.nullcontext()
    with shared as ring, gdsl.device("cpu", memory_limit=options.limit):
        losses, seconds, counts = [], [], []
        for _ in range(options.epochs):
            taken, loss = timed(step, *args)
            losses.append(float(loss))
            seconds.append(taken)
            counts.append((ring.bytes_sent, ring.bytes_summed) if ring else (0, 0))
        resident, explanation = peak_bytes(), gdsl.explain(step, *args)
        plan, (sent, summed) = explanation.streaming, np.subtract(*counts[:-3:-1]).tolist()
        own = {
            "seconds": statistics.median(seconds[1:]),
            "resident": resident,
            "planned": explanation.peak_bytes,
            "moved": plan.bytes_moved if plan else 0,
            "sent": sent,
            "summed": summed,
        }
        everyone = current_ranks.get().gathered(own)
    if not ring or ring.rank == 0:
        most = {name: max(theirs[name] for theirs in everyone) for name in own}
        send(most | {"losses": losses, "grid": plan and plan.grids[0].shape})


if __name__ == "__main__":
    main()
