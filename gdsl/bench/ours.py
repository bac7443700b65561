"""The benchmarked workloads in gdsl. Each function returns the callable to time."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

import gdsl
from gdsl import nn, sparse
from gdsl.bench import models
from gdsl.bench.problems import Problem, features
from gdsl.sparse.matrix import as_matrix


def product(form: str, given: Any, case: str) -> Any:
    kind, width = case.split()
    matrix = as_matrix(given)  # prepared once for all the cases
    x, y = (features(rows, int(width), seed) for seed, rows in enumerate(matrix.shape))
    if kind == "sddmm":
        return lambda: sparse.sddmm(matrix, x, y), np.asarray
    return lambda: sparse.spmm(matrix, y, kind), np.asarray


class _Net(nn.Module):
    def __init__(self, model: str, inputs: int, classes: int) -> None:
        self.first, self.second = models.layers(nn, nn, model, inputs, classes)
        self.activation = models.activation(nn, model)

    def forward(self, graph: Any, x: Any) -> Any:
        hidden = self.activation(self.first(graph, x))
        return self.second(graph, nn.dropout(hidden, models.DROPOUT, self.training))


def training_step(form: str, problem: Problem, model: str) -> tuple[Any, tuple[Any, ...]]:
    """In the form "repeating", `x` is dense and may change, and the loss reads every row."""
    x, y, train = problem["x"], problem["y"], problem["train"]
    graph = gdsl.Graph(problem["src"], problem["dst"], len(x))
    gdsl.seed(0)
    net = _Net(model, x.shape[1], int(y.max()) + 1)
    optimizer = nn.Adam(net.parameters(), **models.ADAM)

    def on_training_rows(graph: Any, x: Any, labels: Any, train: Any) -> Any:
        loss = nn.cross_entropy(net(graph, x)[train], labels)
        optimizer.minimize(loss)
        return loss

    def on_all_rows(graph: Any, x: Any, y: Any, weights: Any) -> Any:
        loss = (nn.cross_entropy(net(graph, x), y, reduction="none") * weights).sum()
        optimizer.minimize(loss)
        return loss

    if form == "repeating":
        weights = (np.bincount(train, minlength=len(x)) / len(train)).astype(np.float32)
        return gdsl.jit(on_all_rows), (graph, x, y, weights)
    is_sparse = np.count_nonzero(x[:1000]) < x[:1000].size / 4
    given = scipy.sparse.csr_array(x) if is_sparse else gdsl.constant(x)
    return gdsl.jit(on_training_rows), (graph, given, y[train], train)


def epoch(form: str, problem: Problem, model: str) -> Any:
    step, args = training_step(form, problem, model)
    return lambda: float(step(*args)), None


def layer_call(form: str, problem: Problem, model: str) -> Any:
    x = problem["x"]
    graph = gdsl.Graph(problem["src"], problem["dst"], len(x))
    layer = models.layers(nn, nn, model, x.shape[1], 1)[0].eval()
    return lambda: layer(graph, x), None
