"""Subscripts of traced arrays: by handles, traced integers, masks and slices."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gdsl.errors import CompileError, DataError, DataTypeError, ShapeError
from gdsl.frontend.arrays import arithmetic, casts, integers, shaping
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.numbers import Number, is_number, source_of
from gdsl.frontend.arrays.scopes import innermost, only_picks_pairs
from gdsl.frontend.arrays.tracer import RowKey, Tracer, as_tracer, is_numeric, kind_of
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import INT32, INT64, Node, Space, walk
from gdsl.ir.leaves import INPUT, ROW_ID, SIZE, constant
from gdsl.ir.relations import gather, is_graph_end
from gdsl.passes import typed_weights

_ALL = slice(None)
_MOST_UNROLLED = 32


def index(x: Tracer, key: Any) -> Tracer:
    if functor := current().effects.functor:
        given = list(key) if isinstance(key, tuple) else [key]
        x, key = functor.before_read(x, given), tuple(given)
    keys = _spelled_out(x, key)
    moving = [i for i, k in enumerate(keys) if not _is_basic(k)]
    if not moving:
        return _basic(x, keys)
    if len(moving) == 2 == moving[1] + 1 and all(getattr(k, "ndim", 0) == 1 for k in keys[:2]):
        return _pairs(x, keys[0], keys[1])[(_ALL, *keys[2:])]
    arrays = [i for i in moving if not isinstance(keys[i], RowKey) and keys[i].ndim]
    places = [
        i for i, k in enumerate(keys) if i in moving or not (k is None or isinstance(k, slice))
    ]
    if len(arrays) > 1 or (arrays and places[-1] - places[0] >= len(places)):
        raise CompileError(
            "gdsl does not compile this combination of indices.", "Index one axis at a time."
        )
    first = moving[0]
    axis = sum(k is not None for k in keys[:first])
    taken = _take(shaping.moveaxis(x, axis, 0) if axis else x, keys[first])
    added = taken.ndim - x.ndim + 1
    if axis and added:
        order = [*range(added, added + axis), *range(added), *range(added + axis, taken.ndim)]
        taken = shaping.transpose(taken, order)
    return index(taken, (*keys[:first], *[_ALL] * added, *keys[first + 1 :]))


def _is_basic(key: Any) -> bool:
    return key is None or isinstance(key, int | slice)


def _spelled_out(x: Tracer, key: Any) -> list[Any]:
    keys = [as_key(k) for k in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(k is not None and k is not Ellipsis for k in keys)
    if spare < 0:
        raise ShapeError(
            f"{x.name} has shape {x.example_shape}, which is too few axes for this subscript.",
            "Check the shapes of the arguments.",
        )
    at = next((i for i, k in enumerate(keys) if k is Ellipsis), len(keys))
    return [*keys[:at], *[_ALL] * spare, *keys[at + 1 :]]


def as_key(key: Any) -> Any:
    if key is None or key is Ellipsis or isinstance(key, slice | RowKey):
        return key
    if isinstance(key, Number | int | np.integer) and kind_of(key) == "i":
        return operator.index(key)
    if isinstance(key, range | np.ndarray) or (isinstance(key, list | tuple) and _is_fixed(key)):
        fixed = np.asarray(key, dtype=None if np.size(key) else int)
        if fixed.ndim == 1 and fixed.dtype.kind in "iu":
            return fixed
    ids = as_tracer(key)
    if ids.node.is_float and 0 not in ids.example_shape and not _is_rounded(ids.node):
        raise DataTypeError(
            f"{ids.name} is used as an index, but it is {ids.dtype}. Make it an integer array."
            + (f"\n{current().user_line}" if current().user_line else "")
        )
    return ids.astype(int) if ids.node.is_float else ids


def _is_fixed(keys: Any) -> bool:
    if isinstance(keys, list | tuple):
        return all(map(_is_fixed, keys[:]))
    return is_number(keys) or isinstance(keys, range | np.ndarray)


def _is_rounded(node: Node) -> bool:
    """`math.floor` and `round` give Python an integer. Here it stays a float, which keeps a NaN."""
    rounding = (ew.floor, ew.ceil, ew.trunc, ew.rint)
    keeping = (ew.add, ew.subtract, ew.multiply, ew.where, ew.maximum, ew.minimum, rows.RESHAPE)
    node = current().precision.finest(node)
    ends = [x for x in walk([node], stop=lambda x: x.op not in keeping) if x.op not in keeping]
    varying = [x for x in ends if x.is_float and x.op is not ew.CAST and (x.space or not x.fixed)]
    return any(x.op in rounding for x in ends) and all(x.op in rounding for x in varying)


def _basic(x: Tracer, keys: list[Any]) -> Tracer:
    first = keys[0] if keys else _ALL
    if x.rows and isinstance(first, slice) and any(k is not None for k in _bounds(first)):
        recorder = current().recorder
        span = recorder.call(_positions, x.shape[0].source, *map(source_of, _bounds(first)))
        x, keys = x.sharing(gather(x.node, shaping.host_index(span, "rows"))), [_ALL, *keys[1:]]
    node, skipped = shaping.row_of(x, [] if isinstance(first, slice) else [0])
    shape, axis = [], 0
    for key in keys[skipped:]:
        if key is None:
            shape.append(1)
            continue
        length = node.shape[axis]
        if isinstance(key, slice):
            picked = range(length)[key]
            shape.append(len(picked))
        elif -length <= key < length:
            picked = range(length)[key:][:1]
        else:
            raise ShapeError(f"Index {key} is outside {x.name}, of shape {x.example_shape}.")
        node = rows.slice_(node, axis, max(picked.start, 0), len(picked), picked.step)
        axis += 1
    return x.sharing(rows.reshape(node, shape))


def _bounds(key: slice) -> list[Any]:
    bounds = (key.start, key.stop, key.step)
    return [operator.index(k) if isinstance(k, Tracer) else k for k in bounds]


def _positions(length: int, *bounds: Any) -> np.ndarray:
    return np.arange(*slice(*bounds).indices(length))


def _take(x: Tracer, key: Any) -> Tracer:
    """Index the first axis."""
    if isinstance(key, RowKey):
        return key.row_of(x)
    if isinstance(key, np.ndarray):
        if 0 < len(key) <= _MOST_UNROLLED and not x.rows:
            return shaping.stack([x[int(k)] for k in key])
        key = as_tracer(key)
    if key.dtype.kind == "b":
        return _masked(x, key)
    if (x.scope and x.node.space) or (key.node.space is None and not key.ndim and not x.rows):
        return _by_comparison(x, key)
    if key.node.space is None:  # the ids get a space of their own for the gather
        flat = Tracer(Tracer(rows.reshape(key.node, (key.node.size,))).as_rows())
        taken = _take(x, flat)
        if key.ndim == 1:
            return taken
        return key.like(rows.reshape(taken.whole(), (*key.node.shape, *taken.node.shape)))
    table = Tracer(x.node).as_rows()
    assert table.space is not None
    if names_rows_of(key.node, table.space):
        return key.like(table if key.node.op is ROW_ID else gather(table, key.node))
    if key.node.on_edges and typed_weights.are_few(current().count(table.space), table.shape):
        current().pin(table.space)
    if not key.node.size:
        empty = table.type._replace(space=key.node.space, shape=(*key.node.shape, *table.shape))
        return x.sharing(rows.filled(0, empty), key.scope)
    ids = checked(key, table.space, f"{x.name} has {{bound}} rows")
    flat_ids = rows.reshape(ids, (ids.size,))
    picks = (
        gather(table, rows.reshape(rows.slice_(flat_ids, 0, i, 1), ())) for i in range(ids.size)
    )
    stacked = rows.concat([rows.reshape(pick, (1, *pick.shape)) for pick in picks], 0)
    return x.sharing(rows.reshape(stacked, (*ids.shape, *table.shape)), key.scope)


def names_rows_of(ids: Node, space: Space) -> bool:
    """Whether `ids` are in range by construction."""
    own = ids.space if ids.op is ROW_ID else ids.attrs["port"].target if is_graph_end(ids) else None
    if own is None or current().count(own) != current().count(space):
        return False
    current().merge(own, space)
    return True


def _masked(x: Tracer, mask: Tracer) -> Tracer:
    trace = current()
    if mask.example_shape != x.example_shape[:1]:
        raise arithmetic.shapes_differ("mask, along the first axis,", [x, mask])
    source = None if mask.scope and mask.node.space else trace.on_host(mask.node, anything=True)
    if source is None:
        raise CompileError(
            f"The length of {x.name} after this mask would depend on the data.",
            "Keep the shape instead: `np.where(mask, x, 0)`.",
        )
    if x.scope:
        return _take(x, np.flatnonzero(mask.concrete("A mask of a row must be fixed", "")))
    table = x.as_rows()
    assert table.space is not None
    trace.recorder.require(f"len({source}) == {trace.sizes[table.space].source}", mask.name)
    ids = shaping.host_index(trace.recorder.call(np.flatnonzero, source), mask.node.name or "mask")
    return Tracer(gather(table, ids))


def _by_comparison(x: Tracer, key: Tracer) -> Tracer:
    """Pick from within a row, which has no address, by comparing every position."""
    length = operator.index(x.shape[0])
    ids = key.like(checked(key, length, f"{x.name} has length {{bound}}"))
    hits = ids[(..., *[None] * x.ndim)] == np.arange(length).reshape(-1, *[1] * (x.ndim - 1))
    picked = arithmetic.where(hits, x, 0).sum(key.ndim)
    return integers.typed(picked, [x]).astype(x.dtype)


def _pairs(x: Tracer, first: Any, second: Any) -> Tracer:
    """`x[rows, columns]`"""
    taken, columns = _take(x, first), as_tracer(second)
    length = taken.example_shape[1]
    ids = columns.like(checked(columns, length, f"{x.name} has {{bound}} columns"))
    hits = (ids[:, None] == np.arange(length))[(..., *[None] * (x.ndim - 2))]
    return integers.typed(arithmetic.where(hits, taken, 0).sum(1), [x]).astype(x.dtype)


def checked(ids: Tracer, bound: Space | int, limit: str, from_end: bool = True) -> Node:
    """`ids` clamped below `bound`. The call raises if one that is used lay outside.

    `limit` completes the message. With `from_end`, a negative id counts back as in Python.
    """
    wide = ew.cast(ids.node, INT64)
    size = SIZE(space=bound) if isinstance(bound, Space) else constant(bound, INT64)
    places = ew.where(ew.less(wide, 0), ew.add(wide, size), wide) if from_end else wide
    require(ids.like(ew.or_(ew.less(places, 0), ew.less_equal(size, places))), ids, limit, bound)
    return ew.cast(ew.maximum(ew.minimum(places, ew.subtract(size, 1)), 0), INT32)


def require(wrong: Tracer, ids: Tracer | None, limit: str, bound: Space | int = 0) -> None:
    """The call raises if it gets here where `wrong` holds. The message shows one of `ids`."""
    trace, shown, ids = current(), ids is not None, wrong if ids is None else ids
    for entry in trace.control:
        if isinstance(entry, Tracer) and _is_related(entry, wrong):
            wrong = wrong & entry
    if (
        trace.scope
        and wrong.scope
        and wrong.scope.encloses(trace.scope)
        and trace.scope.anchor is None
    ):
        wrong = Tracer(wrong.within(trace.scope), trace.scope)
    inputs = (node.name for node in walk([ids.node]) if node.op is INPUT and not node.is_float)
    name, line = ids.node.name or next(inputs, "an index"), trace.user_line
    caught = trace.host.is_catching
    advice = "No `except` in a compiled function catches this. Test for the case." * caught

    def error(value: int, sizes: dict[Space, int]) -> DataError:
        count = sizes[bound.root] if isinstance(bound, Space) else bound
        subject = f"`{name}` holds {value}" if shown else "A value is looked up"
        message = f"{subject}, but {limit.replace('{bound}', str(count))}."
        return DataError("\n".join(map(str, filter(None, [message, line, advice]))))

    trace.check(wrong.node, ids.within(wrong.scope) if wrong.scope else ids.node, error)


def _is_related(condition: Tracer, value: Tracer) -> bool:
    """Whether the two can be seen from one scope."""
    if only_picks_pairs(condition, value.scope):
        return False
    scope = innermost([condition.scope, value.scope])
    try:
        for x in (condition, value) if scope else ():
            x.within(scope)
    except CompileError:
        return False
    return True


def with_item(x: Any, key: Any, value: Any) -> Tracer:
    """What `x` would be after `x[key] = value`."""
    target = casts.receiving(as_tracer(x), value)
    if isinstance(key, Tracer) and key.dtype.kind == "b" and not np.ndim(as_tracer(value)):
        return arithmetic.where(key[(..., *[None] * (target.ndim - key.ndim))], value, target)
    if isinstance(key, Tracer) and not key.ndim:
        length = len(target)
        chosen = key.like(checked(key, length, f"{target.name} has length {{bound}}"))
        hits = chosen == np.arange(length).reshape(-1, *[1] * (target.ndim - 1))
        return arithmetic.where(hits, value, target).astype(target.dtype)
    if not is_numeric(value) and not isinstance(value, list | tuple):
        as_tracer(value)  # raises, and says what it is
    size = target.whole().size
    places = np.arange(size).reshape(target.example_shape)[key]
    new = shaping.full(places.shape, value, target.dtype).reshape(-1)
    order = np.arange(size)
    order[places.ravel()] = size + np.arange(places.size)
    both = shaping.concatenate([target.reshape(-1), new])
    return shaping.reordered(both, order).reshape(target.shape)
