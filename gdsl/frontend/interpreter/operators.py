"""Python's operators on the interpreter's values."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gdsl.errors import CompileError
from gdsl.frontend.arrays import text
from gdsl.frontend.arrays.numbers import Number, is_number
from gdsl.frontend.arrays.precision import as_asked, is_wide_constant
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, is_numeric, kind_of
from gdsl.frontend.interpreter import catching, python_types
from gdsl.frontend.language.edge_arrays import EdgeArray
from gdsl.frontend.language.handles import Handle, as_id
from gdsl.frontend.language.sequences import Each, varies

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter

_NAMES = """Add:add Sub:sub Mult:mul MatMult:matmul Div:truediv FloorDiv:floordiv Mod:mod Pow:pow
    LShift:lshift RShift:rshift BitAnd:and_ BitOr:or_ BitXor:xor USub:neg UAdd:pos Invert:invert
    Eq:eq NotEq:ne Lt:lt LtE:le Gt:gt GtE:ge"""
OPERATORS = {
    getattr(ast, syntax): getattr(operator, name)
    for syntax, name in (pair.split(":") for pair in _NAMES.split())
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def operate(op: ast.AST, run: Interpreter, *operands: Any) -> Any:
    function = OPERATORS[type(op)]
    if (result := _by_users_method(run, function.__name__, operands)) is not NotImplemented:
        return result
    if isinstance(op, ast.Add) and all(isinstance(x, str) for x in operands):
        return function(*operands)  # either may be made from data
    if isinstance(op, ast.Mod) and isinstance(operands[0], str):
        given = run.for_native(operands[1], is_shown=True)
        parts = [operands[0], *(given if isinstance(given, tuple) else [given])]
        return text.formatted(operands[0] % given, parts, run.is_traced(given))
    compares = isinstance(op, ast.cmpop)
    values = [
        as_id(run.compared(x) if compares and not isinstance(x, State) else run.plain(x))
        for x in operands
    ]
    catching.numpy_may_raise()
    if any(isinstance(value, EdgeArray) for value in values):
        values = [EdgeArray(x[:]) if varies(x) else x for x in values]
        values[0] = as_tracer(values[0]) if isinstance(values[0], Number) else values[0]
        return run.made(function(*values))
    for value in values:
        equates = isinstance(value, Handle) and isinstance(op, ast.Eq | ast.NotEq)
        joins = isinstance(op, ast.Add) and all(isinstance(x, list | tuple) for x in values)
        repeats = isinstance(op, ast.Mult) and any(type(x) is int for x in values)
        if (hasattr(value, "advice") and not equates) or (
            varies(value) and not joins and not repeats
        ):
            as_tracer(value[0] if varies(value) and isinstance(value[0], Each) else value)
    _refuse_ambiguous(op, values, in_layer=run.trace.scope is not None)
    count = values[-1] if isinstance(op, ast.Mult) and isinstance(values[-1], Tracer) else None
    if isinstance(values[0], list | tuple) and count is not None and not count.ndim:
        values[-1] = operator.index(count)
    if not python_types.follows_python(values):
        return run.made(python_types.from_numpy(_result(function, values), values))
    if run.catchers and any(isinstance(x, Tracer) for x in values):
        advice = "Test for the case, as with `if d == 0`."
        catching.may_raise("This arithmetic", advice, *_errors_of(op, values[-1]))
    return run.made(function(*values))


def _result(function: Any, values: Sequence[Any]) -> Any:
    """What is computed from a constant that was cast to float64 is wide too."""
    return as_asked(function(*values), *filter(is_wide_constant, values))


def _by_users_method(run: Interpreter, name: str, operands: Sequence[Any]) -> Any:
    """An operator of the user's own class is interpreted, like any other method."""
    name, first, last = name.rstrip("_"), operands[0], operands[-1]
    attempts = [(first, name, operands[1:])]
    if len(operands) == 2:
        if type(last) is not type(first) and isinstance(last, type(first)):
            return NotImplemented  # Python knows which of the two goes first
        # Any other object on the left has its turn first, and an array may take it for an element.
        gives_way = getattr(type(last), "__array_ufunc__", True) is None
        if is_number(first) or (gives_way and is_numeric(first)):
            attempts.append((last, _MIRRORED.get(name, f"r{name}"), [first]))
    for owner, method_name, others in attempts:
        method = run.special(owner, f"__{method_name}__")
        if method and (result := run.call_with(method, *others)) is not NotImplemented:
            return result
    return NotImplemented


def _errors_of(op: ast.AST, right: Any) -> list[type[BaseException]]:
    """What Python's own numbers may raise, where NumPy's give infinity."""
    if isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
        return [ZeroDivisionError] if isinstance(right, Tracer) or not right else []
    if isinstance(op, ast.Pow):
        is_positive = not isinstance(right, Tracer) and right >= 0
        return [OverflowError] if is_positive else [ZeroDivisionError, OverflowError]
    return [ValueError] if isinstance(op, ast.LShift | ast.RShift) else []


def _refuse_ambiguous(op: ast.AST, values: list[Any], in_layer: bool) -> None:
    """Operators that mean one thing on an array and another on what Python would have here."""
    kinds = [x.python_type.__name__ for x in values if isinstance(x, Tracer) and not in_layer]
    arrays = all(getattr(x, "ndim", 0) for x in values)
    if any(kind.endswith("matrix") for kind in kinds) and (
        isinstance(op, ast.Pow) or (isinstance(op, ast.Mult) and arrays)
    ):
        raise CompileError(
            "On a `matrix`, `*` and `**` are matrix products, unlike on an array.",
            "Write `@`, or pass a `scipy.sparse.csr_array` or a plain array.",
        )
    others = [x for x in values if getattr(x, "python_type", type(x)) is not list]
    repeats = isinstance(op, ast.Mult) and all(is_number(x) and kind_of(x) != "f" for x in others)
    if "list" in kinds and (repeats or (isinstance(op, ast.Add) and not others)):
        raise CompileError(
            "On a list, `+` joins and `*` repeats, but a list of numbers is taken as an array.",
            "Pass a tuple to keep it a sequence, or a NumPy array for arithmetic.",
        )
    adds = isinstance(op, ast.Add) and any(isinstance(x, Tracer) for x in values)
    if adds and all(is_numeric(x) and kind_of(x) == "b" and not as_tracer(x).ndim for x in values):
        raise CompileError(
            "Two truth values are added, which counts them in Python but is `or` in NumPy.",
            "Write `int(a) + int(b)`, or `a or b`.",
        )
