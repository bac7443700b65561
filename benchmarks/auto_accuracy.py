"""What `gdsl train --model auto` reaches from plain files, and how long it takes.

    python benchmarks/auto_accuracy.py [--only churn recall minesweeper acm gowalla] [--epochs N]

The shop is generated. The others need GDSL_DATA to hold `minesweeper/minesweeper.npz`, HeCo's
`acm/` and LightGCN's `gowalla/`. Prints a Markdown table, and exits with 1 if a row misses.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from gdsl.bench.harness import table, timed
from gdsl.io.csv_writer import write_csv

DATA = Path(os.environ.get("GDSL_DATA", ".")).resolve()
SHOP = ["--edges", "purchases.csv", "--features", "customer=customers.csv"]
SHOP += ["--features", "product=products.csv"]


def write_shop(folder: Path) -> None:
    """Churn depends on recent spending and on returns, and customers favour one category."""
    rng, customers, products = np.random.default_rng(0), 1500, 300
    categories = ["garden", "kitchen", "toys", "books", "sport", "audio"]
    category, popularity = rng.integers(6, size=products), rng.pareto(1.5, products) + 0.3

    def price(missing: float) -> float:
        return np.nan if rng.random() < missing else round(rng.lognormal(3, 0.7), 2)

    def write(name: str, header: str, rows: list[list[Any]]) -> None:
        write_csv(folder / name, zip(header.split(), map(list, zip(*rows))))

    goods = [
        [
            p + 1,
            f"Item {p + 1}",
            categories[c],
            price(0.03),
            f"A fine {categories[c]} item, model {rng.integers(100_000)}",
        ]
        for p, c in enumerate(category)
    ]
    people, bought = [], []
    for c in range(1, customers + 1):
        taste, leaves = rng.integers(6), rng.random() < 0.2
        weight = popularity * np.where(category == taste, 15, 1)
        days = 200 if leaves and rng.random() < 0.7 else 365
        for _ in range(rng.poisson(12) if rng.random() > 0.03 else 0):
            minutes = int(rng.integers(days * 1440))
            when = datetime.datetime(2024, 1, 1) + datetime.timedelta(minutes=minutes)
            row = [c, rng.choice(products, p=weight / weight.sum()) + 1, when, rng.integers(1, 4)]
            bought.append([*row, price(0.02), int(rng.random() < (0.35 if leaves else 0.05))])
        age = "" if rng.random() < 0.08 else str(rng.integers(18, 80))
        region = rng.choice(["north", "south", "east", "west", ""], p=[0.24] * 4 + [0.04])
        joined = datetime.date(2020, 1, 1) + datetime.timedelta(int(rng.integers(1400)))
        note = f"called about order {rng.integers(100_000)}" if rng.random() < 0.4 else ""
        churned = "" if rng.random() < 0.1 else "yes" if leaves else "no"
        people.append([c, f"Person {c}", age, region, joined, note, churned])
    orders = [[10_001 + k, *row] for k, row in enumerate(sorted(bought, key=lambda row: row[2]))]
    write("products.csv", "product_id name category price description", goods)
    write("customers.csv", "customer_id name age region signup_date notes churned", people)
    write(
        "purchases.csv",
        "order_id customer_id product_id timestamp quantity amount returned",
        orders,
    )


def churn(folder: Path) -> list[str]:
    write_shop(folder)
    return [*SHOP, "--labels", "customer=customers.csv", "--label-column", "churned"]


def recall(folder: Path) -> list[str]:
    write_shop(folder)
    return [
        "--edges",
        "purchases.csv",
        "--task",
        "link",
        "--time-column",
        "timestamp",
        "--top",
        "10",
    ]


def minesweeper(folder: Path) -> list[str]:
    return ["--data", str(DATA / "minesweeper" / "minesweeper.npz")]


def acm(folder: Path) -> list[str]:
    at = DATA / "acm"
    return [
        "--edges", f"by={at / 'pa.txt'}", "--edges", f"about={at / 'ps.txt'}",
        "--src-type", "paper", "--dst-type", "by=author", "--dst-type", "about=subject",
        "--features", f"paper={at / 'p_feat.npz'}", "--labels", f"paper={at / 'labels.npy'}",
        "--split", ",".join(str(at / f"{part}_20.npy") for part in ("train", "val", "test")),
    ]  # fmt: skip


def gowalla(folder: Path) -> list[str]:
    """The published test pairs. A random twentieth of the training pairs is for validation."""
    lines = (DATA / "gowalla" / "test.txt").read_text().splitlines()
    test = np.array([(user, item) for user, *items in map(str.split, lines) for item in items], int)
    users = len(lines)
    seen = scipy.sparse.load_npz(DATA / "gowalla" / "s_adj_mat.npz").tocsr()[:users, users:].tocoo()
    split = np.where(np.random.default_rng(0).random(seen.nnz) < 0.05, "val", "train")
    columns = {
        "user": np.append(seen.row, test[:, 0]),
        "item": np.append(seen.col, test[:, 1]),
        "split": np.append(split, ["test"] * len(test)),
    }
    write_csv(folder / "visits.csv", columns)
    return ["--edges", "visits.csv", "--task", "link", "--top", "20"]


class Case(NamedTuple):
    what: str
    options: Callable[[Path], list[str]]  # it writes any files that they name
    score: str
    least: float
    most_minutes: float
    published: str = ""


CASES = {
    "churn": Case("shop, churn AUC", churn, "test_auc", 0.9, 5),
    "recall": Case("shop, recall at 10", recall, "test_recall", 0.36, 5),
    "minesweeper": Case("Minesweeper, AUC", minesweeper, "test_auc", 0.92, 5, "0.935 (SAGE)"),
    "acm": Case("ACM, macro-F1", acm, "test_macro_f1", 0.86, 30, "0.886 (HeCo)"),
    "gowalla": Case("Gowalla, recall at 20", gowalla, "test_recall", 0.17, 30, "0.182 (LightGCN)"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--epochs", help="the most for each candidate, to try the script")
    asked = parser.parse_args()
    rows = []
    for case in map(CASES.__getitem__, asked.only):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "gdsl", "train", "--model", "auto", "--json"]
            command += case.options(Path(folder)) + ["--epochs", asked.epochs] * bool(asked.epochs)
            seconds, output = timed(subprocess.check_output, command, cwd=folder)
        facts = json.loads(output)
        scores = facts[case.score], facts["baseline"][case.score], case.least
        met = scores[0] >= case.least and seconds <= 60 * case.most_minutes
        rows.append(
            [
                case.what,
                facts["model"],
                *scores,
                case.published,
                round(seconds),
                "yes" if met else "no",
            ]
        )
    print(
        table(
            ["measure", "chosen", "gdsl", "baseline", "target", "published", "seconds", "met"], rows
        )
    )
    sys.exit(any(row[-1] == "no" for row in rows))


if __name__ == "__main__":
    main()
