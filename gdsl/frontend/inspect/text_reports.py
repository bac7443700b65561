"""An explanation and a profile as plain text."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gdsl.errors import SourceLine

if TYPE_CHECKING:
    from gdsl.frontend.inspect.explanation import Explanation, KernelReport, Profile

KINDS = {
    "advance": "one pass over each row's edges",
    "scan": "a running value along each row's edges",
    "functor": "the functor's statements, in order, with atomic updates",
    "edges": "once for each edge",
    "rows": "once for each row",
    "dense": "a dense product",
    "global": "once, on values with no rows",
}


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} GB"


def place(line: SourceLine | None) -> str:
    return f"{os.path.basename(line.file)}:{line.number}" if line else ""


def summary(explanation: Explanation) -> str:
    count = len(explanation.kernels)
    return (
        f"{explanation.name} on {explanation.device}: {count} kernel{'s' * (count != 1)}, "
        f"{size_text(explanation.peak_bytes)} of planned memory"
    )


def purpose(kernel: KernelReport) -> str:
    return KINDS[kernel.kind] + ", only for a new graph" * kernel.once


def code(kernel: KernelReport) -> str:
    if kernel.repeats is None:
        return kernel.source
    return f"# The code of kernel {kernel.repeats + 1}, on other arrays."


def chunks(explanation: Explanation) -> list[str]:
    """How a call under a memory limit, or on a ring, is cut up."""
    if (plan := explanation.streaming) is None:
        return []
    lines = [
        f"{g.edges}: a {g.shape[0]} × {g.shape[1]} grid, {g.chunks} chunks" for g in plan.grids
    ]
    if plan.limit:
        moved, limit = size_text(plan.bytes_moved), size_text(plan.limit)
        lines.append(f"{moved} moved in {plan.phases} phases, within a limit of {limit}")
    if plan.ranks > 1:
        lines.append(f"{size_text(plan.bytes_sent)} of rows sent by this one of {plan.ranks} ranks")
    return lines


def _section(title: str, lines: Iterable[str]) -> str:
    return f"{title}\n" + textwrap.indent("\n".join(lines), "  ")


def explanation_text(explanation: Explanation) -> str:
    decisions = []
    for action, text, line in explanation.notes:
        decisions += [f"{action}: {text}", *([f"    {place(line)}  {line.text}"] if line else [])]
    sections = [summary(explanation)]
    sections += [_section("Chunks", chunks(explanation))] if explanation.streaming else []
    sections += [_section("IR", explanation.ir.splitlines())]
    sections += [_section("Decisions", decisions)] if decisions else []
    for number, kernel in enumerate(explanation.kernels, 1):
        facts = {"reads": kernel.reads, "writes": kernel.writes}
        lines = [
            f"{name}: {', '.join(map(str, arrays))}" for name, arrays in facts.items() if arrays
        ]
        lines += [f"{name}: {value}" for name, value in kernel.details.items()]
        title = f"Kernel {number}: {kernel.name} ({purpose(kernel)})"
        sections.append(_section(title, [*lines, "", *code(kernel).splitlines()]))
    return "\n\n".join(sections)


def profile_text(profile: Profile) -> str:
    width = max((len(kernel.name) for kernel in profile.kernels), default=6)
    lines = [f"{'kernel':{width}}  work        ms  share     GB/s  GFLOP/s  lines"]
    for kernel in profile.kernels:
        places = [place(line) for line in kernel.lines]
        more = ", ..." * (len(places) > 3)
        rate = f"{kernel.flops / kernel.seconds / 1e9:.1f}" if kernel.flops else ""
        lines.append(
            f"{kernel.name:{width}}  {'graph' if kernel.is_graph_work else 'dense'} "
            f"{kernel.seconds * 1e3:8.3f}  {kernel.seconds / profile.seconds:5.0%} "
            f"{kernel.bytes / kernel.seconds / 1e9:8.1f} {rate:>8}  {', '.join(places[:3])}{more}"
        )
    total = (
        f"{profile.name} on {profile.device}: {profile.seconds * 1e3:.3f} ms, of which graph "
        f"{profile.graph_seconds * 1e3:.3f} and dense {profile.dense_seconds * 1e3:.3f}"
    )
    if profile.gemm_rate:
        total += (
            f"\nIts products run at {profile.flops / profile.seconds / 1e9:.0f} GFLOP/s over that "
            f"time. A large product runs at {profile.gemm_rate / 1e9:.0f} here."
        )
    return "\n".join([*lines, total])
