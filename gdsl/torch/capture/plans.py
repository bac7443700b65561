"""A captured graph as one Python function, which calls programs and PyTorch's ops in turn."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from gdsl.torch.aten.values import Unsupported
from gdsl.torch.capture.derived import Remembered, Watched
from gdsl.torch.capture.importer import Importer
from gdsl.torch.capture.lengths import Lengths
from gdsl.torch.capture.operations import Operation, Script, Variable, ancestors, mapped
from gdsl.torch.capture.partition import Partition, is_part
from gdsl.torch.capture.programs import Program

NO_GAIN = "no gather or scatter is near enough to gain"
_tensor_of = operator.attrgetter("tensor")


class Plan:
    """`run` takes the graph's inputs. `fused` and `reasons` say what became of its operations."""

    def __init__(
        self,
        inputs: Sequence[Operation],
        operations: Sequence[Operation],
        lengths: Lengths,
        widths: dict[Any, Any],
        device: torch.device,
    ) -> None:
        self._inputs, self._operations = inputs, operations
        refused: dict[Operation, str] = {}
        while True:
            self._partition = partition = Partition(operations, lengths, widths, device, refused)
            self._programs: dict[int, tuple[Program, list[Operation]]] = {}
            count = len(refused)
            for stage in sorted({partition.stages[x] for x in partition.fused}):
                refused |= self._add_program(stage, lengths, widths, device)
            if len(refused) == count:
                break
        self.fused = [
            x for x in operations if x in partition.fused and partition.stages[x] in self._programs
        ]
        self.reasons = (
            dict.fromkeys(partition.fused.difference(self.fused), NO_GAIN) | partition.reasons
        )
        self.run = self._function()

    def _add_program(
        self, stage: int, lengths: Lengths, widths: dict[Any, Any], device: torch.device
    ) -> dict[Operation, str]:
        """Gives what cannot be imported after all, now that its inputs come from elsewhere."""
        partition = self._partition
        own = {x for x in partition.fused if partition.stages[x] == stage}
        near = ancestors(own, lambda x: x in own or x in partition.free)
        inside = [x for x in self._operations if x in own or (x in near and x in partition.free)]

        def is_needed_outside(x: Operation) -> bool:
            users = partition.users[x]
            return any(is_needed_outside(y) if y in partition.free else y not in own for y in users)

        outputs = [x for x in inside if x in own and is_needed_outside(x)]
        importer = Importer(set(inside), lengths, widths)
        importer.device = device
        for operation in (x for x in inside if x in own):
            try:
                importer.value(operation)
            except Unsupported as reason:
                return {operation.args[0] if is_part(operation) else operation: str(reason)}
        try:
            program = Program(inside, outputs, importer)
        except Unsupported as reason:
            return dict.fromkeys(own, str(reason))
        # If every value has to be stored anyway, PyTorch's kernels are as good.
        if outputs and program.gains and len(own) > len(outputs):
            self._programs[stage] = program, outputs
        return {}

    def _function(self) -> Any:
        partition, script, fused = self._partition, Script(), set(self.fused)
        variables: dict[Operation, Any] = {x: script.parameter() for x in self._inputs}
        in_pytorch = [
            x
            for x in self._operations
            if x in partition.stages and x not in fused and not x.is_structure
        ]
        derived = self._derive(script, variables, self._structure_in_use(in_pytorch))

        def tensor(x: Operation) -> Variable:
            if x in variables:
                return variables[x]
            if not x.is_structure or self._is_redone(x):
                variables[x] = script.run(x, tensor)
            elif torch.is_tensor(x.example):
                variables[x] = script.call(_tensor_of, derived[x])
                if x.escapes:
                    variables[x] = script.call(torch.clone, variables[x])
            else:
                variables[x] = derived[x]
            return variables[x]

        def argument(x: Operation) -> Variable:
            if x in derived:
                return derived[x]
            # A program may keep an input for its gradients, where PyTorch would not have.
            return script.call(torch.clone, tensor(x)) if x.is_mutable else tensor(x)

        for stage in sorted(set(partition.stages.values())):
            # What would have been this stage's program still has to follow the rest.
            for x in sorted(in_pytorch, key=partition.fused.__contains__):
                if partition.stages[x] == stage:
                    tensor(x)
            if stage in self._programs:
                program, outputs = self._programs[stage]
                results = script.call(program, *map(argument, program.inputs))
                variables |= {
                    x: script.call(operator.getitem, results, i) for i, x in enumerate(outputs)
                }
        return script.function(mapped(tensor, self._operations[-1].args, Operation))

    def _is_redone(self, x: Operation) -> bool:
        """For structure: whether PyTorch's ops get it afresh, not from what is remembered."""
        if isinstance(x.example, tuple | list) or _is_of_sizes(x):
            return True
        return x.base is not None if x.escapes else x in self._partition.free

    def _structure_in_use(self, in_pytorch: Sequence[Operation]) -> list[Operation]:
        free, given = (
            self._partition.free,
            [x for p, _ in self._programs.values() for x in p.inputs],
        )
        users = {*in_pytorch, self._operations[-1]}

        def is_run(x: Operation) -> bool:
            return self._is_redone(x) if x.is_structure else x in users or x in free

        numbers = [x for x in given if not torch.is_tensor(x.example)]
        found = {
            x
            for x in ancestors([*users, *numbers], is_run)
            if x.is_structure and x.function and not is_run(x)
        }
        found |= {x for x in given if x.is_structure and torch.is_tensor(x.example)}
        return [x for x in (*self._inputs, *self._operations) if x in found]

    def _derive(
        self, script: Script, variables: dict[Operation, Any], wanted: Sequence[Operation]
    ) -> dict[Operation, Variable]:
        """Values are remembered in groups by the tensors they come from, as some change often."""
        groups: dict[tuple[Operation, ...], list[Operation]] = {}
        for x in wanted:
            sources = ancestors([x], lambda _: True)
            roots = tuple(y for y in self._inputs if y in sources and torch.is_tensor(y.example))
            groups.setdefault(roots, []).append(x)
        watched = dict.fromkeys(x for roots in groups for x in roots)
        snapshots = {x: script.call(Watched(), variables[x]) for x in watched}
        derived: dict[Operation, Variable] = {}
        for roots, group in groups.items():
            sources, inner = ancestors(group, lambda _: True), Script()
            sizes = [x for x in self._inputs if x in sources and x not in roots]
            known: dict[Operation, Variable] = {x: inner.parameter() for x in (*roots, *sizes)}
            for x in (x for x in self._operations if x in sources):
                known[x] = inner.run(x, known.__getitem__)
            function = inner.function([known[x] for x in group])
            remembered = Remembered(
                function, (function.signature, torch.get_default_dtype()), len(roots)
            )
            results = script.call(
                remembered, *map(snapshots.get, roots), *map(variables.get, sizes)
            )
            derived |= {x: script.call(operator.getitem, results, i) for i, x in enumerate(group)}
        return derived


def _is_of_sizes(x: Operation) -> bool:
    """Arithmetic on sizes costs less than looking its result up."""
    return not any(torch.is_tensor(y.example) for y in (x, *x.inputs))
