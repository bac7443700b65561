"""GCN and GAT in one process and on a ring, with one thread for each process.

    python benchmarks/ring.py [--ranks 2] [--rounds 5] [--scale 1.0] [--models gcn gat]

The two take turns, and the round with the median speed-up is shown. Figures are those of the rank
that has most. The formula is the one in docs/scale.md.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np
from scale_worker import CLASSES, measured, parsed, write_problem

from gdsl.bench.harness import table
from gdsl.distributed.launch import mpiexec_command

VERTICES, EDGES, EPOCHS = 169_000, 2_300_000, 8
GCN_FLOATS = 2 * (64 + CLASSES)  # each layer's narrower side, forward and backward


def formula(vertices: int, edges: int, ranks: int, row_bytes: int) -> float:
    used = 1 - math.exp(-edges / (vertices * ranks))
    return (1 - 1 / ranks) * vertices * (used if used < 0.75 else 1) * row_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options, vertices, edges = parsed(parser, VERTICES, EDGES)
    print(f"{vertices:,} vertices, {edges:,} edges, {options.ranks} ranks. Bytes are in MB.\n")
    header = ["model", "one, ms", "ring, ms", "speed-up", "planned, one", "planned, a rank"]
    header += ["share", "sent in an epoch", "by the formula", "summed"]
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_problem(Path(scratch, "graph"), vertices, edges)
        launcher = mpiexec_command(options.ranks, [])
        for model in options.models:
            run = functools.partial(measured, folder, model, EPOCHS, threads=1)
            rounds = [(run(), run("--ring", launcher=launcher)) for _ in range(options.rounds)]
            gains = [one["seconds"] / ring["seconds"] for one, ring in rounds]
            one, ring = rounds[gains.index(statistics.median_low(gains))]
            np.testing.assert_allclose(ring["losses"], one["losses"], rtol=1e-4)
            expected = formula(vertices, edges, options.ranks, 4 * GCN_FLOATS)
            gain = f"{statistics.median_low(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
            line = [model, one["seconds"] * 1e3, ring["seconds"] * 1e3, gain, one["planned"] / 1e6]
            line += [ring["planned"] / 1e6, f"{ring['planned'] / one['planned']:.0%}"]
            line += [ring["sent"] / 1e6, expected / 1e6 if model == "gcn" else ""]
            lines.append([*line, ring["summed"] / 1e6])
    print(table(header, lines))


if __name__ == "__main__":
    main()
