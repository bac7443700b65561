"""The named node classifiers, with the settings under which they were published."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gdsl import nn
from gdsl.errors import DataError
from gdsl.frontend import state
from gdsl.io.dataset import Dataset
from gdsl.training.classifiers import APPNP, GAT, GCNII, SGC, Embedded, LayerMaker, TwoLayers
from gdsl.training.loop import Criterion, Result, fit

Builder = Callable[[Dataset], nn.Module]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model and how to train it with Adam. The defaults are GCN's."""

    build: Builder
    epochs: int = 200
    lr: float = 0.01
    weight_decays: tuple[float, ...] = (5e-4,)  # of several, the best on validation is kept
    patience: int | None = None
    select: Criterion = "accuracy"
    groups: Callable[[Any], list[Any]] = nn.Module.parameters  # what the optimiser is given


class Trained(NamedTuple):
    model: nn.Module
    optimizer: nn.Adam
    weight_decay: float
    result: Result


def sized(model: Callable[..., nn.Module], **options: Any) -> Builder:
    """For a class that is called as `model(features, classes)`."""
    return lambda data: model(data.num_features, data.num_classes, **options)


def _stack(kind: Callable[..., nn.Module], layer: LayerMaker, **options: Any) -> Recipe:
    return Recipe(lambda data: kind(layer, data.num_features, data.num_classes, **options))


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


def _pna(data: Dataset) -> nn.Module:
    histogram = np.bincount(np.bincount(data.graph.dst, minlength=data.graph.num_dst))
    aggregators = ["mean", "min", "max", "std"]
    scalers = ["identity", "amplification", "attenuation"]
    return Embedded(
        lambda inputs, outputs: nn.PNAConv(inputs, outputs, aggregators, scalers, histogram),
        data.num_features,
        data.num_classes,
    )


def _gcnii_groups(model: GCNII) -> list[Any]:
    return [
        {"params": [*model.embed.parameters(), *model.classify.parameters()]},
        {"params": [p for layer in model.layers for p in layer.parameters()], "weight_decay": 0.01},
    ]


RECIPES = {
    "gcn": _stack(TwoLayers, lambda i, o: nn.GCNConv(i, o), hidden=16),
    "sgc": Recipe(sized(SGC), 100, lr=0.2, weight_decays=(1e-6, 3e-6, 1e-5, 3e-5, 1e-4)),
    "sage": _stack(TwoLayers, lambda i, o: nn.SAGEConv(i, o)),
    "gat": Recipe(sized(GAT), 1000, lr=0.005, patience=100),
    "appnp": Recipe(sized(APPNP), 1000, patience=100),
    "gcnii": Recipe(sized(GCNII), 1500, patience=100, select="loss", groups=_gcnii_groups),
    "gatv2": _stack(TwoLayers, lambda i, o: nn.GATv2Conv(i, o)),
    "transformer": _stack(TwoLayers, lambda i, o: nn.TransformerConv(i, o)),
    "gated-gcn": _stack(TwoLayers, lambda i, o: nn.ResGatedGraphConv(i, o)),
    "cheb": _stack(TwoLayers, lambda i, o: nn.ChebConv(i, o, K=2)),
    "gin": _stack(Embedded, lambda i, o: nn.GINConv(_mlp(i, o))),
    "ggnn": _stack(Embedded, lambda i, o: nn.GatedGraphConv(o, num_layers=1)),
    "edgeconv": _stack(Embedded, lambda i, o: nn.EdgeConv(_mlp(2 * i, o))),
    "pna": Recipe(_pna),
}

# Where a paper changes its settings for one data set.
_EXCEPTIONS = {
    ("gat", "pubmed"): dataclasses.replace(
        RECIPES["gat"], build=sized(GAT, output_heads=8), lr=0.01, weight_decays=(1e-3,)
    ),
}


def recipe_for(model: str, dataset: str = "") -> Recipe:
    if model not in RECIPES:
        raise DataError(
            f"There is no model {model!r}. Use one of {', '.join(RECIPES)}, or FILE.py:CLASS."
        )
    return _EXCEPTIONS.get((model, dataset), RECIPES[model])


def train(recipe: Recipe, data: Dataset, seed: int = 0, progress: bool = True) -> Trained:
    """Train from `seed` with each of the recipe's decays, and keep the best on validation."""
    runs = [_trained(recipe, data, seed, decay, progress) for decay in recipe.weight_decays]
    best = max(runs, key=lambda run: (run.result.val_accuracy or 0, -(run.result.val_loss or 0)))
    compile_s = sum(run.result.compile_s for run in runs)
    return best._replace(result=dataclasses.replace(best.result, compile_s=compile_s))


def _trained(recipe: Recipe, data: Dataset, seed: int, decay: float, progress: bool) -> Trained:
    state.seed(seed)
    model = recipe.build(data)
    optimizer = nn.Adam(recipe.groups(model), lr=recipe.lr, weight_decay=decay)
    result = fit(
        model,
        data,
        recipe.epochs,
        optimizer=optimizer,
        patience=recipe.patience,
        select=recipe.select,
        progress=progress,
    )
    return Trained(model, optimizer, decay, result)
