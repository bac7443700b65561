"""Runs a program on tensors, and records the call as one node of PyTorch's autograd graph."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gdsl.errors import DataError, DataTypeError, Error
from gdsl.frontend.program import inputs
from gdsl.frontend.program.pullback import Pullback
from gdsl.graph.host_views import host_view
from gdsl.ir.leaves import Port
from gdsl.runtime.binding import Binding
from gdsl.runtime.foreign import ForeignArray
from gdsl.runtime.residency import on_host
from gdsl.torch.results import cpu_tensor, written_in_place
from gdsl.torch.threads import beside_torch

_FLOATS = (torch.float32, torch.float64)


def unsupported_mode() -> str | None:
    """What PyTorch is doing that would miss our kernels, and so lose a value or a derivative."""
    if torch._C._are_functorch_transforms_active():
        return "a `torch.func` transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        return "`make_fx` or `torch.export`"
    return "`torch.jit.trace`" if torch._C._is_tracing() else None


def array_of(tensor: torch.Tensor, name: str) -> Any:
    """The same memory, as kernels take it. It must not be kept past the call."""
    if not isinstance(tensor, torch.Tensor):
        raise DataTypeError(f"`{name}` is no longer a tensor.")
    if mode := unsupported_mode():
        raise DataTypeError(f"`{name}` cannot be passed to gdsl under {mode}. Use `.backward()`.")
    if tensor.layout is not torch.strided:
        raise DataTypeError(
            f"`{name}` is a sparse tensor. Multiply by it with `gdsl.torch.matmul`, or pass "
            f"`{name}.to_dense()` or a scipy.sparse matrix."
        )
    if tensor.dtype not in _FLOATS and (tensor.is_floating_point() or tensor.is_complex()):
        raise DataTypeError(
            f"`{name}` is {tensor.dtype}, but gdsl computes in float32 or float64. Pass "
            f"`{name}.float()`."
        )
    if tensor.is_cuda:
        # On the CPU, `host_view` sees to these. An address alone would be null, or lose a sign.
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise DataTypeError(f"`{name}` is a {type(tensor).__name__}, which gdsl cannot read.")
        plain = torch.zeros_like(tensor) if tensor._is_zerotensor() else tensor.detach()
        if not plain.untyped_storage().nbytes() and plain.numel():
            raise DataError(
                f"The storage of `{name}` has been freed. Restore it before gdsl reads it."
            )
        return ForeignArray(plain.resolve_neg(), name)
    if not tensor.is_cpu:
        raise DataError(f"`{name}` is on {tensor.device}, but gdsl runs on the CPU and on CUDA.")
    try:
        return host_view(tensor, name)
    except Error:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataTypeError(f"`{name}` is a tensor that gdsl cannot read: {error}") from None


def tensor_of(value: Any, place: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(place)
    if place.type == "cpu":
        return cpu_tensor(value)
    return torch.from_numpy(value if value.flags.writeable else value.copy()).to(place)


def kernel_array(tensor: torch.Tensor, port: Port) -> Any:
    return inputs.prepared(array_of(tensor.contiguous(), port.name), port.type.dtype)


def drawn_keys(ports: Sequence[Port]) -> dict[Port, np.ndarray]:
    """From PyTorch's generator, which `manual_seed` sets and checkpointing rewinds."""
    if not ports:
        return {}
    keys = torch.randint(-(2**63), 2**63 - 1, (len(ports),), device="cpu").tolist()
    return {port: np.array(key) for port, key in zip(ports, keys)}


class AutogradCall:
    """One call, from its forward part to its backward part. It keeps no tensor in between."""

    def __init__(
        self,
        compute: Callable[[], list[Any]],
        pullback: Any,
        binding: Binding,
        ports: Sequence[Port],
        num_results: int,
        place: Any,
    ) -> None:
        self.pullback: Pullback = pullback
        self._compute, self.binding, self.ports = compute, binding, ports
        self.num_results, self.place = num_results, place
        # For a call that gives another's gradients: autograd's node for that one.
        self.origin: Callable[[], Any] = lambda: None

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """`tensors` has one for each of `ports`."""
        return _Differentiable.apply(self, *tensors) if self.pullback else self.forward()[0]

    def forward(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The results, and the values kept for the backward part."""
        pullback, (arrays, sizes, groupings, options) = self.pullback, self.binding
        if pullback:
            # Nothing would notice if one of the caller's own arrays changed before it is needed.
            lasting = {port: x for port, x in arrays.items() if port.kind in ("fixed", "scalar")}
            for port in pullback.inputs.difference(lasting, self.ports):
                lasting[port] = np.array(on_host(arrays[port]))
            self.binding = Binding(lasting, sizes, dict(groupings), options)
        values = self._run(self._compute)
        del self._compute
        kept = values[len(values) - len(pullback.kept) :] if pullback else []
        return self._tensors(values[: self.num_results]), list(map(self._saved, kept))

    def _saved(self, value: Any) -> torch.Tensor:
        """Only autograd sees it, so it need not have storage that can be resized."""
        is_plain = type(value) is np.ndarray and value.flags.writeable and self.place.type == "cpu"
        return torch.from_numpy(value) if is_plain else tensor_of(value, self.place)

    def needed(self, tensors: Sequence[torch.Tensor]) -> dict[Port, torch.Tensor]:
        """Those of the call's tensors that the gradients depend on."""
        return {port: x for port, x in zip(self.ports, tensors) if port in self.pullback.inputs}

    def seeded(self, grads: Sequence[torch.Tensor | None]) -> dict[Port, torch.Tensor]:
        """`embedding` and `gather` may hand back a sparse gradient."""
        pairs = itertools.zip_longest(self.pullback.seeds, grads)
        return {port: self._zeros(port) if x is None else x.to_dense() for port, x in pairs if port}

    def _zeros(self, port: Port) -> torch.Tensor:
        space, shape, dtype = port.type
        shape = (self.binding.sizes[space.root], *shape) if space else shape
        return torch.zeros(shape, dtype=getattr(torch, dtype.name), device=self.place)

    def backward(self, part: Pullback, tensors: dict[Port, torch.Tensor]) -> list[torch.Tensor]:
        """`tensors` are the needed inputs, the kept values and the seeds."""
        return self._tensors(self._run(part.backward.run, self._bound(tensors)))

    def backward_differentiably(
        self, part: Pullback, tensors: dict[Port, torch.Tensor], node: Any
    ) -> Sequence[torch.Tensor]:
        """`tensors` are the needed inputs and the seeds."""
        again = part.again(tuple(port for port, x in tensors.items() if x.requires_grad))
        binding = self._bound(tensors)
        compute = functools.partial(again.forward.run, binding)
        call = AutogradCall(compute, again, binding, list(tensors), len(part.wanted), self.place)
        if len(again.seeds) > call.num_results:
            call.origin = weakref.ref(node)
        return call.run(list(tensors.values()))

    def _run(self, function: Callable[..., list[Any]], *args: Any) -> list[Any]:
        if self.binding.options.device == "cpu":
            function, args = written_in_place, (function, *args)
        return beside_torch(self.place, function, *args)

    def _bound(self, tensors: dict[Port, torch.Tensor]) -> Binding:
        arrays, sizes, groupings, options = self.binding
        given = arrays | {port: kernel_array(x, port) for port, x in tensors.items()}
        return Binding(given, sizes, dict(groupings), options)

    def _tensors(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [tensor_of(value, self.place) for value in values]


def _is_awaited(node: Any) -> bool:
    """`autograd.grad` may ask for few of the gradients, as it does for forces."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which it raises for just those leaves that it asks for
        return True


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: AutogradCall, *tensors: torch.Tensor) -> Any:
        results, kept = call.forward()
        needed = call.needed(tensors)
        context.step, context.needed = call, list(needed)
        context.save_for_backward(*needed.values(), *kept)
        context.last_pass = context.handed_over = None
        context.set_materialize_grads(False)
        if None in (seeds := call.pullback.seeds):
            context.mark_non_differentiable(*(x for x, seed in zip(results, seeds) if not seed))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor | None) -> Any:
        # Compiled code may call `autograd.grad`, and Dynamo would then trace the compiler.
        return (_untraced if "torch._dynamo" in sys.modules else _backward)(context, grads)


def _backward(context: Any, grads: Sequence[torch.Tensor | None]) -> Any:
    call, this_pass = context.step, torch._C._current_graph_task_id()
    inputs, kept = _saved(context)
    handed, context.handed_over, context.last_pass = context.handed_over, None, this_pass
    ports, origin = call.ports, call.origin()
    if handed and handed[0] == this_pass:
        _, call, inputs, kept, earlier = handed
        grads = (*earlier, *grads)
    elif origin and _is_still_to_run(origin, this_pass) and not torch.is_grad_enabled():
        origin.handed_over = this_pass, call, inputs, kept, grads  # which does the work of both
        return (None,) * (1 + len(ports))
    pullback, asked = call.pullback, set(call.pullback.wanted).intersection(ports)
    if not torch.autograd._is_checkpoint_valid():  # true of a plain `backward()` alone
        nodes = zip(ports, context.next_functions)
        asked.intersection_update(port for port, (node, _) in nodes if _is_awaited(node))
    # What only unused results depend on gets no gradient, so that no optimiser decays it.
    pairs = itertools.zip_longest(pullback.seeds, grads)
    if absent := {port for port, x in pairs if port and x is None}:
        asked = {port for port in asked if not pullback.depends_only_on(port, absent)}
    if not asked:
        return (None,) * (1 + len(ports))
    part, tensors = pullback.only(asked), inputs | call.seeded(grads)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
        found = call.backward_differentiably(part, tensors, context)  # for `create_graph=True`
    else:
        found = call.backward(part, tensors | kept)
    gradients = {port: x for port, x in zip(part.wanted, found) if port in asked}
    return None, *map(gradients.get, ports)


def _saved(context: Any) -> tuple[dict[Port, torch.Tensor], dict[Port, torch.Tensor]]:
    """The needed inputs, and the kept values."""
    saved, kept = context.saved_tensors, context.step.pullback.kept
    return dict(zip(context.needed, saved)), dict(zip(kept, saved[len(context.needed) :]))


def _is_still_to_run(node: Any, this_pass: int) -> bool:
    is_free = node.handed_over is None or node.handed_over[0] != this_pass
    return is_free and node.last_pass != this_pass and torch._C._will_engine_execute_node(node)


_untraced = torch._disable_dynamo(_backward)
