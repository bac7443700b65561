"""The kernels that add to buckets, remove from them and draw from them."""

from gdsl.temporal.hashing import mix, uniform

FULL_WEIGHT = 1 << 30
MOST_READ = 192  # buckets: two windows halve the weight, so float64 cannot see what lies beyond

# The int32 fields of a vertex's head, a bucket, a bucket's member, and each of an event's two
# halves. A bucket starts with two int64 fields, read through `wide`. Bucket 0 stands for none.
_FIELDS = """
ROOT, NEWEST, DEGREE = 0, 1, 2
LEVEL, TOTAL = 0, 1
VERTEX, START, SIZE, ROOM, CHILD, SIBLING = 4, 5, 6, 7, 8, 9
HALF, NEIGHBOUR, WEIGHT = 0, 1, 2
BUCKET, PLACE = 0, 1
DONE, BUCKETS, MEMBERS, HASHED, WANTED = 0, 1, 2, 3, 4
UNLINKED = -1  # as a sibling
fetch = prefetcher(8)
"""
DONE, BUCKETS, MEMBERS, HASHED, WANTED = range(5)

# It stops early when it needs a larger table or more room for members, and is then run again.
ADD = f"""{_FIELDS}
def add(task: Int, worker: Int, count: Int, member_room: Int, mask: Int, state: Int64s,
        heads: Int32s, buckets: Int32s, wide: Int64s, members: Int32s, halves: Int32s,
        table: Int32s, ids: Int64s, src: Int32s, dst: Int32s, levels: Int64s, weights: Int32s):
    for i in range(state[DONE], 2 * count):
        state[DONE], e = i, i >> 1
        v, other = (dst[e], src[e]) if i & 1 else (src[e], dst[e])
        if e + 16 < count:
            ends = dst if i & 1 else src
            fetch(heads, 3 * ends[e + 16])
            fetch(wide, 5 * heads[3 * ends[e + 8] + NEWEST])
        if i & 1 and v == other:
            continue
        head, level = shifted(heads, 3 * v), levels[e]
        b = head[NEWEST]
        newest = b == 0 or level > wide[5 * b + LEVEL]
        if newest:
            b = 0
        elif level < wide[5 * b + LEVEL]:
            # Only a late event needs the table, so that is when buckets are entered in it.
            if 2 * state[BUCKETS] > mask:
                state[WANTED] = 0
                return
            for entered in range(state[HASHED], state[BUCKETS]):
                {mix("slot", "buckets[10 * entered + VERTEX] << 32", "wide[5 * entered + LEVEL]")}
                while table[slot & mask]:
                    slot = (slot & mask) + 1
                table[slot & mask] = entered
            state[HASHED] = state[BUCKETS]
            {mix("slot", "v << 32", "level")}
            b = table[slot & mask]
            while b and (buckets[10 * b + VERTEX] != v or wide[5 * b + LEVEL] != level):
                slot = (slot & mask) + 1
                b = table[slot & mask]
        if b == 0:
            b = state[BUCKETS]
            state[BUCKETS] += 1
            wide[5 * b + LEVEL], buckets[10 * b + VERTEX] = level, v
            buckets[10 * b + SIBLING] = UNLINKED
            if newest:
                head[NEWEST] = b

        bucket = shifted(buckets, 10 * b)
        size = bucket[SIZE]
        if size == bucket[ROOM]:
            room = larger(1, 2 * size)
            if state[MEMBERS] + room > member_room:
                state[WANTED] = state[MEMBERS] + room
                return
            moved = shifted(members, 3 * state[MEMBERS])
            copy_bytes(moved, shifted(members, 3 * bucket[START]), 12 * size)
            bucket[START], bucket[ROOM] = state[MEMBERS], room
            state[MEMBERS] += room
        if bucket[SIBLING] == UNLINKED:
            root = head[ROOT]
            if root == 0 or level > wide[5 * root + LEVEL]:
                head[ROOT], bucket[CHILD], bucket[SIBLING] = b, root, 0
            else:
                bucket[CHILD], bucket[SIBLING] = 0, buckets[10 * root + CHILD]
                buckets[10 * root + CHILD] = b
        h = 2 * ids[e] + (i & 1)
        halves[2 * h + BUCKET], halves[2 * h + PLACE] = b, size
        member = shifted(members, 3 * (bucket[START] + size))
        member[HALF], member[NEIGHBOUR], member[WEIGHT] = h, other, weights[e]
        bucket[SIZE] += 1
        wide[5 * b + TOTAL] += weights[e]
        head[DEGREE] += 1
    state[DONE] = 2 * count
"""

REMOVE = f"""{_FIELDS}
def remove(task: Int, worker: Int, count: Int, heads: Int32s, buckets: Int32s, wide: Int64s,
           members: Int32s, halves: Int32s, ids: Int64s):
    for i in range(2 * count):
        half = shifted(halves, 2 * (2 * ids[i >> 1] + (i & 1)))
        b = half[BUCKET]
        if b:
            bucket = shifted(buckets, 10 * b)
            bucket[SIZE] -= 1
            member = shifted(members, 3 * (bucket[START] + half[PLACE]))
            last = shifted(members, 3 * (bucket[START] + bucket[SIZE]))
            wide[5 * b + TOTAL] -= member[WEIGHT]
            halves[2 * last[HALF] + PLACE] = half[PLACE]
            copy_bytes(member, last, 12)
            heads[3 * bucket[VERTEX] + DEGREE] -= 1
            half[BUCKET] = 0
"""

_MELD = (
    "first, second = (second, first) if wide[5 * second] > wide[5 * first] else (first, second); "
    "buckets[10 * second + SIBLING] = buckets[10 * first + CHILD]; "
    "buckets[10 * first + CHILD] = second"
)

# `total` is the weight of the buckets read so far, newest first, and `unread` is a bound on the
# rest. A `goal` falls anywhere below their sum, and more are read only if it passes `total`.
DRAW = f"""{_FIELDS}
def draw(task: Int, worker: Int, items: Int, chunk: Int, decay: Float64s, heads: Int32s,
         buckets: Int32s, wide: Int64s, members: Int32s, halves: Int32s, all_read: Int64s,
         all_sums: Float64s, vertices: Int32s, streams: Int64s, counts: Int64s, places: Int64s,
         out: Int64s):
    read, sums = shifted(all_read, worker * {MOST_READ}), shifted(all_sums, worker * {MOST_READ})
    for item in range(task * chunk, smaller(items, task * chunk + chunk)):
        if item + 4 < items:
            fetch(heads, 3 * vertices[item + 4])
            fetch(wide, 5 * heads[3 * vertices[item + 2] + NEWEST])
            fetch(out, places[item + 1])
        head = shifted(heads, 3 * vertices[item])
        link, left, found, top = shifted(head, ROOT), head[DEGREE], 0, 0
        place, end, counter = places[item], places[item] + counts[item], 0
        total, unread, goal = 0.0, 1.0, inf
        while head[DEGREE] and place < end:
            if 8 * unread > total or total <= goal < total + unread:
                b = link[0]
                bucket = shifted(buckets, 10 * b)
                first = bucket[CHILD]
                if buckets[10 * first + SIBLING]:  # meld the children, to know the next bucket
                    pairs = 0
                    while first:
                        second = buckets[10 * first + SIBLING]
                        rest = buckets[10 * second + SIBLING]
                        if second:
                            {_MELD}
                        buckets[10 * first + SIBLING] = pairs
                        pairs, first = first, rest
                    first, rest = pairs, buckets[10 * pairs + SIBLING]
                    while rest:
                        second, rest = rest, buckets[10 * rest + SIBLING]
                        {_MELD}
                    bucket[CHILD], buckets[10 * first + SIBLING] = first, 0
                if bucket[SIZE] == 0:
                    link[0], bucket[SIBLING] = first, UNLINKED
                    continue
                fetch(members, 3 * bucket[START])
                if found == 0:
                    top = wide[5 * b + LEVEL]
                scale = reference(exp(float64(decay[0] * (wide[5 * b + LEVEL] - top))))[0]
                total += scale * wide[5 * b + TOTAL]
                read[found], sums[found] = b, total
                link, left, found = shifted(bucket, CHILD), left - bucket[SIZE], found + 1
                unread = scale * left * {FULL_WEIGHT} if found < {MOST_READ} else 0.0
                continue

            if goal < total:
                chosen, size = 0, found
                while size > 1:
                    step = size >> 1
                    chosen += step * (sums[chosen + step - 1] <= goal)
                    size -= step
                bucket = shifted(buckets, 10 * read[chosen])
                member = shifted(members, 3 * bucket[START])
                while bucket[SIZE] > 1:  # at least half of the tries are accepted
                    {mix("bits", "streams[item]", "counter")}
                    counter += 1
                    among = (bits >> 30 & {2**34 - 1}) * bucket[SIZE] >> 34
                    member = shifted(members, 3 * (bucket[START] + among))
                    if bits & {FULL_WEIGHT - 1} < member[WEIGHT]:
                        break
                out[place] = member[NEIGHBOUR] * 4294967296 + (member[HALF] >> 1)
                place += 1
            {mix("bits", "streams[item]", "counter")}
            counter += 1
            goal = {uniform("bits")} * (total + unread)
        for unfilled in range(place, end):
            out[unfilled] = -1
"""
