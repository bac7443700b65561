"""Accuracy of the graph and link tasks, and of training on samples.

    python benchmarks/task_accuracy.py [--only mutag proteins link sampled] [--epochs N] [--seeds 5]

Needs GDSL_DATA to hold `tu/MUTAG.zip` and `tu/PROTEINS.zip` for the first two. Prints a Markdown
table, and exits with 1 if a row misses its target.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gdsl
from gdsl.io.dataset import Dataset
from gdsl.training import holding_out
from gdsl.training.recipes import recipe_for, train

FOLDS, GIN_EPOCHS = 10, 350
PUBLISHED_GIN = {"MUTAG": 89.4, "PROTEINS": 76.2}


class Row(NamedTuple):
    what: str
    scores: list[float]
    least: float | None = None  # the target


def tu_graphs(name: str) -> Dataset:
    """With each vertex's label as its only feature, as in Xu et al. 2019."""
    path = Path(os.environ.get("GDSL_DATA", "."), "tu", f"{name}.zip")
    return gdsl.load_dataset(path, ignore="attribute" if name == "PROTEINS" else ())


def gin(name: str, epochs: int | None) -> list[Row]:
    """The paper's protocol: ten stratified folds, scored at the epoch whose mean is best."""
    data = tu_graphs(name)
    order = np.random.default_rng(0).permutation(data.num_graphs)
    fold = np.empty(data.num_graphs, int)
    fold[order[np.argsort(data.y[order], kind="stable")]] = np.arange(data.num_graphs) % FOLDS
    recipe = dataclasses.replace(recipe_for("gin", task="graph"), epochs=epochs or GIN_EPOCHS)
    curves = []
    for k in range(FOLDS):
        folded = dataclasses.replace(data, train=fold != k, val=fold == k, test=None)
        history = train(recipe, folded, seed=k, progress=False).result.history
        curves.append([100 * epoch.val_accuracy for epoch in history])
        print(f"{name}: fold {k + 1} of {FOLDS}", file=sys.stderr, flush=True)
    by_epoch = np.array(curves).T
    best = int(by_epoch.mean(1).argmax())
    what = f"GIN on {name}, validation accuracy at"
    return [
        Row(f"{what} the best epoch ({best + 1})", list(by_epoch[best]), PUBLISHED_GIN[name] - 3),
        Row(f"{what} the last epoch ({len(by_epoch)})", list(by_epoch[-1])),
    ]


def link(seeds: int, epochs: int | None) -> list[Row]:
    data, recipe = gdsl.load_dataset("cora"), recipe_for("gcn", task="link")
    recipe = dataclasses.replace(recipe, epochs=epochs or recipe.epochs)
    runs = [
        train(recipe, holding_out.with_edge_split(data, seed=s), s, False) for s in range(seeds)
    ]
    return [Row("GCN links on Cora, test AUC", [100 * r.result.test["auc"] for r in runs], 89)]


def sampled(name: str, seeds: int, epochs: int | None) -> list[Row]:
    data, whole = gdsl.load_dataset(name), recipe_for("sage")
    whole = dataclasses.replace(whole, epochs=epochs or whole.epochs)
    batched = dataclasses.replace(whole, fanouts=[5, 5], batch_size=64)
    exact, drawn = (
        [100 * train(recipe, data, s, False).result.test_accuracy for s in range(seeds)]
        for recipe in (whole, batched)
    )
    what = f"SAGE on {name.capitalize()}, test accuracy"
    return [
        Row(f"{what}, whole graph", exact),
        Row(f"{what}, fan-outs 5,5", drawn, float(np.mean(exact)) - 2),
    ]


def main() -> int:
    parts = {
        "mutag": lambda: gin("MUTAG", options.epochs),
        "proteins": lambda: gin("PROTEINS", options.epochs),
        "link": lambda: link(options.seeds, options.epochs),
        "sampled": lambda: sampled("cora", options.seeds, options.epochs),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--epochs", type=int, help="in place of each protocol's own")
    parser.add_argument("--seeds", type=int, default=5, help="for link and sampled, from 0")
    options = parser.parse_args()
    try:
        rows = [row for name in options.only for row in parts[name]()]
    except gdsl.Error as error:
        sys.exit(str(error))
    print("| measure | gdsl | target | met | each fold or seed |\n|---|---|---|---|---|")
    missed = [row for row in rows if row.least is not None and np.mean(row.scores) < row.least]
    for row in rows:
        verdict = "**missed**" if row in missed else "yes"
        target = " | " if row.least is None else f"{row.least:.1f} | {verdict}"
        print(
            f"| {row.what} | {np.mean(row.scores):.1f} ± {np.std(row.scores):.1f} | {target} "
            f"| {' '.join(f'{score:.1f}' for score in row.scores)} |"
        )
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
