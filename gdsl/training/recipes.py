"""The named models, with the settings under which they were published."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl import nn
from gdsl.errors import DataError
from gdsl.frontend.program.randomness import seed as set_seed
from gdsl.graph.graph import Graph
from gdsl.io.dataset import Dataset
from gdsl.nn.optim import Optimizer
from gdsl.training import links
from gdsl.training.checks import checked_dataset, required
from gdsl.training.classifiers import (
    APPNP,
    GAT,
    GCNII,
    GIN,
    SGC,
    Embedded,
    LayerMaker,
    Pooled,
    TwoLayers,
)
from gdsl.training.fitting import TASKS, on_best_device
from gdsl.training.loop import Result, Schedule, Trainer, rank
from gdsl.training.task import Options

EMBEDDING_WIDTH = 64  # of a vertex, where it is pooled or paired


class Sizes(NamedTuple):
    """What a model is built from."""

    graph: Graph
    num_features: int
    num_classes: int


Builder = Callable[[Sizes], nn.Module]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model and how to train it with Adam. The defaults are GCN's."""

    build: Builder
    epochs: int = 200
    lr: float = 0.01
    weight_decays: tuple[float, ...] = (5e-4,)  # of several, the best on validation is kept
    patience: int | None = None
    select: str | None = None
    groups: Callable[[Any], list[Any]] = nn.Module.parameters  # what the optimiser is given
    task: str = "node"
    halve_lr_every: int | None = None
    batch_size: int | None = None
    fanouts: Sequence[int] | None = None
    class_weights: bool | None = False


class Trained(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    weight_decay: float
    result: Result


def sized(model: Callable[..., nn.Module], **options: Any) -> Builder:
    """For a class that is called as `model(features, classes)`."""
    return lambda data: model(data.num_features, data.num_classes, **options)


def _stack(kind: Callable[..., nn.Module], layer: LayerMaker, **options: Any) -> Recipe:
    return Recipe(lambda data: kind(layer, data.num_features, data.num_classes, **options))


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


def _pna(data: Sizes) -> nn.Module:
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


_WIDE_GCN = _stack(TwoLayers, nn.GCNConv, hidden=128, dropout=0.0).build
_FOR_TASK = {
    ("gin", "graph"): Recipe(sized(GIN), weight_decays=(0.0,), task="graph", halve_lr_every=50),
    ("gcn", "link"): Recipe(_WIDE_GCN, 500, weight_decays=(0.0,), patience=100, task="link"),
}


def recipe_for(model: str, dataset: str = "", task: str = "node") -> Recipe:
    if model not in RECIPES:
        raise DataError(
            f"There is no model {model!r}. Use one of {', '.join(RECIPES)}, or FILE.py:CLASS."
        )
    if task == "node":
        return _EXCEPTIONS.get((model, dataset), RECIPES[model])
    build = RECIPES[model].build
    return _FOR_TASK.get((model, task)) or plain_recipe(
        _pooled(build) if task == "graph" else build, task
    )


def plain_recipe(build: Builder, task: str) -> Recipe:
    """For a model with no published settings."""
    return Recipe(build) if task == "node" else Recipe(build, weight_decays=(0.0,), task=task)


def _pooled(build: Builder) -> Builder:
    return lambda sizes: Pooled(
        build(sizes._replace(num_classes=EMBEDDING_WIDTH)), EMBEDDING_WIDTH, sizes.num_classes
    )


def num_outputs(data: Dataset, task: str) -> int:
    return EMBEDDING_WIDTH if task == "link" else data.num_classes


def _sizes(data: Dataset, task: str) -> Sizes:
    for field in ("x",) if task == "link" else ("x", "y"):
        required(data, field)
    # A model may be built from the graph's degrees, which must not count held-out edges.
    seen = links.without_held_out(links.with_edge_split(data)) if task == "link" else data
    return Sizes(seen.graph, data.num_features, num_outputs(data, task))


def trainer_for(recipe: Recipe, data: Dataset, seed: int, decay: float) -> Trainer:
    """A new model, ready to train."""
    set_seed(seed)
    data = checked_dataset(data)
    model = recipe.build(_sizes(data, recipe.task))
    optimizer = nn.Adam(recipe.groups(model), lr=recipe.lr, weight_decay=decay)
    options = Options(recipe.batch_size, recipe.fanouts, recipe.class_weights, seed)
    task = TASKS[recipe.task](model, data, options)
    patience = recipe.patience if "val" in task.splits else None
    schedule = Schedule(recipe.epochs, patience, recipe.select, recipe.halve_lr_every)
    return Trainer(model, optimizer, task, schedule)


def train(recipe: Recipe, data: Dataset, seed: int = 0, progress: bool = True) -> Trained:
    """Train from `seed` with each of the recipe's decays, and keep the best on validation."""
    runs = []
    with on_best_device():
        for decay in recipe.weight_decays:
            trainer = trainer_for(recipe, data, seed, decay)
            runs.append(Trained(trainer.model, trainer.optimizer, decay, trainer.run(progress)))
    best = min(runs, key=lambda run: rank(run.result.val, run.result.metric))
    compile_s = sum(run.result.compile_s or 0 for run in runs)
    return best._replace(result=dataclasses.replace(best.result, compile_s=compile_s))
