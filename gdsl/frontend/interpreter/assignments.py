"""The interpreter's statements that bind a name or change an object."""

from __future__ import annotations

import ast
import copy
import functools
import operator
from typing import Any

import numpy as np

from gdsl.errors import ArgumentError, CompileError
from gdsl.frontend.arrays import aliasing, casts, indexing, scatter
from gdsl.frontend.arrays.context import current
from gdsl.frontend.arrays.state import State
from gdsl.frontend.arrays.tracer import Tracer
from gdsl.frontend.interpreter.expressions import Expressions
from gdsl.frontend.interpreter.operators import OPERATORS
from gdsl.frontend.language import branches


class Assignments(Expressions):
    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.frame.declared |= dict.fromkeys(node.names, type(node).__name__.lower())

    _Nonlocal = _Global

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            module = self.run.captures.imported(alias.name)
            parts = alias.name.split(".")[1:] if alias.asname else []
            bound = alias.asname or alias.name.partition(".")[0]
            self.frame.write(bound, functools.reduce(self.run.attribute, parts, module))

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        names = [alias.name for alias in node.names]
        within = self.frame.function.__globals__
        module = self.run.captures.imported(node.module or "", within, names, node.level)
        for alias in node.names:
            try:
                value = self.run.attribute(module, alias.name)
            except AttributeError:
                problem = f"cannot import name {alias.name!r} from {module.__name__!r}"
                raise ImportError(problem, name=module.__name__) from None
            self.frame.write(alias.asname or alias.name, value)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators, function = list(map(self.value, node.decorator_list)), self._Lambda(node)
        for decorator in reversed(decorators):
            function = self.run.call_with(decorator, function)
        self.frame.write(node.name, function)

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self.run.before_change(container := self.value(target.value))
                del container[self.run.hashed(self.value(target.slice))]
            elif isinstance(target, ast.Name):
                del self.frame.variables[target.id]
            else:
                raise CompileError(
                    "Only a name or an item can be deleted here.", "Remove the `del`."
                )

    def _Expr(self, node: ast.Expr) -> None:
        """`np.add.at(out, ids, values)` is an assignment to `out`."""
        match node.value:
            case ast.Call(
                ast.Attribute(ast.Attribute(ast.Name()) as owner, "at"),
                [ast.Name() as name, *_],
                [],
            ) if isinstance(ufunc := self.value(owner), np.ufunc):
                args = self._sequence(node.value.args)
                if len(args) == 3 and self.run.is_traced(args) and not isinstance(args[0], State):
                    new = scatter.scattered(ufunc, *map(self.run.plain, args))
                    self._replace(name, args[0], new)
                else:
                    self.run.call_with(ufunc.at, *args)
            case _:
                self.value(node.value)

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        if isinstance(target := node.target, ast.Subscript):  # its key is evaluated only once
            key = ast.copy_location(ast.Constant(self.value(target.slice)), target)
            target = ast.copy_location(ast.Subscript(target.value, key, ast.Store()), target)
            node = ast.AugAssign(target, node.op, node.value)
        old, other = self.value(_loaded(node.target)), self.value(node.value)
        functor = self.trace.effects.functor
        if functor and isinstance(target, ast.Subscript) and functor.owns(self.value(target.value)):
            self.assign(target, self.operate(node.op, old, other))
        elif isinstance(old, list) and isinstance(node.op, ast.Add):
            self.run.call_with(self.run.attribute(old, "extend"), other)
        elif isinstance(old, State):
            old.value = self.operate(node.op, old, other)
        elif isinstance(node.target, ast.Attribute) and isinstance(
            self.value(node.target.value), State
        ):
            self.assign(node.target, self.operate(node.op, old, other))
        elif isinstance(old, list | dict | set):
            self.run.before_change(old)
            getattr(operator, f"i{OPERATORS[type(node.op)].__name__.rstrip('_')}")(
                old, self.run.plain(other)
            )
        elif not self._added_into_part(node, other):
            self._replace(node.target, old, self.operate(node.op, old, other))

    def _added_into_part(self, node: ast.AugAssign, term: Any) -> bool:
        """`out[k] += term` as a sum with the whole of `out`, so that a loop can accumulate it."""
        target = node.target
        if not isinstance(target, ast.Subscript) or not isinstance(node.op, ast.Add | ast.Sub):
            return False
        whole = self.value(target.value)
        if not isinstance(whole, Tracer) or whole.rows:
            return False
        zeros, key = np.zeros(whole.example_shape), self.run.plain(self.value(target.slice))
        dtype = casts.receiving(whole, term).dtype
        spread = indexing.with_item(zeros, key, self.run.plain(term)).astype(dtype)
        self._replace(target.value, whole, self.operate(node.op, whole, spread))
        return True

    def assign_into(self, target: ast.expr, value: Any) -> None:
        assert isinstance(target, ast.Attribute | ast.Subscript)
        owner = self.value(target.value)
        if isinstance(target, ast.Attribute):
            self.run.set_attribute(owner, self.frame.mangled(target.attr), value)
        elif (functor := self.trace.effects.functor) and functor.owns(owner):
            functor.update("store", owner, self.value(target.slice), value)
        elif isinstance(owner, State):
            owner.value = indexing.with_item(owner, self.value(target.slice), value)
        elif isinstance(owner, Tracer | np.ndarray):
            _refuse_argument(owner)
            key, value = self.run.plain(self.value(target.slice)), self.run.plain(value)
            if isinstance(owner, np.ndarray) and not self.run.is_traced([key, value]):
                new: Any = owner.copy()
                new[key] = value
            else:
                new = indexing.with_item(owner, key, value)
            self._replace(target.value, owner, new)
        else:
            self.run.set_item(owner, self.value(target.slice), value)

    def _replace(self, target: ast.expr, old: Any, new: Any) -> None:
        """Python would change an array in place. We rebind it, and forbid its other names."""
        in_place = isinstance(old, Tracer | np.ndarray) and old.ndim
        if in_place:
            _refuse_argument(old)
        self.assign(target, new)
        if in_place:
            variable = self.frame, getattr(target, "id", None)
            self.trace.effects.overwrite(aliasing.memory_of(old), variable)
        for frame in dict.fromkeys([*self.run.frames, self.frame]) if in_place else ():
            for name, value in frame.variables.items():
                if aliasing.shares_memory(value, old):
                    frame.variables[name] = branches.unusable(
                        f"`{name}` shares its memory with an array that is changed in place here.",
                        "Write `a = a + b` instead of `a += b`, or copy the array first.",
                    )


def _loaded(target: ast.expr) -> ast.expr:
    loaded = copy.copy(target)
    loaded.ctx = ast.Load()  # type: ignore[attr-defined]
    return loaded


def _refuse_argument(array: Any) -> None:
    if isinstance(array, Tracer) and array.argument and current().effects.functor:
        raise ArgumentError(
            f"This changes `{array.argument}` as a whole, or through a row that was read from it.",
            f"Give the whole index, as in `{array.argument}[v, k] = ...`, or use an atomic.",
        )
    if isinstance(array, Tracer) and array.argument:
        raise CompileError(
            f"This writes to the argument `{array.argument}`.",
            "A function's only effect is its result. Write `a = a + b` instead of `a += b`, or "
            "start from a copy.",
        )
