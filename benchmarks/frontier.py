"""The frontier examples beside SciPy on a skewed graph, and the two-functor GCN beside `GCNConv`.

    python benchmarks/frontier.py [--edges 10000000] [--dataset cora]

Each side has its graph ready in its own form and is warm. Times are medians of the repeats, which
alternate between the two. SciPy uses one thread; GDSL_NUM_THREADS=1 makes gdsl do the same.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import scipy.sparse
from scipy.sparse import csgraph

import gdsl
from gdsl import nn
from gdsl.bench.harness import median_seconds, table
from gdsl.graph.generators import skewed_graph
from gdsl.io.synthetic import community_dataset
from gdsl.native.host import thread_count

EXAMPLES = Path(__file__).parent.parent / "examples"
DAMPING = 0.85


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def race(ours, theirs, repeats):
    """Both results, and both times in milliseconds."""
    results = ours(), theirs()
    seconds = median_seconds({"ours": ours, "theirs": theirs}, 0, rounds=repeats)
    return results, [1e3 * x for x in seconds.values()]


def searches(graph, repeats):
    size, source = graph.num_nodes, int(graph.src[0])
    w = np.random.default_rng(0).uniform(1, 10, graph.num_edges)
    # float64 values and 32-bit indices are what csgraph takes with no conversion.
    matrix = scipy.sparse.csr_matrix((w, (graph.src, graph.dst)), (size, size))
    bfs, shortest_paths = (example(name)[name] for name in ("bfs", "shortest_paths"))

    (depth, (order, parent)), times = race(
        lambda: bfs(graph, source), lambda: csgraph.breadth_first_order(matrix, source), repeats
    )
    assert depth[source] == 0 and np.array_equal(np.flatnonzero(depth >= 0), np.sort(order))
    assert np.array_equal(depth[order[1:]], depth[parent[order[1:]]] + 1)
    yield "BFS", "`breadth_first_order`", times, 1

    results, times = race(
        lambda: shortest_paths(graph, w, source),
        lambda: csgraph.dijkstra(matrix, indices=source),
        repeats,
    )
    np.testing.assert_allclose(*results, rtol=1e-12)
    yield "Shortest paths", "`dijkstra`", times, 1


def pagerank_step(graph, repeats):
    """SciPy does only the product, with the damping and the degrees already in its matrix."""
    size, step = graph.num_nodes, example("pagerank")["step"]
    degree = np.bincount(graph.src, minlength=size)
    shares = (DAMPING / degree[graph.src]).astype(np.float32)
    matrix = scipy.sparse.csr_matrix((shares, (graph.dst, graph.src)), (size, size))
    rank = np.random.default_rng(0).dirichlet(np.ones(size)).astype(np.float32)
    dead_ends = np.flatnonzero(degree == 0)
    (ours, theirs), times = race(
        lambda: step(graph, rank, dead_ends, DAMPING), lambda: matrix @ rank, 4 * repeats
    )
    jumping = (1 - DAMPING + DAMPING * rank[dead_ends].sum()) / size
    np.testing.assert_allclose(ours, theirs + jumping, rtol=1e-3)
    yield "PageRank step", "CSR product", times, 1.5


def gcn_epoch(name, epochs, repeats):
    data = community_dataset() if name == "synthetic" else gdsl.load_dataset(name)
    code = example("functor_gcn")
    sizes = data.num_features, data.num_classes
    gdsl.seed(0)
    weights = code["gcn"](*sizes, nn.GCNConv).state_dict()

    def trained(layer):
        model = code["gcn"](*sizes, layer)
        model.load_state_dict(weights)
        gdsl.seed(0)
        return gdsl.fit(model, data, epochs, progress=False)

    runs = [[trained(layer) for layer in (code["GCNLayer"], nn.GCNConv)] for _ in range(repeats)]
    ours, theirs = (result.test_accuracy for result in runs[0])
    assert abs(ours - theirs) < 0.01, (ours, theirs)
    times = np.median([[result.epoch_ms for result in pair] for pair in runs], axis=0)
    yield f"GCN epoch, {name} ({ours:.1%})", f"`nn.GCNConv` ({theirs:.1%})", times, 1 / 1.2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--edges", type=int, default=10_000_000)
    parser.add_argument("--degree", type=int, default=10, help="the mean")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dataset", default="cora", help="for the GCN: a name, or synthetic")
    parser.add_argument("--epochs", type=int, default=200)
    options = parser.parse_args()
    graph = skewed_graph(options.edges // options.degree, options.edges)
    print(f"{graph.num_nodes:,} vertices, {graph.num_edges:,} edges, {thread_count()} threads\n")
    rows = (
        *searches(graph, options.repeats),
        *pagerank_step(graph, options.repeats),
        *gcn_epoch(options.dataset, options.epochs, options.repeats),
    )
    lines = [
        (task, a, peer, b, f"{b / a:.2f}×", f"{target:.2f}") for task, peer, (a, b), target in rows
    ]
    print(table(["task", "gdsl, ms", "peer", "peer, ms", "speed-up", "target"], lines))


if __name__ == "__main__":
    main()
