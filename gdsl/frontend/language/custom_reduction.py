"""Tracing `gdsl.reduce`, with a random test of commutativity, associativity and the identity."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import CompileError
from gdsl.frontend.arrays import casts, shaping
from gdsl.frontend.arrays.arithmetic import promoted
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, kind_of
from gdsl.frontend.language import edge_reductions
from gdsl.frontend.language.sequences import Each
from gdsl.ir import elementwise as ew
from gdsl.ir import reducers, rows
from gdsl.ir.core import EDGES, Node, Space, Type, substitute, walk
from gdsl.ir.evaluate import evaluate
from gdsl.ir.leaves import CONSTANT, constant, placeholder
from gdsl.passes.contractions import expand_all
from gdsl.passes.pipeline import run_pass

_SAMPLES = 24


def reduce(combine: Callable[[Any, Any], Any], items: Sequence[Any], initial: Any) -> Any:
    call = functools.partial(current().host.call_with, combine)

    def step(value: Any, loop: Scope, conditions: Sequence[Tracer]) -> Any:
        return reduce_loop(call, value, loop, conditions, initial)

    def absent(item: Any) -> bool:
        return isinstance(item, Each) and item.loop is None

    if any(map(absent, items)) and isinstance(initial, tuple | list):
        raise CompileError(
            "A tuple that is appended in a branch cannot be reduced.", "Filter instead."
        )
    parts = [edge_reductions.reduced(item, step, lambda _: initial) for item in items]
    return functools.reduce(
        call, parts if any(isinstance(x, Each) for x in items) else [initial, *parts]
    )


def reduce_loop(
    combine: Callable[..., Any], value: Any, loop: Scope, conditions: Sequence[Tracer], initial: Any
) -> Any:
    is_tuple = isinstance(value, tuple | list)
    values, units = (list(x) if is_tuple else [x] for x in (value, initial))
    is_whole = all(kind_of(x) == "i" for x in values)  # combined in float64, to keep their digits
    values = [casts.widened(as_tracer(x)) if is_whole else casts.finest(x) for x in values]
    values = promoted([*values, *units], "f")[: len(values)]
    shapes, dtype = [x.example_shape for x in values], values[0].dtype

    # A tuple travels as one flat row.
    def packed(parts: Sequence[Any]) -> Tracer:
        full = [shaping.full(shape, x, dtype) for shape, x in zip(shapes, parts, strict=True)]
        return shaping.concatenate([x.reshape(-1) for x in full]) if is_tuple else full[0]

    def unpacked(row: Any) -> Any:
        if not is_tuple:
            return row
        ends = list(itertools.accumulate((int(np.prod(shape)) for shape in shapes), initial=0))
        return tuple(row[a:b].reshape(shape) for a, b, shape in zip(ends, ends[1:], shapes))

    message, parent = packed(values), loop.parent
    assert parent is not None
    kind = Type(parent.space, message.example_shape, message.dtype)
    pair = [placeholder(kind), placeholder(kind)]
    sites = len(current().keys)
    result = combine(*(unpacked(Tracer(node, parent)) for node in pair))
    body = packed(list(result) if is_tuple else [result])
    if body.scope not in (None, parent) or len(current().keys) > sites:
        raise _broken("depends on the edge or on chance")
    reducer, captured = _closed(body.within(parent), pair)
    extras = [packed(units).within(parent), *captured]
    _spot_check(reducer, extras)
    outside = (Tracer(extra, parent) for extra in extras)
    total = edge_reductions.over_edges(reducer, message, loop, conditions, *outside)
    return unpacked(casts.as_whole_number(total) if is_whole else total)


def _closed(body: Node, pair: list[Node]) -> tuple[reducers.Custom, list[Node]]:
    """`body` as a function of the pair and of the values that it closes over, and those values."""
    inside = set(pair)
    for node in walk([body]):
        if not inside.isdisjoint(node.args):
            if not node.op.rowwise:
                raise _broken("loops over edges or indexes an array by its arguments")
            inside.add(node)
    outside = walk([body], stop=lambda node: node not in inside)
    captured = [node for node in outside if node not in inside and node.op is not CONSTANT]
    space = Space("values", fineness=EDGES)
    new = {x: placeholder(x.type._replace(space=x.space and space)) for x in (*pair, *captured)}
    (body,) = run_pass(substitute([body], new), [expand_all])
    return reducers.Custom(tuple(new.values()), rows.broadcast(body, pair[0].shape)), captured


def _spot_check(reducer: reducers.Custom, extras: list[Node]) -> None:
    """On random values. A value that only a kernel could compute is random too."""
    trace, random = current(), np.random.default_rng(0)
    space, like = Space("samples"), reducer.parameters[0]
    given: dict[Node, np.ndarray] = {}

    def sample(kind: Type) -> Node:
        node = placeholder(kind._replace(space=space))
        given[node] = random.uniform(0.1, 0.9, (_SAMPLES, *kind.shape)).astype(kind.dtype)
        return node

    def known(extra: Node) -> Node | None:
        source = None if extra.space else trace.on_host(extra)
        return constant(trace.recorder.value(source), extra.dtype) if source else None

    initial = known(extras[0])
    if initial is None:
        raise _broken("has an initial value that depends on the data, so is not its identity")
    others = [initial, *(known(extra) or sample(extra.type) for extra in extras[1:])]
    a, b, c = (sample(like.type) for _ in range(3))
    f = functools.partial(reducer.combine, extras=others)
    laws = {
        "is not commutative": (f(a, b), f(b, a)),
        "is not associative": (f(f(a, b), c), f(a, f(b, c))),
        "does not have `initial` as its identity": (f(initial, a), a),
    }
    for fault, sides in laws.items():
        left, right = evaluate([ew.cast(x, like.dtype) for x in sides], given, {space: _SAMPLES})
        if not np.allclose(left, right, rtol=1e-3, atol=1e-4, equal_nan=True):
            raise _broken(fault)


def _broken(fault: str) -> CompileError:
    return CompileError(
        f"The `combine` of this reduction {fault}.",
        "Edges are combined in any order and grouping, so `combine` must be associative and "
        "commutative, with `initial` as its identity.",
    )
