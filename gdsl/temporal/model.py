"""A model of whether two vertices meet at a time, from the anonymous walks back from each.

It follows "Inductive Representation Learning in Temporal Networks via Causal Anonymous Walks"
(Wang et al. 2021).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gdsl import nn
from gdsl.frontend.api.layers import vertex
from gdsl.frontend.language import reductions
from gdsl.graph.graph import Graph
from gdsl.nn.basic import uniform

WIDTH = 32
_FREQUENCIES = 16


class Step(NamedTuple):
    """One step of every walk. Each array has a row for each walk."""

    vertex: np.ndarray  # where it arrives, as a row of `Walked.counts`
    age: np.ndarray  # of the event at the query's time, in the stream's mean gaps
    direction: np.ndarray  # 1 from the event's source, -1 from its target, 0 after a dead end
    event: np.ndarray | None  # a row of `Walked.features`


class Walked(NamedTuple):
    """The model's whole input for a batch of queries. It contains no vertex ids."""

    counts: np.ndarray  # for each vertex of each query, its visits by end and by position
    start: np.ndarray  # each walk's first vertex, as a row of `counts`
    steps: tuple[Step, ...]
    features: np.ndarray | None  # of the events that were walked
    ends: tuple[Graph, Graph]  # from the source's walks to their query, and from the target's


class CosineAge(nn.Module):
    """Cosines of the logarithm of an age, since ages run from seconds to years."""

    def __init__(self, width: int) -> None:
        self.frequency = nn.Parameter(np.geomspace(0.1, 2, width, dtype=np.float32))
        self.phase = nn.Parameter(np.arange(width, dtype=np.float32) * (np.pi / 2))

    def forward(self, age: Any) -> Any:
        return np.cos(np.log1p(1e4 * age)[:, None] * self.frequency + self.phase)


@vertex
def pooled(query: Any, walks: Any) -> Any:
    rows = [walks[e.src] for e in query.in_edges]
    return np.concatenate([reductions.mean(rows), reductions.max(rows)])


class CAW(nn.Module):
    """Gives a logit for each query."""

    def __init__(self, length: int, features: int = 0, width: int = WIDTH) -> None:
        self.position = _mlp(length + 1, width, width)
        self.age = CosineAge(_FREQUENCIES)
        self.step = nn.Linear(_FREQUENCIES, width, bias=False)
        self.direction = uniform(1.0, width)
        self.event = nn.Linear(features, width, bias=False) if features else None
        self.cell = nn.GRUCell(width, width)
        self.score = _mlp(4 * width, 2 * width, 1)

    def forward(self, walked: Walked) -> Any:
        visits = np.log1p(walked.counts)
        identity = self.position(visits[:, 0]) + self.position(visits[:, 1])
        events = None if self.event is None else self.event(walked.features)
        state = np.tanh(identity)[walked.start]
        for step in walked.steps:
            direction = step.direction[:, None]
            x = identity[step.vertex] + self.step(self.age(step.age)) + direction * self.direction
            if events is not None:
                x = x + events[step.event]
            state = np.where(direction != 0, self.cell(nn.relu(x), state), state)
        return self.score(np.concatenate([pooled(end, state) for end in walked.ends], 1))[:, 0]


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
