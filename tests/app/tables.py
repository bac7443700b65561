"""Made-up tables for the tests of training."""

import csv
import datetime

import numpy as np


def write(name, header, rows):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([header.split() if isinstance(header, str) else header, *rows])


def read(name):
    with open(name, newline="") as file:
        return list(csv.DictReader(file))


def write_shop(customers=240, products=40, seed=0):
    """Customers favour one of four categories, and those who leave return what they buy.

    Both types' ids start at 1. Gives the purchases in order of time, though the file is shuffled.
    """
    rng = np.random.default_rng(seed)
    category, taste = np.arange(products) % 4, rng.integers(4, size=customers)
    leaves, buyer = rng.random(customers) < 0.3, rng.integers(customers, size=8 * customers)
    favoured = 4 * rng.integers(products // 4, size=len(buyer)) + taste[buyer]
    item = np.where(rng.random(len(buyer)) < 0.9, favoured, rng.integers(products, size=len(buyer)))
    returned = rng.random(len(buyer)) < np.where(leaves[buyer], 0.7, 0.03)
    start = datetime.datetime(2024, 1, 1)
    rows = [
        [buyer[i] + 1, item[i] + 1, start + datetime.timedelta(hours=i), int(returned[i]), amount]
        for i, amount in enumerate(rng.choice(["", "19.5", "250.25", "7.75"], len(buyer)))
    ]
    write_purchases("purchases.csv", [rows[i] for i in rng.permutation(len(rows))])
    write(
        "products.csv", "product_id category", ((p + 1, "abcd"[c]) for p, c in enumerate(category))
    )
    write(
        "customers.csv",
        "customer_id age churned",
        ((c + 1, rng.integers(18, 80), "yes" if left else "no") for c, left in enumerate(leaves)),
    )
    return rows


def write_purchases(name, rows):
    write(name, "customer_id product_id timestamp returned amount", rows)
