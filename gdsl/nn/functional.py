"""Activations, dropout and losses. They work on whole arrays and on one row alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.special import erf

from gdsl.errors import DataError, ShapeError
from gdsl.frontend.api import primitives
from gdsl.frontend.api.primitives import dense_floats, floats

_LEAST_PROBABILITY = 1.2e-38  # the reciprocal of less would overflow float32


def relu(x: Any) -> Any:
    return np.maximum(0, dense_floats(x))


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    x = dense_floats(x)
    return np.where(x > 0, x, x * negative_slope)


def elu(x: Any, alpha: float = 1.0) -> Any:
    x = dense_floats(x)
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def sigmoid(x: Any) -> Any:
    return primitives.sigmoid(x)


def tanh(x: Any) -> Any:
    return np.tanh(floats(x))


def silu(x: Any) -> Any:
    return dense_floats(x) * sigmoid(x)


def gelu(x: Any) -> Any:
    x = dense_floats(x)
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def softplus(x: Any) -> Any:
    return np.logaddexp(dense_floats(x), 0)


def _below_peak(x: Any, axis: int) -> Any:
    x = dense_floats(x)
    peak = primitives.stop_gradient(x.max(axis, keepdims=True))
    return x - np.where(np.isinf(peak), 0, peak)


def softmax(x: Any, axis: int = -1) -> Any:
    weights = np.exp(_below_peak(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: int = -1) -> Any:
    x = _below_peak(x, axis)
    return x - np.log(np.exp(x).sum(axis, keepdims=True))


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    """Zero each element with probability `p`, and scale the rest. A sparse matrix stays sparse."""
    if not 0 <= p <= 1:
        raise DataError(f"The dropout probability `p` is {p}, but it must be from 0 to 1.")
    return primitives.drop(x, p) if training and p > 0 else x


def _reduced(losses: Any, reduction: str, weights: Any = None) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise DataError(f"`reduction` is {reduction!r}. Use 'mean', 'sum' or 'none'.")
    if reduction == "mean":
        return losses.mean() if weights is None else losses.sum() / weights.sum()
    return losses.sum() if reduction == "sum" else losses


def _require_shape(name: str, array: Any, shape: Any, reason: str) -> None:
    if np.shape(array) != tuple(shape):
        raise ShapeError(f"`{name}` has shape {np.shape(array)}, but {reason} {tuple(shape)}.")


def cross_entropy(logits: Any, labels: Any, weight: Any = None, reduction: str = "mean") -> Any:
    """For integer `labels`. With a `weight` for each class, the mean is weighted too."""
    logits = floats(logits)
    classes = logits.shape[-1]
    labels = primitives.checked_ids(labels, classes, "there are {bound} classes, from 0", "labels")
    _require_shape("labels", labels, logits.shape[:-1], "the logits need")
    is_label = labels[..., None] == np.arange(classes)
    losses = -np.where(is_label, log_softmax(logits), 0).sum(-1)
    if weight is None:
        return _reduced(losses, reduction)
    _require_shape("weight", weight, (classes,), "the classes need")
    weights = np.where(is_label, floats(weight), 0).sum(-1)
    return _reduced(losses * weights, reduction, weights)


def mse_loss(prediction: Any, target: Any, reduction: str = "mean") -> Any:
    _require_shape("target", target, np.shape(prediction), "the prediction has")
    return _reduced(np.square(floats(prediction) - floats(target)), reduction)


def _floored_log(p: Any) -> Any:
    """As in PyTorch, at least -100, so that a certain and wrong answer has a finite loss."""
    is_tiny = (p >= 0) & (p < _LEAST_PROBABILITY)
    return np.where(is_tiny, -100, np.log(np.where(is_tiny, 1, p)))


def binary_cross_entropy(
    probabilities: Any, target: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """`weight` scales each element's loss. A probability outside 0 to 1 gives NaN."""
    p, target = dense_floats(probabilities), floats(target)
    _require_shape("target", target, p.shape, "the probabilities have")
    losses = -(target * _floored_log(p) + (1 - target) * _floored_log(1 - p))
    return _reduced(losses if weight is None else losses * floats(weight), reduction)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """`weight` scales each element's loss, and `pos_weight` that of each class's positives."""
    logits, target = floats(logits), floats(target)
    _require_shape("target", target, logits.shape, "the logits have")
    positives = target if pos_weight is None else target * floats(pos_weight)
    losses = positives * softplus(-logits) + (1 - target) * softplus(logits)
    return _reduced(losses if weight is None else losses * floats(weight), reduction)
