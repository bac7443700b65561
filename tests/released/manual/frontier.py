import numpy as np

import gdsl
from gdsl.frontier import advance, atomic_add, atomic_min, filter, for_each

graph = gdsl.Graph([0, 0, 1, 2], [1, 2, 2, 3])
w = np.array([1.0, 5.0, 2.0, 1.0])
dist = np.array([0, np.inf, np.inf, np.inf])


def relax(e, dist, w):
    new = dist[e.src] + w[e]
    return new < atomic_min(dist, e.dst, new)  # returns the old value


frontier = [0]
while len(frontier):
    frontier = advance(graph, relax, dist, w, frontier=frontier)
assert list(dist) == [0, 1, 3, 4]


assert list(filter(graph, lambda v: dist[v] > 2 and v.out_degree > 0)) == [2]
assert list(for_each(lambda d, limit: min(d, limit), dist, 2.0)) == [0, 1, 2, 2]

parent = np.array([0, 0, 1, 2])
assert list(for_each(lambda i, parent: parent[parent[i]], parent)) == [0, 0, 0, 1]


from gdsl import nn


def forward(e, x, out, w):
    atomic_add(out, e.dst, w[e] * x[e.src])


def backward(e, grad, dx, w):
    atomic_add(dx, e.src, w[e] * grad[e.dst])


gdsl.check_grad(nn.FunctorLayer(forward, backward), graph, np.ones((4, 8)), w)


print(gdsl.explain(advance, graph, relax, dist, w, frontier=[0]))
