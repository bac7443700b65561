import numpy as np

import gdsl
from gdsl import nn


class MaxOfDifferences(nn.Module):
    def __init__(self, inputs, outputs):
        self.lin = nn.Linear(inputs, outputs)

    @gdsl.vertex
    def forward(self, v, x):
        return gdsl.max(nn.relu(self.lin(x[e.src] - x[v])) for e in v.in_edges)


edge_index = np.array([[0, 1, 2], [1, 2, 1]])
graph, x = gdsl.Graph.from_edge_index(edge_index, 3), np.eye(3, dtype=np.float32)
assert MaxOfDifferences(3, 8)(graph, x).shape == (3, 8)


# As from {name: tensor.numpy() for name, tensor in conv.state_dict().items()}
theirs = {"lin.weight": np.ones((8, 3), np.float32), "bias": np.zeros(8, np.float32)}

conv = nn.GCNConv(3, 8)
conv.load_state_dict({name: a.T if name.endswith(".weight") else a for name, a in theirs.items()})
