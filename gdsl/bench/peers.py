"""The benchmarked workloads in SciPy, PyTorch, PyG and DGL, with all preprocessing done first."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gdsl.bench import models
from gdsl.bench.problems import Problem, features


def product(form: str, given: Any, case: str) -> Any:
    kind, width = case.split()
    x, y = (features(rows, int(width), seed) for seed, rows in enumerate(given.shape))
    if form == "scipy":
        return lambda: given @ y, np.asarray
    import torch

    # MKL reads 32-bit indices as they are, and converts others in every call.
    ids = torch.int32 if form == "csr" else torch.int64
    structure = (torch.from_numpy(a).to(ids) for a in (given.indptr, given.indices))
    matrix = torch.sparse_csr_tensor(*structure, torch.from_numpy(given.data), given.shape)
    left, right = (torch.from_numpy(a).clone() for a in (x, y))  # aligned, as its own would be
    if kind == "sddmm":  # it does not multiply by the entries, so it is spared that
        sampled = functools.partial(torch.sparse.sampled_addmm, matrix, left, right.T, beta=0)
        return sampled, lambda result: result.values().numpy() * given.data
    if form == "csr" and kind == "sum":
        return lambda: matrix @ right, np.asarray
    return lambda: torch.sparse.mm(matrix, right, {"max": "amax"}.get(kind, kind)), np.asarray


def layers_and_graph(form: str, problem: Problem, model: str, inputs: int, classes: int) -> Any:
    """The layers and their graph. Self-loops, normalisation and order are settled here."""
    import torch
    import torch_geometric.nn
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import add_remaining_self_loops, sort_edge_index, to_torch_csr_tensor

    count, weights = len(problem["y"]), None
    edges = torch.from_numpy(np.stack([problem["src"], problem["dst"]])).long()
    looped = {"add_self_loops": False}
    options = {"gcn": {"normalize": False}, "gat": looped, "gatv2": looped}.get(model, {})
    if options:
        edges = add_remaining_self_loops(edges, num_nodes=count)[0]
    edges = sort_edge_index(edges, sort_by_row=False)
    if model == "gcn":
        weights = gcn_norm(edges, None, count, add_self_loops=False)[1]
    structure: Any = (edges,) if weights is None else (edges, weights)
    if form.startswith("csr"):
        structure = (to_torch_csr_tensor(edges.flip(0), weights, count, is_coalesced=True),)
    torch.manual_seed(0)
    return models.layers(torch_geometric.nn, torch.nn, model, inputs, classes, **options), structure


def _dgl_layers_and_graph(
    form: str, problem: Problem, model: str, inputs: int, classes: int
) -> Any:
    import dgl.nn
    import torch

    ends = torch.from_numpy(problem["src"]), torch.from_numpy(problem["dst"])
    graph = dgl.graph(ends, num_nodes=len(problem["y"]))
    graph = graph.remove_self_loop().add_self_loop() if model == "gcn" else graph
    graph.create_formats_()
    sage = functools.partial(dgl.nn.SAGEConv, aggregator_type="mean")
    kind = {"gcn": dgl.nn.GraphConv, "sage-mean": sage}[model]
    return (kind(inputs, models.HIDDEN), kind(models.HIDDEN, classes)), (graph,)


def epoch(form: str, problem: Problem, model: str) -> Any:
    import torch
    from torch.nn import functional

    x, y, train = (torch.from_numpy(problem[name]) for name in ("x", "y", "train"))
    build = _dgl_layers_and_graph if form == "dgl" else layers_and_graph
    (first, second), structure = build(form, problem, model, x.shape[1], int(y.max()) + 1)
    x = x.to_sparse_csr() if form == "csr-sparse-x" else x.clone()
    activation, labels = models.activation(functional, model), y[train]
    parameters = [*first.parameters(), *second.parameters()]
    optimizer = torch.optim.Adam(parameters, **models.ADAM, fused=True)

    def through(layer: Any, rows: Any) -> Any:
        return layer(*structure, rows) if form == "dgl" else layer(rows, *structure)

    def forward() -> Any:
        hidden = functional.dropout(activation(through(first, x)), models.DROPOUT)
        return functional.cross_entropy(through(second, hidden)[train], labels)

    if form == "compile":
        torch.compiler.reset()
        forward = torch.compile(forward)

    def step() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, None


def layer_call(form: str, problem: Problem, model: str) -> Any:
    import torch

    x = torch.from_numpy(problem["x"])
    (layer, _), structure = layers_and_graph(form, problem, model, x.shape[1], 1)
    layer.eval().requires_grad_(False)
    return lambda: layer(x, *structure), None
