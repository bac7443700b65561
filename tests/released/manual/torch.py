import torch
from torch_geometric.nn import GCNConv, TAGConv

import gdsl

gdsl.torch.patch()

x, edge_index = torch.randn(3, 8), torch.tensor([[0, 1, 2], [1, 2, 1]])
TAGConv(4, 2)(GCNConv(8, 4)(x, edge_index), edge_index).sum().backward()
print(gdsl.torch.report())
gdsl.torch.unpatch()


class Mean(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(inputs, outputs))

    @gdsl.vertex
    def forward(self, v, x):
        return gdsl.mean(x[e.src] for e in v.in_edges) @ self.weight


graph, layer = gdsl.Graph.from_edge_index(edge_index, 3), Mean(8, 4)
layer(graph, x).sum().backward()
assert layer.weight.grad.shape == (8, 4)


matrix = torch.sparse_coo_tensor([[0, 0], [1, 2]], [1.0, 1.0], (3, 3), check_invariants=True)
assert torch.equal(gdsl.torch.matmul(matrix, x, reduce="max")[0], torch.maximum(x[1], x[2]))


conv = gdsl.torch.wrap(gdsl.nn.SAGEConv(8, 4))
optimizer = torch.optim.Adam(conv.parameters())
conv(graph, x).square().mean().backward()
optimizer.step()
