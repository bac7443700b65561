"""The interpreter's control flow. Each method says whether execution goes on after it."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gdsl.errors import CompileError
from gdsl.frontend.arrays.scopes import Scope
from gdsl.frontend.arrays.tracer import Tracer, is_numeric
from gdsl.frontend.interpreter import catching
from gdsl.frontend.interpreter.assignments import Assignments
from gdsl.frontend.interpreter.frames import Generator
from gdsl.frontend.language import branches, literal
from gdsl.frontend.language.accumulators import Carried, escaped
from gdsl.frontend.language.branches import Path
from gdsl.frontend.language.sequences import Each, guarded

_MOST_YIELDED = 10_000
_SUBJECT = "the subject of `match`"
_MOST_UNCERTAIN_TURNS = 64  # of a `while` loop that only data can leave


class Statements(Assignments):
    def function_body(self, body: Sequence[ast.stmt]) -> Any:
        with self.trace.inside():
            ending = [self.frame.path("return")] if self.block(body) else []
            paths, functor = [*self.frame.exits, *ending], self.trace.effects.functor
            paths = functor.returned(paths) if functor else paths
            return branches.joined_value(paths, self.frame.depth)

    def block(self, body: Sequence[ast.stmt]) -> bool:
        for statement in body:
            with self.run.at(self.frame, statement.lineno):
                if getattr(self, f"_{type(statement).__name__}")(statement) is False:
                    return False
        return True

    def _Pass(self, node: ast.Pass) -> None:
        pass

    def _Yield(self, node: ast.Yield | ast.YieldFrom) -> None:
        value, frame = node.value and self.value(node.value), self.frame
        items = [value] if isinstance(node, ast.Yield) else self.run.items(value)
        frame.yielded += [guarded(item, self.trace.control[frame.depth :]) for item in items]
        if len(frame.yielded) > _MOST_YIELDED:
            raise CompileError("This generator does not end.", "Give it a last item.")

    _YieldFrom = _Yield

    def _Match(self, node: ast.Match) -> bool:
        """As a chain of `if`s on a variable that holds the subject."""
        self.frame.variables[_SUBJECT], chain = self.value(node.subject), list[ast.stmt]()
        for case in reversed(node.cases):
            test = _test_of(case.pattern)
            test = ast.BoolOp(ast.And(), [test, case.guard]) if case.guard else test
            chain = [ast.copy_location(ast.If(test, case.body, chain), case.pattern)]
            ast.fix_missing_locations(chain[0])
        return self.block(chain)

    def _Return(self, node: ast.Return) -> bool:
        if any(self.frame.edge_loops):
            raise _leaves_edge_loop("return")
        self.frame.exits.append(self.frame.path("return", node.value and self.value(node.value)))
        return False

    def _Break(self, node: ast.Break) -> bool:
        if self.frame.edge_loops[-1]:
            raise _leaves_edge_loop("break")
        self.frame.exits.append(self.frame.path("break"))
        return False

    def _Continue(self, node: ast.Continue) -> bool:
        self.frame.exits.append(self.frame.path("continue"))
        return False

    def _If(self, node: ast.If) -> bool:
        condition = self.run.truth(self.value(node.test))
        if isinstance(condition, bool):
            return self.block(node.body if condition else node.orelse)
        frame, paths = self.frame, []
        before, exits = dict(frame.variables), len(frame.exits)
        for taken, body in ((condition, node.body), (~condition, node.orelse)):
            frame.variables = dict(before)
            with self.trace.inside(taken):
                paths += [frame.path("end")] if self.block(body) else []
        return self._rejoin(paths, len(self.trace.control), complete=len(frame.exits) == exits)

    def _rejoin(self, paths: Sequence[Path], depth: int, complete: bool) -> bool:
        """Go on from where `paths` end: unless they are `complete`, only if one was taken."""
        del self.trace.control[depth:]
        if not paths:
            return False
        if len(paths) > 1:
            paths = [self._with_carried_read(path, paths) for path in paths]
        self.frame.variables = branches.joined_variables(paths, depth)
        if not complete and len(paths) == 1:
            self.trace.control.extend(paths[0].control[depth:])
        elif not complete:
            self.trace.control.append(
                functools.reduce(operator.or_, (p.taken(depth) for p in paths))
            )
        return True

    @staticmethod
    def _with_carried_read(path: Path, paths: Sequence[Path]) -> Path:
        """Leaving an accumulator alone on one path is a use of its old value."""
        variables = dict(path.variables)
        for name, value in variables.items():
            if isinstance(value, Carried) and any(
                p.variables.get(name) is not value for p in paths
            ):
                try:
                    variables[name] = value.read()
                except CompileError as error:
                    variables[name] = branches.Unusable(error)
        return path._replace(variables=variables)

    def _take_exits(self, kind: str, first: int) -> list[Path]:
        exits = self.frame.exits
        taken = [path for path in exits[first:] if path.kind == kind]
        exits[first:] = [path for path in exits[first:] if path.kind != kind]
        return taken

    def _turn(self, body: Sequence[ast.stmt]) -> bool:
        """One turn of a loop."""
        frame, depth, exits = self.frame, len(self.trace.control), len(self.frame.exits)
        ending = [frame.path("end")] if self.block(body) else []
        paths = [*self._take_exits("continue", exits), *ending]
        return self._rejoin(paths, depth, complete=len(frame.exits) == exits)

    def _loop(self, node: ast.For | ast.While, turns: Iterator[Callable[[], bool]]) -> bool:
        frame, depth, exits = self.frame, len(self.trace.control), len(self.frame.exits)
        frame.edge_loops.append(None)
        goes_on = all(turn() for turn in turns)
        frame.edge_loops.pop()
        breaks = self._take_exits("break", exits)
        ending = [frame.path("end")] if goes_on and self.block(node.orelse) else []
        return self._rejoin([*breaks, *ending], depth, complete=len(frame.exits) == exits)

    def _While(self, node: ast.While) -> bool:
        def turns() -> Iterator[Callable[[], bool]]:
            depth = len(self.trace.control)
            while (truth := self.run.truth(self.value(node.test))) is not False:
                if truth is not True or len(self.trace.control) > depth + _MOST_UNCERTAIN_TURNS:
                    raise CompileError(
                        "This `while` loop runs a number of times that depends on the data.",
                        "Loop over a fixed `range`, and `break` or use `np.where` inside it.",
                    )
                yield functools.partial(self._turn, node.body)

        return self._loop(node, turns())

    def _For(self, node: ast.For) -> bool:
        iterable = self.value(node.iter)
        changed = _assigned_names(node, self.frame.variables)
        if isinstance(iterable, Generator) and (late := iterable.reads.intersection(changed)):
            raise CompileError(
                f"The loop changes `{min(late)}`, which the generator that it runs over reads.",
                "Make a list of the generator first, or rename the variable.",
            )
        items = self.run.items(iterable)
        if type(iterable) is list and id(iterable) not in self.run.captures.origins:
            items = iterable  # it may grow on the way
        return self._loop(node, (functools.partial(self._for_item, node, item) for item in items))

    def _for_item(self, node: ast.For, item: Any) -> bool:
        if not isinstance(item, Each):
            self.assign(node.target, item)
            return self._turn(node.body)
        frame, depth = self.frame, len(self.trace.control)
        before = dict(frame.variables)
        frame.edge_loops.append(item)
        with item.entered() as each:
            if each.loop:
                self._edge_loop(node, each.value, each.loop, each.conditions)
            else:
                self._for_item(node, each.value)
                inside = Path("end", tuple(self.trace.control), frame.variables)
        frame.edge_loops.pop()
        return bool(item.loop) or self._rejoin([inside, Path("end", (), before)], depth, True)

    def _edge_loop(self, node: ast.For, value: Any, loop: Scope, filters: Sequence[Tracer]) -> None:
        frame = self.frame
        names, old = _assigned_names(node, frame.variables), frame.variables
        carried = {
            name: Carried(name, old[name], loop)
            for name in names
            if name in old and name not in frame.declared
        }
        frame.variables = old | carried
        self._for_item(node, value)
        for name in names:
            if name in carried:
                frame.write(name, after := carried[name].after(frame.variables.get(name), filters))
                if isinstance(after, Tracer):
                    literal.note_shape((frame.file.name, node.lineno, name), after)
            elif name not in frame.declared:
                frame.variables[name] = escaped(name)

    def _Assert(self, node: ast.Assert) -> None:
        truth = self.run.truth(self.value(node.test))
        if truth is not True:
            with self.trace.inside(*filter(lambda x: isinstance(x, Tracer), [truth])):
                self._raise(AssertionError(*([self.value(node.msg)] if node.msg else [])))

    def _Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            raise
        error = self.value(node.exc)
        self._raise(error() if isinstance(error, type) else error)

    def _raise(self, error: BaseException) -> None:
        if any(isinstance(entry, Tracer) for entry in self.trace.control):
            raise CompileError(
                "A compiled function cannot raise or assert depending on the data.",
                "Check the arrays before the call, or return a flag.",
            )
        self.run.raised_on_purpose.append(error)
        raise error

    def _With(self, node: ast.With) -> bool:
        depth, errors = len(self.trace.control), []
        with contextlib.ExitStack() as contexts:
            try:
                for item in node.items:
                    manager = self.run.plain(self.value(item.context_expr))
                    contexts.enter_context(self.run.catching(catching.of_manager(manager)))
                    entered = contexts.enter_context(manager)
                    if item.optional_vars:
                        self.assign(item.optional_vars, entered)
                return self.block(node.body)
            except Exception as error:
                errors.append(error)
                raise
        for swallowed in errors:
            catching.require_catchable(swallowed, depth)
        del self.trace.control[depth:]
        return True

    def _Try(self, node: ast.Try) -> bool:
        state = len(self.trace.control), len(self.frame.exits)
        parts = (part for line in node.body for part in ast.walk(line))
        if (
            node.handlers
            and self.trace.scope
            and any(isinstance(x, ast.comprehension) for x in parts)
        ):
            raise CompileError(
                "A reduction over edges never raises, so this `except` would be passed over.",
                "Test for the case instead, as with `if v.in_degree == 0`.",
            )
        # A handler that raises again gives no result, so none is wrong without it.
        waiting = [
            functools.partial(self.value, h.type) if h.type else lambda: BaseException
            for h in node.handlers
            if not isinstance(h.body[-1], ast.Raise)
        ]
        try:
            with self.run.catching(waiting):
                goes_on = self.block(node.body)
        except CompileError:
            raise
        except Exception as error:
            handler = next(
                (h for h in node.handlers if not h.type or isinstance(error, self.value(h.type))),
                None,
            )
            if handler is None:
                raise
            catching.require_catchable(error, state[0])
            if any(
                isinstance(part, ast.For | ast.If) for line in node.body for part in ast.walk(line)
            ):
                raise CompileError(
                    f"A loop or a branch was left by {error!r}.", "Test for the case instead."
                ) from error
            del self.trace.control[state[0] :], self.frame.exits[state[1] :]
            if handler.name:
                self.frame.write(handler.name, error)
            goes_on = self.block(handler.body)
        else:
            goes_on = goes_on and self.block(node.orelse)
        finally:
            finished = self.block(node.finalbody)
        return goes_on and finished


def _test_of(pattern: Any) -> ast.expr:
    subject = ast.Name(_SUBJECT, ast.Load())
    if isinstance(pattern, ast.MatchOr):
        return ast.BoolOp(ast.Or(), list(map(_test_of, pattern.patterns)))
    if isinstance(pattern, ast.MatchValue):
        return ast.Compare(subject, [ast.Eq()], [pattern.value])
    if isinstance(pattern, ast.MatchSingleton):
        return ast.Compare(subject, [ast.Is()], [ast.Constant(pattern.value)])
    bound = ast.NamedExpr(ast.Name(pattern.name or _SUBJECT, ast.Store()), subject)
    test = _test_of(pattern.pattern) if pattern.pattern else ast.Constant(True)
    return ast.Subscript(ast.Tuple([bound, test], ast.Load()), ast.Constant(1), ast.Load())


def _assigned_names(loop: ast.For, variables: dict[str, Any]) -> list[str]:
    """The names that a loop rebinds. A list that it only extends is not among them."""
    names: dict[str, None] = {}
    pending: list[ast.AST] = [loop.target, *loop.body]
    while pending:
        node = pending.pop()
        base: Any = node.target if isinstance(node, ast.AugAssign) else node
        if isinstance(base, ast.Name | ast.Subscript) and not isinstance(base.ctx, ast.Load):
            while isinstance(base, ast.Subscript):
                base = base.value
            old = variables.get(getattr(base, "id", ""))
            if isinstance(node, ast.Name) or is_numeric(old) or isinstance(old, Carried):
                names[base.id] = None
        if isinstance(node, ast.FunctionDef):
            names[node.name] = None
        elif isinstance(node, ast.AugAssign) and isinstance(
            variables.get(getattr(node.target, "id", "")), list
        ):
            pending.append(node.value)
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            pending.extend(ast.iter_child_nodes(node))
    return list(names)


def _leaves_edge_loop(keyword: str) -> CompileError:
    return CompileError(
        f"`{keyword}` inside an edge loop would make the result depend on the order of the edges.",
        "Filter with `if` or `continue`, or use `any(...)`, `gdsl.max` or `max(..., key=...)`.",
    )
