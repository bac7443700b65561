"""The reductions over edges. Each is traced in a compiled function, and plain NumPy elsewhere.

With no values, each gives zeros of the values' shape unless it says otherwise.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gdsl.errors import ArgumentError
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.language import custom_reduction, edge_reductions, literal
from gdsl.frontend.language.sequences import Edges, varies
from gdsl.ir import reducers


def _reduction(
    values: Iterable[Any],
    traced: Callable[..., Any],
    plain: Callable[[list[Any]], Any],
    empty: Any = 0.0,
) -> Any:
    if trace := active_trace.get():
        site = literal.call_site()
        items = trace.host.items(values)
        result = traced(items) if items else empty
        literal.note_shape(site, result)
        return result
    site, items = literal.call_site(), list(values)
    like = literal.expected(site)
    with np.errstate(all="ignore"):
        return plain(items) if items else literal.shaped_like(like, empty)


def _stacked(items: list[Any]) -> np.ndarray:
    stack = np.stack(np.broadcast_arrays(*items))
    return stack if stack.dtype.kind == "f" else stack.astype(np.float64)


def sum(values: Iterable[Any], start: Any = 0) -> Any:
    """The sum, as Python's own."""
    traced = functools.partial(edge_reductions.total, start=start)
    return _reduction(values, traced, lambda items: builtins.sum(items, start), start)


def mean(values: Iterable[Any]) -> Any:
    """The mean."""
    return _reduction(values, edge_reductions.mean, lambda items: _stacked(items).mean(0))


def max(values: Iterable[Any]) -> Any:
    """The maximum of each element. NaN wins, and a tie gives its gradient to the first edge."""
    traced = functools.partial(edge_reductions.extreme, reducers.MAX)
    return _reduction(values, traced, lambda items: functools.reduce(np.maximum, items))


def min(values: Iterable[Any]) -> Any:
    """The minimum of each element. NaN wins, and a tie gives its gradient to the first edge."""
    traced = functools.partial(edge_reductions.extreme, reducers.MIN)
    return _reduction(values, traced, lambda items: functools.reduce(np.minimum, items))


def _variance(items: list[Any]) -> Any:
    stack = _stacked(items)
    return (stack - stack[0]).var(0)


def var(values: Iterable[Any]) -> Any:
    """The population variance. Equal values give exactly zero."""
    return _reduction(values, edge_reductions.var, _variance)


def std(values: Iterable[Any]) -> Any:
    """The population standard deviation. Where it is zero, so is its gradient."""
    return _reduction(values, edge_reductions.std, lambda items: np.sqrt(_variance(items)))


def _exponentials(items: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    scores = _stacked(items)
    shift = np.where(np.isinf(scores.max(0)), 0, scores.max(0))
    return np.exp(scores - shift), shift


def _logsumexp(items: list[Any]) -> Any:
    weights, shift = _exponentials(items)
    return shift + np.log(weights.sum(0))


def logsumexp(values: Iterable[Any]) -> Any:
    """log(sum(exp(values))) without overflow. With no values, `-inf`."""
    return _reduction(values, edge_reductions.logsumexp, _logsumexp, -np.inf)


def softmax(values: Iterable[Any]) -> list[Any]:
    """A list of weights that sum to one in each element. Scores that are all `-inf` give zeros."""
    if trace := active_trace.get():
        if getattr(values, "ndim", None) == 0:
            raise ArgumentError(
                "`gdsl.softmax` takes the scores of all the edges, but this is one number.",
                "Write `alpha = gdsl.softmax(s[e] for e in v.in_edges)`, and then loop over "
                "`zip(alpha, v.in_edges)`.",
            )
        items = trace.host.items(values)
        weights = edge_reductions.softmax(items) if items else []
        return Edges(weights) if varies(weights) else weights
    items = list(values)
    if not items:
        return []
    with np.errstate(all="ignore"):
        exponentials = _exponentials(items)[0]
        return list(exponentials / np.where(exponentials.sum(0) == 0, 1, exponentials.sum(0)))


def reduce(combine: Callable[[Any, Any], Any], values: Iterable[Any], initial: Any) -> Any:
    """Fold with `combine`, which is associative and commutative and has `initial` as its identity.

    The values may be tuples. With none, the result is `initial`.
    """
    return _reduction(
        values,
        lambda items: custom_reduction.reduce(combine, items, initial),
        lambda items: functools.reduce(combine, items, initial),
        initial,
    )
