"""cuSPARSE and PyG on a GPU, each with all that it can prepare done beforehand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gpu_molecules
import numpy as np
import torch
import torch_geometric.nn
from torch.nn import functional

from gdsl.bench import models, peers

PLACE = "cuda" if torch.cuda.is_available() else "cpu"
SPMM_ALGORITHMS = {"CSR_ALG1": 4, "CSR_ALG2": 6, "CSR_ALG3": 12}  # CuPy has no names for them


def planned_product(matrix: Any, x: Any, algorithm: int) -> Callable[[], Any]:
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
        zero.ctypes.data, result, real, algorithm,
    )  # fmt: skip
    buffer = cupy.empty(max(cusparse.spMM_bufferSize(*plan), 1), "u1")
    _preprocess(*plan, buffer.data.ptr)

    def multiply(held: Any = (parts, one, zero)) -> Any:
        cusparse.spMM(*plan, buffer.data.ptr)
        return out

    return multiply


def _preprocess(*arguments: int) -> None:
    """The analysis that cuSPARSE keeps in its buffer. CuPy does not wrap it."""
    import ctypes

    from gdsl.codegen.cuda.toolchain import library_path

    call = ctypes.CDLL(str(library_path("cusparse"))).cusparseSpMM_preprocess
    pointer, number = ctypes.c_void_p, ctypes.c_int
    call.argtypes = pointer, number, number, *[pointer] * 5, number, number, pointer
    if status := call(*arguments):
        raise RuntimeError(f"cusparseSpMM_preprocess gave status {status}")


def epoch_forms(model: str) -> list[str]:
    if PLACE == "cpu":
        return ["eager"]
    plain = ["eager", "compile", *["csr"] * (model == "gcn")]
    return [*plain, *(f"{form}, CUDA graph" for form in plain)]


def epoch(form: str, arrays: Any, model: str) -> Callable[[], float]:
    x, y, train = (torch.tensor(arrays[name], device=PLACE) for name in ("x", "y", "train"))
    layers, structure = peers.layers_and_graph(form, arrays, model, x.shape[1], int(y.max()) + 1)
    first, second = (layer.to(PLACE) for layer in layers)
    structure = [part.to(PLACE) for part in structure]
    activation, labels, is_captured = models.activation(functional, model), y[train], "," in form
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters, **models.ADAM, fused=True, capturable=is_captured)

    def forward() -> Any:
        hidden = functional.dropout(activation(first(x, *structure)), models.DROPOUT)
        return functional.cross_entropy(second(hidden, *structure)[train], labels)

    losses = torch.compile(forward) if form.startswith("compile") else forward

    def step() -> Any:
        optimizer.zero_grad()
        loss = losses()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return _captured(step) if is_captured else lambda: step().item()


def _captured(step: Callable[[], Any]) -> Callable[[], float]:
    """The whole step as one CUDA graph, which leaves Python out of it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # which also restores the stream if the capture fails
        for _ in range(3):
            step()
        # A capture that fails would leave PyTorch's random generator unusable.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=side):
            loss = step()

    def replay(held: Any = step) -> float:
        graph.replay()
        return loss.item()

    return replay


def batch_forms() -> list[str]:
    """A CUDA graph would need every batch padded to one size."""
    return ["eager"] if PLACE == "cpu" else ["eager", "compile"]


def gin_step(form: str, take: Callable[[], Any]) -> Callable[[], float]:
    layers = torch.nn.ModuleList(gpu_molecules.gin_layers(torch_geometric.nn, torch.nn)).to(PLACE)
    head = torch.nn.Linear(gpu_molecules.WIDTHS[-1], 1).to(PLACE)
    optimizer = torch.optim.Adam([*layers.parameters(), *head.parameters()], 1e-4, fused=True)

    def forward(edges: Any, members: Any, x: Any, y: Any) -> Any:
        for layer in layers:
            x = layer(x, edges).relu()
        pooled = torch_geometric.nn.global_add_pool(x, members[1], y.shape[0])
        return functional.mse_loss(head(pooled), y)

    losses = torch.compile(forward, dynamic=True) if form == "compile" else forward

    def step() -> float:
        optimizer.zero_grad()
        loss = losses(*take())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
