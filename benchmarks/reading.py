"""Loading an edge list from CSV, beside the table reader alone on the same file.

    python benchmarks/reading.py [--edges 10000000]

The reader's time is that of `pyarrow.csv.read_csv` on all cores, which gives two columns. gdsl's is
that of `load_dataset`, which also numbers the ids and builds the graph. The target, at most twice
the reader's time, is for the integer ids of the first two rows.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

import gdsl
from gdsl.bench.harness import median_seconds, table

TARGET = 2.0
IDS: dict[str, Callable[[np.ndarray], Any]] = {
    "from 0": lambda ids: ids,
    "from 1, with gaps": lambda ids: 3 * ids + 1,
    "sparse 64-bit": lambda ids: ids * 9_007_199_254_741 % 2**62,
    "text": lambda ids: pa.compute.binary_join_element_wise("u", pa.array(ids).cast("string"), ""),
}
TARGETED = list(IDS)[:2]


def measure(path: Path, repeats: int) -> dict[str, float]:
    read, data = pa.csv.read_csv(path), gdsl.load_dataset(path)
    ids = pa.array(data.ids)
    for column, end in zip(read.columns, (data.graph.src, data.graph.dst)):
        if not column.equals(pa.chunked_array([ids.take(end)])):
            sys.exit("gdsl and the table reader disagree.")
    del read, data
    forms = {"reader": lambda: pa.csv.read_csv(path), "gdsl": lambda: gdsl.load_dataset(path)}
    return median_seconds(forms, 0, rounds=repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    ends = np.random.default_rng(0).integers(arguments.edges // 10 + 1, size=(2, arguments.edges))
    print(f"{arguments.edges:,} edges, {pa.cpu_count()} threads, PyArrow {pa.__version__}\n")
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.csv")
        for name, spell in IDS.items():
            edges = pa.table({"source": spell(ends[0]), "target": spell(ends[1])})
            pa.csv.write_csv(edges, path, pa.csv.WriteOptions(quoting_style="none"))
            del edges
            reader, ours = measure(path, arguments.repeats).values()
            ratio = ours / reader
            verdict = "none" if name not in TARGETED else "met" if ratio <= TARGET else "**missed**"
            lines.append([name, path.stat().st_size / 1e6, reader, ours, ratio, verdict])
    print(table(["ids", "MB", "reader, s", "gdsl, s", "ratio", "target"], lines))


if __name__ == "__main__":
    main()
