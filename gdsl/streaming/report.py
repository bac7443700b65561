"""What `explain` reports for a streamed call: its edge grids, and the bytes that it moves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gdsl.ir.core import Node, Space
from gdsl.ir.leaves import ROW_ID
from gdsl.passes.memory import row_bytes
from gdsl.passes.partition.phases import Phase
from gdsl.passes.partition.relations import space_of
from gdsl.runtime.binding import Binding
from gdsl.runtime.program import Program
from gdsl.streaming.grid import Grid
from gdsl.streaming.plan import Stage, chunk_counts, port_bytes, stand_in
from gdsl.streaming.ring_schedule import rounds, side_of, travelling
from gdsl.streaming.session import Session
from gdsl.streaming.values import Values

_CHUNK_BYTES_AN_EDGE, _CHUNK_BYTES_A_ROW = 16, 8  # two ends and a grouping


class GridReport(NamedTuple):
    edges: str
    shape: tuple[int, int]  # intervals of destinations, and of sources
    chunks: int  # that hold edges


class Streaming(NamedTuple):
    """For this rank, in a steady call. Work along an index that the call computes is left out."""

    limit: int | None
    ranks: int
    grids: list[GridReport]
    phases: int
    bytes_moved: int  # to and from the backing store
    bytes_sent: int  # rows to other ranks, without the totals
    peak_bytes: int


def streaming(session: Session, binding: Binding) -> Streaming:
    partition, values = session.plan.partition, Values(session, binding)
    computed = {space for space, relation in partition.of_indices.items() if relation.computed}
    grids = {space: values.grid(space) for space in partition.relations if space not in computed}
    phases = [phase for phase in partition.phases if not phase.once]
    moved = sent = 0
    for phase in phases:
        if phase.space:
            layout, stage = values.layout(phase.space), session.plan.on_rows.get(phase)
            loads = stage.local.loads["near"] if stage else {}
            read = [x for x in loads if x not in phase.on_edges and x.op is not ROW_ID]
            written = [node for node in phase.writes if node.space is phase.space]
            rows = sum(map(layout.size, layout.blocks_of(session.ranks.rank)))
            moved += rows * sum(map(row_bytes, (*read, *written)))
        if phase.index and (grid := grids.get(space_of(phase.index))) is not None:
            for local, remote in _traffic(session, phase, grid):
                moved, sent = moved + local, sent + remote
    reports = [
        GridReport(repr(space), (len(grid.layouts[0]), len(grid.layouts[1])), len(grid))
        for space, grid in grids.items()
    ]
    peak = session.blocking.peak_bytes
    if session.limit is None:
        moved, peak = 0, _planned_in_memory(session, values)
    return Streaming(session.limit, session.ranks.size, reports, len(phases), moved, sent, peak)


def _traffic(session: Session, phase: Phase, grid: Grid) -> Iterator[tuple[int, int]]:
    """Bytes that are read or written, and bytes that are sent."""
    stage, side = session.plan.on_edges[phase], side_of(session, phase)
    an_edge = _CHUNK_BYTES_AN_EDGE + stage.row_bytes("edges")
    an_edge += sum(map(row_bytes, stage.local.stores))
    carried = sum(map(row_bytes, travelling(session, phase)))
    for block, turns in rounds(session, phase, grid):
        rows = 0 if block is None else grid.layouts[side].size(block)
        yield rows * stage.row_bytes("near"), 0
        for turn in turns:
            for number in grid.cells[turn.own] if turn.own else ():
                yield grid.size(number) * an_edge + rows * _CHUNK_BYTES_A_ROW, 0
            if turn.served:
                far = grid.moved_rows(turn.served, 1 - side) * stage.row_bytes("far")
                far_and_edges = far + carried * sum(map(grid.size, grid.cells[turn.served]))
                yield far, far_and_edges if turn.shift else 0


def _planned_in_memory(session: Session, values: Values) -> int:
    """With no limit: the blocks that wait, and one run. As usual, without arguments and graph."""
    partition = session.plan.partition

    def size(node: Node) -> int:
        relation = partition.of_indices.get(node.space) if node.space else None
        if not partition.is_cut(node) or (relation and relation.computed):
            return 0
        layout = values.layout(space_of(node))
        return row_bytes(node) * sum(map(layout.size, layout.blocks_of(session.ranks.rank)))

    held = peak = workspace = 0
    for phase in partition.phases:
        states = 0
        for stage, sizes in _largest_runs(session, phase):
            far = 0
            if far_rows := stage.local.spaces.get("far"):
                states = port_bytes(stage.local.states, sizes)
                # The far rows in use and those on their way, of which the first are the rank's own.
                far = min(session.ranks.size - 1, 2) * sizes[far_rows] * stage.row_bytes("far")
            results = sum(x.array_bytes(sizes) for x in stage.local.outputs)
            peak = max(peak, held + states + far + results)
            # The rest is a workspace, which all the runs share.
            binding = stand_in(sizes, session.plan.options)
            workspace = max(workspace, stage.program.executable.peak_bytes(binding) - results)
        held += sum(map(size, phase.writes)) - sum(map(size, phase.last_reads))
    return peak + workspace


def _largest_runs(session: Session, phase: Phase) -> Iterator[tuple[Stage, dict[Space, int]]]:
    if stage := session.plan.on_edges.get(phase):
        yield stage, stage.sizes(session.whole, **chunk_counts(phase, session.blocking.most))
    if stage := session.plan.on_rows.get(phase):
        yield stage, stage.sizes(session.whole, near=session.blocking.slices[phase])


def programs(session: Session) -> Iterator[tuple[Program, bool, Binding]]:
    """Each program that a call runs, whether only once, and the sizes of its largest run."""
    for phase in session.plan.partition.phases:
        for stage, sizes in _largest_runs(session, phase):
            yield stage.program, phase.once, stand_in(sizes, session.plan.options)
