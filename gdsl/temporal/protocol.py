"""How temporal link prediction is measured: the split, the negatives, and the EdgeBank baseline.

It follows "Towards Better Evaluation for Dynamic Link Prediction" (Poursafaei et al. 2022).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.io.formats.events import Events, Pairs

BLOCK = 200  # the published figures are taken on this many events at a time
WINDOW = 0.15  # the share of the past that EdgeBank's forgetful form remembers
_ONE_HELD_OUT_IN = 10


class Split(NamedTuple):
    """The events of each period, by their place in the stream."""

    train: np.ndarray  # without those that touch a held-out vertex
    val: np.ndarray
    test: np.ndarray
    inductive: np.ndarray  # for each event of the stream, whether it touches one


def split_by_time(events: Events, shares: Sequence[float], seed: int) -> Split:
    """Events at one time stay together. One vertex in each ten that appear is held out."""
    src, dst, time = events.pairs
    counts = np.rint(np.cumsum(shares[:2]) * len(events)).astype(int)
    cuts = [np.searchsorted(time, time[count - 1], "right") if count else 0 for count in counts]
    train, val, test = np.split(np.arange(len(events)), cuts)
    for name, share, part in zip(("validation", "test"), shares[1:], (val, test)):
        if share and not len(part):
            raise DataError(
                f"{events.name} has too few different times ({len(np.unique(time)):,}) to leave "
                f"any for the {name} period. Is the time column right? See --split too."
            )
    tens, places = np.divmod(np.arange(events.num_vertices), _ONE_HELD_OUT_IN)
    held_out = (
        places == np.random.default_rng(seed).integers(0, _ONE_HELD_OUT_IN, tens[-1] + 1)[tens]
    )
    inductive = (held_out[src] | held_out[dst]) & (len(test) > 0)
    train = train[~inductive[train]]
    if len(np.unique(dst[train])) < 2:
        raise DataError(
            f"The {len(train):,} events that are left to train on have fewer than two different "
            "targets, so there is no link to predict."
        )
    return Split(train, val, test, inductive)


def random_negatives(true: Pairs, targets: np.ndarray, rng: np.random.Generator) -> Pairs:
    """Each event's source and time, with any other of `targets`, which are sorted and distinct."""
    drawn = rng.integers(len(targets) - 1, size=len(true.dst))
    return true._replace(dst=targets[drawn + (targets[drawn] >= true.dst)])


class Memory:
    """When each ordered pair of a stream met."""

    def __init__(self, events: Events) -> None:
        self._events, self._vertices = events.pairs, events.num_vertices
        self._keys = self._key(events.pairs)
        self._distinct, first, pair = np.unique(self._keys, return_index=True, return_inverse=True)
        self._in_order = np.sort(first)
        self._meetings = np.sort(pair * len(events) + np.arange(len(events)))

    def _key(self, pairs: Pairs) -> np.ndarray:
        return pairs.src.astype(np.int64) * self._vertices + pairs.dst

    def edgebank(self, pairs: Pairs, share: float = 1.0) -> np.ndarray:
        """1 for a pair that met in the latest `share` of the events before its time, and else 0."""
        keys, earlier = self._key(pairs), np.searchsorted(self._events.time, pairs.time)
        pair = np.searchsorted(self._distinct, keys).clip(max=len(self._distinct) - 1)
        window = pair * len(self._keys) + [((1 - share) * earlier).astype(np.int64), earlier]
        low, high = np.searchsorted(self._meetings, window)
        return ((self._distinct[pair] == keys) & (low < high)).astype(np.float32)

    def historical_negatives(
        self, ids: np.ndarray, otherwise: Pairs, rng: np.random.Generator
    ) -> Pairs:
        """For each event of a period, a pair that met before its block and not during it."""
        time, negatives = self._events.time, otherwise.take(np.arange(len(ids)))
        for start in range(0, len(ids), BLOCK):
            block = ids[start : start + BLOCK]
            low, high = (
                np.searchsorted(time, time[block[0]]),
                np.searchsorted(time, time[block[-1]], "right"),
            )
            known = np.searchsorted(self._in_order, low)
            # Enough that `len(block)` are left without the block's own pairs, if so many exist.
            drawn = self._in_order[rng.choice(known, min(known, len(block) + high - low), False)]
            drawn = drawn[~np.isin(self._keys[drawn], self._keys[low:high])][: len(block)]
            rows = slice(start, start + len(drawn))
            negatives.src[rows], negatives.dst[rows], _ = self._events.take(drawn)
        return negatives


def block_starts(times: np.ndarray) -> np.ndarray:
    """For each time of a period, that of its block's first event."""
    return times[np.arange(len(times)) // BLOCK * BLOCK]
