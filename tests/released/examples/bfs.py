"""Breadth-first search: each level is one `advance`."""

import numpy as np

import gdsl
from gdsl.frontier import advance, atomic_cas


def visit(e, depth, level):
    """Of all the edges that reach a new vertex, exactly one finds the -1."""
    return atomic_cas(depth, e.dst, -1, level) == -1


def bfs(graph, source):
    """The number of edges from `source` to each vertex, or -1 where there is no path."""
    depth = np.full(graph.num_nodes, -1, np.int32)
    depth[source], frontier, level = 0, [source], 0
    while len(frontier):
        level += 1
        frontier = advance(graph, visit, depth, level, frontier=frontier)
    return depth


def main(vertices=100_000):
    src, dst = np.random.default_rng(0).integers(0, vertices, (2, 10 * vertices))
    depth = bfs(gdsl.Graph(src, dst, vertices), source=0)
    print("vertices at each depth:", np.bincount(depth[depth >= 0]))
    return depth


if __name__ == "__main__":
    main()
