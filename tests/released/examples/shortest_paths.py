"""Shortest paths from one source: relax the edges of the vertices that have just come closer."""

import numpy as np

import gdsl
from gdsl.frontier import advance, atomic_min


def relax(e, dist, w):
    new = dist[e.src] + w[e]
    return new < atomic_min(dist, e.dst, new)  # returns the old value


def shortest_paths(graph, w, source):
    """Distances, with infinity where there is no path. A weight may be negative."""
    dist = np.full(graph.num_nodes, np.inf, w.dtype)
    dist[source], frontier = 0, [source]
    for _ in range(graph.num_nodes):
        frontier = advance(graph, relax, dist, w, frontier=frontier)
        if not len(frontier):
            return dist
    raise ValueError("A cycle of negative length can be reached from the source.")


def main(vertices=100_000):
    src, dst = np.random.default_rng(0).integers(0, vertices, (2, 10 * vertices))
    graph = gdsl.Graph(src, dst, vertices)
    w = np.random.default_rng(0).uniform(1, 10, graph.num_edges)
    dist = shortest_paths(graph, w, source=0)
    reached = dist[np.isfinite(dist)]
    print(f"{len(reached)} vertices reached, the farthest at {reached.max():.2f}")
    return dist


if __name__ == "__main__":
    main()
