"""Writing a CSV file whose text a spreadsheet does not run, and which gdsl reads back the same."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gdsl.errors import DataError, reporting_os_errors
from gdsl.native.files import write_atomically

# Text that starts like this gets an apostrophe in front, and the table reader takes one away.
FORMULA = r"'*\s*[=+\-@]"
_FORMULA = re.compile(FORMULA)
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[,;|"\s]|^[#%]')


def write_csv(
    path: str | os.PathLike[str], columns: Mapping[str, Any] | Iterable[tuple[str, Any]]
) -> None:
    """Write named columns of equal length. Floats keep every digit, and NaN is left empty."""
    pairs = list(columns.items() if isinstance(columns, Mapping) else columns)
    cells = [[_text(name), *_cells(values)] for name, values in pairs]
    if len({len(column) for column in cells}) > 1:
        raise DataError(f"The columns for {path} differ in length.")
    content = "".join(",".join(row) + "\n" for row in zip(*cells)).encode()
    with reporting_os_errors(f"write {path}"):
        write_atomically(Path(path), content)


def _cells(values: Any) -> list[str]:
    array = np.asarray(values)
    if array.dtype.kind == "f":
        return np.where(np.isnan(array), "", array.astype(str)).tolist()
    if array.dtype.kind in "iub":
        return array.astype(str).tolist()
    return [_text(str(value)) for value in array.tolist()]


def _text(value: str) -> str:
    if _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value):
        value = "'" + value
    return '"' + value.replace('"', '""') + '"' if _NEEDS_QUOTES.search(value) else value
