import numpy as np

import gdsl


@gdsl.vertex
def smooth(v, x):
    return gdsl.mean(x[e.src] for e in v.in_edges)


rng = np.random.default_rng(0)
graph = gdsl.Graph(*rng.integers(0, 5000, (2, 50_000)), 5000)
x = rng.random((5000, 64), np.float32)

with gdsl.device("cpu", memory_limit="2MB"):
    y = smooth(graph, x)
    plan = gdsl.explain(smooth, graph, x).streaming

assert np.allclose(y, smooth(graph, x), atol=1e-6)
print(plan.grids[0].shape, plan.grids[0].chunks, plan.bytes_moved)
