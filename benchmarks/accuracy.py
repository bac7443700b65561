"""Test accuracy on the citation graphs, beside the published figures.

    python benchmarks/accuracy.py [--models gcn gat] [--data cora] [--seeds 5] [--json FILE]

Prints a Markdown table, and exits with 1 if a mean is more than 1.5 points below its published
figure. The epoch, and SGC's weight decay, are chosen on the validation vertices alone.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import gdsl
from gdsl.native.files import write_atomically
from gdsl.training.recipes import recipe_for, train

TOLERANCE = 1.5
PUBLISHED = {
    "gcn": {"cora": 81.5, "citeseer": 70.3, "pubmed": 79.0},
    "sgc": {"cora": 81.0, "citeseer": 71.9, "pubmed": 78.9},
    "gat": {"cora": 83.0, "citeseer": 72.5, "pubmed": 79.0},
    "appnp": {"cora": 83.3},
    "gcnii": {"cora": 85.5},
}


def measure(model: str, dataset: str, seeds: int) -> dict[str, Any]:
    data, runs = gdsl.load_dataset(dataset), []
    for seed in range(seeds):
        _, _, decay, result = train(recipe_for(model, dataset), data, seed, progress=False)
        assert result.test_accuracy is not None
        runs.append(
            {
                "seed": seed,
                "test_accuracy": round(100 * result.test_accuracy, 6),
                "epochs": len(result.history),
                "best_epoch": result.best_epoch,
                "weight_decay": decay,
            }
        )
        print(model, dataset, runs[-1], file=sys.stderr, flush=True)
    scores = [run["test_accuracy"] for run in runs]
    mean, published = statistics.mean(scores), PUBLISHED[model][dataset]
    return {
        "model": model,
        "data": dataset,
        "mean": mean,
        "deviation": statistics.stdev(scores) if seeds > 1 else 0.0,
        "published": published,
        "met": round(published - mean, 6) <= TOLERANCE,
        "runs": runs,
    }


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        f"| model | data | gdsl | published | difference | within {TOLERANCE} | each seed |",
        "|---|---|---|---|---|---|---|",
    ]
    for row in rows:
        scores = " ".join(f"{run['test_accuracy']:.1f}" for run in row["runs"])
        lines.append(
            f"| {row['model']} | {row['data']} | {row['mean']:.2f} ± {row['deviation']:.2f} "
            f"| {row['published']} | {row['mean'] - row['published']:+.2f} "
            f"| {'yes' if row['met'] else '**missed**'} | {scores} |"
        )
    return "\n".join(lines)


def main() -> int:
    datasets = list(PUBLISHED["gcn"])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--data", nargs="+", choices=datasets, default=datasets)
    parser.add_argument("--seeds", type=int, default=5, help="how many, counting from 0")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    options = parser.parse_args()
    cases = [(m, d) for m in options.models for d in options.data if d in PUBLISHED[m]]
    if not cases or options.seeds < 1:
        parser.error("nothing to run: APPNP and GCNII are compared on Cora, with at least one seed")
    try:
        rows = [measure(model, dataset, options.seeds) for model, dataset in cases]
    except gdsl.Error as error:
        sys.exit(str(error))
    print(table(rows))
    if options.json:
        write_atomically(options.json, json.dumps(rows, indent=1).encode())
    return 0 if all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
