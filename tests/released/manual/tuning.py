import numpy as np

import gdsl


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


rng = np.random.default_rng(0)
graph = gdsl.Graph(*rng.integers(0, 1000, (2, 20_000)))
report = gdsl.tune(total, graph, rng.random((1000, 16), np.float32))
print(report)  # the processor, and each kernel's time before and after
