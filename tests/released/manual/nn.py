import numpy as np

import gdsl
from gdsl import nn

graph = gdsl.Graph([0, 1, 2, 3], [1, 0, 3, 2])
x, y = np.eye(4, dtype=np.float32), np.array([0, 0, 1, 1])

model = nn.Sequential(nn.GCNConv(4, 16), nn.ReLU(), nn.Dropout(0.5), nn.GCNConv(16, 2))
optimizer = nn.Adam(model.parameters(), lr=0.05)


@gdsl.jit
def step(graph, x, y):
    loss = nn.cross_entropy(model(graph, x), y)
    optimizer.minimize(loss)
    return loss


for _ in range(50):
    step(graph, x, y)
assert (model.eval()(graph, x).argmax(1) == y).all()


cites = gdsl.Graph([0, 1, 2], [0, 0, 1], num_nodes=(3, 2))
layer = nn.GATConv((4, 5), 8, heads=2, add_self_loops=False)
pair = np.ones((3, 4), np.float32), np.ones((2, 5), np.float32)
out, (_, alpha) = layer(cites, pair, return_attention_weights=True)
assert out.shape == (2, 16) and np.allclose(alpha[:, 0], [0.5, 0.5, 1])


batch = gdsl.batch([gdsl.Graph([0], [1]), gdsl.Graph([], [], 0), gdsl.Graph([], [], 1)])
assert nn.readout(batch, [3.0, 5.0, 7.0], reduce="mean").tolist() == [4, 0, 7]


groups = [{"params": model[0].parameters(), "weight_decay": 0.1}, {"params": model[3].parameters()}]
optimizer = nn.AdamW(groups, lr=0.01)


def loss_of(model, graph, x, y):
    return nn.cross_entropy(model(graph, x), y)


loss, grads = gdsl.value_and_grad(loss_of)(model.train(), graph, x, y)
optimizer.update(nn.clip_by_norm(grads, 1.0))
optimizer.lr *= 0.5


import tempfile

with tempfile.TemporaryDirectory() as folder:
    model[0].save(f"{folder}/first.safetensors")
    restored = nn.GCNConv(4, 16).load(f"{folder}/first.safetensors")
assert np.array_equal(restored(graph, x), model[0](graph, x))
