"""Decides which operations are fused, and into which program.

A graph runs in stages. Each has some operations that PyTorch runs, followed by one fused program.
PyTorch's operations come as early as they can and fused ones as late, so that few values have to
be stored between programs.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gdsl.errors import Error
from gdsl.torch.aten.values import Unsupported
from gdsl.torch.capture.effects import reads_mutable
from gdsl.torch.capture.importer import Importer
from gdsl.torch.capture.lengths import Lengths
from gdsl.torch.capture.operations import Operation, tensors_in


def is_part(operation: Operation) -> bool:
    """Whether it picks one result of an operation that has several."""
    is_item = operation.function is operator.getitem
    return is_item and isinstance(getattr(operation.args[0], "example", None), tuple | list)


def _same_tensor(operation: Operation) -> list[Operation]:
    """It, and what it hands on as it is, as `contiguous` and `to` may."""
    base = operation.base
    return [operation, *(_same_tensor(base) if base and base.example is operation.example else ())]


class Partition:
    """`free` operations are views and constants, which each side that needs them does itself."""

    def __init__(
        self,
        operations: Sequence[Operation],
        lengths: Lengths,
        widths: dict[Any, Any],
        device: torch.device,
        refused: dict[Operation, str],
    ) -> None:
        self._operations, self.reasons = operations, dict(refused)
        self.users: dict[Operation, list[Operation]] = collections.defaultdict(list)
        for operation in operations:
            for x in operation.inputs:
                self.users[x].append(operation)
        # The caller may ask autograd for the gradient of a result, so all its uses must be seen.
        results = {name for x in operations[-1].inputs for name in _same_tensor(x)}
        self._watched = {
            x
            for x in results
            if any(y.requires_grad for y in tensors_in(x.example))
            and any(
                y is not operations[-1] and not (y in results and x in _same_tensor(y))
                for y in self.users[x]
            )
        }
        self.fused: set[Operation] = set()
        self.free: set[Operation] = set()
        importer = Importer((), lengths, widths)
        importer.device = device
        for operation in operations[:-1]:
            self._try(operation, importer)
        self.stages = self._staged()

    def _try(self, operation: Operation, importer: Importer) -> None:
        lowered, tensors = operation.lowered, tensors_in(operation.example)
        if not lowered or not tensors or operation in self.reasons:
            return
        is_ids = all(x.dtype in (torch.int32, torch.int64) for x in tensors)
        is_free = bool(operation.base) or lowered.is_factory or is_ids
        if is_part(operation):
            if (whole := operation.args[0]) not in self.fused and whole not in self.free:
                return
            is_free = whole in self.free
        if (operation.is_structure and not is_free) or (is_free and operation in self._watched):
            return
        if operation.is_mutable or lowered.written or (is_free and reads_mutable(operation)):
            if not is_free and any(x.is_floating_point() for x in tensors):
                self.reasons[operation] = (
                    lowered.unknown or "its memory is shared, and changed in place"
                )
            return
        try:
            value = importer.imported(operation)
            if isinstance(value, list) and not is_free:
                for user in self.users[operation]:
                    if (
                        not is_part(user)
                        or not isinstance(user.args[1], int)
                        or not value[user.args[1]]
                    ):
                        raise Unsupported("it gives positions")
        except (Unsupported, Error) as reason:
            if not operation.is_structure:
                self.reasons[operation] = str(reason).partition("\n")[0]
        else:
            importer.values[operation] = value
            (self.free if is_free else self.fused).add(operation)

    def _staged(self) -> dict[Operation, int]:
        needs: dict[Operation, set[Operation]] = {}
        for operation in self._operations:
            sources = (needs[x] if x in self.free else {x} for x in operation.inputs)
            needs[operation] = set(operation.after).union(*sources)

        def gap(earlier: Operation, later: Operation) -> bool:
            return earlier in self.fused and (later not in self.fused or earlier in self._watched)

        placed = [x for x in self._operations[:-1] if x not in self.free]
        stages: dict[Operation, int] = {}
        for x in placed:
            stages[x] = max((stages.get(y, 0) + gap(y, x) for y in needs[x]), default=0)
        last = max((stages[x] for x in self.fused), default=0)
        limits: dict[Operation, int] = collections.defaultdict(lambda: last + 1)
        for x in reversed(placed):
            if x in self.fused:
                stages[x] = min(limits[x], last)
            elif x.lowered and x.lowered.written:  # so that a call that raises changes little
                stages[x] = max(limits[x], stages[x])
            for y in needs[x]:
                limits[y] = min(limits[y], stages[x] - gap(y, x))
        return stages | {x: stages[x.args[0]] for x in self.fused if is_part(x)}
