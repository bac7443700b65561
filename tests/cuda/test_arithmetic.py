"""The arithmetic intrinsics, through libdevice's real code, against NumPy."""

import math
from fractions import Fraction

import numpy as np
import pytest

UNARY = "exp expm1 log log1p tanh sin cos tan asin acos atan sinh cosh asinh acosh"
UNARY += " atanh erf erfc sqrt floor ceil rint trunc absolute"
BINARY = "atan2 pow maximum minimum"
EXACT = "sqrt floor ceil rint trunc absolute maximum minimum"


def table_kernel(expressions):
    """A kernel that stores one row of `out` for each expression in `a` and `b`."""
    lines = [
        "def kernel(n: int64, x: pointer(T), y: pointer(T), out: pointer(T)):",
        "i = gpu.global_id()",
        "if i >= n: return",
        "a, b = gpu.load(x, i), gpu.load(y, i)",
        *(f"gpu.store(out, {k} * n + i, {text})" for k, text in enumerate(expressions)),
    ]
    return "\n    ".join(lines)


@pytest.fixture
def evaluate(driver, ptx_of, launch):
    def run(expressions, a, b):
        ptx = ptx_of(table_kernel(expressions), a.dtype)
        out = np.zeros((len(expressions), len(a)), a.dtype)
        return launch(driver, ptx, -(-len(a) // 96), 96, len(a), a, b, out)[-1]

    return run


def float_pairs(dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, 0.5, 1, 1 - limits.epsneg, 1 + limits.eps, 1.5, 2, 2.5, 3, np.pi, 88.5, 104, 709.5]
    edges += [746, 1e6, 1e22, limits.max, limits.tiny, limits.smallest_subnormal, np.inf, np.nan]
    edges = np.array(edges + [-x for x in edges], dtype)
    ordinary = (random.normal(size=(2, 2000)) * 10 ** random.uniform(-4, 3, (2, 2000))).astype(
        dtype
    )
    return np.hstack([np.reshape(np.meshgrid(edges, edges), (2, -1)), ordinary])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_matches_numpy(evaluate, dtype):
    a, b = float_pairs(dtype)
    calls = {name: (a,) for name in UNARY.split()} | {name: (a, b) for name in BINARY.split()}
    texts = [f"gpu.{name}({', '.join('ab'[: len(inputs)])})" for name, inputs in calls.items()]
    limits = np.finfo(dtype)
    for (name, inputs), actual in zip(calls.items(), evaluate(texts, a, b)):
        function = getattr(np, name, None) or np.vectorize(getattr(math, name))
        with np.errstate(all="ignore"):
            expected = function(*(x.astype(np.float64) for x in inputs)).astype(dtype)
        ulps = 0 if name in EXACT.split() else 4
        tolerance = {"rtol": ulps * limits.eps, "atol": ulps * limits.smallest_subnormal}
        np.testing.assert_allclose(actual, expected, **tolerance, err_msg=name)


def test_float32_angles_of_every_size(evaluate):
    anything = np.random.default_rng(0).integers(0x7F800000, size=20000, dtype="u4").view("f4")
    near_zeros = (np.arange(-5000, 5000) * np.pi / 2).astype("f4")
    a = np.concatenate((anything, -anything, near_zeros))
    expected = [function(a.astype("f8")) for function in (np.sin, np.cos, np.tan)]
    actual = evaluate(["gpu.sin(a)", "gpu.cos(a)", "gpu.tan(a)"], a, a)
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo("f4").eps)


def test_float32_math_has_no_float64(ptx_of):
    texts = [f"gpu.{name}(a)" for name in UNARY.split()] + [
        f"gpu.{n}(a, b)" for n in BINARY.split()
    ]
    texts += ["gpu.maximum(a, 0.1)", "gpu.where(a > b, a, 0.1)", "a / b", "a * T(0.1)", "T(i)"]
    assert ".f64" not in ptx_of(table_kernel(texts))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_comparisons_and_selects_follow_ieee(evaluate, dtype):
    a, b = float_pairs(dtype)
    tests = [f"a {sign} b" for sign in ("<", "<=", ">", ">=", "==", "!=")]
    texts = [f"gpu.where({test}, a, T(7))" for test in tests] + ["a / b", "a - b", "-a"]
    with np.errstate(all="ignore"):
        conditions = [a < b, a <= b, a > b, a >= b, a == b, a != b]
        expected = [np.where(condition, a, 7) for condition in conditions] + [a / b, a - b, -a]
    np.testing.assert_array_equal(evaluate(texts, a, b), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_fused_multiply_add_rounds_once(evaluate, dtype):
    a = np.random.default_rng(0).uniform(0.1, 9, 200).astype(dtype)
    exact = [float(Fraction(float(p)) * Fraction(float(q)) - 1) for p, q in zip(a, 1 / a)]
    np.testing.assert_array_equal(evaluate(["a * b - T(1)"], a, 1 / a)[0], np.array(exact, dtype))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integers_wrap_like_c(evaluate, dtype):
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, 300), dtype)
    b = (b >> np.arange(300, dtype=dtype) % limits.bits) | 1
    a[:3] = 0, limits.max, limits.min + 1
    bits = limits.bits

    def quotient(a, b):
        return int(Fraction(a, b))

    cases = {
        "a + b": lambda a, b: a + b,
        "a - b": lambda a, b: a - b,
        "a * b": lambda a, b: a * b,
        "gpu.div(a, b)": quotient,
        "gpu.div(a, 41)": lambda a, b: quotient(a, 41),
        "gpu.rem(a, b)": lambda a, b: a - b * quotient(a, b),
        "a ^ (a >> 15)": lambda a, b: a ^ (a >> 15),
        "(a >> 5) & 127": lambda a, b: (a >> 5) & 127,
        f"a << (b & {bits - 1})": lambda a, b: a << b % bits,
        f"a << 13 | a >> {bits - 13}": lambda a, b: a << 13 | a >> (bits - 13),
        "gpu.maximum(a, b)": max,
        "gpu.minimum(a, b)": min,
        "gpu.int8(a)": lambda a, b: (a + 128) % 256 - 128,
        "gpu.int8(a >> 8)": lambda a, b: ((a >> 8) + 128) % 256 - 128,
        "float64(a >> 12) * 0.75": lambda a, b: int((a >> 12) * 0.75),
    }
    if limits.min:
        cases["gpu.absolute(a)"] = lambda a, b: abs(a)
        cases["a // 7 + a % 5"] = lambda a, b: a // 7 + a % 5
    for (text, meaning), actual in zip(cases.items(), evaluate(list(cases), a, b)):
        expected = [meaning(p, q) % 2**bits for p, q in zip(a.tolist(), b.tolist())]
        assert [value % 2**bits for value in actual.tolist()] == expected, text


def test_scalar_arguments_of_every_size(driver, ptx_of, launch):
    text = """
    def kernel(flag: gpu.boolean, a: float32, seed: gpu.uint64, b: float64, y: pointer(float64)):
        high, low = uint32(seed >> 32), uint32(seed)
        gpu.store4(y, 0, gpu.where(flag, a, 0), high, low, b)
    """
    scalars = np.True_, np.float32(1.5), np.uint64(2**63 + 5), np.float64(0.1)
    (y,) = launch(driver, ptx_of(text), 1, 1, *scalars, np.zeros(4))
    assert y.tolist() == [1.5, 2**31, 5, 0.1]
