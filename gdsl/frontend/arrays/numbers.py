"""Symbolic scalars: Python numbers from outside a trace, and array sizes.

They stay run-time values, so a new learning rate or batch size needs no new trace. Arithmetic among
them is recorded, and done again by Python at each call. Only when Python itself needs the value, to
count a loop or to branch, is the trace tied to it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.frontend.arrays import dispatch
from gdsl.frontend.arrays.context import active_trace, current
from gdsl.frontend.program.recorder import Source
from gdsl.ir.core import Space

PLAIN_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


class Number:
    __array_priority__ = 50

    def __init__(self, source: Source, name: str, space: Space | None = None) -> None:
        self.source, self.name = source, name
        self.space = space  # whose size it is, if it is one
        self.example = current().recorder.value(source)

    def pinned(self) -> Any:
        return current().recorder.pin(self.source, self.name)

    def __bool__(self) -> bool:
        return apply(bool, self).pinned()

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __repr__(self) -> str:
        return repr(self.pinned() if active_trace.get() else self.example)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.pinned(), dtype=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return dispatch.ufunc(ufunc, method, inputs, keywords)


def is_number(value: Any) -> bool:
    return isinstance(value, (Number, *PLAIN_NUMBERS))


def example_of(value: Any) -> Any:
    return value.example if isinstance(value, Number) else value


def source_of(value: Any) -> Source:
    return value.source if isinstance(value, Number) else current().recorder.hold(value)


def apply(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function` of numbers, at each call."""
    names = [number.name for number in numbers if isinstance(number, Number)]
    if not names:
        return function(*numbers)
    recorder = current().recorder
    number = Number(recorder.call(function, *map(source_of, numbers)), names[0])
    if function in (min, max, operator.pow):  # whether these give an integer depends on the values
        recorder.pin(recorder.let(f"hasattr({number.source}, '__index__')"), number.name)
    return number


def _define(name: str, function: Callable[..., Any]) -> None:
    def method(self: Number, *others: Any, swap: bool = False) -> Any:
        order = -1 if swap else 1
        if all(map(is_number, others)):
            return apply(function, *[self, *others][::order])
        if isinstance(others[0], list | tuple | str):
            return function(*[self.pinned(), *others][::order])
        if isinstance(others[0], np.ndarray):
            from gdsl.frontend.arrays.tracer import as_tracer

            operand = as_tracer(self) if isinstance(self.example, float) else self.pinned()
            return function(*[operand, *others][::order])
        return NotImplemented

    setattr(Number, f"__{name}__", method)
    setattr(Number, f"__r{name}__", lambda self, other: method(self, other, swap=True))


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift lt le gt ge eq ne"
for _name in f"{_OPERATORS} neg pos abs invert".split():
    _define(_name, getattr(operator, f"__{_name}__"))
