"""Multi-hop neighbour sampling over any number of relations. The caller checks the arguments."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gdsl.graph.batching import offsets
from gdsl.graph.graph import Graph
from gdsl.graph.grouping import LOOKAHEAD, Grouping
from gdsl.graph.in_edges import ALL, SEED_SHIFT, VERTEX_MASK, InEdges, Picked, Rules
from gdsl.graph.renumbering import renumbered
from gdsl.graph.validation import checked_count

_RELATION_STEP = 0x632BE59BD9B4E019  # odd, so that each relation has a key of its own


class Followed(NamedTuple):
    """A relation, and how many of its edges each hop takes for a vertex."""

    source_type: Hashable
    target_type: Hashable
    edges: InEdges
    fanouts: Sequence[int]


class SampledEdges:
    """One relation's edges. They are in the order of their targets."""

    def __init__(self) -> None:
        self.hop_sizes: list[int] = []
        self._src = [np.zeros(0, np.int32)]
        self._degrees, self._edge_ids = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

    def add(self, degrees: np.ndarray, src: np.ndarray, edge_ids: np.ndarray) -> None:
        """The in-edges of the next targets."""
        self.hop_sizes.append(len(src))
        self._degrees.append(degrees)
        self._src.append(src)
        self._edge_ids.append(edge_ids)

    @property
    def edge_ids(self) -> np.ndarray:
        return np.concatenate(self._edge_ids)

    def graph(self, num_nodes: int | tuple[int, int]) -> Graph:
        """It is already grouped by target, so a layer need not sort it."""
        targets = num_nodes[1] if isinstance(num_nodes, tuple) else num_nodes
        unexplored = np.zeros(targets - sum(map(len, self._degrees)), np.int32)
        degrees = np.concatenate([*self._degrees, unexplored], dtype=np.int32)
        edges = checked_count("the sample's edge count", sum(self.hop_sizes))
        neighbours = np.concatenate([*self._src, np.zeros(LOOKAHEAD, np.int32)])
        dst = np.repeat(np.arange(targets, dtype=np.int32), degrees)
        graph = Graph._unchecked(neighbours[:edges], dst, num_nodes)
        graph._memory["dst"] = Grouping.in_order(offsets(degrees), neighbours)
        graph._memory["degree", "dst"] = degrees
        graph._has_few_targets = True
        return graph


class Neighbourhood:
    """The vertices of each type that are reached, with the seeds first, and each relation's edges.

    If it is `disjoint`, each seed has its own copy of what it reaches. Seeds are then numbered
    through all the types, and `seed_time` has a time for each.
    """

    def __init__(
        self,
        num_nodes: Mapping[Hashable, int],
        relations: Sequence[Followed],
        seeds: Mapping[Hashable, np.ndarray],
        key: int,
        rules: Rules,
        disjoint: bool = False,
        seed_time: np.ndarray | None = None,
    ) -> None:
        self._relations, self._rules, self._seed_time = relations, rules, seed_time
        self._members = {kind: np.zeros(0, np.int64) for kind in num_nodes}
        number = 0
        for kind, ids in seeds.items():
            owners = np.arange(number, number + len(ids)) << SEED_SHIFT if disjoint else 0
            self._members[kind], number = ids.astype(np.int64) | owners, number + len(ids)
        self._bounds = dict.fromkeys(num_nodes, 2**62) if disjoint else num_nodes
        self.hop_sizes = {kind: [len(members)] for kind, members in self._members.items()}
        self.edges = [SampledEdges() for _ in relations]
        for hop in range(max((len(relation.fanouts) for relation in relations), default=0)):
            self._grow(hop, key)

    def size(self, kind: Hashable) -> int:
        return len(self._members[kind])

    def node_ids(self, kind: Hashable) -> np.ndarray:
        return self._members[kind] & VERTEX_MASK

    def seed_numbers(self, kind: Hashable) -> np.ndarray:
        return self._members[kind] >> SEED_SHIFT

    def induce(self) -> None:
        """Replace the sampled edges by all those between the vertices that were reached."""
        self.edges = [SampledEdges() for _ in self._relations]
        for (source, target, edges, _), sampled in zip(self._relations, self.edges):
            picked = edges.pick(self._members[target], ALL, 0, self._rules, self._seed_time)
            _, (src,) = renumbered(self._members[source], [picked.sources], self._bounds[source])
            inside = src < self.size(source)
            degrees = np.diff(offsets(inside)[offsets(picked.counts)])
            sampled.add(degrees, src[inside], picked.edge_ids[inside])

    def _grow(self, hop: int, key: int) -> None:
        frontier = {
            kind: members[len(members) - self.hop_sizes[kind][-1] :]
            for kind, members in self._members.items()
        }
        picks: list[Picked] = []
        for number, (_, target, edges, fanouts) in enumerate(self._relations):
            own_key = (key + number * _RELATION_STEP + 2**63) % 2**64 - 2**63
            picks.append(
                edges.pick(frontier[target], fanouts[hop], own_key, self._rules, self._seed_time)
            )
        for kind, known in self._members.items():
            ours = [i for i, relation in enumerate(self._relations) if relation.source_type == kind]
            parts = [picks[i].sources for i in ours]
            checked_count("the sample's size", len(known) + sum(map(len, parts)))
            self._members[kind], positions = renumbered(known, parts, self._bounds[kind])
            self.hop_sizes[kind].append(self.size(kind) - len(known))
            for i, src in zip(ours, positions):
                self.edges[i].add(picks[i].counts, src, picks[i].edge_ids)
