"""Trials that are too heavy for the tests. Each runs in a process of its own, and passes or fails.

    python benchmarks/stress.py [--scale 1.0] [--only large leaks ...]

At full scale `elements` needs 10 GB of memory, and `large` 7.
"""

from __future__ import annotations

import argparse
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scale_worker
import scipy.sparse
from scale_worker import CLASSES, FEATURES, step

import gdsl
from gdsl import nn
from gdsl.bench.harness import peak_bytes
from gdsl.frontend.program.randomness import randomness
from gdsl.ir.random import draws, threshold

VERTICES, EDGES, STEPS = 1_690_000, 23_000_000, 10_000


def edge_network() -> Any:
    message = nn.Sequential(nn.Linear(2 * FEATURES, 16), nn.ReLU(), nn.Linear(16, CLASSES))
    return nn.EdgeConv(message, aggr="mean")


MODELS = scale_worker.MODELS | {"edge network": edge_network}


def require(condition: Any, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def problem(vertices: int, edges: int, seed: int = 0) -> tuple[Any, ...]:
    """A graph with hubs, features, training rows and their labels."""
    rng = np.random.default_rng(seed)
    ends = (vertices * rng.random((2, edges), np.float32) ** 2.5).astype(np.int32) % vertices
    graph = gdsl.Graph(*rng.permutation(vertices).astype(np.int32)[ends], vertices)
    x, train = rng.standard_normal((vertices, FEATURES), np.float32), np.arange(0, vertices, 2)
    return graph, x, train, x[train, :CLASSES].argmax(1)


def trainee(name: str) -> tuple[Any, Any]:
    gdsl.seed(0)
    model = MODELS[name]()
    return model, nn.Adam(model.parameters(), lr=0.01)


def weights(model: Any) -> np.ndarray:
    return np.concatenate([array.ravel() for array in model.state_dict().values()])


def large(scale: float) -> str:
    """Ten times the usual graph: a layer against SciPy, and steps of each model."""
    graph, x, *labels = problem(round(VERTICES * scale), round(EDGES * scale))
    total = gdsl.vertex(lambda v, x: sum(x[e.src] for e in v.in_edges))
    entries = np.ones(graph.num_edges), (graph.dst, graph.src)
    expected = scipy.sparse.coo_matrix(entries, (len(x), len(x))) @ x[:, :4]
    np.testing.assert_allclose(total(graph, x[:, :4]), expected, rtol=1e-3, atol=1e-2)
    said = [f"{len(x):,} vertices and {graph.num_edges:,} edges"]
    for name in MODELS:
        pair = trainee(name)
        first, _ = step(*pair, graph, x, *labels), step(*pair, graph, x, *labels)
        started = time.perf_counter()
        third = step(*pair, graph, x, *labels)
        require(third < first, f"the loss of {name} went from {first} to {third}")
        said.append(f"a step of {name} takes {time.perf_counter() - started:.2f} s")
    return f"{', '.join(said)}, and the peak is {peak_bytes() / 1e6:,.0f} MB"


def _held() -> dict[str, int]:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident KB": pages * os.sysconf("SC_PAGE_SIZE") // 1000,
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "objects": len(gc.get_objects()),
    }


def _small(turn: int) -> tuple[Any, ...]:
    return problem(300 - turn % 97, 3000 - turn % 1009, turn)


def _training(name: str, batch: Callable[[int], Any]) -> Callable[[int], Any]:
    pair = trainee(name)
    return lambda turn: step(*pair, *batch(turn))


def _one_graph() -> Callable[[int], Any]:
    same = problem(300, 3000)
    return _training("gat", lambda turn: same)


def _samples() -> Callable[[int], Any]:
    graph, x, _, labels = problem(20_000, 400_000)

    def batch(turn: int) -> tuple[Any, ...]:
        seeds = np.random.default_rng(turn).choice(len(labels), 64, replace=False)
        sample = gdsl.sample_neighbors(graph, 2 * seeds, [10, 10])
        return sample.graph, x[sample.node_ids], np.arange(64), labels[seeds]

    return _training("gcn", batch)


def _point_clouds() -> Callable[[int], Any]:
    def batch(turn: int) -> tuple[Any, ...]:
        _, x, *labels = _small(turn)
        return gdsl.radius_graph(x[:, :3], 0.8)[0], x, *labels

    return _training("edge network", batch)


def _pytorch() -> Callable[[int], Any]:
    import torch

    import gdsl.torch

    linear = torch.nn.Linear(FEATURES, CLASSES)
    optimizer = torch.optim.Adam(linear.parameters())

    @gdsl.torch.compile
    def model(x: Any, src: Any, dst: Any) -> Any:
        h = linear(x)
        return h.index_add(0, dst, (h[src] - h[dst]).tanh())

    def train(turn: int) -> float:
        graph, *rest = _small(turn)
        src, dst, x, rows, labels = map(torch.tensor, (graph.src, graph.dst, *rest))
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x, src.long(), dst.long())[rows], labels)
        loss.backward()
        optimizer.step()
        require(turn or "accelerated" in gdsl.torch.report(), "the model was not compiled")
        return float(loss.detach())

    return train


def leaks(scale: float) -> str:
    """What grows in 10,000 steps of each kind. All but the first have a new graph in each."""
    allowed = {"resident KB": 5000, "files": 0, "threads": 0, "objects": 100}
    steps, said = round(STEPS * scale), []
    kinds: dict[str, Callable[[], Callable[[int], Any]]] = {
        "one graph": _one_graph,
        "new graphs": lambda: _training("gat", _small),
        "samples": _samples,
        "point clouds": _point_clouds,
        "a PyTorch model": _pytorch,
    }
    for kind, prepare in kinds.items():
        train, warm = prepare(), steps // 10 + 1
        for turn in range(warm):
            train(turn)
        before = _held()
        for turn in range(warm, warm + steps):
            loss = train(turn)
        growth = {name: count - before[name] for name, count in _held().items()}
        said.append(f"{kind}: " + ", ".join(f"{n:+,} {name}" for name, n in growth.items()))
        require(np.isfinite(loss) and all(growth[x] <= allowed[x] for x in growth), said[-1])
    return f"in {steps:,} steps on " + "; on ".join(said)


def _train_briefly() -> str:
    """Some of these have enough kernels to be compiled by several processes."""
    found = []
    for model, optimizer in map(trainee, MODELS):
        found += [step(model, optimizer, *problem(300, 3000)).item() for _ in range(3)]
        found.append(weights(model).sum().item())
    return repr(found)


def _brief_training(cache: str, *options: str) -> subprocess.Popen[str]:
    command = [sys.executable, __file__, "--brief-training", *options]
    settings = os.environ | {"GDSL_CACHE": cache, "GDSL_LOG": "compile"}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=settings, stdout=pipe, stderr=pipe, text=True)


def cache(scale: float) -> str:
    """Two processes compile into one empty cache, and a third finds all that it needs there."""
    with tempfile.TemporaryDirectory() as folder:
        said = [each.communicate() for each in [_brief_training(folder) for _ in range(2)]]
        said.append(_brief_training(folder).communicate())
        left = [path.suffix for path in Path(folder, "kernels").iterdir()]
    require(said[0][0] and len({out for out, _ in said}) == 1, f"they differ: {said}")
    counts = [log.count("compiled kernel") for _, log in said]
    require(counts[2] == 0 and set(left) == {".o"}, f"{counts} compiled, and {left} left")
    return f"they compiled {counts[0]}, {counts[1]} and 0 of {len(left)} kernels, and agree"


def _interrupted(call: Callable[[], Any], after: float) -> float | None:
    """The seconds from Ctrl-C to the end of the call, or None if it had ended before."""
    sent: list[float] = []

    def press() -> None:
        sent.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    timer, finished = threading.Timer(after, press), False
    try:
        timer.start()
        call()
        finished = not sent
        timer.cancel()
        timer.join()
    except KeyboardInterrupt:
        return None if finished else time.perf_counter() - sent[0]
    require(not sent, "Ctrl-C was swallowed")
    return None


def _train_under_ctrl_c(presses: int) -> str:
    rng, waits = np.random.default_rng(0), []
    for press in range(presses):
        wait = _interrupted(_train_briefly, rng.uniform(0, 0.05 * (1 + press)))
        waits += [] if wait is None else [wait]
    return f"{_train_briefly()}\n{len(waits)} {max(waits, default=0)}"


def compiling(scale: float) -> str:
    """Ctrl-C again and again while a step is traced and compiled."""
    with tempfile.TemporaryDirectory() as folder:
        out, log = _brief_training(folder, "--presses", "30").communicate()
    result, _, figures = out.partition("\n")
    require(result == _train_briefly() and "Exception ignored" not in log, out + log[-2000:])
    count, wait = figures.split()
    require(int(count) > 0 and float(wait) < 5, f"{count} interrupts, one after {wait} s")
    return f"{count} interrupts, the slowest after {float(wait):.2f} s, and the same result"


def running(scale: float) -> str:
    """Ctrl-C in a long step stops it, and the model is as before."""
    graph, x, *_ = problem(20_000, 1_000_000)

    @gdsl.vertex
    def dear(v: Any, h: Any) -> Any:
        return sum(np.tanh(h[v][:, None] * h[e.src]).mean(0) for e in v.in_edges)

    @gdsl.jit
    def dear_step(model: Any, optimizer: Any) -> None:
        optimizer.minimize((dear(graph, model(x)) ** 2).mean())

    def pair() -> tuple[Any, Any]:
        gdsl.seed(0)
        return (model := nn.Linear(FEATURES, 64)), nn.SGD(model.parameters(), lr=0.01)

    dear_step(*pair())
    unbroken, broken, started = pair(), pair(), time.perf_counter()
    dear_step(*unbroken)
    seconds, before = time.perf_counter() - started, weights(broken[0])
    wait = _interrupted(lambda: dear_step(*broken), seconds / 5)
    require(wait is not None and wait < min(1, seconds / 2), f"it stopped after {wait} s")
    require(np.array_equal(weights(broken[0]), before), "the model changed")
    dear_step(*broken)
    require(np.array_equal(weights(broken[0]), weights(unbroken[0])), "the next step differs")
    return f"a step of {seconds:.1f} s stopped after {wait:.2f} s"


def elements(scale: float) -> str:
    """More than 2^31 features: a gather, a product, dropout and gradients, at the last rows."""
    rng, width = np.random.default_rng(0), 512
    count = round(2**31 * scale) // width + 1000
    rows = np.r_[:8, count - 8 : count]
    x, small = np.zeros((count, width), np.float32), rng.normal(size=(16, width)).astype("f4")
    x[rows], (src, dst) = small, rng.integers(16, size=(2, 60))
    graph, few = gdsl.Graph(rows[src], rows[dst], count), gdsl.Graph(src, dst, 16)
    w = rng.normal(size=(width, 40)).astype(np.float32) / 30

    @gdsl.vertex
    def layer(v: Any, x: Any, w: Any) -> Any:
        score = sum(np.tanh(x[e.src] @ x[v] / width) for e in v.in_edges)
        return score * np.tanh(x[v] @ w)

    def agree(found: np.ndarray, expected: np.ndarray) -> None:
        require(np.abs(expected[8:]).max() > 0, "nothing is compared")
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)

    with gdsl.device("python"):
        expected = layer(few, small, w)
    agree(layer(graph, x, w)[rows], expected)
    by_w = gdsl.grad(lambda w, graph, x: layer(graph, x, w).sum())
    agree(by_w(w, graph, x), by_w(w, few, small))
    # Only the source's row is read, so that the gradient is the only large array to be written.
    scores = gdsl.vertex(lambda v, x, s: sum(np.tanh(x[e.src] * s[e]).sum() for e in v.in_edges))
    strengths = rng.random(len(src), np.float32)
    by_x = gdsl.grad(lambda x, graph: scores(graph, x, strengths).sum())
    agree(by_x(x, graph)[rows], by_x(small, few))
    gdsl.seed(0)
    dropped = gdsl.jit(lambda x: nn.dropout(x, 0.5))(x)[rows]
    gdsl.seed(0)
    (key,) = randomness.take(1)
    kept = draws(key, rows[:, None], np.arange(width)) >= threshold(0.5)
    agree(dropped, 2 * small * kept)
    return f"{x.size:,} elements, and the peak is {peak_bytes() / 1e6:,.0f} MB"


TRIALS = {f.__name__: f for f in (large, leaks, cache, compiling, running, elements)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--only", nargs="+", default=list(TRIALS), choices=TRIALS)
    parser.add_argument("--here", choices=TRIALS, help=argparse.SUPPRESS)
    parser.add_argument("--brief-training", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--presses", type=int, default=0, help=argparse.SUPPRESS)
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if options.brief_training:
        return print(_train_under_ctrl_c(options.presses))
    if options.here:
        return print(TRIALS[options.here](options.scale))
    failed = False
    for name in options.only:
        command = [sys.executable, __file__, "--here", name, "--scale", str(options.scale)]
        done = subprocess.run(command, capture_output=True, text=True)
        failed |= done.returncode != 0
        said = f"FAIL, status {done.returncode}\n{done.stderr}" if done.returncode else "pass"
        print(f"{name}: {said}: {done.stdout.strip()}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
