"""A replacement `forward` for each PyG layer that has a version written in gdsl.

Each behaves exactly as PyG's own code does, and fills the same caches. It raises `LeftToPyG` for a
call that it does not cover.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch_geometric import EdgeIndex, nn, utils
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from gdsl.graph.graph import Graph
from gdsl.torch import fused, structure
from gdsl.torch.eligibility import (
    LeftToPyG,
    linear,
    plain_network,
    reduction_of,
    require,
    require_plain_mode,
)
from gdsl.torch.forms import Later

DENSE = (torch.Tensor, torch.nn.Parameter)


class _Input:
    """The features and the edges of one call."""

    def __init__(self, layer: Any, x: Any, edges: Any, size: Any = None) -> None:
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        x_src, x_dst = x if is_pair else (x, x)
        for end in (x_src,) if x_dst is None or x_dst is x_src else (x_src, x_dst):
            is_matrix = type(end) in DENSE and end.layout is torch.strided and end.ndim == 2
            require(is_matrix, "the features are not a plain dense matrix")
        require_plain_mode(x_src)
        self.x = x_src if x_dst is x_src else (x_src, x_dst)
        self.has_targets, self.flip = x_dst is not None, layer.flow != "source_to_target"
        if type(edges) is EdgeIndex:
            size, edges = edges.sparse_size(), edges.as_tensor()
        if type(edges) not in DENSE:
            raise LeftToPyG(f"the edges are a {type(edges).__name__}")
        require(edges.device == x_src.device, "the edges are on another device")
        self.is_matrix = edges.layout is not torch.strided
        self.how = reduction_of(layer, self.is_matrix)
        if self.is_matrix:
            require(not self.flip, "a sparse matrix has no `flow`")
            require(edges.layout is not torch.sparse_csc, "the matrix is CSC")
            edges = structure.checked_matrix(edges, "adj_t", linear=self.how == "sum")
            size = edges.shape[::-1]
        else:
            is_ids = edges.dtype is torch.int64 or edges.dtype is torch.int32
            require(is_ids and edges.ndim == 2 and edges.shape[0] == 2, "`edge_index` is not ids")
        given = size or (None, None)
        self.edges, self.sources = edges, x_src.shape[0]
        targets = given[1] if x_dst is None else x_dst.shape[0]
        self.targets: int = self.sources if targets is None else targets
        fits = given[0] in (None, self.sources) and given[1] in (None, self.targets)
        require(fits, "the features do not fit the size of the graph")
        if self.flip:  # PyG's generated and plain `propagate` disagree on which end is which
            is_square = self.sources == self.targets
            require(is_square and x_dst is x_src, "it has bipartite input and a reversed `flow`")
        self._layer = layer

    def graph(self, loops: int | None = None) -> Any:
        if self.is_matrix:
            return structure.of_matrix(self.edges, None if loops is None else "replace")
        args = self.edges, self.sources, self.targets, self.flip, loops
        if torch.compiler.is_dynamo_compiling():
            return Later(structure.of_edge_index, *args)
        return structure.of_edge_index(*args)

    def weights(self, edge_weight: Any) -> Any:
        if self.is_matrix:
            require(self._layer.fuse, "it has a sparse matrix and an `Aggregation`")
            return structure.values_of(self.edges)
        if edge_weight is not None:
            fits = type(edge_weight) in DENSE and edge_weight.shape[1:] in ((), (1,))
            require(
                fits and edge_weight.numel() == self.edges.shape[1], "`edge_weight` does not fit"
            )
        return edge_weight

    def plainly(self, edge_weight: Any = None) -> tuple[Graph, Any, Any, str]:
        return self.graph(), self.x, self.weights(edge_weight), self.how


def _normalised(
    layer: Any, x: Any, edges: Any, edge_weight: Any, improved: bool = False, weights: bool = False
) -> tuple[Graph, Any, Any, str]:
    """After `gcn_norm`. Unless its `weights` are needed or kept, the kernels normalise."""
    require(isinstance(x, torch.Tensor), "it has bipartite input")
    given = _Input(layer, x, edges)
    if not getattr(layer, "normalize", True):
        return given.plainly(edge_weight)
    count, loops, fill = given.sources, layer.add_self_loops, 2.0 if improved else 1.0
    cache = getattr(layer, "_cached_edge_index", None)
    is_kept = layer.cached and hasattr(layer, "_cached_edge_index")
    if cache is None and (is_kept or weights or given.how != "sum"):
        cache = gcn_norm(edges, edge_weight, count, improved, loops, layer.flow, x.dtype)
        if is_kept:
            layer._cached_edge_index = cache
    if cache is not None:
        return _Input(layer, x, cache[0]).plainly(cache[1])
    w = given.weights(edge_weight)
    require(w is None or w.ndim == 1, "`edge_weight` does not fit")
    if not loops:
        return given.graph(), x, w, "normalised"
    graph = structure.of_matrix(given.edges, "add") if given.is_matrix else given.graph(count)
    if w is None:
        return graph, x, None, "smooth"
    if isinstance(graph, Graph) and graph.num_edges == len(w) + count:
        return graph, x, torch.cat([w, w.new_full((count,), fill)]), "normalised"
    return graph, x, utils.add_remaining_self_loops(given.edges, w, fill, count)[1], "normalised"


def _gcn(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    lin = linear(layer, "lin")
    propagation = _normalised(layer, x, edge_index, edge_weight, layer.improved)
    return fused.gcn(*propagation, lin, layer.bias)


def _sgc(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    if layer._cached_x is not None:
        return layer.lin(layer._cached_x.detach())
    propagation = _normalised(layer, x, edge_index, edge_weight)
    if not layer.cached or not layer.K:
        return fused.powers(*propagation, layer.K, linear(layer, "lin"))
    layer._cached_x = fused.powers(*propagation, layer.K, None)
    return layer.lin(layer._cached_x)


def _appnp(layer: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Any:
    drops = layer.dropout > 0 and layer.training
    graph, x, w, how = _normalised(layer, x, edge_index, edge_weight, weights=drops)
    if drops:
        require(w is not None, "there are no weights to drop")
        # Each step drops from what the last one left.
        w = tuple(w := functional.dropout(w, layer.dropout) for _ in range(layer.K))
    return fused.appnp(graph, x, w, how, layer.K, layer.alpha)


def _sage(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    graph, x, w, how = _Input(layer, x, edge_index, size).plainly()
    maps = linear(layer, "lin_l"), linear(layer, "lin_r") if layer.root_weight else None
    if layer.project and hasattr(layer, "lin"):
        x_src, x_dst = x if isinstance(x, tuple) else (x, x)
        x = layer.lin(x_src).relu(), x_dst
    out = fused.neighbours_and_root(graph, x, w, how, *maps)
    return functional.normalize(out, p=2.0, dim=-1) if layer.normalize else out


def _graph_conv(
    layer: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None
) -> Any:
    maps = linear(layer, "lin_rel"), linear(layer, "lin_root")
    return fused.neighbours_and_root(
        *_Input(layer, x, edge_index, size).plainly(edge_weight), *maps
    )


def _gin(layer: Any, x: Any, edge_index: Any, size: Any = None) -> Any:
    network = plain_network(layer.nn)
    out = fused.gin(*_Input(layer, x, edge_index, size).plainly(), layer.eps, network)
    return out if network else functools.partial(layer.nn, out)


def _attention_input(
    layer: Any, x: Any, edges: Any, attr: Any, size: Any, returns_weights: bool
) -> tuple[Graph, Any, Any]:
    require(not returns_weights, "it returns its attention weights")
    given = _Input(layer, x, edges, size)
    require(given.how == "sum", "its attention is not summed")
    require(given.has_targets or isinstance(layer, nn.GATConv), "the targets have no features")
    loops = None
    if getattr(layer, "add_self_loops", False):
        known = given.has_targets or size is not None or given.is_matrix
        require(known or given.sources == given.targets, "the graph has an unusual size")
        require(size is None or None not in size, "`size` is incomplete")
        loops = min(given.sources, given.targets)
    if attr is not None:
        require(layer.lin_edge is not None, "it has `edge_attr` but no `edge_dim`")
        require(not given.is_matrix or loops is None, "it has `edge_attr` and a sparse matrix")
        require(type(attr) in DENSE and attr.ndim in (1, 2), "`edge_attr` is not a plain matrix")
    graph = given.graph(loops)
    if attr is not None and loops is not None:
        rest = utils.remove_self_loops(given.edges, attr)
        attr = utils.add_self_loops(*rest, fill_value=layer.fill_value, num_nodes=loops)[1]
    return graph, given.x, attr[:, None] if attr is not None and attr.ndim == 1 else attr


def _dropout(layer: Any) -> float | None:
    return float(layer.dropout) if layer.training and layer.dropout else None


def _gat(
    layer: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    shared = linear(layer, "lin")
    ends = (shared, None) if shared else (linear(layer, "lin_src"), linear(layer, "lin_dst"))
    maps = *ends, linear(layer, "lin_edge"), linear(layer, "res")
    require(not maps[2] or maps[2][1] is None, "its `lin_edge` has a bias")
    attr = edge_attr if maps[2] else None  # which PyG ignores too
    given = _attention_input(layer, x, edge_index, attr, size, bool(return_attention_weights))
    vectors = layer.att_src, layer.att_dst, layer.att_edge
    options = layer.negative_slope, _dropout(layer), layer.concat
    return fused.gat(*given, maps, vectors, layer.bias, options)


def _gatv2(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Any:
    is_shared = layer.lin_r is layer.lin_l
    require(is_shared or not layer.share_weights, "its shared weights have been replaced")
    ends = linear(layer, "lin_l"), None if is_shared else linear(layer, "lin_r")
    maps = *ends, linear(layer, "lin_edge"), linear(layer, "res")
    given = _attention_input(layer, x, edge_index, edge_attr, None, bool(return_attention_weights))
    options = layer.negative_slope, _dropout(layer), layer.concat
    return fused.gatv2(*given, maps, layer.att, layer.bias, options)


def _transformer(
    layer: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Any:
    names = ["lin_query", "lin_key", "lin_value", "lin_edge", "lin_skip", "lin_beta"]
    maps = [linear(layer, name) for name in names]
    require(edge_attr is not None or not maps[3], "it has `edge_dim` but no `edge_attr`")
    maps[4] = maps[4] if layer.root_weight else None
    returns_weights = isinstance(return_attention_weights, bool)
    given = _attention_input(layer, x, edge_index, edge_attr, None, returns_weights)
    return fused.transformer(*given, tuple(maps), (layer.heads, _dropout(layer), layer.concat))


# One may give a function that finishes the call, if that runs code which must not run twice.
FORWARDS: dict[type, Callable[..., Any]] = {
    nn.GCNConv: _gcn,
    nn.SGConv: _sgc,
    nn.SAGEConv: _sage,
    nn.GINConv: _gin,
    nn.GraphConv: _graph_conv,
    nn.APPNP: _appnp,
    nn.GATConv: _gat,
    nn.GATv2Conv: _gatv2,
    nn.TransformerConv: _transformer,
}
