"""Detecting a table's title lines and header, as opposed to its first row of data."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from gdsl.errors import DataError
from gdsl.io.options import TextOptions
from gdsl.io.tables import words

if TYPE_CHECKING:
    from gdsl.io.tables.layout import Row

_NUMBER = re.compile(r"(?i)[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?inf(inity)?|true|false")
_MOST_TITLE_ROWS = 12


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def ragged(label: str, row: Row, width: int, advice: str = "") -> DataError:
    count = len(row.cells)
    return DataError(
        f"{label}, line {row.line} has {count} cell{'s' * (count != 1)}, but the table has "
        f"{width} column{'s' * (width != 1)}: {', '.join(row.cells)[:60]!r}.{advice}"
    )


class Top:
    """The first rows of a table."""

    def __init__(
        self, label: str, rows: list[Row], width: int, is_id: Callable[[str], bool] | None
    ) -> None:
        self.label, self.rows, self.is_id = label, rows, is_id
        first = rows[0].cells
        # In a short file, a header outvotes rows that differ from it.
        named = len(first) > 1 and all(map(words.is_known, first))
        self.width = (
            len(first) if named and any(rows[-1].cells[len(first) :][-1:] or "x") else width
        )

    def divide(
        self, options: TextOptions, count: Callable[[str], int]
    ) -> tuple[Row | None, int | None]:
        """The header, and the line of the first row of data. `count` finds a cell in the file."""
        if options.header is False:
            return None, self.rows[0].line
        at = 0 if options.skip_rows is not None else self._past_titles(count)
        row, below = self._fitted(self.rows[at]), self.rows[at + 1 :]
        if len(row.cells) != self.width:
            raise ragged(self.label, row, self.width, " If it is a title, pass --skip-rows.")
        if options.header or self._is_header(row, [r.cells for r in below], count):
            return row, below[0].line if below else None
        if at:
            advice = f" If it is a title, pass --skip-rows {row.line - 1}."
            if len(self.rows[0].cells) != self.width:
                raise ragged(self.label, self.rows[0], self.width, advice)
            raise DataError(f"{self.label}, line {self.rows[0].line} has empty cells.{advice}")
        return None, row.line

    def _fitted(self, row: Row) -> Row:
        """A header may differ from the rows in having a separator at its end."""
        cells, width = row.cells, self.width
        if len(cells) == width + 1 and not cells[-1]:
            return row._replace(cells=cells[:-1])
        if len(cells) == width - 1 > 1 and not self.rows[-1].cells[-1]:
            return row._replace(cells=[*cells, ""])
        return row

    def _past_titles(self, count: Callable[[str], int]) -> int:
        """The first row that may be a header. No row that looks like data is passed."""
        numeric = self._numeric_columns([row.cells for row in self.rows[len(self.rows) // 2 :]])
        first = None
        for at, row in enumerate(self.rows[:_MOST_TITLE_ROWS]):
            cells = self._fitted(row).cells
            if is_number(cells[0]) or (self.is_id and self.is_id(cells[0])):
                return at if first is None else first
            filled = [cell for cell in cells if cell]
            if len(cells) != self.width or (len(filled) == 1 < self.width and cells[0]):
                continue
            named = words.is_id_name(cells[0]) or all(map(words.is_known, filled[:2]))
            if first is not None and not numeric:
                # Among words, only an unmistakable header shows that what is above it is a title.
                named = all(words.core(cell) in words.KNOWN for cell in cells[:2])
                if any(count(cell) > 1 for cell in self.rows[at - 1].cells[:2] if cell):
                    break
            if named and cells[0] and not cells[0].endswith(":"):
                return at
            if numeric and not any(_is_text(cells[j]) for j in numeric):
                # Data, or a line such as `Rows:,120` above the header.
                if not cells[0].endswith(":"):
                    return at if first is None else first
            elif first is None:
                first = at
        return first or 0

    def _numeric_columns(self, rows: list[list[str]]) -> list[int]:
        rows = [row for row in rows if len(row) == self.width][-30:]
        numeric = []
        for j in range(self.width):
            cells = [row[j] for row in rows if row[j].casefold() not in words.MISSING]
            if 2 * sum(map(is_number, cells)) > len(cells):
                numeric.append(j)
        return numeric

    def _is_header(self, row: Row, below: list[list[str]], count: Callable[[str], int]) -> bool:
        verdict = self._verdict(row.cells, [r for r in below if len(r) == self.width], count)
        if verdict is None:
            raise DataError(
                f"{self.label}, line {row.line}: {', '.join(row.cells)[:60]!r} may be a header or "
                "a row. Say which: --header yes or --header no. Skip a title with --skip-rows."
            )
        return verdict

    def _verdict(
        self, cells: list[str], below: list[list[str]], count: Callable[[str], int]
    ) -> bool | None:
        """Whether the cells are a header, by the surest evidence there is."""
        if self.is_id and self.is_id(cells[0]):
            return None if all(words.core(cell) in words.KNOWN for cell in cells[:2]) else False
        counting = all(
            c.isdecimal() and len(c) < 20 and int(c) == int(cells[1]) + j
            for j, c in enumerate(cells[1:])
        )
        if not cells[0] and counting and cells[1:2] == ["0"]:
            return True  # as pandas names the columns of an array
        things = [words.thing(c) for c in cells[:8] if not re.search(r"\d", c)]
        is_pair = any(words.chooses(who, what) for who in things for what in things)
        if is_pair and not any(map(is_number, cells)) and all(count(c) < 2 for c in cells[:2] if c):
            return True  # as in `customer,product`
        if not below:
            return any(map(words.is_known, cells)) and not any(map(is_number, cells))
        numeric = self._numeric_columns(below)
        texts = [j for j in numeric if _is_text(cells[j])]
        numbers = [j for j in numeric if is_number(cells[j])]
        # `user1` above `user2` is an id, and `user1` above `alice` is a name.
        alike = [any(_shape(c) == _shape(r[j]) != r[j] for r in below) for j, c in enumerate(cells)]
        named = [j for j, cell in enumerate(cells) if words.is_known(cell) and not alike[j]]
        named = [0, 1] if [cell.lower() for cell in cells[:2]] == ["u", "v"] else named
        if named and (texts or (self.is_id and named[0] == 0)):
            return True
        if named[1:] and not numbers:  # but `start` and `end` may be vertices
            return (
                None if cells not in below and any(count(c) > 1 for c in cells[:2] if c) else True
            )
        if numbers and not texts:  # but `gene,2019,2020,2021` may be a header
            return (
                None if self.is_id and counting and len(cells) > 3 and _is_text(cells[0]) else False
            )
        recurs = any(count(cell) > 1 for cell in cells[:3] if _is_text(cell))
        if recurs or alike[0]:
            # A row, unless it also has a word where the others have a measurement.
            return None if texts and texts[-1] > 1 else False
        if texts:
            return True if len(texts) > len(numbers) else None
        if self.is_id and all(self.is_id(other[0]) for other in below[:9]):
            return True if named or any(count(r[-1]) > 1 for r in below[:9]) else None
        return None


def _is_text(cell: str) -> bool:
    return cell.casefold() not in words.MISSING and not is_number(cell)


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "\0", cell)
