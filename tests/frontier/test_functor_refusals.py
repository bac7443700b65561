"""Bad input gives a clear error, and never a stray write."""

import numpy as np
import pytest

import gdsl
from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.frontier import advance, atomic_add, atomic_cas, atomic_min, filter, for_each

GRAPH = gdsl.Graph([0, 0, 1, 2, 3], [1, 2, 2, 3, 0])


def touch(e, hits):
    atomic_add(hits, e.dst, 1)


@pytest.mark.parametrize(
    ("frontier", "message"),
    [
        ([0, 4], "holds 4, but the graph has 4 vertices"),
        ([2, -1], "holds -1"),
        ([2**32 + 1], f"holds {2**32 + 1}"),
        (np.array([2**64 - 1], np.uint64), f"holds {2**64 - 1}"),
        (np.array([0.0, 1.5]), "integer ids"),
        (np.zeros((1, 2), int), "flat list"),
        (1, "flat list"),
        ([True, False], "mask of 2"),
    ],
)
def test_bad_frontier(device, frontier, message):
    hits = np.zeros(4)
    advance(GRAPH, touch, hits.copy(), frontier=[0])
    with pytest.raises(gdsl.Error, match=message):
        advance(GRAPH, touch, hits, frontier=frontier)
    assert not hits.any()


@pytest.mark.parametrize("frontier", [None, [0, 1]])
@pytest.mark.parametrize("wrong", [3, -1, 2**32])
def test_a_computed_index_out_of_range_writes_nowhere(device, wrong, frontier):
    def scatter(e, place, hits):
        atomic_add(hits, place[e], 1)

    def chase(e, place, hits):
        atomic_add(hits, e.dst % 2, np.arange(1, 4)[place[e]])

    for functor in (scatter, chase)[: 1 + (wrong > 0)]:  # a read may count from the end
        padded = np.zeros(5, np.int64)
        with pytest.raises(DataError, match=str(wrong)):
            advance(GRAPH, functor, np.full(5, wrong), padded[1:4], frontier=frontier)
        assert not padded.any()


def test_only_the_rows_that_are_visited_are_checked(device):
    place, hits = np.array([0, 1, 99, 99, 99]), np.zeros(2)
    advance(GRAPH, lambda e: atomic_add(hits, place[e], 1), frontier=[0])
    assert list(hits) == [1, 1]
    with pytest.raises(DataError, match="99"):
        filter(GRAPH, lambda e: hits[place[e]] > 0, over="edges")


def test_a_column_or_an_empty_array_is_checked_too(device):
    votes = np.zeros((4, 2))
    with pytest.raises(DataError, match="2"):
        advance(
            GRAPH, lambda e, votes: atomic_add(votes, (e.dst, e.src + 2), 1), votes, frontier=[0]
        )
    assert not votes.any()
    with pytest.raises(DataError, match="holds 0"):
        advance(GRAPH, lambda e, none: atomic_add(none, 0, 1), np.zeros(0))


def _read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (_read_only(np.zeros(4)), "`hits` is read-only"),
        (gdsl.constant(np.zeros(4)), "`hits` is read-only"),
        (np.zeros(8)[::2], "`hits` is not contiguous"),
        (np.zeros(4, np.int16), "`hits` is int16"),
        (np.zeros(4, np.uint32), "`hits` is uint32"),
        (np.zeros(4, np.float16), "`hits` has dtype float16"),
        (np.zeros(4, bool), "`hits` is bool"),
        ([0, 0, 0, 0], "`hits` is a list"),
        (np.zeros(3), "`hits` has 3 rows"),
    ],
)
def test_bad_target(device, target, message):
    advance(GRAPH, touch, np.zeros(4), frontier=[0])
    with pytest.raises(gdsl.Error, match=message):
        advance(GRAPH, touch, target, frontier=[0])
    assert not np.any(target)


def test_a_value_that_does_not_fit(device):
    narrow, single = np.zeros(4, np.int32), np.zeros(4, np.float32)
    with pytest.raises(DataTypeError, match="`a` is int32, so it cannot take a float"):
        advance(GRAPH, lambda e, a: atomic_add(a, e.dst, 0.5), narrow)
    with pytest.raises(DataError, match=f"{2**31} does not fit"):
        advance(GRAPH, lambda e, a, n: atomic_cas(a, e.dst, 0, n), narrow, 2**31)
    with pytest.raises(DataError, match=f"{-(2**40)} does not fit"):
        advance(GRAPH, lambda e, a, w: atomic_min(a, e.dst, w[e]), narrow, np.full(5, -(2**40)))
    with pytest.raises(DataTypeError, match="float32"):
        advance(GRAPH, lambda e, w: atomic_add(single, e.dst, w[e]), np.ones(5))
    with pytest.raises(DataError, match=r"shape \(3,\) does not fit"):
        advance(GRAPH, lambda e, a: atomic_add(a, e.dst, np.ones(3)), single)
    assert not narrow.any() and not single.any()


def store_at_end(e, a):
    a[e.dst] = 1


def add_at_end(e, a):
    a[e.src] += 1


def store_what_others_read(v, a):
    a[v] = a[a[v]]


def store_at_one_place(v, a):
    a[0] = v


@pytest.mark.parametrize(
    ("operator", "functor"),
    [
        (advance, store_at_end),
        (advance, add_at_end),
        (filter, store_what_others_read),
        (filter, store_at_one_place),
    ],
)
def test_a_store_that_could_race_is_refused(device, operator, functor):
    a = np.zeros(4, np.int64)
    with pytest.raises(CompileError, match="could race") as caught:
        operator(GRAPH, functor, a)
    assert caught.value.at.text.startswith("a[") and "atomic_add" in str(caught.value)
    assert not a.any()


def in_edge_loop(e, a):
    for f in e.dst.out_edges:
        atomic_add(a, f.dst, 1)


@pytest.mark.parametrize(
    ("functor", "message"),
    [
        (lambda e, a: atomic_add(a, e.dst, a.sum()), "uses it whole"),
        (lambda e, a: atomic_add(a, e.dst, (2 * a)[e.src]), "uses it whole"),
        (lambda e, a: atomic_add(a, e.dst, sum(a[f.src] for f in e.src.in_edges)), "loop over"),
        (in_edge_loop, "inside a loop over edges"),
        (lambda e, a: any(atomic_add(a, k, 1) == 0 for k in range(2)), "generator"),
        (lambda e, a: atomic_add(a[e.dst], 0, 1), "whole array"),
        (lambda e, a: atomic_add(a, slice(2), 1), "one integer"),
        (lambda e, a: sum(a[f.src] for f in e.src.in_edges) > 0, "whole graph"),
    ],
)
def test_what_has_no_one_meaning_is_refused(functor, message):
    with pytest.raises(CompileError, match=message):
        advance(GRAPH, functor, np.zeros(4), frontier=[0])


def test_a_store_through_a_row_is_refused(device):
    def through(e, a):
        a[e.dst][0] = 1

    with pytest.raises(CompileError, match="whole index"):
        advance(GRAPH, through, np.zeros((4, 2)))


def test_arguments_that_overlap_in_part():
    def send(e, x, out):
        atomic_add(out, e.dst, x[e.src])

    both = np.ones(8)
    advance(GRAPH, send, both[:4], both[4:])
    for x in (both[2:6], both[::2], both[4:][::-1]):
        with pytest.raises(DataError, match="`x` overlaps `out`"):
            advance(GRAPH, send, x, both[4:])


def test_misuse():
    hits = np.zeros(4)
    with pytest.raises(CompileError, match="FunctorLayer"):
        gdsl.jit(lambda graph, hits: advance(graph, touch, hits))(GRAPH, hits)
    with pytest.raises(CompileError, match="outside a functor"):
        gdsl.edge(touch)(GRAPH, hits)
    with pytest.raises(DataTypeError, match=r"gdsl\.Graph"):
        advance(hits, touch)
    with pytest.raises(DataTypeError, match="needs a function"):
        advance(GRAPH, hits)
    with pytest.raises(DataError, match="'vertices' or 'edges'"):
        filter(GRAPH, touch, over="nodes")
    with pytest.raises(DataError, match="`b` has shape"):
        for_each(lambda a, b: a + b, hits, np.zeros(5))
    with pytest.raises(DataTypeError, match="needs an array"):
        for_each(abs, 3)
