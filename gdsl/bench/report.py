"""Benchmark results compared with the fastest peer, and formatted as Markdown."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gdsl.bench.harness import Row, table

_CHECKSUM_TOLERANCE = 1e-4


class Comparison(NamedTuple):
    """gdsl and the fastest peer on one case."""

    graph: str
    case: str
    ours: Row
    repeating: Row | None  # gdsl without the work that it can do once
    peer: Row

    @property
    def ratio(self) -> float:
        return self.peer["ms"] / self.ours["ms"]


def comparisons(rows: Iterable[Row]) -> list[Comparison]:
    cases: dict[tuple[str, str], dict[str, Row]] = collections.defaultdict(dict)
    for row in (row for row in rows if "ms" in row):
        cases[row["graph"], row["case"]][row["system"]] = row
    found = []
    for (graph, case), systems in cases.items():
        ours, repeating = systems.pop("gdsl", None), systems.pop("gdsl:repeating", None)
        if ours and systems:
            peer = min(systems.values(), key=lambda row: row["ms"])
            found.append(Comparison(graph, case, ours, repeating, peer))
    return found


def faults(suites: Mapping[str, Sequence[Row]]) -> list[str]:
    """What makes the run invalid: gdsl failed, or a result differs from a peer's."""
    found = []
    for rows in suites.values():
        ours = {(row["graph"], row["case"]): row for row in rows if row["system"] == "gdsl"}
        for row in rows:
            own = ours.get((row["graph"], row["case"]), {}).get("checksum")
            if "failed" in row and row["system"].startswith("gdsl"):
                found.append(f"{_name(row)} failed: {row['failed']}")
            elif own is not None and "checksum" in row:  # noqa: SIM102
                if not math.isclose(own, row["checksum"], rel_tol=_CHECKSUM_TOLERANCE):
                    found.append(f"{_name(row)} gives another result than gdsl.")
    return found


def _name(row: Row) -> str:
    return f"{row['system']} on {row['graph']}, {row['case']},"


def _summary(label: str, ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"- {label}: {mean:.2f}× (geometric mean), from {min(ratios):.2f}× to {max(ratios):.2f}×"


def _against_peers(suite: str, rows: Sequence[Row]) -> str:
    found, lines = comparisons(rows), []
    ratios: dict[str, list[float]] = collections.defaultdict(list)
    for x in found:
        line = [x.graph, x.case, x.ours["ms"], x.peer["system"], x.peer["ms"], f"{x.ratio:.2f}×"]
        ratios[x.case.split()[0] if suite == "products" else "all"].append(x.ratio)
        if x.repeating:
            ratios["all, repeating"].append(x.peer["ms"] / x.repeating["ms"])
            line += [x.repeating["ms"], f"{ratios['all, repeating'][-1]:.2f}×"]
        if x.ours.get("peak_bytes") and x.peer.get("peak_bytes"):
            line += [x.ours["peak_bytes"] / 1e6, x.peer["peak_bytes"] / 1e6]
        lines.append(line)
    if not found:
        return _alone(suite, rows)
    header = ["graph", "case", "gdsl, ms", "fastest peer", "its ms", "faster by"]
    header += ["repeating, ms", "faster by", "gdsl, MB", "peer, MB"]
    summaries = (_summary(label, own) for label, own in ratios.items())
    return "\n".join([table(header[: max(map(len, lines))], lines), "", *summaries])


def _alone(suite: str, rows: Sequence[Row]) -> str:
    lines = ([x["graph"], x["case"], x["system"], x["ms"]] for x in rows if "ms" in x)
    return table(["graph", "case", "system", "ms"], lines)


def _memory(suite: str, rows: Sequence[Row]) -> str:
    lines = (
        [x["case"], *(n / 1e6 for n in (peak, x["data_bytes"], peak - x["data_bytes"]))]
        for x in rows
        if (peak := x.get("peak_bytes"))
    )
    return table(["model", "peak, MB", "data, MB", "beyond the data, MB"], lines)


def _against_itself(suite: str, rows: Sequence[Row]) -> str:
    """Each case's later rows against its first."""
    first: dict[Any, Row] = {}
    lines = []
    for row in (row for row in rows if "ms" in row):
        base = first.setdefault((row["case"], suite == "threads" and row["graph"]), row)
        ratio = base["ms"] / row["ms"] if suite == "threads" else row["ms"] / base["ms"]
        if base is not row:
            what = f"{row['graph']}, {row['threads']} threads" if "threads" in row else row["graph"]
            lines.append([what, row["case"], base["ms"], row["ms"], f"{ratio:.2f}×"])
    if suite == "threads":
        return table(["graph", "case", "one thread, ms", "ms", "faster by"], lines)
    return table(["graph", "case", "a tenth of the edges, ms", "ms", "slower by"], lines)


def _kernels(suite: str, rows: Sequence[Row]) -> str:
    lines = []
    for row in (row for row in rows if "kernels" in row):
        speeds = sorted(k["bytes"] / k["ms"] / 1e6 for k in row["kernels"] if k["graph"])
        passes = f"{speeds[0]:.0f} to {speeds[-1]:.0f}"
        lines.append(
            [row["case"], row["graph_ms"], row["dense_ms"], passes, row["bandwidth"] / 1e9]
        )
    return table(["model", "graph, ms", "dense, ms", "edge passes, GB/s", "memory, GB/s"], lines)


def _edge_networks(suite: str, rows: Sequence[Row]) -> str:
    """A table for each kind of case, which is its first word."""
    kinds = collections.defaultdict(list)
    for row in (row for row in rows if "failed" not in row):
        kinds[row["case"].split()[0]].append(row)
    rate = next((row["flops"] / row["ms"] for row in kinds.pop("gemm", ())), math.nan)
    tables = (
        [] if math.isnan(rate) else [f"A large matrix product runs at {rate / 1e6:.0f} GFLOP/s."]
    )
    for kind, own in kinds.items():
        shown = {"memory": _peaks, "start": _starts, "growth": _growth}.get(kind)
        tables.append(shown(own) if shown else _against_peers(suite, own))
        speeds = [(x, x["flops"] / x["ms"]) for x in own if x.get("flops")]
        if speeds and not math.isnan(rate):
            lines = ([x["case"], x["flops"] / 1e9, s / 1e6, f"{s / rate:.0%}"] for x, s in speeds)
            tables.append(table(["case", "GFLOP needed", "gdsl, GFLOP/s", "of that rate"], lines))
    return "\n\n".join(tables)


def _peaks(rows: Sequence[Row]) -> str:
    eager = {x["case"]: x["peak_bytes"] for x in rows if x["system"] == "torch:eager"}
    lines = []
    for x in rows:
        share = f"{x['peak_bytes'] / eager[x['case']]:.0%}" if eager.get(x["case"]) else ""
        limit = x["limit"] / 1e6 if x.get("limit") else ""
        lines.append([x["case"], x["system"], limit, x["peak_bytes"] / 1e6, share])
    return table(["case", "system", "limit, MB", "peak above the data, MB", "of eager's"], lines)


def _starts(rows: Sequence[Row]) -> str:
    return table(
        ["case", "cache", "first step, s"], ([x["case"], x["cache"], x["ms"] / 1e3] for x in rows)
    )


def _growth(rows: Sequence[Row]) -> str:
    first: dict[str, float] = {}
    lines = []
    for x in rows:
        growth = x["ms"] / first.setdefault(x["case"], x["ms"])
        lines.append([x["case"], x["size"], x["ms"] / 1e3, f"{growth:.1f}×"])
    return table(["case", "size", "first step, s", "of the smaller's"], lines)


_TABLES = {
    "edges": _edge_networks,
    "memory": _memory,
    "scaling": _against_itself,
    "threads": _against_itself,
    "start": _alone,
    "kernels": _kernels,
}


def markdown(machine: Row, suites: Mapping[str, Sequence[Row]]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    lines = [f"{machine['processor']}; {versions}."]
    for suite, rows in suites.items():
        lines += ["", f"## {suite}", "", _TABLES.get(suite, _against_peers)(suite, rows)]
        failed = [f"- {_name(row)} failed: {row['failed']}" for row in rows if "failed" in row]
        lines += ["", *failed] if failed else []
    return "\n".join(lines)
