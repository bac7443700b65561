"""The NumPy evaluator: the reference semantics of the IR, with no kernels."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from gdsl.ir.core import Node, Space, walk
from gdsl.ir.leaves import SIZE

Watch = Callable[[Node, np.ndarray, list[np.ndarray]], None]


class Evaluator:
    """The values of `roots` from those of `given`. The order is found once, for any sizes."""

    def __init__(self, roots: Sequence[Node], given: Collection[Node]) -> None:
        order = [node for node in walk(roots, stop=given.__contains__) if node not in given]
        last_users = {arg: node for node in order for arg in node.args}
        self._roots = roots
        self._steps: dict[Node, list[Node]] = {node: [] for node in order}  # and what each frees
        for arg in last_users.keys() - set(roots):
            self._steps[last_users[arg]].append(arg)

    def __call__(
        self, given: Mapping[Node, np.ndarray], sizes: Mapping[Space, int], watch: Watch | None
    ) -> list[np.ndarray]:
        """`watch` sees each node with its value and its arguments' values."""
        values = {x: np.asarray(array if x.space else array[None]) for x, array in given.items()}
        with np.errstate(all="ignore"):
            for node, freed in self._steps.items():
                rows = sizes[space] if (space := node.space) else 1
                arguments = [values[arg] for arg in node.args]
                if node.op is SIZE:
                    value = sizes[node.attrs["space"].root]
                else:
                    value = node.op.meaning(node, rows, *arguments)
                array, shape = np.asarray(value, node.dtype), (rows, *node.shape)
                values[node] = array if array.shape == shape else np.broadcast_to(array, shape)
                if watch:
                    watch(node, values[node], arguments)
                for arg in freed:
                    del values[arg]
        return [np.array(values[x] if x.space else values[x][0], order="C") for x in self._roots]


def evaluate(
    roots: Sequence[Node], given: Mapping[Node, np.ndarray], sizes: Mapping[Space, int]
) -> list[np.ndarray]:
    return Evaluator(roots, given)(given, sizes, None)
