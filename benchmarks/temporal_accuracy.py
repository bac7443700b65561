"""Temporal link prediction on the UCI messages, and the share of an epoch spent in extraction.

    python benchmarks/temporal_accuracy.py [--data FILE] [--epochs N] [--pooled-epochs 2] [--seed 0]

Runs `gdsl train --task temporal` with its defaults, and then briefly with pooled walks. Needs
GDSL_DATA to hold `collegemsg/CollegeMsg.txt`. Exits with 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PUBLISHED = {"test_ap": 95.4, "test_inductive_ap": 95.8}  # GENTI
LEAST_AP, MOST_EXTRACTION = 94, 20  # percent


def train(*options: object) -> dict[str, Any]:
    """The command prints its own table of scores."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "gdsl", "train", "--task", "temporal", "--out", run]
        started = time.perf_counter()
        if code := subprocess.run([*command, *map(str, options)]).returncode:
            sys.exit(code)
        seconds = time.perf_counter() - started
        return json.loads(Path(run, "result.json").read_text()) | {"seconds": seconds}


def main() -> int:
    uci = Path(os.environ.get("GDSL_DATA", "."), "collegemsg", "CollegeMsg.txt")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=uci, help="the AP targets are for UCI alone")
    parser.add_argument("--epochs", type=int, help="with exact walks; by default the command's own")
    parser.add_argument("--pooled-epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    shared = "--data", given.data, "--seed", given.seed
    runs = {
        "exact": train(*shared, *(("--epochs", given.epochs) if given.epochs else ())),
        "pooled": train(*shared, "--walk-method", "pooled", "--epochs", given.pooled_epochs),
    }
    print("\n| walks | epochs | AP | inductive AP | an epoch | in extraction | whole command |")
    print("|---|---|---|---|---|---|---|")
    misses = []
    for method, facts in runs.items():
        scores = {name: 100 * (facts[name] or 0) for name in PUBLISHED}
        share = 100 * facts["extraction_ms"] / facts["epoch_ms"]
        cells = [method, facts["epochs"], *(f"{score:.1f}" for score in scores.values())]
        cells += f"{facts['epoch_ms'] / 1e3:.1f} s", f"{share:.0f}%", f"{facts['seconds']:.0f} s"
        print("|", " | ".join(map(str, cells)), "|")
        if share >= MOST_EXTRACTION:
            misses.append(f"{method} extraction is not under {MOST_EXTRACTION}% of an epoch")
        if method == "exact" and given.data == uci:
            misses += [
                f"{name} is under {LEAST_AP}" for name, ap in scores.items() if ap < LEAST_AP
            ]
    if given.data == uci:
        print("| GENTI, published | |", " | ".join(map(str, PUBLISHED.values())), "| | | |")
    for miss in misses:
        print(f"**missed**: {miss}")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
