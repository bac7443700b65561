"""`gdsl.torch.compile` beside eager PyTorch and Inductor, and PyG's layers under the patch.

    python benchmarks/compiled.py [--parts steps start layers written] [--only signed mesh]

`steps` times a training step of each model in tests/torch_models.py and gives its peak memory.
`--only` may also name those of tests/more_torch_models.py.
`start` times the first step, with an empty cache and then a warm one. `layers` times forward and
backward of each layer in tests/pyg_layers.py on 60,000 edges. `written` times each layer that has
a version written in gdsl beside its capture. It exits with 1 if results differ.
"""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import math
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gdsl.bench import harness

sys.path.append(str(Path(__file__).parents[1] / "tests"))

WORKLOADS = "bond_gin gated_edges signed biased_attention typed mesh equivariant potential".split()
MORE = "painn", "nbfnet", "gps", "cgcnn", "allset"
IN_THE_LANGUAGE = "gated_edges", "mesh", "equivariant", "potential"
PEERS = "inductor", "language"
# Vertices, edges, inputs and outputs.
WRITTEN_SIZES = (2_000, 10_000, 32, 32), (6_000, 60_000, 32, 32), (60_000, 600_000, 128, 32)


def trainer(name: str, system: str, scale: float) -> Callable[[], float]:
    """A call that takes one step on the next batch."""
    if system == "language":
        from gdsl.bench.edge_networks import inputs, ours

        return ours.repeated("step", name, ours.model_of(name))(inputs.batches(name, scale))
    import more_torch_models
    import torch
    import torch_models

    import gdsl.torch

    torch.manual_seed(0)
    model, batches, loss_of = (torch_models.WORKLOADS | more_torch_models.WORKLOADS)[name](scale)
    optimizer, source = torch.optim.Adam(model.parameters()), itertools.cycle(batches)
    if system == "inductor":
        model = torch.compile(model, dynamic=len(batches) > 1)
    elif system == "gdsl":
        model = gdsl.torch.compile(model)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(model(*next(source)))
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def time_steps(name: str, scale: float, *systems: str) -> dict[str, Any]:
    import torch

    torch.set_flush_denormal(True)  # which helps PyTorch. Its threads inherit it when they start
    steps, losses = {}, {}
    for system in systems:
        try:
            step = trainer(name, system, scale)
            losses[system] = step()
            step()
            steps[system] = step
        except RuntimeError:
            if system != "inductor":  # which has no second derivatives
                raise
    agrees = math.isclose(losses["gdsl"], losses["eager"], rel_tol=1e-3)
    return {"agrees": agrees, **harness.median_seconds(steps)}


def first_step(name: str, scale: float, system: str) -> dict[str, float]:
    step = trainer(name, system, scale)
    before, seconds = harness.peak_bytes(), harness.timed(step)[0]
    step()
    return {"seconds": seconds, "bytes": harness.peak_bytes() - before}


def layer_step(layer: Any, args: list[Any]) -> float:
    import torch

    layer.zero_grad()
    loss = sum(x.square().mean() for x in torch.utils._pytree.tree_leaves(layer(*args)))
    if loss.requires_grad:  # label propagation has no gradient
        loss.backward()
    return float(loss.detach())


def time_written(scale: float) -> list[list[Any]]:
    import pyg_layers
    import torch

    import gdsl.torch
    from gdsl.torch import convs

    def line(kind: Any) -> list[Any]:
        ratios, agrees = [], True
        for vertices, edges, inputs, outputs in WRITTEN_SIZES:
            options = {"APPNP": (2, 0.1), "GINConv": (pyg_layers.mlp(inputs, outputs),)}
            layer = kind(*options.get(kind.__name__, (inputs, outputs)))
            counts = max(10, int(vertices * scale)), max(20, int(edges * scale))
            args = pyg_layers.arguments("x edges", *counts, inputs, torch.float32)
            forms = {"written": layer, "captured": gdsl.torch.compile(layer)}
            calls = {name: functools.partial(layer_step, x, args) for name, x in forms.items()}
            agrees &= math.isclose(*(call() for call in calls.values()), rel_tol=1e-3)
            seconds = harness.median_seconds(calls, 0.2)
            ratios.append(seconds["captured"] / seconds["written"])
        return [kind.__name__, *ratios, agrees]

    with gdsl.torch.patched():
        return list(map(line, convs.FORWARDS))


def time_layers(scale: float, names: list[str]) -> list[list[Any]]:
    import pyg_layers
    import torch

    import gdsl.torch

    def line(name: str) -> list[Any]:
        torch.manual_seed(0)
        layer, given = pyg_layers.LAYERS[name](32)
        counts = max(10, int(6_000 * scale)), max(20, int(60_000 * scale))
        args, twin = pyg_layers.arguments(given, *counts, 32, torch.float32), copy.deepcopy(layer)

        step = functools.partial(layer_step, args=args)

        # The patch takes a while to go in, so the two cannot take turns.
        expected, eager = step(twin), harness.median_seconds({"": lambda: step(twin)}, 0.2)[""]
        with gdsl.torch.patched():
            agrees = math.isclose(step(layer), expected, rel_tol=1e-3)
            ours = harness.median_seconds({"": lambda: step(layer)}, 0.2)[""]
        fused = "accelerated" in gdsl.torch.report()
        return [name, eager * 1e3, ours * 1e3, eager / ours, fused, agrees]

    return [line(name) for name in pyg_layers.LAYERS if not names or name in names]


def in_worker(*words: Any, **options: Any) -> Any:
    return harness.result_of([__file__, "--worker", *words], **options)


def steps(options: argparse.Namespace, names: list[str]) -> bool:
    lines, gains, agree = [], [], True
    for name in names:
        peers = [x for x in PEERS if x not in options.without]
        peers = [x for x in peers if x != "language" or name in IN_THE_LANGUAGE]
        found = in_worker("steps", name, options.scale, "eager", "gdsl", *peers)
        gains.append(min(found["eager"], found.get("inductor", math.inf)) / found["gdsl"])
        times = [found[x] * 1e3 if x in found else "" for x in ("eager", *PEERS, "gdsl")]
        ours, eager = (
            in_worker("first", name, options.scale, system, keep_freed_memory=False)["bytes"] / 1e6
            for system in ("gdsl", "eager")
        )
        lines.append([name, *times, gains[-1], eager, ours, found["agrees"]])
        agree &= found["agrees"]
    header = [f"{x}, ms" for x in ("eager", "Inductor", "in the language", "compiled")]
    print(
        harness.table(["model", *header, "faster by", "eager, MB", "compiled, MB", "agrees"], lines)
    )
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}×\n")
    return agree


def start(options: argparse.Namespace, names: list[str]) -> bool:
    lines = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            words, settings = ("first", name, options.scale, "gdsl"), {"GDSL_CACHE": cache}
            lines.append([name, *(in_worker(*words, settings=settings)["seconds"] for _ in "ab")])
    print(harness.table(["model", "first step, empty cache, s", "warm, s"], lines), end="\n\n")
    return True


def layers(options: argparse.Namespace, _: list[str]) -> bool:
    lines = in_worker("layers", options.scale, *options.only)
    print(
        harness.table(
            ["layer", "PyG, ms", "patched, ms", "faster by", "accelerated", "agrees"], lines
        )
    )
    print(f"\n{sum(line[4] for line in lines)} of {len(lines)} are accelerated\n")
    return all(line[5] for line in lines)


def written(options: argparse.Namespace, _: list[str]) -> bool:
    lines = in_worker("written", options.scale)
    sizes = [f"{edges:,} edges, width {a} to {b}" for _, edges, a, b in WRITTEN_SIZES]
    print(harness.table(["the capture's time over ours", *sizes, "agrees"], lines), end="\n\n")
    return all(line[-1] for line in lines)


def work(part: str, *words: str) -> Any:
    if part == "written":
        return time_written(float(words[0]))
    if part == "layers":
        return time_layers(float(words[0]), list(words[1:]))
    return (time_steps if part == "steps" else first_step)(words[0], float(words[1]), *words[2:])


def main() -> int:
    parts = {part.__name__: part for part in (steps, start, layers, written)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=parts, default=["steps"])
    parser.add_argument("--only", nargs="+", default=[], help="models, or layers")
    parser.add_argument("--without", nargs="+", choices=PEERS, default=[])
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        harness.send(work(*options.worker))
        return 0
    names = [name for name in (*WORKLOADS, *MORE) if name in (options.only or WORKLOADS)]
    if not names and options.parts != ["layers"]:
        parser.error(f"--only names none of {', '.join([*WORKLOADS, *MORE])}")
    print(harness.machine(), end="\n\n")
    return int(not all([parts[part](options, names) for part in options.parts]))


if __name__ == "__main__":
    sys.exit(main())
