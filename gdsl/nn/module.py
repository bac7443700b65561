"""`Module`, and the arrays that it holds."""

from __future__ import annotations

import contextlib
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError
from gdsl.frontend.api.functions import Function, jit
from gdsl.frontend.arrays.context import active_trace
from gdsl.frontend.arrays.state import State, UnsupportedAttributeError
from gdsl.frontend.interpreter.python_api import at_each_call, takes_traced_values
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language import literal
from gdsl.frontend.program import trees
from gdsl.graph.host_views import as_array
from gdsl.graph.untraced import torch_is_compiling
from gdsl.io import weights
from gdsl.nn.detaching import forward_detaches
from gdsl.runtime import foreign


class Parameter(State):
    """An array that training changes. Use it as an array; `.value` reads and sets it."""

    _is_trained = True
    _requires_grad = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        if self._array.dtype.kind != "f":
            self._array = self._array.astype(np.float32)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self


_owners: weakref.WeakKeyDictionary[Parameter, Any] = weakref.WeakKeyDictionary()


def owners(parameter: Parameter) -> list[Module]:
    """The modules that have listed it. An optimiser finds its name through them."""
    return list(_owners.get(parameter, {}).values())


class Buffer(State):
    """An array that is saved with a module but has no gradient, such as a running mean."""


class Module:
    """A layer or a model. Set parameters and other modules as attributes, and write `forward`.

    They are also found in lists, tuples and dicts. There is no need to call `super().__init__()`.
    """

    training = True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        raise DataTypeError(f"`{type(self).__name__}` has no `forward` method.")

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return _call(self, self.forward, args, keywords)

    def named_parameters(self) -> dict[str, Parameter]:
        """By dotted name. One that is shared is listed once."""
        return _listed_parameters(self)

    def parameters(self) -> list[Parameter]:
        return list(self.named_parameters().values())

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze every parameter, or thaw it."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def train(self, mode: bool = True) -> Self:
        for module in members(self, Module).values():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def astype(self, dtype: Any) -> Self:
        """Convert every float array in place. Do so before making an optimiser."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise DataTypeError(f"A module is float32 or float64, not {np.dtype(dtype)}.")
        for state in members(self, State).values():
            if state._array.dtype.kind == "f":
                state._array = state._array.astype(dtype)
        return self

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of the parameters and buffers, with no gradient."""
        return {name: state.data.copy() for name, state in members(self, State).items()}

    def load_state_dict(self, arrays: Mapping[str, Any]) -> None:
        """Nothing is changed unless every name and shape fits."""
        states = members(self, State)
        faults = [f"`{name}` is missing" for name in states if name not in arrays]
        faults += [f"`{name}` is not in the module" for name in arrays if name not in states]
        new = {name: as_array(arrays[name], name) for name in states if name in arrays}
        for name, array in new.items():
            if array.shape != states[name].shape or array.dtype.kind not in "fiub":
                faults.append(f"`{name}` is {array.dtype} {array.shape}, not {states[name].shape}")
        if faults:
            raise DataError(f"The weights do not fit `{type(self).__name__}`: {'; '.join(faults)}.")
        for name, array in new.items():
            states[name].value = array

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `state_dict` as a safetensors file."""
        weights.save(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> Self:
        self.load_state_dict(weights.load(path))
        return self

    if not TYPE_CHECKING:  # a type checker would take it to allow any attribute

        @takes_traced_values
        def __setattr__(self, name: str, value: Any) -> None:
            if name == "requires_grad" and value is False:
                _warn_if_trained(self)
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        inner = [f"{name}={value!r}" for name, value in vars(self).items() if name != "training"]
        return f"{type(self).__name__}({', '.join(inner)})"


def _warn_if_trained(module: Module) -> None:
    """Not an error, since a module may keep an option of its own under that name."""
    if any(parameter._requires_grad for parameter in members(module, Parameter).values()):
        warnings.warn(
            "Setting a module's `requires_grad` freezes nothing. Call `requires_grad_(False)`.",
            stacklevel=3,
        )


@takes_traced_values
def _call(module: Module, forward: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A module may be called from code that the interpreter does not run."""
    if torch_is_compiling():
        return _compiled_call(module, *args, **keywords)
    if active_trace.get():
        return running().call(forward, args, keywords)
    if literal.running.get():
        return literal.substituted(forward)(*args, **keywords)
    is_compiled = Function in type(getattr(forward, "__func__", forward)).__mro__
    if not is_compiled and any(map(foreign.is_tensor, trees.leaves([args, keywords]))):
        return jit(forward)(*args, **keywords)  # since its own code is written for NumPy
    if not is_compiled and forward_detaches(type(module)):
        with contextlib.suppress(CompileError):  # plain Python may never come to that line
            return jit(forward)(*args, **keywords)
    try:
        return forward(*args, **keywords)
    except AttributeError as error:
        if error.name != "detach" or not isinstance(error.obj, np.ndarray | np.generic):
            raise
        raise UnsupportedAttributeError(
            f"`{type(module).__name__}` runs on NumPy's arrays here, which have no `detach`. "
            "Write `gdsl.stop_gradient(x)`, or call it inside `gdsl.jit`."
        ) from error


@jit
def _compiled_call(module: Module, /, *args: Any, **keywords: Any) -> Any:
    return module(*args, **keywords)


@at_each_call
def members(module: Module, kind: type) -> dict[str, Any]:
    """All of `kind` that `module` holds, itself included, by dotted name."""
    return {name: value for name, value in _reachable(module) if isinstance(value, kind)}


@at_each_call
def _listed_parameters(module: Module) -> dict[str, Parameter]:
    named = members(module, Parameter)
    for parameter in named.values():
        if parameter not in _owners:
            _owners[parameter] = weakref.WeakValueDictionary()
        _owners[parameter][id(module)] = module
    return named


def _reachable(module: Module) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", module)]
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        parts = vars(value) if isinstance(value, Module) else value
        if not isinstance(value, State):
            pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
            pending += [
                (f"{name}.{key}" if name else str(key), part)
                for key, part in pairs
                if isinstance(part, Module | State | list | tuple | dict)
            ][::-1]
