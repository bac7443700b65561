"""Hashes, and counter-based random numbers, which do not depend on the timing of threads."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import DataError

_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # SplitMix64's


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def mixed(state: Any, value: Any) -> np.ndarray:
    """The int64 hash of a hash and one more integer."""
    bits = np.array(value, np.int64, ndmin=1) * _signed(_GOLDEN) ^ state
    words = bits.view(np.uint64)
    for shift, factor in _ROUNDS:
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return bits


def mix(name: str, state: str, value: str) -> str:
    """One line of kernel source that sets `name` to `mixed(state, value)`."""
    steps = [f"{name} = ({value}) * {_signed(_GOLDEN)} ^ {state}"]
    for shift, factor in _ROUNDS:
        logical = f"{name} >> {shift} & {(1 << 64 - shift) - 1}"
        steps.append(f"{name} = ({name} ^ {logical}) * {_signed(factor)}")
    return "; ".join(steps)


def uniform(name: str) -> str:
    """Kernel source for a float in [0, 1), from the hash `name`."""
    return f"(({name} & {2**53 - 1}) * {2.0**-53})"


def key_of(seed: Any) -> int:
    try:
        return int(np.random.default_rng(seed).integers(1 << 63))
    except (TypeError, ValueError):
        raise DataError(
            f"`seed` is {seed!r}. Give a whole number from 0, a NumPy generator, or None."
        ) from None


def table_size(entries: int) -> int:
    """A power of two that `entries` fill at most by half."""
    return 1 << (2 * entries).bit_length()
