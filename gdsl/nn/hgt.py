"""The Heterogeneous Graph Transformer: attention over all the relations into a vertex at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gdsl.errors import DataError, DataTypeError
from gdsl.frontend.api.functions import jit
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.api.primitives import dense_floats, floats
from gdsl.frontend.language import reductions
from gdsl.graph.graph import Graph
from gdsl.io.dataset import Relation
from gdsl.nn import functional
from gdsl.nn.arguments import checked_size
from gdsl.nn.basic import Linear, require_width, uniform
from gdsl.nn.module import Module, Parameter


class HGTConv(Module):
    """Hu et al. 2020. `metadata` is (vertex types, relations). Call it as `layer(graphs, x)`.

    The result has rows for each type in `x` that some relation of `metadata` leads to.
    """

    def __init__(
        self,
        in_channels: int | Mapping[str, int],
        out_channels: int,
        metadata: tuple[Sequence[str], Sequence[Relation]],
        heads: int = 1,
    ) -> None:
        self.out_channels = checked_size("out_channels", out_channels)
        self.heads = checked_size("heads", heads)
        if out_channels % heads:
            raise DataError(f"`out_channels` is {out_channels}, not a multiple of {heads} heads.")
        self.node_types, self.edge_types = _checked_metadata(metadata)
        if not isinstance(in_channels, Mapping):
            in_channels = dict.fromkeys(self.node_types, in_channels)
        if missing := [name for name in self.node_types if name not in in_channels]:
            raise DataError(f"`in_channels` has no width for {missing}.")
        self.in_channels = {t: checked_size("in_channels", in_channels[t]) for t in self.node_types}
        self.kqv_lin = {t: Linear(width, 3 * out_channels) for t, width in self.in_channels.items()}
        self.out_lin = {t: Linear(out_channels, out_channels) for t in self.node_types}
        width = out_channels // heads
        shape = heads * len(self.edge_types), width, width
        self.k_rel, self.v_rel = uniform(width**-0.5, *shape), uniform(width**-0.5, *shape)
        self.skip = {t: Parameter(np.ones(1, np.float32)) for t in self.node_types}
        self.p_rel = {
            "__".join(r): Parameter(np.ones((1, heads), np.float32)) for r in self.edge_types
        }

    @jit
    def forward(self, graphs: Mapping[Relation, Graph], x: Mapping[str, Any]) -> dict[str, Any]:
        self._check(graphs, x)
        results = {}
        for name in x:
            if not any(relation[2] == name for relation in self.edge_types):
                continue
            into = {relation: graph for relation, graph in graphs.items() if relation[2] == name}
            query = self._projected(name, x[name], 1)
            if into:
                sent = {relation: self._sent(relation, x[relation[0]]) for relation in into}
                total = self._attend(into, query, sent)
            else:
                total = np.zeros_like(query)
            out = self.out_lin[name](functional.gelu(total))
            if self.in_channels[name] == self.out_channels:
                gate = functional.sigmoid(self.skip[name])
                out = gate * out + (1 - gate) * dense_floats(x[name])
            results[name] = out
        return results

    def _check(self, graphs: Any, x: Any) -> None:
        if not isinstance(graphs, dict) or not isinstance(x, dict):
            raise DataTypeError("`HGTConv` takes two dicts: graphs by relation, and `x` by type.")
        for name in x:
            if isinstance(name, tuple):
                raise DataTypeError("The graphs come first, by relation: `layer(graphs, x)`.")
            if name not in self.node_types:
                raise DataError(f"`x` has the type {name!r}, which is not in `metadata`.")
            require_width(self, f"x[{name!r}]", floats(x[name]), self.in_channels[name])
        for relation in graphs:
            if relation not in self.edge_types:
                raise DataError(f"The relation {relation!r} is not in `metadata`.")
            for name in (relation[0], relation[2]):
                if name not in x:
                    raise DataError(f"`x` has no rows for {name!r}, which {relation!r} needs.")

    def _projected(self, name: str, x: Any, part: int, then: Any = None) -> Any:
        """Keys, queries or values. A further matrix joins the weights, so rows meet one product."""
        linear = self.kqv_lin[name]
        columns = slice(part * self.out_channels, (part + 1) * self.out_channels)
        weight, bias = linear.weight[:, columns], linear.bias[columns]  # type: ignore[index]
        if then is not None:
            weight, bias = weight @ then, bias @ then
        return floats(x) @ weight + bias

    def _sent(self, relation: Relation, x: Any) -> tuple[Any, Any]:
        """The keys and the values of a relation's sources."""
        own = slice(self.edge_types.index(relation), None, len(self.edge_types))
        prior = self.p_rel["__".join(relation)][0] * (self.out_channels // self.heads) ** -0.5
        keys = self._block_diagonal(self.k_rel[own] * prior[:, None, None])
        values = self._block_diagonal(self.v_rel[own])
        return self._projected(relation[0], x, 0, keys), self._projected(relation[0], x, 2, values)

    def _block_diagonal(self, blocks: Any) -> Any:
        same_head = np.eye(self.heads, dtype=bool)[:, None, :, None]
        return np.where(same_head, blocks[:, :, None, :], 0).reshape(self.out_channels, -1)

    @vertex
    def _attend(self, v: Any, query: Any, sent: dict[Relation, tuple[Any, Any]]) -> Any:
        own = query[v].reshape(self.heads, -1)
        edges = [(e, *rows) for relation, rows in sent.items() for e in v.in_edges_of(relation)]
        alpha = reductions.softmax(
            (own * keys[e.src].reshape(self.heads, -1)).sum(-1) for e, keys, _ in edges
        )
        out: Any = sum(
            a[:, None] * values[e.src].reshape(self.heads, -1)
            for a, (e, _, values) in zip(alpha, edges)
        )
        return out.reshape(-1)


def _checked_metadata(metadata: Any) -> tuple[tuple[str, ...], tuple[Relation, ...]]:
    if not isinstance(metadata, tuple | list) or len(metadata) != 2:
        raise DataTypeError("`metadata` must be (vertex types, relations), as (x, graphs) gives.")
    types, relations = tuple(metadata[0]), tuple(map(tuple, metadata[1]))
    for relation in relations:
        if len(relation) != 3 or not {relation[0], relation[2]} <= set(types):
            raise DataError(f"{relation!r} is not (source type, name, target type) for {types}.")
    if not relations or len(set(relations)) < len(relations):
        raise DataError("`metadata` must list at least one relation, and each only once.")
    return types, relations
