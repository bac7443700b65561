"""The adapter for tensors: compiled functions read them in place, and join PyTorch's autograd."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from gdsl.errors import DataError, DataTypeError, Error
from gdsl.frontend.program import inputs, trees
from gdsl.frontend.program.compiled import Call
from gdsl.frontend.program.pullback import Pullback
from gdsl.graph.host_views import host_view
from gdsl.ir.leaves import Port
from gdsl.runtime.binding import Binding, same_contents
from gdsl.runtime.devices import current_options
from gdsl.runtime.foreign import ForeignArray
from gdsl.runtime.functor_calls import FunctorProgram
from gdsl.runtime.residency import on_host
from gdsl.torch.results import cpu_tensor, written_in_place
from gdsl.torch.threads import beside_torch

_FLOATS = (torch.float32, torch.float64)


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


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


def place_of(call: Call) -> torch.device:
    """Where the call's tensors are. As in PyTorch, a single number may be on the CPU."""
    place = call.tensors[0].device
    if all(tensor.device == place for tensor in call.tensors):
        return place
    named = zip(call.compiled.tensor_ports, call.tensors)
    places = {x.device: port.name for port, x in named if x.ndim or not x.is_cpu}
    if len(places) > 1:
        found = " and ".join(f"`{name}` is on {place}" for place, name in places.items())
        raise DataError(f"The tensors are on different devices: {found}. Move them with `.to`.")
    return next(iter(places))


def wanted_ports(call: Call, needs: Callable[[Any], bool] = needs_gradient) -> tuple[Port, ...]:
    """The inputs whose gradients PyTorch will ask for."""
    gradients = call.compiled.gradients
    wanted = [port for port, x in zip(call.compiled.tensor_ports, call.tensors) if needs(x)]
    if wanted and gradients.refusal:
        raise copy.copy(gradients.refusal)
    return tuple([port for port in wanted if port in gradients.nodes])


def start(call: Call, wanted: tuple[Port, ...]) -> AutogradCall:
    compiled, place = call.compiled, place_of(call)
    if place.type == "cuda" and call.binding.options.device == "cpu":
        options = current_options(call.tensors)  # they may lie deep inside the arguments
        call = call._replace(binding=call.binding._replace(options=options))
    device = call.binding.options.device
    if compiled.keys:
        # From PyTorch's generator, which `manual_seed` sets and checkpointing rewinds.
        keys = torch.randint(-(2**63), 2**63 - 1, (len(compiled.keys),), device="cpu").tolist()
        call.binding.arrays.update({port: np.array(key) for port, key in zip(compiled.keys, keys)})
    pullback = compiled.pullback(wanted, device) if wanted else None
    program = pullback.forward if pullback else compiled.program(device)
    if isinstance(program, FunctorProgram):  # so that autograd refuses a saved tensor that changed
        tensors = zip(compiled.tensor_ports, call.tensors)
        torch.autograd.graph.increment_version(
            [x for port, x in tensors if port in program.changed]
        )
    step = AutogradCall(pullback, call.binding, compiled.tensor_ports, len(compiled.results), place)
    step.compute = lambda: compiled.execute(call, program)
    return step


def run(call: Call) -> Any:
    step = start(call, wanted_ports(call))
    results = _Differentiable.apply(step, *call.tensors) if step.pullback else step.forward()[0]
    return call.compiled.filled(results, call.passed_on)


def on_python(function: Any, args: Sequence[Any], keywords: dict[str, Any], call: Any) -> Any:
    """The literal run, on arrays. Where that cannot serve, NumPy evaluates the trace."""
    given = [x for x in trees.leaves([args, keywords]) if isinstance(x, torch.Tensor)]
    if call and (wanted_ports(call) or not set(map(id, given)).issuperset(map(id, call.tensors))):
        return run(call)

    def plain(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        # A copy, since plain Python may keep what it is given.
        return copies.setdefault(id(x), (x, host_copy(x)))[1]

    def host_copy(x: torch.Tensor) -> np.ndarray:
        return on_host(inputs.array_from(x, "x")).copy()

    def restored(x: Any) -> Any:
        is_array = isinstance(x, np.ndarray | np.generic)
        return tensor_of(np.asarray(x), given[0].device) if is_array else x

    copies: dict[int, tuple[torch.Tensor, np.ndarray]] = {}
    args, keywords = trees.mapped(plain, (tuple(args), keywords))
    result = function.literally(args, keywords, call)
    for tensor, array in copies.values():
        if not same_contents(array, host_copy(tensor)):  # a functor has changed it
            tensor.detach().copy_(torch.from_numpy(array))
    return trees.mapped(restored, result)


class AutogradCall:
    """One call, from its forward part to its backward part. It keeps no tensor in between."""

    compute: Callable[[], list[Any]]

    def __init__(
        self,
        pullback: Any,
        binding: Binding,
        ports: Sequence[Port],
        num_results: int,
        place: torch.device,
    ) -> None:
        self.pullback: Pullback = pullback
        self.binding, self.ports, self.num_results, self.place = binding, ports, num_results, place

    def forward(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The results, and the values kept for the backward part."""
        pullback, (arrays, sizes, groupings, options) = self.pullback, self.binding
        if pullback:
            # Nothing would notice if one of the caller's own arrays changed before it is needed.
            lasting = {port: x for port, x in arrays.items() if port.kind in ("fixed", "scalar")}
            for port in pullback.inputs:
                if port not in lasting and port not in self.ports:
                    lasting[port] = np.array(on_host(arrays[port]))
            self.binding = Binding(lasting, sizes, dict(groupings), options)
        values = self._run(self.compute)
        del self.compute
        kept = values[len(values) - len(pullback.kept) :] if pullback else []
        return self._tensors(values[: self.num_results]), self._tensors(kept)

    def needed(self, tensors: Sequence[torch.Tensor]) -> dict[Port, torch.Tensor]:
        """Those of the call's tensors that the gradients depend on."""
        return {port: x for port, x in zip(self.ports, tensors) if port in self.pullback.inputs}

    def seeded(self, grads: Sequence[torch.Tensor]) -> dict[Port, torch.Tensor]:
        """`embedding` and `gather` may hand back a sparse gradient."""
        return {seed: grad.to_dense() for seed, grad in zip(self.pullback.seeds, grads) if seed}

    def backward(self, tensors: dict[Port, torch.Tensor]) -> list[torch.Tensor]:
        """`tensors` are the needed inputs, the kept values and the seeds."""
        binding = self._bound(tensors)
        return self._tensors(self._run(self.pullback.backward.run, binding))

    def backward_differentiably(self, tensors: dict[Port, torch.Tensor]) -> Sequence[torch.Tensor]:
        """`tensors` are the needed inputs and the seeds."""
        again = self.pullback.again(tuple(port for port, x in tensors.items() if x.requires_grad))
        binding = self._bound(tensors)
        count = len(self.pullback.wanted)
        step = AutogradCall(again, binding, list(tensors), count, self.place)
        step.compute = lambda: again.forward.run(binding)
        return _Differentiable.apply(step, *tensors.values())

    def _run(self, function: Callable[..., list[Any]], *args: Any) -> list[Any]:
        if self.binding.options.device == "cpu":
            function, args = written_in_place, (function, *args)
        return beside_torch(self.place, function, *args)

    def _bound(self, tensors: dict[Port, torch.Tensor]) -> Binding:
        arrays, sizes, groupings, options = self.binding
        given: dict[Port, Any] = dict(arrays)
        for port, x in tensors.items():
            given[port] = inputs.prepared(array_of(x.contiguous(), port.name), port.type.dtype)
        return Binding(given, sizes, dict(groupings), options)

    def _tensors(self, values: Sequence[Any]) -> list[torch.Tensor]:
        return [tensor_of(value, self.place) for value in values]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: AutogradCall, *tensors: torch.Tensor) -> Any:
        results, kept = step.forward()
        needed = step.needed(tensors)
        context.step, context.needed = step, list(needed)
        context.save_for_backward(*needed.values(), *kept)
        if None in (seeds := step.pullback.seeds):
            context.mark_non_differentiable(*(x for x, seed in zip(results, seeds) if not seed))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *grads: torch.Tensor) -> Any:
        step, saved = context.step, context.saved_tensors
        tensors = dict(zip(context.needed, saved)) | step.seeded(grads)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors.values()):
            found = step.backward_differentiably(tensors)  # for `create_graph=True`
        else:
            tensors.update(zip(step.pullback.kept, saved[len(context.needed) :]))
            found = step.backward(tensors)
        return None, *map(dict(zip(step.pullback.wanted, found)).get, step.ports)
