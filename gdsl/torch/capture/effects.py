"""Removes or orders side effects, such as changes in place, so that operations can be moved."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from gdsl.torch.capture.lowering import storage_of
from gdsl.torch.capture.operations import (
    LeftToPyTorch,
    OnCopy,
    Operation,
    ancestors,
    mapped,
    tensors_in,
)


def _storages(operation: Operation) -> set[int]:
    return set(map(storage_of, tensors_in(operation.example)))


def _written(operation: Operation) -> list[Operation]:
    places = operation.lowered.written if operation.lowered else []
    return [operation.inputs[place] for place in places]


def _is_idle_dropout(operation: Operation) -> bool:
    lowered = operation.lowered
    if not lowered or "dropout" not in operation.title or not torch.is_tensor(operation.example):
        return False
    drops_none = any(call.name == "dropout" and call.args[1] == 0 for call in lowered.calls)
    return not lowered.written and (drops_none or not lowered.is_random)


def see_through_idle_dropouts(operations: Sequence[Operation]) -> None:
    """PyTorch gives back the very tensor, where Dynamo's examples show a copy."""
    results = operations[-1]
    for time, dropout in reversed(list(enumerate(operations))):
        if not _is_idle_dropout(dropout):
            continue
        source, later = dropout.inputs[0], operations[time + 1 :]
        old, new = _storages(source), _storages(dropout)
        if old == new:
            continue
        if not any((old | new) & _storages(x) for y in later for x in _written(y)):
            results.redirect({x: source for x in results.inputs if x.example is dropout.example})
        elif any(
            old & _storages(x) and (i > time or not x.function)
            for i, y in enumerate(operations)
            for x in y.inputs
        ):
            raise LeftToPyTorch("it changes in place what an idle dropout has handed on")


def order_effects(inputs: Sequence[Operation], operations: Sequence[Operation]) -> None:
    """The last operation takes the graph's results.

    A change in place that nothing else could see becomes a new value. Any other stays in PyTorch,
    between the operations that read the memory before it and those that read it afterwards.
    """
    sharing: dict[int, list[Operation]] = collections.defaultdict(list)
    for operation in (*inputs, *operations):
        for storage in _storages(operation):
            sharing[storage].append(operation)
    time = {operation: i for i, operation in enumerate([*inputs, *operations])}
    last_use = {x: time[operation] for operation in operations for x in operation.inputs}

    def is_private(change: Operation, target: Operation) -> bool:
        x = target.example
        if not torch.is_tensor(x) or not any(arg is target for arg in change.args):
            return False
        if len(set(_written(change))) > 1 or (
            change.example is not None and change.example is not x
        ):
            return False
        if (change.lowered and change.lowered.unknown) or (
            x.requires_grad and not change.tracks_gradients
        ):
            return False
        return all(
            other.lowered and (other.example is x or last_use.get(other, 0) <= time[change])
            for other in sharing[storage_of(x)]
            if time[other] < time[change]
        )

    mutable = {
        storage
        for change in operations
        for target in _written(change)
        if not is_private(change, target)
        for storage in _storages(target)
    }
    newest: dict[Operation, Operation] = {}
    for operation in operations:
        operation.redirect(newest)
        targets, own = _written(operation), _storages(operation)
        if targets and mutable.isdisjoint(_storages(targets[0])):
            _make_pure(operation, targets[0])
            for other in [*sharing[storage_of(operation.example)], *newest.values()]:
                if other.example is operation.example and time[other] < time[operation]:
                    newest[other] = operation
        elif targets:
            operation.has_effect = True
        else:
            operation.base = next((x for x in operation.inputs if own & _storages(x)), None)
    _order_writes(inputs, operations, mutable)
    draws = [x for x in operations if x.lowered and x.lowered.is_random]
    for draw in draws:
        draw.has_effect = True
    # Dropout may draw other masks, so only the other draws keep their order.
    draws = [x for x in draws if x.title != "dropout"]
    for earlier, later in itertools.pairwise(draws):
        later.after.append(earlier)


def _make_pure(change: Operation, target: Operation) -> None:
    assert change.function and change.lowered
    position = next(i for i, arg in enumerate(change.args) if arg is target)
    change.function, change.example = OnCopy(change.function, position), target.example
    change.lowered.result = change.lowered.inputs[change.inputs.index(target)]
    change.lowered.written = []


def _order_writes(
    inputs: Sequence[Operation], operations: Sequence[Operation], mutable: set[int]
) -> None:
    # Arguments that share no memory in this call may do so in the next.
    arguments = [
        x
        for x in inputs
        if torch.is_tensor(x.example) and "_buffers_" not in x.name and "_parameters_" not in x.name
    ]
    changed = {x.example.dtype for x in arguments if _storages(x) & mutable}
    memory: dict[int, Any] = {storage: storage for storage in mutable}
    memory |= {
        storage_of(x.example): x.example.dtype for x in arguments if x.example.dtype in changed
    }

    def touched(others: Sequence[Operation]) -> set[Any]:
        return {memory[storage] for x in others for storage in _storages(x) if storage in memory}

    writer: dict[Any, Operation] = {}
    readers: dict[Any, list[Operation]] = collections.defaultdict(list)
    for operation in (*inputs, *operations) if memory else ():
        operation.is_mutable = bool(touched([operation]))
        read = touched(operation.inputs)
        operation.after += [writer[key] for key in read if key in writer]
        for key in touched(_written(operation)):
            operation.after += readers.pop(key, [])
            writer[key] = operation
        for key in read:
            readers[key].append(operation)


def needed(operations: Sequence[Operation]) -> list[Operation]:
    live = ancestors([operations[-1], *(x for x in operations if x.has_effect)], lambda _: True)
    for operation in live:
        operation.after = [x for x in operation.after if x in live]
    return [x for x in operations if x in live]


def reads_mutable(operation: Operation) -> bool:
    return operation.is_mutable or any(x.is_mutable for x in operation.inputs)


def share_structure(
    inputs: Sequence[Operation], operations: Sequence[Operation]
) -> tuple[list[Operation], dict[Any, Any]]:
    """Mark what depends only on integer inputs and sizes, and do each such thing once.

    Also gives the sizes that have turned out to be the same.
    """
    for result in operations[-1].inputs:
        x: Operation | None = result
        while x is not None:
            x.escapes, x = True, x.base
    for x in inputs:
        is_ids = torch.is_tensor(x.example) and _holds_integers(x.example)
        x.is_structure = not x.is_mutable and (is_ids or isinstance(x.example, torch.SymInt))
    first: dict[Any, Operation] = {}
    replaced: dict[Operation, Operation] = {}
    same_sizes: list[tuple[Any, Any]] = []
    for operation in operations[:-1]:
        # A result keeps memory of its own, since the caller may change it.
        if not (operation.escapes and operation.base):
            operation.redirect(replaced)
            operation.base = operation.base and replaced.get(operation.base, operation.base)
        is_pure = operation.lowered and not operation.has_effect and not operation.is_mutable
        operation.is_structure = (
            bool(is_pure)
            and all(x.is_structure for x in operation.inputs)
            and not any(x.requires_grad for x in tensors_in(operation.example))
        )
        if operation.is_structure:
            operation.tracks_gradients = True  # there are none
            twin = first.setdefault(_spelling(operation), operation)
            if twin is not operation:
                replaced[operation] = twin
                same_sizes += zip(_sizes_in(operation.example), _sizes_in(twin.example))
    for operation in operations:  # Dynamo asserts that sizes which meet are equal
        condition = (
            operation.args[0].example
            if operation.title == "_assert_scalar.default" and operation.inputs
            else None
        )
        if isinstance(condition, torch.SymBool) and condition.node.expr.is_Equality:
            same_sizes.append(condition.node.expr.args)
    return needed(operations), _representatives(same_sizes)


def _representatives(pairs: Sequence[tuple[Any, Any]]) -> dict[Any, Any]:
    """For each symbol, the one that stands for all that are equal to it."""
    found: dict[Any, Any] = {}
    for pair in pairs:
        if all(getattr(size, "is_Symbol", False) for size in pair):
            old, new = sorted((found.get(size, size) for size in pair), key=str, reverse=True)
            found = {key: new if value == old else value for key, value in found.items()} | {
                old: new
            }
    return found


def _holds_integers(x: torch.Tensor) -> bool:
    return not x.is_floating_point() and not x.is_complex() and x.layout is torch.strided


def _spelling(operation: Operation) -> Any:
    arguments = mapped(lambda x: f"<{id(x)}>", (operation.args, operation.kwargs), Operation)
    return operation.function, repr(arguments)


def _sizes_in(example: Any) -> list[Any]:
    found: list[Any] = []
    shapes = mapped(lambda x: tuple(x.shape), example, torch.Tensor)
    mapped(found.append, shapes, int | torch.SymInt)
    return [n.node.expr if isinstance(n, torch.SymInt) else n for n in found]
