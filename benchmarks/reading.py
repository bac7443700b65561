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
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

import gdsl

TARGET = 2.0
IDS: dict[str, Callable[[np.ndarray], Any]] = {
    "from 0": lambda ids: ids,
    "from 1, with gaps": lambda ids: 3 * ids + 1,
    "sparse 64-bit": lambda ids: ids * 9_007_199_254_741 % 2**62,
    "text": lambda ids: pa.compute.binary_join_element_wise("u", pa.array(ids).cast("string"), ""),
}
TARGETED = list(IDS)[:2]


def best_times(runs: list[Callable[[], Any]], repeats: int) -> np.ndarray:
    """Wall and processor seconds of each, taken in turns."""
    times = np.empty((repeats, len(runs), 2))
    for turn in times:
        for row, run in zip(turn, runs):
            before = time.perf_counter(), time.process_time()
            run()
            row[:] = time.perf_counter() - before[0], time.process_time() - before[1]
    return times.min(0)


def measure(path: Path, repeats: int) -> np.ndarray:
    table, data = pa.csv.read_csv(path), gdsl.load_dataset(path)
    ids = pa.array(data.ids)
    for column, end in zip(table.columns, (data.graph.src, data.graph.dst)):
        if not column.equals(pa.chunked_array([ids.take(end)])):
            sys.exit("gdsl and the table reader disagree.")
    del table, data
    return best_times([lambda: pa.csv.read_csv(path), lambda: gdsl.load_dataset(path)], repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    ends = np.random.default_rng(0).integers(arguments.edges // 10 + 1, size=(2, arguments.edges))
    print(f"{arguments.edges:,} edges, {pa.cpu_count()} threads, PyArrow {pa.__version__}\n")
    print("| ids | MB | reader, s | gdsl, s | ratio | ratio of processor time | target |")
    print("|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edges.csv")
        for name, spell in IDS.items():
            table = pa.table({"source": spell(ends[0]), "target": spell(ends[1])})
            pa.csv.write_csv(table, path, pa.csv.WriteOptions(quoting_style="none"))
            del table
            reader, ours = measure(path, arguments.repeats)
            wall, processor = ours / reader
            verdict = "none" if name not in TARGETED else "met" if wall <= TARGET else "**missed**"
            print(
                f"| {name} | {path.stat().st_size / 1e6:.0f} | {reader[0]:.3f} | {ours[0]:.3f} "
                f"| {wall:.2f} | {processor:.2f} | {verdict} |"
            )


if __name__ == "__main__":
    main()
