import math
import numpy as np
import gdsl


@gdsl.edge
def gate(e, x, w):
    return math.sqrt(w[e]) * x[e.src] if w[e] > 0 else 0


@gdsl.vertex
def gated_mean(v, x, w):
    return gdsl.mean([x[v]] + [gate(e, x, w) for e in v.in_edges if e.src != v])


graph = gdsl.Graph([0, 1, 1], [1, 1, 0])
assert gated_mean(graph, [2, 10], [4, 1, -1]).tolist() == [1, 7]


import scipy.special


@gdsl.vertex
def attend(v, x):
    near = np.stack([x[e.src] for e in v.in_edges])
    return scipy.special.softmax(near @ x[v]) @ near


assert attend(graph, np.eye(2))[0].tolist() == [0, 1]


@gdsl.vertex
def graph_sum(v, x, w):
    return sum(w[e] * x[e.src] for e in v.in_edges)


@graph_sum.backward("x")
def graph_sum_dx(v, grad, x, w):
    return sum(w[e] * grad[e.dst] for e in v.out_edges)


gdsl.check_grad(graph_sum, graph, np.ones((2, 3)), np.array([1.0, 2.0, 3.0]))
