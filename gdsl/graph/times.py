"""Comparing times of two dtypes. NumPy converts both to a third, which may round or overflow."""

from __future__ import annotations

import bisect
from typing import Any

import numpy as np


def share_a_dtype(*arrays: np.ndarray) -> bool:
    """Whether their common dtype is sure to hold every time between each one's extremes."""
    common = np.result_type(*arrays)
    for times in arrays:
        if times.dtype == common or not len(times):
            continue
        ends = np.array([times.min(), times.max()])
        if common.kind == "M" and (ends.astype(common).astype(times.dtype) != ends).any():
            return False
        is_rounded = common.kind == "f" and times.dtype.kind != "f"
        if is_rounded and max(map(abs, ends.tolist())) > 2 ** (np.finfo(common).nmant + 1):
            return False
    return True


def count_earlier(times: np.ndarray, limits: np.ndarray, inclusive: bool) -> np.ndarray:
    """For each limit, how many of the sorted `times` lie before it, or at it if `inclusive`."""
    if not len(times):
        return np.zeros(len(limits), np.int64)
    if share_a_dtype(times[[0, -1]], limits):
        return np.searchsorted(times, limits, "right" if inclusive else "left")
    search: Any = bisect.bisect_right if inclusive else bisect.bisect_left
    return np.array([search(times, _exact(limit), key=_exact) for limit in limits], np.int64)


def _exact(time: Any) -> Any:
    if not isinstance(time, np.datetime64):
        return time.item()  # Python compares an int with a float exactly
    day = time.astype("datetime64[D]")
    return day, time - day
