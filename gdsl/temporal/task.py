"""Temporal link prediction: telling a stream's events from pairs with no event at that time."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Iterable

import numpy as np

from gdsl.errors import DataError
from gdsl.io.formats.events import Events, Pairs
from gdsl.nn.module import Module
from gdsl.temporal import protocol
from gdsl.temporal.histories import History, Walking
from gdsl.training import metrics
from gdsl.training.objectives import Meetings
from gdsl.training.task import Examples, Minibatch, Options, Task, called

EVENTS_IN_A_BATCH = 100
SETTINGS = ("transductive", "inductive")
NEGATIVES = ("random", "historical")
_SEED = 0  # of what is drawn for scoring, so that every run meets the same test

Table = dict[tuple[str, str, str], tuple[float, float]]  # AP and AUC, by setting, negatives, scorer


def logits(model: Module, history: History, queries: Pairs, period: int) -> np.ndarray:
    """The model's score for each query. `period` is the events in a training batch."""
    history.rewind()
    scores = np.empty(len(queries.time), np.float32)
    for rows in history.batches(queries.time, period):
        scores[rows] = called(model, history.walked(queries.take(rows), _SEED))
    return scores


class TemporalTask(Task):
    """Training walks on the training events alone. Scoring walks on all that precede a query."""

    forward = staticmethod(called)
    baseline_name = "EdgeBank"

    def __init__(
        self, events: Events, split: protocol.Split, walking: Walking, options: Options
    ) -> None:
        super().__init__(options, EVENTS_IN_A_BATCH)
        if options.fanouts is not None or options.class_weights:
            raise DataError("The temporal task takes neither --fanouts nor --class-weights.")
        self.events, self.split, self.objective = events, split, Meetings()
        parts = {"train": np.arange(len(split.train)), "val": split.val, "test": split.test}
        self.splits = {name: ids for name, ids in parts.items() if len(ids)}
        self.training = History(events.take(split.train), walking)
        self._memory, self._training_memory = map(protocol.Memory, (events, self.training.events))
        self._period = self.batch_size or EVENTS_IN_A_BATCH
        self._epoch: list[Minibatch] = []
        self._walked = 0  # how many of those batches the pool has served
        self._extraction: list[float] = []  # seconds in each epoch

    @property
    def extraction_ms(self) -> float | None:
        """An epoch's time in making the model's input: the median after the first."""
        seconds = self._extraction[1:] or self._extraction
        return 1e3 * statistics.median(seconds) if seconds else None

    @functools.cached_property
    def _whole(self) -> History:
        return History(self.events, self.training.walking)

    def batches(self, epoch: int) -> list[Minibatch]:
        batches = super().batches(epoch)
        self._extraction.append(0.0)
        if self.training.walking.method == "pooled":  # its clock cannot go back
            ids = self.splits["train"]
            parts = np.split(ids, range(self._period, len(ids), self._period))
            batches = [batch._replace(ids=part) for batch, part in zip(batches, parts)]
            self._epoch, self._walked = batches, 0
            self.training.rewind()
        return batches

    def examples(self, batch: Minibatch) -> Examples:
        started = time.perf_counter()
        if self._epoch:
            # What the pool holds depends on the batches that it served, so a resumed epoch
            # draws their walks again.
            number = int(batch.ids[0]) // self._period
            for skipped in self._epoch[self._walked : number]:
                self._examples(skipped)
            self._walked = number + 1
        examples = self._examples(batch)
        self._extraction[-1] += time.perf_counter() - started
        return examples

    def _examples(self, batch: Minibatch) -> Examples:
        true = self.training.events.pairs.take(batch.ids)
        false = self._training_memory.random_negatives(true, np.random.default_rng(batch.key))
        walked = self.training.walked(_joined([true, false]), batch.key)
        return Examples(_truth(len(batch.ids)), (walked,))

    def _with_random_negatives(self, split: str) -> tuple[Pairs, Pairs]:
        true = self.events.pairs.take(self.splits[split])
        rng = np.random.default_rng([_SEED, split == "test"])
        return true, self._memory.random_negatives(true, rng)

    def evaluate(self, model: Module, split: str) -> tuple[np.ndarray, np.ndarray]:
        queries = _joined(self._with_random_negatives(split))
        return logits(model, self._whole, queries, self._period), _truth(len(self.splits[split]))

    def baseline(self, split: str) -> dict[str, float]:
        true, false = self._with_random_negatives(split)
        stale = protocol.block_starts(true.time)
        met = self._memory.edgebank(_joined(part._replace(time=stale) for part in (true, false)))
        return self.objective.scores(self.metrics, 2 * met - 1, _truth(len(stale)))

    def table(self, model: Module) -> Table:
        """The model and EdgeBank on the test period, in each setting and with each negative."""
        if "test" not in self.splits:
            return {}
        memory, (true, random) = self._memory, self._with_random_negatives("test")
        rng = np.random.default_rng([_SEED, 2])
        historical = memory.historical_negatives(self.split.test, random, rng)
        parts, stale = (true, random, historical), protocol.block_starts(true.time)
        scored = {
            "model": [
                *np.split(self.evaluate(model, "test")[0], 2),
                logits(model, self._whole, historical, self._period),
            ],
            "edgebank": [memory.edgebank(part._replace(time=stale)) for part in parts],
            "window_edgebank": [
                memory.edgebank(part._replace(time=stale), protocol.WINDOW) for part in parts
            ],
            "live_edgebank": [memory.edgebank(part) for part in parts],
        }
        table: Table = {}
        for setting, rows in zip(SETTINGS, (slice(None), self.split.inductive[self.split.test])):
            for kind, negatives in enumerate(NEGATIVES, 1):
                for scorer, scores in scored.items():
                    both = np.concatenate([scores[0][rows], scores[kind][rows]])
                    truth = _truth(len(both) // 2)
                    found = metrics.average_precision(both, truth), metrics.auc(both, truth)
                    table[setting, negatives, scorer] = found
        return table


def _joined(parts: Iterable[Pairs]) -> Pairs:
    return Pairs(*map(np.concatenate, zip(*parts)))


def _truth(events: int) -> np.ndarray:
    return np.arange(2 * events) < events
