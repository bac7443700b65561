"""Tracing a functor's effects on arrays: its reads, stores and atomic updates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.errors import ArgumentError, CompileError, DataError, DataTypeError, ShapeError
from gdsl.frontend.arrays import indexing
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.trace import GIVEN
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, described, is_numeric, kind_of
from gdsl.frontend.interpreter.run import running
from gdsl.frontend.language.branches import Path
from gdsl.frontend.language.handles import Handle, as_id
from gdsl.frontier import written_arrays
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import INT32, Node, Space, at_line, rewrite, substitute, walk
from gdsl.ir.effects import CHECK, READ, UPDATE, VERSION
from gdsl.ir.leaves import INPUT, ROW_ID, VARIABLE, constant, drop_markers
from gdsl.ir.relations import GATHER, TOTAL
from gdsl.passes.effect_kernels import is_own_row, updates_of
from gdsl.runtime.foreign import ForeignArray


class EffectError(CompileError):
    """An effect with no well-defined result. The "python" device refuses it too."""


class Functor:
    """One run of a functor's body. With an `output`, it is a layer's, and changes only that."""

    def __init__(self, scope: Scope, is_predicate: bool, output: Tracer | None = None) -> None:
        self._trace = trace = current()
        self._scope, self._is_predicate, self._output = scope, is_predicate, output
        self._depth, self._frames = len(trace.control) + 1, len(running().frames) + 1
        self._generators = trace.effects.generators
        self._statements: list[Node] = []
        self._updates = 0
        self._given: list[Any] = []
        self._targets: dict[Node, Tracer] = {}
        self._earlier_checks = set(trace.checks)

    def run(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """What the functor returns, as a value of its scope. `finish` comes next."""
        effects, outer = self._trace.effects, self._trace.effects.functor
        effects.functor, self._given = self, [*args, *keywords.values()]
        try:
            return as_id(running().call(function, args, keywords))
        finally:
            effects.functor = outer

    def returned(self, paths: list[Path]) -> list[Path]:
        """A predicate that ends without a `return` has said no."""
        run = running()
        if not self._is_predicate or len(run.frames) != self._frames:
            return paths
        return [path._replace(value=run.truth(as_id(path.value))) for path in paths]

    def before_read(self, array: Tracer, keys: list[Any]) -> Tracer:
        """`array` as it is now. A number among `keys` becomes a run-time index."""
        if not (self.owns(array) and array.rows and self._input(array).op is INPUT):
            return array
        in_body = self._output is None and self._trace.scope is self._scope
        if in_body and keys and _is_one_number(keys[0]) and kind_of(keys[0]) == "i":
            row = rows.broadcast(as_tracer(keys[0]).node, (), self._scope.space)
            keys[0] = Tracer(row, self._scope)
        now = array.sharing(VERSION(self._input(array), step=self._updates))
        now.node.name = array.node.name
        now.source, now.python_type = array.source, array.python_type
        return now

    def owns(self, array: Any) -> bool:
        """Whether a store into it is an effect, rather than a change to a local value."""
        return isinstance(array, Tracer) and (array is self._output or bool(array.source))

    def _input(self, array: Tracer) -> Node:
        """A tensor is marked for its gradient, which only a layer has."""
        node = array.node
        return node.args[0] if node.op is VARIABLE and self._output is None else node

    def update(self, how: str, array: Any, key: Any, *operands: Any) -> Tracer:
        trace, scope = self._trace, self._scope
        what = "A store" if how == "store" else f"`atomic_{how}`"
        table = self._target(what, array, is_atomic=how != "store")
        conditions = trace.control[self._depth :]
        if trace.scope is not scope or trace.effects.generators > self._generators:
            raise EffectError(
                f"{what} is inside a loop over edges, or a generator.",
                "Use `advance` to visit edges, and a `for` statement for any other loop.",
            )
        row, offset, shape = self._place(array, key)
        if how == "store" and not is_own_row(row, scope.space):
            raise _could_race(array.name, "Another call may write the same element.")
        values = [self._operand(how, array, operand, shape) for operand in operands]
        active = ew.all_of([x.within(scope) for x in conditions if isinstance(x, Tracer)])
        self._take_checks()
        self._updates += 1
        attrs: Any = {"how": how, "token": self._updates, "space": scope.space}
        self._statements.append(UPDATE(table, row, offset, active, *values, **attrs))
        return Tracer(self._statements[-1], scope)

    def _target(self, what: str, array: Any, is_atomic: bool) -> Node:
        if self._output is not None and array is not self._output:
            raise EffectError(
                f"{what} changes an array that is not the layer's result.",
                f"A layer's functor may change only its third argument, {self._output.name}.",
            )
        if not self.owns(array) or not array.rows or self._input(array).op is not INPUT:
            raise ArgumentError(
                f"{what} needs a whole array from outside the functor, but this is "
                f"{'another value' if is_numeric(array) else described(array)}.",
                "Pass a NumPy array, and give the whole index: `atomic_add(a, (e.dst, k), 1)`. "
                "For a counter, use an array of one element and the index 0.",
            )
        if is_atomic and array.dtype.kind == "b":
            raise DataTypeError(f"{what} needs integers or floats, but {array.name} is bool.")
        if (table := self._input(array)) not in self._targets and array.source:
            self._require_writable(array, table)
            self._targets[table] = array
        return table

    def _require_writable(self, array: Tracer, table: Node) -> None:
        trace, kind = self._trace, array.python_type
        given = trace.recorder.value(array.source)
        if not (issubclass(kind, np.ndarray) or isinstance(given, ForeignArray)):
            raise DataTypeError(
                f"{array.name} is a {kind.__name__}, which a functor cannot change. "
                "Pass a NumPy array."
            )
        if given.dtype.kind == "f":
            trace.meet_float(given.dtype.newbyteorder("="), GIVEN, array.node.name)
        used = trace.sources[table.attrs["port"]]
        trace.recorder.call(
            written_arrays.require_writable, array.source, repr(array.node.name), used
        )

    def _place(self, array: Tracer, key: Any) -> tuple[Node, Node, tuple[int, ...]]:
        """The row, the first element within it, and the shape of what is changed."""
        keys, space, shape = leading_keys(key), array.rows, array.node.shape
        if not 0 < len(keys) <= array.ndim:
            raise ShapeError(f"{array.name} has shape {array.example_shape}, not {len(keys)} axes.")
        assert space is not None
        if isinstance(handle := keys[0], Handle):
            indexing.index(Tracer(array.node), handle)  # raises unless the lengths agree
            row = handle.id.within(self._scope)
        else:
            ids = self._integer(array, keys[0])
            in_range = indexing.names_rows_of(ids.node, space)
            row = ids.node if in_range else self._checked(array, ids, space, "rows")
        offset = constant(0, INT32)
        for axis, part in enumerate(keys[1:]):
            place = self._checked(array, self._integer(array, part), shape[axis], "columns")
            offset = ew.add(offset, ew.multiply(place, math.prod(shape[axis + 1 :])))
        return row, offset, shape[len(keys) - 1 :]

    def _integer(self, array: Tracer, key: Any) -> Tracer:
        ids = None if key is None or isinstance(key, slice) else as_tracer(as_id(key))
        if ids is None or ids.ndim or ids.dtype.kind == "b":
            raise ArgumentError(
                f"{array.name} is changed at an index that is not one integer for each axis.",
                "Index it by a vertex, an edge or an integer, and loop for several.",
            )
        return indexing.as_key(ids)

    def _checked(self, array: Tracer, ids: Tracer, bound: Space | int, unit: str) -> Node:
        # A negative id is more often a "none" than a count from the end.
        return indexing.checked(ids, bound, f"{array.name} has {{bound}} {unit}", from_end=False)

    def _operand(self, how: str, array: Tracer, operand: Any, shape: tuple[int, ...]) -> Node:
        operand = as_id(running().plain(operand))
        dtype, kind, line = array.dtype, kind_of(operand), self._trace.user_line
        if "bif".index(kind) > "bif".index(dtype.kind):
            what = "a float" if kind == "f" else "an integer"
            raise DataTypeError(
                f"{array.name} is {dtype}, so it cannot take {what}. "
                f"Convert the value, or the array.\n{line or ''}".rstrip()
            )
        x = as_tracer(operand, dtype if dtype.kind == "f" else None)
        node = x.within(self._scope)
        if len(node.shape) > len(shape) or any(
            n not in (1, m) for n, m in zip(node.shape[::-1], shape[::-1])
        ):
            raise ShapeError(
                f"A value of shape {node.shape} does not fit in {array.name}, where {shape} is "
                "needed.",
                "Check the shapes of the arguments.",
            )
        if dtype == INT32 and node.dtype.itemsize > 4:
            node = self._narrowed(how, array, node)
        return rows.broadcast(ew.cast(node, dtype), shape)

    def _narrowed(self, how: str, array: Tracer, node: Node) -> Node:
        """Arithmetic has 64 bits. A value too large to be a minimum need not fit."""
        low, high = rows.lowest(INT32), rows.highest(INT32)
        if (number := rows.uniform_value(node)) is not None and low <= number <= high:
            return node
        if how in ("min", "max"):
            node = ew.minimum(node, high) if how == "min" else ew.maximum(node, low)
        wrong = ew.or_(ew.less(node, low), ew.less(high, node))
        conditions = [x for x in self._trace.control if isinstance(x, Tracer)]
        wrong = ew.all_of([wrong, *(x.within(self._scope) for x in conditions)])
        name, line = array.name, self._trace.user_line

        def error(value: int, sizes: Any) -> DataError:
            return DataError(f"{does_not_fit(value, name)}\n{line or ''}".rstrip())

        self._trace.check(wrong, node, error)
        return node

    def _take_checks(self) -> None:
        """The checks of this row become statements, which run only for the rows visited."""
        checks = self._trace.checks
        new = [x for x in checks if x not in self._earlier_checks]
        for fault in new if self._output is None else ():
            own = fault.args[0] if fault.op is TOTAL else fault
            if own.space in (None, self._scope.space.root):
                with at_line(fault.line):
                    self._statements.append(CHECK(own, rule=checks.pop(fault).error))

    def finish(self, results: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """The statements and the results, with each read of a changed array as a `READ`."""
        self._take_checks()
        count, checks = len(self._statements), self._trace.checks
        others = [fault for fault in checks if fault not in self._earlier_checks]
        roots = [*self._statements, *results, *others]
        self._trace.refuse_unusable(roots)
        roots = substitute(roots, self._aliases(roots))
        changed = {node.args[0] for node in updates_of(roots[:count])}

        def unchanged(node: Node) -> Node | None:
            return node.args[0] if node.op is VERSION and node.args[0] not in changed else None

        rules = [unchanged, drop_markers] if self._output is None else [unchanged]
        roots = self._with_reads(rewrite(roots, *rules), changed)
        for old, new in zip(others, roots[count + len(results) :]):
            refuse_effects_in(new)
            checks[new] = checks.pop(old)._replace(fault=new)
        self._refuse_races(roots)
        return roots[:count], roots[count : count + len(results)]

    def _aliases(self, roots: Sequence[Node]) -> dict[Node, Node]:
        """Arguments that are one array become one input. The trace holds only while they are."""
        trace, same = self._trace, dict[Node, Node]()
        used = set(walk(roots))
        admitted = filter(self.owns, [*self._given, *running().captures._admitted.values()])
        arrays = {self._input(x): x for x in admitted if self._input(x) in used}
        for (table, target), (node, other) in itertools.product(
            self._targets.items(), arrays.items()
        ):
            if node is table or node in same or table in same:
                continue
            names = repr(table.name), repr(node.name)
            test = trace.recorder.call(written_arrays.is_same, target.source, other.source, *names)
            if trace.recorder.pin(test, "which arguments are the same"):
                assert table.space is not None and node.space is not None
                trace.merge(table.space, node.space)
                same[node] = table
        return same

    def _with_reads(self, roots: list[Node], changed: set[Node]) -> list[Node]:
        space, new = self._scope.space, dict[Node, Node]()

        def read(version: Node, row: Node, user: Node) -> Node:
            if row.space is not space.root:
                raise _used_whole(version.args[0], user)
            return READ(version.args[0], row, step=version.attrs["step"], space=space)

        def operand(arg: Node, user: Node) -> Node:
            if arg in changed:
                raise _used_whole(arg, user)
            if arg.op is VERSION and arg.space is not None:
                return read(arg, ROW_ID(space=arg.space), user)
            return new[arg]

        for node in (node for node in walk(roots) if node.op is not VERSION):
            with at_line(node.line):
                if node.op is GATHER and node.args[0].op is VERSION:
                    new[node] = read(node.args[0], operand(node.args[1], node), node)
                else:
                    first = node.args[: node.op is UPDATE]
                    rest = (operand(arg, node) for arg in node.args[len(first) :])
                    new[node] = node.with_args(*first, *rest)
            new[node].name = new[node].name or node.name
        return [operand(root, root) for root in roots]

    def _refuse_races(self, roots: Sequence[Node]) -> None:
        accesses = [node for node in walk(roots) if node.op in (READ, UPDATE)]
        stores = {x.args[0]: x for x in accesses if x.attrs.get("how") == "store"}
        for access in accesses:
            table, row = access.args[:2]
            if table in stores and not is_own_row(row, self._scope.space):
                error = _could_race(f"`{table.name}`", "Another call may use the same element.")
                error.at = stores[table].line
                raise error


def _is_one_number(key: Any) -> bool:
    return is_number(key) or (isinstance(key, Tracer) and not key.ndim and not key.node.space)


def _is_everything(key: Any) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def leading_keys(key: Any) -> list[Any]:
    """A subscript's parts, less any `:` and `...` at its end."""
    keys = list(key) if type(key) is tuple else [key]
    while keys[1:] and (keys[-1] is Ellipsis or _is_everything(keys[-1])):
        keys.pop()
    return keys


def _could_race(name: str, reason: str) -> EffectError:
    return EffectError(
        f"This store into {name} could race. {reason}",
        "Use `atomic_add`, `atomic_min`, `atomic_max` or `atomic_cas`. A plain store is for the "
        "functor's own edge, vertex or index, in an array that it uses nowhere else.",
    )


def _used_whole(table: Node, user: Node) -> EffectError:
    return EffectError(
        f"The functor changes `{table.name}`, and also uses it whole or in a loop over edges.",
        f"Index it first, as in `{table.name}[e.src]`, or compute the value before the call.",
        user.line,
    )


def refuse_effects_in(value: Node) -> None:
    """For a value that is computed before the functor runs."""
    for node in walk([value]):
        if node.op in (READ, UPDATE):
            raise _used_whole(node.args[0], value)


def does_not_fit(value: int, name: str) -> str:
    return f"{value} does not fit in {name}, which is int32. Use int64."
