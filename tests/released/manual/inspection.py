import numpy as np
import gdsl


@gdsl.vertex
def mean_of_products(v, x, W):
    return gdsl.mean(np.tanh(x[e.src] @ W) for e in v.in_edges)


graph = gdsl.Graph([0, 1, 2], [1, 2, 1])
x, W = np.ones((3, 32), np.float32), np.ones((32, 8), np.float32)
explanation = gdsl.explain(mean_of_products, graph, x, W)


profile = gdsl.profile(mean_of_products, graph, x, W)
print(profile)
assert profile.seconds == profile.graph_seconds + profile.dense_seconds


@gdsl.vertex
def log_sum(v, x):
    return np.log(sum(x[e.src] for e in v.in_edges))


try:
    with gdsl.debug():
        log_sum(graph, x)
except gdsl.Error as error:
    message = str(error)
assert "`log` gives an infinity for `log_sum`, in row 0" in message
