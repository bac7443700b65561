"""What can be found wrong with a project without running any of its code."""

from __future__ import annotations

import ast
import math
import shlex
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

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
EDITORS = ("forward", "backward")
# What the script defines after the user's code, which would replace the user's own.
RESERVED = frozenset(
    "Custom EPOCHS HERE accuracies build_model load_data main prepare step train".split()
)


class Problem(NamedTuple):
    message: str
    layer: int | None = None  # its id
    editor: str | None = None
    line: int | None = None


class Failure(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.message)
        self.problem = problem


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
            _check_names(layer, names)
            function_of(layer)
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


def parsed(layer: Layer, editor: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(getattr(layer, editor))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        message = f"{type(error).__name__}: {getattr(error, 'msg', error)}"
        line = getattr(error, "lineno", None) or 1
        raise Failure(Problem(message, layer.id, editor, line)) from None


def function_of(layer: Layer) -> ast.FunctionDef:
    """The last `@gdsl.vertex` function is the layer. Any before it are its helpers."""
    marked = [
        node
        for node in parsed(layer, "forward").body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(mark) == "gdsl.vertex" for mark in node.decorator_list)
    ]
    if not marked:
        message = "Write a function of `(v, x)`, with `@gdsl.vertex` on the line above it."
        raise Failure(Problem(message, layer.id, "forward", 1))
    if len(marked[-1].args.args) < 2:
        message = "The function takes the vertex and the features, and then any weights."
        raise Failure(Problem(message, layer.id, "forward", marked[-1].lineno))
    return marked[-1]


def weight_names(function: ast.FunctionDef) -> list[str]:
    """The arguments after `(v, x)` that have no default."""
    arguments = function.args.args
    return [each.arg for each in arguments[2 : len(arguments) - len(function.args.defaults)]]


def line_of_rule(layer: Layer, argument: str) -> int | None:
    """Where the backward editor defines the gradient for `argument`."""
    for node in parsed(layer, "backward").body:
        marks = node.decorator_list if isinstance(node, ast.FunctionDef) else []
        if any(ast.unparse(mark).endswith(f".backward({argument!r})") for mark in marks):
            return node.lineno
    return None


def _check_names(layer: Layer, taken: set[str]) -> None:
    """All layers share one script, where a second use of a name would replace the first."""
    own: dict[str, tuple[str, int]] = {}
    for editor in EDITORS:
        for statement in parsed(layer, editor).body:
            own |= {name: (editor, statement.lineno) for name in _names_set_by(statement)}
    for name in sorted(own.keys() & taken - {"_"}):
        owner = "The script" if name in RESERVED else "An earlier layer"
        message = f"{owner} already uses the name `{name}`. Choose another."
        raise Failure(Problem(message, layer.id, *own[name]))
    taken.update(own)


def _names_set_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    targets = getattr(statement, "targets", None) or [getattr(statement, "target", ast.Pass())]
    names = (node for target in targets for node in ast.walk(target))
    return [x.id for x in names if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
