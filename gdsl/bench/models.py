"""The models that are timed. `gdsl.nn` takes PyG's names and arguments, so both share them."""

from __future__ import annotations

from typing import Any

SUMMING = ("gcn", "sage-sum", "sage-mean", "gin")
ATTENDING = ("gat", "gatv2", "gated")
HIDDEN, HEADS, DROPOUT, ATTENTION_DROPOUT = 64, 8, 0.5, 0.6
ADAM: dict[str, Any] = {"lr": 0.01, "weight_decay": 5e-4}


def layers(graph: Any, dense: Any, model: str, inputs: int, classes: int, **extra: Any) -> Any:
    """Two layers from the module `graph`, with any dense parts from the module `dense`."""

    def layer(inputs: int, outputs: int, heads: int) -> Any:
        if model == "gcn":
            return graph.GCNConv(inputs, outputs, **extra)
        if model.startswith("sage"):
            return graph.SAGEConv(inputs, outputs, aggr=model.removeprefix("sage-"))
        if model == "gin":
            parts = dense.Linear(inputs, HIDDEN), dense.ReLU(), dense.Linear(HIDDEN, outputs)
            return graph.GINConv(dense.Sequential(*parts))
        if model == "gated":
            return graph.ResGatedGraphConv(inputs, outputs)
        kind = {"gat": graph.GATConv, "gatv2": graph.GATv2Conv}[model]
        return kind(inputs, outputs // heads, heads, dropout=ATTENTION_DROPOUT, **extra)

    return layer(inputs, HIDDEN, HEADS), layer(HIDDEN, classes, 1)


def activation(functions: Any, model: str) -> Any:
    return functions.elu if model.startswith("gat") and model != "gated" else functions.relu
