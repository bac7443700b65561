import re

import pytest

LAYERS = """
import gdsl
from gdsl import nn
from factors import TWO

@gdsl.vertex
def weighted(v, x, w, scale=1.0):
    return scale * TWO * sum(w[e] * x[e.src] for e in v.in_edges)

@gdsl.vertex
def typed(v, x, kind, W):
    return sum(x[e.src] @ W[kind[e]] for e in v.in_edges)

@gdsl.vertex
def pooled(v, x, heads, *, mode):
    rows = [x[e.src].reshape(heads, -1) for e in v.in_edges]
    return gdsl.max(rows) if mode == "max" else sum(rows)

@gdsl.edge
def ends(e, x):
    return x[e.src], x[e.dst] * 2

@gdsl.vertex
def stops(v, x):
    total = 0
    for e in v.in_edges:
        total += x[e.src]
        break
    return total

@gdsl.jit
def twice(graph, x, w):
    return weighted(graph, weighted(graph, x, w), w)

layer = nn.GCNConv(8, 4)
"""
WEIGHTED = "weighted", "--arg", "x=V,8", "--arg", "w=E"


@pytest.fixture
def explain(cli, tmp_path):
    (tmp_path / "mine.py").write_text(LAYERS)
    (tmp_path / "factors.py").write_text("TWO = 2")
    return lambda name, *options: cli("explain", f"{tmp_path / 'mine.py'}:{name}", *options)


def kernels(run):
    assert run.code == 0, run.err
    return int(re.search(r"(\d+) kernels?,", run.out)[1])


def test_kernels_quote_the_users_lines(explain):
    run = explain(*WEIGHTED, "--arg", "scale=0.5")
    assert kernels(run) == 1
    assert "mine.py:8" in run.out and "V[8]" in run.out and "Assembly" not in run.out


def test_planned_memory_follows_the_size_of_the_graph(explain):
    small, large = (explain(*WEIGHTED, "--vertices", n, "--edges", 50).out for n in (10, 10**6))
    assert "MB of planned" in large and "MB of planned" not in small


def test_assembly(explain):
    assert re.search(r"Assembly of kernel 1.*\bret", explain(*WEIGHTED, "--assembly").out, re.S)


def test_gradients_add_the_backward_pass(explain):
    both, only_x = explain(*WEIGHTED, "--grad"), explain(*WEIGHTED, "--wrt", "x")
    assert kernels(both) >= kernels(only_x) > 1
    writes_edges = re.compile(r"writes:.*: E\b")
    assert writes_edges.search(both.out) and not writes_edges.search(only_x.out)


def test_a_page(explain, tmp_path):
    run = explain(*WEIGHTED, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert (run.code, run.out) == (0, "") and "<svg" in page and "weighted" in page


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("typed --arg x=V,4 --arg kind=E:0..2 --arg W=3,4,5", "V[5]"),
        ("pooled --arg x=V,8 --set heads=2 --set mode=max --grad", "max"),
        ("weighted --arg x=V,8:float64 --arg w=E:float64", "float64"),
        ("ends --arg x=V,8", "E[8]"),
        ("ends --arg x=V,8 --grad", "V[8]"),
        ("twice --arg x=V,8 --arg w=E", "Kernel 2"),
        ("layer --arg x=V,8", "V[4]"),
    ],
)
def test_kinds_of_function_and_argument(explain, arguments, shown):
    run = explain(*arguments.split())
    assert kernels(run) and shown in run.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("weighted --arg x=V,8", "also needs w"),
        ("weighted --arg y=V,8", "no argument `y`. Its arguments are: x, w, scale"),
        ("weighted --arg x", "has no `=`"),
        ("weighted --arg x=N,8", "'N' is not V, E or a size"),
        ("weighted --arg x=V,8:half", "'half' is not float32"),
        ("weighted --arg x=V,V,V,V,V,V", "too large"),
        ("weighted --arg x=V --arg x=V", "`x` is given twice"),
        ("weighted --arg x=V,8 --arg w=V", "`w`"),
        ("weighted --arg x=V,8 --arg w=E --wrt scale", "the float arrays are: x, w"),
        ("weighted --arg x=V,8 --arg w=E --device tpu", "'tpu'"),
        ("weighted --arg x=V,8 --arg w=E --html absent/page.html", "Cannot write"),
        ("stops --arg x=V,8", "line 28, in stops"),
        ("weigthed", "Did you mean `weighted`?"),
        ("TWO", "is not a function"),
    ],
)
def test_errors_are_messages(explain, arguments, message):
    run = explain(*arguments.split())
    assert (run.code, run.out) == (1, "") and message in run.err


@pytest.mark.parametrize(
    ("text", "message"), [("def f(:\n", "SyntaxError"), ("import absent\n", "import absent")]
)
def test_a_file_that_does_not_load(cli, tmp_path, text, message):
    (tmp_path / "broken.py").write_text(text)
    run = cli("explain", f"{tmp_path / 'broken.py'}:f")
    assert run.code == 1 and message in run.err and "line 1" in run.err
