"""Ops on single elements. Arguments broadcast as in NumPy, and a global combines with every row."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdsl.ir.core import BOOL, Node, Op, Space, Type
from gdsl.ir.leaves import STOP_GRADIENT, constant

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero


def common_space(*args: Node) -> Space | None:
    spaces = {arg.space for arg in args} - {None}
    assert len(spaces) <= 1, f"arguments in different spaces: {args}"
    return spaces.pop() if spaces else None


class Elementwise(Op):
    """`template` spells the op in kernel source, on every target.

    `derivative(grad, out, *args)` gives the arguments' gradients in the result's shape; autodiff
    sums them back to each argument's own. Arguments share a dtype, but for `where`'s condition.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        template: str | None = None,
        derivative: Callable[..., Sequence[Node | None]] | None = None,
        dtype: np.dtype | None = None,
    ) -> None:
        def infer(*args: Node, **attrs: Any) -> Type:
            shapes = {arg.shape for arg in args if arg.shape}
            shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
            return Type(common_space(*args), shape, attrs.get("dtype", dtype or args[-1].dtype))

        def meaning(node: Node, rows: int, *arrays: np.ndarray) -> Any:
            ones = (1,) * len(node.shape)
            return function(*(a.reshape(len(a), *ones[a.ndim - 1 :], *a.shape[1:]) for a in arrays))

        def gradient(grad: Node, node: Node) -> Sequence[Node | None]:
            return derivative(grad, node, *node.args) if derivative else [None] * len(node.args)

        super().__init__(name, infer, meaning, gradient)
        self.template = template or f"{name}({{all}})"

    def __call__(self, *args: Any, **attrs: Any) -> Node:
        """Python numbers take the dtype of the other arguments."""
        like = next(arg for arg in reversed(args) if isinstance(arg, Node))
        nodes = (arg if isinstance(arg, Node) else constant(arg, like.dtype) for arg in args)
        return super().__call__(*nodes, **attrs)


def _slope(name: str, function: Callable[..., Any], slope: Callable[[Node, Node], Any]) -> Op:
    """A function of one argument x, with result y and derivative `slope(x, y)`."""
    return Elementwise(name, function, None, lambda g, y, x: [mul_no_nan(g, slope(x, y))])


def absorbing_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _erf(x: np.ndarray) -> np.ndarray:
    from scipy.special import erf

    return erf(x)


def _product_gradient(grad: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [mul_no_nan(grad, b), mul_no_nan(grad, a)]


# Every gradient multiplies with `mul_no_nan`, in which zero wins over infinity and NaN. A branch
# not taken, a filtered edge and a hoisted row that no edge reads all get a zero gradient, so
# whatever was computed there cannot leak, and no pass needs to track where a value is in use.
mul_no_nan: Elementwise = Elementwise("mul_no_nan", absorbing_product, None, _product_gradient)

add = Elementwise("add", np.add, "{0} + {1}", lambda g, y, a, b: [g, g])
subtract = Elementwise("subtract", np.subtract, "{0} - {1}", lambda g, y, a, b: [g, negative(g)])
multiply = Elementwise("multiply", np.multiply, "{0} * {1}", _product_gradient)
divide: Elementwise = Elementwise(
    "divide",
    np.divide,
    "{0} / {1}",
    lambda g, y, a, b: [
        mul_no_nan(g, divide(1, b)),
        negative(mul_no_nan(mul_no_nan(g, y), divide(1, b))),
    ],
)
negative: Elementwise = Elementwise("negative", np.negative, "-{0}", lambda g, y, x: [negative(g)])
power: Elementwise = Elementwise(
    "pow",
    np.power,
    None,
    lambda g, y, a, b: [
        mul_no_nan(g, mul_no_nan(b, power(a, subtract(b, 1)))),
        mul_no_nan(g, mul_no_nan(y, log(a))),
    ],
)
remainder = Elementwise(
    "remainder",
    np.remainder,
    None,
    lambda g, y, a, b: [g, negative(mul_no_nan(g, rint(divide(subtract(a, y), b))))],
)
floor_divide = Elementwise("floor_divide", np.floor_divide)  # integers only

less = Elementwise("less", np.less, "{0} < {1}", dtype=BOOL)
less_equal = Elementwise("less_equal", np.less_equal, "{0} <= {1}", dtype=BOOL)
equal = Elementwise("equal", np.equal, "{0} == {1}", dtype=BOOL)
not_equal = Elementwise("not_equal", np.not_equal, "{0} != {1}", dtype=BOOL)
and_ = Elementwise("and", np.bitwise_and, "{0} & {1}")
or_ = Elementwise("or", np.bitwise_or, "{0} | {1}")
xor = Elementwise("xor", np.bitwise_xor, "{0} ^ {1}")
not_ = Elementwise("not", np.invert, "~{0}")

where: Elementwise = Elementwise(
    "where", np.where, None, lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)]
)


def _to_one_side(first_wins: Node, grad: Node) -> list[Node]:
    return [where(first_wins, grad, 0), where(first_wins, 0, grad)]


# A tie goes whole to the first argument, so that a chain of maxima picks exactly one winner.
maximum = Elementwise(
    "maximum", np.maximum, None, lambda g, y, a, b: _to_one_side(not_(less(a, b)), g)
)
minimum = Elementwise(
    "minimum", np.minimum, None, lambda g, y, a, b: _to_one_side(not_(less(b, a)), g)
)

CAST = Elementwise("cast", lambda x: x, "{dtype}({0})", lambda g, y, x: [cast(g, x.dtype)])
# A cast to the call's float type that the user did not write, and that tracing may yet undo.
ADOPT = Elementwise("adopt", lambda x: x, "{dtype}({0})", lambda g, y, x: [cast(g, x.dtype)])


def cast(x: Node, dtype: np.dtype) -> Node:
    return x if x.dtype == dtype else CAST(x, dtype=dtype)


def sign(x: Node) -> Node:
    return where(less(0, x), 1, where(less(x, 0), -1, STOP_GRADIENT(x)))


def square(x: Node) -> Node:
    return multiply(x, x)


def is_nan(x: Node) -> Node:
    return not_equal(x, x)


def all_of(conditions: Sequence[Node]) -> Node:
    return functools.reduce(and_, conditions) if conditions else constant(True, BOOL)


floor, ceil, trunc = (Elementwise(f.__name__, f) for f in (np.floor, np.ceil, np.trunc))
rint: Elementwise = Elementwise("rint", np.rint)

absolute = _slope("absolute", np.abs, lambda x, y: sign(x))
sqrt = _slope("sqrt", np.sqrt, lambda x, y: divide(0.5, y))
exp = _slope("exp", np.exp, lambda x, y: y)
expm1 = _slope("expm1", np.expm1, lambda x, y: add(y, 1))
log: Op = _slope("log", np.log, lambda x, y: divide(1, x))
log1p = _slope("log1p", np.log1p, lambda x, y: divide(1, add(x, 1)))
tanh = _slope("tanh", np.tanh, lambda x, y: subtract(1, square(y)))
sin = _slope("sin", np.sin, lambda x, y: cos(x))
cos: Op = _slope("cos", np.cos, lambda x, y: negative(sin(x)))
tan = _slope("tan", np.tan, lambda x, y: add(1, square(y)))
sinh = _slope("sinh", np.sinh, lambda x, y: cosh(x))
cosh: Op = _slope("cosh", np.cosh, lambda x, y: sinh(x))
asin = _slope("asin", np.arcsin, lambda x, y: divide(1, sqrt(subtract(1, square(x)))))
acos = _slope("acos", np.arccos, lambda x, y: divide(-1, sqrt(subtract(1, square(x)))))
atan = _slope("atan", np.arctan, lambda x, y: divide(1, add(1, square(x))))
asinh = _slope("asinh", np.arcsinh, lambda x, y: divide(1, cosh(y)))
acosh = _slope("acosh", np.arccosh, lambda x, y: divide(1, sinh(y)))
atanh = _slope("atanh", np.arctanh, lambda x, y: divide(1, subtract(1, square(x))))
erf = _slope("erf", _erf, lambda x, y: multiply(_ERF_SLOPE, exp(negative(square(x)))))
_erfc = np.vectorize(math.erfc, [np.float64])  # SciPy's loses two digits in the tail
erfc = _slope("erfc", _erfc, lambda x, y: multiply(-_ERF_SLOPE, exp(negative(square(x)))))
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    None,
    lambda g, y, a, b: [
        mul_no_nan(g, divide(n, add(square(a), square(b)))) for n in (b, negative(a))
    ],
)

# Written out, its derivative is infinity over infinity for large negative arguments.
sigmoid = Elementwise(
    "sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    "{dtype}(1) / ({dtype}(1) + exp(-{0}))",
    lambda g, y, x: [mul_no_nan(g, multiply(y, subtract(1, y)))],
)


# exp(score - peak), where `peak` is the greatest score. The shift cancels, so it has no gradient.
softmax_weight = Elementwise(
    "softmax_weight",
    lambda score, peak: np.exp(score - np.where(np.isinf(peak), 0, peak)),
    "exp({0} - where(absolute({1}) == {dtype}(inf), {dtype}(0), {1}))",
    lambda g, y, score, peak: [mul_no_nan(g, y), None],
)
# One over a sum of those weights, which is at least one unless there are none.
normaliser = Elementwise(
    "normaliser",
    lambda total: np.where(total == 0, 0, 1 / total),
    "where({0} == {dtype}(0), {dtype}(0), {dtype}(1) / {0})",
    lambda g, y, total: [negative(mul_no_nan(g, square(y)))],
)
