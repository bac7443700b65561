"""The NumPy evaluator: what a program means, with no kernel involved."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gdsl.ir.core import Node, Space, walk
from gdsl.ir.leaves import SIZE


def evaluate(
    roots: Sequence[Node],
    given: Mapping[Node, np.ndarray],
    sizes: Mapping[Space, int],
    watch: Callable[[Node, np.ndarray, list[np.ndarray]], None] | None = None,
) -> list[np.ndarray]:
    """The values of `roots`. `watch` sees each node with its value and its arguments' values."""
    order = walk(roots, stop=given.__contains__)
    uses = collections.Counter(arg for node in order if node not in given for arg in node.args)
    uses.update(roots)
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"):
        for node in order:
            if node in given:
                values[node] = np.asarray(given[node] if node.space else given[node][None])
                continue
            rows = sizes[node.space] if node.space else 1
            arguments = [values[arg] for arg in node.args]
            if node.op is SIZE:
                value = sizes[node.attrs["space"].root]
            else:
                value = node.op.meaning(node, rows, *arguments)
            array, shape = np.asarray(value, node.dtype), (rows, *node.shape)
            values[node] = array if array.shape == shape else np.broadcast_to(array, shape)
            if watch:
                watch(node, values[node], arguments)
            for arg in node.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
    return [np.array(values[root] if root.space else values[root][0], order="C") for root in roots]
