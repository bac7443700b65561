"""The training loop, for every task."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gdsl.errors import DataError
from gdsl.frontend.program.randomness import randomness
from gdsl.graph.validation import checked_count
from gdsl.nn.module import Module
from gdsl.nn.optim import Optimizer
from gdsl.runtime import devices
from gdsl.training.metrics import LOWER_IS_BETTER, shown
from gdsl.training.progress import progress_bar, say
from gdsl.training.task import Task

Scores = dict[str, float]  # the loss and some metrics. Empty for a split that the data lacks


def _score(split: str, metric: str) -> Any:
    return property(lambda self: getattr(self, split).get(metric))


@dataclass(frozen=True)
class Epoch:
    """The mean training loss before each step's update, and the validation scores at the end."""

    number: int
    loss: float
    val: Scores

    val_loss = _score("val", "loss")
    val_accuracy = _score("val", "accuracy")


class Baseline(NamedTuple):
    """The scores of a trivial predictor on the same examples."""

    name: str
    val: Scores
    test: Scores


@dataclass(frozen=True)
class Result:
    """The scores are those of `best_epoch`. The times are None if no epoch was left to run."""

    history: list[Epoch] = field(repr=False)
    best_epoch: int
    metric: str
    val: Scores
    test: Scores
    epoch_ms: float | None  # the median after the first, without validation
    compile_s: float | None  # what the first epoch took beyond a later one
    device: str
    baseline: Baseline
    warnings: list[str]  # why the model should not be trusted

    val_loss = _score("val", "loss")
    val_accuracy = _score("val", "accuracy")
    test_accuracy = _score("test", "accuracy")


@dataclass(frozen=True)
class Schedule:
    epochs: int = 200
    patience: int | None = None
    select: str | None = None  # "loss" or a metric, and by default the objective's usual one
    halve_lr_every: int | None = None

    def __post_init__(self) -> None:
        if checked_count("epochs", self.epochs) < 1:
            raise DataError("`epochs` is 0, but it must be at least 1.")
        if self.patience is not None and checked_count("patience", self.patience) < 1:
            raise DataError("`patience` is 0, but it must be at least 1, or None.")


class Snapshot(NamedTuple):
    """All that a trainer needs to go on bit for bit."""

    weights: dict[str, Any]
    best: dict[str, Any]  # empty until an epoch has been validated
    optimizer: dict[str, Any]
    progress: dict[str, Any]  # as JSON


class Trainer:
    def __init__(self, model: Module, optimizer: Optimizer, task: Task, schedule: Schedule) -> None:
        self.model, self.optimizer, self.task, self.schedule = model, optimizer, task, schedule
        select = schedule.select
        if select not in (None, "loss", *task.metrics):
            choices = ", ".join(map(repr, task.metrics))
            raise DataError(f"`select` is {select!r}. Use {choices} or 'loss'.")
        if schedule.patience is not None and "val" not in task.splits:
            raise DataError("`patience` needs validation examples, but `data.val` holds none.")
        self.metric = task.usual_metric if select in (None, "loss") else str(select)
        self.history: list[Epoch] = []
        self._best, self._clock = _Best(self.metric, select == "loss"), _Clock()
        self._steps, self._loss = 0, 0.0  # of the epoch under way

    @property
    def finished(self) -> bool:
        out_of_patience = self._best.stale_epochs >= (self.schedule.patience or math.inf)
        return len(self.history) >= self.schedule.epochs or out_of_patience

    @property
    def best_epoch(self) -> int:
        return self._best.number

    @property
    def best_rank(self) -> tuple[float, float]:
        return self._best.rank

    def train(
        self,
        progress: bool = True,
        after_step: Callable[[], None] = lambda: None,
        epochs: float = math.inf,
    ) -> None:
        """To the end, or until so many `epochs` are done.

        `after_step` may take a snapshot, or raise. An epoch's last step includes its validation.
        """
        most = int(min(self.schedule.epochs, epochs))
        with progress_bar(most, progress and not self.finished, len(self.history)) as advance:
            while not self.finished and len(self.history) < most:
                for _ in self._epoch():
                    after_step()
                advance(_status(self.history[-1], self.metric))

    def run(self, progress: bool = True, after_step: Callable[[], None] = lambda: None) -> Result:
        """Train to the end, and leave the model in eval mode with the best epoch's weights."""
        try:
            self.train(progress, after_step)
        finally:
            self.model.eval()
            if self._best.weights:
                self.model.load_state_dict(self._best.weights)
        task, splits = self.task, ("val", "test")
        val, test = (task.scores(self.model, split, task.metrics) for split in splits)
        rule = (task.baseline(split) if split in task.splits else {} for split in splits)
        baseline = Baseline(task.baseline_name, *rule)
        judged = ("test", test, baseline.test) if test else ("val", val, baseline.val)
        return Result(
            self.history, self.best_epoch, self.metric, val, test, *self._clock.summary(),
            devices.current_device(), baseline, list(self._warnings(*judged)),
        )  # fmt: skip

    def _warnings(self, split: str, scores: Scores, baseline: Scores) -> Iterator[str]:
        if not scores:
            return
        metric, name = self.metric, "test" if split == "test" else "validation"
        if math.isnan(scores[metric]):
            yield f"The {name} examples are too few or too alike to give the model's {metric}."
        elif rank(scores, metric)[0] >= rank(baseline, metric)[0]:
            ours, theirs = (
                shown(metric, of[metric], self.task.options.top) for of in (scores, baseline)
            )
            rule = self.task.baseline_name
            yield f"The model does not beat the baseline ({rule}): {name} {ours}, against {theirs}."
        if self.task.predicts_one_class(self.model, split):
            yield f"The model predicts a single class: the same one for every {name} example."

    def snapshot(self) -> Snapshot:
        progress = {
            "history": [vars(epoch) for epoch in self.history],
            "steps": self._steps,
            "loss": self._loss,
            "generator": randomness.state(),
        }
        weights, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        return Snapshot(weights, self._best.weights, optimizer, progress)

    def restore(self, snapshot: Snapshot) -> None:
        progress = snapshot.progress
        if (done := len(progress["history"])) > self.schedule.epochs:
            raise DataError(f"The run has done {done} epochs, so --epochs cannot be fewer.")
        self.optimizer.load_state_dict(snapshot.optimizer)
        self.history = [Epoch(**fields) for fields in progress["history"]]
        self._find_best()
        if snapshot.best:
            self._rescore(snapshot.best)
        self._best.weights = snapshot.best
        self.model.load_state_dict(snapshot.weights)
        self._steps, self._loss = progress["steps"], progress["loss"]
        randomness.restore(progress["generator"])

    def _find_best(self) -> None:
        self._best = _Best(self.metric, self.schedule.select == "loss")
        for epoch in self.history:
            self._best.consider(epoch)

    def _rescore(self, best: dict[str, Any]) -> None:
        """An earlier release drew easier negatives. No new epoch could beat the scores it gave."""
        self.model.load_state_dict(best)
        now = self.task.scores(self.model.eval(), "val", [self.metric], quick=True)
        if not now or math.isclose(
            now["loss"], self.history[self.best_epoch - 1].val["loss"], rel_tol=0.01
        ):
            return
        say(
            "Validation is scored otherwise than when the run began, so its old scores are dropped."
        )
        unknown = dict.fromkeys(now, math.nan)
        self.history = [
            Epoch(epoch.number, epoch.loss, now if epoch.number == self.best_epoch else unknown)
            for epoch in self.history
        ]
        self._find_best()

    def _epoch(self) -> Iterator[None]:
        """Yields after each step."""
        number, task = len(self.history) + 1, self.task
        with self._clock.timing(self._clock.training, new=True):
            batches = task.batches(number)
            self.model.train()
        for batch in task.prefetched(batches[self._steps :]):
            with self._clock.timing(self._clock.training):
                loss = _finite(task.step(self.model, self.optimizer, batch), number)
            self._loss += loss * (len(batch.ids) / len(task.splits["train"]))
            self._steps += 1
            if self._steps == len(batches):
                with self._clock.timing(self._clock.validation, new=True):
                    self._end_epoch(number)
            yield

    def _end_epoch(self, number: int) -> None:
        val = self.task.scores(self.model.eval(), "val", [self.metric], quick=True)
        _finite(val.get("loss", 0.0), number)
        self.history.append(Epoch(number, self._loss, val))
        if self._best.consider(self.history[-1]):
            self._best.weights = self.model.state_dict()
        self._steps, self._loss = 0, 0.0
        if (period := self.schedule.halve_lr_every) and number % period == 0:
            for group in self.optimizer.param_groups:
                group["lr"] /= 2


def rank(scores: Scores, metric: str, by_loss: bool = False) -> tuple[float, float]:
    """Lower is better. The metric decides and the loss breaks ties, or the other way round."""
    score, loss = scores.get(metric, math.nan), scores.get("loss", math.nan)
    loss = math.inf if math.isnan(loss) else loss
    cost = math.inf if math.isnan(score) else score if metric in LOWER_IS_BETTER else -score
    return (loss, cost) if by_loss else (cost, loss)


def _finite(loss: float, epoch: int) -> float:
    if not math.isfinite(loss):
        raise DataError(
            f"The loss became {loss} in epoch {epoch}. Lower the learning rate, or find the line "
            "that causes it with `gdsl.debug()` or `gdsl train --debug`."
        )
    return loss


def _status(epoch: Epoch, metric: str) -> str:
    scored = f"  validation {shown(metric, epoch.val[metric])}" if epoch.val else ""
    return f"loss {epoch.loss:.3f}{scored}"


class _Best:
    """The best epoch so far. With no validation it is the last, whose weights need no copy."""

    def __init__(self, metric: str, by_loss: bool) -> None:
        self._metric, self._by_loss = metric, by_loss
        self.rank, self._lowest = (math.inf, math.inf), [math.inf, math.inf]
        self.weights: dict[str, Any] = {}
        self.number = self.stale_epochs = 0

    def consider(self, epoch: Epoch) -> bool:
        """Whether its weights should be kept."""
        if not epoch.val:
            self.number = epoch.number
            return False
        costs = rank(epoch.val, self._metric, self._by_loss)
        lowest = list(map(min, costs, self._lowest))
        self.stale_epochs = self.stale_epochs + 1 if lowest == self._lowest else 0
        self._lowest = lowest
        if costs < self.rank:
            self.rank, self.number = costs, epoch.number
        return self.number == epoch.number


class _Clock:
    """Seconds for each epoch. With one alone, compiling and running cannot be told apart."""

    def __init__(self) -> None:
        self.training: list[float] = []
        self.validation: list[float] = []

    @contextlib.contextmanager
    def timing(self, epochs: list[float], new: bool = False) -> Iterator[None]:
        if new:
            epochs.append(0.0)
        started = time.perf_counter()
        yield
        epochs[-1] += time.perf_counter() - started

    def summary(self) -> tuple[float | None, float | None]:
        """Milliseconds for an epoch's steps, and seconds of compiling."""
        if not self.training:
            return None, None
        first, *later = map(sum, zip(self.training, self.validation))
        usual = statistics.median(self.training[1:] or self.training)
        return 1e3 * usual, max(0.0, first - statistics.median(later or [0.0]))
