"""`Task`, the training loop's only interface to the data: its batches, and how to score a model."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from gdsl.errors import DataError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.program.inputs import constant
from gdsl.frontend.program.randomness import checked_seed
from gdsl.graph.validation import checked_count
from gdsl.io.dataset import Dataset
from gdsl.native.host import thread_count
from gdsl.nn.module import Module
from gdsl.nn.optim import Optimizer
from gdsl.training import checks
from gdsl.training.feeds import Arguments, ManyGraphs, gathered
from gdsl.training.joining import feed_for, is_by_type, labelled_vertices, of_type
from gdsl.training.objectives import Classes, Labels, Objective, Regression
from gdsl.training.prefetch import one_ahead
from gdsl.training.sampling import checked_fanouts

GRAPHS_IN_A_BATCH = 32
SEEDS_IN_A_BATCH = 512
_UNSEEN = 1e-3  # the count of a class with no training example, so that its loss is finite


@dataclasses.dataclass(frozen=True)
class Options:
    batch_size: int | None = None
    fanouts: Sequence[int] | None = None
    class_weights: bool | None = False  # None: only where a class is rare
    seed: int = 0  # for the order of batches, and for samples
    # For the link task:
    top: int | None = None  # the length of the lists that are scored
    ranks: bool = False  # to recommend, train a softmax over several negatives, in a few batches
    prepare: Callable[[Dataset], Dataset] = lambda data: data  # once edges have been held out

    def __post_init__(self) -> None:
        if self.batch_size is not None and checked_count("batch_size", self.batch_size) < 1:
            raise DataError("`batch_size` is 0, but it must be at least 1.")
        if self.fanouts is not None and not checked_fanouts(self.fanouts):
            raise DataError("`fanouts` is empty, but it needs a count for each graph layer.")
        if self.top is not None and checked_count("top", self.top) < 1:
            raise DataError("`top` is 0, but it must be at least 1.")
        checked_seed(self.seed)


class Examples(NamedTuple):
    """`forward(model, *inputs)` gives an output for each target."""

    targets: np.ndarray
    inputs: Arguments


class Minibatch(NamedTuple):
    ids: np.ndarray
    key: int  # the seed of whatever is drawn for it
    examples: Future[Examples] | None = None  # if they are being prepared


@jit
def train_step(
    model: Module,
    optimizer: Optimizer,
    objective: Objective,
    forward: Callable[..., Any],
    targets: Any,
    *inputs: Any,
) -> Any:
    loss = objective.loss(forward(model, *map(gathered, inputs)), targets)
    optimizer.minimize(loss)
    return loss


@jit
def called(function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*inputs)


@jit
def rows_of(model: Module, ids: Any, *inputs: Any) -> Any:
    return model(*inputs)[ids]


@jit
def rows_of_type(model: Module, name: str, ids: Any, *inputs: Any) -> Any:
    return of_type(model(*inputs), name)[ids]


@jit
def _output_row(model: Module, name: str | None, *inputs: Any) -> Any:
    """Only traced: no array is returned, so nothing is computed."""
    scores = of_type(model(*inputs), name)
    return getattr(scores, "shape", ())[1:]


@jit
def _output_rows(model: Module, name: str, *inputs: Any) -> Any:
    return len(of_type(model(*inputs), name))


def output_width(model: Module, inputs: Arguments, shape: str, name: str | None = None) -> int:
    row = _output_row(model.eval(), name, *inputs)
    if len(row) != 1:
        raise DataError(f"`{type(model).__name__}` must return one array of shape {shape}.")
    return int(row[0])


class Task(abc.ABC):
    """The constructor validates the data and the model, without running any layer."""

    objective: Objective
    splits: checks.Splits  # the ids of the examples
    forward: Any  # compiled, and called as `forward(model, *inputs)`
    baseline_name: str

    def __init__(self, options: Options, default_batch_size: int | None) -> None:
        self.options, self.batch_size = options, options.batch_size or default_batch_size

    @abc.abstractmethod
    def examples(self, batch: Minibatch) -> Examples:
        """What one training step reads."""

    @abc.abstractmethod
    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The exact outputs for a split, with nothing sampled, and their targets."""

    @abc.abstractmethod
    def baseline(self, split: str) -> dict[str, float]:
        """The loss and every metric of the simplest rule, which a model has to beat."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.objective.metrics

    @property
    def usual_metric(self) -> str:
        return self.objective.usual

    def predicts_one_class(self, model: Module, split: str) -> bool:
        """Whether it gives all of a split the same class or labels, although theirs differ."""
        return False

    def batches(self, epoch: int) -> list[Minibatch]:
        """They depend on the seed and the epoch alone, so a run can resume at any of them."""
        rng, ids = np.random.default_rng([self.options.seed, epoch]), self.splits["train"]
        parts = [ids]
        if size := self.batch_size:
            parts = np.split(rng.permutation(ids), range(size, len(ids), size))
        return list(map(Minibatch, parts, rng.integers(2**63, size=len(parts)).tolist()))

    def prefetched(self, batches: list[Minibatch]) -> Iterable[Minibatch]:
        """Where they are sampled and there is a second thread, each is made ahead of its step."""
        if self.options.fanouts is None or thread_count() == 1:
            return batches
        return (x._replace(examples=made) for x, made in one_ahead(self.examples, batches))

    def step_arguments(self, model: Module, optimizer: Optimizer, batch: Minibatch) -> Arguments:
        targets, inputs = batch.examples.result() if batch.examples else self.examples(batch)
        return model, optimizer, self.objective, self.forward, targets, *inputs

    def step(self, model: Module, optimizer: Optimizer, batch: Minibatch) -> float:
        """Update the model, and give the loss from before."""
        return float(train_step(*self.step_arguments(model, optimizer, batch)))

    def scores(
        self, model: Module, split: str, metrics: Iterable[str], quick: bool = False
    ) -> dict[str, float]:
        """The loss and `metrics`, or nothing for a split that the data lacks.

        If `quick`, a costly metric may be taken on a fixed sample.
        """
        if split not in self.splits:
            return {}
        return self.objective.scores(metrics, *self.evaluate(model, split))


class _Supervised(Task):
    def _read_labels(self, data: Dataset, count: int, member: str, outputs: int) -> None:
        self.y = checks.checked_targets(data, self.splits, count, member, outputs)
        self.targets = {name: constant(self.y[ids]) for name, ids in self.splits.items()}
        known, weighted = self.targets["train"], self.options.class_weights
        if self.options.top is not None:
            raise DataError("--top scores lists of links, so it is for --task link.")
        self.baseline_name = "majority class"
        if data.label_type == "classes":
            counts = np.bincount(known, minlength=outputs)
            self.objective, self._prior = Classes(counts, weighted), np.log(counts + _UNSEEN)
        elif data.label_type == "multilabel":
            odds = ((known == 1).sum(0) + _UNSEEN) / ((known == 0).sum(0) + _UNSEEN)
            self.objective, self._prior = Labels(known, weighted), np.log(odds)
        elif weighted:
            raise DataError("Class weights have no meaning in regression.")
        else:
            self.objective, self._prior = Regression.around(known), np.zeros(outputs)
            self.baseline_name = "mean"

    def baseline(self, split: str) -> dict[str, float]:
        """One output for all, from the training examples."""
        outputs = np.tile(self._prior.astype(np.float32), (len(self.splits[split]), 1))
        return self.objective.scores(self.metrics, outputs, self.targets[split])

    def predicts_one_class(self, model: Module, split: str) -> bool:
        outputs, targets = self.evaluate(model, split)
        chosen, truth = self.objective.chosen(outputs), np.nan_to_num(targets)
        return chosen is not None and bool(
            (chosen == chosen[0]).all() and (truth != truth[0]).any()
        )


class NodeTask(_Supervised):
    """A label for each vertex, from `model(graph, x)`."""

    def __init__(self, model: Module, data: Dataset, options: Options) -> None:
        super().__init__(options, None if options.fanouts is None else SEEDS_IN_A_BATCH)
        if data.level != "node":
            raise DataError(
                f"The data has a label or a split for each {data.level}, not for each vertex. "
                f"Its task is {'graph' if data.level == 'graph' else 'link'!r}."
            )
        count, self.feed = labelled_vertices(data), feed_for(model, data)
        name = data.target_type if is_by_type(data) else None
        self.forward = rows_of if name is None else rows_of_type
        self._type: Arguments = () if name is None else (name,)
        checks.required(data, "y")
        self.splits = checks.checked_splits(data, count, "vertex")
        outputs = output_width(model, self.feed.whole, "(vertices, classes)", name)
        if name is not None and (rows := int(_output_rows(model, name, *self.feed.whole))) != count:
            raise DataError(f"The model gives {rows} rows, not one for each {name!r} of {count}.")
        self._read_labels(data, count, "vertex", outputs)

    def examples(self, batch: Minibatch) -> Examples:
        ids, fanouts = batch.ids, self.options.fanouts
        if fanouts is not None:
            sample = self.feed.around(ids, fanouts, batch.key)
            return Examples(
                self.y[ids], (*self._type, np.arange(len(ids), dtype=np.int32), *sample)
            )
        targets = self.y[ids] if self.batch_size else self.targets["train"]
        return Examples(targets, (*self._type, ids, *self.feed.whole))

    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        # The compiled model runs layer by layer over all the vertices, and stores nothing for an
        # edge. So a model that trains on samples needs no other path to be scored exactly.
        outputs = self.forward(model, *self._type, self.splits[split], *self.feed.whole)
        return outputs, self.targets[split]


class GraphTask(_Supervised):
    """A label for each of many graphs, from `model(batch, x)`."""

    forward = staticmethod(called)

    def __init__(self, model: Module, data: Dataset, options: Options) -> None:
        super().__init__(options, GRAPHS_IN_A_BATCH)
        if data.level != "graph":
            raise DataError(
                "The graph task needs many graphs with a label for each, but the data is one "
                "graph. In tables, name the column of graph ids with --graph-column."
            )
        if options.fanouts is not None:
            raise DataError("Fan-outs sample one large graph. The graph task takes whole graphs.")
        self.feed = ManyGraphs(model, data)
        checks.required(data, "y")
        self.splits = checks.checked_splits(data, self.feed.num_graphs, "graph")
        outputs = output_width(model, self.feed.take(self.splits["train"][:2]), "(graphs, classes)")
        self._read_labels(data, self.feed.num_graphs, "graph", outputs)

    def examples(self, batch: Minibatch) -> Examples:
        return Examples(self.y[batch.ids], self.feed.take(batch.ids))

    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        outputs = self.feed.apply(functools.partial(called, model), self.splits[split])
        return outputs, self.targets[split]
