"""Basic blocks, the registers live at each, and the order in which diverged threads reconverge.

Threads that take different branches wait at their next block, and the waiting block of lowest
rank runs first. A block ranks after all that lead to it, and a loop's body before its next
iteration and its exits. Threads therefore meet wherever their paths join.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gdsl.runtime.cuda.emulator.faults import Fault
from gdsl.runtime.cuda.emulator.instructions import Decoded, decode
from gdsl.runtime.cuda.emulator.parser import Program, Register


class Edge(NamedTuple):
    rank: int
    block: Block


@dataclass(eq=False)
class Block:
    """With a `condition`, edges are (if true, if false). An edge of None leaves the kernel."""

    steps: list[Decoded] = field(default_factory=list)
    condition: Register | None = None
    edges: list[Edge | None] = field(default_factory=list, repr=False)
    live: set[Register] = field(default_factory=set)


Successors = dict[Block, list[Block | None]]


def build(program: Program, addresses: Mapping[str, int]) -> Block:
    """The kernel's first block."""
    successors = _split(program, addresses)
    order = _reverse_postorder(next(iter(successors)), successors)
    _find_live_registers(order, successors)
    _rank_edges(order, successors)
    return order[0]


def _split(program: Program, addresses: Mapping[str, int]) -> Successors:
    code = program.instructions
    after_branches = (k + 1 for k, line in enumerate(code) if line.opcode in ("bra", "bra.not"))
    starts = sorted({0, len(code), *program.labels.values(), *after_branches})
    blocks = {start: Block() for start in starts[:-1]}

    def block_at(position: int) -> Block | None:
        # Threads on their way to `ret` must leave now, or a barrier would wait for them.
        seen = set()
        while position in blocks and position not in seen:
            seen.add(position)
            if code[position].opcode != "bra" or len(code[position].operands) > 1:
                break
            position = program.labels[str(code[position].operands[0])]
        return blocks.get(position)

    successors: Successors = {}
    for start, end in itertools.pairwise(starts):
        block, targets = blocks[start], [end]
        for line in code[start:end]:
            match line.opcode, line.operands:
                case "bra", [str(label)]:
                    targets = [program.labels[label]]
                case "bra" | "bra.not", [str(label), Register() as condition]:
                    block.condition = condition
                    targets.insert(0 if line.opcode == "bra" else 1, program.labels[label])
                case _:
                    try:
                        block.steps.append(decode(line, addresses))
                    except Fault as fault:
                        raise fault.at(program.name, line.line, line.text) from None
        successors[block] = [block_at(target) for target in targets]
    return successors


def _reverse_postorder(entry: Block, successors: Successors) -> list[Block]:
    order, seen, stack = [], {entry}, [entry]
    while stack:
        unseen = next((b for b in successors[stack[-1]] if b and b not in seen), None)
        if unseen:
            seen.add(unseen)
            stack.append(unseen)
        else:
            order.append(stack.pop())
    return order[::-1]


def _find_live_registers(order: list[Block], successors: Successors) -> None:
    written = {}
    for block in order:
        block.live = {block.condition} if block.condition else set()
        for step in reversed(block.steps):
            block.live.difference_update(step.writes)
            block.live.update(step.reads)
        written[block] = {register for step in block.steps for register in step.writes}
    changed = True
    while changed:
        changed = False
        for block in reversed(order):
            before = len(block.live)
            for successor in filter(None, successors[block]):
                block.live |= successor.live - written[block]
            changed |= len(block.live) > before


def _rank_edges(order: list[Block], successors: Successors) -> None:
    position = {block: k for k, block in enumerate(order)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in order}
    for block in order:
        for successor in filter(None, successors[block]):
            predecessors[successor].append(block)

    # The positions of the headers of the loops around each block, outermost first.
    loops: dict[Block, tuple[int, ...]] = dict.fromkeys(order, ())
    for header in order:
        stack = [b for b in predecessors[header] if position[b] >= position[header]]
        body = {header} if stack else set()
        while stack:
            block = stack.pop()
            if block not in body and position[block] > position[header]:
                body.add(block)
                stack += predecessors[block]
        for block in body:
            loops[block] += (position[header],)

    def key(block: Block, successor: Block) -> tuple[int, ...]:
        if position[successor] <= position[block]:
            return (*loops[successor], len(order), position[successor])
        return (*loops[successor], position[successor])

    keys = {key(block, successor) for successor in order for block in predecessors[successor]}
    ranks = {key: rank for rank, key in enumerate(sorted(keys))}
    for block in order:
        block.edges = [Edge(ranks[key(block, s)], s) if s else None for s in successors[block]]
