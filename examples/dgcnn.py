"""DGCNN (Wang et al. 2019) on generated point clouds. Each layer finds its own nearest neighbours.

A graph has no gradient, so one pass finds the graphs and the compiled step then trains on them.
"""

import itertools

import numpy as np
from scipy.spatial.transform import Rotation

import gdsl
from gdsl import nn

SHAPES = (
    lambda u: u,  # a sphere
    lambda u: 0.8 * u / np.abs(u).max(1, keepdims=True),  # a cube
    lambda u: 1.4 * u / np.abs(u).sum(1, keepdims=True),  # an octahedron
    lambda u: 0.9 * u / np.maximum(np.hypot(u[:, :1], u[:, 1:2]), np.abs(u[:, 2:])),  # a cylinder
)


class EdgeConv(nn.Module):
    def __init__(self, given, wanted):
        self.linear = nn.Linear(2 * given, wanted)

    @gdsl.vertex
    def forward(self, v, x):
        rows = (self.linear(np.concatenate([x[v], x[e.src] - x[v]])) for e in v.in_edges)
        return gdsl.max(nn.leaky_relu(row, 0.2) for row in rows)


class DGCNN(nn.Module):
    def __init__(self, widths, k):
        self.k, self.layers = k, [EdgeConv(*pair) for pair in itertools.pairwise((3, *widths))]
        self.points = nn.Sequential(nn.Linear(sum(widths), 64), nn.LeakyReLU(0.2))
        self.head = nn.Sequential(nn.BatchNorm(128), nn.Linear(128, len(SHAPES)))

    def graphs(self, batch, x):
        """For each layer, the nearest neighbours among the features that it is given."""
        graphs = [gdsl.knn_graph(x, self.k, graph_ids=batch.graph_ids)]
        for layer in self.layers[:-1]:
            x = layer(graphs[-1], x)
            graphs.append(gdsl.knn_graph(x, self.k, graph_ids=batch.graph_ids))
        return graphs

    def forward(self, batch, graphs, x):
        features = []
        for layer, graph in zip(self.layers, graphs):
            features.append(x := layer(graph, x))
        x = self.points(np.concatenate(features, 1))
        return self.head(np.concatenate([nn.readout(batch, x, how) for how in ("max", "mean")], 1))


def clouds(count, points, rng):
    """Points on the surfaces of shapes, each turned a little."""
    labels, directions = rng.integers(0, len(SHAPES), count), rng.normal(size=(count, points, 3))
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    turns = Rotation.from_rotvec(rng.normal(0, 0.2, (count, 3))).as_matrix()
    x = np.concatenate([SHAPES[y](u) @ turn for y, u, turn in zip(labels, directions, turns)])
    return np.float32(x + rng.normal(0, 0.01, x.shape)), labels


@gdsl.jit
def step(model, optimizer, batch, graphs, x, labels):
    logits = model(batch, graphs, x)
    optimizer.minimize(nn.cross_entropy(logits, labels))
    return (logits.argmax(1) == labels).mean()


def main(steps=300, points=256, widths=(32, 32, 64), k=12):
    """Each batch is new, so its accuracy before the update is that on unseen clouds."""
    gdsl.seed(0)
    rng, model, accuracies = np.random.default_rng(0), DGCNN(widths, k), []
    optimizer = nn.Adam(model.parameters(), lr=0.005)
    batch = gdsl.batch([gdsl.Graph([], [], points)] * 16)
    for _ in range(steps):
        x, labels = clouds(batch.num_graphs, points, rng)
        accuracies.append(step(model, optimizer, batch, model.graphs(batch, x), x, labels))
    print(f"accuracy: {(accuracy := np.mean(accuracies[-20:])):.1%}")
    return accuracy


if __name__ == "__main__":
    main()
