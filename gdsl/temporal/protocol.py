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
_ATTEMPTS = 500  # to draw a pair that is no event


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


class Memory:
    """An index of the times at which each ordered pair of vertices has an event."""

    def __init__(self, events: Events) -> None:
        self._events, self._vertices = events.pairs, events.num_vertices
        self._keys = self._key(events.pairs)
        self._distinct, first, pair = np.unique(self._keys, return_index=True, return_inverse=True)
        self._in_order, self._targets = np.sort(first), np.unique(events.pairs.dst)
        self._meetings = np.sort(pair * len(events) + np.arange(len(events)))

    def _key(self, pairs: Pairs) -> np.ndarray:
        return pairs.src.astype(np.int64) * self._vertices + pairs.dst

    def edgebank(self, pairs: Pairs, share: float = 1.0) -> np.ndarray:
        """1 for a pair that met in the latest `share` of the events before its time, and else 0."""
        earlier = np.searchsorted(self._events.time, pairs.time)
        return self._met(pairs, ((1 - share) * earlier).astype(np.int64), earlier).astype(
            np.float32
        )

    def meet(self, pairs: Pairs) -> np.ndarray:
        """Whether each pair is an event at its time."""
        times = self._events.time
        return self._met(pairs, *(np.searchsorted(times, pairs.time, s) for s in ("left", "right")))

    def _met(self, pairs: Pairs, first: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Whether each pair is among those events of the stream."""
        keys = self._key(pairs)
        pair = np.searchsorted(self._distinct, keys).clip(max=len(self._distinct) - 1)
        low, high = np.searchsorted(self._meetings, pair * len(self._keys) + [first, end])
        return (self._distinct[pair] == keys) & (low < high)

    def random_negatives(self, true: Pairs, rng: np.random.Generator) -> Pairs:
        """Each event's source and time, with any target that the source does not meet then.

        A source that meets all of them, or nearly, gives way to another.
        """
        targets = self._targets
        drawn = rng.integers(len(targets) - 1, size=len(true.dst))
        false = Pairs(true.src.copy(), targets[drawn + (targets[drawn] >= true.dst)], true.time)
        rows = np.arange(len(drawn))
        for attempt in range(_ATTEMPTS):
            if not len(rows := rows[self.meet(false.take(rows))]):
                return false
            false.dst[rows] = rng.choice(targets, len(rows))
            if attempt >= _ATTEMPTS // 10:
                false.src[rows] = rng.choice(self._events.src, len(rows))
        raise DataError(
            "At one time every source meets every target, so there is no link to predict then."
        )

    def historical_negatives(
        self, ids: np.ndarray, otherwise: Pairs, rng: np.random.Generator
    ) -> Pairs:
        """For each event of a period, a pair that met before its block and not during it."""
        time, negatives = self._events.time, otherwise.take(np.arange(len(ids)))
        for start in range(0, len(ids), BLOCK):
            block = ids[start : start + BLOCK]
            low = np.searchsorted(time, time[block[0]])
            high = np.searchsorted(time, time[block[-1]], "right")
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
