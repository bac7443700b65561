"""The disk cache, other processors, threads and `fork`."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import graphs
import layers
import numpy as np
import pytest
import threadpoolctl

import gdsl
from gdsl.native import cache, host, pool

HERE = Path(__file__).parent
SUM = """
import sys, gdsl
layer = gdsl.vertex(lambda v, x: sum(x[e.src] for e in v.in_edges))
assert layer(gdsl.Graph([0, 0, 1], [2, 2, 2]), [3.0, 9, 0]).tolist() == [0, 0, 15]
print("numba" in sys.modules)
"""


def started(*arguments, **settings):
    paths = os.pathsep.join(map(str, [HERE.parent, HERE.parent.parent]))
    environment = {**os.environ, "PYTHONPATH": paths, **{k: str(v) for k, v in settings.items()}}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=environment, **pipes)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output.strip()


def test_two_processes_fill_a_cache_and_a_third_needs_no_numba(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SUM)
    racers = [started(script, GDSL_CACHE=tmp_path) for _ in range(2)]
    assert "True" in list(map(output_of, racers))
    entries = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    assert {path.suffix for path in entries} == {".o"}
    assert output_of(started(script, GDSL_CACHE=tmp_path)) == "False"

    for path, content in entries.items():
        path.write_bytes(content[:-40] + bytes(40))
    assert output_of(started(script, GDSL_CACHE=tmp_path)) == "True"
    assert all(path.read_bytes()[-40:] != bytes(40) for path in entries)


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """The file of a stored entry, whose key is "key"."""
    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    cache.fetch("key", "o", lambda: b"machine code")
    return tmp_path / "kernels" / "key.o"


def test_the_format_of_an_entry_is_pinned(entry):
    pinned = (HERE / "cache_entry_format_1.bin").read_bytes()
    assert entry.read_bytes() == pinned
    assert cache.fetch("key", "o", pytest.fail) == b"machine code"


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content.replace(b"code", b"coda"),
        lambda content: content.replace(b"cache-1", b"cache-2"),
    ],
)
def test_a_damaged_entry_is_rebuilt(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", "o", lambda: b"rebuilt") == b"rebuilt"
    assert cache.fetch("key", "o", pytest.fail) == b"rebuilt"


def test_an_entry_under_another_key_is_not_trusted(entry):
    entry.rename(entry.with_name("other.o"))
    assert cache.fetch("other", "o", lambda: b"its own") == b"its own"


def test_a_read_only_cache_is_read(entry, monkeypatch):
    def refuse(path, *_):  # as the permissions would, for anyone but the superuser
        raise PermissionError(path)

    monkeypatch.setattr("gdsl.native.files.new_draft", refuse)
    assert cache.fetch("key", "o", pytest.fail) == b"machine code"
    assert cache.fetch("new", "o", lambda: b"built") == b"built"
    assert list(entry.parent.iterdir()) == [entry]


def test_a_cache_that_is_no_folder_only_costs_time(entry, monkeypatch):
    monkeypatch.setenv("GDSL_CACHE", str(entry))
    assert cache.fetch("key", "o", lambda: b"built") == b"built"


@pytest.mark.parametrize("processor", ["avx2", "generic"])
def test_kernels_for_lesser_processors(processor):
    if processor == "avx2" and not {"+avx2", "+fma"} <= set(host.processor().features.split(",")):
        pytest.skip("this processor has no AVX2")
    chosen = [
        "test_vector_maths.py::test_functions_of_one_float[float32]",
        "test_kernels.py::test_every_reducer_on_hubs[shape1]",
        "test_kernels.py::test_integer_and_boolean_rows",
        "test_published_layers.py::test_values_match_the_literal_run[gat-float32]",
        "test_shortcuts.py::test_products_skip_zeros_row_by_row[203-150-float32]",
        "test_shortcuts.py::test_many_short_sums_in_one_row[shape0]",
        "test_edge_products.py::test_each_of_many_kinds_gets_its_own_batches",
        "test_edge_products.py::test_the_backward_pass_goes_through_an_edge_network_once[100]",
    ]
    tests = [f"{HERE}/{test}" for test in chosen]
    run = started("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, GDSL_CPU=processor)
    assert f"{len(chosen)} passed" in output_of(run)


@pytest.mark.parametrize("setting", ["0", "-1", "two", "5000"])
def test_a_bad_thread_count_is_named(setting, monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", setting)
    with pytest.raises(gdsl.Error, match=f"GDSL_NUM_THREADS is '{setting}'"):
        host.thread_count()


@pytest.fixture
def parallel_call(rng, monkeypatch):
    """A call with enough work for the pool, and its result on one thread."""
    graph = gdsl.Graph(*(3000 * rng.random((2, 60_000)) ** 4).astype(int), 3000)
    layer, args = graphs.case("gat", graph, rng, np.float32)
    monkeypatch.setenv("GDSL_NUM_THREADS", "1")
    expected = layer(*args)
    monkeypatch.setenv("GDSL_NUM_THREADS", "3")
    return lambda: np.array_equal(layer(*args), expected)


def helpers():
    return sum(thread.name == "gdsl" for thread in threading.enumerate())


def test_calls_from_several_threads(parallel_call):
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        assert all(callers.map(lambda _: parallel_call(), range(16)))
    assert helpers() >= 2


def test_first_calls_from_several_threads(rng):
    graph, x = graphs.hubs(rng), rng.normal(size=(12, 3))
    layer = gdsl.vertex(lambda v, x: sum(x[e.src] for e in v.in_edges))
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda k: layer(graph, k * x) / k, [1, 2, 4, 8]))
    assert all(np.array_equal(result, results[0]) for result in results)


def test_a_call_finishes_when_no_thread_can_start(parallel_call, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pool, "_helpers", pool._Helpers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert parallel_call()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_calls_after_fork(parallel_call):
    def work():
        graph = gdsl.Graph([0, 0, 1], [2, 2, 2])
        total = layers.weighted_sum(graph, [3.0, 9, 0], [1.0, 1, 1])
        assert total.tolist() == [0, 0, 15] and parallel_call() and helpers() == 2

    assert parallel_call()
    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(300)
        worker.kill()  # if it hangs
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_the_blas_thread_setting_is_left_as_found(parallel_call):
    def settings():
        return {
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        }

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = settings()
        with concurrent.futures.ThreadPoolExecutor(3) as callers:
            assert all(callers.map(lambda _: parallel_call(), range(6)))
        assert settings() == before


def test_blas_gets_its_threads_back_whichever_thread_leaves_last():

    from gdsl.runtime import blas

    def counts():
        return [lib["num_threads"] for lib in threadpoolctl.threadpool_info()]

    blas.gemm_address(np.dtype(np.float32))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = counts()
        blas.one_thread.__enter__()
        assert counts() != before
        other = threading.Thread(target=blas.one_thread.__exit__)
        other.start()
        other.join()
        assert counts() == before
