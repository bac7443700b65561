import numpy as np
import gdsl
from gdsl import nn


@gdsl.vertex
def neighbour_sum(v, x):
    return sum(x[e.src] for e in v.in_edges)


graph = gdsl.Graph(src=[0, 1, 0], dst=[2, 2, 1])
x = np.array([[1, 10], [2, 20], [3, 30]], dtype=np.float32)
assert neighbour_sum(graph, x).tolist() == [[0, 0], [1, 10], [3, 30]]


with gdsl.device("python"):
    assert neighbour_sum(graph, x).tolist() == [[0, 0], [1, 10], [3, 30]]


@gdsl.vertex
def nearest_attention(v, h, sharpness):
    offsets = [h[e.src] - h[v] for e in v.in_edges]
    alpha = gdsl.softmax(-sharpness * (d @ d) for d in offsets)
    return h[v] + sum(a * d for a, d in zip(alpha, offsets))


sharpness = np.array(0.01, dtype=np.float32)
print(gdsl.explain(nearest_attention, graph, x, sharpness))


def loss(h, sharpness):
    return (nearest_attention(graph, h, sharpness) ** 2).mean()


dh, dsharpness = gdsl.grad(loss, argnums=(0, 1))(x, sharpness)
assert dh.shape == x.shape
gdsl.check_grad(nearest_attention, graph, x, sharpness)


class Net(nn.Module):
    def __init__(self, inputs, classes):
        self.encode = nn.Linear(inputs, 16)
        self.sharpness = nn.Parameter(0.1)
        self.classify = nn.GCNConv(16, classes)

    def forward(self, graph, x):
        h = nearest_attention(graph, nn.relu(self.encode(x)), self.sharpness)
        return self.classify(graph, nn.dropout(h, 0.2, self.training))


rng = np.random.default_rng(0)
y = np.arange(600) % 3
src, dst = rng.integers(0, 600, (2, 20_000))
keep = (y[src] == y[dst]) & (rng.random(20_000) < 0.4) | (rng.random(20_000) < 0.02)
graph = gdsl.Graph(src[keep], dst[keep], num_nodes=600).undirected()
x = (np.eye(3, 8)[y] + rng.normal(size=(600, 8))).astype(np.float32)
train, test = np.arange(150), np.arange(150, 600)


gdsl.seed(0)
model = Net(inputs=8, classes=3)
optimizer = nn.Adam(model.parameters(), lr=0.01)


@gdsl.jit
def step(graph, x, y, train):
    loss = nn.cross_entropy(model(graph, x)[train], y[train])
    optimizer.minimize(loss)
    return loss


for epoch in range(100):
    step(graph, x, y, train)

predictions = model.eval()(graph, x).argmax(axis=1)
assert (predictions[test] == y[test]).mean() > 0.9
