"""gdsl compiles graph neural network layers, written as plain Python, into fused kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gdsl.errors import CompileError, Error

if TYPE_CHECKING:
    from gdsl import nn, sparse
    from gdsl.frontend.api.debugging import debug
    from gdsl.frontend.api.functions import jit
    from gdsl.frontend.api.gradients import grad, value_and_grad
    from gdsl.frontend.api.layers import edge, vertex
    from gdsl.frontend.api.primitives import stop_gradient
    from gdsl.frontend.inspect.explanation import explain, profile
    from gdsl.frontend.inspect.gradient_check import check_grad
    from gdsl.frontend.inspect.tuner import tune
    from gdsl.frontend.language.reductions import (
        logsumexp,
        max,
        mean,
        min,
        reduce,
        softmax,
        std,
        sum,
        var,
    )
    from gdsl.frontend.program.inputs import constant
    from gdsl.frontend.program.randomness import seed
    from gdsl.graph.batching import batch
    from gdsl.graph.graph import Graph
    from gdsl.graph.proximity import knn_graph, radius_graph
    from gdsl.io.dataset import Dataset
    from gdsl.io.datasets import load_dataset
    from gdsl.io.synthetic import community_dataset
    from gdsl.runtime.devices import device
    from gdsl.training.fitting import fit
    from gdsl.training.sampling import negative_edges, sample_neighbors

# Names load on first use, so that importing the package takes no time.
_HOMES = {
    "frontend.inspect.gradient_check": "check_grad",
    "frontend.api.debugging": "debug",
    "frontend.api.functions": "jit",
    "frontend.api.gradients": "grad value_and_grad",
    "frontend.program.inputs": "constant",
    "frontend.inspect.explanation": "explain profile",
    "frontend.api.layers": "edge vertex",
    "frontend.api.primitives": "stop_gradient",
    "frontend.language.reductions": "logsumexp max mean min reduce softmax std sum var",
    "frontend.program.randomness": "seed",
    "frontend.inspect.tuner": "tune",
    "graph.batching": "batch",
    "graph.graph": "Graph",
    "graph.proximity": "knn_graph radius_graph",
    "io.dataset": "Dataset",
    "io.datasets": "load_dataset",
    "io.synthetic": "community_dataset",
    "runtime.devices": "device",
    "training.fitting": "fit",
    "training.sampling": "negative_edges sample_neighbors",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
# Only the first two are in `__all__`: a star import must not need PyTorch or MPI, nor hide `torch`.
_SUBPACKAGES = ("nn", "sparse", "frontier", "temporal", "torch", "distributed")

__all__ = [
    "CompileError", "Dataset", "Error", "Graph", "batch", "check_grad", "community_dataset",
    "constant", "debug", "device", "edge", "explain", "fit", "grad", "jit", "knn_graph",
    "load_dataset", "logsumexp", "max", "mean", "min", "negative_edges", "nn", "profile",
    "radius_graph", "reduce", "sample_neighbors", "seed", "softmax", "sparse", "std",
    "stop_gradient", "sum", "tune", "value_and_grad", "var", "vertex",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"gdsl.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'gdsl' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"gdsl.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
