"""A faster, speculative form of a sum's terms, which is correct whenever the sum is finite.

Before:  m: E[8,8] = mul_no_nan(where(keep, g, 0), w);  total = total + m
After:   s: E[8,1] = cast(keep) * w;               total = total + g * s

`mul_no_nan` and masks become plain products, and narrow factors are multiplied with each other
first, so a wide row costs one fused multiply-add. At worst that turns a finite term into NaN or
infinity, which every op here passes on to the sum. A kernel that sees one redoes its task in the
exact form.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import Node, at_line, walk
from gdsl.ir.leaves import constant
from gdsl.passes.kernels import cone

_PRODUCTS = (ew.multiply, ew.mul_no_nan)
_LINEAR = (
    *_PRODUCTS, ew.add, ew.subtract, ew.negative, rows.SUM, rows.RESHAPE, rows.BROADCAST,
    rows.TRANSPOSE, rows.SLICE, rows.PAD, rows.CONCAT,
)  # fmt: skip


class _Scaled(NamedTuple):
    """`core` times factors that broadcast to its shape."""

    core: Node
    scales: tuple[Node, ...] = ()

    def without(self, taken: Sequence[Node] = ()) -> Node:
        scales = list(self.scales)
        for scale in taken:
            scales.remove(scale)
        if not scales:
            return self.core
        # Globals first: their product is made once, outside the loops.
        scales.sort(key=lambda scale: (scale.space is not None, scale.size))
        return ew.multiply(self.core, functools.reduce(ew.multiply, scales))


def speculative_forms(
    sums: Sequence[Node], exact: Sequence[Node], is_loaded: Callable[[Node], bool]
) -> list[Node]:
    """`sums` in their speculative form. What they share with `exact` values stays as it is."""

    def passed_on(node: Node) -> Sequence[Node]:
        """The arguments whose NaN reaches the result, or is dropped by the exact form too."""
        if is_loaded(node) or node.space is None or not node.is_float or not node.size:
            return ()
        some = {ew.where: node.args[1:], ew.divide: node.args[:1]}
        return node.args if node.op in _LINEAR else some.get(node.op, ())  # type: ignore[call-overload]

    order = walk(sums, operands=passed_on)
    others = [
        x for node in order for x in node.args if x not in passed_on(node) and not is_loaded(node)
    ]
    kept = set(cone([*exact, *others], is_loaded).nodes)
    forms: dict[Node, _Scaled] = {}
    for node in order:
        if node in kept or not passed_on(node):
            forms[node] = _Scaled(node)
            continue
        with at_line(node.line):
            forms[node] = form = _form(node, [forms.get(x, _Scaled(x)) for x in node.args])
        if not form.scales and form.core.args:
            form.core.name = form.core.name or node.name
    return [forms[node].without() for node in sums]


def _form(node: Node, args: list[_Scaled]) -> _Scaled:
    op = node.op
    if op in _PRODUCTS:
        narrow, wide = sorted(args, key=lambda arg: arg.core.size)
        if narrow.core.size < wide.core.size and wide.core.shape == node.shape:
            return _Scaled(wide.core, (*wide.scales, narrow.without()))
        return _Scaled(ew.multiply(args[0].core, args[1].core), args[0].scales + args[1].scales)
    if op is ew.where:
        return _selection(node, *args[1:])
    if op in (ew.add, ew.subtract):
        shared = _shared(*args)
        return _Scaled(op(*(arg.without(shared) for arg in args)), shared)
    (core, scales), outside = args[0], {}
    if op is rows.RESHAPE:
        shapes = {x: rows.relaid(x.shape, core.shape, node.shape) for x in scales}
        outside = {x: rows.reshape(x, shape) for x, shape in shapes.items() if shape is not None}
    elif op is rows.SUM:
        back = len(core.shape) - node.attrs["axis"]
        outside = {x: x for x in scales if len(x.shape) < back or x.shape[-back] == 1}
    taken = [x for x in scales if x in outside]
    operands = [args[0].without(taken), *(arg.without() for arg in args[1:])]
    return _Scaled(node.with_args(*operands), tuple(outside[x] for x in taken))


def _selection(node: Node, first: _Scaled, second: _Scaled) -> _Scaled:
    condition, zeros = node.args[0], [rows.uniform_value(x) == 0 for x in node.args[1:]]
    if not any(zeros):
        shared = _shared(first, second)
        return _Scaled(ew.where(condition, first.without(shared), second.without(shared)), shared)
    value = second if zeros[0] else first
    if condition.size < node.size and value.core.shape == node.shape:
        mask = ew.where(condition, *(constant(not zero, node.dtype) for zero in zeros))
        return _Scaled(value.core, (*value.scales, mask))
    sides = (node.args[1], value.core) if zeros[0] else (value.core, node.args[2])
    return _Scaled(ew.where(condition, *sides), value.scales)


def _shared(first: _Scaled, second: _Scaled) -> tuple[Node, ...]:
    return tuple(scale for scale in dict.fromkeys(first.scales) if scale in second.scales)
