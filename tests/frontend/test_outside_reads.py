"""Whatever a function reads from outside is guarded, or refused."""

import builtins
import collections
import contextvars
import functools
import importlib
import logging
import math
import multiprocessing
import os
import pathlib
import queue
import sqlite3
import string
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import gdsl

ONE = np.ones(1)
SCALE = 1.0
CASES = []


def case(make):
    """`make(patch, config)` gives a function of no arguments, and a way to set what it gives."""
    CASES.append(make)
    return make


@pytest.fixture
def config(monkeypatch):
    """A package of the user's, with a module in it."""
    package, inner = types.ModuleType("settings"), types.ModuleType("settings.inner")
    package.__path__, package.inner, package.scale, inner.scale = [], inner, 1.0, 1.0
    for module in (package, inner):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    return package


def setter(owner, name):
    return functools.partial(setattr, owner, name)


def global_setter(patch):
    return functools.partial(patch.setitem, globals(), "SCALE")


def without_source(text, **namespace):
    exec(text, namespace)
    return namespace["read"]


@case
def from_import(patch, config):
    def read():
        from settings import scale

        return scale

    return read, setter(config, "scale")


@case
def from_import_of_an_inner_module(patch, config):
    def read():
        from settings.inner import scale as k

        return k

    return read, setter(config.inner, "scale")


@case
def import_as(patch, config):
    def read():
        import settings.inner as inner

        return inner.scale

    return read, setter(config.inner, "scale")


@case
def imported_function(patch, config):
    def read():
        from settings import scale

        return scale()

    return read, lambda k: setattr(config, "scale", {2.0: lambda: 2.0, 3.0: lambda: 3.0}[k])


@case
def module_that_is_replaced(patch, config):
    def read():
        import settings

        return settings.scale

    def change(k):
        patch.setitem(sys.modules, "settings", types.ModuleType("settings"))
        sys.modules["settings"].scale = k

    return read, change


@case
def name_that_appears_later(patch, config):
    def read():
        try:
            from settings import late
        except ImportError:
            return 2.0
        return late

    return read, lambda k: vars(config).pop("late", 0) if k == 2 else setattr(config, "late", k)


@case
def module_that_appears_later(patch, config):
    def read():
        try:
            import late_settings
        except ImportError:
            return 2.0
        return late_settings.scale

    config.scale = 3.0
    return read, lambda k: patch.setitem(sys.modules, "late_settings", None if k == 2 else config)


@case
def import_module(patch, config):
    return lambda: importlib.import_module("settings").scale, setter(config, "scale")


@case
def dunder_import(patch, config):
    return lambda: __import__("settings").scale, setter(config, "scale")


@case
def table_of_modules(patch, config):
    return lambda: sys.modules["settings"].scale, setter(config, "scale")


@case
def import_with_no_source(patch, config):
    read = without_source("def read():\n from settings.inner import scale\n return scale")
    return read, setter(config.inner, "scale")


@case
def inner_module_with_no_source(patch, config):
    read = without_source("def read():\n return settings.inner.scale", settings=config)
    return read, setter(config.inner, "scale")


@case
def import_in_code_that_a_library_calls(patch, config):
    def helper(_):
        from settings import scale

        return scale

    wrapped = np.vectorize(helper, otypes=[float])
    return lambda: wrapped(0), setter(config, "scale")


@case
def list_of_a_library(patch, config):
    patch.setattr(sys, "argv", ["script", ""])
    return lambda: float(sys.argv[1]), lambda k: sys.argv.__setitem__(1, str(k))


@case
def function_of_a_library_replaced(patch, config):
    return lambda: math.gamma(1), lambda k: patch.setattr(math, "gamma", lambda _: k)


@case
def text_of_a_library_replaced(patch, config):
    return lambda: float(string.octdigits), lambda k: patch.setattr(string, "octdigits", str(k))


@case
def name_among_the_builtins(patch, config):
    change = functools.partial(patch.setattr, builtins, "ADDED", raising=False)
    return lambda: ADDED, change  # noqa: F821


@case
def table_of_globals(patch, config):
    return lambda: globals().get("SCALE", 0.0), global_setter(patch)


@case
def table_of_attributes(patch, config):
    box = types.SimpleNamespace()
    return lambda: vars(box)["k"], setter(box, "k")


@case
def environment(patch, config):
    return lambda: float(os.getenv("GDSL_TEST_K")), lambda k: patch.setenv("GDSL_TEST_K", str(k))


@case
def setting_of_a_library(patch, config):
    def change(k):
        np.seterr(under="warn" if k == 3 else "ignore")

    return lambda: 2.0 + (np.geterr()["under"] == "warn"), change


@case
def context_variable(patch, config):
    variable = contextvars.ContextVar("k")
    return lambda: variable.get(), variable.set


@case
def event(patch, config):
    flag = threading.Event()
    return lambda: 2.0 + flag.is_set(), lambda k: flag.set() if k == 3 else flag.clear()


@case
def length_of_a_queue(patch, config):
    jobs = queue.Queue()
    return lambda: 2.0 + jobs.qsize(), lambda k: jobs.put(0) if k == 3 else jobs.queue.clear()


@case
def shared_memory(patch, config):
    shared = multiprocessing.Array("d", 1)
    return lambda: shared[0], functools.partial(shared.__setitem__, 0)


@case
def level_of_a_logger(patch, config):
    logger = logging.getLogger(f"{__name__}.level")
    return lambda: logger.getEffectiveLevel(), lambda k: logger.setLevel(int(k))


class Box:
    k = 1.0


@case
def weak_reference(patch, config):
    config.box = Box()
    reference = weakref.ref(config.box)
    return lambda: reference().k, setter(config.box, "k")


@case
def view_of_a_dict(patch, config):
    table = {}
    values = table.values()
    return lambda: sum(values), functools.partial(table.__setitem__, "k")


@case
def container_that_holds_a_lambda(patch, config):
    window = collections.deque([lambda: 0, 0.0])
    return lambda: window[1], functools.partial(window.__setitem__, 1)


@case
def subclass_of_a_library_class(patch, config):
    window = type("Window", (collections.deque,), {})([0.0])
    return lambda: sum(window), functools.partial(window.__setitem__, 0)


@case
def object_from_a_cache(patch, config):
    shared = functools.cache(Box)
    return lambda: shared().k, setter(shared(), "k")


@case
def cache_that_is_cleared(patch, config):
    cached = functools.cache(lambda n: np.full(n, config.scale))
    return lambda: cached(2)[0], lambda k: (setattr(config, "scale", k), cached.cache_clear())


@case
def nested_containers_compared(patch, config):
    table = {"sizes": [0.0]}
    return lambda: 2.0 + (table == {"sizes": [3.0]}), functools.partial(
        table["sizes"].__setitem__, 0
    )


@case
def nested_containers_searched(patch, config):
    rows = [[0.0]]
    return lambda: 2.0 + ([3.0] in rows) * rows.count([3.0]), lambda k: rows[0].__setitem__(0, k)


@case
def argument_of_a_containers_method(patch, config):
    overrides = {}

    def read():
        options = {"k": 0.0}
        options.update(overrides)
        return options["k"]

    return read, functools.partial(overrides.__setitem__, "k")


@case
def argument_of_an_arrays_method(patch, config):
    weights = [0.0]
    return lambda: np.ones(1).dot(weights), functools.partial(weights.__setitem__, 0)


class Scaling:
    def __init__(self):
        self.one = 1.0

    def __float__(self):
        return self.factor

    @property
    def factor(self):
        return self.one * SCALE


@case
def object_made_inside(patch, config):
    return lambda: float(Scaling()), global_setter(patch)


@case
def property_that_python_reads(patch, config):
    scaling = Scaling()
    return lambda: float(scaling), global_setter(patch)


@case
def class_of_an_object_made_inside(patch, config):
    return lambda: Box().__class__.k, functools.partial(patch.setattr, Box, "k")


@case
def object_as_a_key(patch, config):
    boxes = {2.0: Box(), 3.0: Box()}
    table = {box: k for k, box in boxes.items()}
    return lambda: table[config.box], lambda k: setattr(config, "box", boxes[k])


@case
def object_in_a_set(patch, config):
    boxes = {2.0: Box(), 3.0: Box()}
    chosen = {boxes[3.0]}
    return lambda: 2.0 + (config.box in chosen), lambda k: setattr(config, "box", boxes[k])


@case
def object_in_a_list(patch, config):
    boxes = {2.0: Box(), 3.0: Box()}
    chosen = [boxes[3.0]]
    return lambda: 2.0 + (config.box in chosen), lambda k: setattr(config, "box", boxes[k])


@pytest.fixture
def traces(monkeypatch, capsys):
    monkeypatch.setenv("GDSL_LOG", "compile")
    return lambda: capsys.readouterr().err.count("tracing")


@pytest.mark.parametrize("make", CASES)
def test_never_stale(make, monkeypatch, config, traces):
    read, change = make(monkeypatch, config)
    scaled = gdsl.jit(lambda x: x * read())
    with np.errstate():
        for k in (2.0, 3.0, 2.0):
            change(k)
            assert scaled(ONE)[0] == read() == k
        traces()
        assert scaled(ONE)[0] == 2 and traces() == 0


@pytest.mark.parametrize(
    "ask", [os.path.exists, pathlib.Path.exists, lambda path: bool(os.listdir(path.parent))]
)
def test_a_question_about_files_is_asked_again(ask, tmp_path):
    path = tmp_path / "flag"
    scaled = gdsl.jit(lambda x: x * ask(path))
    assert scaled(ONE)[0] == 0
    path.touch()
    assert scaled(ONE)[0] == 1


def test_an_imported_number_costs_no_trace(config, monkeypatch, traces):
    read, change = from_import(monkeypatch, config)
    scaled = gdsl.jit(lambda x: read() * x)
    for k in (2.0, 3.0):
        change(k)
        assert scaled(ONE)[0] == k
    assert traces() == 1


def test_what_only_computes_is_not_refused():
    lock, factors = threading.Lock(), scipy.sparse.linalg.splu(scipy.sparse.csc_array([[2.0]]))

    @gdsl.jit
    def scaled(x):
        logging.getLogger(__name__).debug("compiling for %s", x)
        name = os.path.join("a", pathlib.Path("b.txt").with_suffix("").name)
        seeded = scipy.sparse.random(1, 1, 1.0, random_state=0).nnz
        with lock:
            return x * factors.solve(np.ones(1)) * len(name) * seeded * eval("2 + 2")

    assert scaled(ONE)[0] == 6


@pytest.fixture
def database():
    connection = sqlite3.connect(":memory:")
    yield connection
    connection.close()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, database: x * database.execute("select 1").fetchone()[0],
        lambda x, database: x * len(repr(collections.deque(database.iterdump()))),
        lambda x, database: x * np.fromfile(__file__, np.uint8)[0],
        lambda x, database: x * len(list(pathlib.Path(__file__).parent.iterdir())),
        lambda x, database: x * scipy.sparse.random(3, 3, 0.5).sum(),
        lambda x, database: x * eval("SCALE"),
        lambda x, database: x * ("x" in locals()),
        lambda x, database: x * (exec("pass") is None),
    ],
)
def test_what_cannot_be_guarded_is_refused(function, database):
    assert function(ONE, database).shape == (1,)
    with pytest.raises(gdsl.CompileError) as caught:
        gdsl.jit(function)(ONE, database)
    assert caught.value.at.file == __file__
    assert "Either plain Python fails" not in caught.value.advice


def test_an_object_whose_state_is_hidden_is_refused():
    jobs = queue.SimpleQueue()
    with pytest.raises(gdsl.CompileError, match="`jobs`, a SimpleQueue that can change"):
        gdsl.jit(lambda x: x * jobs.qsize())(ONE)


def test_pytorchs_generator_and_settings():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    with pytest.raises(gdsl.CompileError, match="`rand` gives a new result"):
        gdsl.jit(lambda x: x * float(torch.rand(())))(ONE)
    scaled = gdsl.jit(lambda x: x * (1 + torch.is_grad_enabled()))
    with torch.no_grad():
        assert scaled(ONE)[0] == 1
    assert scaled(ONE)[0] == 2
