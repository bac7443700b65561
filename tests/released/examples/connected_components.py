"""Connected components: spread the lowest id along edges, and jump along the labels."""

import numpy as np

import gdsl
from gdsl.frontier import advance, atomic_min, filter


def spread(e, label):
    return label[e.src] < atomic_min(label, e.dst, label[e.src])


def jump(v, label):
    """A label is a vertex of the same component, which may know a lower one by now."""
    atomic_min(label, v, label[label[v]])
    return True


def connected_components(graph):
    """For each vertex, the lowest id in its component. The direction of edges is ignored."""
    graph, label = graph.undirected(), np.arange(graph.num_nodes)
    frontier = advance(graph, spread, label)
    while len(frontier):
        frontier = filter(graph, jump, label, frontier=frontier)
        frontier = advance(graph, spread, label, frontier=frontier)
    return label


def main(vertices=100_000):
    src, dst = np.random.default_rng(0).integers(0, vertices, (2, 2 * vertices))
    label = connected_components(gdsl.Graph(src, dst, vertices))
    sizes = np.bincount(label)
    print(f"{np.count_nonzero(sizes)} components, the largest of {sizes.max()} vertices")
    return label


if __name__ == "__main__":
    main()
