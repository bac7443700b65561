"""`fit`: a model and a data set in, a trained model out."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from gdsl.errors import DataError, DataTypeError
from gdsl.io.dataset import Dataset
from gdsl.nn.module import Module
from gdsl.nn.optim import Adam, Optimizer
from gdsl.runtime import devices
from gdsl.runtime.best_device import best_device
from gdsl.training.checks import checked_dataset
from gdsl.training.joining import joined
from gdsl.training.links import LinkTask
from gdsl.training.loop import Result, Schedule, Trainer
from gdsl.training.progress import say
from gdsl.training.task import GraphTask, NodeTask, Options

TASKS: dict[str, Any] = {"node": NodeTask, "graph": GraphTask, "link": LinkTask}


def fit(
    model: Module,
    data: Any,
    epochs: int = 200,
    *,
    task: str | None = None,
    optimizer: Optimizer | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    patience: int | None = None,
    select: str | None = None,
    batch_size: int | None = None,
    fanouts: Sequence[int] | None = None,
    class_weights: bool = False,
    top: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Train `model` on `data.train`, for the `task` "node", "graph" or "link".

    Without an `optimizer` it uses Adam, with `lr` 0.01, and `weight_decay` 5e-4 for the node task.
    It stops once the validation loss and metric have both failed to improve for `patience` epochs.
    The model is left in eval mode, with the weights of the epoch that was best on validation.
    """
    if not isinstance(model, Module):
        raise DataTypeError(f"`model` must be an instance of `nn.Module`, but it is {model!r}.")
    schedule = Schedule(epochs, patience, select)
    options = Options(batch_size, fanouts, class_weights, seed, top)
    data = joined(checked_dataset(data))
    task = task_name(data, task)
    if optimizer is None:
        decay = (5e-4 if task == "node" else 0.0) if weight_decay is None else weight_decay
        optimizer = Adam(model.parameters(), lr=0.01 if lr is None else lr, weight_decay=decay)
    elif not isinstance(optimizer, Optimizer):
        raise DataTypeError(f"`optimizer` is {optimizer!r}, not one such as `nn.Adam(...)`.")
    elif lr is not None or weight_decay is not None:
        raise DataError("With an `optimizer`, give `lr` and `weight_decay` to it, not to `fit`.")
    with on_best_device():
        result = Trainer(model, optimizer, TASKS[task](model, data, options), schedule).run(
            progress
        )
    for warning in result.warnings if progress else ():
        say(warning)
    return result


def task_name(data: Dataset, given: str | None) -> str:
    """By default, the task that the data's labels and splits are for."""
    name = given or ("link" if data.level == "edge" else data.level)
    if name not in TASKS:
        raise DataError(
            f"There is no task {name!r}. Use one of {', '.join(TASKS)}. "
            "For a stream of events: `gdsl train --task temporal`."
        )
    return name


def on_best_device() -> contextlib.AbstractContextManager[Any]:
    """Use the device that is set, with its options, or else the fastest that works."""
    best = best_device()
    return contextlib.nullcontext() if best == devices.current_device() else devices.device(best)
