"""From the name of a model, ours or the user's FILE.py:CLASS, to its recipe."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from pathlib import Path
from typing import Any

from gdsl.errors import DataError, DataTypeError
from gdsl.native import cache
from gdsl.nn.module import Module
from gdsl.training import recipes, user_code
from gdsl.training.inputs import Reads
from gdsl.training.settings import AUTO, TEMPORAL_MODEL


def whole_model(model: str) -> str:
    """A known name, or FILE.py:CLASS with a whole path."""
    if not is_users(model):
        if model not in (TEMPORAL_MODEL, AUTO):
            recipes.recipe_for(model, task="link")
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


def recipe(model: str, data_name: str, task: str) -> recipes.Recipe:
    if not is_users(model):
        return recipes.recipe_for(model, data_name, task)
    plain = recipes.plain_recipe(_users_builder(*user_code.split_target(model, "class")), task)
    return dataclasses.replace(plain, reads=Reads(by_type=True))


def errors_reported(model: str | None) -> contextlib.AbstractContextManager[None]:
    """In this block, an error in the user's file is reported at its line."""
    if model is None or not is_users(model):
        return contextlib.nullcontext()
    return user_code.reported(user_code.split_target(model, "class")[0])


def _users_builder(path: Path, name: str) -> recipes.Builder:
    make = user_code.load(path, name)
    try:
        inspect.signature(make).bind("features", "classes")
        usable = not isinstance(make, Module)
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise DataTypeError(
            f"`{name}` must be a class that is made as `{name}(features, classes)`."
        )

    def build(data: recipes.Sizes, **shape: Any) -> Module:
        options = {"layers" if key == "depth" else key: value for key, value in shape.items()}
        for option in options:
            try:
                inspect.signature(make).bind("features", "classes", **{option: None})
            except TypeError:
                raise DataError(f"--{option} needs `{name}` to take `{option}=`.") from None
        model = make(data.num_features, data.num_classes, **options)
        if not isinstance(model, Module):
            raise DataTypeError(f"`{name}` must derive from `gdsl.nn.Module`.")
        return model

    return build
