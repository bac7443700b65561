"""Every elementwise op of the IR, in vector registers, against NumPy."""

import numpy as np
import pytest

from gdsl.frontend.program.lowering import built
from gdsl.ir import elementwise as ew
from gdsl.ir.core import Space, Type
from gdsl.ir.leaves import placeholder
from gdsl.runtime.binding import Binding, Formulas

ONE_ARGUMENT = """negative absolute sqrt exp expm1 log log1p tanh sigmoid floor ceil trunc rint
    sin cos tan sinh cosh asin acos atan asinh acosh atanh erf erfc normaliser""".split()
TWO_ARGUMENTS = """add subtract multiply divide mul_no_nan power remainder maximum minimum atan2
    less less_equal equal not_equal softmax_weight""".split()
ON_INTEGERS = (
    "add subtract multiply remainder floor_divide maximum minimum less and_ or_ xor".split()
)
WIDTH = 3  # so that a register has lanes to spare


def special_values(dtype):
    limits = np.finfo(dtype)
    tiny = [limits.smallest_subnormal, limits.tiny / 3, limits.tiny, limits.eps]
    sizes = np.array([0, *tiny, 0.5, 1, 1.5, 2, 2.5, 20, 88.7, 89, 103, 105, limits.max, np.inf])
    return np.r_[sizes, -sizes, np.nan].astype(dtype)


def assert_agree(names, *arrays):
    space = Space("rows")
    inputs = [placeholder(Type(space, (WIDTH,), array.dtype)) for array in arrays]
    count = -(-arrays[0].size // WIDTH)
    given = {x.attrs["port"]: np.resize(a, (count, WIDTH)) for x, a in zip(inputs, arrays)}
    outputs = [getattr(ew, name)(*inputs) for name in names]
    binding = Binding(given, {space: count}, {})
    results = built(outputs, (), "cpu").run(binding)
    for name, actual, expected in zip(names, results, Formulas(outputs)(binding), strict=True):
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(actual, expected, name, strict=True)
            continue
        limits = np.finfo(expected.dtype)
        np.testing.assert_allclose(
            actual, expected, 5 * limits.eps, 2 * limits.smallest_subnormal, err_msg=name
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_one_float(dtype, rng):
    size = np.dtype(dtype).itemsize
    any_bits = np.frombuffer(rng.bytes(20_000 * size), dtype)
    spans = [np.linspace(-limit, limit, 10_001, dtype=dtype) for limit in (2, 110)]
    assert_agree(ONE_ARGUMENT, np.concatenate([special_values(dtype), any_bits, *spans]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_two_floats(dtype):
    assert_agree(TWO_ARGUMENTS, *np.meshgrid(special_values(dtype), special_values(dtype)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_functions_of_two_integers(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, -7, -3, -1, 0, 1, 3, 7, limits.max], dtype)
    assert_agree(ON_INTEGERS, *np.meshgrid(values, values))
