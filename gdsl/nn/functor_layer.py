"""A layer written as functors of one edge, which accumulate by `atomic_add`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataTypeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.language.definitions import remember_file
from gdsl.frontier.sums import accumulate
from gdsl.graph.graph import Graph
from gdsl.nn.arguments import checked_size
from gdsl.nn.module import Module


class FunctorLayer(Module):
    """`forward(e, x, out)` adds into `out`, and `backward(e, grad, dx)` into the gradient of `x`.

    Without `backward`, the gradient is derived. Further arguments of the layer follow in both
    functors, and their gradients are always derived. A row of `out` has `shape`, or that of `x`.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        shape: int | Sequence[int] | None = None,
    ) -> None:
        if not callable(forward) or not (backward is None or callable(backward)):
            raise DataTypeError("A `FunctorLayer` is made of one function of an edge, or two.")
        self.forward_functor, self.backward_functor = forward, backward
        lengths = None if shape is None else np.atleast_1d(shape).tolist()
        self.shape = None if lengths is None else tuple(checked_size("shape", n) for n in lengths)
        for functor in (forward, backward):
            remember_file(functor)

    @jit
    def forward(self, graph: Graph, x: Any, *more: Any) -> Any:
        return accumulate(graph, self.forward_functor, self.backward_functor, self.shape, x, *more)
