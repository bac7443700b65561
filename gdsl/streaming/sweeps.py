"""Runs one streamed call: each phase loops over this rank's blocks, and prefetches their rows."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from gdsl.graph.grouping import Grouping
from gdsl.ir.core import INT32, Node
from gdsl.ir.leaves import Port
from gdsl.passes.partition.local import Role
from gdsl.passes.partition.phases import Phase
from gdsl.passes.partition.relations import space_of
from gdsl.runtime.binding import Binding
from gdsl.runtime.residency import Placed
from gdsl.streaming.block_transfer import Arrays, Arrival
from gdsl.streaming.grid import Cell, Chunk, Grid
from gdsl.streaming.plan import Stage
from gdsl.streaming.ring_schedule import Turn, rounds, side_of, travelling
from gdsl.streaming.session import Session
from gdsl.streaming.values import Totals, Values, part_of


class Delivery(NamedTuple):
    cell: Cell
    far: Arrays
    brought: dict[int, Arrays]  # for each chunk, the edge values that came with the far rows
    following: Arrival | None


class Sweeps:
    def __init__(self, session: Session, binding: Binding, reader: Executor) -> None:
        self._session, self._plan, self._reader = session, session.plan, reader
        self._binding, self._values = binding, Values(session, binding)
        self._carrier = session.carrier

    def results(self) -> list[np.ndarray]:
        partition, values = self._plan.partition, self._values

        def constants(_: Binding) -> dict[Node, Any]:
            self._run([phase for phase in partition.phases if phase.once])
            kept = {node: x for node, x in values.held.items() if node in partition.home}
            # A view of an argument would keep it alive, and so this `Session` too.
            return {n: x.copy() if partition.home[n].view else x for n, x in kept.items()}

        values.held |= self._session.constants.get(self._binding, constants)
        with self._carrier.recycling():
            self._run([phase for phase in partition.phases if not phase.once])
        results: list[np.ndarray] = []
        for output in partition.outputs:
            array = values.whole(output)
            is_new = isinstance(values.held.get(output), dict)
            results.append(array if is_new else np.array(array))
        return results

    def _run(self, phases: Sequence[Phase]) -> None:
        values, is_cut, sizes = self._values, self._plan.partition.is_cut, self._session.sizes
        for phase in phases:
            if view := phase.view:
                values.held[view] = values.whole(view.args[0]).reshape(view.array_shape(sizes))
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
            values.held |= {node: np.asarray(outputs[i]) for node, i in stage.local.stores.items()}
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

    def _rows(self, phase: Phase, block: int, reduced: dict[Node, Any], totals: Totals) -> None:
        assert phase.space is not None
        stage, values = self._plan.on_rows[phase], self._values
        count, step = values.layout(phase.space).size(block), self._session.blocking.slices[phase]
        whole = self._load(stage, "whole")
        if step < count and any(isinstance(rows, Placed) for rows in reduced.values()):
            for node, rows in reduced.items():
                reduced[node] = self._carrier.kept(rows)
            del rows
        for start in range(0, max(count, 1), step):
            part = slice(start, min(start + step, count))
            arrays = whole | {
                port: part_of(reduced[node], part)
                if node in reduced
                else values.rows(node, block, part)
                for node, port in stage.local.loads["near"].items()
            }
            outputs = self._execute(stage, arrays, near=part.stop - start)
            for node, position in stage.local.stores.items():
                values.put(node, block, outputs[position], part)
            ids = functools.partial(values.ids, phase.space, block, part)
            totals.add(stage.local, outputs, ids)
            del arrays, outputs  # before the next slice is read

    def _edges(
        self, phase: Phase, grid: Grid, block: int, arrivals: Iterator[Delivery], totals: Totals
    ) -> dict[Node, Any]:
        """The block's reductions. Their states, and its rows, stay on the device meanwhile."""
        assert phase.index is not None
        stage, values = self._plan.on_edges[phase], self._values
        side = side_of(self._session, phase)
        local, count = stage.local, grid.layouts[side].size(block)
        edges, pruning = space_of(phase.index), self._pruning(phase)
        resident = self._load(stage, "whole") | self._load(stage, "near", block)
        resident = {port: self._carrier.placed(x) for port, x in resident.items()}
        is_first = True

        def visit(
            number: int | None, chunk: Chunk, arrays: Arrays, far: int, then: Arrival | None
        ) -> None:
            nonlocal is_first
            arrays = resident | arrays | dict(zip(local.ends, chunk))
            groupings = {local.ends[0]: lambda _: chunk.grouping}
            outputs = self._execute(
                stage, arrays, groupings, is_first, near=count, far=far, edges=len(chunk.near)
            )
            resident.update(zip(local.states, outputs))
            if then:  # before anything waits for those kernels
                then.hasten()
            is_first = False
            if number is None:
                totals.add(local, outputs, lambda: chunk.near)
                return
            for node, position in local.stores.items():
                values.put(node, number, outputs[position])
            totals.add(local, outputs, functools.partial(values.ids, edges, number))

        for cell, far, brought, following in arrivals:
            for number in grid.cells[cell][:: -1 if phase.backwards else 1]:
                own = self._load(stage, "edges", number, but=brought.get(number, {}))
                arrays = far | own | brought.get(number, {})
                chunk = grid.chunk(number, side, *pruning)
                visit(number, chunk, arrays, grid.moved_rows(cell, 1 - side), following)
                del own, arrays, chunk
            del far, brought, following
        if is_first:  # with no edges, the states are as they start
            none = np.zeros(0, INT32)
            ports = [*local.loads["far"].values(), *local.loads["edges"].values()]
            empty = {port: np.empty(_shape(port, 0), port.type.dtype) for port in ports}
            visit(None, Chunk(none, none, Grouping(none, count)), empty, 0, None)
        return {n: resident[local.states[i]] for n, i in local.reductions.items()}

    def _pruning(self, phase: Phase) -> tuple[Any, ...]:
        """The wanted vertices, and which end of an edge is to be one. As for a whole call."""
        if not (phase.wanted and phase.wanted.end) or self._plan.device != "cpu":
            return ()
        wanted = self._session.wanted(phase.wanted, self._binding)
        ends = self._plan.partition.relations[space_of(phase.wanted.end)].indices
        return (wanted, ends.index(phase.wanted.end)) if wanted.is_few else ()

    def _arrivals(self, phase: Phase, grid: Grid, turns: Sequence[Turn]) -> Iterator[Delivery]:
        """Each cell with its far rows. The next ones are on their way while it is worked on."""
        started = (self._start(phase, grid, turn) for turn in turns)
        waiting = next(started, None)
        for turn in turns:
            assert waiting is not None
            arrived, waiting = [(waiting[0].rows(), waiting[1])], None
            waiting = next(started, None)
            if turn.own:
                yield Delivery(turn.own, *arrived.pop(), waiting[0] if waiting else None)

    def _start(self, phase: Phase, grid: Grid, turn: Turn) -> tuple[Arrival, dict[int, Arrays]]:
        stage, side = self._plan.on_edges[phase], 1 - side_of(self._session, phase)
        carrier, ranks = self._carrier, self._session.ranks
        count = grid.moved_rows(turn.own, side) if turn.own else 0
        shapes = {port: _shape(port, count) for port in stage.local.loads["far"].values() if count}
        if turn.shift == 0:
            read: Callable[[], Arrays] = functools.partial(
                self._far_rows, stage, grid, turn.own, side
            )
            if self._session.on_disk:
                read = self._reader.submit(contextvars.copy_context().run, read).result
            return carrier.arrival(read, shapes), {}

        def landing(port: Port, count: int) -> Any:
            return carrier.landing(ranks, _shape(port, count), port.type.dtype)

        edges = {x: stage.local.loads["edges"][x] for x in travelling(self._session, phase)}
        sent, rows, brought = [], {port: landing(port, count) for port in shapes}, {}
        if turn.served:
            sent = list(self._far_rows(stage, grid, turn.served, side).values())
            sent += [self._values.rows(x, n) for n in grid.cells[turn.served] for x in edges]
        for number in grid.cells[turn.own] if turn.own else ():
            brought[number] = {port: landing(port, grid.size(number)) for port in edges.values()}
        received = [array for arrays in (rows, *brought.values()) for array in arrays.values()]
        wait = carrier.exchange(ranks, turn.shift, sent, received)
        return carrier.arrival(lambda: wait() or rows, shapes), brought

    def _far_rows(self, stage: Stage, grid: Grid, cell: Any, side: int) -> Arrays:
        used = grid.used(cell, side)
        if used is None:
            return self._load(stage, "far", cell[side])
        first = int(used[0]) if self._session.limit else 0  # only a limit makes reading dear
        span, picks = slice(first, int(used[-1]) + 1), used - first
        return {
            port: self._carrier.picked(self._values.rows(node, cell[side], span), picks)
            for node, port in stage.local.loads["far"].items()
        }

    def _load(self, stage: Stage, role: Role, block: int = 0, but: Container[Port] = ()) -> Arrays:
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
        groupings: dict[Port, Callable[[int], Grouping]] | None = None,
        is_first: bool = True,
        **counts: int,
    ) -> list[Any]:
        sizes = stage.sizes(self._session.whole, **counts)
        binding = Binding(arrays, sizes, groupings or {}, self._binding.options)
        return (stage.first if is_first else stage.program).run_leaving(binding)


def _shape(port: Port, count: int) -> tuple[int, ...]:
    return count, *port.type.shape
