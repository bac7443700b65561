"""A trace is reused when it fits, and never when it does not."""

import collections
import copy
import gc
import operator
import pickle
import subprocess
import sys
import textwrap
import types
import weakref

import layers
import numpy as np
import pytest
import scipy.sparse

import gdsl
from gdsl import nn

EDGE, X = gdsl.Graph([0], [1]), np.array([3, 0], "f4")
SCALE = 2.0


@pytest.fixture
def traces(monkeypatch, capsys):
    """Gives how many traces were made since it was last called."""
    monkeypatch.setenv("GDSL_LOG", "compile")
    return lambda: capsys.readouterr().err.count("tracing")


def python(script, *args):
    done = subprocess.run(
        [sys.executable, *args], input=textwrap.dedent(script), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@gdsl.vertex
def summing(v, x):
    return sum(x[e.src] for e in v.in_edges)


def test_c18_a_new_graph_of_the_same_size(traces):
    x = np.array([1, 20, 300], "f4")
    assert summing(gdsl.Graph([0, 1], [1, 2]), x).tolist() == [0, 1, 20]
    traces()
    gc.collect()
    assert summing(gdsl.Graph([2, 0], [0, 1]), x).tolist() == [300, 1, 0]
    assert summing(EDGE, X).tolist() == [0, 3]
    assert traces() == 0


def scaling(k):
    return gdsl.vertex(lambda v, x: sum(k * x[e.src] for e in v.in_edges))


def test_c19_closures_of_one_function(tmp_path):
    assert [scaling(k)(EDGE, X)[1] for k in (2, 5)] == [6, 15]
    (tmp_path / "again.py").write_text(
        "import gdsl\n"
        "def scaling(k):\n"
        "    return gdsl.vertex(lambda v, x: sum(k * x[e.src] for e in v.in_edges))\n"
        "print(*[scaling(k)(gdsl.Graph([0], [1]), [3, 0])[1] for k in (5, 2)])\n"
    )
    assert python("", tmp_path / "again.py") == ["15.0", "6.0"]


def test_c20_a_notebook_cell_redefined():
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        run = InteractiveShell.instance().run_cell
        run("import gdsl\\ngraph, x = gdsl.Graph([0, 1], [2, 2]), [2, 8, 0]")
        loop = "@gdsl.vertex\\ndef f(v, x):\\n t = 0\\n"
        loop += " for e in v.in_edges:\\n  t += x[e.src]\\n return t"
        for cell in (loop, loop + " / max(v.in_degree, 1)"):
            run(cell).raise_error()
            run("print(*f(graph, x))").raise_error()
    """
    assert list(map(float, python(script))) == [0, 0, 10, 0, 0, 5]


NO_SOURCE = """
import math, numpy as np, gdsl
from gdsl import nn
k, shift = 2.0, np.zeros(1)
def helper(u, x):
    return math.sqrt(x[u]) * k
@gdsl.vertex
def generators(v, x):
    alpha = gdsl.softmax(0 * x[e.src] for e in v.in_edges)
    return sum(a * helper(e.src, x) for a, e in zip(alpha, v.in_edges)) + len(v.in_edges) + shift[0]
@gdsl.vertex
def statement_loop(v, x):
    total = 0
    for e in v.in_edges:
        total += x[e.src]
    return total
@gdsl.vertex
def branch(v, x):
    return x[v] if x[v] > 0 else 0
@gdsl.vertex
def list_of_ones(v, x):
    return sum([1 for e in v.in_edges])
class Net(nn.Module):
    def __init__(self):
        self.layer, self.factor = nn.Linear(1, 1), 1.0
    def forward(self, graph, x):
        return self.layer(generators(graph, x)[:, None]) * self.factor
"""


def test_c20_functions_with_no_source():
    namespace = {}
    exec(NO_SOURCE, namespace)
    made, graph = types.SimpleNamespace(**namespace), gdsl.Graph([0, 1], [2, 2])
    x = np.array([4, 16, 0], "f4")
    assert made.generators(graph, x).tolist() == [0, 0, 8]
    namespace["k"], made.shift[0] = 1.0, 10
    assert made.generators(graph, x).tolist() == [10, 10, 15]
    for layer in (made.statement_loop, made.branch, made.list_of_ones):
        with pytest.raises(gdsl.CompileError, match="in a file or a notebook cell"):
            layer(graph, x)

    namespace |= {"model": made.Net(), "graph": graph}
    namespace["optimizer"] = nn.SGD(namespace["model"].parameters(), lr=1e-3)
    exec(
        "@gdsl.jit\ndef step(x):\n loss = (model(graph, x) ** 2).mean()\n"
        " optimizer.minimize(loss)\n return loss",
        namespace,
    )
    assert namespace["step"](x) > namespace["step"](x) > 0
    namespace["model"].factor = 0.0
    assert namespace["step"](x) == 0


def test_a_command_line_program_has_its_source():
    program = (
        "import gdsl\n@gdsl.vertex\ndef f(v, x):\n return x[v] if x[v] > 1 else -1\n"
        "print(*f(gdsl.Graph([0], [1]), [3, 0]))"
    )
    assert python("", "-c", program, "extra") == ["3.0", "-1.0"]


def test_a_file_that_is_edited_after_import(tmp_path, monkeypatch):
    text = (
        "import gdsl\ndef helper(h):\n    return h * 2 if h > 0 else h\n"
        "@gdsl.vertex\ndef f(v, x):\n    return helper(x[v]) + 1\n"
    )
    (path := tmp_path / "edited_layer.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    import edited_layer

    path.write_text(text.replace("* 2", "* 70").replace("+ 1", "- 1"))
    assert edited_layer.f(EDGE, X).tolist() == [7, 1]


def test_two_lambdas_on_one_line():
    first, second = (lambda v, x: x[v] + 1 if x[v] else 0), (lambda v, x: x[v] - 1 if x[v] else 0)
    assert [gdsl.vertex(f)(EDGE, X)[0] for f in (first, second)] == [4, 2]


def test_a_global_number_is_a_run_time_value(traces, monkeypatch):
    layer = gdsl.vertex(lambda v, x: x[v] * SCALE**2)
    assert layer(EDGE, X)[0] == 12
    traces()
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert layer(EDGE, X)[0] == 27
    assert traces() == 0


class Settings:
    factor = 1

    def __init__(self):
        self.mode, self.table, self.layers, self.unread = "add", np.ones(2, "f4"), [1.0], []
        self.options = {"shift": 0.0}

    @property
    def doubled(self):
        return 2 * self.factor

    def activate(self, h):
        return h


def test_everything_that_a_function_reads_may_change(traces, monkeypatch):
    settings, helper = Settings(), lambda h: h

    @gdsl.vertex
    def layer(v, x):
        h = x[v] * settings.table[v] * settings.doubled + settings.options["shift"]
        for term in settings.layers:
            h = h + term if settings.mode == "add" else h * term
        return helper(settings.activate(h)) + getattr(settings, "late", 0)

    def check():
        with gdsl.device("python"):
            expected = layer(EDGE, X).tolist()
        assert layer(EDGE, X).tolist() == expected != results[-1]
        results.append(expected)

    results = [None]
    check()
    traces()
    settings.table[0] = 5
    check()
    settings.options["shift"] = settings.layers[0] = 3.0
    check()
    monkeypatch.setattr(Settings, "factor", 4)
    settings.unread.append(1)
    check()
    assert traces() == 0
    for change in (
        lambda: settings.layers.append(2.0),
        lambda: setattr(settings, "mode", "multiply"),
        lambda: setattr(settings, "late", 7),
        lambda: monkeypatch.setattr(Settings, "activate", lambda self, h: -h),
        lambda: setattr(settings, "activate", lambda h: h + 1),
    ):
        change()
        check()
    helper = np.sqrt
    check()


def test_an_array_that_numpy_itself_reads_is_not_stale():
    matrix = np.array([[2.0]])
    layer = gdsl.vertex(lambda v, x: x[v] * np.linalg.inv(matrix)[0, 0])
    assert layer(EDGE, X)[0] == 1.5
    matrix[0, 0] = 3
    assert layer(EDGE, X)[0] == 1


def test_a_generator_function_is_not_stale():
    terms = [1.0, 2.0]

    def each():
        yield from terms

    layer = gdsl.vertex(lambda v, x: x[v] + sum(each()))
    assert layer(EDGE, X)[0] == 6
    terms[1] = 10.0
    assert layer(EDGE, X)[0] == 14


def test_objects_of_other_libraries_are_not_stale():
    window, pick = collections.deque([1.0]), operator.itemgetter(0)
    layer = gdsl.vertex(lambda v, x: x[v] * sum(window) + pick((10, 20)))
    assert layer(EDGE, X)[0] == 13
    window.append(1.0)
    assert layer(EDGE, X)[0] == 16
    pick = operator.itemgetter(1)
    assert layer(EDGE, X)[0] == 26


def test_a_trace_keeps_no_argument_alive():
    graph, x, w = gdsl.Graph([0], [1]), np.ones((2, 3)), np.ones(1)
    gdsl.value_and_grad(lambda *args: layers.graph_sum(*args).sum(), 1)(graph, x, w)
    references = [weakref.ref(graph), weakref.ref(x)]
    del graph, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_indices_and_sparse_matrices_changed_in_place():
    table_gradient = gdsl.grad(lambda table, ids: table[ids].sum())
    ids, table = np.array([0, 0, 1]), np.zeros(3, "f4")
    assert table_gradient(table, ids).tolist() == [2, 1, 0]
    ids[0] = 2
    assert table_gradient(table, ids).tolist() == [1, 1, 1]
    ids[1] = 3
    with pytest.raises(ValueError, match="`ids` holds 3"):
        table_gradient(table, ids)

    matrix, product = scipy.sparse.csr_array(np.eye(2, dtype="f4")), gdsl.jit(lambda a, b: a @ b)
    assert product(matrix, X).tolist() == [3, 0]
    matrix.indices[:], matrix.data[:] = [1, 0], [1, 2]
    assert product(matrix, X).tolist() == [0, 6]


def test_work_on_a_constant_is_done_once():
    layer = gdsl.jit(lambda graph, x, k: summing(graph, x) * k[0])
    x = gdsl.constant(np.array([3, 0], "f4"))
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 1
    assert layer(EDGE, x, X).tolist() == [0, 9]
    assert [k.kind for k in gdsl.explain(layer, EDGE, x, X).kernels if k.once] == ["advance"]
    assert layer(EDGE, gdsl.constant(x + 1), X).tolist() == [0, 12]
    assert layer(EDGE.reversed(), x, X).tolist() == [0, 0]


class Scaled(nn.Module):
    def __init__(self, scale):
        self.scale, self.plain = nn.Parameter(scale), summing

    @gdsl.vertex
    def forward(self, v, x):
        return self.scale * self.plain(v, x)


def test_modules_that_are_copied_or_pickled(traces):
    model = Scaled(2.0)
    assert model(EDGE, X)[1] == 6
    traces()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.scale.value = 5.0
        assert (twin(EDGE, X)[1], model(EDGE, X)[1]) == (15, 6)
    assert traces() == 0
