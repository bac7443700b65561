import numpy as np

import gdsl
from gdsl import nn

made = gdsl.community_dataset(1000, classes=4, features=16)
ids = np.arange(1000)
data = gdsl.Dataset(made.graph, made.x, made.y, train=ids[:200], val=ids[200:400], test=ids[400:])


class Net(nn.Module):
    def __init__(self, features, classes):
        self.first, self.second = nn.GCNConv(features, 16), nn.GCNConv(16, classes)

    def forward(self, graph, x):
        x = nn.relu(self.first(graph, x))
        return self.second(graph, nn.dropout(x, 0.5, self.training))


gdsl.seed(0)
model = Net(data.num_features, data.num_classes)
result = gdsl.fit(model, data, epochs=200, patience=20)
print(f"{result.test_accuracy:.1%} with the weights of epoch {result.best_epoch}")

predicted = model(data.graph, data.x).argmax(1)


links = gdsl.fit(Net(data.num_features, 16), data, epochs=20, task="link")
print(f"AUC {links.test['auc']:.2f} on the held-out edges")
