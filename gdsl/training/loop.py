"""`fit`: full-graph training of a node classifier."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.functions import jit
from gdsl.graph.validation import checked_count
from gdsl.nn.functional import cross_entropy
from gdsl.nn.module import Module
from gdsl.nn.optim import Adam, Optimizer
from gdsl.runtime import devices
from gdsl.training.progress import progress_bar
from gdsl.training.task import Split, Task, checked_task

Criterion = Literal["accuracy", "loss"]


class Epoch(NamedTuple):
    """The training loss before this epoch's update, and the validation scores after it."""

    number: int
    loss: float
    val_loss: float | None
    val_accuracy: float | None


@dataclass(frozen=True)
class Result:
    """The scores are those of `best_epoch`, and None for a split that the data lacks."""

    history: list[Epoch] = field(repr=False)
    best_epoch: int
    val_loss: float | None
    val_accuracy: float | None
    test_accuracy: float | None
    epoch_ms: float  # the median training step after the first
    compile_s: float  # what the first epoch took beyond a later one
    device: str


@jit
def train_step(model: Module, optimizer: Optimizer, ids: Any, labels: Any, *inputs: Any) -> Any:
    loss = cross_entropy(model(*inputs)[ids], labels)
    optimizer.minimize(loss)
    return loss


@jit
def _loss_and_hits(model: Module, ids: Any, labels: Any, *inputs: Any) -> Any:
    logits = model(*inputs)[ids]
    return cross_entropy(logits, labels), logits.argmax(-1) == labels


def fit(
    model: Module,
    data: Any,
    epochs: int = 200,
    *,
    optimizer: Optimizer | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    patience: int | None = None,
    select: Criterion = "accuracy",
    progress: bool = True,
) -> Result:
    """Train `model(graph, x)` to give the classes `data.y` of the vertices `data.train`.

    Without an `optimizer` it uses Adam, with `lr` 0.01 and `weight_decay` 5e-4. It stops once the
    validation loss and accuracy have both failed to improve for `patience` epochs. The model is
    left in eval mode, with the weights of the epoch whose validation `select` was best.
    """
    if not isinstance(model, Module):
        raise DataTypeError(f"`model` must be an instance of `nn.Module`, but it is {model!r}.")
    if checked_count("epochs", epochs) < 1:
        raise DataError("`epochs` is 0, but it must be at least 1.")
    if patience is not None and checked_count("patience", patience) < 1:
        raise DataError("`patience` is 0, but it must be at least 1, or None.")
    if select not in ("accuracy", "loss"):
        raise DataError(f"`select` is {select!r}. Use 'accuracy' or 'loss'.")
    optimizer = _checked_optimizer(model, optimizer, lr, weight_decay)

    with on_best_device():
        started = time.perf_counter()
        task = checked_task(model.eval(), data)
        if patience is not None and task.val is None:
            raise DataError("`patience` needs validation vertices, but `data.val` holds none.")
        best, clock = _Best(model, select), _Clock(time.perf_counter() - started)
        history: list[Epoch] = []
        with progress_bar(epochs, progress) as advance, contextlib.closing(best):
            while len(history) < epochs and best.stale_epochs != patience:
                history.append(_epoch(len(history) + 1, model, optimizer, task, clock))
                best.consider(history[-1])
                advance(_status(history[-1]))
        chosen = history[best.number - 1]
        return Result(
            history=history,
            best_epoch=chosen.number,
            val_loss=chosen.val_loss,
            val_accuracy=chosen.val_accuracy,
            test_accuracy=_scores(model, task, task.test)[1],
            epoch_ms=1e3 * clock.step_seconds(),
            compile_s=clock.compile_seconds(),
            device=devices.current_device(),
        )


def on_best_device() -> contextlib.AbstractContextManager[Any]:
    """Use the device that is set, with its options, or else the fastest that works."""
    best = devices.best_device()
    return contextlib.nullcontext() if best == devices.current_device() else devices.device(best)


def _checked_optimizer(
    model: Module, optimizer: Any, lr: float | None, weight_decay: float | None
) -> Optimizer:
    if optimizer is None:
        decay = 5e-4 if weight_decay is None else weight_decay
        return Adam(model.parameters(), lr=0.01 if lr is None else lr, weight_decay=decay)
    if not isinstance(optimizer, Optimizer):
        raise DataTypeError(f"`optimizer` is {optimizer!r}, not one such as `nn.Adam(...)`.")
    if lr is not None or weight_decay is not None:
        raise DataError("With an `optimizer`, give `lr` and `weight_decay` to it, not to `fit`.")
    return optimizer


def _epoch(number: int, model: Module, optimizer: Optimizer, task: Task, clock: _Clock) -> Epoch:
    started = time.perf_counter()
    loss = float(train_step(model.train(), optimizer, *task.train, *task.inputs))
    clock.steps.append(time.perf_counter() - started)
    val_loss, val_accuracy = _scores(model, task, task.val)
    clock.epochs.append(time.perf_counter() - started)
    if not math.isfinite(loss + (val_loss or 0)):
        raise DataError(
            f"The loss became {loss + (val_loss or 0)} in epoch {number}. Lower the learning "
            "rate, or find the line that causes it with `gdsl.debug()` or `gdsl train --debug`."
        )
    return Epoch(number, loss, val_loss, val_accuracy)


def _scores(model: Module, task: Task, split: Split | None) -> tuple[float | None, float | None]:
    """The loss and the accuracy."""
    if split is None:
        return None, None
    loss, hits = _loss_and_hits(model.eval(), *split, *task.inputs)
    return float(loss), float(hits.mean())


def _status(epoch: Epoch) -> str:
    scored = epoch.val_accuracy is not None
    return f"loss {epoch.loss:.3f}" + (f"  validation {epoch.val_accuracy:.1%}" if scored else "")


class _Best:
    """The best epoch so far. `close` gives the model its weights, even after an interruption."""

    def __init__(self, model: Module, select: Criterion) -> None:
        self._model, self._select = model, select
        self._weights: dict[str, Any] | None = None
        self._rank, self._loss, self._accuracy = (math.inf, math.inf), math.inf, -math.inf
        self.number = self.stale_epochs = 0

    def consider(self, epoch: Epoch) -> None:
        loss, accuracy = epoch.val_loss, epoch.val_accuracy
        if loss is None or accuracy is None:
            self.number = epoch.number
            return
        improved = loss < self._loss or accuracy > self._accuracy
        self.stale_epochs = 0 if improved else self.stale_epochs + 1
        self._loss, self._accuracy = min(loss, self._loss), max(accuracy, self._accuracy)
        rank = (-accuracy, loss) if self._select == "accuracy" else (loss, -accuracy)
        if rank < self._rank:
            self._rank, self.number, self._weights = rank, epoch.number, self._model.state_dict()

    def close(self) -> None:
        self._model.eval()
        if self._weights is not None:
            self._model.load_state_dict(self._weights)


@dataclass
class _Clock:
    """Seconds. With a single epoch, compiling and running cannot be told apart: each is both."""

    setup: float
    steps: list[float] = field(default_factory=list)
    epochs: list[float] = field(default_factory=list)  # with validation

    def step_seconds(self) -> float:
        return statistics.median(self.steps[1:] or self.steps)

    def compile_seconds(self) -> float:
        return self.setup + max(0.0, self.epochs[0] - statistics.median(self.epochs[1:] or [0.0]))
