"""From a command's options to the data set and the model that they name."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import gdsl
from gdsl.cli import user_code
from gdsl.errors import DataError, DataTypeError
from gdsl.io import downloads
from gdsl.io.dataset import Dataset
from gdsl.io.synthetic import community_dataset
from gdsl.native import cache
from gdsl.training import recipes
from gdsl.training.settings import TEMPORAL_MODEL


def given_files(data: str | None, edges: str | None, reading: dict[str, Any]) -> dict[str, Any]:
    """As `Settings` holds them: with whole paths, so that a run works from any folder."""
    if data is not None and edges is not None:
        raise DataError("Give --data or --edges, not both.")
    given: dict[str, Any] = {}
    if (source := edges if data is None else data) is not None:
        is_name = data is not None and data.lower() in downloads.CHECKSUMS
        given["data"] = source if is_name else _whole(source)
    if reading:
        tables = {name: _whole(reading[name]) for name in ("features", "labels") if name in reading}
        given["reading"] = reading | tables
    return given


def _whole(path: str) -> str:
    whole = os.path.abspath(os.path.expanduser(path))
    # What names no file is left as it was typed, for the message. `folder/cora` is not a file.
    return whole if os.path.exists(whole) or os.path.dirname(path) else path


def dataset(source: str | None, reading: dict[str, Any]) -> Dataset:
    if source is not None:
        return gdsl.load_dataset(source, **reading)
    if given := [name for name in reading if name != "schema"]:
        raise DataError(f"--{given[0].replace('_', '-')} needs a graph: give --edges or --data.")
    print("Using a synthetic community graph. For a real one: --data cora", file=sys.stderr)
    return community_dataset()


def describe(data: Dataset, notes: list[str]) -> None:
    counts = {
        "graphs": data.num_graphs if data.level == "graph" else 0,
        "vertices": data.graph.num_dst,
        "edges": data.graph.num_edges,
        "features": data.num_features,
        {"classes": "classes", "multilabel": "labels"}.get(data.label_type, "targets"): (
            data.num_classes
        ),
    }
    sizes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    print(f"{data.name}: {sizes}", *notes, sep="\n  ", file=sys.stderr)


def whole_model(model: str) -> str:
    """A known name, or FILE.py:CLASS with a whole path."""
    if not is_users(model):
        if model != TEMPORAL_MODEL:
            recipes.recipe_for(model)
        return model
    path, name = user_code.split_target(model, "class")
    with contextlib.suppress(OSError):  # it then has to be named again
        _mark_of(path).parent.mkdir(parents=True, exist_ok=True)
        _mark_of(path).touch()
    return f"{path}:{name}"


def saved_model(saved: str, given: str | None) -> str:
    """The model for an existing run. `given` is from `whole_model`, and may say where it is now.

    A run may come from somebody else, so it cannot name a file that this user never has.
    """
    name = saved.rpartition(":")[2]
    if given is not None and (is_users(given), given.rpartition(":")[2]) != (is_users(saved), name):
        raise DataError(f"The run's model is {saved}, not {given}.")
    if given is None and is_users(saved):
        path = Path(saved.rpartition(":")[0])
        if not (os.path.isfile(path) and os.path.exists(_mark_of(path))):
            raise DataError(
                f"The run's model is the code in {path}, which is missing or has not been used "
                f"here before. To run it, name it: --model FILE.py:{name}"
            )
    return given or saved


def _mark_of(path: Path) -> Path:
    return cache.folder() / "models" / cache.key(ascii(path.resolve()))


def is_users(model: str) -> bool:
    return ":" in model or model.endswith(".py")


def recipe(model: str, data_name: str, task: str, stack: contextlib.ExitStack) -> recipes.Recipe:
    """While `stack` is open, an error in the user's file is reported at its line."""
    if not is_users(model):
        return recipes.recipe_for(model, data_name, task)
    path, name = user_code.split_target(model, "class")
    stack.enter_context(user_code.reported(path))
    return recipes.plain_recipe(_users_builder(path, name), task)


def _users_builder(path: Path, name: str) -> recipes.Builder:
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

    def build(data: recipes.Sizes) -> gdsl.nn.Module:
        model = make(data.num_features, data.num_classes)
        if not isinstance(model, gdsl.nn.Module):
            raise DataTypeError(f"`{name}` must derive from `gdsl.nn.Module`.")
        return model

    return build
