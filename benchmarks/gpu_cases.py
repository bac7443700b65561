"""The work that `gpu.py` times: each case in gdsl, beside the forms of its peer."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import gpu_molecules
import gpu_peers
import numpy as np
import scipy.sparse

import gdsl
from gdsl import nn
from gdsl.bench import ours, problems
from gdsl.io import datasets
from gdsl.runtime.devices import BALANCES

WIDTHS = (16, 64, 256)
MOLECULES, BATCHES = 128, 16
Work = Callable[[], Any]


class Comparison(NamedTuple):
    forms: dict[str, Work]
    refused: dict[str, str]  # the peer's forms that raise, and why


def prepared(case: str, device: str) -> dict[str, Comparison]:
    """By name. Every form has run a few times, so it is compiled."""
    is_tiny = device != "cuda"
    if case == "sums":
        return {f"sum:{width}": _sums(width, device) for width in WIDTHS[: 1 if is_tiny else None]}
    if case == "molecules":
        return {case: _molecules(is_tiny)}
    model, _, name = case.partition(":")
    if is_tiny:
        name = "tiny"
    elif name == "cora" and not datasets.local_folder("cora"):
        problems.SHAPES[name := "cora-sized"] = problems.Shape(2708, 10_556, 1433, 7, 0.0127)
    arrays: Any = problems.arrays_of(name, 1)
    step, (graph, *rest) = ours.training_step("plain", arrays, model)
    args = graph, *map(gdsl.constant, rest)
    peers = {
        f"PyG {form}": functools.partial(gpu_peers.epoch, form, arrays, model)
        for form in gpu_peers.epoch_forms(model)
    }
    label = f"{model}:{name}" if name == "cora-sized" else case
    return {label: _compared({"gdsl": lambda: float(step(*args))}, peers, 1 if is_tiny else 8)}


def _compared(
    own: dict[str, Work], peers: dict[str, Callable[[], Work]], warm_up: int
) -> Comparison:
    found = Comparison(dict(own), {})
    for work, _ in itertools.product(own.values(), range(warm_up)):
        work()
    for name, make in peers.items():
        try:
            work = make()
            for _ in range(warm_up):
                work()
            found.forms[name] = work
        except (RuntimeError, NotImplementedError) as error:
            found.refused[name] = str(error).partition("\n")[0][:200]
    return found


@gdsl.vertex
def weighted_sum(v: Any, x: Any, w: Any) -> Any:
    return sum(w[e] * x[e.src] for e in v.in_edges)


@functools.cache
def _weighted_graph(name: str) -> tuple[gdsl.Graph, np.ndarray, Any]:
    """Duplicate edges are summed first, as a sparse matrix has them, and the rest are shuffled."""
    arrays, rng = problems.arrays_of(name, 1), np.random.default_rng(0)
    values, count = rng.random(len(arrays["src"]), np.float32), len(arrays["y"])
    matrix = scipy.sparse.csr_array((values, (arrays["dst"], arrays["src"])), (count, count))
    entries, order = matrix.tocoo(), rng.permutation(matrix.nnz)
    graph = gdsl.Graph(entries.col[order], entries.row[order], count)
    return graph, gdsl.constant(entries.data[order]), matrix


def _sums(width: int, device: str) -> Comparison:
    graph, w, matrix = _weighted_graph("medium" if device == "cuda" else "tiny")
    x = problems.features(graph.num_nodes, width)
    expected, peers = matrix @ x, {"SciPy": lambda: lambda: matrix @ x}
    if device == "cuda":
        import cupy

        x = cupy.asarray(x)
        peers = {
            f"cuSPARSE {name}": functools.partial(gpu_peers.planned_product, matrix, x, number)
            for name, number in gpu_peers.SPMM_ALGORITHMS.items()
        }

    def under(balance: str) -> Any:
        with gdsl.device(device, balance):
            return weighted_sum(graph, x, w)

    own: dict[str, Work] = {"gdsl": lambda: weighted_sum(graph, x, w)}
    own |= {f"gdsl {name}": functools.partial(under, name) for name in BALANCES[1:]}
    found = _compared(own, peers, 3)
    for name, work in found.forms.items():
        result = work()
        with contextlib.suppress(AttributeError):
            result = result.get()
        np.testing.assert_allclose(result, expected, rtol=1e-3, err_msg=name)
    return found


def _molecules(is_tiny: bool) -> Comparison:
    """Every system gets the same tensors on the GPU, and ids that it has never seen."""
    import torch

    rng, count = np.random.default_rng(0), 2 if is_tiny else MOLECULES
    arrays = [gpu_molecules.batch(count, rng) for _ in range(BATCHES)]
    batches = [[torch.tensor(x, device=gpu_peers.PLACE) for x in batch] for batch in arrays]

    def stream() -> Callable[[], tuple[Any, ...]]:
        turns = itertools.cycle(batches)
        return lambda: ((batch := next(turns))[0].clone(), batch[1].clone(), *batch[2:])

    model, take = gpu_molecules.Gin(), stream()
    optimizer = nn.Adam(model.parameters(), lr=1e-4)

    peers = {
        f"PyG {form}": functools.partial(gpu_peers.gin_step, form, stream())
        for form in gpu_peers.batch_forms()
    }
    return _compared(
        {"gdsl": lambda: gpu_molecules.train(model, optimizer, *take())},
        peers,
        1 if is_tiny else 2 * BATCHES,
    )
