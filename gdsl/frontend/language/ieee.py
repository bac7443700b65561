"""`math` with IEEE semantics: where Python would raise, the result is NaN or infinity."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np

_SAME_NAME = """sqrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs cbrt copysign
    fmod isnan isinf isfinite degrees radians asin acos atan atan2 asinh acosh atanh"""


def _special(name: str, x: Any) -> Any:
    import scipy.special

    return getattr(scipy.special, name)(x)


def _rounded(ufunc: np.ufunc) -> Callable[[Any], Any]:
    def rounded(x: Any) -> Any:
        whole = ufunc(x)
        return int(whole) if isinstance(whole, np.generic) and np.isfinite(whole) else whole

    return rounded


# Each works on numbers and on traced values alike.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{name: _rounded(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    "log": lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    "pow": np.float_power,
    "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    **{name: functools.partial(_special, name) for name in ("erf", "erfc")},
}


def _on_numbers(name: str) -> Callable[..., Any]:
    def function(*numbers: Any) -> Any:
        try:
            return getattr(math, name)(*numbers)
        except (ValueError, OverflowError):
            with np.errstate(all="ignore"):
                return FUNCTIONS[name](*map(float, numbers))

    function.__name__ = name
    return function


ieee_math = types.ModuleType("math")
vars(ieee_math).update(vars(math) | {name: _on_numbers(name) for name in FUNCTIONS})
