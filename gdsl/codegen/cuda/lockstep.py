"""A pass over edges with no warp divergence: all the lane groups take each step together.

Every group runs as many steps as the warp's longest task needs. One that has no edge left repeats
its last, and keeps nothing of it. So the loop has no branch: shuffles have a constant mask, and the
assembler starts the loads of several edges before it waits for the first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from gdsl.codegen.cuda.lanes import FULL_MASK, WARP
from gdsl.codegen.cuda.loop_body import LoopBody
from gdsl.codegen.cuda.positions import Position
from gdsl.codegen.cuda.printer import Printer
from gdsl.codegen.cuda.row_storage import Registers
from gdsl.codegen.cuda.scopes import Scope, Value
from gdsl.codegen.loops import LoopNest
from gdsl.codegen.sorted_arrays import sorted_arrays
from gdsl.ir import elementwise as ew
from gdsl.ir import rows
from gdsl.ir.core import BOOL, Node
from gdsl.ir.leaves import INPUT, ROW_ID
from gdsl.ir.printer import label
from gdsl.ir.relations import GATHER, VIEW
from gdsl.passes.kernels import cone
from gdsl.passes.memory import row_bytes

_MOST_IN_FLIGHT = 4  # edges
_LOADED_BYTES = 160  # that one lane may have in flight, before registers cost occupancy
_UNROLLED_NODES = 400
_LEAST_BATCH = 4  # lanes. With fewer, a shuffle costs as much as the load that it saves


def print_edges(printer: Printer, vertex: LoopBody, begin: Value, length: Value) -> None:
    """Step over the `length` slots from `begin`. The whole warp must come here together."""
    lanes, scope = printer.frame.lanes, vertex.scope
    longest = length
    for bit in range(lanes.count.bit_length() - 1, WARP.bit_length() - 1):
        other = f"gpu.shuffle_xor({FULL_MASK}, {longest}, {1 << bit}, {WARP})"
        longest = scope.let("longest", f"gpu.maximum({longest}, {other})")
    # Taken from one lane, so that the assembler can see that all have the same.
    longest = scope.let("longest", f"gpu.shuffle({FULL_MASK}, {longest}, 0, {WARP})")
    last = scope.let("last", f"gpu.maximum(gpu.int32({begin} + {length} - 1), 0)")

    def slot(inside: Scope, number: object) -> Value:
        return inside.let("slot", f"gpu.minimum({last}, gpu.int32({begin} + {number}))")

    numbers = _numbers_of_an_edge(printer.nest, vertex) if lanes.count >= _LEAST_BATCH else None
    together = _edges_in_flight(printer, vertex)
    with lanes.in_lockstep():
        if numbers is None:
            with _unrolled(scope, longest, together) as i:
                edge = printer.at_slot(vertex, slot(i.scope, i))
                edge.guard = i.scope.let("is_live", f"{i} < {length}")
                printer.step(edge)
            return
        # Each lane loads the ids and the single numbers of one edge, and hands them round.
        with _counted(scope, "done", longest, lanes.count) as done:
            batch = printer.at_slot(vertex, slot(done.scope, f"{done} + {lanes.lane}"))
            held = {node: batch.element(node, Position()) for node in numbers}
            rest = f"gpu.minimum(gpu.int32({longest} - {done}), {lanes.count})"
            count = done.scope.let("count", rest) if together < lanes.count else None
            with _unrolled(done.scope, count, together) as i:
                body = i.scope
                assert batch.row is not None
                e = Value("unknown_edge", body)  # which would not compile, were it used
                if _needs_id(printer.nest, vertex, numbers):
                    e = body.let("e", lanes.shuffled("shuffle", batch.row, i, False))
                edge = printer.at_edge(vertex, e, slot(body, f"{done} + {i}"))
                edge.guard = body.let("is_live", f"gpu.int32({done} + {i}) < {length}")
                for node, value in held.items():
                    passed = lanes.shuffled("shuffle", value, i, node.dtype == BOOL)
                    own = {Position(): body.let(label(node), passed)}
                    edge.homes[node] = Registers(node, lanes, own, body, edge.frame.copy_in_scratch)
                printer.step(edge)


@contextlib.contextmanager
def _counted(scope: Scope, wanted: str, end: Value, step: int) -> Iterator[Value]:
    """A loop in 32 bits, which Numba's `range` would widen."""
    counter = scope.variable(wanted, "gpu.int32(0)")
    with scope.block(f"while {counter} < {end}") as body:
        yield Value(counter.name, body)
        body.line(f"{counter} = gpu.int32({counter} + {step})")


@contextlib.contextmanager
def _unrolled(scope: Scope, end: Value | None, times: int) -> Iterator[Value]:
    """Count to `end` rounded up to a multiple of `times`, or with no `end` to `times`."""
    with contextlib.ExitStack() as loops:
        terms = [loops.enter_context(_counted(scope, "first", end, times))] if end else []
        if times > 1:  # NVVM writes out a loop of constant length
            terms.append(loops.enter_context((terms[0].scope if terms else scope).loop("k", times)))
        yield terms[-1].scope.let("i", f"gpu.int32({' + '.join(map(str, terms))})")


def _is_read(nest: LoopNest, node: Node) -> bool:
    return node.op in (INPUT, VIEW, ROW_ID) or nest.is_loaded(node)


def _needs_id(nest: LoopNest, vertex: LoopBody, numbers: list[Node]) -> bool:
    """Whether anything of the edge's own is stored, or read but not handed round."""
    elsewhere = {*vertex.homes, *vertex.ids, *numbers, *sorted_arrays(nest)}
    states = [*nest.reductions.states, *nest.edge_totals.states]
    used = cone([s.stepped for s in states], lambda x: x in numbers or nest.is_loaded(x)).nodes
    own = (x for x in used if x.space and x not in elsewhere and _is_read(nest, x))
    return bool(nest.edge_stores) or any(True for _ in own)


def _edges_in_flight(printer: Printer, vertex: LoopBody) -> int:
    nest, lanes = printer.nest, printer.frame.lanes
    if any(lanes.is_wide(node.size) for node in nest.edges):
        return 1
    read = (x for x in nest.edges if x.op is GATHER or _is_read(nest, x))
    loaded = sum(-(-row_bytes(x) // lanes.count) for x in read if x not in vertex.homes)
    most = min(_LOADED_BYTES // max(loaded, 1), _UNROLLED_NODES // max(len(nest.edges), 1))
    return min(_MOST_IN_FLIGHT, 1 << max(most.bit_length() - 1, 0))


def _numbers_of_an_edge(nest: LoopNest, vertex: LoopBody) -> list[Node]:
    """The single numbers that one lane can work out for an edge alone, and that others need."""
    of_edge, alone, needed = set(nest.edges) - set(vertex.ids), set[Node](), dict[Node, None]()
    for node in filter(of_edge.__contains__, nest.edges):
        is_read = _is_read(nest, node)
        operands = () if is_read else node.args[1:] if node.op is GATHER else node.args
        is_plain = node.op in (GATHER, rows.RESHAPE) or isinstance(node.op, ew.Elementwise)
        are_known = all(x in alone or (x.size == 1 and x not in of_edge) for x in operands)
        if node.size == 1 and node not in vertex.homes and (is_read or is_plain) and are_known:
            alone.add(node)
        else:
            needed.update(dict.fromkeys(operands))
    states = [*nest.reductions.states, *nest.edge_totals.states]
    return [x for x in (*needed, *nest.edge_stores, *(s.stepped for s in states)) if x in alone]
