"""A trained model's predictions and embeddings, as columns under the user's ids."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io.dataset import SPLITS, Dataset
from gdsl.io.options import TEXT_LAYOUT
from gdsl.nn.module import Module
from gdsl.training import auto, choice, inputs, links, planning
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint
from gdsl.training.encoding import names_or_numbers
from gdsl.training.feeds import ManyGraphs
from gdsl.training.holding_out import Ends, predicted_edges
from gdsl.training.joining import Joined, feed_for, is_by_type, joined, labelled_vertices, of_type
from gdsl.training.objectives import Columns
from gdsl.training.progress import say
from gdsl.training.recipes import Sizes
from gdsl.training.settings import without
from gdsl.training.task import called
from gdsl.training.top_lists import top_lists

# What still holds for other files. How the old ones were laid out may not.
_LASTING = ("undirected", "text_ids", "graph_column", "fill")
_EDGE_LAYOUT = ("src_column", "dst_column", *TEXT_LAYOUT)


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
    loaded = _dataset(checkpoint, given.get("data"), reading)
    raw = joined(loaded, meaning.target_type)
    recipe = choice.recipe(given["model"], meaning.data_name, task)
    data = recipe.reads.prepared(inputs.encoded(raw, checkpoint.encoding, recipe.reads))
    for note in data.notes[len(raw.notes) :]:
        say(f"  {note}")
    model = recipe.build(Sizes.of(data, meaning.outputs), **checkpoint.settings.shape)
    predictor = PREDICTORS[task](with_weights(model, checkpoint), data, meaning)
    found = {}
    if "out" in wanted and isinstance(predictor, LinkPredictor):
        if pairs is None:
            found["out"] = predictor.likeliest(raw, top or checkpoint.settings.top or auto.TOP)
        else:
            from gdsl.io.pairs import read_pairs  # which needs an extra

            found["out"] = predictor.pairs(*read_pairs(pairs, loaded, **layout))
    elif "out" in wanted:
        found["out"] = predictor.predictions(fingerprint(raw) == meaning.fingerprint)
    if "embeddings" in wanted:
        found["embeddings"] = predictor.embeddings()
    return found


def _dataset(checkpoint: Checkpoint, source: Any, new: dict[str, Any]) -> Dataset:
    """The run's own files with any `new` ones in their place, or else the graph in `source`."""
    settings, reading = checkpoint.settings, dict(checkpoint.settings.reading)
    if source is not None:
        if "features" in reading and "features" not in new:
            raise DataError("The model was trained with --features, so a new graph needs them too.")
        reading = {name: value for name, value in reading.items() if name in _LASTING}
    reading |= checkpoint.meaning.reading | new
    return planning.dataset(source or settings.data, reading, settings.task)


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
        return [self._ids(), *_numbered(self._apply(getattr(self.model, "embeddings", self.model)))]

    def _ids(self) -> tuple[str, Any]:
        data = self.data
        ids = data.ids[data.target_type] if isinstance(data, Joined) else data.ids
        return "id", names_or_numbers(ids, data.graph.num_dst)

    def _apply(self, function: Callable[..., Any]) -> np.ndarray:
        outputs = called(function, *feed_for(self.model, self.data).whole)
        name = self.data.target_type if is_by_type(self.data) else None
        return of_type(outputs, name)[: labelled_vertices(self.data)]


class GraphPredictor(NodePredictor):
    def _ids(self) -> tuple[str, Any]:
        return "graph", names_or_numbers(self.data.graph_names, self.data.num_graphs)

    def _apply(self, function: Callable[..., Any]) -> np.ndarray:
        feed = ManyGraphs(self.model, self.data)
        return feed.apply(functools.partial(called, function), np.arange(feed.num_graphs))


class LinkPredictor(NodePredictor):
    """The model sees every edge of `data`, those that were held out from training too."""

    def pairs(self, src: np.ndarray, dst: np.ndarray) -> Columns:
        """In typed data, each is numbered within its type."""
        if isinstance(data := self.data, Joined):
            source, _, target = data.relations[0]
            src, dst = src + data.types[source].start, dst + data.types[target].start
        roles, whole = links.Roles.of(data, self.meaning.directed), feed_for(self.model, data).whole
        first = roles.first_vertices(data)
        logits = links.pair_logits(self.model, src - first[0], dst - first[1], roles, *whole)
        return self._columns(src, dst, logits)

    def likeliest(self, raw: Dataset, top: int) -> Columns:
        """For each source, the `top` targets to which `raw` gives it no edge yet, best first."""
        ends, roles = Ends.of(raw), links.Roles.of(self.data, self.meaning.directed)
        ends = ends._replace(symmetric=not (ends.recommends or self.meaning.directed))
        tables, first = roles.tables(self._outputs()), roles.first_vertices(self.data)
        sources, targets = tables[0][ends.sources - first[0]], tables[1][ends.targets - first[1]]
        known = ends.graph(ends.pairs(raw, predicted_edges(raw)))
        lists = top_lists(sources, targets, known, np.arange(len(sources)), top)
        rows, _ = left = np.nonzero(lists.scores > -np.inf)
        return self._columns(
            ends.sources[rows], ends.targets[lists.targets[left]], lists.scores[left]
        )

    def embeddings(self) -> Columns:
        outputs, data = self._outputs(), self.data
        if not isinstance(data, Joined):
            return [self._ids(), *_numbered(outputs)]
        spans = {name: data.types[name] for name in data.relations[0][::2]}
        rows = [
            of_type(outputs, name) if is_by_type(data) else outputs[spans[name]] for name in spans
        ]
        types = np.repeat(list(spans), list(map(len, rows)))
        ids = self._ids()[1][np.concatenate(list(spans.values()))]
        return [("id", ids), ("type", types), *_numbered(np.concatenate(rows))]

    def _outputs(self) -> Any:
        return called(self.model, *feed_for(self.model, self.data).whole)

    def _ids(self) -> tuple[str, Any]:
        if not isinstance(data := self.data, Joined):
            return super()._ids()
        return "id", np.concatenate([np.asarray(data.ids[name], object) for name in data.types])

    def _columns(self, src: np.ndarray, dst: np.ndarray, logits: np.ndarray) -> Columns:
        ids, scores = self._ids()[1], self.meaning.made_objective().columns(logits, ())
        return [("source", ids[src]), ("target", ids[dst]), *scores]


def _numbered(rows: np.ndarray) -> Columns:
    return [(f"e{i}", column) for i, column in enumerate(rows.T)]


PREDICTORS = {"node": NodePredictor, "graph": GraphPredictor, "link": LinkPredictor}
