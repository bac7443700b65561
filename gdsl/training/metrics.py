"""Scores of predictions. One that the data leaves undefined is NaN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

LOWER_IS_BETTER = ("loss", "mae", "rmse")

# Takes one column of predictions, and the same column of what is true.
Metric = Callable[[np.ndarray, np.ndarray], float]


def _counts_by_threshold(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """True and false positives at each distinct score, from the highest. Ties go together."""
    order = np.argsort(-scores)
    ends = np.append(np.flatnonzero(np.diff(scores[order])), len(scores) - 1)
    hits = np.cumsum(truth[order] > 0)[ends]
    return hits, ends + 1 - hits


def average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    if not truth.any():
        return math.nan
    hits, misses = _counts_by_threshold(scores, truth)
    return float(np.diff(hits, prepend=0) @ (hits / (hits + misses)) / hits[-1])


def auc(scores: np.ndarray, truth: np.ndarray) -> float:
    """The area under the ROC curve."""
    if not truth.any() or truth.all():
        return math.nan
    hits, misses = (np.append(0.0, counts) for counts in _counts_by_threshold(scores, truth))
    return float(np.trapezoid(hits, misses) / hits[-1] / misses[-1])


def f1(chosen: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(chosen) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(truth[chosen]) / total) if total else math.nan


def mae(values: np.ndarray, truth: np.ndarray) -> float:
    return float(np.abs(values - truth).mean())


def rmse(values: np.ndarray, truth: np.ndarray) -> float:
    return float(np.sqrt(np.square(values - truth).mean()))


def r2(values: np.ndarray, truth: np.ndarray) -> float:
    spread = truth.var(dtype=np.float64)
    return float(1 - np.square(values - truth).mean() / spread) if spread else math.nan


def by_column(metric: Metric, predicted: np.ndarray, truth: np.ndarray) -> float:
    """The mean over the columns in which it is defined, each without its unknown rows."""
    columns = zip(predicted.T, truth.T, ~np.isnan(truth.T))
    return _defined_mean(metric(a[known], b[known]) for a, b, known in columns if known.any())


def _defined_mean(scores: Iterable[float]) -> float:
    defined = [score for score in scores if not math.isnan(score)]
    return sum(defined) / len(defined) if defined else math.nan


def shown(metric: str, score: float, top: int | None = None) -> str:
    """As in "accuracy 81.5%"."""
    if top and metric in ("recall", "ndcg"):
        metric = f"{metric}@{top}"
    if math.isnan(score):
        return f"{metric} undefined"
    return f"{metric} {score:.1%}" if metric == "accuracy" else f"{metric} {score:.4g}"
