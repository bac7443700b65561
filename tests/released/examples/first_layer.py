"""From a first layer to a trained model, on a generated graph of communities."""

import numpy as np

import gdsl
from gdsl import nn


def communities(vertices, classes=4, width=16, seed=0):
    """Most edges stay inside a class. A vertex's own features say little about it."""
    rng = np.random.default_rng(seed)
    y = np.arange(vertices) % classes
    src = rng.integers(0, vertices, 5 * vertices)
    alike = (src + classes * rng.integers(1, vertices // classes, len(src))) % vertices
    dst = np.where(rng.random(len(src)) < 0.8, alike, rng.integers(0, vertices, len(src)))
    x = 0.8 * np.eye(classes, width)[y] + rng.normal(size=(vertices, width))
    order = rng.permutation(vertices)
    graph = gdsl.Graph(src, dst, vertices).undirected()
    return graph, x.astype(np.float32), y, order[: vertices // 2], order[vertices // 2 :]


class Layer(nn.Module):
    def __init__(self, inputs, outputs):
        self.own, self.near = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    @gdsl.vertex
    def forward(self, v, x):
        """Written for one vertex `v`, and called on a whole graph."""
        return self.own(x[v]) + self.near(gdsl.mean(x[e.src] for e in v.in_edges))


@gdsl.jit
def step(model, optimizer, graph, x, y, train):
    """Forward, backward and update, as one program."""
    loss = nn.cross_entropy(model(graph, x)[train], y[train])
    optimizer.minimize(loss)
    return loss


def main(vertices=4000, epochs=100):
    gdsl.seed(0)
    graph, x, y, train, test = communities(vertices)
    model = nn.Sequential(Layer(16, 16), nn.ReLU(), nn.Dropout(0.5), Layer(16, 4))
    optimizer = nn.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        loss = step(model, optimizer, graph, x, y, train)
        if epoch % 20 == 0:
            print(f"epoch {epoch:3}  loss {loss:.3f}")
    accuracy = (model.eval()(graph, x).argmax(1) == y)[test].mean()
    print(f"test accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
