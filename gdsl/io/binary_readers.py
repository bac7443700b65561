"""MATLAB files and workbooks, turned into a zip archive of `.npy` or CSV files.

Their readers are native code that a damaged file can crash, or make allocate without bound. So this
file runs as a script, in a process of its own, and imports nothing of gdsl.
"""

from __future__ import annotations

import contextlib
import csv
import datetime
import io
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

_MEMORY_TO_START = 2**30


def _matlab(content: bytes) -> Iterator[tuple[str, bytes]]:
    import numpy as np
    import scipy.io
    import scipy.sparse

    def arrays(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in variables.items():
            if scipy.sparse.issparse(value):
                for part in ("data", "indices", "indptr", "shape", "format"):
                    yield f"{name}_{part}", getattr(value, part)
            elif isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
                yield from arrays({key: value[key].item() for key in value.dtype.names})
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                yield name, value.ravel() if 1 in value.shape else value

    for name, array in arrays(scipy.io.loadmat(io.BytesIO(content), spmatrix=False)):
        np.save(stream := io.BytesIO(), array)
        yield f"{name}.npy", stream.getvalue()


def _workbook(content: bytes) -> Iterator[tuple[str, bytes]]:
    from python_calamine import CalamineWorkbook

    def text(cell: Any) -> Any:
        if isinstance(cell, datetime.date | datetime.time):
            return cell.isoformat()
        return int(cell) if isinstance(cell, float) and abs(cell) < 1e15 and cell % 1 == 0 else cell

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    for name in book.sheet_names:
        sheet = book.get_sheet_by_name(name)
        if rows := sheet.to_python():
            lines = io.StringIO("\n" * (sheet.start or (0,))[0])  # a line is then the sheet's row
            lines.seek(0, io.SEEK_END)
            csv.writer(lines, lineterminator="\n").writerows(map(text, row) for row in rows)
            yield f"{name}.csv", lines.getvalue().encode()


def _main(kind: str, most_bytes: int) -> None:
    with contextlib.suppress(
        ImportError, ValueError, OSError, OverflowError
    ):  # not on every system
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_TO_START + 4 * most_bytes,) * 2)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        for name, member in (_matlab if kind == "MATLAB" else _workbook)(sys.stdin.buffer.read()):
            zipped.writestr(name, member)
    sys.stdout.buffer.write(archive.getvalue())


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
