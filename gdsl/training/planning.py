"""From a run's settings to its data, its encoding and a trainer that is ready to start."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gdsl.errors import DataError
from gdsl.io.dataset import Dataset, reverse_name
from gdsl.io.datasets import load_dataset
from gdsl.io.options import flag
from gdsl.io.splits import checked_shares
from gdsl.io.synthetic import community_dataset
from gdsl.training import auto, choice, holding_out, inputs, recipes
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint
from gdsl.training.feeds import takes_edge_features
from gdsl.training.fitting import task_name
from gdsl.training.joining import Joined, has_edge_types, joined
from gdsl.training.links import LinkTask
from gdsl.training.loop import Trainer
from gdsl.training.plan import Plan
from gdsl.training.progress import announce, say
from gdsl.training.settings import AUTO, SPLITTING, TEMPORAL_MODEL, WALKING, Settings, without


def plan(settings: Settings, saved: Checkpoint | None, is_kept: bool) -> Plan:
    """For the node, graph and link tasks. Only a run that `is_kept` needs its data's checksum."""
    for name in (*WALKING, "bipartite"):
        if getattr(settings, name, None) is not None or name in settings.reading:
            raise DataError(f"{flag(name)} is for --task temporal.")
    if settings.model == TEMPORAL_MODEL:
        raise DataError(f"--model {TEMPORAL_MODEL} is for --task temporal.")
    settings, data = _with_data(settings, saved)
    checksum = fingerprint(data) if is_kept else ""
    if saved:
        saved.require_same_data(checksum, settings)
    elif settings.task != "link":
        _require_something_to_learn(data)
    plan_for = functools.partial(_plan, data, saved, checksum)
    return (
        auto.best_plan(settings, data, plan_for) if settings.model == AUTO else plan_for(settings)
    )


def _plan(raw: Dataset, saved: Checkpoint | None, checksum: str, settings: Settings) -> Plan:
    recipe = settings.laid_over(choice.recipe(str(settings.model), raw.name, str(settings.task)))
    if saved:
        encoding = saved.encoding
    else:
        encoding = inputs.encoding_of(raw, recipe.reads, settings.standardize)
    data = inputs.encoded(raw, encoding, recipe.reads)
    decay, *others = recipe.decays_for(data)
    if others:  # the search is short, and only its winner is saved
        decay = recipes.train(recipe, data, settings.seed, False).weight_decay
    trainer = recipes.trainer_for(recipe, data, settings.seed, decay)
    meaning = Meaning.of(
        trainer.task.objective, outputs=recipes.num_outputs(data, recipe.task),
        class_names=list(data.class_names), directed=getattr(trainer.task, "directed", False),
        data_name=data.name, schema=data.schema, fingerprint=checksum,
        target_type=data.target_type,
    )  # fmt: skip
    notes = [*data.notes[len(raw.notes) :], *_notes(trainer, raw, recipe.reads)]
    return Plan(settings.filled_from(recipe, decay), encoding, meaning, trainer, notes)


def _notes(trainer: Trainer, data: Dataset, reads: inputs.Reads) -> Iterator[str]:
    task = trainer.task
    if task.objective.weights is not None:
        yield "Classes are weighted to count alike, so probabilities favour the rare ones."
    if reads.edges != "with structure":
        if data.edge_attr is not None and not takes_edge_features(trainer.model):
            yield "The edges have features, which this model does not use."
        if has_edge_types(data) and not (isinstance(data, Joined) and reads.by_type):
            yield "The edges have types, which this model does not use."
    if isinstance(task, LinkTask) and task.by_time:
        yield "The edges are split by time, and the latest are the test."
    if isinstance(task, LinkTask) and task.ends.recommends:
        yield f"No source is a target, so it chooses among the {len(task.ends.targets):,} targets."


def dataset(source: Any, reading: dict[str, Any], task: str | None) -> Dataset:
    """It says what the data holds."""
    if task == "link":  # these options then split the edges, and not the labels
        reading = without(reading, SPLITTING)
    if source is not None:
        data = load_dataset(source, **reading)
    elif given := [name for name in reading if name not in ("schema", AUTO)]:
        raise DataError(f"{flag(given[0])} needs a graph: give --edges or --data.")
    else:
        say("Using a synthetic community graph. For a real one: --data cora")
        data = community_dataset()
    outputs = {"classes": "classes", "multilabel": "labels"}.get(data.label_type, "targets")
    if data.graphs is None:
        counts = {
            "graphs": data.num_graphs if data.level == "graph" else 0,
            "vertices": data.graph.num_dst,
            "edges": data.graph.num_edges,
            "features": data.num_features,
        }
    else:
        counts = {f"{name} vertices": len(ids) for name, ids in data.ids.items()}
        forward = data.graphs.keys() - set(map(reverse_name, data.graphs))
        counts |= {
            f"{r[1]} edges": graph.num_edges for r, graph in data.graphs.items() if r in forward
        }
    announce(data.name, data.notes, counts | {outputs: data.num_classes})
    return data


def _with_data(settings: Settings, saved: Checkpoint | None) -> tuple[Settings, Dataset]:
    """The data, and the settings with the task and the model that suit it."""
    if settings.model == AUTO:
        settings = dataclasses.replace(settings, reading=settings.reading | {AUTO: True})
    reading = settings.reading | (saved.meaning.reading if saved else {})
    data = joined(dataset(settings.data, reading, settings.task))
    task = task_name(data, settings.task)
    if settings.task == "link":
        if reading.keys() & SPLITTING and data.level == "edge":
            raise DataError("The data brings its own split of the edges. Leave out --split.")
        shares = checked_shares(reading["split"]) if "split" in reading else holding_out.SHARES
        data = holding_out.with_edge_split(data, shares, reading.get("split_seed", 0))
    elif task != "link" and data.y is None:
        hint = " Without labels, --time-column is for --task temporal or link."
        raise DataError(
            f"{data.name} has no labels. Give them with --labels, or try --task link."
            + hint * ("time_column" in reading)
        )
    model = "gin" if task == "graph" else "sage" if settings.fanouts else "gcn"
    return dataclasses.replace(settings, task=task, model=settings.model or model), data


def _require_something_to_learn(data: Dataset) -> None:
    if (
        data.train is None
        or data.level == "edge"
        or not len(known := np.asarray(data.y)[data.train])
    ):
        return  # the task says what is wrong
    columns = known.reshape(len(known), -1).T
    if all(len(np.unique(column[column == column])) < 2 for column in columns):
        what = "the same label"
        if data.label_type == "classes" and data.class_names:
            what = f"the class {data.class_names[int(known.flat[0])]!r}"
        raise DataError(
            f"All {len(known):,} training examples have {what}, so there is nothing to learn. "
            "Is --label-column right?"
        )


def require_examples(
    plan: Plan, given: Collection[str], saved: Checkpoint | None, is_kept: bool
) -> None:
    """A new run needs something to score, unless it was told to train on everything and is kept."""
    splits = plan.trainer.task.splits
    if {"patience", "select"} & {*given} and "val" not in splits:
        raise DataError("--patience and --select need validation examples, and there are none.")
    split = plan.settings.reading.get("split")
    on_purpose = isinstance(split, str) and not any(checked_shares(split)[1:])
    if splits.keys() == {"train"} and not (saved or (on_purpose and is_kept)):
        raise DataError(
            "There is nothing to score: no new example is left for validation or for the test. "
            "Give more data or another --split. To train on all of it: --split 1,0,0 --out RUN"
        )
