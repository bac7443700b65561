"""From a run's settings to its data, its encoding and a trainer that is ready to start."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from gdsl.errors import DataError
from gdsl.io.dataset import Dataset
from gdsl.io.datasets import load_dataset
from gdsl.io.options import flag
from gdsl.io.splits import checked_shares
from gdsl.io.synthetic import community_dataset
from gdsl.training import choice, links, recipes
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint
from gdsl.training.encoding import Encoding
from gdsl.training.feeds import takes_edge_features
from gdsl.training.fitting import task_name
from gdsl.training.loop import Trainer
from gdsl.training.progress import announce, say
from gdsl.training.settings import SPLITTING, TEMPORAL_MODEL, WALKING, Settings, without

_EVENT_READING = ("time_column", "time_format", "bipartite")


class Plan(NamedTuple):
    settings: Settings  # with every choice filled in
    encoding: Encoding
    meaning: Meaning
    trainer: Trainer
    # Called after training, for more to report: as facts for JSON, and as text.
    findings: Callable[[], tuple[dict[str, Any], str]] = lambda: ({}, "")


def plan(settings: Settings, saved: Checkpoint | None, is_kept: bool) -> Plan:
    """For the node, graph and link tasks. Only a run that `is_kept` needs its data's checksum."""
    for name in (*WALKING, *_EVENT_READING):
        if getattr(settings, name, None) is not None or name in settings.reading:
            raise DataError(f"{flag(name)} is for --task temporal.")
    if settings.model == TEMPORAL_MODEL:
        raise DataError(f"--model {TEMPORAL_MODEL} is for --task temporal.")
    settings, raw = _with_data(settings)
    checksum = fingerprint(raw) if is_kept else ""
    if saved:
        saved.require_same_data(checksum, settings)
    encoding = saved.encoding if saved else Encoding.of(raw, settings.standardize)
    data = encoded(raw, encoding)

    recipe = settings.laid_over(choice.recipe(str(settings.model), data.name, str(settings.task)))
    decay = recipe.weight_decays[0]
    if len(recipe.weight_decays) > 1:  # the search is short, and only its winner is saved
        decay = recipes.train(recipe, data, settings.seed, False).weight_decay
    trainer = recipes.trainer_for(recipe, data, settings.seed, decay)
    meaning = Meaning.of(
        trainer.task.objective, outputs=recipes.num_outputs(data, recipe.task),
        class_names=list(data.class_names), directed=getattr(trainer.task, "directed", False),
        data_name=data.name, schema=data.schema, fingerprint=checksum,
    )  # fmt: skip
    if trainer.task.objective.weights is not None:
        say("  Classes are weighted to count alike, so probabilities favour the rare ones.")
    if data.edge_attr is not None and not takes_edge_features(trainer.model):
        say("  The edges have features, which this model does not use.")
    if data.edge_type is not None:
        say("  The edges have types, which this model does not use.")
    return Plan(settings.filled_from(recipe, decay), encoding, meaning, trainer)


def dataset(source: str | None, reading: dict[str, Any], task: str | None) -> Dataset:
    if task == "link":  # these options then split the edges, and not the labels
        reading = without(reading, SPLITTING)
    if source is not None:
        return load_dataset(source, **reading)
    if given := [name for name in reading if name != "schema"]:
        raise DataError(f"{flag(given[0])} needs a graph: give --edges or --data.")
    say("Using a synthetic community graph. For a real one: --data cora")
    return community_dataset()


def encoded(raw: Dataset, encoding: Encoding) -> Dataset:
    """The model's input. It says what the data holds, and what was done to it."""
    data = encoding.applied(raw)
    outputs = {"classes": "classes", "multilabel": "labels"}.get(raw.label_type, "targets")
    announce(
        raw.name, data.notes, graphs=raw.num_graphs if raw.level == "graph" else 0,
        vertices=raw.graph.num_dst, edges=raw.graph.num_edges, features=raw.num_features,
        **{outputs: raw.num_classes},
    )  # fmt: skip
    return data


def _with_data(settings: Settings) -> tuple[Settings, Dataset]:
    """The data, and the settings with the task and the model that suit it."""
    reading = settings.reading
    data = dataset(settings.data, reading, settings.task)
    task = task_name(data, settings.task)
    if settings.task == "link":
        if reading.keys() & SPLITTING and data.level == "edge":
            raise DataError("The data brings its own split of the edges. Leave out --split.")
        shares = checked_shares(reading["split"]) if "split" in reading else links.SHARES
        data = links.with_edge_split(data, shares, reading.get("split_seed", 0))
    elif task != "link" and data.y is None:
        raise DataError(f"{data.name} has no labels. Give them with --labels, or try --task link.")
    model = "gin" if task == "graph" else "sage" if settings.fanouts else "gcn"
    return dataclasses.replace(settings, task=task, model=settings.model or model), data
