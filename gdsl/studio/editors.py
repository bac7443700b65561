"""Reading the code in a layer's two editors, without running it."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from gdsl.studio.project import BACKWARD, BLANK_BACKWARD, FORWARD, Layer

_RULE = re.compile(r"(\w+)\.backward\((?:name=)?'(\w+)'\)")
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


def backward_template(layer: Layer) -> str:
    """The right backward for the first example, and else a blank one with the layer's arguments."""
    try:
        function = function_of(layer)
    except Failure:
        return BACKWARD.format(name="my_layer")
    if ast.unparse(function) == ast.unparse(ast.parse(FORWARD.format(name=function.name))):
        return BACKWARD.format(name=function.name)
    v, x, *_ = names = [each.arg for each in function.args.args]
    arguments = ast.unparse(function.args).partition(", ")[2]
    grad = "grad_out" if "grad" in names else "grad"
    return BLANK_BACKWARD.format(name=function.name, v=v, x=x, grad=grad, arguments=arguments)


class Definition(NamedTuple):
    editor: str
    node: ast.FunctionDef
    rule_for: tuple[str, str] | None  # a function and its argument, from `@f.backward("x")`


def _definitions(layer: Layer) -> Iterator[Definition]:
    for editor in EDITORS:
        for node in parsed(layer, editor).body:
            if isinstance(node, ast.FunctionDef):
                marks = (_RULE.fullmatch(ast.unparse(mark)) for mark in node.decorator_list)
                yield Definition(editor, node, next(((x[1], x[2]) for x in marks if x), None))


def has_own_gradient(layer: Layer) -> bool:
    """However it is registered, and in whichever editor."""
    nodes = (node for editor in EDITORS for node in ast.walk(parsed(layer, editor)))
    return any(isinstance(node, ast.Attribute) and node.attr == "backward" for node in nodes)


def place_of_rule(layer: Layer, argument: str) -> tuple[str, int] | None:
    """The editor and the line that define the gradient for `argument`."""
    rules = (x for x in _definitions(layer) if x.rule_for and x.rule_for[1] == argument)
    return next(((rule.editor, rule.node.lineno) for rule in rules), None)


def check_all_used(layer: Layer) -> None:
    """A backward that never runs would pass the check of the gradient, which is then derived."""
    main, found = function_of(layer), list(_definitions(layer))
    code = [node for editor in EDITORS for node in parsed(layer, editor).body]
    used = {main.name}.union(*(_names_in(x) for x in code if not isinstance(x, ast.FunctionDef)))
    rules = {each.rule_for: each for each in found}  # a later one replaces an earlier

    def is_used(each: Definition) -> bool:
        if each.rule_for:
            return each.rule_for[0] in used and rules[each.rule_for] is each
        return each.node.name in used

    for _ in found:
        used.update(*[_names_in(each.node) for each in found if is_used(each)])
    for each in found:
        takes_grad = any(x.arg == "grad" for x in each.node.args.args[1:2])
        if (each.editor == "backward" or each.rule_for or takes_grad) and not is_used(each):
            mark = f'@{main.name}.backward("{main.args.args[1].arg}")'
            advice = "Remove it." if each.rule_for else f"Put `{mark}` above it, or remove it."
            message = f"The function `{each.node.name}` is unused. {advice}"
            raise Failure(Problem(message, layer.id, each.editor, each.node.lineno))


def _names_in(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def check_names(layer: Layer, taken: set[str]) -> None:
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
