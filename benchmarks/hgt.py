"""A training step of a two-layer HGT beside PyG's, on a typed graph of a million edges."""

import argparse
import functools
import sys
from typing import Any

import numpy as np
import torch
import torch_geometric.nn

import gdsl
from gdsl import nn
from gdsl.bench.harness import keep_freed_memory, median_seconds, table

COUNTS = {"paper": 40_000, "author": 55_000, "topic": 5_000}
EDGES = {
    ("author", "wrote", "paper"): 200_000,
    ("paper", "on", "topic"): 200_000,
    ("paper", "cites", "paper"): 100_000,
}  # and the reverse of each
CLASSES, TARGET = 16, 3


def problem(scale: float, width: int) -> tuple[Any, Any, np.ndarray]:
    rng, graphs = np.random.default_rng(0), {}
    counts = {name: max(int(count * scale), 2) for name, count in COUNTS.items()}
    for (source, name, target), edges in EDGES.items():
        sizes = counts[source], counts[target]
        ends = ((n * rng.random(int(edges * scale)) ** 2).astype(int) for n in sizes)  # skewed
        graphs[source, name, target] = graph = gdsl.Graph(*ends, sizes)
        graphs[target, f"rev_{name}", source] = graph.reversed()
    x = {name: rng.standard_normal((count, width), np.float32) for name, count in counts.items()}
    return graphs, x, rng.integers(0, CLASSES, counts["paper"])


@gdsl.jit
def our_step(layers: Any, head: Any, optimizer: Any, graphs: Any, x: Any, y: Any) -> Any:
    for layer in layers:
        x = layer(graphs, x)
    optimizer.minimize(loss := nn.cross_entropy(head(x["paper"]), y))
    return loss


def their_step(layers: Any, head: Any, optimizer: Any, edges: Any, x: Any, y: Any) -> float:
    optimizer.zero_grad()
    for layer in layers:
        x = layer(x, edges)
    loss = torch.nn.functional.cross_entropy(head(x["paper"]), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def copy_weights(theirs: torch.nn.Module, ours: nn.Module) -> None:
    arrays = {
        name.replace("lins.", "").replace("_rel.weight", "_rel"): x.numpy()
        for name, x in theirs.state_dict().items()
    }
    ours.load_state_dict({k: x.T if k.endswith("weight") else x for k, x in arrays.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="of the graph")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--compile", action="store_true", help="also PyG under torch.compile")
    options = parser.parse_args()
    keep_freed_memory()
    graphs, x, y = problem(options.scale, options.width)
    sizes = options.width, options.width, (list(x), list(graphs)), options.heads
    ours = [*(nn.HGTConv(*sizes) for _ in range(options.layers)), nn.Linear(sizes[0], CLASSES)]
    tensors = (
        {r: torch.tensor(np.stack([graph.src, graph.dst])) for r, graph in graphs.items()},
        {name: torch.tensor(rows) for name, rows in x.items()},
        torch.tensor(y),
    )
    steps = {}
    for name in ("PyG", "PyG compiled")[: 1 + options.compile]:
        torch.manual_seed(0)
        convs: Any = [torch_geometric.nn.HGTConv(*sizes) for _ in range(options.layers)]
        theirs = torch.nn.ModuleList([*convs, torch.nn.Linear(options.width, CLASSES)])
        for pair in zip(theirs, ours):
            copy_weights(*pair)
        convs = convs if name == "PyG" else list(map(torch.compile, convs))
        adam = torch.optim.Adam(theirs.parameters(), fused=True)
        steps[name] = functools.partial(their_step, convs, theirs[-1], adam, *tensors)
    optimizer = nn.Adam([p for module in ours for p in module.parameters()])
    steps["gdsl"] = functools.partial(our_step, ours[:-1], ours[-1], optimizer, graphs, x, y)
    losses = {name: [float(step()) for _ in range(2)] for name, step in steps.items()}
    seconds = median_seconds(steps, 3)
    lines = ([name, 1e3 * seconds[name], f"{losses[name][1]:.5f}"] for name in steps)
    print(table(["system", "ms a step", "second loss"], lines))
    if not all(np.allclose(found, losses["gdsl"], rtol=1e-3) for found in losses.values()):
        sys.exit("The systems' losses differ, so their times cannot be compared.")
    ratio = min(time for name, time in seconds.items() if name != "gdsl") / seconds["gdsl"]
    print(f"\ngdsl is {ratio:.2f}× PyG's fastest. The target is {TARGET}×.")


if __name__ == "__main__":
    main()
