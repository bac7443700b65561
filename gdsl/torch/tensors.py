"""The adapter for tensors: compiled functions read them in place, and join PyTorch's autograd."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gdsl.errors import DataError
from gdsl.frontend.program import inputs, trees
from gdsl.frontend.program.compiled import Call
from gdsl.ir.leaves import Port
from gdsl.runtime.binding import same_contents
from gdsl.runtime.devices import current_options
from gdsl.runtime.functor_calls import FunctorProgram
from gdsl.runtime.residency import on_host
from gdsl.torch.autograd import AutogradCall, drawn_keys, tensor_of


def needs_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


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
    call.binding.arrays.update(drawn_keys(compiled.keys))
    pullback = compiled.pullback(wanted, device) if wanted else None
    program = pullback.forward if pullback else compiled.program(device)
    if isinstance(program, FunctorProgram):  # so that autograd refuses a saved tensor that changed
        tensors = zip(compiled.tensor_ports, call.tensors)
        torch.autograd.graph.increment_version(
            [x for port, x in tensors if port in program.changed]
        )
    compute = functools.partial(compiled.execute, call, program)
    ports, count = compiled.tensor_ports, len(compiled.results)
    return AutogradCall(compute, pullback, call.binding, ports, count, place)


def run(call: Call) -> Any:
    results = start(call, wanted_ports(call)).run(call.tensors)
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
