"""The ATen ops that one operation runs, found by running it on fake tensors."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode

from gdsl.torch.aten import RULES
from gdsl.torch.capture.operations import Operation, mapped, tensors_in

# Their first argument only lends them its type or its shape.
_LIKE = frozenset(
    "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty".split()
)
_FACTORIES = _LIKE | {"zeros", "ones", "full", "empty", "scalar_tensor"}
# These draw only when they train, and then say so in their third argument.
_DROPOUTS = frozenset(["dropout"])


class Slot:
    """A tensor within one operation."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.storage = storage_of(tensor)


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


@dataclasses.dataclass
class AtenCall:
    name: str  # without the underscore of an in-place form
    overload: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Slot]
    written: list[Slot]


@dataclasses.dataclass
class Lowered:
    inputs: list[Slot | None]  # one for each of the operation's, if that is a tensor
    calls: list[AtenCall]
    result: Any = None
    written: list[int] = dataclasses.field(default_factory=list)  # places among the inputs
    is_random: bool = False
    unknown: str = ""  # why `calls` is not all that it does

    @property
    def is_factory(self) -> bool:
        return bool(self.calls) and all(call.name in _FACTORIES for call in self.calls)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self.is_random = False
        self._slots: dict[int, tuple[torch.Tensor, Slot]] = {}

    def slot(self, tensor: torch.Tensor) -> Slot:
        if id(tensor) not in self._slots:
            self._slots[id(tensor)] = tensor, Slot(tensor)
        return self._slots[id(tensor)][1]

    def _argument(self, tensor: torch.Tensor) -> Any:
        """PyTorch wraps some Python numbers in tensors."""
        if id(tensor) in self._slots or tensor.ndim:
            return self.slot(tensor)
        known = getattr(tensor, "constant", tensor)
        if known is None:
            return self.slot(tensor)
        with torch.utils._python_dispatch._disable_current_modes():
            return known.item()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op.namespace == "prim" or name.startswith("sym_"):
            return op(*args, **kwargs)
        name = name.removesuffix("_") if name.removesuffix("_") in RULES else name
        if name not in RULES:
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        given = mapped(self._argument, (args, kwargs), torch.Tensor)
        result = op(*args, **kwargs)
        if name in _LIKE:
            given = (None, *given[0][1:]), given[1]
        draws = torch.Tag.nondeterministic_seeded in op.tags
        self.is_random |= bool(args[2]) if name in _DROPOUTS else draws
        results, written = (
            list(map(self.slot, tensors_in(x))) for x in (result, _written(op, args, kwargs))
        )
        self.calls.append(AtenCall(name, op._overloadname, given[0], given[1], results, written))
        return result


def _written(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    formals = op._schema.arguments
    given = dict(zip((x.name for x in formals), args)) | kwargs
    names = [x.name for x in formals if x.alias_info and x.alias_info.is_write]
    # The norms do not declare that they update their statistics.
    if given.get("training") or given.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def _opaque(operation: Operation, reason: str, may_write: bool = True) -> Lowered:
    inputs = operation.inputs
    written = [place for place, x in enumerate(inputs) if may_write and tensors_in(x.example)]
    return Lowered([None] * len(inputs), [], None, written, True, reason)


def lower(operation: Operation, makes_sizes: bool = False) -> Lowered:
    """Call this under the graph's fake mode. What `makes_sizes` from data is not run again."""
    function, inputs = operation.function, operation.inputs
    assert function is not None
    if isinstance(function, HigherOrderOperator):
        return _opaque(operation, "it runs a function of its own")
    if isinstance(function, OpOverload | OpOverloadPacket):
        packet = getattr(function, "overloadpacket", function)
        space, _, name = packet._qualified_op_name.partition("::")
        if space != "aten" and not (space == "gdsl" and name in RULES):
            schemas = (getattr(packet, form)._schema for form in packet.overloads())
            return _opaque(operation, "it is a custom op", any(x.is_mutable for x in schemas))
    if makes_sizes or not tensors_in([operation.example, *(x.example for x in inputs)]):
        return Lowered([None] * len(inputs), [], unknown="its result depends on the data")
    recorder = _Recorder()
    slots = [recorder.slot(x.example) if torch.is_tensor(x.example) else None for x in inputs]
    args, kwargs = mapped(lambda x: x.example, (operation.args, operation.kwargs), Operation)
    try:
        # Below autograd, `linear`, `einsum` and the like arrive whole.
        with torch._C._AutoDispatchBelowAutograd(), recorder:
            result = function(*args, **kwargs)
    except Exception as error:
        return _opaque(operation, f"it cannot be traced ({type(error).__name__})")
    changed = {x.storage for x in itertools.chain(*(call.written for call in recorder.calls))}
    written = [
        place
        for place, x in enumerate(inputs)
        if not changed.isdisjoint(map(storage_of, tensors_in(x.example)))
    ]
    result = mapped(recorder.slot, result, torch.Tensor)
    return Lowered(slots, recorder.calls, result, written, recorder.is_random)
