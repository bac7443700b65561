"""An ordinary PyG script, a GCN on Cora, that two lines put on gdsl's kernels.

python examples/patched_pyg.py
"""

import torch
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import NormalizeFeatures

import gdsl  # the first line

gdsl.torch.patch()  # and the second


class GCN(torch.nn.Module):
    def __init__(self, inputs, classes):
        super().__init__()
        self.first, self.second = GCNConv(inputs, 16), GCNConv(16, classes)

    def forward(self, x, edge_index):
        x = functional.dropout(x, 0.5, self.training)
        x = self.first(x, edge_index).relu()
        x = functional.dropout(x, 0.5, self.training)
        return self.second(x, edge_index)


def cora():
    """The data of PyG's `Planetoid("data", "Cora")[0]`, which would serve as well."""
    given = gdsl.load_dataset("cora")
    edge_index = torch.stack([torch.tensor(given.graph.src), torch.tensor(given.graph.dst)])
    rest = {name: torch.tensor(getattr(given, name)) for name in ("y", "train", "test")}
    return NormalizeFeatures()(Data(torch.tensor(given.x.toarray()), edge_index, **rest))


def main(epochs=200, seed=0):
    torch.manual_seed(seed)
    data = cora()
    model = GCN(data.num_features, int(data.y.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(epochs):
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index)
        functional.cross_entropy(logits[data.train], data.y[data.train].long()).backward()
        optimizer.step()
    with torch.no_grad():
        predicted = model.eval()(data.x, data.edge_index).argmax(-1)
    return (predicted == data.y)[data.test].float().mean().item()


if __name__ == "__main__":
    print(f"test accuracy {main():.3f}")
    print(gdsl.torch.report())
