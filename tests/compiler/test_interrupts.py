"""Ctrl-C and other signals, during a compile and during a step."""

import signal
import threading

import numpy as np
import pytest

import gdsl
from gdsl import nn
from gdsl.frontend.api import tracing
from gdsl.frontend.arrays import context
from gdsl.frontend.language import definitions
from gdsl.native import interrupts, library, pool


@pytest.fixture
def at_pause(monkeypatch):
    """Makes a job return to Python after each task, where `act(turn)` stands for a handler."""
    monkeypatch.setattr(pool, "_PATIENCE", -1)

    def install(step, *args, act):
        turns, lead = iter(range(10**9)), pool.Job._lead

        def led(job, *arguments):
            def launch(*words):
                if paused := function(*words):
                    act(next(turns))
                return paused

            function = job._launcher.function
            job._launcher.function = launch
            try:
                lead(job, *arguments)
            finally:
                job._launcher.function = function

        with monkeypatch.context() as patched:
            patched.setattr(pool.Job, "_lead", led)
            return step(*args)

    return install


@pytest.fixture
def problem(rng):
    graph = gdsl.Graph(*rng.integers(4000, size=(2, 200_000)), 4000)
    return graph, rng.normal(size=(4000, 8)).astype(np.float32)


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


@gdsl.jit
def step(graph, x, model, optimizer):
    loss = (total(graph, model(x)) ** 2).mean()
    optimizer.minimize(loss)
    return loss


def started():
    gdsl.seed(0)
    model = nn.Linear(8, 8)
    return model, nn.SGD(model.parameters(), lr=1e-4)


def weights(model):
    return np.concatenate([x.ravel() for x in model.state_dict().values()])


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_in_a_step_leaves_the_model_as_it_was(problem, at_pause, threads, monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", threads)
    (model, optimizer), (unbroken, its_optimizer) = started(), started()
    before, pauses = weights(model), []
    loss = at_pause(step, *problem, unbroken, its_optimizer, act=pauses.append)
    # With helpers, they may take most of the tasks, or all.
    for turn in sorted({0, len(pauses) // 2, len(pauses) - 1}) if threads == "1" else [0]:

        def interrupt(now, turn=turn):
            if now == turn:
                signal.raise_signal(signal.SIGINT)

        try:
            at_pause(step, *problem, model, optimizer, act=interrupt)
        except KeyboardInterrupt:
            np.testing.assert_array_equal(weights(model), before)
        else:
            assert threads != "1"
            model, optimizer = started()
    assert step(*problem, model, optimizer) == loss
    np.testing.assert_array_equal(weights(model), weights(unbroken))
    assert not np.array_equal(weights(model), before)


def test_a_handler_may_run_a_program_in_the_midst_of_another(problem, at_pause, monkeypatch):
    monkeypatch.setenv("GDSL_NUM_THREADS", "1")
    (graph, x), inner, busy = problem, [], threading.Lock()
    expected = step(graph, x, *started())

    def handler(turn):
        if turn % 10 == 0 and busy.acquire(blocking=False):
            inner.append(step(graph, 2 * x, *started()))
            busy.release()

    assert at_pause(step, graph, x, *started(), act=handler) == expected
    assert len(set(inner)) == 1


def test_ctrl_c_in_a_compile_waits_for_the_kernel(monkeypatch, tmp_path):
    source = "def answer(task: Int, worker: Int, out: Int64s):\n    out[0] = 42\n"
    compile_, out = library._compile, np.zeros(1, np.int64)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return compile_(*arguments)

    monkeypatch.setenv("GDSL_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_compile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.call(source, "answer", out)
    pool.call(source, "answer", out)
    assert out[0] == 42 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_while_a_source_is_read_does_not_hide_that_source(problem, monkeypatch):
    graph, x = problem
    layer = gdsl.vertex(lambda v, x: x[v] if x[v][0] > 0 else -x[v])  # an `if` needs the source

    def interrupted(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(definitions, "_find", interrupted)
        layer(graph, x)
    np.testing.assert_array_equal(layer(graph, x), np.where(x[:, :1] > 0, x, -x))


def test_ctrl_c_as_a_trace_begins_leaves_no_trace_active(problem, monkeypatch):
    graph, x = problem
    layer = gdsl.vertex(lambda v, x: 2 * x[v])

    def interrupted(variable, value):
        variable.set(value)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(tracing, "setting", interrupted)
        layer(graph, x)
    assert context.active_trace.get() is None
    np.testing.assert_array_equal(layer(graph, x), 2 * x)


def test_a_second_ctrl_c_is_not_held_back():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.held_back():
        for press in range(2):
            signal.raise_signal(signal.SIGINT)
            reached.append(press)
    assert reached == [0]
