"""The ring's schedule: the grid cell that a rank computes, and the rows it sends, at each step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from gdsl.ir.core import Node
from gdsl.passes.partition.phases import Phase
from gdsl.passes.partition.relations import space_of
from gdsl.streaming.grid import Cell, Grid
from gdsl.streaming.session import Session


class Turn(NamedTuple):
    """The cell that this rank computes next, and the one whose far rows it sends meanwhile."""

    shift: int  # how far round the ring the far rows lie
    own: Cell | None
    served: Cell | None


def side_of(session: Session, phase: Phase) -> int:
    assert phase.index is not None
    return session.plan.partition.relations[space_of(phase.index)].indices.index(phase.index)


def rounds(session: Session, phase: Phase, grid: Grid) -> Iterator[tuple[int | None, list[Turn]]]:
    """Each of this rank's blocks with its turns. A rank that has no more blocks still serves."""
    side, rank, size = side_of(session, phase), session.ranks.rank, session.ranks.size
    near, far = ([grid.layouts[s].blocks_of(r) for r in range(size)] for s in (side, 1 - side))

    def cell(near_rank: int, k: int, far_rank: int, m: int) -> Cell | None:
        mine, theirs = near[near_rank % size][k : k + 1], far[far_rank % size][m : m + 1]
        pair: Any = (*mine, *theirs) if side == 0 else (*theirs, *mine)
        return pair if pair in grid.cells else None

    for k in range(max(map(len, near))):
        turns = [
            Turn(shift, cell(rank, k, rank + shift, m), cell(rank - shift, k, rank, m))
            for shift, m in itertools.product(range(size), range(max(map(len, far))))
        ]
        turns = [turn for turn in turns if turn.own or turn.served]  # empty cells are skipped
        yield near[rank][k] if k < len(near[rank]) else None, turns[:: -1 if phase.backwards else 1]


def travelling(session: Session, phase: Phase) -> list[Node]:
    """The edge values that were computed with the far end, and so come with its rows."""
    home, loads = session.plan.partition.home, session.plan.on_edges[phase].local.loads["edges"]

    def side(node: Node) -> int:
        return side_of(session, home[node]) if home[node].index.space is node.space else 0  # type: ignore[union-attr]

    blocks = [node for node in loads if node in home and not home[node].view]
    return [node for node in blocks if side(node) != side_of(session, phase)]
