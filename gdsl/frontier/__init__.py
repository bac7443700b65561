"""Algorithms as functors that write: "for each edge that leaves the frontier, do this"."""

from gdsl.frontier.atomics import atomic_add, atomic_cas, atomic_max, atomic_min
from gdsl.frontier.elements import for_each
from gdsl.frontier.operators import advance, filter

__all__ = [
    "advance", "atomic_add", "atomic_cas", "atomic_max", "atomic_min", "filter", "for_each",
]  # fmt: skip
