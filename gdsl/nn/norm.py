"""Batch and layer normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError, ShapeError
from gdsl.frontend.api.primitives import dense_floats, refuse_inside_layer
from gdsl.graph.batching import Batch
from gdsl.nn.aggregation import readout
from gdsl.nn.arguments import checked_choice, checked_probability, checked_size
from gdsl.nn.basic import require_width, zeros
from gdsl.nn.module import Buffer, Module, Parameter


class _Norm(Module):
    def __init__(self, in_channels: int, eps: float, affine: bool) -> None:
        if not eps >= 0:
            raise DataError(f"`eps` is {eps}, but it cannot be negative.")
        self.in_channels, self.eps = checked_size("in_channels", in_channels), eps
        self.weight = Parameter(np.ones(in_channels, np.float32)) if affine else None
        self.bias = zeros(in_channels) if affine else None

    def _scaled(self, centred: Any, deviation: Any) -> Any:
        out = centred * (1 / deviation)
        return out if self.weight is None else out * self.weight + self.bias


class BatchNorm(_Norm):
    """Normalises each feature over all the rows. `momentum=None` keeps a plain average."""

    def __init__(
        self,
        in_channels: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        allow_single_element: bool = False,
    ) -> None:
        super().__init__(in_channels, eps, affine)
        if allow_single_element and not track_running_stats:
            raise DataError("`allow_single_element` needs `track_running_stats=True`.")
        self.momentum = None if momentum is None else checked_probability("momentum", momentum)
        self.track_running_stats = track_running_stats
        self.allow_single_element = allow_single_element
        if track_running_stats:
            self.running_mean = Buffer(np.zeros(in_channels, np.float32))
            self.running_var = Buffer(np.ones(in_channels, np.float32))
            self.num_batches_tracked = Buffer(np.zeros((), np.int64))

    def forward(self, x: Any) -> Any:
        refuse_inside_layer("`BatchNorm`")
        x = dense_floats(x)
        if x.ndim != 2:
            raise ShapeError(f"`BatchNorm` takes a matrix of rows, but `x` has shape {x.shape}.")
        require_width(self, "x", x, self.in_channels)
        uses_batch = self.training or not self.track_running_stats
        if not uses_batch or (self.allow_single_element and len(x) < 2):
            return self._scaled(x - self.running_mean, np.sqrt(self.running_var + self.eps))
        if len(x) < 2:
            raise DataError(
                f"`BatchNorm` needs at least 2 rows for its statistics, but `x` has {len(x)}. "
                "Call `eval()`, or build it with `allow_single_element=True`."
            )
        mean = x.mean(0)
        variance = np.square(x - mean).mean(0)
        if self.track_running_stats:
            self._track(mean, variance * (len(x) / (len(x) - 1)))
        return self._scaled(x - mean, np.sqrt(variance + self.eps))

    def _track(self, mean: Any, variance: Any) -> None:
        self.num_batches_tracked.value = self.num_batches_tracked + 1
        rate = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.value = (1 - rate) * self.running_mean + rate * mean
        self.running_var.value = (1 - rate) * self.running_var + rate * variance


class LayerNorm(_Norm):
    """Normalises each row. `mode="graph"` normalises over all the rows of each graph instead."""

    def __init__(
        self, in_channels: int, eps: float = 1e-5, affine: bool = True, mode: str = "node"
    ) -> None:
        super().__init__(in_channels, eps, affine)
        self.mode = checked_choice("mode", mode, ("node", "graph"))

    def forward(self, x: Any, batch: Batch | None = None) -> Any:
        x = dense_floats(x)
        require_width(self, "x", x, self.in_channels)
        if self.mode == "node":
            if batch is not None:
                raise DataTypeError("`batch` is only for a `LayerNorm` with `mode='graph'`.")
            x = x - x.mean(-1, keepdims=True)
            return self._scaled(x, np.sqrt(np.square(x).mean(-1, keepdims=True) + self.eps))
        refuse_inside_layer("`mode='graph'`")
        if batch is None:
            x = x - x.mean()
            # Without a batch, PyG adds `eps` outside the root.
            return self._scaled(x, np.sqrt(np.maximum(np.square(x).mean(), 1e-36)) + self.eps)
        x = x - _graph_means(batch, x)
        return self._scaled(x, np.sqrt(_graph_means(batch, np.square(x)) + self.eps))


def _graph_means(batch: Batch, x: Any) -> Any:
    return readout(batch, x.mean(-1, keepdims=True), "mean")[batch.graph_ids]
