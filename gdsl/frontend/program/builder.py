"""A program as it is built: its inputs, spaces and checks, and where each call finds them.

A *source* is a Python expression of the call's arguments, such as `"x"` or `"args[0].weight"`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import CompileError, DataError, Error
from gdsl.frontend.program import adapters, inputs
from gdsl.frontend.program.recorder import Recorder, Source
from gdsl.graph.validation import MOST_IDS
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.checks import NO_FAULT, Check
from gdsl.ir.core import INT64, VERTICES, Node, Space, Type, walk
from gdsl.ir.leaves import Port, constant, input_of, variable
from gdsl.ir.relations import TOTAL, view


class Size(NamedTuple):
    source: Source
    name: str
    example: int  # in the call that the program is built from


class ProgramBuilder:
    """`arguments` are those of one call. The program fits every call that passes its guards."""

    def __init__(self, **arguments: Any) -> None:
        self.recorder = Recorder(**arguments)
        self.sources: dict[Port, Source] = {}  # of each input's array
        self.groupings: dict[Port, Source] = {}
        self.tensors: dict[Port, tuple[Source, Node]] = {}  # inputs that PyTorch holds
        self.sizes: dict[Space, Size] = {}
        self.derived: dict[Any, Any] = {}  # relations that follow from others, by what from
        self.deferred: dict[Space, Callable[[], None]] = {}  # binds a space that may go unused
        self.keys: list[Port] = []
        self.checks: dict[Node, Check] = {}
        self.unusable: dict[Node, CompileError] = {}  # values that no result may depend on
        self.updates: dict[Node, Node] = {}  # each state's input, and its value after the call
        self.trained: list[Node] = []  # the inputs of the states that gdsl's optimisers train

    def array(self, source: Source, name: str, dtype: np.dtype | None = None) -> Node:
        """An input of any length, whose first axis is a new space. Kernels read it as `dtype`."""
        recorder, hold = self.recorder, self.recorder.hold
        array = recorder.value(source)
        dtype, fixed = dtype or inputs.stored_dtype(name, array), inputs.is_constant(array)
        recorder.require(
            f"type({source}) is {hold(type(array))} and {source}.dtype == {hold(array.dtype)} and "
            f"{source}.ndim == {array.ndim} and {source}.shape[1:] == {array.shape[1:]} and "
            f"{hold(inputs.is_constant)}({source}) is {fixed}",
            name,
        )
        label = name.removeprefix("self.")
        space = self.new_space(f"{label}.rows", f"len({source})", name) if array.ndim else None
        port = Port(label, Type(space, array.shape[1:], dtype), "fixed" if fixed else "data")
        return self.add_input(port, recorder.call(inputs.prepared, source, hold(dtype)))

    def tensor(
        self, source: Source, name: str, read: Callable[[Source, str], Node] | None = None
    ) -> Node:
        """As `array`, or as `read`. Floats are variables, since PyTorch may ask for a gradient."""
        array = self.recorder.call(adapters.tensors.array_of, source, repr(name))
        node = (read or self.array)(array, name)
        marked = variable(node) if node.is_float else node
        self.tensors[node.attrs["port"]] = source, marked
        return marked

    def whole(self, x: Node) -> Node:
        """All its rows as one global, such as a weight. This ties the program to their number."""
        if x.space is None:
            return x
        node = view(x, None, (self.pin(x.space), *x.shape))
        node.name = node.name or x.name
        return node

    def add_input(self, port: Port, source: str) -> Node:
        self.sources[port] = source
        return input_of(port)

    def random_key(self) -> Node:
        self.keys.append(Port("key", Type(None, (), INT64)))
        return input_of(self.keys[-1])

    def new_space(self, name: str, size: str, subject: str, fineness: int = VERTICES) -> Space:
        return self.add_space(Space(name, fineness=fineness), size, subject)

    def add_space(self, space: Space, size: str, subject: str) -> Space:
        source = self.recorder.let(size)
        self.sizes[space] = count = Size(source, subject, self.recorder.value(source))
        if count.example > MOST_IDS:
            raise DataError(f"`{subject}` has {count.example:,} rows, but ids end at {MOST_IDS:,}.")
        self.recorder.require(f"{count.source} <= {MOST_IDS}", subject)
        return space

    def require_rows(self, space: Space | None) -> None:
        """The program has work for each row of `space`, so every call must find them."""
        if space in self.deferred:
            self.deferred[space]()
            del self.deferred[space]

    def count(self, space: Space) -> int:
        """The size in the call that is being traced."""
        return self.sizes[space.root].example

    def pin(self, space: Space) -> int:
        source, name, _ = self.sizes[space.root]
        space.root.fixed = self.recorder.pin(source, name)
        return self.count(space)

    def merge(self, first: Space, second: Space) -> None:
        """From here on the two, which have one size now, are the same."""
        if first.root is not second.root:
            a, b = self.sizes[first.root], self.sizes[second.root]
            self.recorder.require(f"{a.source} == {b.source}", b.name)
            graph_first = second.root.name[0] in "VE" and first.root.name[0] not in "VE"
            second.absorb(first) if graph_first else first.absorb(second)

    def check(
        self, wrong: Node, value: Node, error: Callable[..., Error], is_of_overflow: bool = False
    ) -> None:
        """Make the call raise `error(value, sizes)` if `wrong` holds for any element."""
        fault = ew.where(wrong, ew.maximum(ew.cast(value, INT64), NO_FAULT + 1), NO_FAULT)
        fault = rows.reshape(rows.fold(rows.MAX, fault, range(len(fault.shape))), ())
        self.require_rows(fault.space)
        fault = TOTAL(fault, reducer=reducers.MAX) if fault.space else fault
        self.checks.setdefault(fault, Check(fault, error, is_of_overflow))

    def faultless(self, checks: Sequence[Check]) -> Node:
        return ew.all_of([ew.equal(check.fault, constant(NO_FAULT, INT64)) for check in checks])

    def refuse_unusable(self, roots: Sequence[Node]) -> None:
        for node in walk(roots) if self.unusable else ():
            if node in self.unusable:
                raise self.unusable[node]
