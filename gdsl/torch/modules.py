"""`wrap`: a module of `gdsl.nn` as one of PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from gdsl.errors import DataTypeError
from gdsl.frontend.api import tracing
from gdsl.frontend.api.functions import Function, Jit
from gdsl.frontend.arrays.state import State, follow
from gdsl.frontend.arrays.tracer import Tracer, as_tracer
from gdsl.frontend.interpreter.calls import Interpreter
from gdsl.frontend.program.versions import Version, stopped
from gdsl.graph.untraced import torch_is_compiling
from gdsl.nn.module import Module, Parameter, members
from gdsl.runtime.devices import ON_PYTHON


class _Held:
    """The module and its arrays, which PyTorch takes for one opaque object."""

    def __init__(self, module: Module) -> None:
        named = members(module, State)
        self.module, self.names, self.states = module, tuple(named), tuple(named.values())


class _WritesParameters(BaseException):
    """The call must start again, with copies of the parameters at these places."""


class _WithTensors(Function):
    """Calls a module with tensors for its arrays. It also gives the values that it writes."""

    def in_trace(self, run: Interpreter, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        held, _, copied, named, *args = args  # the flag is there for `torch.compile` to see
        tensors = run.plain(named).values()
        states, trace = run.attribute(held, "states"), run.trace
        values, versions = trace.state_values, trace.versions
        given = {state: as_tracer(tensor).whole() for state, tensor in zip(states, tensors)}
        before = {state: (values[state], versions[state]) for state in states}
        values |= given
        versions |= {state: (Version(node),) for state, node in given.items()}
        with trace.thawing(states):  # whether one is frozen is for its tensor to say
            result = run.call(run.attribute(held, "module"), args, keywords)
        changed = {
            place: Tracer(stopped(values[state]))
            for place, state in enumerate(states)
            if values[state] is not given[state]
        }
        if copied is not None and not copied.issuperset(changed):
            raise _WritesParameters(*changed)
        for state in states:
            values[state], versions[state] = before[state]
        return result, changed

    def argument_names(self, args: Sequence[Any]) -> list[str]:
        inner = Jit(args[0].module.forward).argument_names(args[4:])
        return ["self", "training", "copied", "parameters", *inner]

    def on_python(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return tracing.find(self, self.key, args, keywords, ON_PYTHON).run()


def _wrapped_module() -> None:
    """Gives the traces a name."""


_with_tensors = _WithTensors(_wrapped_module)


def _buffers_of(held: _Held) -> frozenset[int]:
    return frozenset(i for i, state in enumerate(held.states) if not isinstance(state, Parameter))


class Wrapped(torch.nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        self._held = _Held(module)
        self._paths = [name.split(".") for name in self._held.names]
        self._copied = _buffers_of(self._held)
        for (*parents, name), state in zip(self._paths, self._held.states):
            owner: Any = self
            for parent in parents:
                if parent not in owner._modules:
                    owner._modules[parent] = torch.nn.Module()
                owner = owner._modules[parent]
            tensor = torch.from_numpy(state._array)
            # Not by `register_parameter`, which refuses a name such as `type` or `float`.
            if isinstance(state, Parameter):
                owner._parameters[name] = torch.nn.Parameter(tensor, state.requires_grad)
            else:
                owner._buffers[name] = tensor
            follow(state, self._follow)
        self.training = module.training

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        self._copied = _buffers_of(self._held)

    def _follow(self, state: State, name: str) -> None:
        """What is set on the module's own arrays holds for the tensors too."""
        tensor = self._tensor(self._paths[self._held.states.index(state)])
        if name == "requires_grad":
            tensor.requires_grad_(state.requires_grad)
        else:
            tensor.data = torch.from_numpy(state._array).to(tensor)

    def _tensor(self, path: list[str]) -> torch.Tensor:
        owner: Any = self
        for parent in path[:-1]:
            owner = owner._modules[parent]
        name = path[-1]
        return owner._parameters[name] if name in owner._parameters else getattr(owner, name)

    def forward(self, *args: Any, **keywords: Any) -> Any:
        tensors = [self._tensor(path) for path in self._paths]
        # Autograd may keep what it is given, so it gets a copy of what is about to change.
        named = enumerate(zip(self._held.names, tensors))
        given = {name: x.clone() if i in self._copied else x for i, (name, x) in named}
        copied = None if torch_is_compiling() else self._copied
        try:
            result, changed = _with_tensors(
                self._held, self.training, copied, given, *args, **keywords
            )
        except _WritesParameters as found:
            self._copied = self._copied.union(found.args)
            return self.forward(*args, **keywords)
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
