"""Limits that cut a call into a grid, and programs that stress what crosses blocks."""

import os

import numpy as np
import scipy.sparse
from compiler import oracle
from compiler.test_published_layers import loss_arguments, loss_of

import gdsl
from gdsl import nn
from gdsl.streaming.plan import LimitTooSmall

FULL = bool(os.environ.get("GDSL_TEST_FULL"))


def minimum(device, function, *args):
    try:
        with gdsl.device(device, memory_limit=1):
            gdsl.explain(function, *args)
    except LimitTooSmall as error:
        return error.minimum
    raise AssertionError("one byte was enough")


def limit_for(side, device, function, *args):
    """About the largest limit under which a grid is at least `side` × `side`."""

    def is_enough(limit):
        with gdsl.device(device, memory_limit=limit):
            plan = gdsl.explain(function, *args).streaming
        graphs = [grid for grid in plan.grids if "→" not in grid.edges] if plan else []
        return any(min(grid.shape) >= side for grid in graphs)

    low = minimum(device, function, *args)
    high = 2 * low
    while is_enough(high):
        low, high = high, 2 * high
    for _ in range(4):
        middle = (low + high) // 2
        low, high = (middle, high) if is_enough(middle) else (low, middle)
    assert is_enough(low)
    return low


def lumpy_graph(rng, vertices=40):
    """A hub each way, duplicates and self-loops. The last quarter has no edges."""
    src, dst = rng.integers(0, vertices * 3 // 4, (2, 4 * vertices))
    src[:vertices], dst[-vertices:] = 2, vertices // 2
    order = rng.permutation(len(src))
    return gdsl.Graph(src[order], dst[order], vertices)


def with_gradient(layer, args, rng):
    """A function that gives a published layer's results and its gradients, and its arguments."""
    args, varying = loss_arguments(layer, args, rng)
    gradient = gdsl.grad(loss_of(layer), varying)
    return gdsl.jit(lambda graph, w, *rest: (layer(graph, *rest), gradient(graph, w, *rest))), args


def assert_same(function, args, run):
    """`run(function, *args)` gives what NumPy makes of the traced program."""
    gdsl.seed(1)
    expected = oracle.evaluated(function, *args)
    gdsl.seed(1)
    for actual, wanted in zip(oracle.flat(run(function, *args)), expected, strict=True):
        oracle.assert_close(actual, wanted)


@gdsl.vertex
def tied(v, x, w):
    into = gdsl.max(x[e.src] for e in v.in_edges if e.src != e.dst)
    return into * gdsl.min(w[e] + x[e.dst] for e in v.out_edges)


@gdsl.vertex
def noisy(v, x, w):
    return sum(nn.dropout(w[e] * x[e.src], 0.5) for e in v.in_edges) + nn.dropout(x[v], 0.3)


@gdsl.vertex
def products(v, x, w):
    into = gdsl.reduce(lambda a, b: a * b, (1 + 0.1 * x[e.src] for e in v.in_edges), 1.0)
    return into + gdsl.reduce(lambda a, b: a * b, (1 + 0.1 * w[e] for e in v.out_edges), 1.0)


@gdsl.vertex
def weighted(v, x, w):
    return sum(w[e] * x[e.src] for e in v.in_edges)


@gdsl.vertex
def heaviest(v, x, w):
    return x[max((e for e in v.in_edges), key=lambda e: w[e]).src] if v.in_degree > 0 else x[v]


@gdsl.edge
def gap(e, x, w):
    return w[e] * (x[e.src] - x[e.dst])


def derived(graph, x, w):
    looped = graph.with_self_loops()
    return weighted(graph.reversed(), weighted(looped, x, looped.edge_values(w, "mean")), w) + (
        weighted(graph, x, w)
    )


def extremes(graph, x, w):
    return weighted(graph, x, w) * gap(graph, x, w).max(0) + x.min(0) - x.mean(0)


def indexed(graph, x, w, ids):
    y = weighted(graph, x, w)
    return np.where((y > 0)[ids], y[ids], y[x.argmax(-1)][ids])


def sparse_features(graph, x, w, features):
    return weighted(graph, nn.dropout(features, 0.5) @ x[:5], w)


def _with_gradients(layer):
    def loss(graph, x, w, *more):
        y = layer(graph, x, w, *more)
        return np.sin(y).sum(), y

    return gdsl.value_and_grad(loss, (1, 2), has_aux=True)


AWKWARD = {
    f.__name__: _with_gradients(f)
    for f in (tied, noisy, products, heaviest, gap, derived, extremes, indexed, sparse_features)
}


def awkward_case(name, graph, rng):
    """Values are few and whole, so that maxima are tied."""
    count = graph.num_nodes
    args = [graph, rng.integers(-2, 3, (count, 3)) / 2, rng.integers(1, 3, graph.num_edges) / 2]
    if name == "indexed":
        args.append(rng.integers(0, count, count // 2))
    if name == "sparse_features":
        args.append(scipy.sparse.random_array((count, 5), density=0.4, rng=rng).tocsr())
    return AWKWARD[name], args
