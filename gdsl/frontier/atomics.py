"""The atomic updates. A trace records them, and on the "python" device they simply happen."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError, ShapeError
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.interpreter.python_api import takes_traced_values
from gdsl.frontier.functor_body import does_not_fit, leading_keys

_COMBINE: dict[str, Any] = {"add": np.add, "min": np.minimum, "max": np.maximum}
_COMBINE["cas"] = lambda old, expected, value: np.where(old == expected, value, old)


@takes_traced_values
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Add `value` to `array[index]`, and return what was there."""
    return _update("add", array, index, value)


@takes_traced_values
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lower `array[index]` to `value`, and return what was there."""
    return _update("min", array, index, value)


@takes_traced_values
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raise `array[index]` to `value`, and return what was there."""
    return _update("max", array, index, value)


@takes_traced_values
def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set `array[index]` to `value` if it equals `expected`, and return what was there."""
    return _update("cas", array, index, expected, value)


def _update(how: str, array: Any, index: Any, *operands: Any) -> Any:
    trace = active_trace.get()
    if trace is None:
        return _update_now(how, array, index, *operands)
    if trace.effects.functor is None:
        raise CompileError(
            f"`atomic_{how}` is called outside a functor.",
            "Call the function through `advance`, `filter`, `for_each` or `nn.FunctorLayer`.",
        )
    return trace.effects.functor.update(how, array, index, *operands)


def _update_now(how: str, array: Any, index: Any, *operands: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "if":
        raise DataTypeError(f"`atomic_{how}` needs a NumPy array of signed integers or floats.")
    if not array.flags.writeable:
        raise DataError(f"The array is read-only, but `atomic_{how}` changes it. Pass a copy.")
    place = _place(array, index)
    old, values = np.array(array[place]), [_operand(how, array, x) for x in operands]
    try:
        values = [np.broadcast_to(value, old.shape) for value in values]
    except ValueError:
        raise ShapeError(f"A value does not fit where shape {old.shape} is needed.") from None
    with np.errstate(all="ignore"):
        new = _COMBINE[how](old, *values)
    array[place] = np.asarray(new).astype(array.dtype)
    return old.astype(np.int64 if array.dtype.kind == "i" else array.dtype)[()]


def _integer(key: Any) -> int:
    """In the language, `math.floor` gives a float."""
    if isinstance(key, float | np.floating) and float(key).is_integer():
        return int(key)
    try:
        return operator.index(key)
    except TypeError:
        raise DataTypeError(f"The index {key!r} is not an integer.") from None


def _place(array: np.ndarray, index: Any) -> tuple[int, ...]:
    place = tuple(map(_integer, leading_keys(index)))
    if len(place) > array.ndim or not all(0 <= k < n for k, n in zip(place, array.shape)):
        held = ", ".join(map(str, place))
        raise DataError(f"An index holds {held}, but the array has shape {array.shape}.")
    return place


def _operand(how: str, array: np.ndarray, operand: Any) -> np.ndarray:
    value = np.asarray(operand)
    if array.dtype.kind == "f":
        return value.astype(array.dtype)
    if value.dtype.kind == "f":
        raise DataTypeError(f"The array is {array.dtype}, so it cannot take a float.")
    value, limits = value.astype(np.int64), np.iinfo(array.dtype)
    wrong = ((value < limits.min) & (how != "max")) | ((value > limits.max) & (how != "min"))
    if wrong.any():
        raise DataError(does_not_fit(value[wrong].max(), "the array"))
    return value
