import os
from pathlib import Path

import numpy as np
import pytest

import gdsl
from gdsl.io.formats.events import EventFile, Events, Pairs
from gdsl.temporal import protocol
from gdsl.training.metrics import average_precision

SHARES = 0.7, 0.15, 0.15


@pytest.fixture
def events(rng):
    src, dst = rng.integers(50, size=(2, 3000))
    return Events(Pairs(src, dst, np.sort(rng.integers(400, size=3000))))


def test_periods_share_no_time_and_training_has_no_held_out_vertex(events):
    split, (src, dst, time) = protocol.split_by_time(events, SHARES, 0), events.pairs
    assert time[split.train].max() < time[split.val].min()
    assert time[split.val].max() < time[split.test].min()
    assert abs(len(split.val) - 450) < 20 and abs(len(split.test) - 450) < 20
    held_out = set(range(50)) - {*src[split.train], *dst[split.train]}
    assert len(held_out) == 5
    assert split.inductive.tolist() == [bool({a, b} & held_out) for a, b in zip(src, dst)]


def test_a_stream_with_one_time_cannot_be_split(events):
    with pytest.raises(gdsl.Error, match="too few different times"):
        protocol.split_by_time(Events(events.pairs._replace(time=np.zeros(3000))), SHARES, 0)


def test_a_random_negative_is_any_target_that_its_source_does_not_meet_then(rng):
    """Vertex 0 meets 5 and 6 at every time, vertex 1 meets every target, and 3 meets only 9."""
    src, dst = np.tile([[0, 0, 1, 1, 1, 1, 3], [5, 6, 2, 5, 6, 9, 9]], 1500)
    events = Events(Pairs(src, dst, np.arange(len(src)) // 7))
    false = protocol.Memory(events).random_negatives(events.pairs, rng)
    assert (
        not set(zip(*false)) & set(zip(*events.pairs)) and (false.time == events.pairs.time).all()
    )
    assert (false.src == src)[src != 1].all()
    counts = np.bincount(false.dst[src == 0])
    assert np.flatnonzero(counts).tolist() == [2, 9] and counts[[2, 9]].min() > 1300
    with pytest.raises(gdsl.Error, match="every source meets every target"):
        protocol.Memory(events.take(src == 1)).random_negatives(events.pairs.take(src == 1), rng)


def test_a_historical_negative_met_before_its_block_and_not_in_it(events, rng):
    ids, (src, dst, time) = np.arange(2500, 3000), events.pairs
    negatives = protocol.Memory(events).historical_negatives(ids, events.pairs.take(ids), rng)
    assert (negatives.time == time[ids]).all()
    for start in range(0, len(ids), protocol.BLOCK):
        block = slice(start, start + protocol.BLOCK)
        first, last = time[ids[block]][[0, -1]]
        before = {(a, b) for a, b, t in zip(src, dst, time) if t < first}
        during = {(a, b) for a, b, t in zip(src, dst, time) if first <= t <= last}
        assert set(zip(negatives.src[block], negatives.dst[block])) <= before - during


@pytest.mark.parametrize("share", [1.0, 0.25])
def test_edgebank_remembers_only_what_is_strictly_earlier(events, rng, share):
    queries, expected = events.pairs.take(rng.integers(3000, size=100)), []
    stream = list(zip(*(column.tolist() for column in events.pairs)))
    for a, b, now in zip(*queries):
        past = [(u, v) for u, v, t in stream if t < now]
        expected.append((a, b) in past[int((1 - share) * len(past)) :])
    assert any(expected) and protocol.Memory(events).edgebank(queries, share).tolist() == expected


def test_edgebank_is_near_its_published_figures_on_the_uci_messages(rng):
    path = Path(os.environ.get("GDSL_DATA", "."), "collegemsg", "CollegeMsg.txt")
    pytest.importorskip("pyarrow", reason="needs the tables extra")
    if not path.exists():
        pytest.skip("GDSL_DATA does not hold the UCI messages")
    events = EventFile(path).events()
    memory, test = protocol.Memory(events), protocol.split_by_time(events, SHARES, 0).test
    true = events.pairs.take(test)
    random = memory.random_negatives(true, rng)
    historical = memory.historical_negatives(test, random, rng)
    for false, share, published in ((random, 1, 0.762), (historical, protocol.WINDOW, 0.655)):
        stale = [part._replace(time=protocol.block_starts(true.time)) for part in (true, false)]
        scores = np.concatenate([memory.edgebank(part, share) for part in stale])
        found = average_precision(scores, np.arange(len(scores)) < len(test))
        assert found == pytest.approx(published, abs=0.025)
