"""An explanation as HTML, with no scripts and nothing to fetch."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from gdsl.errors import SourceLine
from gdsl.frontend.inspect import text_reports

if TYPE_CHECKING:
    from gdsl.frontend.inspect.explanation import Explanation, KernelReport

_STYLE = """
.gdsl { font: 14px/1.45 system-ui, sans-serif; color: #1d2430; background: #fff;
  padding: 4px 16px; }
.gdsl h1 { font-size: 20px; } .gdsl h2 { font-size: 16px; margin: 20px 0 6px; }
.gdsl pre { font: 12px/1.45 ui-monospace, monospace; margin: 0; padding: 10px;
  white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f7f9; border-radius: 6px; }
.gdsl .pair { display: grid; grid-template-columns: minmax(0, 1fr) minmax(0, 1fr); gap: 16px; }
@media (max-width: 800px) { .gdsl .pair { grid-template-columns: minmax(0, 1fr); } }
.gdsl .quiet, .gdsl .linenos { color: #66707f; } .gdsl .linenos { padding-right: 10px; }
.gdsl .hll { background: #fff1bf; display: block; } .gdsl li { margin-bottom: 4px; }
.gdsl p { margin: 4px 0; } .gdsl .flow { overflow-x: auto; } .gdsl summary { cursor: pointer; }
.gdsl svg text { font: 12px ui-monospace, monospace; fill: #1d2430; }
"""
_FILLS = {"advance": "#d8ebff", "scan": "#d8ebff", "edges": "#d8ebff", "dense": "#ffe6cc"}
_BOX_WIDTH, _BOX_HEIGHT, _ROW_HEIGHT, _CHARACTERS = 470, 56, 76, 62


def page(explanation: Explanation) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(explanation.name)} - gdsl</title></head>"
        f"<body>{fragment(explanation)}</body></html>\n"
    )


def fragment(explanation: Explanation) -> str:
    kernels = explanation.kernels
    lines = sorted({line for kernel in kernels for line in kernel.lines})
    notes = "".join(
        f"<li><b>{action}</b> {escape(text)} "
        f"<span class=quiet>{escape(text_reports.place(line))}</span></li>"
        for action, text, line in explanation.notes
    )
    colours = HtmlFormatter().get_token_style_defs(".gdsl")
    return (
        f"<style>{''.join(colours)}{_STYLE}</style><div class=gdsl>"
        f"<h1>{escape(text_reports.summary(explanation))}</h1><div class=pair>"
        f"<div><h2>Your code</h2>{_listing(lines, marked=False)}"
        f"<h2>What the compiler did</h2><ul>{notes or '<li>Nothing needed moving.</li>'}</ul></div>"
        f"<div><h2>Dataflow</h2><div class=flow>{_dataflow(kernels)}</div></div></div>"
        + "".join(_kernel(number, kernel) for number, kernel in enumerate(kernels, 1))
        + f"<h2>IR</h2><pre>{escape(explanation.ir)}</pre></div>"
    )


def _code(text: str, **options: object) -> str:
    return highlight(text, PythonLexer(stripnl=False), HtmlFormatter(**options))


def _listing(lines: Sequence[SourceLine], marked: bool) -> str:
    """The functions that hold `lines`."""
    blocks: dict[tuple[str, int], tuple[list[str], list[int]]] = {}
    for line in lines:
        known = (
            key
            for key, (text, _) in blocks.items()
            if key[0] == line.file and 0 <= line.number - key[1] < len(text)
        )
        if (key := next(known, None)) is None:
            first, text = _function_around(line)
            blocks[key := (line.file, first)] = text, []
        blocks[key][1].append(line.number - key[1] + 1)
    return "".join(
        f"<p class=quiet>{escape(text_reports.place(SourceLine(file, first, '', '')))}</p>"
        + _code("".join(text), linenos="inline", linenostart=first, hl_lines=used * marked)
        for (file, first), (text, used) in blocks.items()
    )


def _function_around(line: SourceLine) -> tuple[int, list[str]]:
    text = linecache.getlines(line.file)
    if len(text) >= line.number and text[line.number - 1].strip() == line.text:
        for first in range(1, line.number + 1):  # the outermost, as an inner one reads poorly alone
            if text[first - 1].lstrip().startswith("def "):
                block = list(inspect.getblock(text[first - 1 :]))
                if first + len(block) > line.number:
                    return first, block
    return line.number, [f"{line.text}\n"]


def _kernel(number: int, kernel: KernelReport) -> str:
    facts = {
        "reads": ", ".join(map(str, kernel.reads)),
        "writes": ", ".join(map(str, kernel.writes)),
        **kernel.details,
    }
    listed = "".join(
        f"<p><b>{escape(name)}</b> {escape(str(value))}</p>" for name, value in facts.items()
    )
    title = (
        f"{number}. {escape(kernel.name)} <span class=quiet>{text_reports.purpose(kernel)}</span>"
    )
    return (
        f'<h2 id="kernel-{number}">{title}</h2><div class=pair>'
        f"<div>{listed}{_listing(kernel.lines, marked=True)}</div>"
        f"<div>{_code(text_reports.code(kernel))}</div></div>"
    )


def _dataflow(kernels: Sequence[KernelReport]) -> str:
    """Kernels from top to bottom, with an arrow for each array that one passes to another."""
    maker = {array.name: i for i, kernel in enumerate(kernels) for array in kernel.writes}
    shapes, reach = [], 0
    for i, kernel in enumerate(kernels):
        top = i * _ROW_HEIGHT + 1
        texts = [
            f"{i + 1}. {kernel.name}",
            "in  " + ", ".join(array.name for array in kernel.reads),
            "out " + ", ".join(map(str, kernel.writes)),
        ]
        shapes.append(
            f'<a href="#kernel-{i + 1}"><rect x="1" y="{top}" rx="6" '
            f'width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" '
            f'fill="{_FILLS.get(kernel.kind, "#eef0f3")}" stroke="#9aa3b0"/>'
        )
        for row, text in enumerate(texts):
            short = text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 1]}…"
            weight = "normal" if row else "bold"
            shapes.append(
                f'<text x="10" y="{top + 17 + 16 * row}" font-weight="{weight}">'
                f"{escape(short)}</text>"
            )
        shapes.append("</a>")
        for source in sorted({maker[array.name] for array in kernel.reads if array.name in maker}):
            start, bulge = source * _ROW_HEIGHT + _BOX_HEIGHT, min(24 * (i - source), 200)
            reach, right = max(reach, bulge), _BOX_WIDTH + 2
            bend = f"{right + bulge} {start} {right + bulge} {top + 14}"
            path = f"M{right} {start - 14}C{bend} {right} {top + 20}"
            path = f"M{_BOX_WIDTH // 2} {start + 1}V{top}" if source == i - 1 else path
            shapes.append(
                f'<path d="{path}" fill="none" stroke="#66707f" marker-end="url(#gdsl-tip)"/>'
            )
    tip = (
        '<marker id="gdsl-tip" markerWidth="8" markerHeight="8" refX="8" refY="4" orient="auto">'
        '<path d="M0 0L8 4L0 8z" fill="#66707f"/></marker>'
    )
    size = f'width="{_BOX_WIDTH + reach + 4}" height="{len(kernels) * _ROW_HEIGHT}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" aria-label="Dataflow">'
        f"{tip}{''.join(shapes)}</svg>"
    )
