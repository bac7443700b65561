"""Adjacency matrices in Matrix Market files. The row is the source."""

from __future__ import annotations

import io
import re
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io.dataset import Dataset
from gdsl.io.formats.arrays import from_adjacency
from gdsl.io.options import Options
from gdsl.io.sources import Source, line_at

_BANNER = rb"(?i)\s*%+ ?matrixmarket\s+matrix\s+(coordinate|array)\s+([\w-]+)\s+([\w-]+)[^\n]*\n"
_REAL = rb"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eEdD][-+]?\d++)?"  # Fortran writes 1.5D+02
_VALUES = {"pattern": b"", "integer": rb"[-+]?\d++(?:\.0*+)?", "real": _REAL, "double": _REAL}
_VALUES["unsigned-integer"] = _VALUES["integer"]  # SciPy's own addition
_MIRRORS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}


def is_matrix_market(source: Source) -> bool:
    head = source.content[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    return bool(re.match(rb"%+ ?matrixmarket", head)) or source.name.lower().endswith(".mtx")


def read(source: Source, options: Options) -> Dataset:
    label, content = source.label, source.as_utf8(options.text("edges").encoding)[0]
    if not (head := re.match(_BANNER, content)):
        raise DataError(f"{label} must start like `%%MatrixMarket matrix coordinate real general`.")
    form, field, symmetry = (word.decode().lower() for word in head.groups())
    sparse = form == "coordinate"
    if field not in _VALUES or (field == "pattern" and not sparse):
        raise DataError(f"{label} holds {field} numbers, which cannot be the weights of edges.")
    if symmetry not in _MIRRORS:
        raise DataError(f"{label} is {symmetry!r}, not {' or '.join(_MIRRORS)}.")
    above = re.compile(rb"(?:[ \t\r]*+(?:%[^\n]*+)?\n)*+").match(content, head.end())
    at = above.end() if above else head.end()
    numbers = rb"[ \t]*+%b[ \t\r]*+(?:\n|\Z)" % rb"[ \t]++".join([rb"\d{1,30}+"] * (2 + sparse))
    where = f"{label}, line {line_at(content, at)}"
    if not (sizes := re.compile(numbers).match(content, at)):
        raise DataError(f"{where} does not give the matrix's size.")
    rows, columns, *stored = map(int, sizes[0].split())
    source.limit.check_vertices(max(rows, columns), f"{where} claims {rows:,} by {columns:,},")
    if (mirror := _MIRRORS[symmetry]) and rows != columns:
        raise DataError(f"{where} claims a {symmetry} matrix that is not square.")
    entries = stored[0] if sparse else rows * (rows + mirror) // 2 if mirror else rows * columns
    if entries > len(content):
        raise DataError(
            f"{where} claims {entries:,} entries, more than {len(content):,} bytes can hold."
        )
    body = _plain_entries(label, content, sizes.end(), field, sparse)
    if sparse:
        top = (
            f"%%MatrixMarket matrix {form} {'pattern' if field == 'pattern' else 'real'} general\n"
        )
        top += "%\n" * (line_at(content, at) - 2) + f"{rows} {columns} {entries}\n"
        matrix = _coordinates(label, top.encode() + body + b"\n")
    elif len(values := np.array(body.split(), np.float64)) == entries:
        matrix = _array(values, rows, columns, mirror)
    else:
        raise DataError(f"{where} claims {entries:,} values, but {len(values):,} follow.")
    matrix = _mirrored(matrix, mirror, f"{label} is {symmetry}") if mirror else matrix
    data = from_adjacency(matrix, label, weighted=field != "pattern")
    data.name, data.format = source.stem, "Matrix Market"
    data.ids = np.arange(1, rows + 1) if rows == columns else None
    data.notes.append(f"{label}: {form} {field} {symmetry}. An edge runs from a row to a column.")
    return data


def _plain_entries(label: str, content: bytes, start: int, field: str, sparse: bool) -> bytes:
    # SciPy ignores the rest of a line after a number, so that it would read `2,5` as 2.
    cells = [rb"\d++"] * (2 * sparse) + [_VALUES[field]] * (field != "pattern")
    lines = rb"(?:[ \t]*+(?:%b[ \t]*+|%%[^\n]*+)?\r?(?:\n|\Z))*+" % rb"[ \t]++".join(cells)
    sound = re.compile(lines).match(content, start)
    if sound and sound.end() < len(content):
        text = content[sound.end() :][:60].partition(b"\n")[0].decode(errors="replace").strip()
        raise DataError(
            f"{label}, line {line_at(content, sound.end())}: {text!r} is not an entry of a "
            f"{field} matrix, which has {len(cells)} plain numbers."
        )
    body = content[start:].translate(bytes.maketrans(b"dD", b"ee"), b"+")
    return re.sub(rb"%[^\n]*", b"", body) if b"%" in body else body


def _coordinates(label: str, content: bytes) -> Any:
    from scipy.io import mmread  # which takes a while to load

    try:
        return scipy.sparse.coo_matrix(mmread(io.BytesIO(content), spmatrix=False))
    except (ValueError, OverflowError) as error:
        raise DataError(f"{label}, {str(error)[:1].lower()}{str(error)[1:]}") from None


def _array(values: np.ndarray, rows: int, columns: int, mirror: int) -> Any:
    """The values run down the columns. SciPy's reader crashes on a matrix without rows."""
    if mirror:
        column, row = np.triu_indices(rows, int(mirror < 0))
    else:
        column, row = np.divmod(np.arange(len(values)), max(rows, 1))
    kept = np.flatnonzero(values)
    kept = kept[np.argsort(row[kept], kind="stable")]
    return scipy.sparse.coo_matrix((values[kept], (row[kept], column[kept])), (rows, columns))


def _mirrored(matrix: Any, sign: int, claim: str) -> Any:
    """The format stores the lower triangle. Files with the upper, or a mix, mean the same."""
    row, column, values, count = matrix.row, matrix.col, matrix.data, np.int64(matrix.shape[0])
    lower, upper = row > column, row < column
    if lower.any() and upper.any():
        both = np.intersect1d((row * count + column)[lower], (column * count + row)[upper])
        if len(both):
            i, j = (1 + x for x in divmod(both[0], count))
            raise DataError(
                f"{claim}, so an entry stands for its mirror too, but it lists both {i} {j} and "
                f"{j} {i}. If it holds the whole matrix, write `general` in its first line."
            )
    off = lower | upper
    if sign < 0 and values[~off].any():
        raise DataError(f"{claim}, but it has an entry on its diagonal.")
    places = np.append(row, column[off]), np.append(column, row[off])
    return scipy.sparse.coo_matrix((np.append(values, sign * values[off]), places), matrix.shape)
