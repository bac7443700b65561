"""Ways to run a function at each level of the compiler, and to compare what they give."""

import numpy as np

import gdsl
from gdsl.frontend.api import tracing
from gdsl.passes import pipeline
from gdsl.runtime.binding import Formulas

TOLERANCE = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-10}


def traced(function, *args):
    """The IR of the function's results, and the binding to evaluate it on."""
    call = tracing.find(function, function.key, args, {})
    call.compiled.draw_keys(call.binding, advance=False)
    return call.compiled.results, call.binding


def evaluated(function, *args):
    nodes, binding = traced(function, *args)
    return Formulas(nodes)(binding)


def flat(result):
    """The arrays in nested tuples."""
    return [x for part in result for x in flat(part)] if isinstance(result, tuple) else [result]


def literally(function, *args):
    with gdsl.device("python"), np.errstate(all="ignore"):
        return function(*args)


def after_each_pass(nodes):
    """The name of each pass that changes the program, and what it leaves."""
    for name, rules in (pipeline.BEFORE_GRADIENTS | pipeline.AFTER_GRADIENTS).items():
        before, nodes = nodes, pipeline.run_pass(nodes, rules)
        if nodes != before:
            yield name, nodes


def assert_close(actual, expected, what="", slack=0.0):
    """Within rounding, relative to the largest finite element however small that is."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    allowed = TOLERANCE.get(expected.dtype, 0) * scale + slack
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed, err_msg=what)


def assert_matches_differences(loss, args, gradients, rng):
    """Along one random direction. `gradients` maps positions in `args`, which are float64."""
    directions = {at: rng.normal(size=gradient.shape) for at, gradient in gradients.items()}
    terms = np.concatenate([np.ravel(gradients[at] * way) for at, way in directions.items()])
    assert np.isfinite(terms).all(), "a gradient is not finite"

    def after(step):
        moved = {at: np.asarray(args[at] + step * way) for at, way in directions.items()}
        return loss(*(moved.get(at, arg) for at, arg in enumerate(args)))

    slopes = []
    for step in (1e-6, 1e-7, 1e-5, 1e-8, 1e-9):  # one may cross a kink or drown in rounding
        high, low = after(step), after(-step)
        slopes.append((high - low) / (2 * step))
        allowed = 1e-5 * (np.linalg.norm(terms) + 0.1) + 2e-15 * abs(high) / step
        if abs(slopes[-1] - terms.sum()) <= allowed:
            return
    raise AssertionError(f"the slope is {terms.sum()}, but finite differences give {slopes}")
