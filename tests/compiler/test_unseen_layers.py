"""Layers from papers that the library does not ship, written as their equations read."""

import math
import os

import graphs
import numpy as np
import pytest
import scipy.special
from layers import Kinds

import gdsl
from compiler import oracle
from gdsl import nn


@gdsl.vertex
def fagcn(v, h, g):
    """Bo et al. 2021, "Beyond Low-frequency Information in Graph Convolutional Networks"."""
    total = 0.3 * h[v]
    for e in v.in_edges:
        alpha = np.tanh(g @ np.concatenate([h[v], h[e.src]]))
        total = total + alpha / math.sqrt(v.in_degree * e.src.in_degree) * h[e.src]
    return total


@gdsl.vertex
def film(v, h, kind, W, G):
    """Brockschmidt 2020, "GNN-FiLM: Graph Neural Networks with Feature-wise Linear Modulation"."""
    total = 0
    for e in v.in_edges:
        beta, gamma = np.split(h[v] @ G[kind[e]], 2)
        total += np.tanh(gamma * (h[e.src] @ W[kind[e]]) + beta)
    return total


@gdsl.vertex
def dgn(v, h, phi, W):
    """Beaini et al. 2021, "Directional Graph Networks": a mean and a slope along a field."""
    field = np.array([phi[e.src] - phi[v] for e in v.in_edges])
    field /= np.abs(field).sum() + 1e-8
    near = np.stack([h[e.src] for e in v.in_edges])
    return np.concatenate([np.abs(field) @ near, field @ near - field.sum() * h[v]]) @ W


@gdsl.vertex
def point_transformer(v, x, p, query, key, value, theta, gamma):
    """Zhao et al. 2021, "Point Transformer": attention with a weight for each channel."""
    near = np.stack([x[e.src] for e in v.in_edges])
    delta = np.tanh((p[v] - np.stack([p[e.src] for e in v.in_edges])) @ theta)
    scores = np.tanh(x[v] @ query - near @ key + delta) @ gamma
    return (scipy.special.softmax(scores, axis=0) * (near @ value + delta)).sum(0)


@gdsl.vertex
def sheaf_diffusion(v, x, maps, W):
    """Bodnar et al. 2022, "Neural Sheaf Diffusion", with general restriction maps."""

    def restriction(a, b):
        return np.tanh(np.concatenate([x[a].ravel(), x[b].ravel()]) @ maps).reshape(2, 2)

    laplacian = np.zeros_like(x[v])
    for e in v.in_edges:
        own, other = restriction(v, e.src), restriction(e.src, v)
        laplacian += own.T @ (own @ x[v] - other @ x[e.src]) @ W
    return x[v] - nn.elu(laplacian)


@gdsl.vertex
def hyperbolic(v, x, W):
    """Chami et al. 2019, "Hyperbolic Graph Convolutional Neural Networks": a mean of tangents."""

    def mobius_add(a, b):
        ab, aa, bb = a @ b, a @ a, b @ b
        return ((1 + 2 * ab + bb) * a + (1 - aa) * b) / (1 + 2 * ab + aa * bb)

    def into_ball(u):
        length = np.linalg.norm(u)
        return np.tanh(length) * u / length if length > 0 else u

    def tangent(a, b):
        step = mobius_add(-a, b)
        return np.arctanh(np.linalg.norm(step)) * step / np.linalg.norm(step)

    here = into_ball(0.2 * x[v] @ W)
    near = [into_ball(0.2 * x[e.src] @ W) for e in v.in_edges if e.src != v]
    return mobius_add(here, into_ball(gdsl.mean(tangent(here, b) for b in near)))


@gdsl.vertex
def compgcn(v, h, kind, z, W_in, W_out):
    """Vashishth et al. 2020, CompGCN, with circular correlation and a weight for each direction."""

    def correlation(a, b):
        return np.array([a @ np.roll(b, -k) for k in range(len(a))])

    inward = gdsl.mean(correlation(h[e.src], z[kind[e]]) @ W_in for e in v.in_edges)
    outward = gdsl.mean(correlation(h[e.dst], z[kind[e]]) @ W_out for e in v.out_edges)
    return np.tanh(inward + outward)


@gdsl.vertex
def routing(v, x, W):
    """Ma et al. 2019, "Disentangled Graph Convolutional Networks": two rounds of routing."""

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def channels(u):
        return unit(np.tanh(x[u] @ W).reshape(2, -1))

    centres = channels(v)
    for _ in range(2):
        total = channels(v)
        for e in v.in_edges:
            z = channels(e.src)
            total += scipy.special.softmax(np.einsum("kd,kd->k", z, centres))[:, None] * z
        centres = unit(total)
    return centres.flatten()


@gdsl.vertex
def kpconv(v, f, p, points, W):
    """Thomas et al. 2019, "KPConv": a weight for each kernel point, fading with distance."""
    return (
        sum(
            max(0, 1 - np.linalg.norm(p[e.src] - p[v] - point) / 3) * f[e.src] @ weight
            for e in v.in_edges
            for point, weight in zip(points, W)
        )
        / v.in_degree
    )


@gdsl.vertex
def soft_medoid(v, x, W):
    """Geisler et al. 2020, "Reliable Graph Neural Networks via Robust Aggregation"."""
    near = [x[e.src] @ W for e in v.in_edges]
    weights = gdsl.softmax(-sum(np.sqrt(((a - b) ** 2).sum() + 1e-3) for b in near) for a in near)
    return sum(weight * a for weight, a in zip(weights, near))


# The shapes of each layer's data, and then of its weights.
CASES = {
    "fagcn": ([("V", 8)], [(16,)]),
    "film": ([("V", 16), Kinds(3)], [(3, 16, 16), (3, 16, 32)]),
    "dgn": ([("V", 8), ("V",)], [(16, 8)]),
    "point_transformer": ([("V", 16), ("V", 3)], [*[(16, 16)] * 3, (3, 16), (16, 16)]),
    "sheaf_diffusion": ([("V", 2, 4)], [(16, 4), (4, 4)]),
    "hyperbolic": ([("V", 4)], [(4, 4)]),
    "compgcn": ([("V", 4), Kinds(3)], [(3, 4), (4, 4), (4, 4)]),
    "routing": ([("V", 4)], [(4, 4)]),
    "kpconv": ([("V", 4), ("V", 3)], [(3, 3), (3, 4, 4)]),
    "soft_medoid": ([("V", 4)], [(4, 4)]),
}
DEVICES = ["cpu", "cuda-emulated"] if os.environ.get("GDSL_TEST_FULL") else ["cpu"]


def case(name, rng):
    graph = graphs.plain(rng).with_self_loops()
    data, weights = ([graphs.array(shape, graph, rng) for shape in x] for x in CASES[name])
    return globals()[name], [graph, *data], weights


@pytest.mark.parametrize("name", CASES)
def test_the_optimised_gradient_matches_differences_of_the_literal_run(name, rng):
    layer, data, weights = case(name, rng)
    args = [*data, *weights]
    varying = tuple(i for i in range(1, len(args)) if args[i].dtype.kind == "f")
    nodes, binding = oracle.traced(gdsl.grad(lambda *xs: np.sin(layer(*xs)).sum(), varying), *args)
    gradients = oracle.Formulas(oracle.pipeline.optimise(nodes))(binding)

    def loss(*args):
        return np.sin(oracle.literally(layer, *args)).sum()

    oracle.assert_matches_differences(loss, args, dict(zip(varying, gradients)), rng)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_literal_run_and_trains(name, device, rng):
    layer, data, weights = case(name, rng)
    expected = oracle.literally(layer, *data, *weights)
    target = oracle.literally(layer, *data, *(0.5 * weight for weight in weights))
    last = nn.Parameter(weights[-1].copy())
    optimizer = nn.SGD([last], lr=0.02)

    @gdsl.jit
    def step(*args):
        result = layer(*args, last)
        optimizer.minimize(loss := ((result - target) ** 2).mean())
        return result, loss

    with gdsl.device(device):
        results, losses = zip(*(step(*data, *weights[:-1]) for _ in range(8)))
    oracle.assert_close(results[0], expected)
    assert (np.diff(losses) < 0).all()
