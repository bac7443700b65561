"""Seeded, stratified splits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io.dataset import Dataset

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
