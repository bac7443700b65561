"""gdsl compiles graph neural network layers, written as plain Python, into fused kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gdsl.errors import CompileError, Error

if TYPE_CHECKING:
    from gdsl import nn, sparse
    from gdsl.frontend.checking import check_grad
    from gdsl.frontend.debugging import debug
    from gdsl.frontend.functions import jit
    from gdsl.frontend.gradients import grad, value_and_grad
    from gdsl.frontend.inputs import constant
    from gdsl.frontend.inspection import explain, profile
    from gdsl.frontend.layers import edge, vertex
    from gdsl.frontend.primitives import stop_gradient
    from gdsl.frontend.reductions import logsumexp, max, mean, min, reduce, softmax, std, sum, var
    from gdsl.frontend.state import seed
    from gdsl.frontend.tuner import tune
    from gdsl.graph.batching import batch
    from gdsl.graph.graph import Graph
    from gdsl.io.dataset import Dataset
    from gdsl.io.datasets import load_dataset
    from gdsl.io.synthetic import community_dataset
    from gdsl.runtime.devices import device
    from gdsl.training.fitting import fit
    from gdsl.training.sampling import negative_edges, sample_neighbors

# Names load on first use, so that importing the package takes no time.
_HOMES = {
    "frontend.checking": "check_grad",
    "frontend.debugging": "debug",
    "frontend.functions": "jit",
    "frontend.gradients": "grad value_and_grad",
    "frontend.inputs": "constant",
    "frontend.inspection": "explain profile",
    "frontend.layers": "edge vertex",
    "frontend.primitives": "stop_gradient",
    "frontend.reductions": "logsumexp max mean min reduce softmax std sum var",
    "frontend.state": "seed",
    "frontend.tuner": "tune",
    "graph.batching": "batch",
    "graph.graph": "Graph",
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
    "constant", "debug", "device", "edge", "explain", "fit", "grad", "jit", "load_dataset",
    "logsumexp", "max", "mean", "min", "negative_edges", "nn", "profile", "reduce",
    "sample_neighbors", "seed", "softmax", "sparse", "std", "stop_gradient", "sum", "tune",
    "value_and_grad", "var", "vertex",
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
