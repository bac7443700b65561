"""Compiled functions inside `torch.compile`, as one custom op and its backward op.

The op finds its trace as any call does, so nothing that the function reads is stale. What the
backward op needs is kept here, since its shapes are not known to PyTorch, and a ticket leads to it.
"""

from __future__ import annotations

import dataclasses
import itertools
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from gdsl.errors import CompileError, DataTypeError
from gdsl.frontend.api import tracing
from gdsl.frontend.program import compiled
from gdsl.graph.graph import by_serial
from gdsl.ir.core import Space
from gdsl.torch import forms
from gdsl.torch import tensors as adapter


@dataclasses.dataclass
class _Site:
    """One call in a compiled graph."""

    function: int  # its key
    arguments: forms.Form
    result: forms.Form = ("constant", None)
    shapes: list[Any] = dataclasses.field(default_factory=list)  # None for a length that varies
    dtypes: list[torch.dtype] = dataclasses.field(default_factory=list)


_sites: dict[str, _Site] = {}
# Calls that await their backward op, for as long as PyTorch keeps their tickets.
_pending: dict[
    int, tuple[Any, adapter.AutogradCall, dict[Any, torch.Tensor], list[int | None]]
] = {}
_tickets = itertools.count()


@torch.compiler.assume_constant_result
def _new_site(function: int, arguments: forms.Form) -> str:
    name = uuid.uuid4().hex  # PyTorch's disk cache must not take it for another process's
    _sites[name] = _Site(function, arguments)
    return name


@torch.compiler.assume_constant_result
def _result_of(site: str) -> forms.Form:
    return _sites[site].result


def call(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What `torch.compile` reads in place of the call."""
    if not forms.JOINS_GRAPHS:
        return _outside_the_graph(function, args, keywords)
    parts, tracks = forms.Parts([], [], []), torch.is_grad_enabled()
    form = parts.take((tuple(args), keywords))
    if len(parts.tensors) == len(forms.leaves(form, "array")):
        return _outside_the_graph(function, args, keywords)
    needs = [x.requires_grad and tracks for x in parts.tensors]
    site = _new_site(forms.key_of(function), form)
    results = _forward(site, parts.tensors, needs, tracks, parts.integers, parts.floats)
    return forms.filled(_result_of(site), results)


@torch.compiler.disable
def _outside_the_graph(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


def _found(
    site: _Site, tensors: list[torch.Tensor], integers: list[int], floats: list[float]
) -> tuple[compiled.Call, list[int | None]]:
    """The call, and where each of its tensors is among the op's."""
    function, parts = forms.object_of(site.function), forms.Parts(list(tensors), integers, floats)
    places: dict[int, int] = {}
    call = tracing.find(function, function.key, *parts.rebuilt(site.arguments, places))
    return call, [places.get(id(x)) for x in call.tensors]


def _wanted(call: compiled.Call, places: list[int | None], needs: list[bool], tracks: bool) -> Any:
    wanted = {id(x) for x, place in zip(call.tensors, places) if place is not None and needs[place]}
    for port, x, place in zip(call.compiled.tensor_ports, call.tensors, places):
        if place is None and tracks and x.requires_grad and port in call.compiled.gradients.nodes:
            raise DataTypeError(
                f"`{port.name}` needs a gradient, but `torch.compile` cannot see that the function "
                "reads it. Pass it as an argument."
            )
    return adapter.wanted_ports(call, lambda x: id(x) in wanted)


@torch.library.custom_op(
    "gdsl::forward",
    mutates_args=(),
    schema="(str site, Tensor[] tensors, bool[] needs, bool tracks, SymInt[] integers, "
    "float[] floats) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
def _forward(site: str, tensors: Any, needs: Any, tracks: bool, integers: Any, floats: Any) -> Any:
    """The results, and then a ticket for the backward op."""
    call, places = _found(_sites[site], tensors, integers, floats)
    step = adapter.start(call, _wanted(call, places, needs, tracks))
    results, kept = step.forward()
    known = _sites[site]
    if [x.dtype for x in results] != known.dtypes or not all(map(_fits, results, known.shapes)):
        raise CompileError(
            "The shape or type of a result has changed in a way that `torch.compile` cannot see.",
            "Pass what decides it as an argument, or call `torch.compiler.reset()`.",
        )
    ticket = np.array([number := next(_tickets) if step.pullback else -1])
    if step.pullback:
        saved = dict(zip(step.pullback.kept, kept))
        unseen = {
            port: x for port, x, place in zip(step.ports, call.tensors, places) if place is None
        }
        # Copied, since PyTorch would not notice if one of these changed before it is needed.
        needed = (port for port in unseen if port in step.pullback.inputs)
        saved |= {port: unseen[port].detach().clone() for port in needed}
        watcher = weakref.ref(ticket, lambda _: _pending.pop(number, None))
        _pending[number] = watcher, step, saved, places
    return [*results, torch.from_numpy(ticket)]


def _fits(result: torch.Tensor, shape: Sequence[int | None]) -> bool:
    return result.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, result.shape))


def _example(number: Any) -> int:
    """What a size is in the call that is being compiled, without tying the code to it."""
    return number if isinstance(number, int) else number.node.hint or 2


@_forward.register_fake
def _(site: str, tensors: Any, needs: Any, tracks: bool, integers: Any, floats: Any) -> Any:
    known, numbers = _sites[site], list(map(_example, integers))
    with unset_fake_temporarily(), torch.utils._python_dispatch._disable_current_modes():
        examples = [
            torch.zeros(list(map(_example, x.shape)), dtype=x.dtype, device=x.device)
            for x in tensors
        ]
        call, places = _found(known, examples, numbers, floats)
        _wanted(call, places, needs, tracks)
        place = adapter.place_of(call) if call.tensors else tensors[0].device
    lengths = _lengths(known, call, places, tensors, integers)
    known.result = _form_of_result(call)
    results, known.shapes = [], []
    for node in call.compiled.results:
        if node.space and node.space not in lengths:
            lengths[node.space] = _other_length(known, call, node.space, integers)
        shape = (lengths[node.space], *node.shape) if node.space else node.shape
        known.shapes.append([n if isinstance(n, int) else None for n in shape])
        results.append(torch.empty(shape, dtype=getattr(torch, node.dtype.name), device=place))
    known.dtypes = [x.dtype for x in results]
    return [*results, torch.empty(1, dtype=torch.int64, device="cpu")]


def _lengths(
    site: _Site, call: compiled.Call, places: list[int | None], tensors: Any, integers: Any
) -> dict[Space, Any]:
    """PyTorch's symbol for each space whose size is that of an argument."""
    lengths = {
        port.type.space.root: tensors[place].shape[0]
        for port, place in zip(call.compiled.tensor_ports, places)
        if port.type.space and place is not None
    }
    for place in forms.leaves(site.arguments, "graph"):
        serial, sources, targets, edges = integers[place : place + 4]
        graph = by_serial[_example(serial)]
        src, dst = graph._bound("src"), graph._bound("dst")
        for port, array in call.binding.arrays.items():
            if port.relation and port.type.space and (array is src or array is dst):
                lengths.setdefault(port.target, sources if array is src else targets)
                lengths.setdefault(port.type.space.root, edges)
    return lengths


def _other_length(site: _Site, call: compiled.Call, space: Space, integers: Any) -> Any:
    """That of a derived graph, or of one inside an object, ties the code to this call's graphs."""
    of_graphs = [
        x for port in call.binding.arrays if port.relation for x in (port.target, port.type.space)
    ]
    if space.fixed is None and not any(x and x.root is space for x in of_graphs):
        return torch.library.get_ctx().new_dynamic_size()
    for place in forms.leaves(site.arguments, "graph"):
        int(integers[place])
    return call.binding.sizes[space]


def _form_of_result(call: compiled.Call) -> forms.Form:
    if call.passed_on:
        raise CompileError(
            "Inside `torch.compile`, a function cannot return a Python number or an object that it "
            "was given.",
            "Return only arrays.",
        )
    positions = [slice(i, i) for i in range(len(call.compiled.results))]
    return forms.of_result(call.compiled.filled(positions, ()))


@torch.library.custom_op(
    "gdsl::backward",
    mutates_args=(),
    schema="(Tensor ticket, Tensor[] tensors, bool[] needs, Tensor[] grads) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def _backward(ticket: Any, tensors: Any, needs: Any, grads: Any) -> Any:
    """A gradient for each tensor that needs one."""
    totals: dict[int | None, torch.Tensor] = {}
    if pending := _pending.get(int(ticket)):
        _, step, saved, places = pending
        at = dict(zip(step.ports, places))
        given = {x: tensors[at[x]] for x in step.pullback.inputs if at.get(x) is not None}
        found = step.backward(step.pullback, saved | given | step.seeded(grads))
        for port, grad in zip(step.pullback.wanted, found):
            totals[at[port]] = totals[at[port]] + grad if at[port] in totals else grad
    elif int(ticket) >= 0:
        raise CompileError("What a call kept for its gradient is gone.", "Run it uncompiled.")
    return [
        totals[i].to(x) if i in totals else x.new_zeros(x.shape)
        for i, x in enumerate(tensors)
        if needs[i]
    ]


@_backward.register_fake
def _(ticket: Any, tensors: Any, needs: Any, grads: Any) -> Any:
    return [x.new_empty(x.shape) for x, is_needed in zip(tensors, needs) if is_needed]


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    _, tensors, ctx.needs, _, *numbers = inputs
    ctx.numbers = numbers
    ctx.save_for_backward(output[-1], *tensors)


def _gradients(context: Any, grads: Any) -> Any:
    ticket, *tensors = context.saved_tensors
    found = iter(_backward(ticket, tensors, context.needs, grads[:-1]))
    per_tensor = [next(found) if is_needed else None for is_needed in context.needs]
    return None, per_tensor, None, None, *(None if x else [] for x in context.numbers)


_forward.register_autograd(_gradients, setup_context=_remember)
