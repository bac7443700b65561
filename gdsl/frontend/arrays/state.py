"""Mutable arrays that persist between steps: parameters and buffers."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gdsl.errors import DataError, DataTypeError, Error
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.program.inputs import stored_dtype
from gdsl.graph.host_views import as_array
from gdsl.graph.untraced import is_tensor
from gdsl.runtime.residency import on_host

# Inside a trace these are the state's own. Any other attribute is that of its value.
OWN_ATTRIBUTES = ("value", "data", "requires_grad", "requires_grad_")
_AUTOGRAD = frozenset(
    """grad grad_fn grad_dtype is_leaf retain_grad retains_grad register_hook
    register_post_accumulate_grad_hook""".split()
)
_READ_ONLY = frozenset("shape dtype strides flat real imag device is_cuda".split())


class UnsupportedAttributeError(Error, AttributeError):
    """An attribute that has an effect in PyTorch or NumPy, and would have none here."""


class State(NDArrayOperatorsMixin):
    """An array that a compiled step may replace. It can be used wherever an array can."""

    _is_trained = False
    _requires_grad = False

    def __init__(self, value: Any) -> None:
        value = _off_tensor(value)
        array = np.asanyarray(value)
        dtype = stored_dtype("value", array)
        from_python = array.dtype.kind == "f" and not isinstance(
            value, np.ndarray | np.generic | State
        )
        self._array = np.array(array, dtype=np.float32 if from_python else dtype, order="C")

    @property
    def _array(self) -> np.ndarray:
        """`_stored` is what programs are given. While a GPU holds the value, it is out of date."""
        return on_host(self._stored)

    @_array.setter
    def _array(self, array: np.ndarray) -> None:
        self._stored = array

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stored": self._array}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if "requires_grad" in fields:  # from a release in which it was a plain attribute
            self._requires_grad = bool(vars(self).pop("requires_grad")) and self._is_trained

    @property
    def value(self) -> Any:
        """The array itself, which training changes in place. After a step on a GPU, ask again."""
        trace = active_trace.get()
        return self._array if trace is None else trace.read(self)

    @value.setter
    def value(self, new: Any) -> None:
        if trace := active_trace.get():
            trace.write(self, new)
        else:
            self._array[...] = self._fitting(new)

    @property
    def data(self) -> Any:
        """As `value`, with no gradient. Setting it leaves an array that was read before alone."""
        trace = active_trace.get()
        return self._array if trace is None else trace.read(self, frozen=True)

    @data.setter
    def data(self, new: Any) -> None:
        if trace := active_trace.get():
            trace.write(self, new)
        elif new is not self._stored:  # as it is after `p.data -= step`
            self._array = np.array(self._fitting(new), self._stored.dtype, order="C")
            self._announce("data")

    def _fitting(self, new: Any) -> Any:
        if (shape := tuple(np.shape(new))) != self._stored.shape:
            raise DataError(f"The new value has shape {shape}, not {self._stored.shape}.")
        return _off_tensor(new)

    @property
    def requires_grad(self) -> bool:
        """Set it to False to freeze a parameter."""
        trace = active_trace.get()
        return self._requires_grad if trace is None else trace.requires_grad(self)

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        trace = active_trace.get()
        flag = trace.host.for_native(wanted) if trace else wanted
        if not isinstance(flag, bool | np.bool_):
            raise DataTypeError(f"`requires_grad` is True or False, not {flag!r}.")
        if flag and not self._is_trained:
            raise DataError("A buffer has no gradient. To train it, make it an `nn.Parameter`.")
        if trace:
            trace.set_requires_grad(self, bool(flag))
        else:
            self._requires_grad = bool(flag)
            self._announce("requires_grad")

    def detach(self) -> Any:
        """The present value, with no gradient. It is a copy, and so cannot be written."""
        if active_trace.get():
            return self.data
        copy = self._array.copy()
        copy.flags.writeable = False
        return copy

    def _announce(self, name: str) -> None:
        for reference in _followers.get(self, ()):
            if follower := reference():
                follower(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _AUTOGRAD:
            raise _no_autograd(name)
        if name in _READ_ONLY:
            raise UnsupportedAttributeError(
                f"The `{name}` of a {type(self).__name__} cannot be set. Use `.value` for its "
                "contents, `module.astype` for its dtype and `gdsl.device` for where it is used."
            )
        super().__setattr__(name, value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        (target, *_) = keywords.pop("out", [None])
        result = getattr(ufunc, method)(*values_of(inputs), **keywords)
        if target is None:
            return result
        target[...] = result
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return function(*values_of(args), **{k: values_of(v) for k, v in keywords.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _AUTOGRAD:
            raise _no_autograd(name)
        if name in ("shape", "dtype", "ndim", "size") and active_trace.get() is None:
            return getattr(self._stored, name)
        return getattr(self.value, name)

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]

    def __setitem__(self, index: Any, new: Any) -> None:
        self.value[index] = _off_tensor(new)

    def __len__(self) -> int:
        return len(self.value)

    def __eq__(self, other: object) -> Any:
        # Between two states it is identity, so that they can be looked up in lists and sets.
        return self is other if isinstance(other, State) else self.value == other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self._stored.shape}, dtype={self._stored.dtype})"


_followers: weakref.WeakKeyDictionary[State, list[Any]] = weakref.WeakKeyDictionary()


def follow(state: State, method: Callable[[State, str], None]) -> None:
    """Call `method(state, name)` when `data` or `requires_grad` is set, while its object lives."""
    living = [reference for reference in _followers.get(state, ()) if reference()]
    _followers[state] = [*living, weakref.WeakMethod(method)]


def _off_tensor(value: Any) -> Any:
    return as_array(value, "value") if is_tensor(value) else value


def _no_autograd(name: str) -> UnsupportedAttributeError:
    return UnsupportedAttributeError(
        f"A parameter has no `{name}`, since gradients are not kept on it. Take them with "
        "`gdsl.grad`, change them as you like, and pass them to `optimizer.update`."
    )


def values_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(values_of, value))
    return value.value if isinstance(value, State) else value
