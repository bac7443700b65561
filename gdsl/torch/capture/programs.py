"""One fused program of a captured graph, and the same operations in PyTorch to fall back on."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gdsl.errors import DataError, DebugError, DeviceError
from gdsl.frontend.api import debugging
from gdsl.frontend.program.lowering import built
from gdsl.frontend.program.pullback import Gradients, Pullback
from gdsl.graph.validation import MOST_IDS
from gdsl.ir.core import Space, at_line, walk
from gdsl.ir.leaves import STOP_GRADIENT, Port
from gdsl.passes import notes
from gdsl.runtime.binding import Binding, Formulas
from gdsl.runtime.devices import current_options
from gdsl.torch import autograd, reporting
from gdsl.torch.aten.tables import Table
from gdsl.torch.aten.values import End, Entries, Value, inserted, require
from gdsl.torch.capture.derived import Derived, Index
from gdsl.torch.capture.importer import Importer
from gdsl.torch.capture.operations import Operation, Script, Variable, failure
from gdsl.torch.capture.reading import memory_order

# While this holds a list, each call of a program is added to it, and PyTorch computes the results.
inspected = contextvars.ContextVar[list[tuple["Program", Binding]] | None](
    "inspected", default=None
)


class _Input(NamedTuple):
    port: Port
    place: int  # among the arguments
    axis: int | None


class _Index(NamedTuple):
    port: Port
    degree: Port | None
    place: int | None  # None for the row of each of a table's entries
    wraps: bool


class Program:
    """Its arguments are the values of `inputs`, with a `Derived` for a tensor that is structure."""

    def __init__(
        self, operations: Sequence[Operation], outputs: Sequence[Operation], importer: Importer
    ) -> None:
        inside = set(operations)
        given = (x for operation in operations for x in operation.inputs if x not in inside)
        self.inputs = list(dict.fromkeys(given))
        self.name = next((x.line.function for x in outputs if x.line), "forward")
        self._in_pytorch = _script(self.inputs, operations, outputs)
        values: list[Value] = [importer.value(x) for x in outputs]
        self.results, ends, degrees = importer.related([x.node for x in values])
        self._layouts = [
            (x.axis, memory_order(y.example), x.entries.columns if isinstance(x, Table) else 0)
            for x, y in zip(values, outputs)
        ]
        # What is only compared gets no gradient, which is not the same as zeros.
        reached = set(walk(self.results, stop=lambda x: x.op is STOP_GRADIENT or not x.is_float))
        self._variables = {port: x for port, x in importer.variables.items() if x in reached}
        self._keys = importer.builder.keys
        self._place, self._least_rows = importer.device, importer.builder.least_rows
        self._plan_inputs(importer, ends, degrees)
        self._plan_sizes(importer)
        self.notes: dict[notes.Note, None] = {}
        self._built: dict[Any, Any] = {}
        self._is_compared = self._has_run = False
        self._failure: reporting.Outcomes | None = None

    def _plan_inputs(
        self, importer: Importer, ends: dict[End, Port], degrees: dict[End, Port]
    ) -> None:
        used = set(Formulas(self.results).ports)
        place = {x: i for i, x in enumerate(self.inputs)}
        inputs = [_Input(port, place[x], axis) for port, (x, axis) in importer.ports.items()]
        self._shapes = [x for x in inputs if x.port.kind != "scalar"]
        self._tables = [
            (x.place, space)
            for x in inputs
            if isinstance(space := x.port.type.space, Entries)
            and importer.shape(self.inputs[x.place].example)[x.axis or 0] is not space
        ]
        place_of = {x.port: x.place for x in inputs}
        self._tensors, self._fixed, self._scalars = (
            [x for x in inputs if x.port in used and x.port.kind == kind]
            for kind in ("data", "fixed", "scalar")
        )
        self._tensor_ports = [x.port for x in self._tensors]
        self._indices = [
            _Index(
                port,
                degrees[end] if degrees[end] in used else None,
                place_of.get(end.ids.attrs["port"]),
                end not in importer.builder.never_negative,
            )
            for end, port in ends.items()
        ]

    def _plan_sizes(self, importer: Importer) -> None:
        """Each space gets its size from an argument that is a number, or an axis of a tensor."""
        sources: dict[Any, tuple[int, int | None]] = {}
        for place, x in enumerate(x.example for x in self.inputs):
            if isinstance(x, torch.SymInt):
                sources.setdefault(importer.length(x), (place, None))
            elif torch.is_tensor(x):
                sources |= {n: (place, axis) for axis, n in enumerate(importer.shape(x))}
        spaces = importer.builder.spaces.values()
        self._fixed_sizes = {x: x.fixed for x in spaces if x.fixed is not None}
        self._sizes = [(x, *sources[x]) for x in spaces if x.fixed is None and x in sources]
        self._entries = [x for x in spaces if isinstance(x, Entries) and x.vertices in sources]
        self._columns: dict[Space | None, int] = {x: x.columns for x in self._entries}
        known = {*sources, *self._fixed_sizes, *self._entries}
        needed = {*Formulas(self.results).spaces, *(x.port.target for x in self._indices)}
        require(needed <= known, "a size is not known before it runs")

    @property
    def gains(self) -> bool:
        return bool(self._indices)

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        plain = [x.tensor if type(x) is Derived else x for x in args]
        if self._failure:
            reporting.ran(self._failure, None)
        if self._failure or (bound := self._bound(args, plain)) is None:
            return self._in_pytorch(*plain)
        if (calls := inspected.get()) is not None:
            calls.append((self, bound[0]))
            return self._in_pytorch(*plain)
        try:
            results = self._run(*bound)
        except (DataError, DeviceError, MemoryError):
            raise
        except Exception as error:
            if self._has_run:
                raise
            self._failure = reporting.Outcomes([("", f"left to PyTorch: {failure(error)}")], "")
            return self(*args)
        self._has_run = True
        if debugging.is_on() and not self._is_compared and not self._keys:
            self._compare(args, plain)
        return results

    def _bound(self, args: Any, plain: Any) -> tuple[Binding, list[torch.Tensor]] | None:
        """None for a call that kernels must not see. PyTorch then has its own error for it."""
        sizes: dict[Space, int] = dict(self._fixed_sizes)
        for space, place, axis in self._sizes:
            sizes[space] = size = plain[place] if axis is None else plain[place].shape[axis]
            if not self._least_rows.get(space, 0) <= size <= MOST_IDS:
                return None
        for entries in self._entries:
            size = sizes[entries.vertices] * entries.columns
            fits = self._least_rows.get(entries, 0) <= size <= MOST_IDS
            if sizes.setdefault(entries, size) != size or not fits:
                return None
        plain = list(plain)
        for place, entries in self._tables:
            if plain[place].shape[:2] != (sizes[entries.vertices], entries.columns):
                return None
            plain[place] = plain[place].flatten(0, 1)
        for port, place, axis in self._shapes:
            own, shape, _ = port.type
            if plain[place].shape != (inserted(shape, axis or 0, sizes[own]) if own else shape):
                return None
        arrays: dict[Port, Any] = {}
        indices: dict[Any, Index] = {}
        for port, degree, source, wraps in self._indices:
            if source is None:
                ids = _row_ids(sizes[port.target], self._columns[port.type.space], self._place)
            else:
                ids = args[source] if type(args[source]) is Derived else Derived(args[source])
            if (index := ids.index(sizes[port.target], wraps)) is None:
                return None
            arrays[port], indices[port] = index.ids, index
            if degree:
                arrays[degree] = index.degree
        groupings: dict[Port, Any] = {
            port: functools.partial(index.grouping, indices.get(port.opposite))
            for port, index in indices.items()
        }
        for port, place, axis in self._fixed:
            arrays[port] = args[place].array(axis)
            if isinstance(port.type.space, Entries):
                arrays[port] = arrays[port].reshape(sizes[port.type.space], *port.type.shape)
        for port, place, _ in self._scalars:
            arrays[port] = np.array(args[place], port.type.dtype)
        tensors = [
            (plain[place].movedim(axis, 0) if axis else plain[place]).contiguous()
            for _, place, axis in self._tensors
        ]
        for port, tensor in zip(self._tensor_ports, tensors):
            arrays[port] = autograd.kernel_array(tensor, port)
        arrays |= autograd.drawn_keys(self._keys)
        return Binding(arrays, sizes, groupings, current_options(plain)), tensors

    @functools.cached_property
    def _gradients(self) -> Gradients:
        with notes.collecting(self.notes), at_line(None):
            return Gradients.of(self.results, self._variables)

    def runnable(self, device: str) -> Any:
        if device not in self._built:
            with notes.collecting(self.notes), at_line(None):
                self._built[device] = built(self.results, (), device)
        return self._built[device]

    def _pullback(self, device: str) -> Pullback | None:
        if (device, "pullback") not in self._built:
            wanted, found = tuple(self._gradients.nodes), None
            if wanted:
                with notes.collecting(self.notes), at_line(None):
                    found = Pullback(self.results, (), self._gradients, wanted, device)
            self._built[device, "pullback"] = found
        return self._built[device, "pullback"]

    def _run(self, binding: Binding, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        device = binding.options.device
        pullback = self._pullback(device) if self._variables and torch.is_grad_enabled() else None
        program = pullback.forward if pullback else self.runnable(device)
        compute, ports = functools.partial(program.run, binding), self._tensor_ports
        call = autograd.AutogradCall(
            compute, pullback, binding, ports, len(self.results), self._place
        )
        results = call.run(tensors)
        return [_laid_out(x, *layout) for x, layout in zip(results, self._layouts)]

    def _compare(self, args: Any, plain: Any) -> None:
        """With PyTorch, in results and gradients."""
        leaves = [
            x.detach().requires_grad_() if getattr(x, "requires_grad", False) else x for x in plain
        ]
        given = [x if type(x) is Derived else leaf for x, leaf in zip(args, leaves)]
        varying = {
            x: leaf for x, leaf in zip(self.inputs, leaves) if getattr(leaf, "requires_grad", False)
        }
        bound = self._bound(given, leaves)
        assert bound is not None
        found = []
        for results in self._run(*bound), self._in_pytorch(*leaves):
            named = {f"result {i}": x.detach() for i, x in enumerate(results)}
            if losses := [x for x in results if x.requires_grad]:
                seeds = [torch.arange(x.numel()).view(x.shape).to(x).sin() for x in losses]
                grads = torch.autograd.grad(
                    losses, list(varying.values()), seeds, materialize_grads=True
                )
                named |= {f"the gradient of `{x.name}`": g for x, g in zip(varying, grads)}
            found.append(named)
        scale = max(
            float(x.double().nan_to_num(0, 0, 0).abs().sum() / (x.numel() or 1))
            for x in found[1].values()
        )
        for name, theirs in found[1].items():
            ours, theirs = found[0][name].double(), theirs.double()
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
            close = torch.isclose(ours, theirs, 1e-3, 1e-3 * largest + 1e-4 * scale, equal_nan=True)
            if not (close := close | (theirs.isnan() & name.startswith("the gradient"))).all():
                raise DebugError(
                    f"The program for `{self.name}` differs from PyTorch in {name}: it gives "
                    f"{ours[~close][0]:.6g} where PyTorch gives {theirs[~close][0]:.6g}."
                )
        self._is_compared = True


@functools.lru_cache(maxsize=4)
def _row_ids(rows: int, columns: int, device: torch.device) -> Derived:
    """For each entry of a table of that shape, the row that it lies in."""
    return Derived(torch.arange(rows, device=device).repeat_interleave(columns))


def _script(
    inputs: Sequence[Operation], operations: Sequence[Operation], outputs: Sequence[Operation]
) -> Any:
    script = Script()
    variables: dict[Operation, Variable] = {x: script.parameter() for x in inputs}
    for operation in operations:
        variables[operation] = script.run(operation, variables.__getitem__)
    return script.function([variables[x] for x in outputs])


def _laid_out(x: torch.Tensor, axis: int | None, order: list[int], columns: int) -> torch.Tensor:
    """With the strides that PyTorch would have given it, on which a later `view` relies."""
    if columns:
        x = x.squeeze(1).unflatten(0, (len(x) // columns, columns))
    if not axis and order == sorted(order):
        return x
    x = x.movedim(0, axis) if axis else x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
