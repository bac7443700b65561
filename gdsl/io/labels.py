"""Interpreting an array of labels as classes, multi-label rows or regression targets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io.dataset import UNLABELLED, Dataset
from gdsl.io.options import Options

_FEW_CLASSES = 20


class Labels(NamedTuple):
    y: np.ndarray
    type: str
    names: tuple[str, ...]

    def give_to(self, data: Dataset, rows: np.ndarray | None = None, count: int = 0) -> None:
        """`rows` says which of `count` vertices or graphs each label belongs to."""
        data.y, data.label_type, data.class_names = self
        if rows is not None:
            none = UNLABELLED if self.type == "classes" else np.nan
            data.y = np.full((count, *self.y.shape[1:]), none, self.y.dtype)
            data.y[rows] = self.y
        data.schema["labels"] = {"type": self.type, "names": list(self.names)}


def wanted_type(options: Options) -> str | None:
    return options.schema.get("labels", {}).get("type") or options.label_type


def inferred_type(values: np.ndarray, what: str) -> str:
    """`values` has a column for each target, and NaN for none."""
    known = np.unique(values[~np.isnan(values)])
    if values.shape[1] > 1:
        return "multilabel" if np.isin(known, (0, 1)).all() else "regression"
    if (known != np.floor(known)).any():
        return "regression"
    if len(known) > 2 and known[0] == -1 and known[1] == 0:
        raise DataError(
            f"In {what}, -1 may be a class or may mean no label. Pass --unlabelled=-1, or "
            "--label-type classes, or --label-type regression."
        )
    repeated = 2 * len(known) <= np.count_nonzero(~np.isnan(values))
    counted = len(known) > 0 and known[0] in (0, 1) and known[-1] - known[0] == len(known) - 1
    few = len(known) <= _FEW_CLASSES
    if len(known) <= 2 or sum(map(bool, (counted, few, repeated))) >= 2:
        return "classes"
    raise DataError(
        f"{what} holds {len(known):,} different whole numbers, from {known[0]:g} to {known[-1]:g}, "
        "which may be classes or amounts. Pass --label-type classes or --label-type regression."
    )


def are_names(distinct: int, count: int) -> bool:
    """Whether that many different words among `count` name their rows, and are no classes."""
    return distinct > 2 and distinct > 0.75 * count


def class_name(value: Any) -> str:
    return str(int(value)) if value == int(value) else repr(float(value))


def as_texts(array: np.ndarray, what: str) -> np.ndarray:
    """Bytes are taken for UTF-8."""
    try:
        if array.dtype.kind == "U":  # a damaged file may hold what is no character
            array.astype(array.dtype.newbyteorder("<")).tobytes().decode("utf-32-le")
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)
    except (ValueError, TypeError) as error:
        raise DataError(f"{what} does not hold text: {error}.") from None


def from_array(
    given: Any, what: str, options: Options, names: Sequence[str] | None = None
) -> Labels:
    """Labels from a format of arrays, where integers are classes from 0 and -1 is none."""
    y = np.asarray(given)
    kind = wanted_type(options)
    if y.dtype.kind in "USO" and y.ndim == 1:
        texts = as_texts(y, what)
        found, codes = np.unique(texts, return_inverse=True)
        blank = int(len(found) > 0 and found[0] == "")
        return _as_before(
            Labels(codes - blank, "classes", tuple(found[blank:].tolist())), what, options
        )
    if y.dtype.kind not in "fiub" or y.ndim not in (1, 2) or y.shape[1:] == (0,):
        raise DataError(f"{what} has shape {y.shape} and type {y.dtype}, which labels cannot have.")
    values = (y[:, None] if y.ndim == 1 else y).astype(np.float64)
    if (np.abs(values) > np.finfo(np.float32).max).any():
        raise DataError(f"{what} holds a label that is infinite.")
    if kind is None:
        integers = y.dtype.kind != "f" and values.shape[1] == 1
        kind = "classes" if integers else inferred_type(values, what)
    known = values[~np.isnan(values)]
    if kind == "multilabel" and not np.isin(known, (0, 1)).all():
        raise DataError(f"{what} holds values other than 0 and 1, so it is not multilabel.")
    if kind != "classes":
        columns = tuple(map(str, range(values.shape[1]))) if values.shape[1] > 1 else ("target",)
        return Labels(values.astype(np.float32), kind, columns if names is None else tuple(names))
    if values.shape[1] > 1:
        if (np.nansum(values, 1) > 1).any() or not np.isin(known, (0, 1)).all():
            raise DataError(f"{what} has {values.shape[1]} columns, which are not one-hot classes.")
        values = np.where((values == 1).any(1), (values == 1).argmax(1), np.nan)
    values = values.ravel()
    if set(np.unique(known)) != {-1, 1}:
        values[values == UNLABELLED] = np.nan
    labelled = ~np.isnan(values)
    found = np.unique(values[labelled])
    if names is not None:
        if not np.isin(found, np.arange(len(names))).all():
            raise DataError(f"{what} holds classes beyond its {len(names)} class names.")
        found = np.arange(len(names))
    elif len(found) and (found % 1 == 0).all() and 0 <= found[0] <= found[-1] < len(values) + 1000:
        found = np.arange(found[-1] + 1)  # they keep their numbers, even if some are absent
    codes = np.where(labelled, np.searchsorted(found, values), UNLABELLED)
    labels = Labels(codes, kind, tuple(map(class_name, found) if names is None else names))
    return _as_before(labels, what, options)


def _as_before(labels: Labels, what: str, options: Options) -> Labels:
    """With the class numbers of the schema's data set."""
    if (names := options.schema.get("labels", {}).get("names")) is None:
        return labels
    place = {name: k for k, name in enumerate(names)}
    for k in np.unique(labels.y[labels.y >= 0]):
        if labels.names[k] not in place:
            raise DataError(f"{what} has the class {labels.names[k]!r}, which is a new one.")
    moved = np.array([*(place.get(name, UNLABELLED) for name in labels.names), UNLABELLED])
    return Labels(moved[labels.y], labels.type, tuple(names))
