"""A seeded generator of programs in the language, as Python source.

Every program has a finite result and gradient, though much that it does not use is infinite or NaN:
branches not taken, filtered edges, and the rows of vertices that no edge reads. Thresholds are odd
numbers, so that no comparison hangs on rounding.

Half of the programs also have awkward numbers: integers of several types, timestamps, casts to
float64, and floats with a large common offset. They use them in ways that NumPy gets right.
"""

from __future__ import annotations

import math
import random
from typing import NamedTuple

Shape = tuple[int, ...]

_HEADER = "import math\n\nimport numpy as np\n\nimport gdsl\nfrom gdsl import nn\n"
_WIDTHS = (1, 2, 3, 4, 5, 8, 15, 16, 17, 33, 70, 257, 300)
_LARGEST_ROW, _LARGEST_WEIGHT = 700, 6000
KINDS = 3
_DIFFERENTIABLE = ("normal", "weight", "positive at src", "positive at dst", "offset")
EPOCH = 1_700_000_000  # "times" lie within 100 of it
INTEGER_TYPES = ("int64", "int32", "int16", "int8", "uint8", "uint32", "bool")

# The operands are small enough that none of these leaves its type.
_OF_ONE_TYPE = ("{0}", "{0}", "({0} * {1})", "({0} | {1})", "np.maximum({0}, {1})", "({0} * 3)")
_ON_INTEGERS = (
    "{} + {}", "{} - {}", "{} * {} % 7", "{} // (abs({}) + 1)", "np.minimum({}, -{})",
    "np.where({} > 1, {}, -2)",
)  # fmt: skip
_ON_TIMES = (
    "({0} - {1}) / 50", "{0} / 50 - {1} / 50", f"({EPOCH + 40.5} - {{0}}) / 50",
    "np.sin({0}.astype(np.float64) * 0.25)", f"np.where({{0}} > {EPOCH + 40.5}, 0.7, -0.3)",
    "{0} % 7.5 / 5", "np.log({0}) / 20", "np.floor({0} / 8) % 3",
)  # fmt: skip

_UNARY = (
    "-{}", "np.tanh({})", "np.sin({})", "np.cos({})", "nn.sigmoid({})", "nn.relu({} - 0.0731)",
    "nn.leaky_relu({} + 0.0419, 0.2)", "nn.elu({})", "abs({} - 0.0613)", "np.exp(np.tanh({}))",
    "np.expm1(np.sin({}))", "np.log1p({} ** 2)", "np.sqrt(1 + {} ** 2)", "np.arctan({})",
    "(1.5 + np.tanh({})) ** -1.5", "(1.5 + np.sin({})) ** 0.7", "np.clip({}, -0.437, 0.613)",
    "{} * 0.7", "{} / 3", "1 - {}", "{} * 1 + 0",
)  # fmt: skip
_BINARY = (
    "{} + {}", "{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} * {}", "{} / (1 + {} ** 2)",
    "np.maximum({}, {} + 0.0317)", "np.minimum({}, {} - 0.0293)", "np.logaddexp({}, {})",
)  # fmt: skip
_REDUCTIONS = (
    "sum({})", "sum({})", "sum({})", "gdsl.mean({})", "gdsl.mean({})", "gdsl.max({})",
    "gdsl.min({})", "gdsl.var({})", "gdsl.std({})", "np.maximum(gdsl.logsumexp({}), -3.17)",
)  # fmt: skip
# A combination, the message that suits it, its identity, and what makes the result finite.
_CUSTOM = (
    ("lambda a, b: a + b", "{}", "0.0", "{}"),
    ("lambda a, b: a + b - a * b", "0.01 * np.tanh({})", "0.0", "np.tanh({})"),
    ("np.maximum", "{}", "-math.inf", "np.maximum({}, -2.93)"),
    ("lambda a, b: np.sqrt(a * a + b * b)", "1.5 + np.tanh({})", "0.0", "{}"),
)


class Argument(NamedTuple):
    """`rows` is "V", "E" or "" for an array used whole. `holds` says how to fill it."""

    rows: str
    shape: Shape
    holds: str = "normal"


class Program(NamedTuple):
    source: str  # defines `model(graph, *arguments)` and `loss(graph, weight, *arguments)`
    arguments: dict[str, Argument]
    varying: tuple[int, ...]  # the positions of `loss`'s arguments that have gradients
    nested: bool  # whether the literal run takes time quadratic in a degree


class _Place(NamedTuple):
    """What an expression may use."""

    vertices: tuple[str, ...]
    edge: str | None
    values: tuple[tuple[str, Shape], ...] = ()
    loops: int = 0


def generate(seed: int) -> Program:
    return _Generator(seed).program()


class _Generator:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._pick = self._random.choice
        self._widths = [1, *self._random.sample(_WIDTHS[1:8], 2), self._pick(_WIDTHS)]
        self._arrays: dict[str, Argument] = {}
        self._definitions: list[str] = []
        self._count = 0
        self._nested = self._custom = False
        self._may_nest = self._chance(0.4)
        self._linear = self._chance(0.35)  # mostly sums and products, which the passes rearrange
        self._awkward = self._pick((0, 0, 0.15, 0.4))  # the share of the leaves that are

    def program(self) -> Program:
        body, rows = [], "V"
        for _ in range(self._pick((1, 1, 2))):
            rows, shape, name = self._pick("VVVE"), self._shape(), self._name("h")
            layer, passed = self._layer(rows, shape, self._pick((3, 4, 4, 5)))
            body += [f"{name} = {layer}(graph{passed})", *self._whole_array_step(name, shape)]
            self._arrays[name] = Argument(rows, shape, "computed")
        arguments = {n: a for n, a in self._arrays.items() if a.holds != "computed"}
        listed = "".join(f", {n}" for n in arguments)
        varying = [i + 2 for i, a in enumerate(arguments.values()) if a.holds in _DIFFERENTIABLE]
        self._define("@gdsl.jit", f"model(graph{listed})", [*body, f"return {name}"])
        head, total = f"(graph, weight{listed})", f"(model(graph{listed}) * weight).sum()"
        if varying and not self._custom and self._chance(0.2):
            self._define("", f"energy{head}", [f"return {total}"])
            total = f"np.tanh(gdsl.grad(energy, {self._pick(varying)}){head}).sum()"
        self._define("@gdsl.jit", f"loss{head}", [f"return {total}"])
        source = "\n\n".join([_HEADER, *self._definitions])
        return Program(source, arguments, (1, *varying), self._nested)

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def _define(self, decorator: str, head: str, body: list[str]) -> None:
        lines = [decorator, f"def {head}:", *(f"    {line}" for line in body)]
        self._definitions.append("\n".join(lines).lstrip() + "\n")

    def _shape(self) -> Shape:
        shape: Shape = ()
        for _ in range(self._pick((0, 1, 1, 1, 1, 2, 2, 3))):
            shape = (*shape, self._width(shape))
        return shape

    def _width(self, beside: Shape, limit: int = _LARGEST_ROW) -> int:
        return self._pick([n for n in self._widths if n * math.prod(beside) <= limit] or [1])

    def _array(self, rows: str, shape: Shape, holds: str = "normal") -> str:
        suits = (holds, "computed") if holds == "normal" else (holds,)
        known = [n for n, a in self._arrays.items() if a[:2] == (rows, shape) and a.holds in suits]
        if known and self._chance(0.8):
            return known[-1] if self._chance(0.6) else self._pick(known)
        name = self._name({"V": "x", "E": "w", "": "W"}[rows])
        self._arrays[name] = Argument(rows, shape, holds)
        return name

    def _whole_array_step(self, name: str, shape: Shape) -> list[str]:
        steps = ["np.tanh({0})", "{0} - {0}.sum(0) / 500", "{0} * np.tanh({0}.sum())", "{0}[::-1]"]
        if shape and shape[-1] ** 2 <= _LARGEST_WEIGHT and self._chance(0.2):
            return [f"{name} = {name} @ {self._array('', (shape[-1],) * 2, 'weight')}"]
        return [f"{name} = {self._pick(steps).format(name)}"] * self._chance(0.3)

    def _layer(self, rows: str, shape: Shape, depth: int) -> tuple[str, str]:
        """Defines a decorated function. Gives its name and its arguments after the handle."""
        name, body = self._name("layer"), []
        place = _Place(("v",), None) if rows == "V" else _Place(("e.src", "e.dst"), "e")
        earlier = [(n, a) for n, a in self._arrays.items() if a.holds == "computed"]
        self._widths += [width for _, a in earlier for width in a.shape]
        for _ in range(self._pick((0, 1, 1, 2))):
            variable, own = self._name("t"), self._pick((shape, shape, self._shape()))
            body += self._statements(variable, own, place, depth - 1)
            place = place._replace(values=(*place.values, (variable, own)))
        result = self._value(shape, place, depth)
        for variable, own in place.values:
            result = f"{result} + {variable if own == shape else f'np.mean({variable})'}"
        for array, _ in earlier[-1:]:
            result = f"{result} + {self._use_of(array, shape, place)}"
        passed = "".join(f", {n}" for n in self._arrays)
        decorator, handle = ("@gdsl.vertex", "v") if rows == "V" else ("@gdsl.edge", "e")
        self._define(decorator, f"{name}({handle}{passed})", [*body, f"return {result}"])
        return name, passed

    def _use_of(self, array: str, shape: Shape, place: _Place) -> str:
        rows, own, _ = self._arrays[array]
        loop, inner = ("", place) if place.edge else self._loop(place)
        row = f"{array}[{inner.edge if rows == 'E' else self._pick(inner.vertices)}]"
        row = row if own == shape else f"np.mean({row})"
        return f"gdsl.mean({row} {loop})" if loop else row

    def _statements(self, name: str, shape: Shape, place: _Place, depth: int) -> list[str]:
        style = self._pick(("plain", "branch", "loop", "loop", "list"))
        if style == "branch":
            first, second = (self._value(shape, place, depth) for _ in range(2))
            test = self._condition(place, 1)
            return [f"if {test}:", f"    {name} = {first}", "else:", f"    {name} = {second}"]
        if style == "plain" or not self._can_loop(place):
            return [f"{name} = {self._value(shape, place, depth)}"]
        loop, inner = self._loop(place)
        message = self._value(shape, inner, depth - 1)
        if style == "list":
            first, second = (self._pick(_REDUCTIONS).format(f"{name}s") for _ in range(2))
            return [f"{name}s = [{message} {self._filtered(loop, inner)}]",
                    f"{name} = {first} + {second}"]  # fmt: skip
        step = self._pick(("{0} += {1}", "{0} = {0} - {1}", "{0} = np.maximum({0}, {1} + 0.0171)"))
        lines = [step.format(name, message)]
        if self._chance(0.4):
            lines = [f"if {self._condition(inner, 1)}:", f"    {lines[0]}"]
        start = f"{name} = {self._leaf(shape, place)} * 1"
        return [start, f"{loop}:", *(f"    {line}" for line in lines)]

    def _can_loop(self, place: _Place) -> bool:
        return place.edge is None or (self._may_nest and place.loops < 2)

    def _loop(self, place: _Place) -> tuple[str, _Place]:
        """A `for` clause. Inside an outer edge, only the vertex that is looped from is in reach."""
        edge, vertex = self._name("e"), self._pick(place.vertices)
        self._nested |= place.edge is not None
        values = () if place.edge else place.values
        way = self._pick(("in_edges", "in_edges", "out_edges"))
        far, near = ("src", "dst") if way == "in_edges" else ("dst", "src")
        vertices = (f"{edge}.{far}", f"{edge}.{far}", self._pick((vertex, f"{edge}.{near}")))
        return f"for {edge} in {vertex}.{way}", _Place(vertices, edge, values, place.loops + 1)

    def _filtered(self, loop: str, inner: _Place) -> str:
        return f"{loop} if {self._condition(inner, 1)}" if self._chance(0.25) else loop

    def _condition(self, place: _Place, depth: int) -> str:
        vertex, edge = self._pick(place.vertices), place.edge
        style = self._pick(("value", "value", "degree", "both", "kind", "ends"))
        if style == "degree":
            return f"{vertex}.{self._pick(('in', 'out'))}_degree > {self._pick((0, 2, 3))}"
        if style == "both":
            first, second = (self._condition(place, 0) for _ in range(2))
            return f"({first} {self._pick(('and', 'or', 'and not'))} {second})"
        if style == "kind" and edge:
            return f"{self._array('E', (), 'kinds')}[{edge}] != {self._pick(range(KINDS))}"
        if style == "ends" and edge:
            return f"{edge}.src != {edge}.dst"
        return f"{self._value((), place, depth)} {self._pick('<>')} 0.137"

    def _value(self, shape: Shape, place: _Place, depth: int) -> str:
        if depth <= 0:
            return self._leaf(shape, place)
        ways = [self._unary, self._binary, self._binary, self._binary, self._branch, self._fold]
        ways += [self._product, self._product, self._layout, self._layout, self._scaled]
        if self._linear and self._chance(0.9):
            ways = [self._product, self._product, self._scaled, self._scaled, self._affine] * 2
        if self._chance(self._awkward):
            ways = [self._with_integer, self._widened, self._difference_product]
        if self._can_loop(place):
            ways += [self._reduction] * (1 if place.edge else 9)
        if place.edge and not place.loops and depth > 2:
            ways.append(self._edge_function)
        return f"({self._pick(ways)(shape, place, depth - 1)})"

    def _row(self, shape: Shape, place: _Place, holds: str) -> str:
        if place.edge and self._chance(0.3):
            return f"{self._array('E', shape, holds)}[{place.edge}]"
        return f"{self._array('V', shape, holds)}[{self._pick(place.vertices)}]"

    def _integer(self, shape: Shape, place: _Place, depth: int) -> str:
        """Of type int64."""
        if depth <= 0:
            holds = self._pick(INTEGER_TYPES)
            small = self._pick(_OF_ONE_TYPE).format(*(self._row(shape, place, holds) for _ in "ab"))
            if self._chance(0.5):
                return f"{small}.astype(np.int64)"
            return f"({small} + {self._row(shape, place, 'int64')})"
        if self._can_loop(place) and self._chance(0.4):
            loop, inner = self._loop(place)
            reduction, term = (
                self._pick(("sum", "gdsl.max")),
                self._integer(shape, inner, depth - 1),
            )
            return f"({reduction}({term} {self._filtered(loop, inner)}) % 5)"
        sides = (self._integer(shape, place, depth - n) for n in (1, 2))
        return f"({self._pick(_ON_INTEGERS).format(*sides)})"

    def _difference(self, shape: Shape, place: _Place) -> str:
        """Of two rows that are large and near."""
        first, second = (self._array("V", shape, "offset") for _ in "ab")
        ends = (f"{place.edge}.src", f"{place.edge}.dst") if place.edge else place.vertices * 2
        form = self._pick(("{} - {}", "{} - {}", "-{} + {}", "0.5 * {} - 0.5 * {}"))
        return f"({form.format(f'{first}[{ends[0]}]', f'{second}[{ends[1]}]')})"

    def _awkward_leaf(self, shape: Shape, place: _Place) -> str:
        style = self._pick(("integer", "times", "difference"))
        if style == "integer":
            return f"({self._integer(shape, place, self._pick((0, 1, 2)))} / 9)"
        if style == "times":
            times = (self._row(shape, place, "times") for _ in "ab")
            return f"({self._pick(_ON_TIMES).format(*times)})"
        return self._difference(shape, place)

    def _with_integer(self, shape: Shape, place: _Place, depth: int) -> str:
        small = self._smaller(shape)
        number = self._row(small, place, self._pick(INTEGER_TYPES))
        number = self._pick((number, self._integer(small, place, 1)))
        form = self._pick(("{} * {} / 9", "({} + {}) / 9", "np.maximum({} + 0.0317, {}) / 9"))
        return form.format(self._value(shape, place, depth), number)

    def _widened(self, shape: Shape, place: _Place, depth: int) -> str:
        return f"np.asarray({self._value(shape, place, depth)}, np.float64) + 1e4 - 1e4"

    def _difference_product(self, shape: Shape, place: _Place, depth: int) -> str:
        k = self._pick([n for n in (2, 9, 17) if n * math.prod(shape[:-1]) <= _LARGEST_ROW] or [1])
        row = self._difference((*shape[:-1], k), place)
        if self._chance(0.4):
            row, k = f"np.concatenate([{self._leaf((*shape[:-1], k), place)}, {row}], -1)", 2 * k
        return f"{row} @ {self._array('', (k, *shape[-1:]), 'weight')}"

    def _leaf(self, shape: Shape, place: _Place) -> str:
        if self._chance(self._awkward):
            return self._awkward_leaf(shape, place)
        known = [name for name, own in place.values if own == shape]
        style = self._pick(("vertex",) * 5 + ("edge", "edge", "whole", "known", "typed", "ends"))
        vertex, edge = self._pick(place.vertices), place.edge
        if style == "known" and known:
            return self._pick(known)
        if style == "whole":
            return self._array("", shape)
        if style == "edge" and edge:
            return f"{self._array('E', shape)}[{edge}]"
        if style == "typed":
            return f"{self._array('', (KINDS, *shape))}[{self._kind(place)}]"
        if style == "ends" and edge:
            end = self._pick(("src", "dst"))
            row = f"{self._array('V', shape, f'positive at {end}')}[{edge}.{end}]"
            return self._pick(("np.log({})", "(1 / {})", "np.sqrt({})", "({} ** -2)")).format(row)
        return f"{self._array('V', shape)}[{vertex}]"

    def _kind(self, place: _Place) -> str:
        if place.edge and self._chance(0.7):
            return f"{self._array('E', (), 'kinds')}[{place.edge}]"
        return f"{self._array('V', (), 'kinds')}[{self._pick(place.vertices)}]"

    def _unary(self, shape: Shape, place: _Place, depth: int) -> str:
        return self._pick(_UNARY).format(self._value(shape, place, depth))

    def _affine(self, shape: Shape, place: _Place, depth: int) -> str:
        row, test = self._value(shape, place, depth), self._condition(place, 0)
        other, number = self._leaf(shape, place), self._leaf((), place)
        forms = [f"{row} + {self._array('', shape)}", f"{row} - {other}", f"{row} * {other}"]
        return self._pick([*forms, f"{number} * {row}", f"-{row}", f"np.where({test}, {row}, 0)"])

    def _smaller(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        ones = tuple(self._pick((1, n)) for n in shape)
        return self._pick((shape, shape, (), ones, ones[1:]))

    def _binary(self, shape: Shape, place: _Place, depth: int) -> str:
        sides = [
            self._value(shape, place, depth),
            self._value(self._smaller(shape), place, depth - self._pick((0, 1, 2))),
        ]
        self._random.shuffle(sides)
        return self._pick(_BINARY).format(*sides)

    def _scaled(self, shape: Shape, place: _Place, depth: int) -> str:
        factors = ["* math.log({0}.in_degree + 1)", "/ ({0}.out_degree + 1)"]
        if place.edge:  # each of these is infinite on some vertex that no edge reaches
            factors += [
                "/ math.sqrt({1}.src.out_degree * {1}.dst.in_degree)",
                "/ {1}.dst.in_degree",
                "* {1}.src.out_degree ** -0.5",
                "* math.log({1}.src.out_degree)",
                "/ ({1}.dst.in_degree * ({1}.src.in_degree + 1))",
                "* math.floor(3 / {1}.dst.in_degree + 0.01)",
            ]
        factor = self._pick(factors).format(self._pick(place.vertices), place.edge)
        return f"{self._value(shape, place, depth)} {factor}"

    def _branch(self, shape: Shape, place: _Place, depth: int) -> str:
        first, second = self._value(shape, place, depth), self._value(shape, place, depth - 1)
        guard, style = self._leaf((), place), self._pick(("if", "zero", "guard", "where"))
        if style == "guard":
            risky = self._pick(("math.log({})", "math.sqrt({})", "{} ** 1.5")).format(guard)
            return f"{first} * {risky} if {guard} > 0.137 else {second}"
        if style == "where":
            row = self._leaf(self._smaller(shape), place)
            return f"np.where({row} > 0.137, {first} * np.sqrt({row}), {second})"
        if style == "zero":
            return f"np.where({self._condition(place, 0)}, {first}, 0)"
        return f"{first} if {self._condition(place, depth - 1)} else {second}"

    def _fold(self, shape: Shape, place: _Place, depth: int) -> str:
        if len(shape) == 3:
            return f"nn.softmax({self._value(shape, place, depth)}, {self._pick(range(3))})"
        axis, length = self._pick(range(len(shape) + 1)), self._width(shape)
        row = self._value((*shape[:axis], length, *shape[axis:]), place, depth)
        fold = self._pick(("mean", "mean", "sum", "max", "min"))
        return f"{row}.{fold}({axis}) / {math.sqrt(length) if fold == 'sum' else 1.0:.3}"

    def _product(self, shape: Shape, place: _Place, depth: int) -> str:
        k = self._width(shape[:-1])
        k = k if k * math.prod(shape[-1:]) <= _LARGEST_WEIGHT else 2
        row, weight = (*shape[:-1], k), (k, *shape[-1:])
        style = self._pick(("plain", "plain", "joined", "typed", "rows", "transposed", "sparse"))
        left = self._joined if style == "joined" else self._value
        if style == "typed":
            right = f"{self._array('', (KINDS, *weight), 'weight')}[{self._kind(place)}]"
        elif style == "rows" and math.prod(weight) <= _LARGEST_ROW:
            right = f"({self._value(weight, place, depth - 1)} / {k})"
        elif style == "transposed":
            right = f"{self._array('', weight[::-1], 'weight')}.T"
        else:
            right = self._array("", weight, "weight")
        if style == "sparse" and len(row) == 1:
            return f"{self._array('V', row, 'sparse')}[{self._pick(place.vertices)}] @ {right}"
        return f"{left(row, place, depth)} @ {right}"

    def _joined(self, shape: Shape, place: _Place, depth: int, axis: int = -1) -> str:
        axis %= len(shape)
        first = self._pick([n for n in (0, 0, *self._widths) if n < shape[axis]])
        shapes = [(*shape[:axis], n, *shape[axis + 1 :]) for n in (first, shape[axis] - first)]
        parts = [self._value(own, place, depth - 1 if all(own) else 0) for own in shapes]
        return f"np.concatenate([{', '.join(parts)}], {axis})"

    def _layout(self, shape: Shape, place: _Place, depth: int) -> str:
        style = self._pick(("join", "slice", "transpose", "reshape", "index", "broadcast"))
        axis = self._pick(range(len(shape) or 1))
        skipped = ":, " * axis
        if style == "index" and len(shape) < 3:
            length = self._width(shape)
            row = self._value((*shape[:axis], length, *shape[axis:]), place, depth)
            return f"{row}[{skipped}{self._pick(range(-length, length))}]"
        if style == "join" and shape:
            return self._joined(shape, place, depth + 1, axis)
        if style == "slice" and shape and math.prod(shape) <= _LARGEST_ROW:
            n = shape[axis]
            length, key = self._pick(((n + 1, "1:"), (n + 2, ":-2"), (2 * n, "::2"), (n, "::-1")))
            row = self._value((*shape[:axis], length, *shape[axis + 1 :]), place, depth)
            return f"{row}[{skipped}{key}]"
        if style == "transpose" and len(shape) > 1:
            order = self._random.sample(range(len(shape)), len(shape))
            own = tuple(shape[order.index(position)] for position in range(len(shape)))
            return f"{self._value(own, place, depth)}.transpose({order})"
        if style == "broadcast":
            return f"np.broadcast_to({self._value(self._smaller(shape), place, depth)}, {shape})"
        own = self._pick(((math.prod(shape),), shape[::-1], (1, *shape)[-3:]))
        return f"np.reshape({self._value(own, place, depth)}, {shape})"

    def _edge_function(self, shape: Shape, place: _Place, depth: int) -> str:
        name, passed = self._layer("E", shape, depth - 1)
        return f"{name}({place.edge}{passed})"

    def _reduction(self, shape: Shape, place: _Place, depth: int) -> str:
        loop, inner = self._loop(place)
        calls = not place.edge and depth > 1 and self._chance(0.1)
        message = (self._edge_function if calls else self._value)(shape, inner, depth)
        loop, style = self._filtered(loop, inner), self._random.random()
        if style < 0.2:
            scores = f"gdsl.softmax({self._value(self._smaller(shape), inner, depth - 1)} {loop})"
            edges, weight = f"[{inner.edge} {loop}]", self._name("a")
            return f"sum({weight} * {message} for {weight}, {inner.edge} in zip({scores}, {edges}))"
        if style < 0.3:
            combine, prepare, initial, finish = self._pick(_CUSTOM)
            self._custom = True
            values = f"({prepare.format(message)} {loop})"
            return finish.format(f"gdsl.reduce({combine}, {values}, {initial})")
        reductions = _REDUCTIONS[:5] if self._linear else _REDUCTIONS
        return self._pick(reductions).format(f"{message} {loop}")
