"""Times, held as int64 or float64 and never rounded. A date is an int64 of nanoseconds."""

from __future__ import annotations

import datetime
import math
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.graph.host_views import as_array

INTEGERS, FLOATS, DATES = np.dtype("int64"), np.dtype("float64"), np.dtype("datetime64[ns]")
_INT64_END = 2.0**63
_LAST_INTEGER = 2**63 - 1


def checked_times(name: str, values: Any) -> np.ndarray:
    """One time or many, as a new flat array of INTEGERS, FLOATS or DATES."""
    try:
        times = np.array(as_array(values, name), ndmin=1)
    except ValueError as error:
        raise DataError(f"`{name}` is not a flat list of times: {error}") from None
    if times.ndim != 1:
        raise DataError(f"`{name}` must be a flat list of times, but its shape is {times.shape}.")
    if times.dtype == object and all(isinstance(time, datetime.date) for time in times):
        times = np.array([_date(time) for time in times], "datetime64")
    if times.dtype.kind in "iu":
        if times.dtype == np.uint64:
            refuse(name, times, times > _LAST_INTEGER, "integer times must fit in int64")
        return times.astype(INTEGERS, copy=False)
    if times.dtype.kind == "f":
        refuse(name, times, np.isnan(times), "a time cannot be NaN")
        floats = times.astype(FLOATS) + 0.0  # so that -0.0 and 0.0 have the same bits
        if isinstance(values, (list, tuple)) or times.itemsize > 8:
            given = np.array(values, object, ndmin=1)
            refuse(name, given, given != floats.astype(object), "a float64 cannot hold it exactly")
        return floats
    if times.dtype.kind == "M":
        refuse(name, times, np.isnat(times), "a time cannot be NaT")
        years = times.astype("datetime64[Y]").view(INTEGERS) + 1970
        refuse(name, times, (years < 1678) | (years > 2261), "dates run from 1678 to 2261")
        dates = times.astype(DATES)
        refuse(name, times, dates.astype(times.dtype) != times, "dates are in whole nanoseconds")
        return dates
    raise DataTypeError(
        f"`{name}` must hold int64, float64 or datetime64 times, but its dtype is {times.dtype}."
    )


def _date(time: Any) -> np.datetime64:
    if getattr(time, "tzinfo", None):
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    # A pandas Timestamp has nanoseconds, which NumPy would drop.
    return time.to_datetime64() if hasattr(time, "to_datetime64") else np.datetime64(time)


def refuse(name: str, values: np.ndarray, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        position = int(wrong.argmax())
        raise DataError(f"`{name}[{position}]` is {values[position]}, but {reason}.")


def require_comparable(name: str, times: np.ndarray, kind: np.dtype) -> None:
    if len(times) and (times.dtype == DATES) != (kind == DATES):
        given, held = ("numbers", "dates") if kind == DATES else ("dates", "numbers")
        raise DataTypeError(f"`{name}` holds {given}, but this graph's times are {held}.")


def numbers(times: np.ndarray) -> np.ndarray:
    return times.view(INTEGERS) if times.dtype == DATES else times


def rounded_up(times: np.ndarray, kind: np.dtype) -> np.ndarray:
    """For each time, the least of `kind` that is no earlier. The same events lie before both."""
    if times.dtype == kind or not len(times):
        return times.astype(kind, copy=False)
    if kind == INTEGERS:
        beyond = times >= _INT64_END
        whole = np.ceil(np.where(beyond, 0, np.maximum(times, -_INT64_END))).astype(INTEGERS)
        return np.where(beyond, _LAST_INTEGER, whole)
    floats = times.astype(FLOATS)
    return np.where(rounded_up(floats, INTEGERS) < times, np.nextafter(floats, math.inf), floats)


def inexact(times: np.ndarray, kind: np.dtype) -> np.ndarray:
    """Which times `kind` cannot hold."""
    if times.dtype == kind or not len(times):
        return np.zeros(len(times), bool)
    converted = rounded_up(times, kind)
    floats = times if kind == INTEGERS else converted
    return (rounded_up(converted, times.dtype) != times) | (floats >= _INT64_END)


def fingerprints(times: np.ndarray) -> np.ndarray:
    """An int64 for each time, the same for 12 and 12.0."""
    if times.dtype != FLOATS:
        return times.view(INTEGERS)
    return np.where(inexact(times, INTEGERS), times.view(INTEGERS), rounded_up(times, INTEGERS))
