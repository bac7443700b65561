"""A traced value never passes for something else: Python gets the value's answer, or a refusal."""

import collections
import collections.abc
import contextlib
import copy
import functools
import inspect
import itertools
import json
import logging
import math
import numbers
import operator
import pickle
import sys
import types

import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import frontier, nn
from gdsl.frontend.api import tracing
from gdsl.runtime.binding import Formulas

GRAPH = gdsl.Graph([0, 1, 2, 0], [1, 2, 1, 0], 4)  # no edge enters the last vertex
Z = np.array([1, 6, 8, 0])
X = np.array([[0.5, -1.0], [0.0, 2.0], [-3.0, 0.1], [6.0, 1.0]], np.float32)
MASS = {1: 1.008, 6: 12.011, 8: 15.999}
FULL = MASS | {0: 0.0}
BONDS = {(1, 6): 1.09, (6, 8): 1.43, "other": 7.0}
ROWS = {k: np.full(2, k + 0.5, np.float32) for k in FULL}
COUNTS = collections.Counter({6: 2, 8: 1})
MADE_UP = collections.defaultdict(float, MASS)
WEIGHT = nn.Parameter([1.0])
LOG = logging.getLogger(__name__)


class Even:
    def __iter__(self):
        return iter([1])

    def __contains__(self, k):
        return k % 2 == 0


class Doubler:
    def __mul__(self, other):
        return 2 * other if isinstance(other, np.ndarray) else other


class Swallowing:
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return True


@contextlib.contextmanager
def lenient():
    try:  # noqa: SIM105
        yield
    except ZeroDivisionError:
        pass


@functools.singledispatch
def by_type(value):
    return 1.0


by_type.register(int, lambda value: 2.0)
by_type.register(np.ndarray, lambda value: 3.0)


@functools.cache
def cached_square(k):
    return k * k


def attempt(function, errors, fallback=-1.0):
    try:
        return function()
    except errors:
        return fallback


def within(manager, function):
    result = -1.0
    with manager:
        result = function()
    return result


def kept(function):
    """A handler that gives no result of its own."""
    try:
        return function()
    except Exception as error:
        raise RuntimeError("failed") from error


def shown(value):
    message = "now " + f"{value:.3f} {value!r}" + " %s" % (value,) + " {}".format(value)  # noqa: UP031, UP032
    LOG.debug(", ".join([message, str([value])]))
    print(message)
    return value


def is_first(a, b, condition):
    return (a if condition else b) is a


def tally(z, v):
    seen = {}
    seen[z[v]] = 1
    return len(seen)


def fail():
    raise KeyError("no")


HONOURED = [
    # Lookups
    lambda v, z, x: MASS.get(z[v], 0.0),
    lambda v, z, x: FULL[z[v]],
    lambda v, z, x: 2 * MASS[z[v]] if z[v] in MASS else -1,
    lambda v, z, x: sum(MASS[z[e.src]] * x[e.src] for e in v.in_edges),
    lambda v, z, x: sum(BONDS.get((z[e.src], z[v]), 1.0) for e in v.in_edges),
    lambda v, z, x: sum((z[e.src], z[v]) in BONDS for e in v.in_edges),
    lambda v, z, x: sum(map(FULL.get, [z[v], v.in_degree * 0], [0.0, 0.0])),
    lambda v, z, x: {0: 5.0, 2: x[v, 0]}.get(v.in_degree, x[v, 1]),
    lambda v, z, x: {True: 2.0, False: 3.0}[z[v] > 1],
    lambda v, z, x: {0.5: 1.0, 6: 2.0, 1e300: 4.0}.get(x[v, 0], 0.0),
    lambda v, z, x: {0.1: 1.0}.get(x[v, 1], 0.0) + (x[v, 1] in {0.1}) + 2 * (x[v, 1] in [0.1]),
    lambda v, z, x: {k: (k, 2.0 * k) for k in FULL}[z[v]][1],
    lambda v, z, x: {0: np.sin, 1: np.cos}.get(z[v], np.tanh)(x[v]),
    lambda v, z, x: ROWS[z[v]] * x[v],
    lambda v, z, x: COUNTS[z[v]] + MADE_UP.get(z[v], 3.0),
    lambda v, z, x: operator.getitem(FULL, z[v]) + operator.contains(MASS, z[v]),
    lambda v, z, x: [0, 8, 6, 1, 8].index(z[v]) + 10 * (6, 6, 1).count(z[v]),
    lambda v, z, x: z[v] in (None, "6", 8),
    lambda v, z, x: z[v] in frozenset([1, 8]),
    lambda v, z, x: 6 in [z[v], 2],
    lambda v, z, x: z[v] in Even(),
    lambda v, z, x: cached_square(z[v]),
    # Types
    lambda v, z, x: isinstance(v.in_degree, numbers.Integral),
    lambda v, z, x: isinstance(v.in_degree, int | np.integer),
    lambda v, z, x: isinstance(z[v], int),
    lambda v, z, x: isinstance(z[v] + 1, np.integer),
    lambda v, z, x: isinstance(int(z[v]), int),
    lambda v, z, x: isinstance(z[v].item(), int),
    lambda v, z, x: isinstance(x[v, 0] * 2, float),
    lambda v, z, x: isinstance(math.sqrt(abs(x[v, 0])), float),
    lambda v, z, x: isinstance(x[v].sum(), np.float32),
    lambda v, z, x: isinstance(np.where(z[v] > 1, 1.0, 2.0), np.ndarray),
    lambda v, z, x: isinstance(z[v] > 1, bool),
    lambda v, z, x: isinstance(1.0 if z[v] else 2.0, float),
    lambda v, z, x: isinstance(x[v], collections.abc.Hashable),
    lambda v, z, x: isinstance(tuple(x[e.src] for e in v.in_edges), tuple),
    lambda v, z, x: isinstance((e for e in v.in_edges), types.GeneratorType),
    lambda v, z, x: isinstance(zip(x[v]), types.GeneratorType),
    lambda v, z, x: isinstance(lambda: 0, types.FunctionType) and inspect.isfunction(lambda: 0),
    lambda v, z, x: type(float(z[v])) is float and x[v].__class__ is np.ndarray,
    lambda v, z, x: by_type(x[v]) + 10 * by_type(int(z[v])) + 100 * by_type(z[v]),
    lambda v, z, x: np.isscalar(z[v]) + 2 * np.isscalar(x[v]) + 4 * np.isscalar(v.in_degree),
    lambda v, z, x: np.iterable(z[v]) + 2 * np.iterable(v.in_edges) + 4 * np.iterable(v),
    lambda v, z, x: callable(z[v]) or callable(v),
    lambda v, z, x: Doubler() * x[v],
    lambda v, z, x: (type(v.in_degree) is tuple) + 2 * (type(v.in_degree) not in (list, dict)),
    lambda v, z, x: isinstance(np.float64(x[v, 0]), float) + 2 * isinstance(abs(z[v]), np.integer),
    lambda v, z, x: sum(len(list(group)) for _, group in itertools.groupby([1, 1, 2])),
    # Attributes
    lambda v, z, x: hasattr(z[v], "__len__") + 2 * hasattr(x[v], "__len__"),
    lambda v, z, x: hasattr(z[v], "__iter__") + 2 * hasattr(x[v], "tolist"),
    lambda v, z, x: hasattr(float(z[v]), "shape") + 2 * hasattr(v, "src") + 4 * hasattr(v, "id"),
    lambda v, z, x: sum(hasattr(e, "src") + 2 * hasattr(e, "index") for e in v.in_edges),
    lambda v, z, x: getattr(x[v], "name", 3.0) + getattr(x, "rows", 4.0) + getattr(x, "ndim", 0),
    # Identity
    lambda v, z, x: (x[v] is None) + 2 * (x is x) + 4 * (x[v, 0] is np.nan) + 8 * (id(x) == id(z)),
    lambda v, z, x: (x[v] if z[v] else -x[v]) is None,
    lambda v, z, x: (lambda a: a in [a])(x[v, 0] * np.nan),
    lambda v, z, x: copy.deepcopy([x[v]])[0] + copy.copy(x[v, 0]),
    lambda v, z, x: (x.astype(x.dtype, copy=False) is x) + 2 * (x.astype(x.dtype) is x),
    # Text
    lambda v, z, x: shown(x[v, 0]),
    lambda v, z, x: len(f"{x[v].shape} {x.dtype}"),
    # Handlers
    lambda v, z, x: attempt(lambda: x[v] / v.in_degree, ZeroDivisionError),
    lambda v, z, x: attempt(lambda: x[v, 1] / x[v, 0], Exception),
    lambda v, z, x: attempt(lambda: v.in_degree / 2 + math.tanh(z[v]), Exception),
    lambda v, z, x: attempt(lambda: 1 / (v.in_degree + 1), KeyError),
    lambda v, z, x: attempt(lambda: len(z[v]), TypeError),
    lambda v, z, x: attempt(lambda: x[v].sum(3), ValueError),
    lambda v, z, x: attempt(lambda: hash(x[v]), TypeError),
    lambda v, z, x: attempt(lambda: x[v].name, AttributeError),
    lambda v, z, x: attempt(lambda: MASS["none"], KeyError),
    lambda v, z, x: attempt(lambda: MASS["none"], KeyError) if z[v] else 0.0,
    lambda v, z, x: within(contextlib.suppress(KeyError), fail),
    lambda v, z, x: kept(lambda: 1 / (v.in_degree + 1)),
]
REFUSED = [
    # Hashing and equality
    lambda v, z, x: len({z[v], z[v] * 1}),
    lambda v, z, x: len(set([z[v], 6])),
    lambda v, z, x: len({z[e.src] for e in v.in_edges}),
    lambda v, z, x: len(frozenset(z[e.src] for e in v.in_edges)),
    lambda v, z, x: {z[v]: 1.0}.get(6, 0.0),
    lambda v, z, x: tally(z, v),
    lambda v, z, x: hash(z[v]),
    lambda v, z, x: dict(MASS).pop(z[v], 0.0),
    lambda v, z, x: dict(MASS).setdefault(z[v], 0.0),
    lambda v, z, x: types.MappingProxyType(MASS).get(z[v], 0.0),
    lambda v, z, x: {1, 6}.isdisjoint([z[v]]),
    lambda v, z, x: collections.Counter([z[v], 6])[6],
    lambda v, z, x: MASS.get(z[v]) or 0.0,
    lambda v, z, x: collections.defaultdict(float)[z[v]],
    lambda v, z, x: dict.fromkeys(range(200), 1.0)[z[v]],
    lambda v, z, x: (z[v], 1) == (6, 1),
    lambda v, z, x: sorted([z[v], 5])[0],
    lambda v, z, x: [np.sin, np.cos][z[v] % 2] == np.sin,
    lambda v, z, x: sum(i in (0, 1) for i, e in enumerate(v.in_edges)),
    lambda v, z, x: [[z[e.src] for e in v.in_edges]] == [[6]],
    # Types and attributes
    lambda v, z, x: isinstance(v.in_degree, int),
    lambda v, z, x: isinstance(len(v.in_edges), int),
    lambda v, z, x: isinstance(max(x[v, 0], 0), int),
    lambda v, z, x: isinstance(1 if z[v] else 2.0, float),
    lambda v, z, x: isinstance(not z[v], bool),
    lambda v, z, x: type(v.in_degree) is int,
    lambda v, z, x: by_type(len(v.in_edges)),
    lambda v, z, x: hasattr(len(v.in_edges), "shape"),
    lambda v, z, x: getattr(float(z[v]), "is_integer", bool)(),
    lambda v, z, x: len(dir(z[v])),
    lambda v, z, x: sys.getsizeof(x[v]),
    lambda v, z, x: len(pickle.dumps(z[v])),
    # Identity
    lambda v, z, x: is_first(x[v], -x[v], z[v] > 1),
    lambda v, z, x: operator.is_(int(z[v]), 6),
    lambda v, z, x: (z[v] > 1) is np.True_,
    lambda v, z, x: id(int(z[v])) == id(6),
    lambda v, z, x: max(v.in_edges, key=lambda e: z[e.src], default=None) is None,
    lambda v, z, x: WEIGHT.value is WEIGHT.value,
    # Text
    lambda v, z, x: str(z[v]) == "6",
    lambda v, z, x: f"{z[v]}" in ("6", "8"),
    lambda v, z, x: "6" in f"z{z[v]:d}",
    lambda v, z, x: len(repr(z[v])),
    lambda v, z, x: int(format(z[v])),
    lambda v, z, x: {"6": 1.0}.get(str(z[v]), 0.0),
    lambda v, z, x: {str(z[v]): 1.0}.get("6", 0.0),
    lambda v, z, x: ("%s" % z[v]).startswith("6"),  # noqa: UP031
    lambda v, z, x: "{}".format(z[v])[0] == "6",  # noqa: UP032
    lambda v, z, x: [str([int(z[v])])] == ["[6]"],
    lambda v, z, x: ["6"].count(str(z[v])),
    lambda v, z, x: sum(c == "6" for c in str(z[v])),
    lambda v, z, x: getattr(math, f"log{z[v]}p", math.exp)(1.0),
    lambda v, z, x: len(json.dumps(z[v], default=str)),
    lambda v, z, x: len(str(v)),
    lambda v, z, x: len("%.2s" % z[v]),  # noqa: UP031
    lambda v, z, x: len(f"{z[v]!s:.2}"),
    lambda v, z, x: sorted([z[v] + 4, z[v]], key=str)[0],
    lambda v, z, x: max([z[v] + 4, z[v]], key=lambda k: f"{k}"),
    lambda v, z, x: len(str(v.in_edges)),
    # Handlers
    lambda v, z, x: attempt(lambda: 1 / v.in_degree, ZeroDivisionError),
    lambda v, z, x: attempt(lambda: 1 // len(v.in_edges), ArithmeticError),
    lambda v, z, x: attempt(lambda: divmod(1, int(z[v]))[0], Exception),
    lambda v, z, x: attempt(lambda: operator.mod(1, int(z[v])), (KeyError, ZeroDivisionError)),
    lambda v, z, x: attempt(lambda: float(z[v]) ** -0.5, ZeroDivisionError),
    lambda v, z, x: attempt(lambda: math.log(x[v, 0]), ValueError),
    lambda v, z, x: attempt(lambda: math.exp(1000 * z[v]), OverflowError),
    lambda v, z, x: attempt(lambda: int(x[v, 1] / x[v, 0]), OverflowError),
    lambda v, z, x: attempt(lambda: MASS[z[v]], KeyError),
    lambda v, z, x: attempt(lambda: [1, 6].index(z[v]), ValueError),
    lambda v, z, x: attempt(lambda: max(z[e.src] for e in v.in_edges), ValueError),
    lambda v, z, x: attempt(lambda: np.stack([x[e.src] for e in v.in_edges]).sum(), ValueError),
    lambda v, z, x: attempt(lambda: np.linalg.inv(np.diag(x[v]))[0, 0], np.linalg.LinAlgError),
    lambda v, z, x: attempt(lambda: MASS["none"] if z[v] else 0.0, KeyError),
    lambda v, z, x: attempt(lambda: sum(MASS["none"] for e in v.in_edges), KeyError),
    lambda v, z, x: attempt(lambda: float(z[v]).is_integer(), AttributeError),
    lambda v, z, x: attempt(lambda: range(9)[v] + len(bytes(v)), TypeError),
    lambda v, z, x: attempt(lambda: np.log(z[v]), RuntimeWarning),
    lambda v, z, x: attempt(
        lambda: within(np.errstate(divide="raise"), lambda: 1 / x[v, 0]), FloatingPointError
    ),
    lambda v, z, x: within(contextlib.suppress(ZeroDivisionError), lambda: 1 / int(z[v])),
    lambda v, z, x: within(contextlib.suppress(Exception), lambda: len(str(z[v]))),
    lambda v, z, x: within(lenient(), lambda: 1 / int(z[v])),
    lambda v, z, x: within(Swallowing(), lambda: 1 / int(z[v])),
]


def line_of(function):
    return f"line {function.__code__.co_firstlineno}"


def literally(layer, *args):
    with gdsl.device("python"):
        return layer(GRAPH, *args)


@pytest.mark.parametrize("function", HONOURED, ids=line_of)
def test_honoured(function):
    """NumPy evaluates the trace: only the frontend is in question, and kernels take time."""
    layer = gdsl.vertex(function)
    call = tracing.find(layer, layer.key, (GRAPH, Z, X), {})
    with np.errstate(all="ignore"):
        (traced,) = Formulas(call.compiled.results)(call.binding)
    np.testing.assert_allclose(traced, literally(layer, Z, X), rtol=1e-6)


@pytest.mark.parametrize("function", REFUSED, ids=line_of)
def test_refused_although_python_runs_it(function):
    layer = gdsl.vertex(function)
    with pytest.raises(gdsl.CompileError) as caught:
        layer(GRAPH, Z, X)
    assert caught.value.at.file == __file__ and caught.value.advice
    assert "Either plain Python fails" not in caught.value.advice
    assert len(literally(layer, Z, X)) == 4


def test_a_lookup_follows_its_dict_and_has_a_gradient():
    table = dict(MASS)
    layer = gdsl.vertex(lambda v, z, x: table.get(z[v], 0.0) * x[v])
    for change in ({}, {6: 13.0}, {0: 4.0}):
        table.update(change)
        factors = np.array([[table.get(k, 0.0)] for k in Z])
        np.testing.assert_allclose(layer(GRAPH, Z, X), factors * X, rtol=1e-6)
    gradient = gdsl.grad(lambda x: layer(GRAPH, Z, x).sum())(X)
    np.testing.assert_allclose(gradient, factors * np.ones(2), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda v, z: MASS[z[v]], "`z` holds 0, but the dict has no such key"),
        (lambda v, z: BONDS[z[v], 6], "A value is looked up, but the dict has no such key"),
        (lambda v, z: [1, 6, 8].index(z[v]), "`z` holds 0, but that is not in the list"),
        (lambda v, z: attempt(lambda: (1.0, 2.0)[z[v]], IndexError), "No `except`"),
    ],
)
def test_what_is_not_found_raises(function, words):
    with pytest.raises(gdsl.Error, match=words) as caught:
        gdsl.vertex(function)(GRAPH, Z)
    assert __file__ in str(caught.value)


PAIR = (1, 2)
SPARSE = scipy.sparse.csr_array(X)
OTHER_GRAPH = GRAPH.reversed()


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (lambda k: type(k) is float, [2.0, np.float64(2), 2]),
        (lambda k: hasattr(k, "shape"), [2.0, np.float64(2)]),
        (lambda k: k.is_integer(), [2.0, 2.5]),
        (lambda k: attempt(lambda: k.ndim, AttributeError), [2.0, np.float64(2)]),
        (lambda k: k is PAIR, [PAIR, tuple([1, 2])]),
        (lambda k: k is math.inf, [math.inf, float("inf")]),
        (lambda k: id(k) == id(X), [X, X.copy()]),
        (lambda k: isinstance(k, np.ndarray), [np.array(2.0), [2.0], np.float32(2)]),
        (lambda k: isinstance(k, list) + 2 * isinstance(np.asarray(k), list), [[2.0], X]),
        (lambda k: (k.toarray() if scipy.sparse.issparse(k) else -k).sum(), [SPARSE, X]),
        (lambda k: hasattr(k, "tocsr") + 2 * hasattr(k, "indptr"), [SPARSE, X]),
        (lambda k: MASS.get(k[0], -1.0), [Z, Z[::-1]]),
        (lambda k: len({k[0], k[1]}), [Z, Z * 0]),
        (lambda k: hasattr(k, "with_self_loops") + 2 * hasattr(k, "edges"), [GRAPH]),
        (lambda k: k == GRAPH, [GRAPH, OTHER_GRAPH]),
        (lambda k: {GRAPH: 1.0}.get(k, 2.0), [GRAPH, OTHER_GRAPH]),
        (lambda k: hasattr(k, "tolist") + 2 * isinstance(k, nn.Parameter), [nn.Parameter(1.0)]),
    ],
)
def test_arguments_of_a_whole_array_function(function, calls):
    traced = gdsl.jit(function)
    for argument in calls * 2:
        assert traced(argument) == pytest.approx(function(argument))


def test_a_tag_on_a_parameter():
    weight = nn.Parameter(2.0)
    scaled = gdsl.jit(lambda: weight * getattr(weight, "rate", 1.0) * getattr(weight, "name", 1.0))
    assert scaled() == 2
    weight.rate = 3.0
    assert scaled() == 6


def test_text_from_data_does_not_leave_the_function():
    log = []
    for function in (lambda x: f"{x.sum()}", lambda x: log.append(str(x))):
        with pytest.raises(gdsl.CompileError, match="text that is made from the data"):
            gdsl.jit(function)(X)
    assert log == []


def test_in_a_functor_a_vertex_is_its_id():
    def chosen(v):
        return isinstance(v, int) and {1: True, 2: True}.get(v + 0, False)

    assert list(frontier.filter(GRAPH, chosen)) == [1, 2]


@pytest.mark.parametrize(
    ("body", "is_refused"),
    [
        ("return isinstance(x[v], np.ndarray) + 2 * hasattr(z[v], '__len__')", False),
        ("return (type(x[v]) is np.ndarray) + 2 * isinstance(int, type)", False),
        ("return np.isscalar(z[v]) + getattr(x, 'name', 2)", False),
        ("print(f'{z[v]}')\n return z[v]", False),
        ("return f'{z[v]}' == '6'", True),
        ("return {6: 1.0}.get(z[v], 0.0)", True),
        ("try:\n  return 1 / int(z[v] + 1)\n except ZeroDivisionError:\n  return 0", True),
        ("try:\n  return 1 if z[v] else 2\n except:\n  return 0", True),
    ],
)
def test_functions_with_no_source(body, is_refused):
    namespace = {"np": np}
    exec(f"def f(v, z, x):\n {body}", namespace)
    layer = gdsl.vertex(namespace["f"])
    if is_refused:
        with pytest.raises(gdsl.CompileError):
            layer(GRAPH, Z, X)
    else:
        assert layer(GRAPH, Z, X).tolist() == literally(layer, Z, X).tolist()


class Mean(nn.Module):
    @gdsl.vertex
    def forward(self, v, x):
        return gdsl.mean(x[e.src] for e in v.in_edges)


@pytest.mark.parametrize("device", ["cpu", "python"])
@pytest.mark.parametrize("layer", [Mean(), gdsl.vertex(lambda v, x: x[v])])
def test_something_else_in_place_of_the_graph(layer, device):
    edge_index = np.array([GRAPH.src, GRAPH.dst])
    with gdsl.device(device):
        for args in ((edge_index, X), (X, edge_index)):
            with pytest.raises(gdsl.Error, match=r"it is an array\. .*Graph\.from_edge_index"):
                layer(*args)
        with pytest.raises(gdsl.Error, match="Pass the graph first"):
            layer(X, X, GRAPH)
