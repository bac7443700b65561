"""Timing one training step of the same model in gdsl and in PyTorch Geometric."""

from __future__ import annotations

import itertools
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.studio.jobs.training import step_arguments

_WARM_UP, _FEWEST_STEPS, _SECONDS = 2, 5, 0.5


def _median_ms(step: Callable[[], Any]) -> float:
    for _ in range(_WARM_UP):
        step()
    clock = [time.perf_counter()]
    while len(clock) <= _FEWEST_STEPS or clock[-1] - clock[0] < _SECONDS:
        step()
        clock.append(time.perf_counter())
    return statistics.median(np.diff(clock).tolist()) * 1e3


def _thread_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return sorted({1, *(max((cores or 1) // share, 1) for share in (1, 2, 4))})


def versus(script: Any, data: Any, layers: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    """`layers` has each one's class and `script.arguments`. Each library's fastest way counts."""
    model, optimizer = script.prepare(data)
    arguments, ours = step_arguments(model, optimizer, data), {}
    for threads in _thread_counts():  # before PyTorch starts its own
        os.environ["GDSL_NUM_THREADS"] = str(threads)  # this process ends with the job
        ours[threads] = _median_ms(lambda: script.step(*arguments))
    import torch

    sparse = (False,) if isinstance(data.x, np.ndarray) else (False, True)
    theirs = {}
    for csr, sparse_x, threads in itertools.product((False, True), sparse, ours):
        form = ("a CSR matrix" if csr else "an edge list") + ", sparse features" * sparse_x
        torch.set_num_threads(threads)
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs[form, threads] = _median_ms(pyg_step(data, layers, csr, sparse_x)[1])
        except (RuntimeError, ValueError, TypeError, AssertionError):
            if not theirs:  # the plain form must work, but not every layer has the others
                raise
    threads, best = min(ours, key=ours.__getitem__), min(theirs, key=theirs.__getitem__)
    times = {"gdsl": (ours[threads], threads), "PyG": (theirs[best], best[1])}
    return {"times": times, "form": best[0]}


def pyg_step(
    data: Any, layers: list[tuple[str, dict[str, Any]]], csr: bool, sparse_x: bool
) -> tuple[Any, Callable[[], float]]:
    """The modules, and a function that trains them for one step."""
    import torch
    import torch_geometric

    modules, width = torch.nn.ModuleList(), data.num_features
    for name, given in layers:
        options = dict(given)
        outputs = options.pop("outputs", None)
        outputs = data.num_classes if outputs == "classes" else outputs
        # SGConv's cache holds its input's propagation, which is right only if that never changes.
        if name == "GCNConv" or (name == "SGConv" and not modules):
            options["cached"] = True
        library = torch_geometric.nn if name.endswith("Conv") else torch.nn
        modules.append(getattr(library, name)(*([width, outputs] if outputs else []), **options))
        if outputs:
            width = outputs * (options.get("heads", 1) if options.get("concat", True) else 1)

    edges = torch.tensor(np.stack([data.graph.src, data.graph.dst]))
    edges = torch_geometric.utils.sort_edge_index(edges, sort_by_row=False)
    if csr:
        edges = torch_geometric.utils.to_torch_csr_tensor(edges.flip(0), size=data.graph.num_nodes)
    x = torch.tensor(data.x if isinstance(data.x, np.ndarray) else data.x.toarray())
    x = x.to_sparse_csr() if sparse_x else x
    rows, labels = torch.tensor(data.train).long(), torch.tensor(data.y[data.train]).long()
    optimizer = torch.optim.Adam(modules.parameters(), lr=0.01, weight_decay=5e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        hidden = x
        for (name, _), module in zip(layers, modules):
            hidden = module(hidden, edges) if name.endswith("Conv") else module(hidden)
        loss = torch.nn.functional.cross_entropy(hidden[rows], labels)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return modules, step
