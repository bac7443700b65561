"""`wrap`: a module of `gdsl.nn` as one of PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gdsl.errors import DataTypeError
from gdsl.frontend import compiled
from gdsl.frontend.functions import Function, Jit
from gdsl.frontend.interpreter import Interpreter
from gdsl.frontend.state import State
from gdsl.frontend.tracer import Tracer, as_tracer
from gdsl.ir.leaves import STOP_GRADIENT
from gdsl.nn.module import Module, Parameter, members


class _Held:
    """The module and its arrays, which PyTorch takes for one opaque object."""

    def __init__(self, module: Module) -> None:
        named = members(module, State)
        self.module, self.names, self.states = module, tuple(named), tuple(named.values())


class _WithTensors(Function):
    """Calls a module with tensors for its arrays. It also gives the new values of buffers."""

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        held, _, named, *args = args  # the flag is there for `torch.compile` to see
        tensors = run.plain(named).values()
        states, values = run.attribute(held, "states"), run.trace.state_values
        given = {state: as_tracer(tensor).whole() for state, tensor in zip(states, tensors)}
        before = {state: values[state] for state in states}
        values |= given
        result = run.call(run.attribute(held, "module"), args, keywords)
        changed = {
            place: Tracer(STOP_GRADIENT(values[state]))
            for place, state in enumerate(states)
            if values[state] is not given[state]
        }
        values |= before
        return result, changed

    def argument_names(self, args: Sequence[Any]) -> list[str]:
        inner = Jit(args[0].module.forward).argument_names(args[3:])
        return ["self", "training", "parameters", *inner]

    def on_python(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        call = compiled.find(self, self.key, args, keywords)
        return call.compiled.run(call, "python")


def _wrapped_module() -> None:
    """Gives the traces a name."""


_with_tensors = _WithTensors(_wrapped_module)


class Wrapped(torch.nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self._held = _Held(module)
        self._paths = [name.split(".") for name in self._held.names]
        self._is_buffer = [not isinstance(state, Parameter) for state in self._held.states]
        for (*parents, name), state in zip(self._paths, self._held.states):
            owner: Any = self
            for parent in parents:
                if parent not in owner._modules:
                    owner._modules[parent] = torch.nn.Module()
                owner = owner._modules[parent]
            tensor = torch.from_numpy(state._array)
            # Not by `register_parameter`, which refuses a name such as `type` or `float`.
            if isinstance(state, Parameter):
                owner._parameters[name] = torch.nn.Parameter(tensor)
            else:
                owner._buffers[name] = tensor
        self.training = module.training

    def _tensor(self, path: list[str]) -> torch.Tensor:
        owner: Any = self
        for parent in path[:-1]:
            owner = owner._modules[parent]
        name = path[-1]
        return owner._parameters[name] if name in owner._parameters else getattr(owner, name)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        tensors = [self._tensor(path) for path in self._paths]
        # Autograd may keep what it is given, and training changes the buffers.
        named = zip(self._held.names, tensors, self._is_buffer)
        given = {name: x.clone() if is_buffer else x for name, x, is_buffer in named}
        result, changed = _with_tensors(self._held, self.training, given, *args, **keywords)
        for place, value in changed.items():
            tensors[place].detach().copy_(value.detach())
        return result

    def train(self, mode: bool = True) -> Any:
        self._held.module.train(mode)
        return super().train(mode)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        """After `.double()` or `.to()`, the module shares the new tensors where it can."""
        super()._apply(*args, **keywords)
        for path, state in zip(self._paths, self._held.states):
            tensor = self._tensor(path)
            if tensor.dtype in (torch.float32, torch.float64) and not tensor.is_meta:
                state._array = tensor.contiguous().numpy(force=True)
        return self

    def extra_repr(self) -> str:
        return type(self._held.module).__name__


def wrap(module: Module) -> torch.nn.Module:
    """A PyTorch module with the parameters and buffers of `module`, under the same names.

    On the CPU the two share their memory, so training one trains the other.
    """
    if not isinstance(module, Module):
        raise DataTypeError(
            f"`wrap` takes a `gdsl.nn.Module`, not a {type(module).__name__}. A decorated function "
            "needs no wrapping: call it with tensors."
        )
    return Wrapped(module)
