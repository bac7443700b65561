"""What cannot be honoured is refused at the user's line, which is marked `# here`."""

import inspect
import random

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import gdsl
from gdsl import nn

GRAPH = gdsl.Graph([0, 1, 2, 0], [1, 2, 1, 0], 3)
ARRAYS = {"x": np.ones((3, 4), "f4"), "w": np.ones(4, "f4"), "W": np.ones((5, 2), "f4")}
REFUSED = {}
LOG = []


def refused(words):
    return lambda function: REFUSED.setdefault(function.__name__, (function, words))


@refused("`break` inside an edge loop")
def breaks(v, x):
    total = 0
    for e in v.in_edges:
        total += x[e.src]
        break  # here
    return total


@refused("`return` inside an edge loop")
def returns(v, x, w):
    for e in v.in_edges:
        if w[e] > 0:
            return x[e.src]  # here
    return x[v]


@refused("`while` loop")
def loops_on_data(v, x):
    h = x[v]
    while h.sum() > 1:  # here
        h = h / 2
    return h


@refused("`while` loop")
def leaves_while_on_data(v, x):
    h = x[v]
    while True:  # here
        h = h / 2
        if h.sum() < 1:
            return h


@refused("`last` is set inside an edge loop")
def escapes(v, x):
    last = x[v]
    for e in v.in_edges:
        last = x[e.src]
    return last  # here


@refused("`e` is set inside an edge loop")
def edge_escapes(v, x):
    for e in v.in_edges:  # noqa: B007
        pass
    return x[e.src]  # here


@refused("after the loop has ended")
def escapes_in_a_closure(v, x):
    getters = [lambda e=e: x[e.src] for e in v.in_edges]
    return sum(get() for get in getters)  # here


@refused("`h` carries a value")
def recurrent(v, x):
    h = x[v]
    for e in v.in_edges:
        h = 0.5 * h + x[e.src]  # here
    return h


@refused("`count` carries a value")
def reads_its_counter(v, x):
    total, count = 0, 0
    for e in v.in_edges:
        count += 1  # here  # noqa: SIM113
        total += x[e.src] / count
    return total


@refused("`total` carries a value")
def mixes_updates(v, w):
    total = 0
    for e in v.in_edges:
        total = max(total, 1) + w[e]  # here
    return total


@refused("`best` carries a value")
def starts_as_none(v, x):
    best = None
    for e in v.in_edges:
        best = x[e.src] if best is None else np.maximum(best, x[e.src])  # here
    return best


@refused("writes to the argument `x`")
def assigns_to_argument(v, x):
    x[v] = 0  # here
    return x[v]


@refused("writes to the argument `x`")
def adds_into_a_view(v, x):
    total = x[v]
    for e in v.in_edges:
        total += x[e.src]  # here
    return total


@refused("`same` shares its memory")
def changes_an_alias(v, x):
    h = x[v] * 2
    same = h
    h += 1  # here
    return same


@refused("`b` shares its memory")
def two_names_for_one_accumulator(v, x):
    a = b = np.zeros(4)
    for e in v.in_edges:
        a += x[e.src]  # here
        b += 1
    return a + b


@refused("does not compile `svd`")
def unknown_function(v, x):
    return np.linalg.svd(x[v].reshape(2, 2))[1]  # here


@refused("does not compile `gammaln`")
def unknown_ufunc(v, x):
    return scipy.special.gammaln(x[v])  # here


@refused("does not know `expm`")
def unknown_library_function(v, x):
    return scipy.linalg.expm(x[v].reshape(2, 2))  # here


@refused("name 'missing' is not defined")
def unknown_name(v, x):
    return missing(x[v])  # here  # noqa: F821


@refused("shape (4,) and `W` of shape (5, 2)")
def shapes_differ(v, x, W):
    return x[v] @ W  # here


@refused("Cannot combine")
def does_not_broadcast(v, x):
    return x[v] + x[v][:3]  # here


@refused("pick an end: `x[e.src]`")
def vertex_array_by_edge(v, x):
    return sum(x[e] for e in v.in_edges)  # here


@refused("Pairs of edges must follow from the graph alone")
def pairs_at_a_vertex_that_data_picks(v, w):
    best = max(v.in_edges, key=lambda e: w[e])
    return sum(w[best] * w[f] for f in best.src.in_edges)  # here


@refused("A dict is changed inside an edge loop")
def changes_a_dict(v, x):
    seen = {"total": 0}
    for e in v.in_edges:
        seen["total"] = x[e.src]  # here
    return seen["total"]


@refused("A list is changed inside an edge loop")
def changes_a_list_item(v, x):
    totals = [0, 0]
    for e in v.in_edges:
        totals[0] += x[e.src]  # here
    return totals[0]


@refused("`total` belongs to another function")
def changes_a_nonlocal(v, x):
    total = 0

    def add(e):
        nonlocal total
        total = total + x[e.src]  # here

    for e in v.in_edges:
        add(e)
    return total


@refused("`LOG` lies outside the function")
def changes_a_global(v, x):
    LOG.append(1)  # here
    return x[v]


@refused("length and order depend on the graph")
def first_neighbour(v, x):
    return x[v.in_edges[0].src]  # here


@refused("position in its loop")
def uses_the_position(v, x):
    return sum(i * x[e.src] for i, e in enumerate(v.in_edges))  # here


@refused("do not run over the same edges")
def zips_other_edges(v, w):
    return sum(w[e] * w[f] for e, f in zip(v.in_edges, v.out_edges))  # here


@refused("do not run over the same edges")
def zips_past_a_filter(v, x, w):
    alpha = gdsl.softmax(w[e] for e in v.in_edges if w[e] > 0)
    return sum(p * x[e.src] for p, e in zip(alpha, v.in_edges))  # here


@refused("`cumprod` needs a fixed number")
def numpy_over_edges(v, x):
    return np.cumprod([x[e.src] for e in v.in_edges])  # here


@refused("`gdsl.max` over edges")
def builtin_max_of_rows(v, x):
    return max(x[e.src] for e in v.in_edges)  # here


@refused("Cannot branch on")
def branches_on_a_row(v, x):
    return x[v] if x[v] > 0 else 0  # here


@refused("gives a new result at each call")
def python_random(v, x):
    return x[v] * random.random()  # here


@refused("gives a new result at each call")
def numpy_random(v, x):
    return x[v] + np.random.normal(size=4)  # here


@refused("cannot raise or assert")
def asserts_on_data(v, x):
    if x[v].sum() < 0:
        raise ValueError("negative")  # here
    return x[v]


@refused("is not commutative")
def reduce_in_order(v, x):
    return gdsl.reduce(lambda a, b: 2 * a + b, (x[e.src] for e in v.in_edges), 0.0)  # here


@refused("is not associative")
def reduce_by_halves(v, x):
    return gdsl.reduce(lambda a, b: (a + b) / 2, (x[e.src] for e in v.in_edges), 0.0)  # here


@refused("`initial` as its identity")
def reduce_from_one(v, x):
    return gdsl.reduce(np.add, (x[e.src] for e in v.in_edges), 1.0)  # here


@refused("this is a vertex")
def arithmetic_on_a_vertex(v, x):
    return x[v] * v  # here


@refused("not compared with `is`")
def compares_identity(v, x):
    return sum(x[e.src] for e in v.in_edges if e.src is not v)  # here


@refused("Python needs a fixed integer")
def range_of_data(v, x):
    return sum(x[v] for _ in range(v.in_degree + 1))  # here


@refused("returns nothing")
def forgets_to_return(v, x):
    x[v] * 2  # here


@refused("would never train")
def makes_a_parameter(v, x):
    return x[v] * nn.Parameter(1.0)  # here


@refused("A vertex has `in_edges`")
def asks_for_neighbours(v, x):
    return sum(x[u] for u in v.neighbors)  # here


@refused("An edge has `src` and `dst`")
def unpacks_an_edge(v, x):
    return sum(x[u] for u, _ in v.in_edges)  # here


@refused("Leave out the parentheses")
def calls_the_edges(v, x):
    return sum(x[e.src] for e in v.in_edges())  # here


@refused("not PyTorch's")
def uses_a_tensors_method(v, x):
    return x[v].unsqueeze(0)  # here


@refused("`axis=`")
def uses_a_tensors_keyword(v, x):
    return x[v].sum(dim=0)  # here


@refused("the scores of all the edges")
def softmax_of_one_score(v, x, w):
    return sum(gdsl.softmax(w[e]) * x[e.src] for e in v.in_edges)  # here


@refused("one edge at a time")
def indexes_by_all_neighbours(v, x):
    return x[[e.src for e in v.in_edges]].sum(0)  # here


@pytest.mark.parametrize("name", REFUSED)
def test_refused_at_the_users_line(name):
    function, words = REFUSED[name]
    args = [ARRAYS[name] for name in list(inspect.signature(function).parameters)[1:]]
    with pytest.raises(gdsl.CompileError) as caught:
        gdsl.vertex(function)(GRAPH, *args)
    error = caught.value
    assert words in str(error)
    assert error.at.file == __file__ and "# here" in error.at.text
    assert f"line {error.at.number}" in str(error) and error.advice


@pytest.mark.parametrize(
    "layer",
    [
        lambda v, x: sum(x[e.dst] for e in v.out_edges),
        lambda v, x: sum(x[e.src] / e.src.in_degree for e in v.in_edges),
        lambda v, x: sum(x[e.src] for e in v.in_edges if e.src != v),
    ],
)
def test_what_has_no_meaning_on_a_bipartite_graph(layer):
    with pytest.raises(gdsl.CompileError, match="no meaning on a bipartite graph"):
        gdsl.vertex(layer)(gdsl.Graph([0, 2], [0, 1], (3, 3)), ARRAYS["x"])


@gdsl.vertex
def typed(v, x, kind, W):
    return sum(x[e.src] * W[kind[e]] for e in v.in_edges)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"kind": np.array([0, 1, 7, 0])}, ValueError, "`kind` holds 7, but `W` has 2 rows"),
        ({"kind": np.array([0, -3, 1, 0])}, ValueError, "`kind` holds -3"),
        ({"kind": np.array([0, 2**32, 1, 0])}, ValueError, "`kind` holds 4294967296"),
        ({"kind": np.zeros(4, "f4")}, TypeError, "`kind` is used as an index"),
        ({"W": np.ones(2)}, TypeError, "`W` is float64, but `x` is float32"),
        ({"x": np.ones((3, 4), "f2")}, TypeError, "`x` has dtype float16"),
        ({"x": np.array(["a", "b", "c"])}, TypeError, "`x` has dtype <U1"),
        ({"x": [[1, 2], [3], [4, 5]]}, ValueError, "rows of `x` differ"),
        ({"x": np.ma.masked_all((3, 4))}, TypeError, "`x` is a masked array"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "python"])
def test_bad_data_names_the_argument(change, kind, words, device):
    good = {"x": ARRAYS["x"], "kind": np.array([0, 1, -1, 0]), "W": np.ones(2, "f4")}
    with gdsl.device(device):
        assert typed(GRAPH, **good)[:, 0].tolist() == [1, 2, 1]
        with pytest.raises(kind, match=words) as caught:
            typed(GRAPH, **good | change)
    assert isinstance(caught.value, gdsl.Error)


def test_a_missing_graph_is_named():
    with pytest.raises(TypeError, match=r"must be a `gdsl\.Graph`"):
        typed(ARRAYS["x"], np.zeros(4, int), np.ones(2, "f4"))


def test_an_index_that_only_a_kernel_can_check():
    layer = gdsl.vertex(lambda v, s, table: table[int(s[v] * 2)])
    table = np.array([5, 6, 7], "f4")
    assert layer(GRAPH, np.array([0, 0.5, 1], "f4"), table).tolist() == [5, 6, 7]
    for bad, shown in ((50, "100"), (np.inf, "9223372036854775807")):
        with pytest.raises(ValueError, match=f"holds {shown}, but `table` has 3 rows"):
            layer(GRAPH, np.array([0, bad, 1], "f4"), table)


def test_an_id_that_no_edge_reads_is_no_fault():
    layer = gdsl.vertex(lambda v, z, table: sum(table[z[e.src]] for e in v.in_edges))
    assert layer(gdsl.Graph([0], [1]), np.array([1, 99]), np.array([5.0, 6])).tolist() == [0, 6]


def test_the_users_own_exception_passes_through():
    @gdsl.vertex
    def picky(v, x, mode):
        if mode != "sum":
            raise KeyError(mode)
        return x[v]

    with pytest.raises(KeyError, match="max"):
        picky(GRAPH, ARRAYS["x"], "max")


def test_lack_of_memory_is_not_blamed_on_the_language():
    with pytest.raises(gdsl.Error, match="Out of memory") as caught:
        gdsl.jit(lambda x: x + np.linspace(0, 1, 2**56).sum())(np.ones(3))
    assert not isinstance(caught.value, gdsl.CompileError)
