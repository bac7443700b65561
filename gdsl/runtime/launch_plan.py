"""The launch plan that every back end replays: kernels in order, their buffers and arguments.

An argument here says what a call must supply, and never holds an address or a size. So one plan
serves every call. A back end adds the arguments by which it shares a kernel's work out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from gdsl.codegen.loops import LoopNest
from gdsl.codegen.parameters import Parameter, Role
from gdsl.codegen.source import Source
from gdsl.graph.grouping import Grouping
from gdsl.ir.core import Node, Space
from gdsl.ir.leaves import CONSTANT, INPUT, Port
from gdsl.passes.kernels import Kernel, Plan, buffer_of, is_given
from gdsl.passes.memory import Arena
from gdsl.runtime.binding import Binding
from gdsl.runtime.devices import RunOptions


@dataclasses.dataclass(frozen=True)
class Given:
    """An input, which the caller holds."""

    port: Port


@dataclasses.dataclass(frozen=True)
class Constant:
    node: Node


@dataclasses.dataclass(frozen=True)
class Output:
    """A buffer that each call allocates, since it outlives the call."""

    node: Node


@dataclasses.dataclass(frozen=True)
class Intermediate:
    """A buffer in the arena."""

    node: Node


@dataclasses.dataclass(frozen=True)
class Size:
    space: Space | None


@dataclasses.dataclass(frozen=True)
class Immediate:
    value: int


Buffer = Given | Constant | Output | Intermediate
Argument = Buffer | Size | Immediate


class Step(Protocol):
    """One kernel as a back end prints it: what `explain`, `profile` and the tuner read."""

    kernel: Kernel
    nest: LoopNest

    @property
    def sources(self) -> list[Source]: ...
    @property
    def tuning_key(self) -> str: ...
    def grouping(self, binding: Binding) -> Grouping: ...
    def under(self, options: RunOptions) -> Step: ...
    def assembly(self) -> str: ...
    def details(self, binding: Binding) -> dict[str, Any]: ...


class LaunchPlan:
    """The last outputs of `plan` are new values of `states`.

    They wait in the arena if they are to be `copied` there, and else take the states' place.
    """

    def __init__(self, plan: Plan, states: Sequence[Port], copied: bool) -> None:
        self.results = plan.outputs[: len(plan.outputs) - len(states)]
        self.commits = list(zip(states, map(buffer_of, plan.outputs[len(self.results) :])))
        self.arena = Arena(plan, self.results if copied else plan.outputs)
        written = (node for kernel in plan.kernels for node in kernel.writes)
        self.changed = [node for node in written if node.op is INPUT]  # by kernels with effects

    def buffer(self, node: Node) -> Buffer:
        node = buffer_of(node)
        if is_given(node):
            return Constant(node) if node.op is CONSTANT else Given(node.attrs["port"])
        return Intermediate(node) if node in self.arena.starts else Output(node)

    def argument(self, parameter: Parameter) -> Argument | None:
        """None if it is for the back end to give."""
        match parameter:
            case Parameter(Role.BUFFER | Role.SECOND_BUFFER, node):
                return self.buffer(node)
            case Parameter(Role.SIZE, space):
                return Size(space)
            case Parameter(Role.NUMBER, (_, value)):
                return Immediate(value)
        return None

    def harmless(self, binding: Binding) -> Binding:
        """For a trial run: with copies of the arrays that kernels change."""
        ports = (node.attrs["port"] for node in self.changed)
        copies = {port: np.array(binding.arrays[port]) for port in ports}
        return binding._replace(arrays=binding.arrays | copies) if copies else binding
