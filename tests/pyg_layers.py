"""Every `MessagePassing` class of PyG's that can be built without its compiled extensions.

`LAYERS[name](width)` gives the layer and the names of its arguments, which `arguments` makes.
"""

import torch
from torch.nn import Linear, ReLU, Sequential
from torch_geometric import nn

TYPES = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]


def mlp(inputs, outputs):
    return Sequential(Linear(inputs, outputs), ReLU(), Linear(outputs, outputs))


def plain(kind, *more, given="x edges", **options):
    return lambda w: (kind(w, w, *more, **options), given)


LAYERS = {
    "AGNNConv": lambda w: (nn.AGNNConv(), "x edges"),
    "APPNP": lambda w: (nn.APPNP(2, 0.1), "x edges"),
    "ARMAConv": plain(nn.ARMAConv, 2, 2),
    "CGConv": lambda w: (nn.CGConv(w, 3, batch_norm=True), "x edges attr"),
    "ChebConv": plain(nn.ChebConv, 3),
    "ClusterGCNConv": plain(nn.ClusterGCNConv, 0.5),
    "DNAConv": lambda w: (nn.DNAConv(w, heads=2, groups=2), "history edges"),
    "EGConv": plain(nn.EGConv, ["symnorm", "mean", "max", "std"], num_heads=2, num_bases=2),
    "EdgeConv": lambda w: (nn.EdgeConv(mlp(2 * w, w)), "x edges"),
    "FAConv": lambda w: (nn.FAConv(w), "x x2 edges"),
    "FastRGCNConv": plain(nn.FastRGCNConv, 3, given="x edges kind"),
    "FeaStConv": plain(nn.FeaStConv, 2),
    "FiLMConv": plain(nn.FiLMConv, 3, given="x edges kind"),
    "GATConv": plain(nn.GATConv, 2),
    "GATv2Conv": plain(nn.GATv2Conv, 2),
    "GCN2Conv": lambda w: (nn.GCN2Conv(w, 0.1, 0.5, 1), "x x2 edges"),
    "GCNConv": plain(nn.GCNConv),
    "GENConv": plain(nn.GENConv, learn_t=True, msg_norm=True),
    "GINConv": lambda w: (nn.GINConv(mlp(w, w)), "x edges"),
    "GINEConv": lambda w: (nn.GINEConv(mlp(w, w), edge_dim=3), "x edges attr"),
    "GMMConv": plain(nn.GMMConv, 3, 2, given="x edges attr"),
    "GatedGraphConv": lambda w: (nn.GatedGraphConv(w, 2), "x edges"),
    "GeneralConv": plain(nn.GeneralConv, 3, attention=True, heads=2, given="x edges attr"),
    "GraphConv": plain(nn.GraphConv),
    "HANConv": plain(nn.HANConv, TYPES, 2, given="xs typed"),
    "HEATConv": plain(nn.HEATConv, 2, 3, 4, 3, 4, given="x edges role kind attr"),
    "HGTConv": plain(nn.HGTConv, TYPES, 2, given="xs typed"),
    "HypergraphConv": plain(nn.HypergraphConv),
    "LEConv": plain(nn.LEConv),
    "LGConv": lambda w: (nn.LGConv(), "x edges"),
    "MFConv": plain(nn.MFConv, 3),
    "MixHopConv": plain(nn.MixHopConv),
    "NNConv": lambda w: (nn.NNConv(w, 4, Linear(3, 4 * w)), "x edges attr"),
    "PDNConv": plain(nn.PDNConv, 3, 4, given="x edges attr"),
    "PNAConv": plain(
        nn.PNAConv,
        ["mean", "min", "max", "std"],
        ["identity", "amplification"],
        torch.tensor([1, 4, 3, 2]),
        towers=2,
    ),
    "PPFConv": lambda w: (nn.PPFConv(mlp(w + 4, w)), "x pos normal edges"),
    "PointGNNConv": lambda w: (nn.PointGNNConv(mlp(w, 3), mlp(w + 3, w), mlp(w, w)), "x pos edges"),
    "PointNetConv": lambda w: (nn.PointNetConv(mlp(w + 3, w)), "x pos edges"),
    "PointTransformerConv": plain(nn.PointTransformerConv, given="x pos edges"),
    "RGATConv": plain(nn.RGATConv, 3, given="x edges kind"),
    "RGCNConv": plain(nn.RGCNConv, 3, given="x edges kind"),
    "ResGatedGraphConv": plain(nn.ResGatedGraphConv),
    "SAGEConv": plain(nn.SAGEConv, ["mean", "max"]),
    "SGConv": plain(nn.SGConv, 2),
    "SSGConv": plain(nn.SSGConv, 0.1, 2),
    "SignedConv": plain(nn.SignedConv, True, given="x edges reversed"),
    "SimpleConv": lambda w: (nn.SimpleConv("mean", "cat"), "x edges"),
    "SuperGATConv": lambda w: (nn.SuperGATConv(w, w, 2).eval(), "x edges"),
    "TAGConv": plain(nn.TAGConv, 2),
    "TransformerConv": plain(nn.TransformerConv, 2),
    "WLConvContinuous": lambda w: (nn.WLConvContinuous(), "x edges"),
    "LabelPropagation": lambda w: (nn.LabelPropagation(2, 0.5), "x edges"),
}


def arguments(names, vertices, edges, width, dtype=torch.float64):
    """The last vertex is isolated, and some edges are duplicates or self-loops."""
    ids = torch.randint(vertices - 1, (2, edges))
    ids[:, : edges // 10], ids[0, -1:] = ids[:, edges // 10 : 2 * (edges // 10)], ids[1, -1:]

    def leaf(*shape):
        return torch.randn(shape, dtype=dtype).requires_grad_()

    make = {
        "x": lambda: leaf(vertices, width),
        "x2": lambda: leaf(vertices, width),
        "xs": lambda: {kind: leaf(vertices, width) for kind in TYPES[0]},
        "history": lambda: leaf(vertices, 2, width),
        "pos": lambda: leaf(vertices, 3),
        "normal": lambda: leaf(vertices, 3).detach(),
        "attr": lambda: leaf(edges, 3),
        "edges": lambda: ids,
        "reversed": lambda: ids.flip(0),
        "typed": lambda: dict(zip(TYPES[1], (ids, ids.flip(0)))),
        "kind": lambda: torch.randint(3, (edges,)),
        "role": lambda: torch.randint(2, (vertices,)),
    }
    return [make[name]() for name in names.split()]
