"""`gdsl train`: its options, and what it prints."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated, Any

import typer

import gdsl
from gdsl.cli.options import Balance, Data, Device, Edges, MemoryLimit, on_device
from gdsl.cli.ranks import StartWorkers, on_ring
from gdsl.cli.reading import with_event_options
from gdsl.errors import DataError

_MODELS = (
    "auto, which tries several and keeps the best; mlp, diffusion, res-sage, edge-aware, lightgcn; "
    "gcn, sgc, sage, gat, appnp, gcnii, gatv2, transformer, gated-gcn, cheb, gin, ggnn, edgeconv, "
    "pna; or your own nn.Module as FILE.py:CLASS, made as CLASS(features, classes)."
)


def _option(metavar: str, help: str, default: str | bool = False, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=default, **more)


def _setting(metavar: str, help: str, default: str = "the model's own", **limits: Any) -> Any:
    return _option(metavar, help, default, rich_help_panel="Training", **limits)


def _walking(metavar: str, help: str, default: str, **limits: Any) -> Any:
    return _option(metavar, help, default, rich_help_panel="Temporal task", **limits)


def _flag(names: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(names, help=help, rich_help_panel=panel, show_default=False)


@with_event_options
def train(
    reading: dict[str, Any],
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]", help="With --resume, in place of --out.", show_default=False
        ),
    ] = None,
    data: Data = None,
    edges: Edges = None,
    task: Annotated[
        str | None, _option("NAME", "node, graph, link or temporal.", "by the labels")
    ] = None,
    model: Annotated[
        str | None, _option("NAME", _MODELS, "gcn; gin for graphs; sage with --fanouts")
    ] = None,
    out: Annotated[
        str | None, _option("RUN", "A folder for the model and its metrics.", rich_help_panel="Run")
    ] = None,
    resume: Annotated[bool, _flag("--resume", "Continue that run, bit for bit.", "Run")] = False,
    overwrite: Annotated[bool, _flag("--overwrite", "Replace that run.", "Run")] = False,
    checkpoint_every: Annotated[
        float, _option("SECONDS", "How often to save.", True, min=0, rich_help_panel="Run")
    ] = 10,
    hidden: Annotated[int | None, _setting("N", "The width of the hidden layers.", min=1)] = None,
    layers: Annotated[int | None, _setting("N", "How many graph layers.", min=1)] = None,
    dropout: Annotated[float | None, _setting("P", "The share to drop.", min=0, max=1)] = None,
    top: Annotated[
        int | None, _setting("N", "For links: score recall and NDCG at N.", "10 with auto", min=1)
    ] = None,
    epochs: Annotated[int | None, _setting("N", "The most epochs to run.", min=1)] = None,
    lr: Annotated[float | None, _setting("X", "Adam's learning rate.", min=0)] = None,
    weight_decay: Annotated[float | None, _setting("X", "Adam's weight decay.", min=0)] = None,
    patience: Annotated[
        int | None, _setting("N", "Stop after N epochs with no gain on validation.", min=1)
    ] = None,
    select: Annotated[
        str | None, _setting("METRIC", "What makes an epoch the best.", "the task's usual metric")
    ] = None,
    batch_size: Annotated[
        int | None,
        _setting(
            "N", "Examples in a step.", "all; 32 graphs; 100 events; 512 with --fanouts", min=1
        ),
    ] = None,
    fanouts: Annotated[
        str | None, _setting("N,N", "Neighbours to sample at each hop; -1 is all.", "no sampling")
    ] = None,
    class_weights: Annotated[
        bool | None,
        _flag(
            "--class-weights/--no-class-weights",
            "Make each class count alike. By default, only if one is rare.",
            "Training",
        ),
    ] = None,
    standardize: Annotated[
        bool | None,
        _flag(
            "--standardize/--no-standardize",
            "Rescale the features that pass -1 or 1, which is the default.",
            "Training",
        ),
    ] = None,
    seed: Annotated[
        int | None, _setting("N", "For weights, dropout, batches and samples.", "0", min=0)
    ] = None,
    walks: Annotated[
        int | None, _walking("N", "Walks from each end of a pair.", "32", min=1)
    ] = None,
    walk_length: Annotated[
        int | None, _walking("N", "Steps in a walk.", "2", min=1, max=16)
    ] = None,
    walk_method: Annotated[str | None, _walking("HOW", "exact or pooled.", "exact")] = None,
    alpha: Annotated[
        float | None,
        _walking(
            "X",
            "An event weighs exp(-X * its age).",
            "0.25 / a vertex's mean gap between events",
            min=0,
        ),
    ] = None,
    device: Device = None,
    balance: Balance = "auto",
    memory_limit: MemoryLimit = None,
    workers: Annotated[
        int | None,
        _option("N", "Share the graph among N processes here.", min=1, rich_help_panel="Scale"),
    ] = None,
    distributed: Annotated[
        bool, _flag("--distributed", "Share it among the ranks that mpiexec started.", "Scale")
    ] = False,
    profile: Annotated[bool, _flag("--profile", "Time each kernel of a training step.")] = False,
    debug: Annotated[
        bool, _flag("--debug", "Check layers against plain Python, and find NaNs.")
    ] = False,
    as_json: Annotated[bool, _flag("--json", "Print one JSON object.")] = False,
) -> None:
    """Train a model of vertices, graphs, links or events, and report its test score."""
    if run is not None and (out is not None or not resume):
        raise typer.BadParameter(f"{run!r} belongs to no option. For data, write --data {run}")
    out = run if out is None else out  # `--resume RUN` reads well
    if resume and overwrite:
        raise typer.BadParameter("Pass --resume or --overwrite, not both.")
    if (resume or overwrite) and out is None:
        raise typer.BadParameter("--resume and --overwrite need the run's folder: --out RUN")
    if profile and (memory_limit or workers or distributed):
        raise typer.BadParameter("--profile times a step that runs whole, in one process.")
    if workers and not distributed:
        raise StartWorkers(workers)
    chosen = dict(
        task=task, epochs=epochs, lr=lr, weight_decay=weight_decay, patience=patience,
        select=select, batch_size=batch_size, fanouts=_counts(fanouts), seed=seed,
        class_weights=class_weights, standardize=standardize, walks=walks,
        walk_length=walk_length, walk_method=walk_method, alpha=alpha, hidden=hidden,
        layers=layers, dropout=dropout, top=top,
    )  # fmt: skip

    from gdsl.cli import report, sources
    from gdsl.runtime.devices import current_device
    from gdsl.runtime.ranks import current_ranks
    from gdsl.training import choice, planning
    from gdsl.training.run import Interrupted, Run
    from gdsl.training.settings import Settings

    given: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    given |= sources.given_files(data, edges, reading)
    if model is not None:
        given["model"] = choice.whole_model(model)  # a wrong name should not wait for the data
    with contextlib.ExitStack() as stack:
        if distributed:
            stack.enter_context(on_ring(workers))
        stack.enter_context(on_device(device, balance, memory_limit))
        if profile and current_device() == "python":
            raise DataError("The 'python' device has no kernels for --profile to time.")
        if as_json:  # the user's model may print
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        kept = None if out is None else Run(out)
        settings, saved = (
            kept.settled(given, resume, overwrite) if kept else (Settings(**given), None)
        )
        stack.enter_context(choice.errors_reported(settings.model))
        with gdsl.debug() if debug else contextlib.nullcontext():
            if settings.task == "temporal":
                from gdsl.temporal import recipe

                plan = recipe.plan(settings, saved)
            else:
                plan = planning.plan(settings, saved, kept is not None)
            splits = plan.trainer.task.splits
            sizes = ", ".join(f"{len(ids):,} {split}" for split, ids in splits.items())
            print(f"  {sizes} examples.", *plan.notes, sep="\n  ", file=sys.stderr)
            planning.require_examples(plan, given, saved, kept is not None)
            if kept:
                stack.enter_context(kept.held())
                if not (saved or overwrite):
                    kept.require_unused()  # again, now that no other process can start one
            try:
                result = kept.train(plan, saved, checkpoint_every) if kept else plan.trainer.run()
            except Interrupted as stop:
                print(stop, file=sys.stderr)
                raise typer.Exit(128 + stop.number) from None
            found = report.Report(plan, result)
        if kept:
            found.save(kept)
        if profile:
            found.add_profile()
        speaks = current_ranks.get().rank == 0
    if speaks:
        print(found.json if as_json else "\n".join(found.lines))
        for warning in result.warnings if as_json else ():
            print(warning, file=sys.stderr)


def _counts(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.strip("[]").split(",")]
    except ValueError:
        raise typer.BadParameter(f"--fanouts is {text!r}. Write it as in 10,5") from None
