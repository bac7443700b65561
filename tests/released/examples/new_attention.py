"""A new attention layer beside GATv2, over several seeds, on generated data.

Each vertex must report the class of the one neighbour that stands closest to it. The new layer
scores an edge by distance, which suits that task by design.
"""

import numpy as np

import gdsl
from gdsl import nn

CLASSES, NEIGHBOURS, HEADS, WIDTH = 4, 6, 2, 8


class DistanceAttention(nn.Module):
    def __init__(self, inputs):
        self.place, self.value = nn.Linear(inputs, HEADS * WIDTH), nn.Linear(inputs, HEADS * WIDTH)

    @gdsl.vertex
    def forward(self, v, x):
        def score(e):
            offset = self.place(x[e.src]) - self.place(x[v])
            return -(offset.reshape(HEADS, WIDTH) ** 2).sum(-1)

        alpha = gdsl.softmax(score(e) for e in v.in_edges)
        values = [self.value(x[e.src]).reshape(HEADS, WIDTH) for e in v.in_edges]
        return sum(a[:, None] * value for a, value in zip(alpha, values)).reshape(-1)


LAYERS = {
    "distance": DistanceAttention,
    "GATv2": lambda inputs: nn.GATv2Conv(inputs, WIDTH, HEADS, add_self_loops=False),
}


def nearest_neighbour_task(vertices, rng):
    position, colour = rng.normal(size=(vertices, 2)), rng.integers(0, CLASSES, vertices)
    own = np.arange(vertices)
    near = (own[:, None] + rng.integers(1, vertices, (vertices, NEIGHBOURS))) % vertices
    distance = np.linalg.norm(position[near] - position[:, None], axis=-1)
    graph = gdsl.Graph(near.ravel(), own.repeat(NEIGHBOURS), vertices)
    x = np.float32(np.c_[position, np.eye(CLASSES)[colour]])
    return graph, x, colour[near[own, distance.argmin(1)]]


@gdsl.jit
def step(model, optimizer, graph, x, y):
    optimizer.minimize(nn.cross_entropy(model(graph, x), y))


def accuracy(layer, seed, vertices, epochs):
    """On a second graph. A new seed, model or graph compiles nothing."""
    gdsl.seed(seed)
    rng = np.random.default_rng(seed)
    train, (graph, x, y) = (nearest_neighbour_task(vertices, rng) for _ in range(2))
    model = nn.Sequential(layer(2 + CLASSES), nn.Linear(HEADS * WIDTH, CLASSES))
    optimizer = nn.Adam(model.parameters(), lr=0.02)
    for _ in range(epochs):
        step(model, optimizer, *train)
    return (model.eval()(graph, x).argmax(1) == y).mean()


def main(vertices=3000, epochs=300, seeds=5):
    results = {}
    for name, layer in LAYERS.items():
        results[name] = [accuracy(layer, seed, vertices, epochs) for seed in range(seeds)]
        print(f"{name:10} {np.mean(results[name]):.3f} ± {np.std(results[name]):.3f}")
    return results


if __name__ == "__main__":
    main()
