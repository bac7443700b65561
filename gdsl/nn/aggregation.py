"""Reductions over edges by PyG's names, and the readout of a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.api.primitives import floats
from gdsl.frontend.language import reductions
from gdsl.graph.batching import Batch
from gdsl.nn.arguments import checked_choice

_LEAST_VARIANCE = 1e-5


def _std(values: Iterable[Any]) -> Any:
    """As in PyG, a variance too small to have a steady root counts as none."""
    variance = reductions.var(values)
    return np.where(variance <= _LEAST_VARIANCE, 0, np.sqrt(np.maximum(variance, _LEAST_VARIANCE)))


AGGREGATIONS: dict[str, Callable[[Any], Any]] = {
    "sum": reductions.sum,
    "add": reductions.sum,
    "mean": reductions.mean,
    "max": reductions.max,
    "min": reductions.min,
    "var": reductions.var,
    "std": _std,
}


def checked_aggr(aggr: Any, name: str = "aggr") -> str:
    return checked_choice(name, aggr, AGGREGATIONS)


def checked_aggrs(aggrs: str | Sequence[str], name: str) -> tuple[str, ...]:
    listed = aggrs if isinstance(aggrs, list | tuple) else [aggrs]
    if not listed:
        raise DataError(f"`{name}` is empty, but it needs at least one name.")
    return tuple(checked_aggr(aggr, name) for aggr in listed)


def aggregate(aggr: str, messages: Iterable[Any]) -> Any:
    return AGGREGATIONS[aggr](messages)


@vertex
def neighbours(v: Any, x: Any, aggr: str = "sum", w: Any = None) -> Any:
    """The rows of each vertex's sources, weighted and reduced."""
    return aggregate(aggr, (x[e.src] if w is None else w[e] * x[e.src] for e in v.in_edges))


@jit
def readout(batch: Batch, x: Any, reduce: str = "sum") -> Any:
    """One row for each graph of `batch`, from the rows of its vertices. Zeros if it has none."""
    if not isinstance(batch, Batch):
        raise DataTypeError("`batch` must be what `gdsl.batch(graphs)` gives.")
    return neighbours(batch._membership, floats(x), checked_aggr(reduce, "reduce"))
