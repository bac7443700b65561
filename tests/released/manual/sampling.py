import numpy as np

import gdsl
from gdsl import nn

data = gdsl.community_dataset(1000, classes=4, features=8)
graph, x = data.graph, data.x
model = nn.Sequential(nn.SAGEConv(8, 8), nn.ReLU(), nn.SAGEConv(8, 4))

seeds = np.arange(64)
sample = gdsl.sample_neighbors(graph, seeds, [10, 5], seed=0)
logits = model(sample.graph, x[sample.node_ids])[: len(seeds)]


negatives = gdsl.negative_edges(graph, graph.src, count=5, seed=0)
assert negatives.shape == (graph.num_edges, 5)


batch = gdsl.batch([gdsl.Graph([0, 1], [1, 2]), gdsl.Graph([0], [1])])
assert nn.readout(batch, [3.0, 4.0, 5.0, 0.0, 1.0]).tolist() == [12, 1]
