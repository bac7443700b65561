"""GCN with its propagation written as two functors. Give a data set's name, such as `cora`."""

import math
import sys

import numpy as np

import gdsl
from gdsl import nn
from gdsl.frontier import atomic_add


def forward(e, x, out):
    atomic_add(out, e.dst, x[e.src] / math.sqrt(e.src.in_degree * e.dst.in_degree))


def backward(e, grad, dx):
    atomic_add(dx, e.src, grad[e.dst] / math.sqrt(e.src.in_degree * e.dst.in_degree))


class GCNLayer(nn.Module):
    def __init__(self, inputs, outputs):
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.lin.weight.value *= math.sqrt(6 * inputs / (inputs + outputs))  # Glorot's range
        self.bias = nn.Parameter(np.zeros(outputs, np.float32))
        self.graph_sum = nn.FunctorLayer(forward, backward)

    def forward(self, graph, x):
        return self.graph_sum(graph.with_self_loops(), self.lin(x)) + self.bias


def gcn(features, classes, layer=GCNLayer):
    return nn.Sequential(
        nn.Dropout(0.5), layer(features, 16), nn.ReLU(), nn.Dropout(0.5), layer(16, classes)
    )


def main(name=None, epochs=200):
    data = gdsl.load_dataset(name) if name else gdsl.community_dataset()
    gdsl.seed(0)
    result = gdsl.fit(gcn(data.num_features, data.num_classes), data, epochs, progress=False)
    print(f"test accuracy {result.test_accuracy:.3f}")
    return result.test_accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
