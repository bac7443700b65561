"""Corners of Python where tracing once for all rows could give something else."""

import collections
import functools
import itertools
import math
import os
import types

import numpy as np
import pytest

import gdsl
from gdsl import nn

GRAPH = gdsl.Graph([0, 1, 2, 0, 3, 3, 1, 2], [1, 2, 1, 0, 1, 2, 0, 3], 5)
X = np.random.default_rng(0).normal(size=(5, 3))
HONOURED, REFUSED = [], []


def add_one(h):
    h += 1
    return h


class Private:
    def __init__(self):
        self.__scale = 2.0

    def apply(self, h):
        return h * self.__scale


@HONOURED.append
def generator_on_both_sides(v, x):
    near = (x[e.src] for e in v.in_edges)
    return gdsl.mean(near) if v.in_degree > 1 else 2 * sum(near)


@HONOURED.append
def map_runs_once(v, x):
    near = map(lambda e: x[e.src], v.in_edges)
    return (
        sum(near) + sum(near) + sum(k * x[e.src] for k, e in zip(itertools.repeat(2), v.in_edges))
    )


@HONOURED.append
def list_that_grows_while_it_is_read(v, x):
    rows = [x[v]]
    for h in rows:
        if len(rows) < 3:
            rows.append(2 * h)
    return sum(rows)


@HONOURED.append
def key_is_evaluated_once(v, x):
    places, h = [0, 1, 2], x[v] * 1
    h[places.pop()] += 1
    h[places.pop()] *= 3
    return h


@HONOURED.append
def containers_change_in_place(v, x):
    first = second = {"k": 1}
    first |= {"k": 2}
    return Private().apply(x[v]) * second["k"]


@HONOURED.append
def fallback_lists(v, x):
    near = [x[e.src] for e in v.in_edges if x[e.src][0] > 0] or [x[v]]
    if x[v][1] > 0:
        near = [x[e.dst] for e in v.out_edges]
    near.append(-x[v])
    return gdsl.max(near)


@HONOURED.append
def fixed_positions_before_the_edges(v, x):
    alpha = gdsl.softmax([x[v][0]] + [x[e.src][0] for e in v.in_edges])
    return alpha[0] * x[v] + sum(a * x[e.src] for a, e in zip(alpha[1:], v.in_edges))


@HONOURED.append
def function_chosen_by_data(v, x):
    return sum([np.tanh, np.log, np.sin][np.argmax(x[e.src])](x[e.src] ** 2) for e in v.in_edges)


@HONOURED.append
def numpy_spellings(v, x):
    near = [x[v], *(x[e.src] for e in v.in_edges)]
    safe = np.divide(x[v], v.in_degree, out=np.zeros(3), where=v.in_degree > 0)
    extremes = functools.reduce(np.maximum, near) + np.minimum.reduce([x[v], safe])
    return np.stack(near).mean(0) + np.array(near).sum(0) + extremes + math.isclose(x[v][0], 0)


@REFUSED.append
def reads_the_list_that_it_builds(v, x):
    kept = []
    for e in v.in_edges:
        if len(kept) < 1:
            kept.append(x[e.src])
    return sum(kept) + x[v]


@REFUSED.append
def counts_with_an_iterator(v, x):
    counter = itertools.count(1)
    return sum(next(counter) * x[e.src] for e in v.in_edges)


@REFUSED.append
def uses_up_a_generator_in_one_branch(v, x):
    near, total = (x[e.src] for e in v.in_edges), x[v]
    if x[v][0] > 0:
        total = sum(near)
    return total + 2 * sum(near)


@REFUSED.append
def adds_python_bools(v, x):
    return (not x[v][0] > 0) + (not x[v][1] > 0)


@REFUSED.append
def changes_the_items_of_a_list(v, x):
    near = [2 * x[e.src] for e in v.in_edges]
    return sum(add_one(m) for m in near) + sum(near)


@REFUSED.append
def changes_a_temporary(v, x):
    h = 2 * x[v]
    return h + add_one(h)


@REFUSED.append
def changes_one_of_two(v, x):
    a, b = 2 * x[v], 3 * x[v]
    add_one(a if x[v][0] > 0 else np.asarray(b))
    return a + b


@REFUSED.append
def changes_a_namespace_in_a_branch(v, x):
    box = types.SimpleNamespace(k=1.0)
    if x[v][0] > 0:
        box.k = 2.0
    return box.k * x[v]


@REFUSED.append
def changes_a_deque_in_a_loop(v, x):
    seen = collections.deque()
    for _ in v.in_edges:
        seen.append(1)
    return len(seen) * x[v]


@REFUSED.append
def lets_numpy_write_in_a_branch(v, x):
    h = np.ones((3, 3))
    if x[v][0] > 0:
        np.fill_diagonal(h, 0)
    return x[v] @ h


@REFUSED.append
def tests_a_flag_by_identity(v, x):
    first, total = True, 0
    for e in v.in_edges:
        total, first = total + x[e.src] * (2 if first is True else 1), False
    return total


@REFUSED.append
def catches_an_empty_maximum(v, x):
    try:
        return max(x[e.src][0] for e in v.in_edges)
    except ValueError:
        return -1.0


@REFUSED.append
def changes_what_a_generator_reads(v, x):
    k, total = 1.0, 0
    for term in (k * i for i in range(3)):
        total, k = total + term, k + 1
    return total * x[v]


@REFUSED.append
def rounds_to_half_precision(v, x):
    return x[v].astype(np.float16)


@pytest.mark.parametrize("function", HONOURED)
def test_honoured(function):
    layer = gdsl.vertex(function)
    with gdsl.device("python"):
        literal = layer(GRAPH, X)
    np.testing.assert_allclose(layer(GRAPH, X), literal, atol=1e-12)


@pytest.mark.parametrize("function", REFUSED)
def test_refused_although_python_runs_it(function):
    layer = gdsl.vertex(function)
    with pytest.raises(gdsl.CompileError) as caught:
        layer(GRAPH, X)
    assert caught.value.at.file == __file__
    with gdsl.device("python"):
        assert len(layer(GRAPH, X)) == 5


class Base:
    k = 1.0


class Derived(Base):
    def __mul__(self, x):
        return x * TABLE[0]

    def inherited(self):
        return super().k


TABLE, OTHER, THING = [1.0], [5.0], Derived()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * type(THING).k,
        lambda x: x * THING.inherited(),
        lambda x: THING * x,
        lambda x: x * float(os.environ["GDSL_TEST_SCALE"]),
        lambda x: x * (TABLE if x.sum() > 0 else OTHER)[0],
        lambda x: (x, TABLE)[::-1],
    ],
)
def test_no_read_is_stale(function, monkeypatch):
    compiled, x = gdsl.jit(function), np.ones(1)
    for value in (2.0, 3.0):
        monkeypatch.setattr(Base, "k", value)
        monkeypatch.setenv("GDSL_TEST_SCALE", str(value))
        TABLE[0] = value
        assert np.ravel(compiled(x))[0] == value


def test_numbers_that_change_their_type():
    scale, ones = gdsl.jit(lambda x, k: x * max(1, k) * 2**-k), np.ones(1, int)
    assert [scale(ones, k)[0] for k in (-1, 2, 0.0, 3.0)] == [2, 0.5, 1, 0.375]


def test_which_arguments_are_the_same_object():
    x, y = np.ones(1), np.ones(1)
    double_if_same = gdsl.jit(lambda a, b: 2 * a if a is b else a)
    assert [double_if_same(x, other)[0] for other in (x, y, x)] == [2, 1, 2]

    @gdsl.jit
    def write_then_read(p, q):
        p.k = 5.0
        return x * q.k

    a, b = types.SimpleNamespace(k=1.0), types.SimpleNamespace(k=2.0)
    assert (write_then_read(a, b), write_then_read(b, b)) == (2, 5)


def test_ambiguous_calls_are_refused():
    with pytest.raises(gdsl.CompileError, match="On a list"):
        gdsl.jit(lambda a, b: a + b)([1, 2], [3, 4])
    with pytest.raises(gdsl.CompileError, match="only while compiling"):
        gdsl.jit(lambda: gdsl.seed(0))()
    parameter = nn.Parameter(3.0)
    with pytest.raises(ValueError, match="passed twice"):
        gdsl.grad(lambda a, b: a * b)(parameter, parameter)
    with pytest.raises(gdsl.CompileError, match="cannot be taken of a parameter"):
        gdsl.vertex(lambda v: gdsl.grad(lambda p: p * v.in_degree)(parameter))(GRAPH)
    times = np.arange(5) + 1.7e9
    with pytest.raises(TypeError, match="`times` is float64"):
        gdsl.edge(lambda e, x: x[e.src] * (times[e.dst] - times[e.src]))(GRAPH, X.astype("f4"))
    with pytest.raises(TypeError, match="`x` is indexed, but it is None"):
        gdsl.vertex(lambda v, x: x[v])(GRAPH, None)


def test_hand_written_gradients_add_no_nan_and_are_never_passed_over():
    root = gdsl.edge(lambda e, w: math.sqrt(w[e]))
    root.backward("w")(lambda e, grad, w: grad[e] * 0.5 / math.sqrt(w[e]))
    layer = gdsl.vertex(lambda v, w: sum(root(e, w) for e in v.in_edges if w[e] > 0))
    w = np.array([4, -1, 0, 1, -4, 4, 1, -1.0])
    gradient = gdsl.grad(lambda w: layer(GRAPH, w).sum())(w)
    assert gradient.tolist() == [0.25, 0, 0, 0.5, 0, 0.25, 0.5, 0]

    pair = gdsl.vertex(lambda v, x: x[0][v] * x[1][v])
    pair.backward("x")(lambda v, grad, x: grad[v])
    with pytest.raises(gdsl.CompileError, match="must be given as one array"):
        pair(GRAPH, (X, X))


def test_common_idioms_do_not_depend_on_the_row_count(monkeypatch, capsys, rng):
    def idioms(x, y, rate):
        picked = x[np.arange(len(x)), y] + np.take_along_axis(x, y[:, None], 1)[:, 0]
        return (np.stack([x, x * x]).mean(0) + np.max([x, -x], axis=0)) * picked[:, None] * rate

    compiled = gdsl.jit(idioms)
    monkeypatch.setenv("GDSL_LOG", "compile")
    for rows, rate in ((4, 0.5), (7, np.float64(2))):
        args = rng.normal(size=(rows, 3)), rng.integers(0, 3, rows), rate
        np.testing.assert_allclose(compiled(*args), idioms(*args))
    assert capsys.readouterr().err.count("tracing") == 1
