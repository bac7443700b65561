"""LightGCN on generated purchases, ranking each above a sampled negative."""

import math

import numpy as np

import gdsl
from gdsl import nn


@gdsl.vertex
def spread(v, h):
    return sum(h[e.src] / math.sqrt(e.src.in_degree * v.in_degree) for e in v.in_edges)


class LightGCN(nn.Module):
    def __init__(self, vertices, width=16, hops=2):
        self.table, self.hops = nn.Embedding(vertices, width), hops
        self.table.weight.value = 0.1 * self.table.weight

    def forward(self, graph):
        layers = [self.table.weight]
        for _ in range(self.hops):
            layers.append(spread(graph, layers[-1]))
        return sum(layers) / len(layers)


def purchases(users, items, rng, tastes=10, each=8):
    """Which of the items each user bought: `each` of those of one taste."""
    liked = np.arange(users)[:, None] % tastes == np.arange(items) % tastes
    return np.argsort(-(liked + rng.random(liked.shape)), axis=1)[:, :each]


def negatives(bought, user, items, rng):
    """For each `user`, an item that they did not buy."""
    drawn = rng.integers(0, items, len(user))
    while (clash := (bought[user] == drawn[:, None]).any(1)).any():
        drawn[clash] = rng.integers(0, items, clash.sum())
    return drawn


@gdsl.jit
def step(model, optimizer, graph, user, positive, negative):
    h = model(graph)
    margin = (h[user] * (h[positive] - h[negative])).sum(-1)
    optimizer.minimize(nn.softplus(-margin).mean())


def main(users=2000, items=200, steps=300):
    gdsl.seed(0)
    rng = np.random.default_rng(0)
    bought, held_out = np.hsplit(purchases(users, items, rng), [-1])
    # Items are the first vertices, and users follow them.
    user, item = np.arange(users).repeat(bought.shape[1]), bought.ravel()
    graph = gdsl.Graph(items + user, item, items + users).undirected()
    model = LightGCN(items + users)
    optimizer = nn.Adam(model.parameters(), lr=0.02, weight_decay=1e-5)
    for _ in range(steps):
        some = rng.integers(0, len(user), 1024)
        other = negatives(bought, user[some], items, rng)
        step(model, optimizer, graph, items + user[some], item[some], other)

    h = model(graph)
    scores = h[items:] @ h[:items].T
    scores[user, item] = -np.inf
    recall = (np.argsort(-scores, axis=1)[:, :20] == held_out).any(1).mean()
    print(f"recall@20 {recall:.3f}, against {20 / (items - bought.shape[1]):.3f} by chance")
    return recall


if __name__ == "__main__":
    main()
