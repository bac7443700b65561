"""Compiled functions inside `torch.compile`, as one custom op and its backward op.

Tensors, numbers and graphs are the op's arguments, so new ones need no new compile. Any other object
is known by its identity. The op finds its trace as any call does, so nothing that it reads is stale.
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
from gdsl.frontend import compiled
from gdsl.graph.graph import Graph, by_serial
from gdsl.ir.core import Space
from gdsl.runtime.devices import current_device
from gdsl.torch import tensors as adapter


@dataclasses.dataclass
class _Site:
    """One call in a compiled graph."""

    function: Any
    form: Any  # the arguments, with `(kind, value)` for each leaf
    modules: list[Any]  # whose parameters and buffers are the last of the op's tensors
    template: Any = None  # the result, with positions for its leaves
    shapes: list[Any] = dataclasses.field(default_factory=list)  # None for a length that varies


_sites: dict[str, _Site] = {}
_objects: dict[int, Any] = {}  # a function that gives each
# Calls that await their backward op, for as long as PyTorch keeps their tickets.
_pending: dict[int, tuple[Any, adapter.Step, dict[Any, torch.Tensor], list[int | None]]] = {}
_tickets = itertools.count()


@torch.compiler.assume_constant_result
def _known(value: Any) -> int:
    """PyTorch guards the object's identity, so the compiled code never outlives it."""
    key = id(value)
    try:
        _objects[key] = weakref.ref(value, lambda _: _objects.pop(key, None))
    except TypeError:
        _objects[key] = lambda: value
    return key


@torch.compiler.assume_constant_result
def _new_site(function: int, form: Any, modules: tuple[int, ...]) -> str:
    name = uuid.uuid4().hex  # PyTorch's disk cache must not take it for another process's
    _sites[name] = _Site(function, form, list(modules))
    return name


@torch.compiler.assume_constant_result
def _template(name: str) -> Any:
    return _sites[name].template


def _owned(module: torch.nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def call(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """What `torch.compile` reads in place of the call."""
    tensors: list[Any] = []
    owned: list[Any] = []
    integers: list[Any] = []
    floats: list[Any] = []
    modules: list[int] = []

    def add(kind: str, values: list[Any], *new: Any) -> tuple[str, int]:
        values.extend(new)
        return kind, len(values) - len(new)

    def formed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return add("tensor", tensors, value)
        if isinstance(value, np.ndarray):
            return add("array", tensors, torch.from_numpy(value))
        if isinstance(value, Graph):
            sizes = value.num_src, value.num_dst, value.num_edges
            return add("graph", integers, value._serial, *sizes)
        if value is None or isinstance(value, (bool, str)):
            return "constant", value
        if isinstance(value, (int, float)):
            return (
                add("int", integers, value)
                if isinstance(value, int)
                else add("float", floats, value)
            )
        if isinstance(value, dict):
            return "dict", tuple([(key, formed(part)) for key, part in value.items()])
        if isinstance(value, (tuple, list)):
            return "sequence", (_known(type(value)), tuple([formed(part) for part in value]))
        if isinstance(value, torch.nn.Module):
            modules.append(_known(value))
            owned.extend(_owned(value))
        return "object", _known(value)

    form = formed((tuple(args), keywords))
    if not owned and not any([kind == "tensor" for kind in _kinds(form)]):
        return _outside_the_graph(function, args, keywords)
    tensors += owned
    needs = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    name = _new_site(_known(function), form, tuple(modules))
    results = _forward(name, tensors, needs, torch.is_grad_enabled(), integers, floats)
    return _filled(_template(name), results)


def _kinds(form: Any) -> list[str]:
    kind, value = form
    parts = value[1] if kind == "sequence" else [x[1] for x in value] if kind == "dict" else ()
    return [kind, *[found for part in parts for found in _kinds(part)]]


def _filled(template: Any, results: list[torch.Tensor]) -> Any:
    kind, value = template
    if kind == "dict":
        return {key: _filled(part, results) for key, part in value}
    if kind == "sequence":
        parts = [_filled(part, results) for part in value[1]]
        return value[0](parts) if value[0] in (tuple, list) else value[0](*parts)
    return results[value] if kind == "tensor" else value


@torch.compiler.disable
def _outside_the_graph(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return function(*args, **keywords)


def _found(
    site: _Site, tensors: list[torch.Tensor], integers: list[int], floats: list[float]
) -> tuple[compiled.Call, list[int | None]]:
    """The call, and where each of its tensors is among the op's."""

    def rebuilt(form: Any) -> Any:
        kind, value = form
        if kind == "dict":
            return {key: rebuilt(part) for key, part in value}
        if kind == "sequence":
            container, parts = _objects[value[0]](), map(rebuilt, value[1])
            return getattr(container, "_make", container)(parts)
        if kind in ("tensor", "array"):
            return tensors[value] if kind == "tensor" else tensors[value].numpy(force=True)
        if kind == "graph":
            return by_serial[integers[value]]
        if kind in ("int", "float"):
            return (integers if kind == "int" else floats)[value]
        return value if kind == "constant" else _objects[value]()

    function = _objects[site.function]()
    call = compiled.find(function, function.key, *rebuilt(site.form))
    owned = [x for module in site.modules for x in _owned(_objects[module]())]
    places = {id(x): i for i, x in enumerate([*tensors[: len(tensors) - len(owned)], *owned])}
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
    tags=(torch.Tag.nondeterministic_seeded,),
)
def _forward(site: str, tensors: Any, needs: Any, tracks: bool, integers: Any, floats: Any) -> Any:
    """The results, and then a ticket for the backward op."""
    # Each its own object, since PyTorch may pass one tensor for two.
    call, places = _found(_sites[site], [x.detach() for x in tensors], integers, floats)
    step = adapter.start(call, _wanted(call, places, needs, tracks), current_device())
    results, kept = step.forward()
    shapes = _sites[site].shapes
    if len(results) != len(shapes) or not all(map(_fits, results, shapes)):
        raise CompileError(
            "The shape of a result has changed in a way that `torch.compile` cannot see.",
            "Pass what decides it as an argument, or call `torch.compiler.reset()`.",
        )
    ticket = np.array([number := next(_tickets) if step.pullback else -1])
    if step.pullback:
        saved = dict(zip(step.pullback.kept, kept))
        unseen = {
            port: x for port, x, place in zip(step.ports, call.tensors, places) if place is None
        }
        saved |= {port: x for port, x in unseen.items() if port in step.pullback.inputs}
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
    known.template = _template_of(call)
    results, known.shapes = [], []
    for node in call.compiled.results:
        if node.space and node.space not in lengths:
            lengths[node.space] = _other_length(known, call, node.space, integers)
        shape = (lengths[node.space], *node.shape) if node.space else node.shape
        known.shapes.append([n if isinstance(n, int) else None for n in shape])
        results.append(torch.empty(shape, dtype=getattr(torch, node.dtype.name), device=place))
    return [*results, torch.empty(1, dtype=torch.int64, device="cpu")]


def _graph_places(form: Any) -> list[int]:
    kind, value = form
    parts = value[1] if kind == "sequence" else [x[1] for x in value] if kind == "dict" else ()
    return [value] if kind == "graph" else [x for part in parts for x in _graph_places(part)]


def _lengths(
    site: _Site, call: compiled.Call, places: list[int | None], tensors: Any, integers: Any
) -> dict[Space, Any]:
    """PyTorch's symbol for each space whose size is that of an argument."""
    lengths = {
        port.type.space.root: tensors[place].shape[0]
        for port, place in zip(call.compiled.tensor_ports, places)
        if port.type.space and place is not None
    }
    for place in _graph_places(site.form):
        serial, sources, targets, edges = integers[place : place + 4]
        ids = by_serial[_example(serial)]._ids
        for port, array in call.binding.arrays.items():
            if port.target and port.type.space and (array is ids["src"] or array is ids["dst"]):
                lengths.setdefault(port.target.root, sources if array is ids["src"] else targets)
                lengths.setdefault(port.type.space.root, edges)
    return lengths


def _other_length(site: _Site, call: compiled.Call, space: Space, integers: Any) -> Any:
    """That of a derived graph, or of one inside an object, ties the code to this call's graphs."""
    ends = [port for port in call.binding.arrays if port.target and port.type.space]
    if space.fixed is None and not any(space in (x.target.root, x.type.space.root) for x in ends):
        return torch.library.get_ctx().new_dynamic_size()
    for place in _graph_places(site.form):
        int(integers[place])
    return call.binding.sizes[space]


def _template_of(call: compiled.Call) -> Any:
    def formed(value: Any) -> Any:
        if isinstance(value, dict):
            return "dict", tuple((key, formed(part)) for key, part in value.items())
        if isinstance(value, tuple | list):
            return "sequence", (type(value), tuple(map(formed, value)))
        return ("tensor", value.start) if isinstance(value, slice) else ("constant", value)

    if call.passed_on:
        raise CompileError(
            "Inside `torch.compile`, a function cannot return a Python number or an object that it "
            "was given.",
            "Return only arrays.",
        )
    return formed(
        call.compiled.filled([slice(i, i) for i in range(len(call.compiled.results))], ())
    )


@torch.library.custom_op(
    "gdsl::backward",
    mutates_args=(),
    schema="(Tensor ticket, Tensor[] tensors, bool[] needs, Tensor[] grads) -> Tensor[]",
)
def _backward(ticket: Any, tensors: Any, needs: Any, grads: Any) -> Any:
    """A gradient for each tensor that needs one."""
    totals: dict[int | None, torch.Tensor] = {}
    if pending := _pending.get(int(ticket)):
        _, step, saved, places = pending
        at = dict(zip(step.ports, places))
        given = {x: tensors[at[x]] for x in step.pullback.inputs if at.get(x) is not None}
        found = step.backward(saved | given | step.seeded(grads))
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
