"""The counter-based generator behind dropout.

A draw is a hash of a key, the row's original id and the dense column. No state is carried from one
draw to the next, so the backward pass regenerates a mask, and every schedule and device agrees.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.ir.core import INT32
from gdsl.ir.elementwise import Elementwise

_BITS = 24  # what a float32 holds exactly


def _scramble(x: np.ndarray, shifts: Sequence[int], factors: Sequence[int]) -> np.ndarray:
    for shift, factor in zip(shifts, [*factors, 1]):
        x = (x ^ (x >> shift)) * x.dtype.type(factor)
    return x


def _stream(key: np.ndarray, row: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, cut to 32 bits."""
    mixed = key.astype(np.uint64) + row.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return _scramble(mixed, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)).astype(INT32)


def _bits(stream: np.ndarray, column: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser, cut to its top `_BITS`."""
    mixed = stream.astype(np.uint32) ^ (column.astype(np.uint32) * np.uint32(0x9E3779B9))
    return _scramble(mixed, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35)) >> (32 - _BITS)


random_stream = Elementwise("random_stream", _stream, dtype=INT32)
random_bits = Elementwise("random_bits", _bits, dtype=INT32)


def threshold(probability: Any) -> Any:
    """The draws below this occur with the given probability."""
    return round(probability * 2**_BITS)


def draws(key: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """What the two ops give, for use outside a program."""
    return _bits(_stream(np.array([key]), rows), columns)
