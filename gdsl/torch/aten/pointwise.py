"""Ops on single elements. At a kink or a tie, each has the gradient that PyTorch gives it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsl.ir import elementwise as ew
from gdsl.ir import random, rows
from gdsl.ir.core import BOOL, INT32, Node
from gdsl.ir.leaves import ROW_ID, STOP_GRADIENT, constant, iota
from gdsl.torch.aten.indexed import as_softmax
from gdsl.torch.aten.values import Site, Value, require, rule

Formula = Callable[..., Node]
POINTWISE = {"div", "copy", "_to_copy", "detach", "dropout"}  # and each op that is declared here


def _applied(site: Site, formula: Formula, dtype: np.dtype, args: Any, keywords: Any) -> Value:
    """Tensors and numbers reach `formula` as nodes of `dtype`, but for a condition."""
    given = dict(enumerate(args)) | keywords
    operands = {
        key: x if isinstance(x, Value) else Value(constant(x, dtype))
        for key, x in given.items()
        if isinstance(x, Value | int | float)
    }
    nodes, axis = site.builder.aligned(list(operands.values()))
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    for key, node in zip(operands, nodes):
        given[key] = node if key == _CONDITIONS.get(formula) else _converted(node, dtype)
    result = formula(*(given[i] for i in range(len(args))), **{k: given[k] for k in keywords})
    return Value(rows.broadcast(result, shape, ew.common_space(*nodes)), axis)


def _converted(x: Node, dtype: np.dtype) -> Node:
    return ew.not_equal(x, 0) if dtype == BOOL and x.dtype != BOOL else ew.cast(x, dtype)


def _declare(formulas: dict[str, Formula], kinds: str) -> None:
    """For ops that compute in their result's type, which must be of one of the `kinds`."""

    def declare(names: str, formula: Formula) -> None:
        @rule(names)
        def _(site: Site, *args: Any, **keywords: Any) -> Value:
            require(site.dtype.kind in kinds, f"it computes in {site.dtype}")
            return _applied(site, formula, site.dtype, args, keywords)

    for names, formula in formulas.items():
        declare(names, formula)
        POINTWISE.update(names.split())


def _declare_tests(formulas: dict[str, Formula]) -> None:
    def declare(names: str, formula: Formula) -> None:
        @rule(names)
        def _(site: Site, *args: Any) -> Value:
            dtypes = {x.node.dtype for x in args if isinstance(x, Value)}
            require(len(dtypes) == 1 and (dtype := dtypes.pop()).kind == "f", "it mixes types")
            return _applied(site, formula, dtype, args, {})

    for names, formula in formulas.items():
        declare(names, formula)
        POINTWISE.update(names.split())


def _scaled(x: Node, factor: Any) -> Node:
    is_one = rows.uniform_value(factor) == 1 if isinstance(factor, Node) else factor == 1
    return x if is_one else ew.multiply(x, factor)


def _shared(op: Any) -> Formula:
    return lambda a, b: ew.where(
        ew.equal(a, b), ew.add(ew.multiply(a, 0.5), ew.multiply(b, 0.5)), op(a, b)
    )


def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    # With crossed bounds that are tensors, PyTorch credits neither side as this would.
    bounds = [bound for bound in (min, max) if bound is not None]
    require(len(bounds) < 2 or all(b.fixed for b in bounds), "both of its bounds are tensors")
    x = x if min is None else ew.maximum(x, min)
    return x if max is None else ew.minimum(x, max)


def _hardtanh(x: Node, min_val: Any = -1, max_val: Any = 1) -> Node:
    return ew.minimum(max_val, ew.maximum(min_val, x))


def _hardswish(x: Node) -> Node:
    between = ew.multiply(x, ew.divide(ew.add(x, 3), 6))
    below = ew.where(ew.equal(x, -math.inf), constant(math.nan, x.dtype), 0)
    return ew.where(ew.less_equal(x, -3), below, ew.where(ew.less(x, 3), between, x))


def _power(x: Node, exponent: Node) -> Node:
    """PyTorch takes a root for these exponents, which is NaN at minus infinity."""
    if (number := rows.uniform_value(exponent)) not in (0.5, -0.5):
        return ew.power(x, exponent)
    return ew.sqrt(x) if number == 0.5 else ew.divide(1, ew.sqrt(x))


def _leaky_relu(x: Node, negative_slope: Any = 0.01) -> Node:
    return ew.where(ew.less(0, x), x, ew.multiply(x, negative_slope))


def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    below = _scaled(ew.expm1(_scaled(ew.minimum(x, 0), input_scale)), alpha)
    return _scaled(ew.where(ew.less(0, x), x, below), scale)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = ew.add(x, ew.multiply(ew.multiply(ew.square(x), x), 0.044715))
        gate = ew.tanh(ew.multiply(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = ew.erf(ew.multiply(x, math.sqrt(0.5)))
    return ew.multiply(ew.multiply(x, 0.5), ew.add(gate, 1))


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    z = _scaled(x, beta)
    return ew.where(ew.less(threshold, z), x, ew.divide(ew.log1p(ew.exp(z)), beta))


def _log_sigmoid(x: Node) -> Node:
    below = ew.less(x, 0)
    rest = ew.log1p(ew.exp(ew.where(below, x, ew.negative(x))))
    return ew.subtract(ew.where(below, x, 0), rest)


def _atan2(y: Node, x: Node) -> Node:
    angle = ew.atan2(y, x)
    return ew.where(ew.and_(ew.equal(y, 0), ew.equal(x, 0)), STOP_GRADIENT(angle), angle)


def _sinc(x: Node) -> Node:
    angle = ew.multiply(x, math.pi)
    return ew.where(ew.equal(x, 0), 1, ew.divide(ew.sin(angle), angle))


def _logaddexp(a: Node, b: Node) -> Node:
    below = ew.less(a, b)
    most, least = ew.where(below, b, a), ew.where(below, a, b)
    gap = ew.where(ew.and_(_is_infinite(a), ew.equal(a, b)), 0, ew.subtract(least, most))
    return ew.add(most, ew.log1p(ew.exp(gap)))


def _is_infinite(x: Node) -> Node:
    return ew.equal(ew.absolute(x), math.inf)


def _sign(x: Node) -> Node:
    return ew.subtract(ew.cast(ew.less(0, x), x.dtype), ew.cast(ew.less(x, 0), x.dtype))


def _flat(step: Formula) -> Formula:
    """PyTorch gives a step function a gradient of zero, which is not the same as none."""
    return lambda x: ew.where(constant(True, BOOL), step(x), x)


def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    most = float(np.finfo(x.dtype).max)
    x = ew.where(ew.is_nan(x), 0 if nan is None else nan, x)
    x = ew.where(ew.equal(x, math.inf), most if posinf is None else posinf, x)
    return ew.where(ew.equal(x, -math.inf), -most if neginf is None else neginf, x)


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    require(rounding_mode is None, "it rounds a quotient")
    return ew.divide(a, b)


def _fill(x: Node, value: Node) -> Node:
    return ew.where(constant(True, BOOL), value, x)


def _masked_fill(x: Node, mask: Node, value: Node) -> Node:
    return ew.where(mask, value, x)


_CONDITIONS: dict[Any, int] = {ew.where: 0, _masked_fill: 1}
_SAME_NAME = (
    "sqrt exp expm1 log log1p tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh erf erfc "
    "sigmoid remainder"
)
_declare({name: getattr(ew, name) for name in _SAME_NAME.split()}, "f")
_declare(
    {
        "add": lambda a, b, alpha=1: ew.add(a, _scaled(b, alpha)),
        "sub": lambda a, b, alpha=1: ew.subtract(a, _scaled(b, alpha)),
        "rsub": lambda a, b, alpha=1: ew.subtract(b, _scaled(a, alpha)),
        "mul": ew.multiply,
        "neg": ew.negative,
        "atan2": _atan2,
        "sinc": _sinc,
        "logaddexp": _logaddexp,
        "frac": lambda x: ew.subtract(x, ew.trunc(x)),
        "pow": _power,
        "abs": ew.absolute,
        "square": ew.square,
        "reciprocal": lambda x: ew.divide(1, x),
        "rsqrt": lambda x: ew.divide(1, ew.sqrt(x)),
        "log2": lambda x: ew.multiply(ew.log(x), 1 / math.log(2)),
        "log10": lambda x: ew.multiply(ew.log(x), 1 / math.log(10)),
        "exp2": lambda x: ew.power(2, x),
        "addcmul": lambda x, a, b, value=1: ew.add(x, _scaled(ew.multiply(a, b), value)),
        "addcdiv": lambda x, a, b, value=1: ew.add(x, _scaled(ew.divide(a, b), value)),
        "lerp": lambda a, b, weight: ew.add(a, ew.multiply(ew.subtract(b, a), weight)),
        "maximum": _shared(ew.maximum),
        "minimum": _shared(ew.minimum),
        "clamp": _clamp,
        "clamp_min": lambda x, min: ew.maximum(x, min),
        "clamp_max": lambda x, max: ew.minimum(x, max),
        "sign sgn": _flat(_sign),
        "floor": _flat(ew.floor),
        "ceil": _flat(ew.ceil),
        "trunc": _flat(ew.trunc),
        "round": _flat(ew.rint),
        "nan_to_num": _nan_to_num,
        "relu": lambda x: ew.maximum(0, x),
        "hardtanh": _hardtanh,
        "leaky_relu": _leaky_relu,
        "_prelu_kernel": _leaky_relu,
        "elu": _elu,
        "celu": lambda x, alpha=1: _elu(x, alpha, 1, ew.divide(1, alpha)),
        "gelu": _gelu,
        "silu": lambda x: ew.multiply(x, ew.sigmoid(x)),
        "mish": lambda x: ew.multiply(x, ew.tanh(_softplus(x))),
        "softplus": _softplus,
        "log_sigmoid": _log_sigmoid,
        "hardsigmoid": lambda x: ew.divide(_hardtanh(ew.add(x, 3), 0, 6), 6),
        "hardswish": _hardswish,
        "threshold": lambda x, limit, value: ew.where(ew.less_equal(x, limit), value, x),
    },
    "f",
)
_declare(
    {
        "where": ew.where,
        "masked_fill": _masked_fill,
        "fill": _fill,
        "zero": lambda x: _fill(x, constant(0, x.dtype)),
    },
    "fb",
)
_declare(
    {
        "logical_and bitwise_and": ew.and_,
        "logical_or bitwise_or": ew.or_,
        "logical_xor bitwise_xor": ew.xor,
        "logical_not bitwise_not": ew.not_,
    },
    "b",
)
_declare_tests(
    {
        "lt": ew.less,
        "le": ew.less_equal,
        "gt": lambda a, b: ew.less(b, a),
        "ge": lambda a, b: ew.less_equal(b, a),
        "eq": ew.equal,
        "ne": ew.not_equal,
        "isnan": ew.is_nan,
        "isinf": _is_infinite,
        "isfinite": lambda x: ew.less(ew.absolute(x), math.inf),
    }
)


@rule("div")
def _(site: Site, a: Any, b: Any, **keywords: Any) -> Value:
    require(site.dtype.kind == "f", f"it computes in {site.dtype}")
    is_plain = isinstance(a, Value) and isinstance(b, Value) and a.shape == b.shape and not keywords
    if is_plain and a.axis == b.axis and (weights := as_softmax(site.builder, a.node, b.node)):
        return a.like(weights)
    return _applied(site, _divide, site.dtype, (a, b), keywords)


@rule("copy")
def _(site: Site, target: Value, source: Any, non_blocking: bool = False) -> Value:
    require(site.dtype.kind in "fb", f"it computes in {site.dtype}")
    return _applied(site, _fill, site.dtype, (target, source), {})


@rule("_to_copy")
def _(site: Site, x: Value, **options: Any) -> Value:
    if site.dtype.kind == "i":  # a wider index is the same index
        require(x.node.dtype.kind == "i" and x.node.dtype <= site.dtype, "it makes integers")
    return x.like(_converted(x.node, site.dtype))


@rule("detach")
def _(site: Site, x: Value) -> Value:
    return x.like(STOP_GRADIENT(x.node)) if x.node.is_float else x


@rule("dropout")
def _(site: Site, x: Value, p: float, train: bool) -> Value:
    require(isinstance(p, int | float) and 0 <= p <= 1, "its probability varies")
    if not train or p == 0:
        return x
    node = x.node
    row = ROW_ID(space=node.space) if node.space else constant(0, INT32)
    bits = random.random_bits(
        random.random_stream(site.builder.random_key(), row), iota(node.shape)
    )
    kept = ew.less_equal(constant(random.threshold(p), INT32), bits)
    return x.like(ew.where(kept, ew.multiply(node, 1 / (1 - p) if p < 1 else 0), 0))
