"""PageRank. The functor only adds into one end of the edge, so it compiles to a plain reduction."""

import numpy as np

import gdsl
from gdsl.frontier import advance, atomic_add, filter


def spread(e, rank, new, damping):
    atomic_add(new, e.dst, damping * rank[e.src] / e.src.out_degree)


def step(graph, rank, dead_ends, damping=0.85):
    """A surfer at a dead end jumps anywhere, like one who is bored."""
    jumping = 1 - damping + damping * rank[dead_ends].sum()
    new = np.full_like(rank, jumping / len(rank))
    advance(graph, spread, rank, new, damping)
    return new


def pagerank(graph, damping=0.85, tolerance=1e-10):
    dead_ends = filter(graph, lambda v: v.out_degree == 0)
    rank, change = np.full(graph.num_nodes, 1 / graph.num_nodes), np.inf
    while change > tolerance:
        old, rank = rank, step(graph, rank, dead_ends, damping)
        change = np.abs(rank - old).sum()
    return rank


def main(vertices=100_000):
    src, dst = np.random.default_rng(0).integers(0, vertices, (2, 10 * vertices))
    rank = pagerank(gdsl.Graph(src, dst, vertices))
    print("the highest ranks:", np.sort(rank)[::-1][:5])
    return rank


if __name__ == "__main__":
    main()
