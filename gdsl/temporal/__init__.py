"""Graphs of timed events, and the walks that go back through them."""

from gdsl.temporal.counts import position_counts
from gdsl.temporal.dynamic import DynamicGraph

__all__ = ["DynamicGraph", "position_counts"]
