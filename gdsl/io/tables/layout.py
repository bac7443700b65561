"""Finding a text table's comments and separator, and where its rows start.

Lines are only ever emptied, never removed, so that every row keeps its line number.
"""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gdsl.errors import DataError
from gdsl.io.options import TextOptions
from gdsl.io.sources import Source, line_at
from gdsl.io.tables import headers, words

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_MARKERS = ("#", "%", "//")
_MOST_COLUMNS = 100_000
_SAMPLE_ROWS = 200
_SAMPLE_BYTES = 2**18
_QUOTED = rb'"(?:[^"]|"")*+"'


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass
class Layout:
    content: bytes
    start: int  # where the first row of data is
    separator: str
    width: int
    names: list[str] | None
    comments: list[str]  # those above the table
    facts: list[str]

    def rows(self) -> Iterator[Row]:
        """The rows of data, slowly, for finding the line of a fault."""
        return _rows(self.content, self.start, self.separator)


def find_layout(
    source: Source, options: TextOptions, is_id: Callable[[str], bool] | None = None
) -> Layout:
    """`is_id` knows the ids that the table should hold, which tells a row from a header."""
    label = source.label
    content, encoding = source.as_utf8(options.encoding)
    start = _offset_of_line(content, (options.skip_rows or 0) + 1)
    separator = options.separator
    if told := re.compile(rb'(?i)"?sep=(.)"?\r?\n').match(content, start):  # as Excel writes it
        start, separator = told.end(), separator or told[1].decode()
    markers = _MARKERS if options.comment is None else (options.comment,) * bool(options.comment)
    separator = separator or _separator(label, _sample_lines(content, start, markers))
    content, start, comments, inner = _without_comments(
        label, content, start, separator, markers, options.comment is not None
    )
    content = _evenly_spaced(content, start, separator)

    try:
        found = (row for row in _rows(content, start, separator) if any(row.cells))
        rows = list(itertools.islice(found, _SAMPLE_ROWS))
    except csv.Error as error:
        raise DataError(f"{label} is not a table, or a quote is not closed: {error}.") from None
    if not rows:
        raise DataError(f"{label} holds no rows.")
    if (width := _usual_width([row.cells for row in rows])) > _MOST_COLUMNS:
        raise DataError(
            f"{label} has {width:,} columns, but a table has at most {_MOST_COLUMNS:,}. Are its "
            "line breaks missing? Wider features can be read from an .npz file."
        )
    top = headers.Top(label, rows, width, is_id)
    names, first = top.divide(options, lambda cell: _count_cells(content, start, separator, cell))
    facts = [f"separated by {_SEPARATORS.get(separator, repr(separator))}"]
    facts += [encoding] * (encoding not in ("ascii", "utf-8", "utf-8-sig"))
    facts.append("no header" if names is None else f"header on line {names.line}")
    if names is not None and names is not rows[0]:
        facts.append(f"the title on lines {rows[0].line} to {names.line - 1} skipped")
    if count := len(comments) + inner:
        facts.append(f"{count:,} comment line{'s' * (count > 1)}")
    cells = names.cells if names else _names_in_comment(comments, separator, top.width)
    if names is None and options.header is False:
        cells = None
    start = len(content) if first is None else _offset_of_line(content, first)
    return Layout(content, start, separator, top.width, cells, comments, facts)


def _rows(content: bytes, start: int, separator: str) -> Iterator[Row]:
    stream = io.BytesIO(content)
    stream.seek(start)
    reader = csv.reader(io.TextIOWrapper(stream, "utf-8", newline=""), delimiter=separator)
    first = line = line_at(content, start)
    for cells in reader:
        if cells:
            yield Row(line, [cell.strip() for cell in cells])
        line = first + reader.line_num


def _offset_of_line(content: bytes, line: int) -> int:
    offset = 0
    for _ in range(line - 1):
        if not (offset := content.find(b"\n", offset) + 1):
            return len(content)
    return offset


def _sample_lines(content: bytes, start: int, markers: tuple[str, ...]) -> list[str]:
    lines: list[str] = []
    marked: list[str] = []
    for match in re.compile(rb"[^\r\n]+").finditer(content, start):
        line = match[0].decode()
        if line.strip(" \t,;|"):
            (marked if line.lstrip().startswith(markers) else lines).append(line)
        read = match.end() - start
        if len(lines) >= _SAMPLE_ROWS or (read > _SAMPLE_BYTES and len(lines) + len(marked) > 20):
            break
    # What is quoted says nothing about the separator.
    text = re.sub(r'(?<![^\s,;|])"(?:[^"]|"")*+"', "q", "\n".join(lines or marked[-20:]))
    return text.split("\n")


def _usual_width(rows: list[list[str]]) -> int:
    counts = collections.Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width], width > 1), default=1)


def _separator(label: str, lines: list[str]) -> str:
    shares = {}
    for separator in _SEPARATORS:
        rows = [line.split(None if separator == " " else separator) for line in lines]
        if (width := _usual_width(rows)) > 1:
            shares[separator] = sum(len(row) == width for row in rows) / len(rows)
    spaced = shares.pop(" ", 0)
    # Spaces occur inside names, so they count only where nothing else separates.
    best = max(shares, key=shares.__getitem__, default=" " if spaced else ",")
    tokens = [line.split() for line in lines[len(lines) > 1 :]]
    if best == "\t" and spaced and all(headers.is_number(x) for row in tokens for x in row):
        return " " if any(" " in line.strip() for line in lines[1:]) else best
    if best == "," and spaced >= shares.get(",", 1):
        with_commas = [token for row in tokens for token in row if "," in token]
        if all(re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", token) for token in with_commas):
            if all(headers.is_number(row[0]) for row in tokens) or "," not in lines[0]:
                return " "
            raise DataError(
                f"{label}: the cells of {lines[-1][:60]!r} may be separated by commas, or by "
                "spaces with a decimal comma. Say which: --separator comma or --separator space."
            )
    return best


def _without_comments(
    label: str, content: bytes, start: int, separator: str, markers: tuple[str, ...], told: bool
) -> tuple[bytes, int, list[str], int]:
    """The text, where its table starts, the comments above that, and how many were within it."""
    if not markers:
        return content, start, [], 0
    marker = "|".join(markers).encode()
    rows = [
        line.split(separator.strip() or None) for line in _sample_lines(content, start, markers)
    ]
    width = _usual_width(rows)

    def is_comment(match: re.Match[bytes], above: bool) -> bool:
        # `#python,#numpy` may be an edge between two tags.
        text = match[0].decode().strip()
        split = [cell.strip() for cell in text.split(separator.strip() or None)]
        if re.match(words.SPREADSHEET_ERROR, text) or (above and re.match(r"#[,;|]", text)):
            return told
        if told or len(split) != width or not re.match(r"(#|%|//)[^\s#%]", text):
            return True
        if above and not any(map(headers.is_number, [split[0].lstrip("#%/"), *split[1:]])):
            tail = [row for row in rows if len(row) == width][-1:]
            if all(map(words.is_known, split[:2])) or (tail and headers.is_number(tail[0][0])):
                return True
        raise DataError(
            f"{label}, line {line_at(content, match.start())}: {text[:60]!r} may be a comment or "
            f"a row. Say which: --comment '{text[0] * (1 + (text[0] == '/'))}' or --comment none."
        )

    comments = []
    leading = re.compile(rb"[ \t]*(?:%b)[^\n]*\n?|\s*\n" % marker)
    while (match := leading.match(content, start)) and (
        not match[0].strip() or is_comment(match, True)
    ):
        comments += [match[0].decode().strip()] * bool(match[0].strip())
        start = match.end()
    if all(content.find(each[:1].encode(), start) < 0 for each in markers):
        return content, start, comments, 0

    quoted = rb"(?<![^\s,;|])" + _QUOTED + b"|" if b'"' in content else b""
    pieces, kept = [], 0
    for match in re.compile(rb"(?m)%b^[ \t]*(?:%b)[^\r\n]*" % (quoted, marker)).finditer(
        content, start
    ):
        if not match[0].startswith(b'"') and is_comment(match, False):
            pieces.append(content[kept : match.start()])
            kept = match.end()
    return b"".join([*pieces, content[kept:]]), start, comments, len(pieces)


def _evenly_spaced(content: bytes, start: int, separator: str) -> bytes:
    """One space between cells that spaces separate, and none before a cell's opening quote."""
    quoted = content.find(b'"', start) >= 0
    if separator != " ":
        if not quoted or b" " not in content or b' "' not in content:
            return content
        before = rb"(?m)(^|%b) *(%b)" % (re.escape(separator.encode()), _QUOTED)
        return content[:start] + re.sub(before, rb"\1\2", content[start:])
    body = content[start:]
    if quoted:
        body = re.sub(rb"(?<!\S)(%b)|[ \t]+" % _QUOTED, lambda match: match[1] or b" ", body)
    else:
        body = body.replace(b"\t", b" ")
        while b"  " in body:
            body = body.replace(b"  ", b" ")
    body = body.replace(b" \r", b"\r").replace(b" \n", b"\n").replace(b"\n ", b"\n")
    return content[:start] + body.strip(b" ")


def _count_cells(content: bytes, start: int, separator: str, cell: str) -> int:
    """How often a cell occurs, up to twice."""
    edge = re.escape(separator.encode())
    before = re.compile(rb'(?:^|[\n%b]) *"?\Z' % edge)
    matches = re.compile(rb'%b"? *(?=[\r\n%b]|\Z)' % (re.escape(cell.encode()), edge))
    whole = (
        match
        for match in matches.finditer(content, start)
        if before.search(content[max(start, match.start() - 16) : match.start()])
    )
    return len(list(itertools.islice(whole, 2)))


def _names_in_comment(comments: list[str], separator: str, width: int) -> list[str] | None:
    """SNAP and `numpy.savetxt` write the header as the last comment."""
    last = comments[-1].lstrip("#%/ \t") if comments else ""
    names = [name.strip() for name in last.split(separator.strip() or None)]
    named = len(names) == width and ":" not in last and words.is_known(names[0])
    return names if named else None
