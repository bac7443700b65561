"""Objectives: the loss, the metrics and the prediction columns for each kind of target."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy.special import expit, softmax

from gdsl import nn
from gdsl.training import metrics

Columns = list[tuple[str, Any]]
_RARE = 0.1  # a class with less than this share of the commonest one's examples


class Objective(abc.ABC):
    metrics: ClassVar[tuple[str, ...]]
    usual: str  # the metric that is reported, and by which an epoch is chosen
    weights: np.ndarray | None = None

    @abc.abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Any:
        """It is traced in a training step, and run by NumPy for validation."""

    @abc.abstractmethod
    def score(self, metric: str, outputs: np.ndarray, targets: np.ndarray) -> float: ...

    @abc.abstractmethod
    def columns(self, outputs: np.ndarray, names: Sequence[str]) -> Columns:
        """`names` are those of the classes or targets."""

    def chosen(self, outputs: np.ndarray) -> np.ndarray | None:
        """The class or the labels that each example is given, if it is given any."""
        return None

    def state(self) -> dict[str, Any]:
        """As JSON, the constructor's arguments on which `columns` depends."""
        return {}

    def scores(
        self, names: Iterable[str], outputs: np.ndarray, targets: np.ndarray
    ) -> dict[str, float]:
        with np.errstate(all="ignore"):
            loss = float(self.loss(outputs, targets))
            return {"loss": loss} | {name: self.score(name, outputs, targets) for name in names}


class Classes(Objective):
    """One class for each example. Outputs are logits."""

    metrics = ("accuracy", "macro_f1", "average_precision", "auc")

    def __init__(self, counts: Any = (), weighted: bool | None = False) -> None:
        """`counts` are those of the training examples. With None, rare classes get weights."""
        self._counts = counts = np.asarray(counts)
        present = counts[counts > 0]
        has_rare = bool(len(present)) and present.min() < _RARE * present.max()
        if has_rare if weighted is None else weighted:
            self.weights = (present.mean() / np.maximum(counts, 1)).astype(np.float32)
        self.usual = "average_precision" if has_rare or weighted else "accuracy"

    def loss(self, outputs: Any, targets: Any) -> Any:
        return nn.cross_entropy(outputs, targets, self.weights)

    def score(self, metric: str, outputs: np.ndarray, targets: np.ndarray) -> float:
        if metric == "accuracy":
            return float(np.mean(outputs.argmax(1) == targets))
        classes = np.arange(outputs.shape[1])
        truth = targets[:, None] == classes
        if metric == "macro_f1":
            return metrics.by_column(metrics.f1, outputs.argmax(1)[:, None] == classes, truth)
        # Of two classes the rarer is the positive one, as a mean with the other would hide it.
        kept = [int(self._counts[1] <= self._counts[0])] if len(classes) == 2 else classes
        scores = nn.log_softmax(outputs.astype(np.float64))
        return metrics.by_column(getattr(metrics, metric), scores[:, kept], truth[:, kept])

    def columns(self, outputs: np.ndarray, names: Sequence[str]) -> Columns:
        chosen = np.array(names, dtype=object)[self.chosen(outputs)]
        return [("prediction", chosen), *_named("p_", names, softmax(outputs, 1))]

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)


class Labels(Objective):
    """Any number of labels for each example: 1, 0, or NaN for unknown. Outputs are logits."""

    metrics = ("micro_f1", "macro_f1", "average_precision", "auc")

    def __init__(self, targets: np.ndarray | None = None, weighted: bool | None = False) -> None:
        """`targets` are the training examples'. With None, rare labels get weights."""
        has_rare = False
        if targets is not None:
            positives, negatives = (targets == 1).sum(0), (targets == 0).sum(0)
            has_rare = bool(positives.sum() < _RARE * negatives.sum())
            if has_rare if weighted is None else weighted:
                ratio = np.maximum(negatives, 1) / np.maximum(positives, 1)
                self.weights = ratio.astype(np.float32)
        self.usual = "average_precision" if has_rare or weighted else "micro_f1"

    def loss(self, outputs: Any, targets: Any) -> Any:
        known = targets == targets
        losses = nn.binary_cross_entropy_with_logits(
            outputs, np.where(known, targets, 0), reduction="none", pos_weight=self.weights
        )
        return _known_mean(losses, known)

    def score(self, metric: str, outputs: np.ndarray, targets: np.ndarray) -> float:
        if metric == "micro_f1":
            outputs, targets = outputs.reshape(-1, 1), targets.reshape(-1, 1)
        if metric.endswith("_f1"):
            return metrics.by_column(metrics.f1, outputs > 0, targets)
        return metrics.by_column(getattr(metrics, metric), outputs, targets)

    def columns(self, outputs: np.ndarray, names: Sequence[str]) -> Columns:
        return [*_named("", names, self.chosen(outputs)), *_named("p_", names, expit(outputs))]

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.int8)


class Regression(Objective):
    """Numbers, with NaN for unknown. Outputs are in standard deviations from the training mean."""

    metrics = ("mae", "rmse", "r2")
    usual = "mae"

    def __init__(self, mean: Any, deviation: Any) -> None:
        self.mean, self.deviation = np.array(mean, np.float32), np.array(deviation, np.float32)

    @classmethod
    def around(cls, targets: np.ndarray) -> Regression:
        known = np.ma.masked_invalid(targets.astype(np.float64))
        deviation = known.std(0).filled(0)
        return cls(known.mean(0).filled(0), np.where(deviation > 0, deviation, 1))

    def loss(self, outputs: Any, targets: Any) -> Any:
        known = targets == targets
        wanted = np.where(known, (targets - self.mean) / self.deviation, 0)
        return _known_mean(nn.mse_loss(outputs, wanted, "none"), known)

    def score(self, metric: str, outputs: np.ndarray, targets: np.ndarray) -> float:
        values = self._values(outputs).astype(np.float64)
        return metrics.by_column(getattr(metrics, metric), values, targets)

    def columns(self, outputs: np.ndarray, names: Sequence[str]) -> Columns:
        values = self._values(outputs)
        return [("prediction", values[:, 0])] if len(names) == 1 else _named("", names, values)

    def state(self) -> dict[str, Any]:
        return {"mean": self.mean.tolist(), "deviation": self.deviation.tolist()}

    def _values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * self.deviation + self.mean


class Links(Objective):
    """Whether a pair is an edge. The output is one logit."""

    metrics = ("auc", "average_precision")
    usual = "auc"

    def loss(self, outputs: Any, targets: Any) -> Any:
        return nn.binary_cross_entropy_with_logits(outputs, targets)

    def score(self, metric: str, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(getattr(metrics, metric)(outputs, targets))

    def columns(self, outputs: np.ndarray, names: Sequence[str]) -> Columns:
        return [("probability", expit(outputs)), ("score", outputs)]


class Rankings(Links):
    """Which of several targets a source is linked to: a softmax, with the linked one first."""

    def loss(self, outputs: Any, targets: Any) -> Any:
        if outputs.ndim == 1:  # the links that are scored, and then a negative for each
            outputs = outputs.reshape(2, -1).T
        return -nn.log_softmax(outputs)[:, 0].mean()


class Meetings(Links):
    """Whether a pair meets at a time."""

    metrics = ("average_precision", "auc")
    usual = "average_precision"


OBJECTIVES: dict[str, type[Objective]] = {
    "classes": Classes,
    "multilabel": Labels,
    "regression": Regression,
    "links": Links,
    "rankings": Rankings,
    "meetings": Meetings,
}


def _known_mean(losses: Any, known: Any) -> Any:
    return np.where(known, losses, 0).sum() / np.maximum(known.sum(), 1)


def _named(prefix: str, names: Sequence[str], table: np.ndarray) -> Columns:
    return [(prefix + name, column) for name, column in zip(names, table.T)]
