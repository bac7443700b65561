"""What `gdsl train` does: settle the settings, load, train, and report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shlex
import sys
from typing import Any, NamedTuple

import typer

import gdsl
from gdsl.cli import report, sources
from gdsl.cli.plan import Plan, require_same_data
from gdsl.cli.reading import EVENT_OPTIONS
from gdsl.errors import DataError
from gdsl.io.dataset import Dataset
from gdsl.io.options import flag
from gdsl.io.splits import checked_shares
from gdsl.training import links, recipes
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint
from gdsl.training.encoding import Encoding
from gdsl.training.feeds import takes_edge_features
from gdsl.training.fitting import TaskMaker, task_name
from gdsl.training.loop import Result, Trainer
from gdsl.training.run import Interrupted, Run, as_json
from gdsl.training.settings import TEMPORAL_MODEL, WALKING, Settings
from gdsl.training.task import train_step


class Request(NamedTuple):
    given: dict[str, Any]  # the fields of `Settings` that the user set
    out: str | None
    resume: bool
    overwrite: bool
    checkpoint_every: float
    profile: bool
    debug: bool
    make_task: TaskMaker | None = None  # stands in for the task's own class


class Report(NamedTuple):
    text: str
    json: str


def carry_out(request: Request, stack: contextlib.ExitStack) -> Report:
    run = None if request.out is None else Run(request.out)
    saved = _saved(run, request) if run else None
    settings = Settings(**request.given)
    if saved:
        model = sources.saved_model(str(saved.settings.model), settings.model)
        settings = saved.settings.resumed_with(request.given | {"model": model})
    with gdsl.debug() if request.debug else contextlib.nullcontext():
        plan = _plan(settings, saved, request, stack)
        settings, trainer, name = plan.settings, plan.trainer, plan.meaning.data_name
        if request.given.keys() & {"patience", "select"} and "val" not in trainer.task.splits:
            raise DataError("--patience and --select need validation examples, and there are none.")
        sizes = ", ".join(f"{len(ids):,} {split}" for split, ids in trainer.task.splits.items())
        print(f"  {sizes} examples.", *plan.notes, sep="\n  ", file=sys.stderr)
        if saved:
            _restore(trainer, saved)
        if run:
            stack.enter_context(run.held())
            if not (saved or request.overwrite):
                run.require_unused()  # again, now that no other process can start one
            checkpoint_of = functools.partial(Checkpoint, settings, plan.encoding, plan.meaning)
            result = _train_into(run, trainer, checkpoint_of, request.checkpoint_every)
        else:
            result = trainer.run()
        more_facts, more_text = plan.findings()

    facts = report.facts(settings, name, result) | more_facts
    text = "\n".join(filter(None, [report.summary(settings, name, result), more_text]))
    if run:
        run.finish(facts)
        files = "--pairs ROWS.csv " * (settings.task == "temporal") + "--out FILE.csv"
        text += f"\nSaved. To use it: gdsl predict {shlex.quote(str(run.folder))} {files}"
    if request.profile:
        task, network = trainer.task, trainer.model.train()
        arguments = task.step_arguments(network, trainer.optimizer, task.batches(1)[0])
        timed = gdsl.profile(train_step, *arguments)
        facts, text = facts | report.profile_facts(timed), f"{text}\n\n{timed}"
    return Report(text, as_json(facts))


def _saved(run: Run, request: Request) -> Checkpoint | None:
    """The checkpoint to go on from. A run that was killed before its first one starts afresh."""
    if request.resume and (run.has_checkpoint or not request.given):
        return run.checkpoint()
    if not request.overwrite:
        run.require_unused()
    if request.resume:
        print(f"{run.folder} has no checkpoint yet, so the run starts now.", file=sys.stderr)
    return None


def _plan(
    settings: Settings, saved: Checkpoint | None, request: Request, stack: contextlib.ExitStack
) -> Plan:
    if settings.task == "temporal":
        from gdsl.cli import temporal

        return temporal.plan(settings, saved)
    for name in (*WALKING, *EVENT_OPTIONS):
        if name in request.given or name in settings.reading:
            raise DataError(f"{flag(name)} is for --task temporal.")
    if settings.model == TEMPORAL_MODEL:
        raise DataError(f"--model {TEMPORAL_MODEL} is for --task temporal.")
    settings, raw = _with_data(settings)
    checksum = "" if request.out is None else fingerprint(raw)
    require_same_data(saved, checksum, settings)
    encoding = saved.encoding if saved else Encoding.of(raw, settings.standardize)
    data = encoding.applied(raw)
    sources.describe(raw, data.notes)

    recipe = sources.recipe(str(settings.model), data.name, str(settings.task), stack)
    recipe = settings.laid_over(recipe)
    decay = recipe.weight_decays[0]
    if len(recipe.weight_decays) > 1:  # the search is short, and only its winner is saved
        decay = recipes.train(recipe, data, settings.seed, False, request.make_task).weight_decay
    trainer = recipes.trainer_for(recipe, data, settings.seed, decay, request.make_task)
    meaning = _meaning(trainer, data, recipe.task, checksum)
    notes = _choices(trainer, data)
    return Plan(settings.filled_from(recipe, decay), trainer, encoding, meaning, notes)


def _with_data(settings: Settings) -> tuple[Settings, Dataset]:
    """The data, and the settings with the task and the model that suit it."""
    reading = dict(settings.reading)
    split = {}
    if settings.task == "link":  # these options then split the edges, and not the labels
        split = {name: reading.pop(name) for name in ("split", "split_seed") if name in reading}
    data = sources.dataset(settings.data, reading)
    task = task_name(data, settings.task)
    if task == "link":
        if split and data.level == "edge":
            raise DataError("The data brings its own split of the edges. Leave out --split.")
        shares = checked_shares(split["split"]) if "split" in split else links.SHARES
        data = links.with_edge_split(data, shares, split.get("split_seed", 0))
    elif data.y is None:
        raise DataError(f"{data.name} has no labels. Give them with --labels, or try --task link.")
    model = "gin" if task == "graph" else "sage" if settings.fanouts else "gcn"
    return dataclasses.replace(settings, task=task, model=settings.model or model), data


def _choices(trainer: Trainer, data: Dataset) -> list[str]:
    task, notes = trainer.task, []
    if task.objective.weights is not None:
        notes.append("Classes are weighted to count alike, so probabilities favour the rare ones.")
    if data.edge_attr is not None and not takes_edge_features(trainer.model):
        notes.append("The edges have features, which this model does not use.")
    if data.edge_type is not None:
        notes.append("The edges have types, which this model does not use.")
    return notes


def _restore(trainer: Trainer, saved: Checkpoint) -> None:
    trainer.restore(saved.snapshot)
    done = len(trainer.history)
    if done > trainer.schedule.epochs:
        raise DataError(f"The run has done {done} epochs, so --epochs cannot be fewer.")
    print(f"Resuming after epoch {done}.", file=sys.stderr)


def _meaning(trainer: Trainer, data: Dataset, task: str, checksum: str) -> Meaning:
    return Meaning.of(
        trainer.task.objective,
        outputs=recipes.num_outputs(data, task),
        class_names=list(data.class_names),
        directed=getattr(trainer.task, "directed", False),
        data_name=data.name,
        schema=data.schema,
        fingerprint=checksum,
    )


def _train_into(run: Run, trainer: Trainer, checkpoint_of: Any, every: float) -> Result:
    try:
        return run.train(trainer, checkpoint_of, every)
    except Interrupted as stop:
        print(
            f"Stopped and saved, with {len(trainer.history)} epochs done. To go on: "
            f"gdsl train --resume {shlex.quote(str(run.folder))}",
            file=sys.stderr,
        )
        raise typer.Exit(128 + stop.number) from None
