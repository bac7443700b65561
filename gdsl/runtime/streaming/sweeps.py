"""One call: each phase sweeps this rank's blocks, while the far rows of their chunks go past."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from gdsl.graph.grouping import Grouping
from gdsl.ir.core import INT32, Node
from gdsl.ir.leaves import ROW_ID, Port
from gdsl.passes.partition.local import Role
from gdsl.passes.partition.phases import Phase
from gdsl.passes.partition.relations import space_of
from gdsl.runtime.binding import Binding
from gdsl.runtime.buffers import allocate
from gdsl.runtime.streaming.grid import Cell, Chunk, Grid
from gdsl.runtime.streaming.plan import Stage
from gdsl.runtime.streaming.session import Session
from gdsl.runtime.streaming.values import Totals, Values

Arrays = dict[Port, Any]


class Turn(NamedTuple):
    """The cell that this rank works on next, and the one whose far rows it sends meanwhile."""

    shift: int  # how far round the ring the far rows lie
    own: Cell | None
    served: Cell | None


def side_of(session: Session, phase: Phase) -> int:
    assert phase.index is not None
    return session.plan.partition.relations[space_of(phase.index)].ends.index(phase.index)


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


class Sweeps:
    def __init__(self, session: Session, binding: Binding, reader: Executor) -> None:
        self._session, self._plan, self._reader = session, session.plan, reader
        self._binding, self._values = binding, Values(session, binding)
        self._whole = {space: session.sizes[space] for space in self._plan.partition.whole}

    def results(self) -> list[np.ndarray]:
        partition, values = self._plan.partition, self._values

        def constants(_: Binding) -> dict[Node, Any]:
            self._run([phase for phase in partition.phases if phase.once])
            kept = {node: x for node, x in values.held.items() if node in partition.home}
            # A view of an argument would keep it alive, and so this `Session` too.
            return {n: x.copy() if partition.home[n].view else x for n, x in kept.items()}

        values.held |= self._session.constants.get(self._binding, constants)
        self._run([phase for phase in partition.phases if not phase.once])
        results: list[np.ndarray] = []
        for output in partition.outputs:
            array = values.whole(output)
            is_new = isinstance(values.held.get(output), dict)
            results.append(array if is_new else np.array(array))
        return results

    def _run(self, phases: Sequence[Phase]) -> None:
        values, is_cut = self._values, self._plan.partition.is_cut
        for phase in phases:
            if view := phase.view:
                values.held[view] = values.whole(view.args[0]).reshape(values.shape(view))
            else:
                values.held |= {node: {} for node in phase.writes if is_cut(node)}
                totals = Totals()
                self._sweep(phase, totals)
                values.held |= totals.finished(self._session.ranks)
            for node in phase.last_reads:
                del values.held[node]

    def _sweep(self, phase: Phase, totals: Totals) -> None:
        values = self._values
        if phase.space is None:
            stage = self._plan.on_rows[phase]
            outputs = self._execute(stage, self._load(stage, "whole"), near=0)
            values.held |= {node: outputs[i] for node, i in stage.local.stores.items()}
        elif phase.index is None:
            for block in values.layout(phase.space).blocks_of(self._session.ranks.rank):
                self._rows(phase, block, {}, totals)
        else:
            grid = values.grid(space_of(phase.index))
            for near, turns in rounds(self._session, phase, grid):
                self._round(phase, grid, near, turns, totals)

    def _round(
        self, phase: Phase, grid: Grid, block: int | None, turns: list[Turn], totals: Totals
    ) -> None:
        arrivals = self._arrivals(phase, grid, turns)
        if block is None:
            list(arrivals)
            return
        reduced = self._edges(phase, grid, block, arrivals, totals)
        for node in reduced.keys() & phase.writes:
            self._values.put(node, block, reduced[node])
        if phase.on_rows:
            self._rows(phase, block, reduced, totals)

    def _rows(
        self, phase: Phase, block: int, reduced: dict[Node, np.ndarray], totals: Totals
    ) -> None:
        assert phase.space is not None
        stage, values = self._plan.on_rows[phase], self._values
        count, step = values.layout(phase.space).size(block), self._session.blocking.slices[phase]
        whole = self._load(stage, "whole")
        for start in range(0, max(count, 1), step):
            part = slice(start, min(start + step, count))
            arrays = whole | {
                port: reduced[node][part] if node in reduced else values.rows(node, block, part)
                for node, port in stage.local.loads["near"].items()
            }
            outputs = self._execute(stage, arrays, near=part.stop - start)
            for node, position in stage.local.stores.items():
                values.put(node, block, outputs[position], part)
            ids = functools.partial(values.rows, ROW_ID(space=phase.space), block, part)
            totals.add(stage.local, outputs, ids)
            del arrays, outputs  # before the next slice is read

    def _edges(
        self,
        phase: Phase,
        grid: Grid,
        block: int,
        arrivals: Iterator[tuple[Cell, Arrays, dict[int, Arrays]]],
        totals: Totals,
    ) -> dict[Node, np.ndarray]:
        """The block's reductions. Their states, and its rows, stay on the device meanwhile."""
        assert phase.index is not None
        stage, values, side = (
            self._plan.on_edges[phase],
            self._values,
            side_of(self._session, phase),
        )
        local, count = stage.local, grid.layouts[side].size(block)
        edge_ids = ROW_ID(space=phase.index.space)
        resident = self._load(stage, "whole") | self._load(stage, "near", block)
        resident = {port: stage.program.placed(x) for port, x in resident.items()}
        is_first = True

        def visit(number: int | None, chunk: Chunk, arrays: Arrays, far: int) -> None:
            nonlocal is_first
            arrays = resident | arrays | dict(zip(local.ends, chunk))
            groupings = {local.ends[0]: lambda _: chunk.grouping}
            outputs = self._execute(
                stage, arrays, groupings, is_first, near=count, far=far, edges=len(chunk.near)
            )
            resident.update(zip(local.states, outputs))
            is_first = False
            if number is None:
                totals.add(local, outputs, lambda: chunk.near)
                return
            for node, position in local.stores.items():
                values.put(node, number, outputs[position])
            totals.add(local, outputs, functools.partial(values.rows, edge_ids, number))

        for cell, far, brought in arrivals:
            for number in grid.cells[cell][:: -1 if phase.backwards else 1]:
                own = self._load(stage, "edges", number, but=brought.get(number, {}))
                arrays = far | own | brought.get(number, {})
                visit(number, grid.chunk(number, side), arrays, grid.moved_rows(cell, 1 - side))
                del own, arrays
            del far, brought
        if is_first:  # with no edges, the states are as they start
            none = np.zeros(0, INT32)
            ports = [*local.loads["far"].values(), *local.loads["edges"].values()]
            empty = {port: _rows_for(port, 0) for port in ports}
            visit(None, Chunk(none, none, Grouping(none, count)), empty, 0)
        return {n: np.asarray(resident[local.states[i]]) for n, i in local.reductions.items()}

    def _arrivals(
        self, phase: Phase, grid: Grid, turns: Sequence[Turn]
    ) -> Iterator[tuple[Cell, Arrays, dict[int, Arrays]]]:
        """Each cell with its far rows. The next ones are on their way while it is worked on."""
        started = (self._start(phase, grid, turn) for turn in turns)
        waiting = next(started, None)
        for turn in turns:
            assert waiting is not None
            arrived, waiting = [waiting()], None
            waiting = next(started, None)
            if turn.own:
                yield turn.own, *arrived.pop()

    def _start(
        self, phase: Phase, grid: Grid, turn: Turn
    ) -> Callable[[], tuple[Arrays, dict[int, Arrays]]]:
        stage, side = self._plan.on_edges[phase], 1 - side_of(self._session, phase)
        if turn.shift == 0:
            read = functools.partial(self._far_rows, stage, grid, turn.own, side)
            far = self._reader.submit(read).result if self._session.limit else read
            return lambda: (far(), {})
        edges = {
            node: stage.local.loads["edges"][node] for node in travelling(self._session, phase)
        }
        sent, rows, brought = [], {}, {}
        if turn.served:
            sent = list(self._far_rows(stage, grid, turn.served, side).values())
            sent += [self._values.rows(x, n) for n in grid.cells[turn.served] for x in edges]
        if turn.own:
            count = grid.moved_rows(turn.own, side)
            rows = {port: _rows_for(port, count) for port in stage.local.loads["far"].values()}
            for number in grid.cells[turn.own]:
                brought[number] = {p: _rows_for(p, grid.size(number)) for p in edges.values()}
        received = [array for arrays in (rows, *brought.values()) for array in arrays.values()]
        wait = self._session.ranks.exchange(turn.shift, sent, received)
        return lambda: wait() or (rows, brought)

    def _far_rows(self, stage: Stage, grid: Grid, cell: Any, side: int) -> Arrays:
        used = grid.used(cell, side)
        if used is None:
            return self._load(stage, "far", cell[side])
        span, picks = slice(int(used[0]), int(used[-1]) + 1), used - used[0]
        return {
            port: self._values.rows(node, cell[side], span).take(picks, axis=0)
            for node, port in stage.local.loads["far"].items()
        }

    def _load(self, stage: Stage, role: Role, block: int = 0, but: Any = ()) -> Arrays:
        values = self._values
        return {
            port: values.whole(node) if role == "whole" else values.rows(node, block)
            for node, port in stage.local.loads[role].items()
            if port not in but
        }

    def _execute(
        self,
        stage: Stage,
        arrays: Arrays,
        groupings: Any = None,
        is_first: bool = True,
        **counts: int,
    ) -> list[Any]:
        binding = Binding(arrays, stage.sizes(self._whole, **counts), groupings or {})
        return (stage.first if is_first else stage.program).run_leaving(
            binding, len(stage.local.states)
        )


def _rows_for(port: Port, count: int) -> np.ndarray:
    return allocate((count, *port.type.shape), port.type.dtype)
