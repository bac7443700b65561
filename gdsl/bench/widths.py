"""A sum over edges at each width: tuned generated kernels, against a plain compiled loop."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

import gdsl
from gdsl.bench import charts
from gdsl.bench.harness import median_seconds
from gdsl.bench.problems import features
from gdsl.errors import Error
from gdsl.native.host import thread_count
from gdsl.runtime import tuning

WIDTHS = (16, 32, 64, 128, 256, 512, 1024)
_SECONDS = 0.1


class Timing(NamedTuple):
    width: int
    plain_ms: float
    generated_ms: float
    tuned_ms: float
    schedule: dict[str, Any]

    @property
    def gain(self) -> float:
        return self.plain_ms / self.tuned_ms


@gdsl.vertex
def neighbour_sum(v: Any, x: Any) -> Any:
    return sum(x[e.src] for e in v.in_edges)


@numba.njit(nogil=True)
def _plain_rows(first: int, last: int, start: Any, neighbours: Any, x: Any, out: Any) -> None:
    for v in range(first, last):
        total = out[v]
        total[:] = 0
        for slot in range(start[v], start[v + 1]):
            row = x[neighbours[slot]]
            for k in range(len(total)):
                total[k] += row[k]


def _plain(graph: Any, x: np.ndarray, threads: concurrent.futures.Executor) -> np.ndarray:
    grouping, out = graph._grouping("dst"), np.empty((graph.num_dst, x.shape[1]), x.dtype)
    shares = np.linspace(0, graph.num_edges, thread_count() + 1)[1:-1]
    cuts = [0, *np.searchsorted(grouping.start, shares).tolist(), graph.num_dst]
    arrays = grouping.start, grouping.neighbours, x, out
    list(threads.map(lambda rows: _plain_rows(*rows, *arrays), itertools.pairwise(cuts)))
    return out


def timings(graph: Any, widths: Sequence[int]) -> Iterator[Timing]:
    """Tuning stores its winners, so later sums on such a graph use them."""
    with concurrent.futures.ThreadPoolExecutor(thread_count()) as threads:
        for width in widths:
            x = features(graph.num_src, width)
            plain = functools.partial(_plain, graph, x, threads)
            generated = functools.partial(neighbour_sum, graph, x)
            with tuning.trying({}):
                generated()
                default = median_seconds({"generated": generated}, _SECONDS)["generated"]
            (kernel,) = gdsl.tune(neighbour_sum, graph, x).kernels
            if not np.allclose(generated(), plain(), rtol=1e-2):
                raise Error(f"At width {width} the generated kernel and the plain loop disagree.")
            after = median_seconds({"plain": plain, "tuned": generated}, _SECONDS)
            seconds = after["plain"], default if kernel.settings else after["tuned"], after["tuned"]
            plain_ms, default_ms, tuned_ms = (1e3 * x for x in seconds)
            yield Timing(width, plain_ms, default_ms, tuned_ms, dict(kernel.settings))


def chart(found: Sequence[Timing], name: str, suffix: str) -> bytes:
    best = max(found, key=lambda timing: timing.gain)
    title = f"A sum over the edges of {name}: the best hidden size is {best.width}"
    axes = charts.new_axes(title, "width", "times as fast as a plain loop")
    widths = [str(timing.width) for timing in found]
    default = [timing.plain_ms / timing.generated_ms for timing in found]
    axes.plot(widths, default, "o-", color=charts.PALE, label="generated")
    axes.plot(widths, [timing.gain for timing in found], "o-", color=charts.OURS, label="tuned")
    axes.axhline(1, color=charts.PEER, linewidth=1, label="plain loop")
    axes.set_ylim(bottom=0)
    return charts.picture(axes, suffix)
