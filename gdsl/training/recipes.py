"""The named models, with the settings under which they were published."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdsl import nn
from gdsl.errors import DataError
from gdsl.frontend.program.randomness import seed as set_seed
from gdsl.graph.graph import Graph
from gdsl.io.dataset import Dataset
from gdsl.io.reshaping import with_edges
from gdsl.nn.optim import Optimizer
from gdsl.training import holding_out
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
    PooledWithEdges,
    TwoLayers,
)
from gdsl.training.encoding import training_vertices
from gdsl.training.feeds import takes_edge_features
from gdsl.training.fitting import TASKS, on_best_device
from gdsl.training.inputs import Reads
from gdsl.training.joining import is_by_type
from gdsl.training.loop import Result, Schedule, Trainer, rank
from gdsl.training.residual import EdgeAware, LightGCN, Residual, ResidualSAGE
from gdsl.training.task import Options

EMBEDDING_WIDTH = 64  # of a vertex, where it is pooled or paired
_AS_PUBLISHED = Reads()


class Sizes(NamedTuple):
    """What a model is built from."""

    graph: Graph
    num_features: Any  # by type, for a model that takes dicts
    num_classes: int
    num_edge_features: int = 0
    training_vertices: np.ndarray | None = None  # a mask, where some are held out

    @classmethod
    def of(cls, data: Dataset, outputs: int) -> Sizes:
        edges = 0 if data.edge_attr is None else int(np.prod(np.shape(data.edge_attr)[1:]))
        if is_by_type(data):
            return cls(data.graph, {name: x.shape[1] for name, x in data.x.items()}, outputs, edges)
        return cls(data.graph, data.num_features, outputs, edges)


# Takes `Sizes`, and any of `hidden`, `depth` and `dropout` by name.
Builder = Callable[..., nn.Module]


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
    # A prior on the weights counts for less as examples grow: the decay is this over their number.
    total_decay: float | None = None
    top: int | None = None
    ranks: bool = False  # as in `Options`
    reads: Reads = _AS_PUBLISHED
    shape: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `build`

    def decays_for(self, data: Dataset) -> tuple[float, ...]:
        if self.total_decay is None or data.train is None:
            return self.weight_decays
        return (self.total_decay / len(data.train),)


class Trained(NamedTuple):
    model: nn.Module
    optimizer: Optimizer
    weight_decay: float
    result: Result


def sized(model: Callable[..., nn.Module], **options: Any) -> Builder:
    """For a class that is called as `model(features, classes)`."""
    return lambda data, **shape: model(data.num_features, data.num_classes, **options | shape)


def _stack(kind: Callable[..., nn.Module], layer: LayerMaker, **options: Any) -> Recipe:
    return Recipe(sized(functools.partial(kind, layer), **options))


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


def _sgc(data: Sizes, depth: int = 2, **others: Any) -> nn.Module:
    if others:
        raise DataError(f"sgc is one linear layer, so it has no --{next(iter(others))}.")
    return SGC(data.num_features, data.num_classes, depth)


def _edge_aware(data: Sizes, depth: int = 2, **shape: Any) -> nn.Module:
    return EdgeAware(
        data.num_features, data.num_classes, data.num_edge_features, depth=depth, **shape
    )


def _pna(data: Sizes, **shape: Any) -> nn.Module:
    degrees, counted = data.graph._degree("dst"), data.training_vertices
    histogram = np.bincount(degrees if counted is None else degrees[counted])
    aggregators = ["mean", "min", "max", "std"]
    scalers = ["identity", "amplification", "attenuation"]
    return Embedded(
        lambda inputs, outputs: nn.PNAConv(inputs, outputs, aggregators, scalers, histogram),
        data.num_features,
        data.num_classes,
        **shape,
    )


def _gcnii_groups(model: GCNII) -> list[Any]:
    return [
        {"params": [*model.embed.parameters(), *model.classify.parameters()]},
        {"params": [p for layer in model.layers for p in layer.parameters()], "weight_decay": 0.01},
    ]


RECIPES = {
    "gcn": _stack(TwoLayers, lambda i, o: nn.GCNConv(i, o), hidden=16),
    "sgc": Recipe(_sgc, 100, lr=0.2, weight_decays=(1e-6, 3e-6, 1e-5, 3e-5, 1e-4)),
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
    "pna": Recipe(_pna, lr=0.003),  # at 0.01 its loss often fails to fall
}


def _deep(build: Builder, reads: Reads) -> Recipe:
    return Recipe(build, 600, lr=0.003, weight_decays=(1e-5,), patience=60, reads=reads)


# These have no published settings. They read more of the data, and `--model auto` compares them.
NEWER = {
    "mlp": _deep(sized(Residual), Reads()),
    "diffusion": Recipe(
        sized(APPNP), 600, patience=60, reads=Reads("featureless data", "both ways")
    ),
    "res-sage": _deep(sized(ResidualSAGE, depth=4), Reads("featureless data", "with structure")),
    "edge-aware": _deep(_edge_aware, Reads("none", "with structure")),
    "lightgcn": Recipe(
        lambda data, **shape: LightGCN(data.num_features, **shape),
        lr=0.03,
        total_decay=0.05,
        reads=Reads("all", "both ways"),
    ),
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
    if model in NEWER:
        return _newer(model, task)
    if model not in RECIPES:
        names = ", ".join(RECIPES | NEWER)
        raise DataError(f"There is no model {model!r}. Use one of {names}, auto, or FILE.py:CLASS.")
    if task == "node":
        return _EXCEPTIONS.get((model, dataset), RECIPES[model])
    build = RECIPES[model].build
    return _FOR_TASK.get((model, task)) or plain_recipe(
        _pooled(build) if task == "graph" else build, task
    )


def _newer(model: str, task: str) -> Recipe:
    recipe = dataclasses.replace(NEWER[model], task=task)
    if task == "link":  # an epoch has several steps, here and for graphs
        build = functools.partial(recipe.build, depth=2) if model == "res-sage" else recipe.build
        if recipe.reads.ids == "none":  # without features, only ids can tell tastes apart
            recipe = dataclasses.replace(
                recipe, reads=recipe.reads._replace(ids="featureless data")
            )
        return dataclasses.replace(
            recipe, build=build, epochs=150, patience=10, weight_decays=(0.0,), ranks=True
        )
    if model == "lightgcn":
        raise DataError("--model lightgcn gives each vertex an embedding, and is for --task link.")
    if task == "graph":
        return dataclasses.replace(recipe, build=_pooled(recipe.build), epochs=200, patience=30)
    return recipe


def plain_recipe(build: Builder, task: str) -> Recipe:
    """For a model with no published settings."""
    return Recipe(build) if task == "node" else Recipe(build, weight_decays=(0.0,), task=task)


def _pooled(build: Builder) -> Builder:
    def pooled(sizes: Sizes, **shape: Any) -> nn.Module:
        inner = build(sizes._replace(num_classes=EMBEDDING_WIDTH), **shape)
        kind = PooledWithEdges if takes_edge_features(inner) else Pooled
        return kind(inner, EMBEDDING_WIDTH, sizes.num_classes)

    return pooled


def num_outputs(data: Dataset, task: str) -> int:
    return EMBEDDING_WIDTH if task == "link" else data.num_classes


def trainer_for(recipe: Recipe, data: Dataset, seed: int, decay: float) -> Trainer:
    """A new model, ready to train."""
    set_seed(seed)
    data, prepare = checked_dataset(data), recipe.reads.prepared
    for field in ("x",) if recipe.task == "link" else ("x", "y"):
        required(data, field)
    if recipe.task == "link":  # a model may be built from degrees, so hold edges out first
        data = holding_out.with_edge_split(data)
        seen = prepare(with_edges(data, holding_out.seen_edges(data)))
    else:
        data = seen = prepare(data)
    sizes = Sizes.of(seen, num_outputs(data, recipe.task))
    if recipe.task == "graph":
        sizes = sizes._replace(training_vertices=training_vertices(data))
    model = recipe.build(sizes, **recipe.shape)
    optimizer = nn.Adam(recipe.groups(model), lr=recipe.lr, weight_decay=decay)
    options = Options(
        recipe.batch_size,
        recipe.fanouts,
        recipe.class_weights,
        seed,
        recipe.top,
        recipe.ranks,
        prepare,
    )
    task = TASKS[recipe.task](model, data, options)
    patience = recipe.patience if "val" in task.splits else None
    schedule = Schedule(recipe.epochs, patience, recipe.select, recipe.halve_lr_every)
    return Trainer(model, optimizer, task, schedule)


def train(recipe: Recipe, data: Dataset, seed: int = 0, progress: bool = True) -> Trained:
    """Train from `seed` with each of the recipe's decays, and keep the best on validation."""
    runs = []
    with on_best_device():
        for decay in recipe.decays_for(data):
            trainer = trainer_for(recipe, data, seed, decay)
            runs.append(Trained(trainer.model, trainer.optimizer, decay, trainer.run(progress)))
    best = min(runs, key=lambda run: rank(run.result.val, run.result.metric))
    compile_s = sum(run.result.compile_s or 0 for run in runs)
    return best._replace(result=dataclasses.replace(best.result, compile_s=compile_s))
