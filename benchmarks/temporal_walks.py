"""Temporal walks beside a NumPy sampler, and a long stream of inserts and walks.

    python benchmarks/temporal_walks.py [--only sampler stream] [--scale 1] [--methods exact pooled]

The first part uses the UCI messages if GDSL_DATA holds `collegemsg/CollegeMsg.txt`, and otherwise
a generated stream of their size. The second generates 1M vertices and 7M events, times `--scale`.
Exits with 1 if a figure misses its target.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import numpy as np

from gdsl.bench.harness import peak_bytes, timed
from gdsl.native.host import description
from gdsl.temporal import DynamicGraph, position_counts

LENGTH = 2
LEAST_SPEED_UP, MOST_SECONDS, LEAST_STEADINESS = 30, 300, 0.5


def generated(vertices, events):
    """A year of Unix seconds. The vertex of rank r takes part in proportion to r ** -(2/3)."""
    rng = np.random.default_rng(0)
    ranks = (vertices * rng.random((2, events)) ** 3).astype(int)
    src, dst = rng.permutation(vertices)[ranks]
    return src, dst, 1_700_000_000 + np.sort(rng.integers(365 * 86_400, size=events))


def messages():
    path = Path(os.environ.get("GDSL_DATA", "."), "collegemsg", "CollegeMsg.txt")
    if not path.exists():
        return "a generated stream", generated(1_900, 60_000)
    src, dst, times = np.loadtxt(path, np.int64).T
    order = np.argsort(times, kind="stable")
    return "the UCI messages", (src[order], dst[order], times[order])


class NumpySampler:
    """Time-sorted lists, and one walker at a time."""

    def __init__(self, src, dst, times, alpha):
        ends, others, times = np.r_[src, dst], np.r_[dst, src], np.r_[times, times]
        order = np.lexsort((times, ends))
        cuts = np.bincount(ends).cumsum()[:-1]
        self.others, self.times = np.split(others[order], cuts), np.split(times[order], cuts)
        self.alpha, self.rng = alpha, np.random.default_rng(0)

    def walks(self, origins, limits, count):
        nodes = np.full((len(origins), count, LENGTH + 1), -1)
        times = np.zeros(nodes.shape, limits.dtype)
        for query, walk in np.ndindex(len(origins), count):
            vertex, now = origins[query], limits[query]
            nodes[query, walk, 0], times[query, walk, 0] = vertex, now
            for step in range(1, LENGTH + 1):
                earlier = self.times[vertex][: self.times[vertex].searchsorted(now)]
                if not len(earlier):
                    break
                sums = np.exp(self.alpha * (earlier - earlier[-1])).cumsum()
                chosen = sums.searchsorted(self.rng.random() * sums[-1])
                vertex, now = self.others[vertex][chosen], earlier[chosen]
                nodes[query, walk, step], times[query, walk, step] = vertex, now
        return nodes


def batches(stream, size):
    """Queries from both ends of each event."""
    for first in range(0, len(stream[0]), size):
        src, dst, times = (column[first : first + size] for column in stream)
        yield np.concatenate([src, dst]), np.concatenate([times, times])


def report(line, met=True):
    print(line + ("" if met else "  **missed**"), flush=True)
    return met


def warm_up():
    graph = DynamicGraph(alpha=1)
    graph.insert(0, 1, 0)
    position_counts(graph.walks(0, 1), graph.walks(1, 1, method="pooled"))


def against_numpy(methods, scale):
    name, stream = messages()
    stream = [column[: max(400, int(len(column) * scale))] for column in stream]
    alpha, count, every = 1e-5, 64, list(batches(stream, 200))
    print(f"\n{count} walks from both ends of {len(stream[0]):,} events of {name}, 200 at a time")
    sampler, some = NumpySampler(*stream, alpha), every[len(every) // 20 :: len(every) // 10 or 1]
    taken = sum(timed(sampler.walks, *batch, count)[0] for batch in some)
    theirs = taken / sum(len(nodes) * count for nodes, _ in some)
    report(f"NumPy, on {len(some)} of {len(every)} batches: {1e9 * theirs:,.0f} ns a walk")
    met = True
    for method in methods:
        graph, walking = DynamicGraph(alpha=alpha), 0.0
        graph.insert(*stream)
        # Counting comes afterwards, so that the pool's refill has nothing to hide behind.
        found = []
        for seed, batch in enumerate(every):
            taken, walks = timed(graph.walks, *batch, count=count, seed=seed, method=method)
            walking += taken
            found.append(walks.nodes)
        counting = sum(timed(position_counts, *np.split(nodes, 2))[0] for nodes in found)
        ours = walking / (2 * len(stream[0]) * count)
        met &= report(
            f"{method}: {1e9 * ours:.1f} ns a walk, {theirs / ours:,.0f}× NumPy; "
            f"{walking:.2f} s in all, and {counting:.2f} s for position counts",
            theirs / ours >= LEAST_SPEED_UP,
        )
    return met


def long_stream(methods, scale, size):
    vertices, events = max(2, int(1e6 * scale)), max(10, int(7e6 * scale))
    stream, graph, count = generated(vertices, events), DynamicGraph(alpha=1e-6), 32
    print(f"\n{vertices:,} vertices and {events:,} events, {size:,} at a time")
    rates = []
    for tenth in zip(*(np.array_split(column, 10) for column in stream)):
        starts = range(0, len(tenth[0]), size)
        taken = sum(timed(graph.insert, *(x[i : i + size] for x in tenth))[0] for i in starts)
        rates.append(len(tenth[0]) / taken / 1e6)
    met = report(
        "million inserts a second, by tenth: " + " ".join(f"{rate:.1f}" for rate in rates),
        np.mean(rates[-3:]) >= LEAST_STEADINESS * np.mean(rates[:3]),
    )
    for method in methods:
        steps = 0
        started = time.perf_counter()
        for seed, batch in enumerate(batches(stream, size)):
            walks = graph.walks(*batch, count=count, length=LENGTH, seed=seed, method=method)
            steps += np.count_nonzero(walks.events >= 0)
        taken = time.perf_counter() - started
        met &= report(
            f"{method}: {count} walks from both ends of every event in {taken:.1f} s "
            f"({steps / 1e6:,.0f}M steps taken, {steps / taken / 1e6:.1f}M a second)",
            taken < MOST_SECONDS,
        )
    report(f"peak memory: {peak_bytes() / 2**30:.1f} GiB")
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts, methods = ["sampler", "stream"], ["exact", "pooled"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--batch", type=int, default=5_000, help="events, for the long stream")
    options = parser.parse_args()
    print(description())
    warm_up()
    met = "sampler" not in options.only or against_numpy(options.methods, options.scale)
    if "stream" in options.only:
        met &= long_stream(options.methods, options.scale, options.batch)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
