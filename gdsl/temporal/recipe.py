"""From a run's settings to a trainer for a stream of events, and to its predictions."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from gdsl import nn
from gdsl.errors import DataError
from gdsl.frontend.program.randomness import seed as set_seed
from gdsl.io.formats.events import LAYOUT, EventFile, Events
from gdsl.io.options import TEXT_LAYOUT
from gdsl.io.splits import SHARES, checked_shares
from gdsl.runtime.devices import current_options
from gdsl.runtime.ranks import current_ranks
from gdsl.temporal import protocol, task
from gdsl.temporal.histories import History, Walking, mean_gap
from gdsl.temporal.model import CAW, WIDTH
from gdsl.training import predicting
from gdsl.training.checkpoint import Checkpoint, Meaning, fingerprint_of
from gdsl.training.encoding import Encoding
from gdsl.training.loop import Schedule, Trainer
from gdsl.training.objectives import Columns
from gdsl.training.plan import Plan
from gdsl.training.progress import announce, say
from gdsl.training.settings import AUTO, SPLITTING, TEMPORAL_MODEL, Settings, without
from gdsl.training.task import Options

_DEFAULTS = {
    "epochs": 8, "lr": 0.003, "weight_decay": 0.0,
    "batch_size": task.EVENTS_IN_A_BATCH, "walks": 32, "walk_length": 2, "walk_method": "exact",
}  # fmt: skip
_HALVE_LR_EVERY = 2
_GAPS_REMEMBERED = 4  # an event's weight falls by e over this many of a vertex's mean gaps
_USUAL = ("model", "transductive", "random")  # left out of the names in JSON
_SCORERS = {
    "edgebank": "EdgeBank",
    "window_edgebank": "EdgeBank, window",
    "live_edgebank": "EdgeBank, live",
}


def plan(settings: Settings, saved: Checkpoint | None) -> Plan:
    if current_ranks.get().size > 1 or current_options().memory_limit is not None:
        raise DataError(
            "The temporal task trains on small batches, in one process. Leave out --memory-limit, "
            "--workers and --distributed."
        )
    if settings.data is None:
        raise DataError("The temporal task needs a file of events: --data FILE")
    if settings.model not in (None, AUTO, TEMPORAL_MODEL):
        raise DataError(f"The temporal task has one model, {TEMPORAL_MODEL}. Leave out --model.")
    for name in ("layers", "dropout", "top"):
        if getattr(settings, name) is not None:
            raise DataError(f"--{name} does not apply to the temporal task.")
    reading = without(settings.reading, SPLITTING) | (saved.meaning.reading if saved else {})
    raw = EventFile(settings.data, **reading).events()
    shares = checked_shares(settings.reading.get("split", SHARES))
    split = protocol.split_by_time(raw, shares, settings.reading.get("split_seed", 0))
    fingerprint = fingerprint_of(*raw.pairs, raw.features, *split)
    if saved:
        saved.require_same_data(fingerprint, settings)
    known = raw.take(split.train)  # nothing is measured on what training may not see
    encoding = saved.encoding if saved else Encoding.of_rows(known.features, settings.standardize)
    gap = mean_gap(known)
    defaults: dict[str, Any] = _DEFAULTS | {"alpha": 1 / (_GAPS_REMEMBERED * gap)}
    unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    settings = dataclasses.replace(settings, **unset, model=TEMPORAL_MODEL)
    walking = _walking(settings, gap)
    _describe(raw)
    say(
        f"  {walking.count} {walking.method} walks of length {walking.length} from each end, "
        f"with alpha {walking.alpha:.3g}."
    )

    options = Options(settings.batch_size, settings.fanouts, settings.class_weights, settings.seed)
    job = task.TemporalTask(_encoded(raw, encoding), split, walking, options)
    set_seed(settings.seed)
    model = _model(settings, encoding)
    chosen: dict[str, Any] = vars(settings)
    optimizer = nn.Adam(model.parameters(), chosen["lr"], weight_decay=chosen["weight_decay"])
    schedule = Schedule(chosen["epochs"], settings.patience, settings.select, _HALVE_LR_EVERY)
    meaning = Meaning.of(
        job.objective, outputs=1, class_names=[], directed=True, data_name=raw.name,
        schema=raw.schema | {"mean_gap": gap}, fingerprint=fingerprint,
    )  # fmt: skip
    trainer = Trainer(model, optimizer, job, schedule)
    return Plan(
        settings, encoding, meaning, trainer, (), functools.partial(_comparison, job, model)
    )


def predictions(checkpoint: Checkpoint, given: dict[str, Any], pairs: str) -> Columns:
    """`given` may name other events to walk on. Its layout options describe every new file."""
    settings, meaning, new = checkpoint.settings, checkpoint.meaning, given.get("reading", {})
    layout = {name: value for name, value in new.items() if name in LAYOUT}
    reading = without(settings.reading, SPLITTING) | without(new, LAYOUT)
    if "data" in given:  # its columns mean what they did, but it may have been saved otherwise
        reading = without(reading, TEXT_LAYOUT) | layout
    history = EventFile(str(given.get("data", settings.data)), **reading, schema=meaning.schema)
    asked = EventFile(pairs, **layout, schema=meaning.schema)
    raw, (queries,) = history.events_and(asked)
    _describe(raw)
    if strangers := ((queries.src >= raw.num_vertices) | (queries.dst >= raw.num_vertices)).sum():
        say(f"  {strangers:,} of the rows to score name an id with no events.")
    walking = _walking(settings, meaning.schema["mean_gap"])
    model = predicting.with_weights(_model(settings, checkpoint.encoding), checkpoint)
    walked_on = History(_encoded(raw, checkpoint.encoding), walking)
    scores = task.logits(model, walked_on, queries, settings.batch_size or task.EVENTS_IN_A_BATCH)
    columns = zip(("source", "target", "time"), asked.written())
    return [*columns, *meaning.made_objective().columns(scores, ())]


def _model(settings: Settings, encoding: Encoding) -> CAW:
    return CAW(settings.walk_length or 0, encoding.width, settings.hidden or WIDTH)


def _walking(settings: Settings, gap: float) -> Walking:
    chosen: dict[str, Any] = vars(settings)
    return Walking(
        chosen["walks"], chosen["walk_length"], chosen["walk_method"], chosen["alpha"], gap
    )


def _encoded(events: Events, encoding: Encoding) -> Events:
    return dataclasses.replace(events, features=encoding.applied_to_rows(events.features))


def _describe(events: Events) -> None:
    sizes = {"vertices": events.num_vertices, "events": len(events)}
    announce(events.name, events.notes, sizes | {"features": events.num_features})


def _comparison(job: task.TemporalTask, model: CAW) -> tuple[dict[str, Any], str]:
    """The test scores beside the baselines', for JSON and as text."""
    table = job.table(model)
    facts: dict[str, Any] = {"test_ap": None, "extraction_ms": job.extraction_ms}
    for (setting, negatives, scorer), (ap, auc) in table.items():
        name = "_".join(word for word in (scorer, "test", setting, negatives) if word not in _USUAL)
        facts |= {f"{name}_ap": ap, f"{name}_auc": auc}
    if not table:
        return facts, ""
    cases = [(setting, negatives) for setting in task.SETTINGS for negatives in task.NEGATIVES]
    rows = [["test AP / AUC, %", *(setting for setting, _ in cases)]]
    rows.append(["negatives", *(negatives for _, negatives in cases)])
    for scorer, name in ({"model": TEMPORAL_MODEL} | _SCORERS).items():
        found = [table[setting, negatives, scorer] for setting, negatives in cases]
        rows.append([name, *(f"{100 * ap:.1f} / {100 * auc:.1f}" for ap, auc in found)])
    lines = (f"{name:<18}" + "".join(f"{cell:>15}" for cell in cells) for name, *cells in rows)
    return facts, "\n".join(lines).replace("nan / nan", "no events")
