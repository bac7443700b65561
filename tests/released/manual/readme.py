import numpy as np

import gdsl


@gdsl.vertex
def attention(v, q, k, x):
    alpha = gdsl.softmax(q[v] @ k[e.src] for e in v.in_edges)
    return sum(a * x[e.src] for a, e in zip(alpha, v.in_edges))


graph = gdsl.Graph(src=[0, 1, 2], dst=[2, 2, 0])
q, k, x = np.random.default_rng(0).normal(size=(3, 3, 16))
y = attention(graph, q, k, x)  # one row for each vertex
dq = gdsl.grad(lambda q: attention(graph, q, k, x).sum())(q)
print(gdsl.explain(attention, graph, q, k, x))  # what was fused, and the kernel's source
