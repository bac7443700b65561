"""Authors and papers, as a dict of bipartite graphs, on generated data.

An author's own features are noise. Their field shows only in the papers that they wrote.
"""

import numpy as np

import gdsl
from gdsl import nn

FIELDS = 3


class Layer(nn.Module):
    """One convolution for each (source type, relation, target type), summed at each target."""

    def __init__(self, relations, widths, outputs):
        self.convs = {
            name: nn.SAGEConv((widths[source], widths[target]), outputs)
            for source, name, target in relations
        }

    def forward(self, graphs, x):
        out = {}
        for (source, name, target), graph in graphs.items():
            out[target] = out.get(target, 0) + self.convs[name](graph, (x[source], x[target]))
        return out


class Net(nn.Module):
    def __init__(self, relations, widths):
        self.first = Layer(relations, widths, 16)
        self.second = Layer(relations, dict.fromkeys(widths, 16), FIELDS)

    def forward(self, graphs, x):
        hidden = {kind: nn.relu(h) for kind, h in self.first(graphs, x).items()}
        return self.second(graphs, hidden)["author"]


def bibliography(authors, rng):
    papers = 2 * authors
    field, topic = np.arange(authors) % FIELDS, np.arange(papers) % FIELDS

    def papers_on(topics):
        return topics + FIELDS * rng.integers(0, papers // FIELDS, len(topics))

    author, citing = np.arange(authors).repeat(5), np.arange(papers).repeat(3)
    writes = gdsl.Graph(author, papers_on(field[author]), (authors, papers))
    cites = gdsl.Graph(citing, papers_on(topic[citing]), (papers, papers))
    graphs = {
        ("author", "writes", "paper"): writes,
        ("paper", "written_by", "author"): writes.reversed(),
        ("paper", "cites", "paper"): cites,
    }
    x = {
        "author": np.float32(rng.normal(size=(authors, 4))),
        "paper": np.float32(np.eye(FIELDS, 8)[topic] + rng.normal(size=(papers, 8))),
    }
    return graphs, x, field


@gdsl.jit
def step(model, optimizer, graphs, x, y, train):
    optimizer.minimize(nn.cross_entropy(model(graphs, x)[train], y[train]))


def main(authors=3000, epochs=100):
    gdsl.seed(0)
    rng = np.random.default_rng(0)
    graphs, x, y = bibliography(authors, rng)
    train, test = np.array_split(rng.permutation(authors), 2)
    model = Net(list(graphs), {kind: rows.shape[1] for kind, rows in x.items()})
    optimizer = nn.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        step(model, optimizer, graphs, x, y, train)
    accuracy = (model(graphs, x).argmax(1) == y)[test].mean()
    print(f"test accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
