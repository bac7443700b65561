"""`gdsl train`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import gdsl
from gdsl.cli import user_code
from gdsl.cli.options import Balance, Device, on_device
from gdsl.errors import DataError, DataTypeError

if TYPE_CHECKING:
    from gdsl.frontend.inspection import Profile
    from gdsl.io.dataset import Dataset
    from gdsl.training.recipes import Recipe, Trained

_MODELS = (
    "gcn, sgc, sage, gat, appnp, gcnii, gatv2, transformer, gated-gcn, cheb, gin, ggnn, edgeconv, "
    "pna, or your own nn.Module as FILE.py:CLASS, made as CLASS(features, classes)."
)


def _setting(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default="the model's own", **limits)


def train(
    data: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_PATH",
            help="cora, citeseer, pubmed, or a folder of Planetoid files.",
            show_default="a synthetic graph",
        ),
    ] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help=_MODELS)] = "gcn",
    epochs: Annotated[int | None, _setting("N", "The most epochs to run.", min=1)] = None,
    lr: Annotated[float | None, _setting("X", "Adam's learning rate.", min=0)] = None,
    weight_decay: Annotated[float | None, _setting("X", "Adam's weight decay.", min=0)] = None,
    patience: Annotated[
        int | None, _setting("N", "Stop after N epochs with no gain on validation.", min=1)
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For weights and dropout.")] = 0,
    device: Device = None,
    balance: Balance = "auto",
    profile: Annotated[
        bool, typer.Option("--profile", help="Time each kernel of a training step.")
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Check layers against plain Python, and find NaNs.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train a node classifier, and report its test accuracy."""
    from gdsl.runtime.devices import current_device
    from gdsl.training import recipes

    with contextlib.ExitStack() as stack:
        stack.enter_context(on_device(device, balance))
        if profile and current_device() == "python":
            raise DataError("The 'python' device has no kernels for --profile to time.")
        if as_json:  # the user's model may print
            stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if ":" in model or model.endswith(".py"):
            path, name = user_code.split_target(model, "class")
            stack.enter_context(user_code.reported(path))
            recipe, dataset = _users_recipe(path, name), _dataset(data)
        else:
            recipes.recipe_for(model)  # a wrong name should not wait for a download
            dataset = _dataset(data)
            recipe = recipes.recipe_for(model, dataset.name)
        decays = None if weight_decay is None else (weight_decay,)
        given: dict[str, Any] = dict(epochs=epochs, lr=lr, weight_decays=decays, patience=patience)
        recipe = dataclasses.replace(recipe, **{k: v for k, v in given.items() if v is not None})
        with gdsl.debug() if debug else contextlib.nullcontext():
            trained = recipes.train(recipe, dataset, seed)
        timed = _profiled(trained, dataset) if profile else None

    if as_json:
        facts = {"model": model, "data": dataset.name, "synthetic": data is None, "seed": seed}
        print(json.dumps(facts | _facts(trained) | (_profile_facts(timed) if timed else {})))
    else:
        print(_summary(model, dataset.name, trained) + (f"\n\n{timed}" if timed else ""))


def _dataset(name_or_path: str | None) -> Dataset:
    from gdsl.io.synthetic import community_dataset

    if name_or_path is None:
        print("Using a synthetic community graph. For a real one: --data cora", file=sys.stderr)
    data = community_dataset() if name_or_path is None else gdsl.load_dataset(name_or_path)
    print(
        f"{data.name}: {data.graph.num_nodes:,} vertices, {data.graph.num_edges:,} edges, "
        f"{data.num_features:,} features, {data.num_classes} classes",
        file=sys.stderr,
    )
    return data


def _users_recipe(path: Path, name: str) -> Recipe:
    from gdsl.training.recipes import Recipe

    make = user_code.load(path, name)
    try:
        inspect.signature(make).bind("features", "classes")
        usable = not isinstance(make, gdsl.nn.Module)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise DataTypeError(
            f"`{name}` must be a class that is made as `{name}(features, classes)`."
        )

    def build(data: Dataset) -> gdsl.nn.Module:
        model = make(data.num_features, data.num_classes)
        if not isinstance(model, gdsl.nn.Module):
            raise DataTypeError(f"`{name}` must derive from `gdsl.nn.Module`.")
        return model

    return Recipe(build)


def _profiled(trained: Trained, data: Dataset) -> Profile:
    from gdsl.training.loop import train_step
    from gdsl.training.task import checked_task

    model, task = trained.model, checked_task(trained.model, data)
    return gdsl.profile(train_step, model.train(), trained.optimizer, *task.train, *task.inputs)


def _facts(trained: Trained) -> dict[str, Any]:
    facts = {name: value for name, value in vars(trained.result).items() if name != "history"}
    return {"epochs": len(trained.result.history), "weight_decay": trained.weight_decay} | facts


def _profile_facts(profile: Profile) -> dict[str, Any]:
    kernels = [
        {
            "name": kernel.name,
            "seconds": kernel.seconds,
            "bytes": int(kernel.bytes),
            "lines": [f"{line.file}:{line.number}" for line in kernel.lines],
        }
        for kernel in profile.kernels
    ]
    totals = {"graph_seconds": profile.graph_seconds, "dense_seconds": profile.dense_seconds}
    return {"profile": totals | {"kernels": kernels}}


def _summary(model: str, data: str, trained: Trained) -> str:
    result = trained.result
    scores = {"test": result.test_accuracy, "validation": result.val_accuracy}
    found = [
        f"{split} accuracy {score:.1%}" for split, score in scores.items() if score is not None
    ]
    return (
        f"{model} on {data} data: {', '.join(found) or 'no vertices to score'} "
        f"(epoch {result.best_epoch} of {len(result.history)})\n"
        f"{result.epoch_ms:.2f} ms an epoch on {result.device}, "
        f"after {result.compile_s:.1f} s of compiling"
    )
