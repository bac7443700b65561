import numpy as np

import gdsl


@gdsl.vertex
def total(v, x):
    return sum(x[e.src] for e in v.in_edges)


star = gdsl.Graph(np.arange(1, 100), np.zeros(99, int))
x = np.ones((100, 64), np.float32)
with gdsl.device("cuda-emulated", balance="merge_path"):
    assert total(star, x)[0, 0] == 99

kernel = gdsl.explain(total, star, x, device="cuda").kernels[0]  # needs no GPU
