"""The benchmark's charts."""

from __future__ import annotations

import collections
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gdsl.bench.harness import Row
from gdsl.bench.report import Comparison, comparisons
from gdsl.errors import import_extra

OURS, PALE, PEER = "#1f6feb", "#9ec2f7", "#8b949e"
_NAMES = {"gcn": "GCN", "gin": "GIN", "gat": "GAT", "gatv2": "GATv2", "gated": "gated GCN"}


def new_axes(title: str, x: str, y: str, size: tuple[float, float] = (7.5, 4)) -> Any:
    figure = import_extra("matplotlib.figure", "plot", "Drawing a chart").Figure(size, 130)
    figure.set_layout_engine("constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def picture(axes: Any, suffix: str = "png") -> bytes:
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    stream = io.BytesIO()
    axes.figure.savefig(stream, format=suffix)
    return stream.getvalue()


def charts(suites: Mapping[str, Sequence[Row]]) -> Iterator[tuple[str, bytes]]:
    """The name and the PNG of each chart that has data."""
    epochs = comparisons([*suites.get("epochs", ()), *suites.get("attention", ())])
    if medium := [x for x in epochs if x.graph == "medium"]:
        yield "epochs", picture(_epochs(medium))
    if sums := [x for x in comparisons(suites.get("products", ())) if x.case.startswith("sum")]:
        yield "products", picture(_products(sums))
    if timed := [row for row in suites.get("density", ()) if "ms" in row]:
        yield "density", picture(_density(timed))
    if profiles := [row for row in suites.get("kernels", ()) if "kernels" in row]:
        yield "kernels", picture(_kernels(profiles))


def _epochs(found: Sequence[Comparison]) -> Any:
    axes = new_axes(
        "A training epoch on the medium graph (shorter is better)", "ms", "", (7.5, 4.6)
    )
    bars = (
        ("the fastest peer", PEER, [x.peer for x in found]),
        ("gdsl, repeating all work", PALE, [x.repeating or x.ours for x in found]),
        ("gdsl", OURS, [x.ours for x in found]),
    )
    for place, (label, colour, rows) in enumerate(bars):
        places = [i + 0.28 * (place - 1) for i in range(len(rows))]
        drawn = axes.barh(places, [row["ms"] for row in rows], 0.26, color=colour, label=label)
        texts = [
            f"{row['ms']:,.0f}" + f"  ({x.peer['ms'] / row['ms']:.1f}×)" * (row is not x.peer)
            for row, x in zip(rows, found)
        ]
        axes.bar_label(drawn, texts, padding=3, fontsize=8)
    names = [_NAMES.get(x.case, x.case.replace("sage-", "SAGE, ")) for x in found]
    axes.set_yticks(range(len(found)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    return axes


def _products(found: Sequence[Comparison]) -> Any:
    axes = new_axes("Sparse times dense, against the fastest peer", "width", "times as fast")
    for graph in dict.fromkeys(x.graph for x in found):
        own = [x for x in found if x.graph == graph]
        axes.plot([x.case.split()[1] for x in own], [x.ratio for x in own], "o-", label=graph)
    axes.axhline(1, color=PEER, linewidth=1)
    axes.set_ylim(bottom=0)
    return axes


def _density(rows: Sequence[Row]) -> Any:
    axes = new_axes("Sparse times dense at width 64", "share of entries that are stored", "ms")
    systems = collections.defaultdict(list)
    for row in rows:
        systems[row["system"]].append((row["graph"], row["ms"]))
    for system, points in systems.items():
        axes.semilogy(*zip(*points), "o-", label=system)
    return axes


def _kernels(rows: Sequence[Row]) -> Any:
    title = "Each kernel's speed. A row that comes from the cache can beat memory"
    axes = new_axes(title, "ms", "GB/s of the rows that it reads and writes")
    for label, colour, is_graph in (("pass over edges", OURS, True), ("dense", PEER, False)):
        own = [k for row in rows for k in row["kernels"] if k["graph"] == is_graph]
        own = [k for k in own if k["ms"] > max(x["ms"] for x in own) / 100]
        speeds = [k["bytes"] / k["ms"] / 1e6 for k in own]
        axes.scatter([k["ms"] for k in own], speeds, color=colour, label=label)
    axes.axhline(rows[0]["bandwidth"] / 1e9, color="black", linewidth=1, label="memory bandwidth")
    axes.set_ylim(bottom=0)
    return axes
