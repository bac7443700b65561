"""The library's layers with their main options, and a small graph and inputs for each."""

from typing import Any, NamedTuple

import numpy as np

import gdsl
from gdsl import nn

SOURCES, TARGETS, EDGES = 12, 9, 40


class Case(NamedTuple):
    layer: str
    args: tuple
    options: dict[str, Any] = {}  # noqa: RUF012
    inputs: str = "x"  # in the order of the call, without the graph
    loops: bool = True  # whether the given graph has some


def mlp(lib, inputs=4):
    return lib.Sequential(lib.Linear(inputs, 6), lib.Tanh(), lib.Linear(6, 3))


def pair_mlp(lib):
    return mlp(lib, 8)


ALL_AGGREGATORS = ["mean", "min", "max", "std", "var", "sum"]
ALL_SCALERS = ["identity", "amplification", "attenuation", "linear", "inverse_linear"]
HISTOGRAM = np.array([2, 3, 5, 1])
NO_LOOPS = {"add_self_loops": False}

CASES = {
    "gcn": Case("GCNConv", (4, 3)),
    "gcn weighted": Case("GCNConv", (4, 3), {"improved": True, "cached": True}, "x weight"),
    "gcn no loops": Case("GCNConv", (4, 3), {**NO_LOOPS, "bias": False}),
    "gcn no loops weighted": Case("GCNConv", (4, 3), NO_LOOPS, "x weight"),
    "gcn plain": Case("GCNConv", (4, 3), {"normalize": False}, "x weight"),
    "sgc": Case("SGConv", (4, 3, 2)),
    "sgc weighted": Case("SGConv", (4, 3), {"bias": False}, "x weight"),
    "appnp": Case("APPNP", (3, 0.1)),
    "appnp plain": Case("APPNP", (2, 0.2), {"normalize": False}, "x weight"),
    "gcn2": Case("GCN2Conv", (4, 0.1, 0.5, 2), {}, "x x"),
    "gcn2 unshared": Case("GCN2Conv", (4, 0.3), {"shared_weights": False}, "x x weight"),
    "cheb": Case("ChebConv", (4, 3, 4)),
    "cheb rw": Case("ChebConv", (4, 6, 3, "rw"), {}, "x weight none lambda"),
    "cheb plain": Case("ChebConv", (4, 3, 2, None), {"bias": False}, "x weight"),
    "cheb batch": Case("ChebConv", (4, 3, 2), {}, "x none batch lambdas"),
    "sage": Case("SAGEConv", (4, 3)),
    "sage sum": Case("SAGEConv", (4, 3, "sum"), {"normalize": True, "project": True}),
    "sage max": Case("SAGEConv", ((4, 5), 3, "max"), {}, "pair"),
    "sage min": Case("SAGEConv", (4, 3, "min"), {"root_weight": False, "bias": False}),
    "sage several": Case("SAGEConv", (4, 3, ["mean", "max"]), {}, "sources"),
    "gin": Case("GINConv", (mlp, 0.3)),
    "gin bipartite": Case("GINConv", (mlp, 0.3, True), {"aggr": "mean"}, "equal_pair"),
    "gine": Case("GINEConv", (mlp,), {}, "x wide_attr"),
    "gine edge_dim": Case("GINEConv", (mlp, 0.1, True, 2), {}, "x attr"),
    "edge": Case("EdgeConv", (pair_mlp,)),
    "edge bipartite": Case("EdgeConv", (pair_mlp, "mean"), {}, "equal_pair"),
    "pna": Case("PNAConv", (4, 3, ALL_AGGREGATORS, ALL_SCALERS, HISTOGRAM)),
    "pna towers": Case(
        "PNAConv",
        (4, 6, ["sum"], ["attenuation", "linear"], HISTOGRAM, 2, 2, 2, 2, True, "leaky_relu"),
        {"act_kwargs": {"negative_slope": 0.3}, "train_norm": True},
        "x attr",
    ),
    "gat": Case("GATConv", (4, 3, 2)),
    "gat edges": Case("GATConv", (4, 3, 2, False, 0.1), {"edge_dim": 2}, "x attr", loops=False),
    "gat bipartite": Case("GATConv", ((4, 5), 3), {**NO_LOOPS, "residual": True}, "pair"),
    "gat sources": Case("GATConv", (4, 3, 2), {**NO_LOOPS, "bias": False}, "sources"),
    "gatv2": Case("GATv2Conv", (4, 3, 2)),
    "gatv2 edges": Case(
        "GATv2Conv",
        (4, 3, 2, False),
        {"edge_dim": 2, "fill_value": 0.5, "share_weights": True},
        "x attr",
        loops=False,
    ),
    "gatv2 bipartite": Case("GATv2Conv", ((4, 5), 3, 2), {**NO_LOOPS, "residual": True}, "pair"),
    "transformer": Case("TransformerConv", (4, 3, 2)),
    "transformer edges": Case("TransformerConv", (4, 3, 2, False, True, 0.0, 2), {}, "x attr"),
    "transformer bipartite": Case(
        "TransformerConv", ((4, 5), 3), {"root_weight": False, "bias": False}, "pair"
    ),
    "resgated": Case("ResGatedGraphConv", (4, 3)),
    "resgated edges": Case("ResGatedGraphConv", ((4, 5), 3), {"edge_dim": 2}, "pair attr"),
    "ggnn": Case("GatedGraphConv", (5, 2)),
    "ggnn weighted": Case("GatedGraphConv", (4, 1, "mean", False), {}, "x weight"),
    "rgcn": Case("RGCNConv", (4, 3, 3), {}, "x kind"),
    "rgcn bases": Case("RGCNConv", ((4, 5), 3, 3, 2), {"aggr": "add"}, "pair kind"),
    "rgcn blocks": Case("RGCNConv", (4, 6, 3, None, 2), {"root_weight": False}, "x kind"),
    "rgcn max": Case("RGCNConv", (4, 3, 3), {"aggr": "max"}, "x kind"),
    "rgcn featureless": Case("RGCNConv", (SOURCES, 3, 3), {}, "none kind"),
    "rgcn ids": Case("RGCNConv", (5, 3, 3, 2), {}, "ids kind"),
    "gmm": Case("GMMConv", (4, 3, 2, 3), {}, "x attr"),
    "gmm separate": Case("GMMConv", ((4, 5), 3, 2, 2, True, "add"), {}, "pair attr"),
}


def graph_for(case, rng):
    """Has a hub, a repeated edge, a source with no in-edges and an isolated vertex."""
    src, dst = rng.integers(0, SOURCES - 1, EDGES), rng.integers(0, TARGETS - 1, EDGES)
    dst[:10], src[0] = 0, SOURCES - 2
    src[src == dst] += 1
    src[-1], dst[-1] = src[-2], dst[-2]
    if case.loops:
        src[10:12] = dst[10:12] = [2, 5]
    bipartite = case.inputs.split()[0] in ("pair", "equal_pair", "sources")
    return gdsl.Graph(src, dst, (SOURCES, TARGETS) if bipartite else SOURCES)


def inputs_for(case, rng):
    def normal(*shape):
        return rng.normal(size=shape)

    makers = {
        "x": lambda: normal(SOURCES, 4),
        "pair": lambda: (normal(SOURCES, 4), normal(TARGETS, 5)),
        "equal_pair": lambda: (normal(SOURCES, 4), normal(TARGETS, 4)),
        "sources": lambda: (normal(SOURCES, 4), None),
        "weight": lambda: rng.uniform(0.5, 2, EDGES),
        "attr": lambda: normal(EDGES, 2),
        "wide_attr": lambda: normal(EDGES, 4),
        "kind": lambda: rng.integers(0, 3, EDGES),
        "ids": lambda: rng.integers(0, 5, SOURCES),
        "none": lambda: None,
        "lambda": lambda: 1.75,
        "batch": lambda: np.arange(SOURCES) // (SOURCES - 1),
        "lambdas": lambda: np.array([1.5, 2.5]),
    }
    return [makers[name]() for name in case.inputs.split()]


def build(case, library=nn, parts=nn, array=np.asarray):
    args = [arg(parts) if callable(arg) else arg for arg in case.args]
    args = [array(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    return getattr(library, case.layer)(*args, **case.options)
