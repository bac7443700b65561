"""Static checks of a project, which run none of its code."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from typing import Any

from gdsl.studio import editors
from gdsl.studio.editors import RESERVED, Failure, Problem
from gdsl.studio.project import KINDS, ROLES, Data, Facts, Layer, Project

# For each number on the page: its label, the least, the most, and whether it is whole.
LIMITS: dict[str, tuple[str, float, float, bool]] = {
    "vertices": ("vertices", 20, 1_000_000, True),
    "classes": ("classes", 2, 20, True),
    "features": ("features", 1, 1024, True),
    "width": ("width", 1, 4096, True),
    "heads": ("heads", 1, 64, True),
    "hops": ("hops", 1, 32, True),
    "rate": ("rate", 0, 0.99, False),
    "epochs": ("epochs", 1, 100_000, True),
    "lr": ("learning rate", 0, 100, False),
    "weight_decay": ("weight decay", 0, 1, False),
    "seed": ("seed", 0, 2**31 - 1, True),
}


def widths(project: Project, facts: Facts | None) -> list[int | str]:
    """Of the features, and after each layer. One that is not known yet is a word."""
    found: list[int | str] = [facts.features if facts else "features"]
    for layer in project.layers:
        if not layer.has_weights:
            found.append(found[-1])
        elif layer.width is None:
            found.append(len(facts.classes) if facts else "classes")
        else:
            found.append("?" if _wrong_number(layer, "width") else int(layer.width))
    return found


def problems(project: Project, facts: Facts | None) -> Iterator[Problem]:
    yield from data_problems(project.data)
    names = set(RESERVED)
    for layer in project.layers:
        yield from layer_problems(layer, names)
    weighted = [layer for layer in project.layers if layer.has_weights]
    outputs = widths(project, facts)[-1]
    if not weighted:
        yield Problem("The model has no weights to train. Add a layer, or choose a preset.")
    elif facts and outputs not in (len(facts.classes), "?"):
        yield Problem(
            f"The model ends with {outputs} numbers for each vertex, but the data has "
            f"{len(facts.classes)} classes. Clear this width, or add a layer after it.",
            weighted[-1].id,
        )
    for name in vars(project.training):
        if message := _wrong_number(project.training, name):
            yield Problem(message)


def data_problems(data: Data) -> Iterator[Problem]:
    if data.source == "generated":
        messages = (_wrong_number(data, name) for name in ("vertices", "classes", "features"))
        yield from map(Problem, filter(None, messages))
    elif data.source == "files":
        if "edges" not in data.uploads:
            yield Problem("Upload the edges: a table with a source and a target in each row.")
        try:
            reading_options(data.options)
        except ValueError as error:
            yield Problem(f"In the options: {error}.")


def layer_problems(layer: Layer, names: set[str]) -> Iterator[Problem]:
    """`names` are taken already. Those that the layer's code defines are added."""
    settings = [x for x in KINDS[layer.kind].settings if (x, layer.width) != ("width", None)]
    if wrong := [message for name in settings if (message := _wrong_number(layer, name))]:
        yield Problem(wrong[0], layer.id)
    elif layer.kind == "gat" and layer.width and layer.heads and layer.width % layer.heads:
        message = f"A width of {layer.width:g} does not divide among {layer.heads:g} heads."
        yield Problem(message, layer.id)
    if layer.kind == "custom":
        try:
            editors.check_names(layer, names)
            editors.check_all_used(layer)
        except Failure as failure:
            yield failure.problem


def _wrong_number(owner: Any, name: str) -> str | None:
    value, (label, least, most, whole) = getattr(owner, name), LIMITS[name]
    is_number = isinstance(value, int | float) and math.isfinite(value)
    if is_number and least <= value <= most and not (whole and value % 1):
        return None
    return f"Set the {label} to a {'whole ' * whole}number from {least:,} to {most:,}."


def reading_options(text: str) -> dict[str, Any]:
    """`--label-type classes --header edges=no` as keywords for `load_dataset`."""
    words, options = shlex.split(text), dict[str, Any]()
    while words:
        flag, equals, value = words.pop(0).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not flag.startswith("--") or not name.isidentifier():
            raise ValueError(f"{flag!r} is not an option such as --header")
        if name in ("features", "labels", "undirected"):
            raise ValueError(f"{flag} is set above")
        if name == "text_ids":
            options[name] = True
            continue
        if not (equals or words):
            raise ValueError(f"{flag} needs a value")
        value = value if equals else words.pop(0)
        table, equals, rest = value.partition("=")
        if equals and table in ROLES:
            known = options.get(name, {})
            known = known if isinstance(known, dict) else dict.fromkeys(ROLES, known)
            options[name] = known | {table: _typed(name, rest)}
        elif name in ("label_column", "categorical", "ignore", "unlabelled"):
            options[name] = [*options.get(name, []), value]
        else:
            options[name] = _typed(name, value)
    return options


def _typed(name: str, value: str) -> Any:
    return int(value) if name in ("skip_rows", "split_seed", "max_bytes") else value
