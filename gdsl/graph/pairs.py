"""Line graphs, whose sources are another graph's edges, for nested loops over edges.

Each row of the outer loop has an *anchor*, the vertex whose edges the inner loop visits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.graph import Graph
from gdsl.graph.grouping import Grouping
from gdsl.graph.validation import MOST_IDS, machine_memory

_BYTES_PER_PAIR = 40  # both ends, grouped both ways, and what it takes to make them
_BLOCK = 8  # the most terms that one level of an `AllButOne` adds for a row


def runs(firsts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges `first` to `first + length` one after another, and which range each is from."""
    owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    shifts = (firsts - (np.cumsum(lengths) - lengths)).astype(np.int32)
    return np.arange(len(owners), dtype=np.int32) + shifts[owners], owners


def edge_pairs(vertices: int, ends: np.ndarray, anchors: np.ndarray) -> Graph:
    """From each edge to each row whose anchor is the edge's end. A row has its edges in order."""
    grouping = Grouping(ends, vertices)
    degrees = grouping.degree
    lengths = degrees[anchors]
    count, limit = int(lengths.sum()), int(min(MOST_IDS, machine_memory() / _BYTES_PER_PAIR))
    if count > limit:
        shares = degrees * np.bincount(anchors, minlength=vertices)
        hub = int(shares.argmax())
        raise DataError(
            f"A nested edge loop that uses both edges would visit {count:,} pairs, but the limit "
            f"here is {limit:,}. Vertex {hub} has {degrees[hub]:,} edges, which make "
            f"{shares[hub]:,} of the pairs. Sample the edges of such hubs, or move what depends on "
            "the outer edge out of the inner loop."
        )
    slots, rows = runs(grouping.start[anchors], lengths)
    return Graph(grouping.order[slots], rows, (len(ends), len(anchors)))


class Level(NamedTuple):
    near: Graph  # to each row, from the other terms of the block in which it leaves one out
    up: Graph | None  # from terms to their blocks, at vertices that have several blocks
    down: Graph | None  # to each row from its block, which holds the sum of the other blocks


class AllButOne(NamedTuple):
    """Sums of an anchor's edges without those of one key, in time linear in the edges.

    The total less one term would lose the digits of the others, and keep that term's NaN. So a
    vertex's terms are cut into blocks, and a row adds the rest of its block to the sum of the other
    blocks. That is the same problem again, one level up and `_BLOCK` times smaller.
    """

    merge: Graph | None  # from edges to terms, if two edges of a vertex share a key
    levels: list[Level]

    @property
    def form(self) -> tuple[bool, int]:
        return self.merge is not None, len(self.levels)


def all_but_one(
    vertices: int, ends: np.ndarray, keys: np.ndarray, anchors: np.ndarray, left_out: np.ndarray
) -> AllButOne:
    """Each edge has an end and a key. Each row has an anchor, and a key that it leaves out."""
    both = np.concatenate([keys, left_out]).astype(np.int64)
    if both.min(initial=0) < 0 or both.max(initial=0) > MOST_IDS:
        both = np.unique(both, return_inverse=True)[1]
    codes, wanted = np.split(
        np.concatenate([ends, anchors]).astype(np.int64) << 32 | both, [len(ends)]
    )
    terms, ids, term_of = np.unique(codes, return_index=True, return_inverse=True)
    merge = None
    if len(terms) < len(ends):
        merge = Graph(np.arange(len(ends)), term_of, (len(ends), len(terms)))
        ids = np.arange(len(terms))
    places = np.asarray(np.searchsorted(terms, wanted))
    places[np.append(terms, -1)[places] != wanted] = -1
    return AllButOne(merge, _levels(vertices, terms >> 32, ids, anchors, places))


def _levels(
    vertices: int, owners: np.ndarray, ids: np.ndarray, anchors: np.ndarray, places: np.ndarray
) -> list[Level]:
    """The terms are sorted by their `owners`. A row leaves out the one at its place, or -1."""
    degrees = np.bincount(owners, minlength=vertices)
    starts = np.cumsum(degrees) - degrees
    block = np.maximum(places - starts[anchors], 0) // _BLOCK
    lengths = np.minimum(degrees[anchors] - block * _BLOCK, _BLOCK)
    slots, rows = runs(starts[anchors] + block * _BLOCK, lengths)
    kept = slots != places[rows]
    near = Graph(ids[slots[kept]], rows[kept], (len(ids), len(anchors)))
    blocks = np.where(degrees > _BLOCK, -(-degrees // _BLOCK), 0)
    if not (count := int(blocks.sum())):
        return [Level(near, None, None)]
    firsts = np.cumsum(blocks) - blocks
    terms, rows = np.flatnonzero(blocks[owners]), np.flatnonzero(blocks[anchors])
    homes = firsts[owners[terms]] + (terms - starts[owners[terms]]) // _BLOCK
    up = Graph(ids[terms], homes, (len(ids), count))
    down = Graph(firsts[anchors[rows]] + block[rows], rows, (count, len(anchors)))
    owners, ids = np.repeat(np.arange(vertices), blocks), np.arange(count)
    return [Level(near, up, down), *_levels(vertices, owners, ids, owners, ids)]
