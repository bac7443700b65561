"""Range analysis of values computed from degrees and constants, valid for every graph.

Within them no step overflows or underflows in float32, so such a factor may be regrouped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from gdsl.graph.validation import MOST_IDS
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node
from gdsl.ir.leaves import INPUT
from gdsl.ir.relations import GATHER

_FLOAT_RANGE = 1e20
_DEEPEST = 8


class _Bounds(NamedTuple):
    """A value lies from `low` to `high`, or is zero if it `may_vanish`."""

    low: float
    high: float
    may_vanish: bool


def is_moderate(node: Node) -> bool:
    """Whether `node` is zero, or positive and far from both ends of the floats."""
    return _bounds(node, None, _DEEPEST) is not None


def is_positive(node: Node, index: Node) -> bool:
    """Whether `node` is moderate and not zero at each vertex that `index` names."""
    found = _bounds(node, index, _DEEPEST)
    return found is not None and not found.may_vanish


def _bounds(node: Node, index: Node | None, depth: int) -> _Bounds | None:
    found = _unchecked(node, index, depth) if depth and node.dtype.kind != "b" else None
    limit = _FLOAT_RANGE if node.is_float else rows.highest(node.dtype) if found else 0
    return found if found and found.low > 1 / _FLOAT_RANGE and found.high <= limit else None


def _unchecked(node: Node, index: Node | None, depth: int) -> _Bounds | None:
    op = node.op
    if (value := rows.uniform_value(node)) is not None:
        return _Bounds(value, value, False)
    if op is INPUT and (counted := node.attrs["port"].counts):
        return _Bounds(1, MOST_IDS, index is None or counted is not index.attrs["port"])
    if op is GATHER:
        return _bounds(node.args[0], None, depth - 1)
    truncates = op is ew.CAST and node.args[0].is_float and not node.is_float
    if truncates or op not in (ew.CAST, ew.sqrt, ew.add, ew.multiply, ew.divide):
        return None
    operands = [_bounds(arg, index, depth - 1) for arg in node.args]
    a, b = operands[0], operands[-1]
    if a is None or b is None:
        return None
    if op is ew.add:
        return _Bounds(min(a.low, b.low), a.high + b.high, a.may_vanish and b.may_vanish)
    if op is ew.multiply:
        return _Bounds(a.low * b.low, a.high * b.high, a.may_vanish or b.may_vanish)
    if op is ew.divide:
        return None if b.may_vanish else _Bounds(a.low / b.high, a.high / b.low, a.may_vanish)
    return a._replace(low=math.sqrt(a.low), high=math.sqrt(a.high)) if op is ew.sqrt else a
