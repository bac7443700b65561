"""Run-time checks for overflow and lost digits. They are fused into the kernels that they check."""

from __future__ import annotations

import dataclasses
from typing import Any

from gdsl.errors import CompileError, DataError, SourceLine
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import innermost, only_picks_pairs
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import INT32, Node, walk
from gdsl.ir.leaves import INPUT
from gdsl.ir.relations import TOTAL


@dataclasses.dataclass(frozen=True)
class Unfit:
    """Makes the error of such a check. `problem` has a place for the value."""

    problem: str
    advice: str
    line: SourceLine | None

    def __call__(self, value: int, sizes: Any) -> DataError:
        parts = self.problem.replace("{value}", str(value)), self.line, self.advice
        return DataError("\n".join(str(part) for part in parts if part))


def subject(node: Node) -> str:
    """A value, by the name of the integers that it comes from."""
    given = current().precision.integer_types
    own = (x.name for x in walk([node]) if x.op is INPUT and x in given)
    return f"A value from `{name}`" if (name := next(own, "")) else "A value"


def anywhere(wrong: Node) -> Node:
    """Whether it holds for some element of some row."""
    return ew.less(0, _greatest(ew.cast(wrong, INT32)))


def _greatest(x: Node) -> Node:
    x = rows.reshape(rows.fold(rows.MAX, x, range(len(x.shape))), ())
    return TOTAL(x, reducer=reducers.MAX) if x.space else x


def require(x: Tracer, wrong: Node, error: Unfit, only_if: Node | None = None) -> None:
    """Make the call raise where `wrong` holds of `x`, unless that is in a branch not taken."""
    trace, value, scope = current(), x.node, x.scope
    if _is_carried(value):
        return
    for condition in trace.control:
        if not isinstance(condition, Tracer) or condition.ndim or _is_carried(condition.node):
            continue
        if condition.scope is None:
            wrong = ew.and_(wrong, condition.node)
        elif not x.rows and not only_picks_pairs(condition, x.scope):
            inner = innermost([scope, condition.scope])
            try:
                value, wrong = (Tracer(node, scope).within(inner) for node in (value, wrong))
                scope, wrong = inner, ew.and_(wrong, condition.within(inner))
            except CompileError:  # no one scope sees both, so the check covers every row
                continue
    trace.require_rows(wrong.space or value.space)
    if only_if is not None:  # joined last, so that neither side has to wait for the other's pass
        value = _greatest(ew.where(wrong, value, rows.lowest(value.dtype)))
        wrong = ew.and_(only_if, anywhere(wrong))
    if value.is_float:  # beyond int64 a conversion differs between devices
        value = ew.maximum(ew.minimum(value, 2.0**62), -(2.0**62))
    trace.check(wrong, value, error, is_of_overflow=True)


def _is_carried(node: Node) -> bool:
    """Whether it reads an edge loop's accumulator, which no kernel holds in that form."""
    unusable = current().unusable
    return bool(unusable) and any(part in unusable for part in walk([node]))
