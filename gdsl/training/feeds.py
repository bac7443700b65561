"""A model's arguments: a whole graph, a sample of it, or a batch of small graphs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.graph.batching import Collection
from gdsl.io.dataset import Dataset
from gdsl.nn.module import Module
from gdsl.runtime.devices import RunOptions, current_options
from gdsl.runtime.ranks import ALONE
from gdsl.training.checks import checked_features, required
from gdsl.training.sampling import sample_neighbors

Arguments = tuple[Any, ...]
_VERTICES_AT_ONCE = 1 << 15  # in a batch that is only scored
_SHARE_OF_DEVICE = 0.25  # of its free memory, for features that samples are gathered from


class Lookup(NamedTuple):
    """It stands for `table[ids]`, so that the step's first kernel can read the rows in place."""

    table: np.ndarray
    ids: np.ndarray


def gathered(argument: Any) -> Any:
    return argument.table[argument.ids] if isinstance(argument, Lookup) else argument


def _has_room(options: RunOptions, table: Any) -> bool:
    """Whether the whole table can stay where the kernels run."""
    if not isinstance(table, np.ndarray) or options.memory_limit is not None:
        return False
    if not options.device.startswith("cuda") or options.ranks is not ALONE:
        return options.device == "cpu"
    from gdsl.runtime.cuda.drivers import driver_for

    return table.nbytes <= _SHARE_OF_DEVICE * driver_for(options.device).free_bytes()


def takes_edge_features(model: Module) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) >= 3


class _Feed:
    def __init__(self, model: Module, data: Dataset) -> None:
        graph = self.graph = data.graph
        self._arrays = [checked_features("data.x", required(data, "x"), graph.num_dst, "vertices")]
        if data.edge_attr is not None and takes_edge_features(model):
            edge_attr = checked_features("data.edge_attr", data.edge_attr, graph.num_edges, "edges")
            self._arrays.append(edge_attr)

    def _rows(self, node_ids: np.ndarray, edge_ids: np.ndarray) -> list[Any]:
        return [
            array.take(ids, 0) if isinstance(array, np.ndarray) else array[ids]
            for array, ids in zip(self._arrays, (node_ids, edge_ids))
        ]


class OneGraph(_Feed):
    """For `model(graph, x)`, which gives a row for each vertex."""

    def __init__(self, model: Module, data: Dataset) -> None:
        super().__init__(model, data)
        # Decided here, since `around` may run on a thread whose current GPU is another.
        options = current_options()
        self._with_room = options if _has_room(options, self._arrays[0]) else None

    @property
    def whole(self) -> Arguments:
        return self.graph, *self._arrays

    def around(self, seeds: np.ndarray, fanouts: Sequence[int], key: int) -> Arguments:
        """A sample whose first vertices are `seeds`. Pass each argument through `gathered`."""
        graph, node_ids, edge_ids = sample_neighbors(self.graph, seeds, fanouts, key)
        x, *others = self._arrays
        if current_options() == self._with_room:
            return graph, Lookup(x, node_ids), *(array[edge_ids] for array in others)
        return graph, *self._rows(node_ids, edge_ids)


class ManyGraphs(_Feed):
    """For `model(batch, x)`, which gives a row for each graph."""

    def __init__(self, model: Module, data: Dataset) -> None:
        super().__init__(model, data)
        self._sizes = np.diff(required(data, "node_offsets"))
        if self._sizes.min(initial=0) < 0 or self._sizes.sum() != data.graph.num_nodes:
            raise DataError("`data.node_offsets` must rise from 0 to the number of vertices.")
        self.num_graphs = len(self._sizes)
        graph_ids = np.repeat(np.arange(self.num_graphs), self._sizes)
        self._collection = Collection(data.graph, graph_ids, self.num_graphs)

    def take(self, ids: np.ndarray) -> Arguments:
        batch, node_ids, edge_ids = self._collection.take(ids)
        return batch, *self._rows(node_ids, edge_ids)

    def apply(self, function: Callable[..., Any], ids: np.ndarray) -> np.ndarray:
        """The rows of `function(batch, x)` for the graphs `ids`, in batches of a bounded size."""
        part = np.cumsum(self._sizes[ids]) // _VERTICES_AT_ONCE
        parts = np.split(ids, np.flatnonzero(np.diff(part)) + 1)
        return np.concatenate([function(*self.take(members)) for members in parts])
