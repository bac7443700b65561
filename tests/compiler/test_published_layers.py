"""The layers of `layers.py`: values, gradients and planned memory."""

import functools

import graphs
import layers
import numpy as np
import pytest

import gdsl
from compiler import oracle

NAMES = list(layers.CASES)
HEADS = {"gat": 8, "gatv2": 3, "transformer": 4}


@functools.cache
def loss_of(layer):
    @gdsl.jit
    def loss(graph, weights, *arrays):
        results = layer(graph, *arrays)
        results = results if isinstance(results, tuple) else (results,)
        return sum((result * weight).sum() for result, weight in zip(results, weights))

    return loss


def loss_arguments(layer, args, rng):
    """The arguments of `loss_of(layer)`, and the positions of those that have gradients."""
    results = oracle.evaluated(layer, *args)
    weights = tuple(rng.normal(size=x.shape).astype(x.dtype) for x in results)
    varying = tuple(i + 2 for i, array in enumerate(args[1:]) if array.dtype.kind == "f")
    return [args[0], weights, *args[1:]], varying


def in_float64(value):
    if isinstance(value, tuple):
        return tuple(map(in_float64, value))
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_float else value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", NAMES)
def test_values_match_the_literal_run(name, dtype, rng):
    for kind, make in graphs.GRAPHS.items():
        layer, args = graphs.case(name, make(rng), rng, dtype)
        quadratic = (name, kind) == ("attention_weight", "hubs")
        expected = (oracle.evaluated if quadratic else oracle.literally)(layer, *args)
        expected = expected if quadratic else graphs.parts(expected)
        for actual, wanted in zip(graphs.parts(layer(*args)), expected, strict=True):
            assert actual.dtype == dtype
            oracle.assert_close(actual, wanted, kind)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_finite_differences(name, rng):
    """Those of float32 are compared with those of float64, at the same point."""
    for kind, make in graphs.GRAPHS.items():
        layer, args = graphs.case(name, make(rng), rng, np.float32)
        narrow, varying = loss_arguments(layer, args, rng)
        loss, wide = loss_of(layer), list(map(in_float64, narrow))
        gradient = gdsl.grad(loss, varying)
        precise = gradient(*wide)
        for position, grad in zip(varying, precise):
            oracle.assert_matches_differences(loss, wide, {position: grad}, rng)
        for rough, wanted in zip(gradient(*narrow), precise):
            oracle.assert_close(rough, wanted.astype(np.float32), kind)


@pytest.mark.parametrize("name", ["gcn", "gat", "pna", "egnn", "typed_sum", "signed_roots"])
def test_second_derivatives_match_finite_differences(name, rng):
    layer = getattr(layers, name)

    def energy(graph, *arrays):
        results = layer(graph, *arrays)
        return np.sin(0.1 * (results[0] if isinstance(results, tuple) else results)).sum()

    @gdsl.jit
    def force(graph, *arrays):
        return (gdsl.grad(energy, 1)(graph, *arrays) ** 2).sum()

    for make in (graphs.plain, graphs.hubs, graphs.no_edges):
        _, args = graphs.case(name, make(rng), rng)
        varying = tuple(i for i in range(1, len(args)) if args[i].dtype.kind == "f")
        grads = gdsl.grad(force, varying)(*args)
        oracle.assert_matches_differences(force, args, dict(zip(varying, grads)), rng)


def explained_step(name, edges, rng):
    graph = gdsl.Graph(*rng.integers(0, 500, (2, edges)), 500)
    layer, (graph, *arrays) = graphs.case(name, graph, rng, np.float32)
    weights = tuple(map(np.ones_like, graphs.parts(layer(graph, *arrays))))
    varying = tuple(i + 2 for i, array in enumerate(arrays) if array.dtype.kind == "f")
    return gdsl.explain(gdsl.value_and_grad(loss_of(layer), varying), graph, weights, *arrays)


def has_edge_arrays(name):
    shapes = [shape for shape in layers.CASES[name] if not isinstance(shape, layers.Kinds)]
    return name == "dot" or any("E" in shape for shape in shapes)


@pytest.mark.parametrize("name", [name for name in NAMES if not has_edge_arrays(name)])
def test_planned_memory_grows_by_at_most_8_bytes_for_each_edge_and_head(name, rng):
    few, many = (explained_step(name, edges, rng).peak_bytes for edges in (20_000, 220_000))
    assert many - few <= 8 * 200_000 * HEADS.get(name, 1)


def test_gat_writes_no_edge_array(rng):
    kernels = explained_step("gat", 2000, rng).kernels
    written = [array.type for kernel in kernels for array in kernel.writes]
    assert "V[64]" in written
    assert not [kind for kind in written if kind.startswith("E")]
