"""GCN and GAT in memory, and under a limit of a quarter of their features and activations.

    python benchmarks/streaming.py [--scale 1.0] [--models gcn gat]

The idle process is the same one, streaming a graph of 2,000 vertices. Scratch files go to TMPDIR,
which should be on a disk. Where the page cache has room for them, no read waits for that disk.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from scale_worker import FEATURES, measured, parsed, write_problem

from gdsl.bench.harness import table

VERTICES, EDGES, EPOCHS = 600_000, 8_000_000, 4
IDLE = 2000, 20_000, 2_000_000  # vertices, edges and the limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    options, vertices, edges = parsed(parser, VERTICES, EDGES)
    print(f"{vertices:,} vertices, {edges:,} edges. Memory is in MB.\n")
    header = ["model", "features and activations", "limit", "grid", "peak over idle"]
    header += ["moved in an epoch", "in memory, ms", "streamed, ms", "ratio"]
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_problem(Path(scratch, "large"), vertices, edges)
        small = write_problem(Path(scratch, "small"), *IDLE[:2])
        for model in options.models:
            whole = measured(folder, model, EPOCHS)
            needed = whole["planned"] + 4 * FEATURES * vertices
            # The first of the two runs compiles, which takes memory of its own.
            idle = [measured(small, model, 2, "--limit", IDLE[2]) for _ in range(2)][-1]
            cut = measured(folder, model, EPOCHS, "--limit", needed // 4)
            np.testing.assert_allclose(cut["losses"], whole["losses"], rtol=1e-4)
            line = [model, needed / 1e6, needed / 4e6, " × ".join(map(str, cut["grid"]))]
            line += [(cut["resident"] - idle["resident"]) / 1e6, cut["moved"] / 1e6]
            line += [whole["seconds"] * 1e3, cut["seconds"] * 1e3]
            lines.append([*line, cut["seconds"] / whole["seconds"]])
    print(table(header, lines))


if __name__ == "__main__":
    main()
