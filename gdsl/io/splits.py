"""Splits of the labelled rows: seeded and stratified, or from three files."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io import ids as id_sets
from gdsl.io import sources
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.formats.arrays import first_split, read_npy
from gdsl.io.tables import words

if TYPE_CHECKING:
    from gdsl.io.options import Options

SHARES = (0.7, 0.15, 0.15)
_QUANTILES = 10


def checked_shares(given: Any) -> tuple[float, ...]:
    try:
        shares = [float(x) for x in (given.split(",") if isinstance(given, str) else given)]
    except (TypeError, ValueError):
        shares = []
    total = sum(shares)
    whole = math.isclose(total, 1, abs_tol=0.011) or math.isclose(total, 100)
    if len(shares) != 3 or not whole or min(shares) < 0:
        raise DataError(f"--split is {given!r}, not three shares that add up to 1: 0.7,0.15,0.15")
    return tuple(share / total for share in shares)


def names_files(given: Any) -> list[str] | None:
    """The three paths, where a split is given by files and not by shares."""
    parts = given.split(",") if isinstance(given, str) else given
    if not isinstance(parts, list | tuple) or len(parts) != 3:
        return None
    are_paths = all(
        isinstance(x, str | os.PathLike) and re.search(r"[^\W\de]", str(x)) for x in parts
    )
    return list(map(os.fspath, parts)) if are_paths else None


def settle(data: Dataset, options: Options) -> None:
    """The split that the options ask for, else the data's own, else a stratified one."""
    if data.y is None:
        return
    if files := names_files(options.split):
        parts = [_members(sources.open_single(x, options.max_bytes), data) for x in files]
        rows, counts = np.unique(np.concatenate(parts), return_counts=True)
        if (counts > 1).any():
            twice = _ids(data)[rows[counts.argmax()]]
            raise DataError(f"{', '.join(files)} list the id {id_sets.shown(twice)} twice.")
        for name, part in zip(SPLITS, parts):
            setattr(data, name, np.sort(part[data.labelled[part]]))
        data.notes.append(f"The split of the labelled rows comes from {', '.join(files)}.")
    elif data.train is None or options.split is not None:
        shares = options.split or SHARES
        data.train, data.val, data.test = stratified_split(data, shares, options.split_seed)
        data.notes.append(
            f"The labelled rows are split {', '.join(f'{share:.0%}' for share in shares)}, "
            f"stratified, with seed {options.split_seed}."
        )


def _ids(data: Dataset) -> np.ndarray:
    ids = data.graph_names if data.level == "graph" else data.ids
    return np.arange(len(data.y)) if ids is None else ids


def _members(source: sources.Source, data: Dataset) -> np.ndarray:
    """An `.npy` file of ids or a mask by id, or text with an id on each line."""
    ids, unit = _ids(data), "line"
    if source.content.startswith(b"\x93NUMPY"):
        array, unit = read_npy(source), "row"
        if array.dtype == bool:
            array = np.flatnonzero(first_split(array, len(ids)))
        cells = dict(enumerate(map(str, array.ravel().tolist()), 1))
    else:
        lines = source.as_utf8()[0].decode().split("\n")
        cells = {k: cell for k, line in enumerate(lines, 1) if (cell := line.strip('" \t\r'))}
        if words.is_id_name(cells.get(1, "")) and not id_sets.membership(ids)(cells[1]):
            del cells[1]
    named = id_sets.as_ids([re.sub(r"^(\d+)\.0$", r"\1", cell) for cell in cells.values()])
    rows = id_sets.Keyed(
        *np.unique(named, return_inverse=True), lambda k: f"{source.label}, {unit} {list(cells)[k]}"
    )
    return rows.located(ids, "in the data set")


def stratified_split(
    data: Dataset, shares: Sequence[float] = SHARES, seed: int = 0
) -> list[np.ndarray]:
    """The labelled rows, shared out so that each part has about the same mix of labels."""
    rows = np.flatnonzero(data.labelled)
    strata = _strata(np.asarray(data.y)[rows], data.label_type)
    shuffled = np.random.default_rng(seed).permutation(len(rows))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    parts: list[list[np.ndarray]] = [[rows[:0]] for _ in shares]
    owed = np.zeros(len(shares))
    for members in np.split(rows[order], np.flatnonzero(np.diff(strata[order])) + 1):
        sizes = _sizes(len(members), np.asarray(shares), owed)
        for part, piece in zip(parts, np.split(members, np.cumsum(sizes)[:-1])):
            part.append(piece)
    return [np.sort(np.concatenate(part)) for part in parts]


def _sizes(count: int, shares: np.ndarray, owed: np.ndarray) -> np.ndarray:
    """`owed` carries what rounding took, so that many small classes still fill every part."""
    sizes = np.floor(count * shares).astype(np.int64)
    # A rare class goes to training first, and to every part if it has the members.
    wanting = np.flatnonzero((sizes == 0) & (shares > 0))
    for part in wanting if count >= len(shares) else wanting[wanting == 0][:count]:
        sizes[part] = 1
    if sizes.sum() > count:
        sizes[sizes.argmax()] -= sizes.sum() - count
    owed += count * shares - sizes
    for _ in range(count - sizes.sum()):
        part = np.where(shares > 0, owed, -np.inf).argmax()
        sizes[part] += 1
        owed[part] -= 1
    return sizes


def _strata(y: np.ndarray, label_type: str) -> np.ndarray:
    if label_type == "classes" or not y.size:
        return y.ravel()
    y = np.nan_to_num(y.reshape(len(y), -1))
    if label_type == "regression":
        ranks = np.argsort(np.argsort(y[:, 0], kind="stable"))
        return ranks * min(_QUANTILES, len(y) // 20 + 1) // len(y)
    # Each row goes with the rarest label that it has.
    return np.where(y.any(1), np.where(y > 0, y.sum(0), np.inf).argmin(1), -1)
