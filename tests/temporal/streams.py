"""Random streams of events, and a plain list to check a graph against."""

import numpy as np
from scipy import stats

from gdsl.temporal import DynamicGraph


class Mirrored:
    """A graph, and the same events in a dictionary by id."""

    def __init__(self, alpha):
        self.graph, self.events = DynamicGraph(alpha=alpha), {}

    def insert(self, src, dst, time):
        ids = self.graph.insert(src, dst, time)
        self.events |= zip(ids.tolist(), zip(src.tolist(), dst.tolist(), time.tolist()))

    def churn(self, rng, times, vertices=6):
        """Insert events at `times`, then delete a third as many, old or new."""
        self.insert(*rng.integers(vertices, size=(2, len(times))), times)
        doomed = [self.events[i] for i in rng.choice(list(self.events), len(times) // 3, False)]
        for i, event in zip(self.graph.delete(*zip(*doomed)), doomed):
            assert self.events.pop(i) == event

    def assert_weighted(self, drawn, vertex, before=np.inf):
        """A chi-squared test of event ids, drawn at `vertex`, against exp(alpha × time)."""
        own = {i: t for i, (u, v, t) in self.events.items() if vertex in (u, v) and t < before}
        assert set(drawn.ravel().tolist()) <= (set(own) or {-1})
        if len(own) < 2 or drawn.size < 20:
            return
        latest = max(own.values())
        weights = np.exp([self.graph.alpha * (t - latest) for t in own.values()])
        expected = drawn.size * weights / weights.sum()
        seen = np.bincount(drawn.ravel(), minlength=max(own) + 1)[list(own)]
        # Rare events are merged into cells that expect about ten draws.
        order = np.argsort(expected)
        tens = expected[order].cumsum() // 10
        cells = np.unique(np.maximum(tens, tens[tens > 0][0]), return_inverse=True)[1]
        seen, expected = (np.bincount(cells, x[order]) for x in (seen, expected))
        assert len(seen) == 1 or stats.chisquare(seen, expected).pvalue > 1e-5

    def assert_real(self, walks):
        """Every step is a living event between its two vertices, with that event's time."""
        for q, w, step in np.ndindex(walks.events.shape):
            event, ends = walks.events[q, w, step], walks.nodes[q, w, step : step + 2].tolist()
            before, time = walks.times[q, w, step : step + 2].tolist()
            if event < 0:
                assert ends[1] == -1 and time == before
            else:
                assert self.events[event] in [(*ends, time), (*ends[::-1], time)]


# An alpha, and what turns whole numbers below 1000 into times.
SCALES = {
    "uniform": (0.0, lambda t: t),
    "small": (0.01, lambda t: t - 500),
    "steep": (1.5, lambda t: t // 20),
    "unix seconds": (0.02, lambda t: 1.7e9 + t / 4),
    "unix nanoseconds": (0.005, lambda t: 1_700_000_000_000_000_001 + t),
}


def assert_same(first, second):
    for mine, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(mine, theirs)
