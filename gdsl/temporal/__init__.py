"""Graphs of timed events, and the walks that go back through them."""

from gdsl.temporal.counts import PositionCounts, position_counts
from gdsl.temporal.dynamic import DynamicGraph, Neighbors, Walks

__all__ = ["DynamicGraph", "Neighbors", "PositionCounts", "Walks", "position_counts"]
