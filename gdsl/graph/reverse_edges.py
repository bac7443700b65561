"""Finding the edges whose reverse is missing, in time linear in their number.

An edge and its reverse hash to one bucket, and a bucket's hash table fits the cache. One table of
all the edges, or a sort, would cost more for each edge the larger the graph is.
"""

from __future__ import annotations

import numpy as np

from gdsl.native import pool

_BUCKET_EDGES = 1 << 13
_MOST_BUCKETS = 1 << 12  # each is a stream of writes, and the cache holds only so many

_ENDS = "u, v = src[e] + 0, dst[e] + 0"  # adding zero widens them to 64 bits
_BUCKET = "(((smaller(u, v) << 32 | larger(u, v)) * -7046029254386353131) >> 40) & (buckets - 1)"

_COUNT = f"""
def count_buckets(task: Int, worker: Int, edges: Int, buckets: Int, src: Int32s, dst: Int32s,
                  sizes: Int64s):
    for e in range(edges):
        {_ENDS}
        sizes[{_BUCKET}] += 1
"""

# A pair is stored plus one, so that zero marks a free place. It is then replaced by its answer.
_MATCH = f"""
def match_reverses(task: Int, worker: Int, edges: Int, buckets: Int, src: Int32s, dst: Int32s,
                   cursor: Int64s, pairs: Int64s, table: Int64s, is_missing: Bools):
    for e in range(edges):
        {_ENDS}
        bucket = {_BUCKET}
        pairs[cursor[bucket]] = (u << 32 | v) + 1
        cursor[bucket] += 1
    first = 0
    for bucket in range(buckets):
        last, mask = cursor[bucket], 1
        while mask < 4 * (last - first) - 1:
            mask = 2 * mask + 1
        for at in range(mask + 1):
            table[at] = 0
        for slot in range(first, last):
            pair = pairs[slot]
            at = ((pair * -4658895280553007687) >> 31) & mask
            while table[at] != 0 and table[at] != pair:
                at = (at + 1) & mask
            table[at] = pair
        for slot in range(first, last):
            pair = pairs[slot] - 1
            pair = ((pair & 0xFFFFFFFF) << 32 | pair >> 32) + 1
            at = ((pair * -4658895280553007687) >> 31) & mask
            while table[at] != 0 and table[at] != pair:
                at = (at + 1) & mask
            pairs[slot] = table[at] == 0
        cursor[bucket], first = first, last
    for e in range(edges):
        {_ENDS}
        bucket = {_BUCKET}
        is_missing[e] = pairs[cursor[bucket]]
        cursor[bucket] += 1
"""


def without_reverse(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """The ids, in order, of the edges (u, v) for which there is no edge (v, u)."""
    src, dst, edges = np.ascontiguousarray(src), np.ascontiguousarray(dst), len(src)
    buckets = min(1 << (edges // _BUCKET_EDGES).bit_length(), _MOST_BUCKETS)
    sizes, is_missing = np.zeros(buckets, np.int64), np.empty(edges, bool)
    pool.call(_COUNT, "count_buckets", edges, buckets, src, dst, sizes)
    table = np.empty(4 << int(sizes.max()).bit_length(), np.int64)
    pool.call(
        _MATCH, "match_reverses", edges, buckets, src, dst, np.cumsum(sizes) - sizes,
        np.empty(edges, np.int64), table, is_missing,
    )  # fmt: skip
    return np.flatnonzero(is_missing).astype(np.int32)
