"""On a GPU: weighted sums beside cuSPARSE with a cached plan, and a GAT epoch beside PyG.

    python benchmarks/gpu.py [--vertices N] [--edges N]

It generates its data, and exits with 1 if a sum is slower than cuSPARSE or the epoch is less than
3 times as fast as PyG's.
"""

from __future__ import annotations

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

import gdsl
from gdsl import nn
from gdsl.graph.generators import skewed_graph
from gdsl.runtime.cuda.drivers import driver_for
from gdsl.runtime.devices import BALANCES

WIDTHS, FEATURES, CLASSES = (16, 64, 256), 128, 40
SUM_BAR, EPOCH_BAR = 1.0, 3.0
CSR_ALG2 = 6  # cuSPARSE's best for row-major operands. CuPy has no name for it


@gdsl.vertex
def weighted_sum(v: Any, x: Any, w: Any) -> Any:
    return sum(w[e] * x[e.src] for e in v.in_edges)


class Gat(nn.Module):
    def __init__(self) -> None:
        self.first, self.second = nn.GATConv(FEATURES, 8, 8), nn.GATConv(64, CLASSES)

    def forward(self, graph: gdsl.Graph, x: Any) -> Any:
        return self.second(graph, nn.elu(self.first(graph, x)))


@gdsl.jit
def gat_epoch(model: Gat, optimizer: nn.Adam, graph: gdsl.Graph, x: Any, y: Any) -> Any:
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


def milliseconds(work: Callable[[], Any], repeats: int = 10) -> float:
    """The median of five batches, after a warm-up. Each waits for the GPU."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        driver_for("cuda").synchronize()
        times.append(1e3 * (time.perf_counter() - started) / repeats)
    return statistics.median(times[1:])


@contextlib.contextmanager
def planned_product(matrix: Any, x: Any) -> Iterator[Callable[[], Any]]:
    """cuSPARSE's row-major CSR product. Its descriptors and buffer are made once."""
    import cupy
    from cupy_backends.cuda.api import runtime
    from cupy_backends.cuda.libs import cusparse

    parts = [cupy.asarray(matrix.indptr, "i4"), cupy.asarray(matrix.indices, "i4")]
    parts.append(cupy.asarray(matrix.data))
    out, real, index = cupy.zeros_like(x), runtime.CUDA_R_32F, cusparse.CUSPARSE_INDEX_32I
    sparse = cusparse.createCsr(
        *matrix.shape, matrix.nnz, *(part.data.ptr for part in parts), index, index,
        cusparse.CUSPARSE_INDEX_BASE_ZERO, real,
    )  # fmt: skip
    dense, result = (
        cusparse.createDnMat(*a.shape, a.shape[1], a.data.ptr, real, cusparse.CUSPARSE_ORDER_ROW)
        for a in (x, out)
    )
    one, zero = np.array(1, "f4"), np.array(0, "f4")
    plain = cusparse.CUSPARSE_OPERATION_NON_TRANSPOSE
    plan = (
        cupy.cuda.device.get_cusparse_handle(), plain, plain, one.ctypes.data, sparse, dense,
        zero.ctypes.data, result, real, CSR_ALG2,
    )  # fmt: skip
    buffer = cupy.empty(max(cusparse.spMM_bufferSize(*plan), 1), "u1")

    def multiply() -> Any:
        cusparse.spMM(*plan, buffer.data.ptr)
        return out

    yield multiply
    cusparse.destroySpMat(sparse)
    cusparse.destroyDnMat(dense)
    cusparse.destroyDnMat(result)


def compare_sums(graph: gdsl.Graph, rng: np.random.Generator) -> bool:
    import cupy

    w = gdsl.constant(rng.random(graph.num_edges, np.float32))
    matrix = scipy.sparse.csr_array((w, (graph.dst, graph.src)), (graph.num_nodes,) * 2)
    print("ms    " + "".join(f"{name:>12}" for name in ("cuSPARSE", *BALANCES)))
    met = True
    for width in WIDTHS:
        x = cupy.asarray(rng.random((graph.num_nodes, width), np.float32))
        with planned_product(matrix, x) as theirs:
            expected, times = theirs().get(), [milliseconds(theirs)]
        for balance in BALANCES:
            with gdsl.device("cuda", balance):
                np.testing.assert_allclose(weighted_sum(graph, x, w).get(), expected, rtol=1e-3)
                times.append(milliseconds(lambda x=x: weighted_sum(graph, x, w)))
        print(f"{width:<6}" + "".join(f"{ms:12.3f}" for ms in times))
        met &= times[0] / times[1] >= SUM_BAR
    return met


def pyg_epoch(graph: gdsl.Graph, x: np.ndarray, y: np.ndarray) -> Callable[[], float]:
    import torch
    from torch_geometric.nn import GATConv

    layers = torch.nn.ModuleList([GATConv(FEATURES, 8, 8), GATConv(64, CLASSES)]).cuda()
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.005)
    ends = np.stack([graph.src, graph.dst]).astype(np.int64)
    edges, features, labels = (torch.tensor(array).cuda() for array in (ends, x, y))

    def epoch() -> float:
        optimizer.zero_grad()
        logits = layers[1](torch.nn.functional.elu(layers[0](features, edges)), edges)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return epoch


def compare_epochs(graph: gdsl.Graph, rng: np.random.Generator) -> bool:
    x = gdsl.constant(rng.random((graph.num_nodes, FEATURES), np.float32))
    y = gdsl.constant(rng.integers(0, CLASSES, graph.num_nodes))
    model = Gat()
    optimizer = nn.Adam(model.parameters(), lr=0.005)
    with gdsl.device("cuda"):
        ours = milliseconds(lambda: gat_epoch(model, optimizer, graph, x, y))
    theirs = milliseconds(pyg_epoch(graph, x, y))
    print(f"GAT epoch: gdsl {ours:.2f} ms, PyG {theirs:.2f} ms, ratio {theirs / ours:.2f}")
    return theirs / ours >= EPOCH_BAR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vertices", type=int, default=170_000)
    parser.add_argument("--edges", type=int, default=2_300_000)
    parser.add_argument("--identify", action="store_true", help="only run the GPU's self-test")
    options = parser.parse_args()
    try:
        print(driver_for("cuda").identity)
    except gdsl.Error as error:
        print(error, file=sys.stderr)
        return 2
    if options.identify:
        return 0
    graph, rng = skewed_graph(options.vertices, options.edges), np.random.default_rng(0)
    met = {"sums": compare_sums(graph, rng), "GAT epoch": compare_epochs(graph, rng)}
    print(", ".join(f"{name}: bar {'met' if ok else 'missed'}" for name, ok in met.items()))
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
