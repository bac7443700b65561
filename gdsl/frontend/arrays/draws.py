"""`np.random`'s functions on whole arrays. Each call draws anew, from the keys of `gdsl.seed`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataError
from gdsl.frontend.arrays import shaping, sorting
from gdsl.frontend.arrays.arithmetic import aligned
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.ir.core import INT64, Type
from gdsl.ir.host import DRAW


def _frame(size: Any, *parameters: Any) -> Tracer:
    """An array of the shape to draw."""
    if size is None:
        size = as_tracer(sum(as_tracer(x) != 0 for x in parameters)).shape
    return functools.reduce(lambda _, x: shaping.full(size, x), parameters, shaping.full(size, 0))


def _draw(name: str, frame: Tracer, *parameters: Any, dtype: np.dtype | None = None) -> Tracer:
    trace = current()
    trace.precision.literal_run_differs = True  # NumPy's own generator has other numbers
    (like, *nodes), _ = aligned([frame, *map(as_tracer, parameters)])
    kind = Type(like.space, like.shape, dtype or trace.float)
    return Tracer(DRAW(trace.random_key(), *nodes, name=name, kind=kind))


def _standard(name: str, size: Any = None) -> Tracer:
    return _draw(name, _frame(size))


def _shifted(name: str, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Tracer:
    """So that `loc` and `scale` get gradients."""
    return _draw(name, _frame(size, loc, scale)) * scale + loc


def _whole(name: str, size: Any, *parameters: Any) -> Tracer:
    return _draw(name, _frame(size, *parameters), *parameters, dtype=INT64)


def _randint(low: Any, high: Any = None, size: Any = None) -> Tracer:
    return _whole("integers", size, *((0, low) if high is None else (low, high)))


def _permutation(x: Any) -> Tracer:
    count = x if is_number(x) else as_tracer(x).length()
    order = sorting.argsort(_randint(np.iinfo(INT64).max, size=count))
    return order if is_number(x) else as_tracer(x)[order]


def _choice(a: Any, size: Any = None, replace: bool = True) -> Tracer:
    count = a if is_number(a) else as_tracer(a).length()
    if replace or size is None:
        ids = _randint(count, size=size)
    elif not is_number(size):
        raise CompileError("`choice` without replacement takes one `size`.", "Reshape its result.")
    elif not 0 <= size <= count:
        raise DataError("`choice` without replacement is asked for more values than there are.")
    else:
        ids = _permutation(count)[:size]
    return ids if is_number(a) else as_tracer(a)[ids]


_BY_NAME: dict[str, Callable[..., Tracer]] = {
    "random": functools.partial(_standard, "random"),
    "random_sample": functools.partial(_standard, "random"),
    "standard_normal": functools.partial(_standard, "standard_normal"),
    "rand": lambda *size: _standard("random", size),
    "randn": lambda *size: _standard("standard_normal", size),
    "uniform": lambda low=0.0, high=1.0, size=None: _shifted("random", low, high - low, size),
    "exponential": lambda scale=1.0, size=None: _shifted("exponential", 0.0, scale, size),
    "binomial": lambda n, p, size=None: _whole("binomial", size, n, p),
    "poisson": lambda lam=1.0, size=None: _whole("poisson", size, lam),
    "randint": _randint,
    "permutation": _permutation,
    "choice": _choice,
}
_BY_NAME |= {x: functools.partial(_shifted, x) for x in ("normal", "gumbel", "laplace", "logistic")}


def version_of(function: Any) -> Callable[..., Tracer] | None:
    """Ours, if it is one of those functions and is called on whole arrays."""
    name = getattr(function, "__name__", None)
    is_drawn = isinstance(name, str) and name in _BY_NAME and function is getattr(np.random, name)
    return _BY_NAME[str(name)] if is_drawn and current().scope is None else None
