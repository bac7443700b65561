"""A trained model's predictions and embeddings, as columns under the user's ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import scipy.sparse

from gdsl.errors import DataError
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.nn.module import Module
from gdsl.training import choice, links, planning
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint
from gdsl.training.encoding import names_or_numbers
from gdsl.training.feeds import ManyGraphs, OneGraph
from gdsl.training.objectives import Columns
from gdsl.training.recipes import Sizes
from gdsl.training.settings import without
from gdsl.training.task import called

_SCORES_AT_ONCE = 1 << 22
_TOP = 10
# What still holds for other files. How the old ones were laid out may not.
_LASTING = ("undirected", "text_ids", "graph_column", "fill")
_EDGE_LAYOUT = (
    "src_column", "dst_column", "header", "separator", "decimal", "comment", "skip_rows",
    "encoding",
)  # fmt: skip


def tables(
    checkpoint: Checkpoint,
    given: dict[str, Any],
    wanted: Collection[str],
    pairs: str | None,
    top: int | None,
) -> dict[str, Columns]:
    """The `wanted` ones of "out" and "embeddings". `given` has the model, and any new files."""
    meaning, task = checkpoint.meaning, str(checkpoint.settings.task)
    reading = given.get("reading", {})
    layout = {key: value for key, value in reading.items() if key in _EDGE_LAYOUT}
    if pairs is not None and "data" not in given:  # the pairs are the only new table of edges
        reading = without(reading, layout)
    raw = _dataset(checkpoint, given.get("data"), reading)
    data = planning.encoded(raw, checkpoint.encoding)
    build = choice.recipe(given["model"], meaning.data_name, task).build
    model = build(Sizes(data.graph, checkpoint.encoding.width, meaning.outputs))
    predictor = PREDICTORS[task](with_weights(model, checkpoint), data, meaning)
    found = {}
    if "out" in wanted and isinstance(predictor, LinkPredictor):
        if pairs is None:
            found["out"] = predictor.likeliest(top or _TOP)
        else:
            from gdsl.io.pairs import read_pairs  # which needs an extra

            found["out"] = predictor.pairs(*read_pairs(pairs, raw, **layout))
    elif "out" in wanted:
        found["out"] = predictor.predictions(fingerprint(raw) == meaning.fingerprint)
    if "embeddings" in wanted:
        found["embeddings"] = predictor.embeddings()
    return found


def _dataset(checkpoint: Checkpoint, source: str | None, new: dict[str, Any]) -> Dataset:
    """The run's own files with any `new` ones in their place, or else the graph in `source`."""
    settings, reading = checkpoint.settings, dict(checkpoint.settings.reading)
    if source is not None:
        if "features" in reading and "features" not in new:
            raise DataError("The model was trained with --features, so a new graph needs them too.")
        reading = {name: value for name, value in reading.items() if name in _LASTING}
    if schema := checkpoint.meaning.schema:
        reading["schema"] = schema
    return planning.dataset(source or settings.data, reading | new, settings.task)


def with_weights(model: Module, checkpoint: Checkpoint) -> Module:
    """The best epoch's so far, or the last one's if nothing was validated."""
    if not checkpoint.snapshot.progress["history"]:
        raise DataError("The run stopped before its first epoch ended. Resume it first.")
    model.load_state_dict(checkpoint.snapshot.best or checkpoint.snapshot.weights)
    return model.eval()


class NodePredictor:
    """`data` has been encoded as it was for training."""

    def __init__(self, model: Module, data: Dataset, meaning: Meaning) -> None:
        if (data.level == "graph") != isinstance(self, GraphPredictor):
            wanted, found = (
                ("one graph", "many") if data.level == "graph" else ("many graphs", "one")
            )
            raise DataError(f"The model was trained on {wanted}, but this data holds {found}.")
        self.model, self.data, self.meaning = model, data, meaning

    def predictions(self, with_split: bool) -> Columns:
        outputs, meaning = self._apply(self.model), self.meaning
        names = meaning.class_names or [str(column) for column in range(meaning.outputs)]
        columns = [self._ids(), *meaning.made_objective().columns(outputs, names)]
        if with_split:
            split = np.full(len(outputs), "", dtype=object)
            for name in SPLITS:
                if (members := getattr(self.data, name)) is not None:
                    split[members] = name
            columns.append(("split", split))
        return columns

    def embeddings(self) -> Columns:
        rows = self._embedded()
        return [self._ids(), *((f"e{i}", column) for i, column in enumerate(rows.T))]

    def _embedded(self) -> np.ndarray:
        return self._apply(getattr(self.model, "embeddings", self.model))

    def _ids(self) -> tuple[str, Any]:
        return "id", names_or_numbers(self.data.ids, self.data.graph.num_dst)

    def _apply(self, function: Callable[..., Any]) -> np.ndarray:
        return called(function, *OneGraph(self.model, self.data).whole)


class GraphPredictor(NodePredictor):
    def _ids(self) -> tuple[str, Any]:
        return "graph", names_or_numbers(self.data.graph_names, self.data.num_graphs)

    def _apply(self, function: Callable[..., Any]) -> np.ndarray:
        feed = ManyGraphs(self.model, self.data)
        return feed.apply(functools.partial(called, function), np.arange(feed.num_graphs))


class LinkPredictor(NodePredictor):
    """The model sees every edge of `data`, those that were held out from training too."""

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> Columns:
        inputs = OneGraph(self.model, self.data).whole
        logits = links.pair_logits(self.model, src, dst, self.meaning.directed, *inputs)
        return self._columns(src, dst, logits)

    def likeliest(self, top: int) -> Columns:
        """For each vertex, the `top` others to which it has no edge yet, best first."""
        sources, targets = links.roles(self._embedded(), self.meaning.directed)
        graph, count = self.data.graph, len(sources)
        graph = (graph if self.meaning.directed else graph.undirected()).with_self_loops()
        known = np.ones(graph.num_edges, bool), (graph.src, graph.dst)
        linked = scipy.sparse.csr_matrix(known, (count, count))
        top, rows, found = min(top, count), max(1, _SCORES_AT_ONCE // count), []
        for first in range(0, count, rows):
            costs = -(sources[first : first + rows] @ targets.T)
            costs[linked[first : first + rows].nonzero()] = np.inf
            best = np.argpartition(costs, top - 1, 1)[:, :top]
            src, dst = np.repeat(np.arange(len(costs)), top), best.ravel()
            order = np.lexsort((dst, costs[src, dst], src))
            order = order[costs[src, dst][order] < np.inf]
            found.append((src[order] + first, dst[order], -costs[src, dst][order]))
        return self._columns(*map(np.concatenate, zip(*found)))

    def _embedded(self) -> np.ndarray:
        return self._apply(self.model)

    def _columns(self, src: np.ndarray, dst: np.ndarray, logits: np.ndarray) -> Columns:
        ids, scores = self._ids()[1], self.meaning.made_objective().columns(logits, ())
        return [("source", ids[src]), ("target", ids[dst]), *scores]


PREDICTORS = {"node": NodePredictor, "graph": GraphPredictor, "link": LinkPredictor}
