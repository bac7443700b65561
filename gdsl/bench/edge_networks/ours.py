"""The timed workloads in gdsl. `prepared` gives the arguments for `gdsl.profile`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import gdsl
from gdsl import nn
from gdsl.bench.edge_networks import gdsl_models, inputs
from gdsl.bench.edge_networks.gdsl_models import square


def model_of(name: str, **sizes: int) -> Any:
    gdsl.seed(0)
    return gdsl_models.BY_NAME[name](**sizes)


def arguments(name: str, batch: inputs.Arrays) -> tuple[Any, ...]:
    """The PyTorch model's arguments as gdsl's takes them, with the graph first."""
    rest = list(batch)
    edges = rest.pop(2 if name in ("equivariant", "potential") else 1)
    graph = gdsl.Graph(edges[0], edges[1], len(rest[0]))
    if name in ("potential", "gated_edges"):
        owner = rest.pop()
        return graph, *rest, gdsl.Graph(np.arange(len(owner)), owner, (len(owner), owner[-1] + 1))
    return graph, *rest[:2]


def step_of(work: str, model: Any) -> Any:
    """Its first result is the one that is compared with PyTorch's."""

    def train(*args: Any) -> Any:
        optimizer.minimize(loss := square(model(*args)))
        return (loss,)

    def infer(*args: Any) -> Any:
        return square(out := model(*args)), out

    def both_ways(graph: Any, *arrays: Any) -> Any:
        wanted = (0, *(i for i, x in enumerate(arrays, 1) if x.dtype.kind == "f"))
        loss = gdsl.value_and_grad(lambda layer, *rest: square(layer(graph, *rest)), wanted)
        return loss(model, *arrays)

    optimizer = nn.Adam(model.train(work != "inference").parameters())
    return gdsl.jit({"step": train, "inference": infer, "layer": both_ways}[work])


def prepared(case: str, scale: float = 1.0) -> tuple[Any, tuple[Any, ...]]:
    """The compiled function of a case such as "step mesh" or "layer edge_conv 100", and a batch."""
    work, name, sizes = inputs.parsed(case)
    batch = inputs.batches(name, scale, **sizes)[0]
    return step_of(work, model_of(name, **sizes)), arguments(name, batch)


def repeated(work: str, name: str, model: Any) -> Callable[[list[Any]], Callable[[], float]]:
    """Given batches, a call that takes the next. A new batch's graph is made inside the call."""
    step = step_of(work, model)

    def over(batches: list[inputs.Arrays]) -> Callable[[], float]:
        given = (arguments(name, batch) for batch in itertools.cycle(batches))
        source = itertools.repeat(next(given)) if len(batches) == 1 else given
        return lambda: float(step(*next(source))[0])

    return over
