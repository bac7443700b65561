"""On CUDA, shares a sum or a maximum over a large parameter among many blocks of threads.

Blocks cannot wait for each other, so each level of the fold's tree is a kernel of its own. A `view`
separates them: its argument is stored, and only a later kernel reads it.

Before:  m: [1] = max(W: [1280000]);  y = W / m
After:   t: [10000,1] = max(reshape(W, [10000,128]));  m = max(view(t));  y = W / view(m)
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence

from gdsl.ir import rows
from gdsl.ir.core import Node, at_line, walk
from gdsl.ir.products import LINEAR
from gdsl.ir.relations import VIEW
from gdsl.passes.kernels import SMALL_GLOBAL, buffer_of
from gdsl.passes.long_sums import in_blocks

_MOST_FOR_ONE_BLOCK = 1 << 14  # elements. Folding fewer takes less time than another launch
_LONGEST_FOR_ONE_THREAD = 256


def with_parallel_folds(outputs: Sequence[Node]) -> list[Node]:
    order, new = walk(outputs), dict[Node, Node]()
    readers = collections.Counter(buffer_of(x) for n in order if buffer_of(n) is n for x in n.args)
    folding: set[Node] = set()  # globals whose kernel would have to repeat a fold
    for node in order:
        args = [new[x] for x in node.args]
        is_inline = node.space is None and node.op.rowwise and node.op is not LINEAR
        with at_line(node.line):
            if is_inline and node.size > SMALL_GLOBAL:
                args = [_stored(x) if x in folding else x for x in args]
            if is_inline and isinstance(node.op, rows.Fold):
                # Two kernels may round it differently, and `x == x.max()` would then hold nowhere.
                is_shared = node.op is not rows.SUM and readers[buffer_of(node.args[0])] > 1
                x = _stored(args[0]) if is_shared and args[0].size > SMALL_GLOBAL else args[0]
                made = _divided(node.op, x, **node.attrs)
            else:
                made = node.with_args(*args)
        has_fold = isinstance(node.op, rows.Fold) or not folding.isdisjoint(args)
        if is_inline and has_fold and made.op is not VIEW:
            folding.add(made)
        made.name, new[node] = made.name or node.name, made
    return [new[x] for x in outputs]


def _divided(op: rows.Fold, x: Node, axis: int, **attrs: Hashable) -> Node:
    if x.size <= _MOST_FOR_ONE_BLOCK:
        return op(x, axis=axis, **attrs)
    if x.shape[axis] <= _LONGEST_FOR_ONE_THREAD:
        return _stored(op(x, axis=axis))
    return in_blocks(op, x, axis, functools.partial(_divided, op))


def _stored(x: Node) -> Node:
    return VIEW(x, space=None, shape=x.shape)
