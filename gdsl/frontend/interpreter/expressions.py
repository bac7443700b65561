"""The interpreter's expressions."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gdsl.errors import ArgumentError, CompileError
from gdsl.frontend.arrays import text
from gdsl.frontend.arrays.numbers import is_number
from gdsl.frontend.arrays.tracer import Tracer, as_tracer, is_numeric, kind_of
from gdsl.frontend.interpreter import identity, lookups, operators, python_types
from gdsl.frontend.interpreter.frames import Closure, Frame, Generator
from gdsl.frontend.language import sequences
from gdsl.frontend.language.accumulators import escaped, order_dependent
from gdsl.frontend.language.branches import select, usable
from gdsl.frontend.language.sequences import Each, Edges, varies

if TYPE_CHECKING:
    from gdsl.frontend.interpreter.calls import Interpreter


class Expressions:
    """Evaluates in one frame. There is a method for each kind of syntax node."""

    def __init__(self, interpreter: Interpreter, frame: Frame) -> None:
        self.run, self.frame, self.trace = interpreter, frame, interpreter.trace

    def value(self, node: ast.expr) -> Any:
        with self.run.at(self.frame, node.lineno):
            return getattr(self, f"_{type(node).__name__}")(node)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.write(target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, self.run.fixed_items(value, "Unpacking"))
        else:
            self.assign_into(target, value)

    def assign_into(self, target: ast.expr, value: Any) -> None:
        raise CompileError("A comprehension can only assign to names.", "Use a plain name.")

    def _unpack(self, targets: Sequence[ast.expr], items: list[Any]) -> None:
        for i, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(items) >= len(targets) - 1:
                end = len(items) - (len(targets) - i - 1)
                items = [*items[:i], self.run.made(items[i:end]), *items[end:]]
        if len(items) != len(targets):
            raise ValueError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def operate(self, op: ast.AST, *operands: Any) -> Any:
        return operators.operate(op, self.run, *operands)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.frame.read(node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        frame, name = self.frame, node.target.id
        while frame.is_comprehension and frame.parent:
            frame = frame.parent
        if frame is not self.frame and self.frame.edge_loops:
            if any(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node.value)):
                raise order_dependent(name)
            frame.variables[name], frame = escaped(name), self.frame
        value = self.value(node.value)
        frame.write(name, value)
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.run.attribute(self.value(node.value), self.frame.mangled(node.attr))

    def _Subscript(self, node: ast.Subscript) -> Any:
        owner = self.value(node.value)
        if isinstance(node.value, ast.Name) and (owner is None or is_number(owner)):
            shown = getattr(owner, "example", owner)
            raise ArgumentError(
                f"`{node.value.id}` is indexed, but it is {shown}.", "Pass an array."
            )
        return self.run.subscript(owner, self.value(node.slice))

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, self.value(node.left), self.value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negated(self.run.truth(self.value(node.operand)))
        return self.operate(node.op, self.value(node.operand))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        operands = [functools.partial(self.value, operand) for operand in node.values]
        return self._short_circuit(isinstance(node.op, ast.And), operands)

    def _short_circuit(self, is_and: bool, operands: Sequence[Callable[[], Any]]) -> Any:
        first = operands[0]()
        if len(operands) == 1:
            return first
        truth = self.run.truth(first)
        goes_on = truth if is_and else negated(truth)
        if isinstance(goes_on, bool):
            return self._short_circuit(is_and, operands[1:]) if goes_on else first
        with self.trace.inside(goes_on):
            rest = self._short_circuit(is_and, operands[1:])
        if varies(first) and not isinstance(rest, list):
            first = truth
        if is_numeric(rest) and is_numeric(first) and kind_of(rest) == kind_of(first) == "b":
            return first & rest if is_and else first | rest
        return usable(select(goes_on, rest, first))

    def _IfExp(self, node: ast.IfExp) -> Any:
        condition = self.run.truth(self.value(node.test))
        if isinstance(condition, bool):
            return self.value(node.body if condition else node.orelse)
        sides = []
        for taken, side in ((condition, node.body), (~condition, node.orelse)):
            with self.trace.inside(taken):
                sides.append(self.value(side))
        return usable(select(condition, *sides))

    def _Compare(self, node: ast.Compare) -> Any:
        match node:
            case ast.Compare(ast.Call(ast.Name("type") as name, [arg], []), [op], [right]) if (
                self.value(name) is type and not isinstance(arg, ast.Starred)
            ):
                return self._type_test(self.value(arg), op, self.value(right))
        values = [self.value(node.left)]

        def link(op: ast.cmpop, right: ast.expr) -> Any:
            values.append(self.value(right))
            return self._compare(op, *values[-2:])

        links = [functools.partial(link, *pair) for pair in zip(node.ops, node.comparators)]
        return self._short_circuit(True, links)

    def _type_test(self, value: Any, op: ast.cmpop, other: Any) -> Any:
        """`type(a) is tuple` has an answer even where `type(a)` has none."""
        if not isinstance(value, Tracer):
            return self._compare(op, self.run.call_with(type, value), other)
        return python_types.answer(value, lambda kind: self._compare(op, kind, other), "`type`")

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            return identity.identical(left, right) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            found = lookups.contains(self.run, right, left)
            return found if isinstance(op, ast.In) else negated(found)
        return self.operate(op, left, right)

    def _Call(self, node: ast.Call) -> Any:
        function = self.value(node.func)
        args = self._sequence(node.args)
        if function is zip and varies(args):
            return sequences.unzipped(args)
        if varies(args):
            as_tracer(next(arg for arg in args if isinstance(arg, Each)))
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else self.run.plain(value)
        if function is super and not args:
            args = [
                self.frame.read(name)
                for name in ("__class__", self.frame.function.__code__.co_varnames[0])
            ]
        self.run.call_site = self.frame.file.name, node.end_lineno, node.end_col_offset
        return self.run.call(function, args, keywords)

    def _sequence(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            starred = isinstance(node, ast.Starred)
            items += self.run.items(self.value(node.value)) if starred else [self.value(node)]  # type: ignore[attr-defined]
        return items

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._sequence(node.elts))

    def _List(self, node: ast.List) -> list[Any]:
        return self.run.made(self._sequence(node.elts))

    def _Set(self, node: ast.Set) -> set[Any]:
        return self._set_of(self._sequence(node.elts))

    def _set_of(self, items: list[Any]) -> set[Any]:
        return self.run.made(set(map(self.run.hashed, self.run.fixed_items(items, "A set"))))

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        made: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            if key:
                made |= {self.run.hashed(self.value(key)): self.value(value)}
            else:
                made |= self.run.plain(self.value(value))
        return self.run.made(made)

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.value, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.value(node.value)
        if node.conversion != -1:
            value = self.run.call_with({114: repr, 115: str, 97: ascii}[node.conversion], value)
        spec = self.value(node.format_spec) if node.format_spec else ""
        text.require_known(spec)
        return self.run.call_with(format, value, spec)

    def _Lambda(self, node: ast.Lambda | ast.FunctionDef) -> Closure:
        arguments = node.args
        positional = [*arguments.posonlyargs, *arguments.args][::-1]
        pairs = [
            *zip(positional, arguments.defaults[::-1]),
            *zip(arguments.kwonlyargs, arguments.kw_defaults),
        ]
        return Closure(node, self.frame, {arg.arg: self.value(x) for arg, x in pairs if x})

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Generator:
        first = self.value(node.generators[0].iter)
        names = [part for part in ast.walk(node) if isinstance(part, ast.Name)]
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        run = functools.partial(self._comprehend, node.elt, node.generators, first)
        return Generator(run, {name.id for name in names} - own)

    def _ListComp(self, node: ast.ListComp | ast.SetComp) -> list[Any]:
        items = self._comprehend(node.elt, node.generators, self.value(node.generators[0].iter))
        return self.run.made(Edges(items) if varies(items) else items)

    def _SetComp(self, node: ast.SetComp) -> set[Any]:
        return self._set_of(self._ListComp(node))

    def _DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        pair = ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
        pairs = self._comprehend(pair, node.generators, self.value(node.generators[0].iter))
        if varies(items := self.run.items(pairs)):
            raise CompileError(
                "A dict needs a fixed number of items, but this one has an item for each edge.",
                "Make a list, `s = [... for e in v.in_edges]`, and loop over `zip(s, v.in_edges)`.",
            )
        return self.run.made({self.run.hashed(key): value for key, value in items})

    def _comprehend(
        self, element: ast.expr, clauses: Sequence[ast.comprehension], first: Any
    ) -> list[Any]:
        control, outer = self.trace.control, self.frame
        frame = Frame(outer.function, outer.file, outer.name, len(control), outer, True)
        inner, results = Expressions(self.run, frame), []

        def visit(level: int, item: Any) -> None:
            if isinstance(item, Each):
                with item.entered() as each:
                    frame.edge_loops.append(item)
                    visit(level, each.value)
                    frame.edge_loops.pop()
                return
            inner.assign(clauses[level].target, item)
            with self.trace.inside():
                for test in clauses[level].ifs:
                    if (passes := self.run.truth(inner.value(test))) is False:
                        return
                    control.extend([] if passes is True else [passes])
                if level + 1 == len(clauses):
                    results.append(sequences.guarded(inner.value(element), control[frame.depth :]))
                    return
                for following in self.run.items(inner.value(clauses[level + 1].iter)):
                    visit(level + 1, following)

        with self.run.at(outer, element.lineno):
            for item in self.run.items(first):
                visit(0, item)
        return results


def negated(truth: Any) -> Any:
    return ~truth if isinstance(truth, Tracer) else not truth
