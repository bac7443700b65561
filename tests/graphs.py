"""Awkward graphs, and arguments for the layers of `layers.py`."""

import layers
import numpy as np

import gdsl

HUB_EDGES = 1100  # enough to be cut into pieces


def plain(rng):
    """Twelve vertices with duplicate edges and self-loops. The last three are isolated."""
    src, dst = rng.integers(0, 8, 24), rng.integers(1, 9, 24)
    return gdsl.Graph(np.r_[src, src[:3], 4], np.r_[dst, dst[:3], 4], 12)


def hubs(rng):
    """`plain`, with one vertex that has very many in-edges and one with as many out-edges."""
    small, (sources, targets) = plain(rng), rng.integers(1, 8, (2, HUB_EDGES))
    src = np.r_[small.src, sources, np.full(HUB_EDGES, 2)]
    dst = np.r_[small.dst, np.full(HUB_EDGES, 5), targets]
    order = rng.permutation(len(src))
    return gdsl.Graph(src[order], dst[order], small.num_nodes)


def many_vertices(rng):
    """Enough vertices for several tasks and BLAS tiles."""
    return gdsl.Graph(*rng.integers(0, 390, (2, 500)), 400)


def no_edges(rng):
    return gdsl.Graph([], [], 3)


def no_vertices(rng):
    return gdsl.Graph([], [], 0)


GRAPHS = {make.__name__: make for make in (plain, hubs, many_vertices, no_edges, no_vertices)}


def array(shape, graph, rng, dtype=np.float64):
    """Random values of an entry of `layers.CASES`."""
    if isinstance(shape, layers.Kinds):
        return rng.integers(0, shape.count, graph.num_edges)
    counts = {"V": graph.num_dst, "E": graph.num_edges}
    return np.asarray(0.5 * rng.normal(size=[counts.get(n, n) for n in shape]), dtype)


def case(name, graph, rng, dtype=np.float64):
    """A layer of `layers.py`, and its arguments from the graph on."""
    graph = graph.with_self_loops() if name == "gcn" else graph
    arrays = [array(shape, graph, rng, dtype) for shape in layers.CASES[name]]
    if name == "monet":  # its Gaussians need a width
        arrays[3] = 1 + abs(arrays[3])
    return getattr(layers, name), [graph, *arrays]


def parts(result):
    """The arrays that a layer returned."""
    return result if isinstance(result, tuple) else (result,)
