"""Ops that make, repeat, cut, join or rearrange tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import BOOL, Space
from gdsl.ir.leaves import constant
from gdsl.torch.aten.values import (
    Shape,
    Site,
    Value,
    inserted,
    permuted,
    require,
    reshaped,
    rule,
    static,
    whole,
    within_rows,
    without,
)

# The ops that integers may pass through on their way to being an index.
KEEP_AN_INDEX = frozenset(
    "view _unsafe_view reshape unsqueeze squeeze expand repeat clone alias detach _to_copy t "
    "transpose permute".split()
)


def _filled(site: Site, number: Any) -> Value:
    require(site.dtype.kind in "fb", "it makes integers")
    return site.builder.filled(site.operand(number).node, site.shape)


@rule("zeros zeros_like new_zeros empty empty_like new_empty")
def _(site: Site, *_: Any, **__: Any) -> Value:
    return _filled(site, 0)


@rule("ones ones_like new_ones")
def _(site: Site, *_: Any, **__: Any) -> Value:
    return _filled(site, 1)


@rule("full full_like new_full scalar_tensor")
def _(site: Site, *args: Any, **_: Any) -> Value:
    return _filled(site, args[-1])


@rule("clone alias lift_fresh lift_fresh_copy")
def _(site: Site, x: Any, **_: Any) -> Value:
    return site.operand(x)


@rule("view _unsafe_view reshape unsqueeze squeeze")
def _(site: Site, x: Value, *_: Any) -> Value:
    require(site.overload != "dtype", "it reads bytes as another type")
    return reshaped(x, site.shape)


def expanded(site: Site, x: Value, shape: Shape) -> Value:
    x = reshaped(x, (1,) * (len(shape) - x.ndim) + x.shape)
    axis = next((i for i, n in enumerate(shape) if isinstance(n, Space)), x.axis)
    if axis is None:
        return Value(rows.broadcast(x.node, static(shape)))
    node = x.node if x.axis == axis else rows.reshape(whole(x).node, static(without(x.shape, axis)))
    row = static(without(shape, axis))
    return Value(rows.broadcast(node, row, site.builder.space(shape[axis])), axis)


@rule("expand")
def _(site: Site, x: Value, *_: Any, **__: Any) -> Value:
    return expanded(site, x, site.shape)


@rule("repeat")
def _(site: Site, x: Value, repeats: Sequence[Any]) -> Value:
    old = (1,) * (len(repeats) - x.ndim) + x.shape
    if all(n in (1, m) for n, m in zip(old, site.shape)):
        return expanded(site, x, site.shape)
    require(all(isinstance(n, int) for n in repeats), "its counts vary")
    spread = reshaped(x, tuple(n for length in old for n in (1, length)))
    return reshaped(expanded(site, spread, tuple(itertools.chain(*zip(repeats, old)))), site.shape)


@rule("permute")
def _(site: Site, x: Value, dims: Sequence[int]) -> Value:
    return permuted(x, [x.position(dim) for dim in dims])


@rule("transpose t")
def _(site: Site, x: Value, first: int = 0, second: int = -1) -> Value:
    order, a, b = list(range(x.ndim)), x.position(first), x.position(second)
    order[a], order[b] = b, a
    return permuted(x, order)


def sliced(x: Value, dim: int, start: Any, end: Any, step: Any = 1) -> Value:
    require(all(n is None or isinstance(n, int) for n in (start, end, step)), "its bounds vary")
    if not start and step == 1 and (end is None or end >= 2**62):
        return x
    x, axis = within_rows(x, dim)
    picked = range(x.node.shape[axis])[start:end:step]
    require(picked, "it is empty")
    return x.like(rows.slice_(x.node, axis, picked.start, len(picked), picked.step))


@rule("slice")
def _(site: Site, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return x if site.shape == x.shape and step == 1 else sliced(x, dim, start, end, step)


@rule("select")
def _(site: Site, x: Value, dim: int, index: int) -> Value:
    require(isinstance(index, int), "its index varies")
    return reshaped(sliced(x, dim, index, index + 1 or None), site.shape)


@rule("unbind")
def _(site: Site, x: Value, dim: int = 0) -> list[Value]:
    return [reshaped(sliced(x, dim, i, i + 1), shape) for i, shape in enumerate(site.shapes)]


@rule("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _(site: Site, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    x = within_rows(x, dim)[0]
    ends = list(itertools.accumulate(static([shape[dim] for shape in site.shapes])))
    return [sliced(x, dim, start, end) for start, end in zip([0, *ends], ends)]


@rule("flip")
def _(site: Site, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = sliced(x, dim, None, None, -1)
    return x


def joined(site: Site, parts: Sequence[Value], dim: int) -> Value:
    parts = [within_rows(site.operand(x), dim)[0] for x in parts]
    nodes, axis = [x.node for x in parts], next((x.axis for x in parts if x.node.space), None)
    if axis is not None:
        nodes = [site.builder.as_rows(x, axis).node for x in parts]
        require(len({node.space for node in nodes}) == 1, "its tensors may differ in length")
    first = Value(nodes[0], axis)
    return first.like(rows.concat(nodes, first.in_row(first.position(dim))))


def with_part(site: Site, view: str, x: Value, part: Value, dim: int = 0, *bounds: Any) -> Value:
    """`x`, once what a `slice` or `select` shows of it holds `part`."""
    if part.shape == x.shape:
        return part
    x, axis = within_rows(x, dim)
    dim, places = x.position(dim), range(x.node.shape[axis])
    picked = places[bounds[0] :][:1] if view == "select" else places[slice(*[*bounds, None][:3])]
    require(picked.step == 1, "it writes to every other element")
    parts = [reshaped(part, inserted(without(x.shape, dim), dim, len(picked)))]
    before = [sliced(x, dim, 0, picked.start)] if picked.start else []
    after = [sliced(x, dim, picked.stop, None)] if picked.stop < len(places) else []
    return joined(site, before + parts + after, dim)


@rule("cat")
def _(site: Site, parts: Sequence[Value], dim: int = 0) -> Value:
    return joined(site, parts, dim)


@rule("stack")
def _(site: Site, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(site.shape)
    return joined(site, [reshaped(x, inserted(x.shape, dim, 1)) for x in parts], dim)


@rule("roll")
def _(site: Site, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    require(dims, "it rolls all axes as one")
    for shift, dim in zip(shifts, dims):
        x, axis = within_rows(x, dim)
        if cut := -shift % x.node.shape[axis]:
            x = joined(site, [sliced(x, dim, cut, None), sliced(x, dim, 0, cut)], dim)
    return x


@rule("diagonal")
def _(site: Site, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    dims = [x.position(dim1), x.position(dim2)]
    x = permuted(x, [*(dim for dim in range(x.ndim) if dim not in dims), *dims])
    height, width, count = static([*x.shape[-2:], site.shape[-1]])
    require(isinstance(offset, int), "its offset varies")
    first = offset if offset >= 0 else -offset * width
    flat = reshaped(x, (*x.shape[:-2], height * width))
    return sliced(flat, -1, first, first + count * (width + 1), width + 1)


def _masked(site: Site, x: Value, mask: np.ndarray) -> Value:
    return site.builder.apply(ew.where, Value(constant(mask, BOOL)), x, site.operand(0))


@rule("tril")
def _(site: Site, x: Value, diagonal: int = 0) -> Value:
    require(isinstance(diagonal, int), "its offset varies")
    return _masked(site, x, np.tril(np.ones(static(x.shape[-2:]), bool), diagonal))


@rule("triu")
def _(site: Site, x: Value, diagonal: int = 0) -> Value:
    require(isinstance(diagonal, int), "its offset varies")
    return _masked(site, x, np.triu(np.ones(static(x.shape[-2:]), bool), diagonal))


@rule("diag_embed")
def _(site: Site, x: Value, *place: Any) -> Value:
    require(place == (0, -2, -1)[: len(place)], "it is not the main diagonal of the last axes")
    (length,) = static(x.shape[-1:])
    return _masked(site, reshaped(x, (*x.shape, 1)), np.eye(length, dtype=bool))


@rule("constant_pad_nd")
def _(site: Site, x: Value, pad: Sequence[int], value: Any = 0) -> Value:
    require(all(isinstance(n, int) and n >= 0 for n in pad), "its padding varies or is negative")
    for dim, counts in zip(range(x.ndim - 1, -1, -1), zip(pad[::2], pad[1::2])):
        if any(counts):
            shapes = (inserted(without(x.shape, dim), dim, count) for count in counts)
            before, after = (site.builder.filled(constant(value, site.dtype), s) for s in shapes)
            x = joined(site, [before, x, after], dim)
    return x
